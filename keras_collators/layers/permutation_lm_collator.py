"""XLNet's objective."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features.conversion import Feature
from keras_collators.layers import _features
from keras_collators.layers.collator import Tensors
from keras_collators.layers.random_collator import RandomCollator
from keras_collators.ops import (
    checks,
    draws,
    labels,
    padding,
    permutation,
    replacement,
    rows,
    selection,
)

# A float32 in each of the two square outputs.
_BYTES_PER_PAIR = 8
_LONGEST_SPAN = 1024


@keras.saving.register_keras_serializable(package="keras_collators")
class PermutationLMCollator(RandomCollator):
    """Masks spans, and draws the order in which they are predicted.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply too.
        plm_probability: A span's share of the context that it lies in.
        max_span_length: Spans have from 1 to this many tokens.
        max_bytes: The most that the two square outputs may take: `8 * batch * width**2` bytes.
        seed: Makes the series of draws repeatable for calls that pass no seed.

    Returns `input_ids` and `labels` `[batch, width]`, and `perm_mask` (1 where token i may not
    see token j) and `target_mapping` (the identity) as float32 `[batch, width, width]`. An odd
    width is padded to even. Unlike in Hugging Face's collator, special tokens and padding see no
    target either.

    >>> spec = kc.TokenizerSpec(20, pad_token_id=0, mask_token_id=3)
    >>> batch = kc.PermutationLMCollator(spec, plm_probability=1)([[5, 6]])
    >>> batch["labels"].numpy().tolist(), batch["perm_mask"].numpy().tolist()
    ([[5, 6]], [[[1.0, 1.0], [0.0, 1.0]]])
    """

    def __init__(
        self,
        tokenizer: Any,
        *,
        plm_probability: float = 1 / 6,
        max_span_length: int = 5,
        max_bytes: int = 2**31,
        **kwargs: Any,
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        check = Arguments(self)
        self.plm_probability = check.number("plm_probability", plm_probability)
        self.max_span_length = check.integer("max_span_length", max_span_length, 1, _LONGEST_SPAN)
        self.max_bytes = check.integer("max_bytes", max_bytes, 1, 2**62)
        self._mask_id = self._require_token("mask")
        if self.padding == "max_length":
            self._check_size(1, self._layout.width(0))

    @property
    def _layout(self) -> padding.Layout:
        multiple = math.lcm(2, self.pad_to_multiple_of or 1)
        return dataclasses.replace(super()._layout, pad_to_multiple_of=multiple)

    def _read(self, inputs: Mapping[str, Feature]) -> _features.Batch:
        return _features.without_labels(super()._read(inputs))

    def _finish(
        self, tokens: Tensors, lengths: tf.Tensor | None, seed: tf.Tensor | None
    ) -> Tensors:
        ids = tokens["input_ids"]
        with tf.control_dependencies(self._check_size(rows.size(ids, 0), rows.size(ids, 1))):
            ids = tf.identity(ids)
        return super()._finish({**tokens, "input_ids": ids}, lengths, seed)

    def _check_size(self, height: Any, width: Any) -> list[tf.Operation]:
        if not (isinstance(height, int) and isinstance(width, int)):
            height, width = tf.cast(height, tf.int64), tf.cast(width, tf.int64)
        size = height * width * width * _BYTES_PER_PAIR
        message = (
            "PermutationLMCollator: {} rows of width {} would take {} bytes, and `max_bytes` is "
            f"{self.max_bytes}. Lower the batch size or `max_length`, or raise the limit."
        )
        return checks.require(size <= self.max_bytes, message, height, width, size)

    def _derive(self, tokens: Tensors, real: tf.Tensor, seed: tf.Tensor | None) -> Tensors:
        ids = tokens["input_ids"]
        height, width = rows.size(ids, 0), rows.size(ids, 1)
        outputs = {"target_mapping": permutation.identity(real)}
        if seed is None or not self.plm_probability:
            nothing_blocked = tf.zeros([height, width, width])
            return {**outputs, "labels": labels.nothing(ids), "perm_mask": nothing_blocked}
        keys = draws.row_keys(seed, ids, real)
        eligible = selection.ordinary_tokens(tokens, real, self.spec.special_token_ids)
        spans = permutation.pick_spans(keys, ids, self.plm_probability, self.max_span_length)
        targets = eligible & spans
        return {
            **outputs,
            "input_ids": replacement.hide(ids, targets, self._mask_id),
            "labels": labels.only(targets, ids),
            "perm_mask": tf.cast(permutation.blocked(keys, targets), tf.float32),
        }
