"""A look-up table made of constants. A `tf.lookup` one is a resource, to be tracked and shipped."""

import numpy as np
import numpy.typing as npt
import tensorflow as tf

_LARGEST = 2**63 - 1


class Table:
    """Maps distinct int64 keys to int32 values, and every other key to `default`."""

    def __init__(self, keys: npt.ArrayLike, values: npt.ArrayLike, default: int) -> None:
        keys = np.asarray(keys, np.int64)
        order = np.argsort(keys)
        self._keys = np.append(keys[order], _LARGEST)
        self._values = np.append(np.asarray(values)[order], default).astype(np.int32)
        self._default = default

    def __call__(self, keys: tf.Tensor) -> tf.Tensor:
        known = tf.constant(self._keys)
        nearest = tf.raw_ops.LowerBound(sorted_inputs=known[None], values=tf.reshape(keys, [1, -1]))
        nearest = tf.reshape(nearest, tf.shape(keys))
        found = tf.gather(known, nearest) == keys
        return tf.where(found, tf.gather(self._values, nearest), self._default)


def fingerprints(strings: tf.Tensor) -> tf.Tensor:
    """Keys for strings: 63 bits, the same on every machine and in every release."""
    return tf.strings.to_hash_bucket_fast(strings, _LARGEST)
