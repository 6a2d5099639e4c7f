"""Batches of examples of similar length."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.data.transforms.streams import as_element, batch_examples, named, no_autograph
from keras_collators.features import lengths

_check = Arguments("collate")
_LENGTH_STEP = 8


def batch_by_length(
    dataset: tf.data.Dataset,
    batch_size: int | None,
    boundaries: Sequence[int] | None,
    tokens_per_batch: int | None,
    drop_remainder: bool,
) -> tf.data.Dataset:
    """Groups examples into buckets, each holding the lengths up to and including its boundary."""
    bounds = _checked_boundaries(boundaries)
    if tokens_per_batch is not None:
        tokens_per_batch = _check.integer("tokens_per_batch", tokens_per_batch)
        bounds = _extended(bounds, tokens_per_batch)
    elif batch_size is None:
        raise ValueError(
            "collate: bucket_boundaries groups single examples, so it needs batch_size or "
            "tokens_per_batch. If the dataset holds batches, call unbatch() on it first."
        )
    num_buckets = len(bounds) + 1

    @no_autograph
    def key_of(*example: Any) -> tf.Tensor:
        if (size := lengths.rows_and_length(named(as_element(example)))) is None:
            raise ValueError(
                "collate: bucket_boundaries and tokens_per_batch measure an example's ids: "
                "input_ids, first_ids and second_ids, or prompt_ids, chosen_ids and rejected_ids. "
                f"Tokenize before batching. Got {example!r}."
            )
        rows, length = size
        bucket = tf.math.count_nonzero(tf.constant(bounds, tf.int64) < tf.cast(length, tf.int64))
        if tokens_per_batch is None:
            return bucket
        return bucket + num_buckets * tf.cast(rows, tf.int64)

    @no_autograph
    def size_of(key: tf.Tensor) -> Any:
        if tokens_per_batch is None:
            return tf.constant(batch_size, tf.int64)
        widths = tf.constant([*bounds, tokens_per_batch], tf.int64)
        tokens = tf.gather(widths, key % num_buckets) * tf.maximum(key // num_buckets, 1)
        return tf.clip_by_value(tokens_per_batch // tokens, 1, batch_size or tokens_per_batch)

    return dataset.group_by_window(
        key_of,
        lambda key, window: batch_examples(window, size_of(key), drop_remainder),
        window_size_func=size_of,
    )


def _checked_boundaries(boundaries: Sequence[int] | None) -> list[int]:
    if boundaries is None:
        return []
    bounds = list(boundaries) if hasattr(boundaries, "__iter__") else []
    for bound in bounds:
        _check.integer("bucket_boundaries", bound, 1, 2**62)
    if not bounds or any(a >= b for a, b in pairwise(bounds)):
        raise ValueError(
            "collate: bucket_boundaries must be a list of rising lengths, such as [64, 128, 256], "
            f"got {boundaries!r}."
        )
    return [int(bound) for bound in bounds]


def _extended(bounds: list[int], limit: int) -> list[int]:
    """Adds boundaries about an eighth apart, until a batch of `limit` tokens is a single row."""
    bounds = bounds.copy() or [_LENGTH_STEP]
    while bounds[-1] < limit:
        bounds.append((bounds[-1] * 9 // 8 // _LENGTH_STEP + 1) * _LENGTH_STEP)
    return bounds
