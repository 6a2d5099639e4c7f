"""Cuts texts in three, and orders the parts for filling in the middle."""

from collections.abc import Sequence

import tensorflow as tf

from keras_collators.ops import answers, rows
from keras_collators.ops.draws import Draws


def cut(texts: tf.Tensor, draws: Draws, moved: tf.Tensor) -> tf.Tensor:
    """Prefix, middle and suffix, `[batch, 3]`. A text that is not `moved` is all prefix."""
    length = answers.length(texts)[:, tf.newaxis]
    one, other = (tf.where(moved, draws.integers(length + 1, "row"), length) for _ in range(2))
    bounds = [0 * length, tf.minimum(one, other), tf.maximum(one, other), length]
    parts = [answers.characters(texts, bounds[i][:, 0], bounds[i + 1][:, 0]) for i in range(3)]
    return tf.stack(parts, axis=1)


def arrange(
    parts: tf.RaggedTensor,
    moved: tf.Tensor,
    spm: tf.Tensor,
    sentinels: Sequence[int],
    leading: Sequence[int],
    trailing: Sequence[int],
) -> tf.RaggedTensor:
    """Joins each text's three rows of `parts` and the fixed ids into one row."""
    fixed = [*sentinels, *leading, *trailing]
    values = tf.concat([tf.constant(fixed, parts.dtype), parts.values], 0)
    starts = tf.split(tf.reshape(rows.splits(parts)[:-1], [-1, 3]) + len(fixed), 3, axis=1)
    prefix, middle, suffix = tf.split(tf.reshape(rows.lengths(parts), [-1, 3]), 3, axis=1)
    marker, late = tf.cast(moved, tf.int32), tf.cast(moved & spm, tf.int32)
    stretches = [  # Each one's start among the values, and its length.
        (3, len(leading)),
        (0, marker),
        (starts[0], prefix * (1 - late)),
        (1, marker),
        (starts[2], suffix),
        (2, marker),
        (starts[0], prefix * late),
        (starts[1], middle),
        (3 + len(leading), len(trailing)),
    ]
    first, counts = (
        tf.concat([tf.zeros_like(marker) + value for value in column], axis=1)
        for column in zip(*stretches, strict=True)
    )
    index = tf.ragged.range(tf.reshape(first, [-1]), tf.reshape(first + counts, [-1]))
    splits = index.row_splits[:: len(stretches)]
    return tf.RaggedTensor.from_row_splits(tf.gather(values, index.values), splits, validate=False)
