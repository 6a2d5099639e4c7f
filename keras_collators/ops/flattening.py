"""Documents in one stream of tokens."""

import tensorflow as tf

from keras_collators.keys import INPUT_IDS, VISION_MASK
from keras_collators.ops import checks, compilation, padding, prompts, rows, splitting


def number_documents(starts: tf.Tensor, splits: tf.Tensor, empty_rows: bool) -> tf.Tensor:
    """For each token its document from 1, and then their count. The first token always starts one.

    With `empty_rows`, such a row counts as a document too.
    """
    index = tf.range(rows.size(starts, 0))
    begun = tf.pad(
        tf.cast((starts | tf.equal(index, 0)) & (index < splits[-1]), tf.int32), [[0, 1]]
    )
    if empty_rows:
        empty = tf.cast(tf.equal(splits[1:], splits[:-1]), tf.int32)
        begun += tf.math.unsorted_segment_sum(empty, splits[:-1], rows.size(begun, 0))
    return tf.cumsum(begun)


def offsets(numbers: tf.Tensor, total: tf.Tensor, count: rows.Size) -> tf.Tensor:
    """Where the first `count` numbered documents begin, and the last one ends."""
    # XLA's `searchsorted` would compare every token with every document.
    tokens = tf.minimum(numbers[:-1], count + 1)
    sizes = tf.math.unsorted_segment_sum(tf.ones_like(tokens), tokens, count + 2)
    return tf.minimum(tf.cumsum(sizes)[:-1], total)


def regrouped(tokens: rows.Rows, bounds: tf.Tensor) -> rows.Rows:
    """The same flat values, with a row for each document."""
    ids = tf.RaggedTensor.from_row_splits(tokens[INPUT_IDS].values, bounds, validate=False)
    return {name: ids.with_values(feature.values) for name, feature in tokens.items()}


def split(
    tokens: rows.Rows, limit: int, find: splitting.FindPrompts | None, height: int | None
) -> tuple[rows.Rows, tf.Tensor]:
    """A row for each part of each document, and their number. `height` adds empty rows."""
    splits, total = rows.splits(tokens[INPUT_IDS]), rows.size(tokens[INPUT_IDS].values, 0)
    parts, context = splitting.split(splits, limit, total, find), splitting.context_length(limit)
    most = total + total // (limit - context) * context
    if VISION_MASK in tokens and compilation.in_xla():  # A part may repeat more than its context.
        most += total
        checks.require(tf.reduce_sum(parts.length) <= most, "The parts repeat too many tokens.")
    source = rows.ranges(parts.source, parts.length, most)
    values = {name: tf.gather(feature.values, source) for name, feature in tokens.items()}
    if find:
        values |= prompts.without_context(
            values, rows.ranges(-parts.context, parts.length, most) < 0
        )
    # An empty row stays a document, but those at the end may only be filling up to `height`.
    empty = tf.equal(splits[1:], splits[:-1]) & ((splits[:-1] < splits[-1]) | (height is None))
    slots = rows.size(parts.length, 0)
    kept = (parts.length > 0) | rows.flagged(tf.where(empty, parts.last, -1), slots)
    numbers = rows.running_total(kept)
    count = height or (slots if compilation.in_xla() else numbers[-1])
    row = tf.where(kept & (numbers[:-1] < count), numbers[:-1], -1)
    bounds = rows.running_total(tf.math.unsorted_segment_sum(parts.length, row, count))
    ids = tf.RaggedTensor.from_row_splits(values[INPUT_IDS], bounds, validate=False)
    return {name: ids.with_values(value) for name, value in values.items()}, numbers[-1]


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
