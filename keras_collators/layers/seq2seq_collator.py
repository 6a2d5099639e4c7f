"""A source and a target of their own lengths."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features.conversion import Feature
from keras_collators.layers.collator import Collator, Tensors
from keras_collators.ops import checks, labels, padding, rows

_TARGET_KEYS = ("decoder_input_ids", "decoder_attention_mask", "loss_weights")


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

    _has_kernel = False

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

    def _default_pad_values(self) -> dict[str, int]:
        return {**super()._default_pad_values(), "labels": self.label_pad_token_id}

    def _collate(self, inputs: Mapping[str, Feature], seed: tf.Tensor | None) -> dict[str, Feature]:
        key = next((name for name in ("labels", "label", "label_ids") if name in inputs), None)
        if key is None:
            return super()._collate(inputs, seed)
        source = dict(inputs)
        target = {name: source.pop(name) for name in (key, *_TARGET_KEYS) if name in source}
        outputs = super()._collate(source, seed)
        outputs.update(self._pad_target(target, key, outputs["input_ids"].dtype))
        sources, targets = (rows.size(outputs[name], 0) for name in ("input_ids", "labels"))
        message = "Seq2SeqCollator got {} rows of `labels` for {} sources. Give one for each."
        checks.require(sources == targets, message, targets, sources)
        return outputs

    def _pad_target(self, target: dict[str, Feature], key: str, dtype: tf.DType) -> Tensors:
        """Treats the labels as the ids of a batch of their own."""
        pad_id, ignored = self.spec.pad_token_id or 0, int(self.pad_value("labels"))
        fills = {**self.pad_values, "input_ids": ignored, "inputs": pad_id}
        reader = dataclasses.replace(self._reader, pad_values=fills)
        ids = target[key] = tf.cast(reader.ids(target, key), dtype)
        if "decoder_input_ids" in target:
            target["inputs"] = tf.cast(target.pop("decoder_input_ids"), dtype)
        if "decoder_attention_mask" in target:
            target["attention_mask"] = target.pop("decoder_attention_mask")
        has_mask = "attention_mask" in target
        if not has_mask and not isinstance(ids, tf.RaggedTensor):
            # Tokenizers pad labels with the pad id, and collators with -100.
            filler = tf.equal(ids, ignored)
            if reader.telltale_pad_id is not None:
                filler |= tf.equal(ids, pad_id)
            target["attention_mask"] = padding.outside_run(filler, reader.padding_side)

        limit = self.max_target_length or self.max_length
        layout = dataclasses.replace(self._layout, max_length=limit)
        tokens, lengths = self._pad(reader.read(target, key).tokens, layout, reader)
        padded = tokens["input_ids"]
        outputs = {"labels": padded, "loss_weights": tokens.get("loss_weights")}
        if "attention_mask" in tokens:
            real = reader.real(tokens)
            outputs["labels"] = padded = labels.only(real, padded, ignored)
        else:
            real = layout.real(lengths, rows.size(padded, 1))
        inputs, start_id = tokens.get("inputs"), self.decoder_start_token_id
        if inputs is None and start_id is not None:
            inputs = labels.decoder_inputs(padded, real, start_id, pad_id, ignored)
        outputs["decoder_input_ids"] = inputs
        if inputs is not None or has_mask:
            outputs["decoder_attention_mask"] = tf.cast(real, dtype)
        return {name: value for name, value in outputs.items() if value is not None}
