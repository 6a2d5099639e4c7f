"""Padding-free batches."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features.conversion import Feature
from keras_collators.layers.collator import Collator, Tensors
from keras_collators.ops import checks, flattening, labels, padding, rows


@keras.saving.register_keras_serializable(package="keras_collators")
class FlatteningCollator(Collator):
    """Joins all rows into one, and says where the documents are.

    Args:
        tokenizer: As for `PaddingCollator`. `max_length` cuts each row, and `pad_to_multiple_of`
            pads the joined one, on the right.
        separator_id: The label of each document's first token. None leaves labels alone.
        return_position_ids: Adds positions that restart with each document.
        return_seq_idx: Adds each token's document from 0 (-1 at padding), as int32.
        return_flash_attn_kwargs: Adds `cu_seq_lens_q/k` and `max_length_q/k`, as int32.
        return_offsets: Adds `offsets` `[documents + 1]`: where each starts, and the last ends.
        split_on: "bos" starts a document at each BOS, and "eos" after each EOS, in place of rows.
        max_tokens: Pads to this static width. More tokens are an error.
        max_documents: Adds empty documents up to this static count. More are an error.

    Returns `[1, total]` features with `labels` and `document_ids` (from 1; 0 at padding), and
    `attention_mask` only if it pads. One label per example passes through.

    >>> collator = kc.FlatteningCollator(kc.TokenizerSpec(20), return_offsets=True)
    >>> batch = collator([[5, 6, 7], [8, 9]])
    >>> batch["labels"].numpy().tolist(), batch["offsets"].numpy().tolist()
    ([[-100, 6, 7, -100, 9]], [0, 3, 5])
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        separator_id: int | None = -100,
        return_position_ids: bool = True,
        return_seq_idx: bool = False,
        return_flash_attn_kwargs: bool = False,
        return_offsets: bool = False,
        split_on: str | None = None,
        max_tokens: int | None = None,
        max_documents: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, return_position_ids=return_position_ids, **kwargs)
        check = Arguments(self)
        self.separator_id = (
            None if separator_id is None else check.label("separator_id", separator_id)
        )
        self.return_seq_idx = check.flag("return_seq_idx", return_seq_idx)
        self.return_flash_attn_kwargs = check.flag(
            "return_flash_attn_kwargs", return_flash_attn_kwargs
        )
        self.return_offsets = check.flag("return_offsets", return_offsets)
        self.split_on = check.choice("split_on", split_on, ("bos", "eos", None))
        self.max_tokens = check.optional("max_tokens", max_tokens)
        self.max_documents = check.optional("max_documents", max_documents)
        if self.padding == "max_length" or self.padding_side == "left":
            raise ValueError(
                "FlatteningCollator pads no row, so `padding` and `padding_side` don't apply. "
                "For a static width give `max_tokens`."
            )
        if self.split_on:
            self._require_token(self.split_on.upper(), ", or leave out `split_on`")
        if self.max_tokens or self.pad_to_multiple_of:
            self._require_token("pad")
        self.supports_jit = bool(self.max_tokens and (self.max_documents or not self.split_on))

    def _collate(self, inputs: Mapping[str, Feature], seed: tf.Tensor | None) -> dict[str, Feature]:
        self._refuse_xla("`max_tokens` and `max_documents`")
        batch = self._read(inputs)
        ragged = self._reader.real_rows(batch.tokens)
        if self.max_length:
            self._refuse_cuts(rows.lengths(ragged["input_ids"]), self.max_length)
            ragged = rows.cut(ragged, self.max_length, self.truncation_side)
        total = rows.splits(ragged["input_ids"])[-1]
        self._refuse_overflow("max_tokens", total)
        offsets = self._offsets(ragged, total)

        if self.max_tokens or self.pad_to_multiple_of:
            width = padding.round_up(self.max_tokens or total, self.pad_to_multiple_of)
            offsets = tf.minimum(offsets, width)
            tokens = {
                name: flattening.pad(
                    feature.values, offsets[-1], width, self._reader.fill(name, feature)
                )
                for name, feature in ragged.items()
            }
        else:
            tokens = {name: feature.values[tf.newaxis] for name, feature in ragged.items()}
        numeric = {name: value for name, value in tokens.items() if value.dtype != tf.string}
        static = bool(self.max_tokens and self.max_documents)
        derived = self._run_kernel(static, numeric, offsets, None)
        if "labels" in batch.others:
            del derived["labels"]
        return {**batch.others, **tokens, **derived}

    def _offsets(self, ragged: rows.Rows, total: tf.Tensor) -> tf.Tensor:
        ids = ragged["input_ids"]
        if self.split_on == "bos":
            starts = tf.equal(ids.values, self.spec.bos_token_id)
        elif self.split_on == "eos":
            starts = rows.previous(tf.equal(ids.values, self.spec.eos_token_id), False)
        elif "document_ids" in ragged:
            starts = flattening.document_starts(ragged["document_ids"])
        else:
            self._refuse_overflow("max_documents", rows.size(ids.row_splits, 0) - 1)
            offsets = rows.splits(ids)
            return flattening.resize(offsets, self.max_documents) if self.max_documents else offsets
        numbers = flattening.number_documents(starts, total)
        self._refuse_overflow("max_documents", numbers[-1])
        return flattening.offsets(numbers, total, self.max_documents or numbers[-1])

    def _refuse_overflow(self, name: str, count: Any) -> None:
        if limit := getattr(self, name):
            message = (
                f"FlatteningCollator has {name}={limit}, and this batch has {{}}. "
                "Raise the limit, or make the batches smaller."
            )
            checks.require(count <= limit, message, count)

    def _complete(self, tokens: Tensors, offsets: tf.Tensor, seed: tf.Tensor | None) -> Tensors:
        ids = tokens["input_ids"]
        document, place = rows.locate(offsets, rows.size(ids, 1))
        number, position = document + 1, place + self.position_ids_start
        targets, starts, outputs = labels.causal(tokens, None), tf.equal(place, 0), {}
        if self.max_tokens or self.pad_to_multiple_of:
            real = tf.range(rows.size(ids, 1)) < offsets[-1]
            number, position = tf.where(real, number, 0), tf.where(real, position, 0)
            targets, starts = labels.only(real, targets), starts & real
            outputs["attention_mask"] = tf.cast(real, ids.dtype)[tf.newaxis]
        if self.separator_id is not None:
            targets = labels.only(~starts, targets, self.separator_id)
        outputs.update(labels=targets, document_ids=tf.cast(number, ids.dtype)[tf.newaxis])
        if self.return_position_ids:
            outputs["position_ids"] = tf.cast(position, ids.dtype)[tf.newaxis]
        if self.return_seq_idx:
            outputs["seq_idx"] = number[tf.newaxis] - 1
        if self.return_offsets:
            outputs["offsets"] = tf.cast(offsets, ids.dtype)
        if self.return_flash_attn_kwargs:
            longest = rows.largest(offsets[1:] - offsets[:-1])
            outputs.update(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
            outputs.update(max_length_q=longest, max_length_k=longest)
        return outputs
