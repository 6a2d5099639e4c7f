"""Index arithmetic on flat tensors. Every position is an int32."""

from typing import NamedTuple

import numpy as np
import tensorflow as tf


def positions(flags: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.reshape(tf.where(flags), [-1]), tf.int32)


def splits_at(starts: tf.Tensor) -> tf.Tensor:
    return positions(tf.concat([starts, [True]], 0))


def take(values: tf.Tensor | np.ndarray, at: tf.Tensor) -> tf.Tensor:
    """`tf.gather`, by a kernel that copies single values in 60% of the time."""
    return tf.raw_ops.GatherNd(params=values, indices=tf.expand_dims(at, -1))


def previous(values: tf.Tensor, fill: int | str) -> tf.Tensor:
    """Each element's left neighbour."""
    return tf.concat([tf.constant([fill], values.dtype), values], 0)[:-1]


def following(values: tf.Tensor, fill: int, step: int = 1) -> tf.Tensor:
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


class Splice(NamedTuple):
    """Edits: at each sorted position, `removed` old elements give way to `added` new ones."""

    at: tf.Tensor
    removed: tf.Tensor
    added: tf.Tensor

    def __call__(self, old: tf.Tensor, new: tf.Tensor) -> tf.Tensor:
        # The rows of one ragged tensor are what is kept and removed in turn, then what is added.
        count, size = tf.size(self.at), tf.shape(old)[0]
        cuts = tf.reshape(tf.stack([self.at, self.at + self.removed], 1), [-1])
        edits = tf.range(count + 1)
        rows = tf.reshape(tf.stack([2 * edits, 2 * count + 1 + edits], 1), [-1])[:-1]
        return tf.raw_ops.RaggedGather(
            params_nested_splits=[tf.concat([[0], cuts, size + splits_of(self.added)], 0)],
            params_dense_values=tf.concat([old, new], 0),
            indices=rows,
            OUTPUT_RAGGED_RANK=1,
        ).output_dense_values

    def move(self, splits: tf.Tensor) -> tf.Tensor:
        """Where old positions are afterwards. An edit that starts at one comes after it."""
        return splits + take(splits_of(self.added - self.removed), search(self.at, splits))


def runs_of(flags: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Where runs of true flags start and end. The last flag must be false."""
    edges = positions(flags != previous(flags, False))
    return edges[::2], edges[1::2]
