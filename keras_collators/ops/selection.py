"""Which tokens become targets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_collators.ops import draws, rows, vocabulary


def ordinary_tokens(batch: Mapping[str, tf.Tensor], special_ids: Sequence[int]) -> tf.Tensor:
    """Which cells of a padded batch are real, and special neither by id nor by their mask."""
    ordinary = tf.not_equal(batch["attention_mask"], 0)
    ordinary &= ~vocabulary.among(batch["input_ids"], special_ids)
    if "special_tokens_mask" in batch:
        ordinary &= tf.equal(batch["special_tokens_mask"], 0)
    return ordinary


def pick(
    bits: tf.Tensor, eligible: tf.Tensor, probability: float, at_least: int, at_most: int | None
) -> tf.Tensor:
    """Picks each eligible token with `probability`, within bounds on each row's count.

    The bounds move a row's threshold, so tokens that share a draw stay together and no part of
    the row is favoured. `at_most` wins over `at_least`.
    """
    picked = eligible & draws.chance(bits, probability)
    if at_least:
        picked |= lowest(bits, eligible, at_least)
    if at_most is not None:
        picked &= bits < _nth_lowest(bits, picked, at_most + 1)
    return picked


def lowest(bits: tf.Tensor, eligible: tf.Tensor, count: Any) -> tf.Tensor:
    """Marks each row's `count` lowest eligible draws, and any that tie with them."""
    return eligible & (bits <= _nth_lowest(bits, eligible, count)) & (count > 0)


def _nth_lowest(bits: tf.Tensor, eligible: tf.Tensor, n: Any) -> tf.Tensor:
    """Each row's n-th lowest draw, found bit by bit: far cheaper than a sort."""
    candidates = tf.where(eligible, bits, np.uint32(2**32 - 1))

    def try_bit(bit: tf.Tensor, found: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        raised = found + bit
        fits = rows.count(candidates < raised) < n
        found = tf.ensure_shape(tf.where(fits, raised, found), found.shape)
        return tf.bitwise.right_shift(bit, 1), found

    start = (tf.constant(2**31, tf.uint32), tf.zeros([rows.size(bits, 0), 1], tf.uint32))
    return tf.while_loop(lambda bit, _: bit > 0, try_bit, start)[1]
