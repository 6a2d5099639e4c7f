"""Gives a per-token feature the form of the ids, and checks that it has their lengths."""

import tensorflow as tf

from keras_collators.ops import checks, compilation, rows
from keras_collators.ops.rows import Feature


def same_rows(first: tf.RaggedTensor, second: tf.RaggedTensor) -> tf.Tensor:
    # As bytes, splits of different lengths compare unequal instead of failing to broadcast.
    splits = (tf.cast(first.row_splits, second.row_splits.dtype), second.row_splits)
    return tf.equal(*map(tf.io.serialize_tensor, splits))


def beside_ragged(feature: Feature, ids: tf.RaggedTensor, fill: rows.Fill, problem: str) -> Feature:
    feature = rows.as_ragged(feature)
    if feature.row_splits is ids.row_splits:
        return feature
    if compilation.in_xla():
        return rows.align(feature, ids, fill)
    message = problem + "Its rows end at {}, and those of the ids at {}."
    checked = checks.require(same_rows(feature, ids), message, feature.row_splits, ids.row_splits)
    with tf.control_dependencies(checked):
        values = tf.identity(feature.values)
    return ids.with_values(values)


def ragged_beside_dense(
    feature: tf.RaggedTensor, inside: tf.Tensor, fill: rows.Fill, problem: str
) -> tf.Tensor:
    """A row either covers all columns, or only those `inside` the padding."""
    lengths, real_lengths = rows.lengths(feature), rows.count(inside)[:, 0]
    full = tf.equal(lengths, rows.size(inside, 1))
    message = problem + "Its rows have {} values, for {} tokens."
    checks.require(
        tf.reduce_all(full | tf.equal(lengths, real_lengths)), message, lengths, real_lengths
    )
    among_real = tf.where(inside, rows.count_so_far(inside) - 1, -1)
    return rows.take(feature, tf.where(full[:, tf.newaxis], rows.columns(inside), among_real), fill)


def dense_beside_dense(feature: tf.Tensor, ids: tf.Tensor, problem: str) -> tf.Tensor:
    if not feature.shape[:2].is_compatible_with(ids.shape):
        raise ValueError(f"{problem}Its shape is {feature.shape}, and the ids' {ids.shape}.")
    shape, expected = tf.shape(feature)[:2], tf.shape(ids)
    message = problem + "Its shape is {}, and that of the ids {}."
    same = tf.reduce_all(tf.equal(shape, expected))
    with tf.control_dependencies(checks.require(same, message, shape, expected)):
        return tf.ensure_shape(feature, [*ids.shape, *feature.shape[2:]])
