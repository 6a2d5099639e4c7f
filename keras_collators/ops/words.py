"""Which pieces make up a word."""

import tensorflow as tf

from keras_collators.features.conversion import Feature
from keras_collators.ops import rows


def repeats(values: tf.Tensor) -> tf.Tensor:
    """Where a value equals its left neighbour."""
    return tf.equal(values, rows.previous(values, -1))


def numbers(continues: tf.Tensor, ordinary: tf.Tensor) -> tf.Tensor:
    """One number for all pieces of a word. A word never runs across a special token."""
    return rows.count_so_far(~(continues & rows.previous(ordinary, False)))


def listed(places: Feature, tokens: Feature) -> Feature:
    """Flags the tokens at `places` of ragged rows, or among the real cells of a dense mask."""
    if not isinstance(tokens, tf.RaggedTensor):
        flags = listed(places, rows.as_ragged(tokens))
        return rows.take(flags, tf.where(tokens, rows.count_so_far(tokens) - 1, -1), False)
    places = rows.as_ragged(places)
    row, _ = rows.locate(rows.splits(places), rows.size(places.values, 0))
    total = rows.size(tokens.values, 0)
    index = rows.look_up(
        tokens.with_values(tf.range(total)), row, tf.cast(places.values, tf.int32), -1
    )
    return tokens.with_values(tf.math.unsorted_segment_sum(tf.ones_like(index), index, total) > 0)
