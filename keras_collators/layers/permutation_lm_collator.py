"""XLNet's objective."""

import dataclasses
import math
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features.batch import Batch
from keras_collators.keys import INPUT_IDS, LABELS, PERM_MASK, TARGET_MAPPING
from keras_collators.layers.collation import Outputs
from keras_collators.layers.options import RandomOptions
from keras_collators.layers.random_collator import RandomCollator
from keras_collators.ops import (
    checks,
    labels,
    padding,
    permutation,
    replacement,
    rows,
    selection,
)
from keras_collators.ops.draws import Draws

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

    Each span lies in a context of `span / plm_probability` tokens. Both halves of a row share one
    random order, and the first half comes first. A target sees only earlier targets, and no other
    token sees any. `max_span_length` is at most 1,024.
    """

    writes = {LABELS: "token", PERM_MASK: "example", TARGET_MAPPING: "example"}

    def __init__(
        self,
        tokenizer: Any,
        *,
        plm_probability: float = 1 / 6,
        max_span_length: int = 5,
        max_bytes: int = 2**31,
        **kwargs: Unpack[RandomOptions],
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

    def prepare(self, batch: Batch, draws: Draws) -> Outputs:
        ids = batch[INPUT_IDS]
        height = rows.size(ids.row_splits, 0) - 1
        with tf.control_dependencies(self._check_size(height, self._layout.width(batch.longest))):
            return {INPUT_IDS: ids.with_values(tf.identity(ids.values))}

    def _check_size(self, height: rows.Size, width: rows.Size) -> list[tf.Operation]:
        if not (isinstance(height, int) and isinstance(width, int)):
            height, width = tf.cast(height, tf.int64), tf.cast(width, tf.int64)
        size = height * width * width * _BYTES_PER_PAIR
        message = (
            "PermutationLMCollator: {} rows of width {} would take {} bytes, and `max_bytes` is "
            f"{self.max_bytes}. Lower the batch size or `max_length`, or raise the limit."
        )
        return checks.require(size <= self.max_bytes, message, height, width, size)

    def transform(self, batch: Batch, draws: Draws) -> Outputs:
        ids = batch[INPUT_IDS]
        height, width = rows.size(ids, 0), rows.size(ids, 1)
        outputs = {TARGET_MAPPING: permutation.identity(batch.real)}
        if draws.seed is None or not self.plm_probability:
            nothing_blocked = tf.zeros([height, width, width])
            return {**outputs, LABELS: labels.nothing(ids), PERM_MASK: nothing_blocked}
        keys = draws.keys()
        eligible = selection.ordinary_tokens(batch, self.spec.special_token_ids)
        picked = permutation.pick_spans(keys, ids, self.plm_probability, self.max_span_length)
        targets = eligible & picked
        return {
            **outputs,
            INPUT_IDS: replacement.hide(ids, targets, self._mask_id),
            LABELS: labels.only(targets, ids),
            PERM_MASK: tf.cast(permutation.blocked(keys, targets), tf.float32),
        }
