"""Batches of examples of similar length."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import tensorflow as tf

from keras_collators.data.arguments import check_count
from keras_collators.data.transforms.streams import as_element, batch_examples, no_autograph

PAIR_SPECIAL_TOKENS = 3  # BOS A EOS B EOS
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
        check_count("collate", "tokens_per_batch", tokens_per_batch)
        bounds = _extended(bounds, tokens_per_batch)
    elif batch_size is None:
        raise ValueError(
            "collate: bucket_boundaries groups single examples, so it needs batch_size or "
            "tokens_per_batch. If the dataset holds batches, call unbatch() on it first."
        )
    num_buckets = len(bounds) + 1

    @no_autograph
    def key_of(*example: Any) -> tf.Tensor:
        rows, length = _rows_and_length(as_element(example))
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
        check_count("collate", "each of bucket_boundaries", bound)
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


def _rows_and_length(example: Any) -> tuple[Any, tf.Tensor]:
    """The number of rows that an example becomes, and the length of the longest."""
    features = example if isinstance(example, Mapping) else {"input_ids": example}
    if {"prompt_ids", "chosen_ids", "rejected_ids"} <= features.keys():
        answer = tf.maximum(tf.size(features["chosen_ids"]), tf.size(features["rejected_ids"]))
        return 2, tf.size(features["prompt_ids"]) + answer
    if {"first_ids", "second_ids"} <= features.keys():
        length = tf.size(features["first_ids"]) + tf.size(features["second_ids"])
        return 1, length + PAIR_SPECIAL_TOKENS
    ids: Any = features.get("input_ids")
    if not tf.is_tensor(ids) or not ids.dtype.is_integer or ids.shape.rank not in (1, 2):
        raise ValueError(
            "collate: bucket_boundaries and tokens_per_batch measure an example's ids: input_ids, "
            "first_ids and second_ids, or prompt_ids, chosen_ids and rejected_ids. Tokenize "
            f"before batching. Got {example!r}."
        )
    shape = ids.bounding_shape(out_type=tf.int32) if hasattr(ids, "row_splits") else tf.shape(ids)
    if ids.shape.rank == 2:
        return shape[0], shape[1]
    labels = features.get("labels")
    if labels is not None and labels.shape.rank == 1 and labels.shape[0] is None:
        return 1, tf.maximum(shape[0], tf.size(labels))  # A target can outgrow its source.
    return 1, shape[0]
