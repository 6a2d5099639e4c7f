"""Between an answer's characters and its tokens."""

from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_collators.ops import rows

FIRST, LAST = 1, 2
_IMPOSSIBLE = -1e30
_SPACE = r"[\s\p{Z}]+"


class Span(NamedTuple):
    """Each window's best first and last column, and the sum of their logits."""

    first: tf.Tensor
    last: tf.Tensor
    score: tf.Tensor
    exists: tf.Tensor


def stripped(text: tf.Tensor, start: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """Texts without the whitespace around them, and where they then start and end."""
    tail = tf.strings.regex_replace(text, f"^{_SPACE}", "")
    core = tf.strings.regex_replace(tail, f"{_SPACE}$", "")
    start += length(text) - length(tail)
    return core, start, start + length(core)


def length(text: tf.Tensor) -> tf.Tensor:
    return tf.strings.length(text, "UTF8_CHAR")


def characters(text: tf.Tensor, start: tf.Tensor, end: tf.Tensor) -> tf.Tensor:
    """`text[start:end]` for each text, as far as it reaches."""
    start = tf.clip_by_value(start, 0, length(text))
    # The op refuses a start at the very end, so each text gets one character more.
    count = tf.maximum(tf.minimum(end, length(text)) - start, 0)
    return tf.strings.substr(text + " ", start, count, "UTF8_CHAR")


def text_numbers(
    starts: tf.RaggedTensor, special: tf.Tensor, marks: Sequence[tf.Tensor]
) -> tf.RaggedTensor:
    """Which text of a pair each token is from, and -1 for the template's.

    A text begins after a special token, where offsets go back, or where one of `marks` changes.

    starts   0  0  4  0  7  9  0
    special  1  0  0  1  0  0  1
    result  -1  0  0 -1  1  1 -1
    """
    bounds, values = rows.splits(starts), starts.values
    begins = rows.flagged(bounds, rows.size(values, 0)) | rows.previous(special, True)
    begins |= values < rows.previous(values, 0)
    for mark in marks:
        begins |= tf.not_equal(mark, rows.previous(mark, 0))
    begun = rows.running_total(begins & ~special)
    number = begun[1:] - rows.spread(tf.gather(begun, bounds[:-1]), starts).values - 1
    return starts.with_values(tf.where(special, -1, number))


def in_text(numbers: tf.RaggedTensor, which: str) -> tf.Tensor:
    """Flags the tokens of each row's "first" or "last" text."""
    values = tf.cast(numbers.values, tf.int32)
    if which == "first":
        return tf.equal(values, 0)
    last = rows.spread(row_maximum(numbers.with_values(values)), numbers).values
    return (values >= 0) & tf.equal(values, last)


def row_maximum(values: tf.RaggedTensor) -> tf.Tensor:
    """Each row's largest value, and the lowest of its type for an empty row."""
    row, _ = rows.locate(rows.splits(values), rows.size(values.values, 0))
    return tf.math.unsorted_segment_max(values.values, row, rows.size(values.row_splits, 0))[:-1]


def edges(
    offsets: tf.RaggedTensor, context: tf.Tensor, start: tf.Tensor, end: tf.Tensor
) -> tf.Tensor:
    """FIRST and LAST at the ends of the tokens that overlap an answer, if the row has all of it.

    A character may be split over several tokens, which then all belong to the answer.

    offsets   0-3  4-5  4-5  5-8  9-12     answer 4-7
    result     0    1    0    2    0
    """

    def highest(flags: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
        found = row_maximum(offsets.with_values(tf.where(flags, values, -(2**30))))
        return rows.spread(found, offsets).values

    starts, ends = offsets.values[:, 0], offsets.values[:, 1]
    start, end = (rows.spread(bound, offsets).values for bound in (start, end))
    whole = (-highest(context, -starts) <= start) & (highest(context, ends) >= end)
    inside = context & whole & (start < end) & (ends > start) & (starts < end)
    index = tf.range(rows.size(starts, 0))
    first, last = tf.equal(-index, highest(inside, -index)), tf.equal(index, highest(inside, index))
    return tf.where(first, FIRST, 0) + tf.where(last, LAST, 0)


def first_column(flags: tf.Tensor) -> tf.Tensor:
    """Where each row first has a flag, and -1 if it has none."""
    found = tf.reduce_min(tf.where(flags, rows.columns(flags), tf.int32.max), axis=1)
    return tf.where(tf.equal(found, tf.int32.max), -1, found)


def best_span(starts: tf.Tensor, ends: tf.Tensor, allowed: tf.Tensor, longest: int) -> Span:
    """The best span of up to `longest` tokens in each row of logits, without scoring every pair."""

    def candidates(logits: tf.Tensor, extra: int) -> tf.Tensor:
        masked = tf.where(allowed, tf.maximum(logits, _IMPOSSIBLE), _IMPOSSIBLE)
        return tf.pad(masked, [[0, 0], [0, extra]], constant_values=_IMPOSSIBLE)

    # The best end within reach of each start. The reach doubles with each step.
    ends, starts = candidates(ends, 1), candidates(starts, 1)
    best_end, reach = ends, 1
    while reach < longest:
        step = min(reach, longest - reach)
        further = tf.minimum(rows.columns(ends)[0] + step, rows.size(ends, 1) - 1)
        best_end, reach = tf.maximum(best_end, tf.gather(best_end, further, axis=1)), reach + step
    first = tf.argmax(starts + best_end, axis=1, output_type=tf.int32)
    distance = rows.columns(ends) - first[:, tf.newaxis]
    within = tf.where((distance >= 0) & (distance < longest), ends, 2 * _IMPOSSIBLE)
    score = tf.reduce_max(starts + best_end, axis=1)
    return Span(first, tf.argmax(within, 1, output_type=tf.int32), score, score > _IMPOSSIBLE / 2)
