"""Numbers and pieces out of files that are held as string tensors.

Reading past the end of a file gives zeros, so a header that is cut short raises nothing here.
"""

from typing import Any

import tensorflow as tf


def piece(files: tf.Tensor, start: Any, length: Any) -> tf.Tensor:
    """Up to `length` bytes of each file."""
    ends = tf.cast(tf.strings.length(files), tf.int64)
    start = tf.minimum(tf.cast(start, tf.int64), ends)
    length = tf.maximum(tf.cast(length, tf.int64), tf.zeros_like(start))
    return tf.strings.substr(files, start, length)


def octets(files: tf.Tensor, start: Any, count: int) -> tf.Tensor:
    """`count` bytes of each file, as int64 along a new last axis."""
    raw = tf.io.decode_raw(piece(files, start, count), tf.uint8, fixed_length=count)
    return tf.cast(raw, tf.int64)


def little(values: tf.Tensor, start: int, count: int) -> tf.Tensor:
    """The little-endian number in some `octets`."""
    return _weighted(values, start, [256**place for place in range(count)])


def big(values: tf.Tensor, start: int, count: int) -> tf.Tensor:
    """The big-endian number in some `octets`."""
    return _weighted(values, start, [256**place for place in reversed(range(count))])


def _weighted(values: tf.Tensor, start: int, weights: list[int]) -> tf.Tensor:
    chosen = tf.gather(values, list(range(start, start + len(weights))), axis=-1)
    return tf.reduce_sum(chosen * tf.constant(weights, tf.int64), -1)


def starts(files: tf.Tensor, text: bytes) -> tf.Tensor:
    """Whether each file starts with `text`."""
    return tf.equal(tf.strings.substr(files, 0, len(text)), text)


def after(files: tf.Tensor, text: bytes) -> tf.Tensor:
    """What follows the first `text` in each of a vector of files, or "" if there is none."""
    indices, values, _ = tf.raw_ops.StringSplitV2(input=files, sep=text, maxsplit=1)
    later = tf.where(tf.equal(indices[:, 1], 1))[:, 0]
    rows = tf.gather(indices, later)[:, :1]
    return tf.tensor_scatter_nd_update(tf.zeros_like(files), rows, tf.gather(values, later))


def among(values: tf.Tensor, *choices: int) -> tf.Tensor:
    """Whether each value is one of the choices."""
    return tf.reduce_any(tf.equal(values[..., None], tf.constant(choices, values.dtype)), -1)
