"""Padding-free batches."""

from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import documents, table
from keras_collators.features.batch import Batch
from keras_collators.keys import (
    ATTENTION_MASK,
    CU_SEQ_LENS_Q,
    DOCUMENT_IDS,
    INPUT_IDS,
    LABELS,
    LOSS_WEIGHTS,
    OFFSETS,
    POSITION_IDS,
    SEQ_IDX,
    SEQ_LENGTHS,
)
from keras_collators.layers import joining
from keras_collators.layers.collation import Outputs
from keras_collators.layers.collator import Collator
from keras_collators.layers.options import FlatteningOptions
from keras_collators.layers.padder import Padder
from keras_collators.ops import checks, compilation, flattening, labels, padding, rows

_OFFSETS, _HAD_OFFSETS, _VISIBLE = "_offsets", "_had_offsets", "_visible"


@keras.saving.register_keras_serializable(package="keras_collators")
class FlatteningCollator(Collator):
    """Joins all rows into one, and says where the documents are.

    Args:
        tokenizer: As for `PaddingCollator`. `pad_to_multiple_of` pads the joined row, on the right.
        overlong: What happens past `max_length`, as in `PackingCollator`: "split", "truncate",
            "drop" or "error". Rows with one label each are cut, since a part would have no label.
        separator_id: Replaces each document's first next-token label. None leaves labels alone.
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

    A position becomes an index into the joined row. An empty row is a document of length 0.
    """

    # It also writes `labels`, unless the batch has one for each example.
    writes = {
        **dict.fromkeys((DOCUMENT_IDS, SEQ_IDX, _VISIBLE), "token"),
        **dict.fromkeys((*table.OFFSET_KEYS, _OFFSETS, _HAD_OFFSETS), "example"),
    }
    next_token_labels = None
    moves_tokens = True

    def __init__(
        self,
        tokenizer: Any,
        *,
        overlong: str = "split",
        separator_id: int | None = -100,
        return_position_ids: bool = True,
        return_seq_idx: bool = False,
        return_flash_attn_kwargs: bool = False,
        return_offsets: bool = False,
        split_on: str | None = None,
        max_tokens: int | None = None,
        max_documents: int | None = None,
        **kwargs: Unpack[FlatteningOptions],
    ) -> None:
        super().__init__(tokenizer, return_position_ids=return_position_ids, **kwargs)
        check = Arguments(self)
        self.overlong = check.choice("overlong", overlong, joining.OVERLONG)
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

    def prepare(self, batch: Batch) -> Outputs:
        self._refuse_xla("`max_tokens` and `max_documents`")
        padder = self._padder()
        for name in batch.keys() & table.ANSWER_MARKS:
            raise ValueError(
                f"FlatteningCollator can't join rows of scored answers, which `{name}` marks. Use "
                "kc.data.pack with a PackingCollator."
            )
        if batch.role(LOSS_WEIGHTS) == "example" and batch.role(LABELS) in (None, "token"):
            joining.spread(batch, LOSS_WEIGHTS, padder.reader)
        ragged, offsets = self._documents(batch, padder)
        total = rows.splits(ragged[INPUT_IDS])[-1]
        self._refuse_overflow("max_tokens", total)
        if ATTENTION_MASK in ragged:
            ragged[_VISIBLE] = ragged.pop(ATTENTION_MASK)

        if self._pads:
            width = padding.round_up(self.max_tokens or total, self.pad_to_multiple_of)
            offsets = tf.minimum(offsets, width)
            tokens = {
                name: flattening.pad(
                    feature.values, offsets[-1], width, padder.reader.fill(name, feature)
                )
                for name, feature in ragged.items()
            }
        else:
            tokens = {name: feature.values[tf.newaxis] for name, feature in ragged.items()}
        real = tf.range(rows.size(tokens[INPUT_IDS], 1))[tf.newaxis] < offsets[-1]
        mask = tf.cast(real, tokens[INPUT_IDS].dtype)
        if documents.has_flat_offsets(batch):
            tokens[_HAD_OFFSETS] = tf.constant(True)
        # Its rows would no longer match, and `document_ids` say the same.
        return {**tokens, ATTENTION_MASK: mask, _OFFSETS: offsets, SEQ_LENGTHS: None}

    def transform(self, batch: Batch) -> Outputs:
        ids, offsets = batch[INPUT_IDS], batch[_OFFSETS]
        document, place = rows.locate(offsets, rows.size(ids, 1))
        number, position = document[tf.newaxis] + 1, place[tf.newaxis] + self.position_ids_start
        real = batch.real if self._pads else None
        if real is not None:
            number, position = tf.where(real, number, 0), tf.where(real, position, 0)
        outputs = {SEQ_IDX: number - 1} if self.return_seq_idx or SEQ_IDX in batch else {}
        if _VISIBLE in batch:
            real = tf.not_equal(batch[_VISIBLE], 0) & batch.real
            number = tf.where(real, number, 0)
        outputs[DOCUMENT_IDS] = tf.cast(number, ids.dtype)
        outputs[ATTENTION_MASK] = tf.cast(real, ids.dtype) if self._pads else None
        if batch.role(LABELS) in (None, "token"):
            outputs[LABELS] = self._labels(batch, real, tf.equal(place, 0)[tf.newaxis])
        if self.return_position_ids:
            outputs[POSITION_IDS] = tf.cast(position, ids.dtype)
        if self.return_offsets or _HAD_OFFSETS in batch:
            outputs[OFFSETS] = tf.cast(offsets, ids.dtype)
        if self.return_flash_attn_kwargs or CU_SEQ_LENS_Q in batch.roles:
            longest = rows.largest(offsets[1:] - offsets[:-1])
            outputs.update(cu_seq_lens_q=offsets, cu_seq_lens_k=offsets)
            outputs.update(max_length_q=longest, max_length_k=longest)
        return outputs

    @property
    def _pads(self) -> bool:
        return bool(self.max_tokens or self.pad_to_multiple_of)

    def _labels(self, batch: Batch, real: tf.Tensor | None, starts: tf.Tensor) -> tf.Tensor:
        if not joining.are_next_token(batch):
            return batch[LABELS] if real is None else labels.only(real, batch[LABELS])
        targets = labels.causal(batch, real)
        if self.separator_id is None:
            return targets
        return labels.only(
            ~starts if real is None else ~(starts & real), targets, self.separator_id
        )

    def _documents(self, batch: Batch, padder: Padder) -> tuple[rows.Rows, tf.Tensor]:
        """The token features, and the offsets of the documents in their flat values."""
        owner, bos_id, limit = padder.reader.owner, self.spec.bos_token_id, self.max_length
        ragged, per_token = batch.tokens, batch.role(LABELS) in (None, "token")
        shifted = per_token and joining.are_next_token(batch)
        shifted &= self.separator_id is not None or LABELS not in batch
        if shifted and self.separator_id == labels.IGNORED:
            cuts = rows.longest(ragged[INPUT_IDS]) > limit if limit else False
            joining.require_next_token(owner, batch, cuts)
        if limit and self.overlong == "drop" and not per_token:
            raise ValueError(
                f'{owner}: overlong="drop" would leave a label without its tokens. Filter the '
                'examples first, or pass "truncate".'
            )
        cuts_rows = self.overlong == "truncate" or (self.overlong == "split" and not per_token)
        if limit and cuts_rows:
            ragged = joining.limited(ragged, padder, "truncate", shifted, bos_id)
        offsets = self._offsets(ragged)
        if not limit or cuts_rows:
            return ragged, offsets
        ragged = joining.limited(
            flattening.regrouped(ragged, offsets), padder, self.overlong, shifted, bos_id
        )
        if self.overlong == "split":
            for name in sorted(batch.having("example").keys() - {SEQ_LENGTHS, *table.OFFSET_KEYS}):
                checks.require(
                    rows.longest(ragged[INPUT_IDS]) <= limit,
                    f"{owner} splits a document that is longer than {limit} tokens, and `{name}` "
                    'has no value for each part. Remove it, or pass overlong="truncate".',
                )
            find = joining.prompt_finder(ragged, shifted, bos_id)
            ragged, count = flattening.split(ragged, limit, find, self.max_documents)
            self._refuse_overflow("max_documents", count)
        return ragged, rows.splits(ragged[INPUT_IDS])

    def _offsets(self, ragged: rows.Rows) -> tf.Tensor:
        ids, splits = ragged[INPUT_IDS], rows.splits(ragged[INPUT_IDS])
        if self.split_on == "bos":
            starts = tf.equal(ids.values, self.spec.bos_token_id)
        elif self.split_on == "eos":
            starts = rows.previous(tf.equal(ids.values, self.spec.eos_token_id), False)
        elif DOCUMENT_IDS in ragged:
            starts = flattening.document_starts(ragged[DOCUMENT_IDS])
        elif POSITION_IDS in ragged and ragged[POSITION_IDS].shape.rank == 2:
            starts = documents.restarts(ragged)
        else:
            self._refuse_overflow("max_documents", rows.size(splits, 0) - 1)
            return flattening.resize(splits, self.max_documents) if self.max_documents else splits
        by_rows = not self.split_on and DOCUMENT_IDS not in ragged
        numbers = flattening.number_documents(starts, splits, by_rows)
        self._refuse_overflow("max_documents", numbers[-1])
        most = rows.size(starts, 0) + rows.size(splits, 0) if compilation.in_xla() else numbers[-1]
        return flattening.offsets(numbers, splits[-1], self.max_documents or most)

    def _refuse_overflow(self, name: str, count: rows.Size) -> None:
        if limit := getattr(self, name):
            message = (
                f"FlatteningCollator has {name}={limit}, and this batch has {{}}. "
                "Raise the limit, or make the batches smaller."
            )
            checks.require(count <= limit, message, count)
