"""BART's noise: spans of Poisson lengths, and sentences in a random order."""

import itertools
import math

import numpy as np
import tensorflow as tf

from keras_collators.ops import compaction, compilation, draws, padding, rows, spans

# A row draws twice the spans that it needs on average, and these more.
_SPARE_SPANS = 32


def pick(
    keys: draws.RowKeys, eligible: tf.Tensor, density: float, mean_length: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Marks the noise, and lists the columns that spans with no length precede, among -1s."""
    length, width = rows.count(eligible), rows.size(eligible, 1)
    noise = spans.scale(length, density)
    most = spans.scale(width, 2 * density / mean_length) + _SPARE_SPANS
    slots = tf.range(most)[tf.newaxis]

    # Spans are drawn until they cover the noise, and the last is cut to fit.
    sizes = _poisson(draws.draw(keys, slots, stream=0), mean_length)
    ends = tf.cumsum(compilation.once(sizes), axis=1)
    count = tf.minimum(rows.count(rows.previous(ends, 0) < noise), length - noise + 1)
    ends = tf.where(slots < count - 1, ends, noise)
    # Rotating them keeps that shorter one from always being a row's last.
    turn = draws.below(draws.draw(keys, 0, stream=3), tf.maximum(count, 1))
    ends = compilation.once(_rotated(ends, count, turn))
    empty = tf.equal(ends, rows.previous(ends, 0))

    gap = spans.gaps(keys, length - noise, count, width, most)
    start, stop = spans.place(eligible, gap, ends)
    after_last = rows.count(padding.outside_run(~eligible, "right"))
    column = tf.where(start < 0, after_last, start)
    return rows.within(start, stop, width), tf.where((gap >= 0) & empty, column, -1)


def _rotated(ends: tf.Tensor, count: tf.Tensor, turn: tf.Tensor) -> tf.Tensor:
    """The `ends` of `count` spans, once the first `turn` of them have gone to the back.

    ends  2 5 6    turn 1    result  3 4 6
    """
    span = rows.columns(ends) + turn
    wraps, total = span >= count, rows.take(ends, count - 1, 0)
    old = rows.take(ends, tf.where(wraps, span - count, span), 0)
    return tf.where(wraps, old + total, old) - rows.take(ends, turn - 1, 0)


def _poisson(bits: tf.Tensor, mean: float) -> tf.Tensor:
    """Inverts the distribution function with integers, which every device compares alike."""
    counts = range(1, int(mean + 8 * mean**0.5) + 8)
    chances = itertools.accumulate(counts, lambda p, k: p * mean / k, initial=math.exp(-mean))
    bounds = [round(total * 2**32) for total in itertools.accumulate(chances)]
    bounds = [bound for bound in bounds if bound < 2**32]
    reached = bits[..., tf.newaxis] >= np.array(bounds, np.uint32)
    return tf.reduce_sum(tf.cast(reached, tf.int32), axis=-1)


def with_insertions(kept: tf.Tensor, inserted: tf.Tensor, side: str) -> tuple[tf.Tensor, tf.Tensor]:
    """For new rows of the same width: each column's old one, and whether it is an insertion.

    An insertion takes the features of the token before it, or else of the one after. One for
    which the row has no room is left out.

    kept      1 0 0 1        old column  0 0 3 -1
    inserted  1              is new      0 1 0  0
    """
    width = rows.size(kept, 1)
    added = tf.minimum(rows.count(inserted >= 0), width - rows.count(kept))
    flags = rows.scatter(tf.ones_like(inserted), tf.where(inserted < width, inserted, -1), width)
    before = tf.minimum(rows.count_so_far(flags > 0), added)
    new = compaction.with_room(kept, before, added, width, side)
    first = tf.reduce_min(tf.where(kept, rows.columns(kept), width), axis=1, keepdims=True)
    neighbour = tf.where(new.place > 0, rows.previous(new.source, -1), first)
    return compilation.once(tf.where(new.is_new, neighbour, new.source)), new.is_new


def shuffle_sentences(keys: draws.RowKeys, movable: tf.Tensor, stops: tf.Tensor) -> tf.Tensor:
    """Each column's old one. A sentence ends with a run of `stops`, and passes no fixed token."""
    stretch = rows.count_so_far(~(movable & rows.previous(movable, False)))
    sentence = rows.count_so_far(rows.previous(stops, False) & ~stops)
    turn = draws.draw(keys, sentence, stream=2)
    order = tf.cast(stretch, tf.int64) * 2**32 + tf.cast(turn, tf.int64)
    # Equal keys keep their order.
    return tf.math.top_k(-order, rows.size(order, 1)).indices
