"""BART's noise: spans of Poisson lengths, and sentences in a random order."""

import itertools
import math

import numpy as np
import tensorflow as tf

from keras_collators.ops import draws, padding, rows, spans

# A row draws twice the spans that it needs on average, and these more.
_SPARE_SPANS = 32


def pick(
    keys: draws.RowKeys, eligible: tf.Tensor, density: float, mean_length: float
) -> tuple[tf.Tensor, tf.Tensor]:
    """Marks the noise, and in `width + 1` columns the places of spans with no length."""
    length, width = rows.count(eligible), rows.size(eligible, 1)
    noise = spans.scale(length, density)
    most = spans.scale(width, 2 * density / mean_length) + _SPARE_SPANS
    slots = tf.range(most)[tf.newaxis]

    # Spans are drawn until they cover the noise, and the last is cut to fit.
    ends = tf.cumsum(_poisson(draws.draw(keys, slots, stream=0), mean_length), axis=1)
    count = tf.minimum(rows.count(rows.previous(ends, 0) < noise), length - noise + 1)
    ends = tf.where(slots < count - 1, ends, noise)
    # Rotating them keeps that shorter one from always being a row's last.
    cycle = tf.maximum(count, 1)
    turned = (slots + draws.below(draws.draw(keys, 0, stream=3), cycle)) % cycle
    sizes = ends - rows.previous(ends, 0)
    sizes = rows.take(rows.as_ragged(sizes), tf.where(slots < count, turned, -1), 0)

    gap = spans.gaps(keys, length - noise, count, width, most)
    start, stop = spans.place(eligible, gap, tf.cumsum(sizes, axis=1))
    after_last = rows.count(padding.outside_run(~eligible, "right"))
    column = tf.where(start < 0, after_last, start)
    column = tf.where((gap >= 0) & tf.equal(sizes, 0), column, -1)
    return rows.within(start, stop, width), rows.scatter(
        tf.ones_like(column), column, width + 1
    ) > 0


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
    inserted  0 1 0 0 0      is new      0 1 0  0
    """
    height, width = rows.size(kept, 0), rows.size(kept, 1)
    inserted &= rows.count_so_far(inserted) <= width - rows.count(kept)
    kept = tf.pad(kept, [[0, 0], [0, 1]])
    cells = tf.reshape(tf.stack([inserted, kept], axis=2), [height, 2 * width + 2])
    cell = spans.close_up(cells, width, side)
    is_new = (cell >= 0) & tf.equal(cell % 2, 0)
    follows = rows.previous(cell >= 0, False)
    return cell // 2 - tf.cast(is_new & follows, tf.int32), is_new


def shuffle_sentences(keys: draws.RowKeys, movable: tf.Tensor, stops: tf.Tensor) -> tf.Tensor:
    """Each column's old one. A sentence ends with a run of `stops`, and passes no fixed token."""
    stretch = rows.count_so_far(~(movable & rows.previous(movable, False)))
    sentence = rows.count_so_far(rows.previous(stops, False) & ~stops)
    turn = draws.draw(keys, sentence, stream=2)
    order = tf.cast(stretch, tf.int64) * 2**32 + tf.cast(turn, tf.int64)
    # Equal keys keep their order.
    return tf.math.top_k(-order, rows.size(order, 1)).indices
