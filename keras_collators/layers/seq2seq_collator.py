"""A source and a target of their own lengths."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import table
from keras_collators.features.batch import Batch
from keras_collators.layers.collation import Outputs
from keras_collators.layers.collator import Collator
from keras_collators.layers.padder import Padder, Tensors
from keras_collators.ops import (
    checks,
    labels,
    padding,
    rows,
    vocabulary,
)
from keras_collators.ops.rows import Feature

_WITH_LABELS = ("decoder_input_ids", "decoder_attention_mask", "loss_weights")


@keras.saving.register_keras_serializable(package="keras_collators")
class Seq2SeqCollator(Collator):
    """Pads sources and labels apart, and makes the decoder's inputs.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply to both sides.
        label_pad_token_id: What pads `labels`.
        max_target_length: `max_length` for the labels. The default is `max_length`.
        decoder_start_token_id: The decoder's first input: the pad id for T5, EOS for BART.

    Reads `input_ids` and, except at inference, `labels` `[batch, target tokens]`; `loss_weights`
    and given decoder inputs go with the labels. With a start id it adds `decoder_input_ids` and
    `decoder_attention_mask` `[batch, target width]`. Unlike Hugging Face's collator it needs no
    model, and with left padding the start id sits under the first label, not in column 0.

    >>> collator = kc.Seq2SeqCollator(kc.TokenizerSpec(20, 0), decoder_start_token_id=1)
    >>> batch = collator({"input_ids": [[5], [6]], "labels": [[7, 8, 2], [2]]})
    >>> batch["labels"].numpy().tolist(), batch["decoder_input_ids"].numpy().tolist()
    ([[7, 8, 2], [2, -100, -100]], [[1, 7, 8], [1, 2, 0]])
    """

    may_read = dict.fromkeys(table.LABEL_KEYS, "target")
    writes = {"labels": "target"}

    def __init__(
        self,
        tokenizer: Any,
        *,
        label_pad_token_id: int = -100,
        max_target_length: int | None = None,
        decoder_start_token_id: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        check = Arguments(self)
        self.label_pad_token_id = check.label("label_pad_token_id", label_pad_token_id)
        self.max_target_length = check.optional("max_target_length", max_target_length)
        self.decoder_start_token_id = check.optional(
            "decoder_start_token_id", decoder_start_token_id, 0, 2**31 - 1
        )

    def prepare(self, batch: Batch) -> Outputs:
        if "labels" not in batch:
            if "label" in batch:
                self._padder().reader.ids({"labels": batch["label"]}, "labels")
            return {}
        targets = batch.having("target")
        outputs = self._pad_labels(targets, batch["input_ids"].dtype)
        sources, count = (
            rows.size(batch["input_ids"].row_splits, 0) - 1,
            rows.size(outputs["labels"], 0),
        )
        message = "Seq2SeqCollator got {} rows of `labels` for {} sources. Give one for each."
        checks.require(sources == count, message, count, sources)
        padder = self._target_padder()
        for name in targets.keys() & self.features.keys() - outputs.keys():
            own = rows.as_ragged(targets[name])
            width = padder.width(rows.lengths(own), rows.longest(targets[name]))
            outputs[name] = padder.layout.pad(own, width, padder.reader.fill(name, own))
        return outputs

    def _target_padder(self) -> Padder:
        padder, limit = self._padder(), self.max_target_length or self.max_length
        pad_values = padder.reader.pad_values
        reader = dataclasses.replace(
            padder.reader, pad_values={**pad_values, "input_ids": pad_values["labels"]}
        )
        layout = dataclasses.replace(padder.layout, max_length=limit)
        rearranges = padder.rearranges or bool(limit)
        return dataclasses.replace(padder, reader=reader, layout=layout, rearranges=rearranges)

    def _pad_labels(self, targets: Mapping[str, Feature], dtype: tf.DType) -> Tensors:
        """Treats the labels as the ids of a batch of their own."""
        padder = self._target_padder()
        reader, ignored = padder.reader, int(self.pad_value("labels"))
        given = tf.cast(reader.ids(targets, "labels"), dtype)
        tokens = {"input_ids": given} | {
            name: feature
            for name, feature in targets.items()
            if name != "labels"
            # The padding of a dense feature is known only from the labels beside it.
            if name in _WITH_LABELS or (name in self.features and _are_dense_alike(feature, given))
        }
        if "decoder_input_ids" in tokens:
            tokens["decoder_input_ids"] = tf.cast(tokens["decoder_input_ids"], dtype)
        has_mask = "decoder_attention_mask" in tokens
        if has_mask:
            tokens["attention_mask"] = tf.cast(tokens.pop("decoder_attention_mask"), dtype)
        elif not isinstance(given, tf.RaggedTensor):
            tokens["attention_mask"] = padding.outside_run(
                self._fillers(given), reader.padding_side
            )
        tokens = reader.line_up(tokens, "labels")
        if "attention_mask" not in tokens:
            flags = given.with_values(~self._fillers(given.values))
            tokens = rows.keep_tokens(tokens, rows.trimmed(flags, [reader.padding_side]))

        outputs, lengths = padder.pad(tokens, rows.longest(given))
        padded = outputs.pop("input_ids")
        if "attention_mask" in outputs:
            real = tf.cast(outputs.pop("attention_mask"), tf.bool)
            padded = labels.only(real, padded, ignored)
        else:
            real = padder.layout.real(lengths, rows.size(padded, 1))
        start_id, pad_id = self.decoder_start_token_id, self.spec.pad_token_id or 0
        if "decoder_input_ids" not in outputs and start_id is not None:
            inputs = labels.decoder_inputs(padded, real, start_id, pad_id, ignored)
            outputs["decoder_input_ids"] = inputs
        if "decoder_input_ids" in outputs or has_mask:
            outputs["decoder_attention_mask"] = tf.cast(real, dtype)
        return {**outputs, "labels": padded}

    def _fillers(self, values: tf.Tensor) -> tf.Tensor:
        """Tokenizers pad labels with the pad id, and collators with -100."""
        padding_id = self._padder().reader.padding_id
        fillers = {int(self.pad_value("labels")), *([] if padding_id is None else [padding_id])}
        return vocabulary.among(values, fillers)


def _are_dense_alike(feature: Feature, like: Feature) -> bool:
    dense = not isinstance(feature, tf.RaggedTensor) and not isinstance(like, tf.RaggedTensor)
    return dense and feature.shape[1:2] == like.shape[1:2]
