"""Index arithmetic on flat tensors. Every position is an int32."""

from typing import Any

import tensorflow as tf


def positions(flags: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(tf.where(flags), [-1]), tf.int32)


def previous(values: tf.Tensor, fill: Any) -> tf.Tensor:
    """Each element's left neighbour."""
    return tf.concat([tf.constant([fill], values.dtype), values], 0)[:-1]


def following(values: tf.Tensor, fill: Any, step: int = 1) -> tf.Tensor:
    """The element `step` places to the right of each."""
    return tf.concat([values, tf.constant([fill] * step, values.dtype)], 0)[step:]


def lengths_of(splits: tf.Tensor) -> tf.Tensor:
    return splits[1:] - splits[:-1]


def splits_of(lengths: tf.Tensor) -> tf.Tensor:
    return tf.concat([[0], tf.cumsum(lengths)], 0)


def ranges(starts: tf.Tensor, lengths: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """All of `range(start, start + length)` in a row, and the splits between them."""
    splits, values = tf.raw_ops.RaggedRange(
        starts=starts, limits=starts + lengths, deltas=tf.ones([], starts.dtype), Tsplits=tf.int32
    )
    return values, splits


def repeat(values: tf.Tensor, counts: tf.Tensor) -> tf.Tensor:
    """`tf.repeat` for int32, in a few cheap ops: the low half of an int64 does the counting."""
    counted, _ = ranges(tf.cast(values, tf.int64) * 2**32, tf.cast(counts, tf.int64))
    return tf.cast(tf.bitwise.right_shift(counted, 32), tf.int32)


def search(ascending: tf.Tensor, values: tf.Tensor, side: str = "left") -> tf.Tensor:
    """`tf.searchsorted` for vectors, in fewer ops."""
    op = tf.raw_ops.LowerBound if side == "left" else tf.raw_ops.UpperBound
    found = op(sorted_inputs=tf.expand_dims(ascending, 0), values=tf.expand_dims(values, 0))
    return tf.reshape(found, [-1])


def scatter(at: tf.Tensor, values: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """`size` zeros with `values` added `at` these positions. It is far faster than `put`."""
    return tf.raw_ops.UnsortedSegmentSum(data=values, segment_ids=at, num_segments=size)


def flags(at: tf.Tensor, size: tf.Tensor) -> tf.Tensor:
    """`size` flags that are true `at` these positions: the inverse of `positions`."""
    return tf.cast(scatter(at, tf.ones_like(at), size), tf.bool)


def put(values: tf.Tensor, at: tf.Tensor, updates: tf.Tensor) -> tf.Tensor:
    return tf.tensor_scatter_nd_update(values, tf.expand_dims(at, 1), updates)


def splice(
    size: tf.Tensor, at: tf.Tensor, removed: tf.Tensor, added: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Plans edits: at each sorted position, `removed` old elements give way to `added` new ones.

    Returns indices into the `size` old elements followed by all the new ones, and where each
    edit begins in the result.
    """
    kept_starts = tf.concat([[0], at + removed], 0)
    kept_lengths = tf.concat([at, [size]], 0) - kept_starts
    starts = tf.stack([kept_starts, size + splits_of(added)], 1)
    lengths = tf.stack([kept_lengths, tf.concat([added, [0]], 0)], 1)
    index, splits = ranges(tf.reshape(starts, [-1]), tf.reshape(lengths, [-1]))
    return index, splits[1:-2:2]


def runs_of(flags: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Where runs of true flags start and end. The last flag must be false."""
    edges = positions(flags != previous(flags, False))
    return edges[::2], edges[1::2]
