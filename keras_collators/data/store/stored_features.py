"""A feature of every example as flat values, with offsets for each axis that varies.

    rows     [[5, 6], [], [7]]
    values   5 6 7
    offsets  0 2 2 3

A string is one more such axis, of its bytes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import tensorflow as tf

from keras_collators.data.store.arrays import HeldArray, spans

STRING = "string"


class FlatFeature(NamedTuple):
    """One feature of some examples, on its way into a store.

    Attributes:
        values: `[count, *shape]`. Strings are uint8.
        lengths: For each varying axis, outermost first, the length of each of its lists.
        dtype: The name of the TensorFlow type that a reader gets.
    """

    values: np.ndarray
    lengths: tuple[np.ndarray, ...]
    dtype: str

    @classmethod
    def of(cls, feature: tf.Tensor | tf.RaggedTensor) -> Self:
        is_ragged = isinstance(feature, tf.RaggedTensor)
        values = (feature.flat_values if is_ragged else feature).numpy()
        lengths = [np.diff(s.numpy()) for s in (feature.nested_row_splits if is_ragged else ())]
        if feature.dtype == tf.string:
            for axis in range(1, values.ndim):
                lengths.append(np.full(np.prod(values.shape[:axis]), values.shape[axis]))
            lengths.append(np.fromiter(map(len, values.flat), np.int64, values.size))
            values = np.frombuffer(b"".join(values.flat), np.uint8)
        return cls(values, tuple(own.astype(np.int64) for own in lengths), feature.dtype.name)


class StoredFeature(NamedTuple):
    """One feature of a store, as `FlatFeature` describes it. `is_text` is false for files."""

    values: HeldArray
    offsets: Sequence[HeldArray]
    dtype: str
    is_text: bool = True

    def take(self, examples: tf.Tensor) -> tf.Tensor | tf.RaggedTensor:
        """A batch of these examples, in a graph."""
        indices, splits = examples, list[tf.Tensor]()
        for offsets in self.offsets:
            bounds = offsets.tensor()
            lists = spans(tf.gather(bounds, indices), tf.gather(bounds, indices + 1))
            indices, splits = lists.values, [*splits, lists.row_splits]
        values = self.values.take(indices)
        if self.dtype == STRING:
            values = _strings(values, splits.pop())
        values = tf.cast(values, self.dtype)
        return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)

    def item(self, index: int, depth: int = 0) -> Any:
        """One example's value, on the host: an array, a string, or lists of them."""
        if depth == len(self.offsets):
            return np.array(self.values.host[index], self.dtype)
        start, end = self.offsets[depth].host[index : index + 2]
        if depth + 1 < len(self.offsets):
            return [self.item(inner, depth + 1) for inner in range(start, end)]
        values = self.values.host[start:end]
        if self.dtype != STRING:
            return values.astype(self.dtype)
        return values.tobytes().decode() if self.is_text else values.tobytes()


def _strings(letters: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
    """No op makes a string of bytes, but a serialized tensor ends in them."""
    whole = tf.io.serialize_tensor(letters)
    starts = bounds[:-1] + (tf.cast(tf.strings.length(whole), tf.int64) - bounds[-1])
    return tf.reshape(tf.strings.substr(whole[None], starts, bounds[1:] - bounds[:-1]), [-1])
