"""Documents in one stream of tokens."""

import tensorflow as tf

from keras_collators.ops import compilation, padding, rows


def number_documents(starts: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    """0, then for each token its document from 1. The stream's first token always starts one."""
    index = tf.range(rows.size(starts, 0))
    return rows.running_total((starts | tf.equal(index, 0)) & (index < total))


def offsets(numbers: tf.Tensor, total: tf.Tensor, count: rows.Size) -> tf.Tensor:
    """Where the first `count` numbered documents begin, and the last one ends."""
    # XLA's `searchsorted` would compare every token with every document.
    tokens = tf.minimum(numbers[1:], count + 1)
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(tokens), tokens, count + 2)
    return tf.minimum(tf.cumsum(sizes)[:-1], total)


def resize(bounds: tf.Tensor, count: int) -> tf.Tensor:
    """The offsets of exactly `count` documents, with empty ones at the end."""
    return tf.gather(bounds, tf.minimum(tf.range(count + 1), rows.size(bounds, 0) - 1))


def document_starts(document_ids: tf.RaggedTensor) -> tf.Tensor:
    """Marks the first token of each document in packed rows."""
    values = document_ids.values
    # A masked token inside a document has the number 0.
    known = rows.latest(tf.not_equal(values, 0))
    values = rows.gather(values, known, known >= 0, 0)
    changes = tf.not_equal(values, rows.previous(values, 0))
    return rows.firsts(document_ids) | changes


def pad(values: tf.Tensor, total: tf.Tensor, width: rows.Size, fill: rows.Fill) -> tf.Tensor:
    """The first `total` values as one row of `width`."""
    values = values if compilation.in_xla() else values[:total]
    row = tf.RaggedTensor.from_row_splits(values, tf.stack([0, total]), validate=False)
    return padding.pad_right(row, width, fill)
