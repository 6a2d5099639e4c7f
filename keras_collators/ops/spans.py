"""The noise spans of T5 and UL2."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from keras_collators.ops import compaction, draws, padding, rows, selection
from keras_collators.ops.rows import Size


class Noise(NamedTuple):
    """The rates of span corruption, and how many sentinels there are to mark spans."""

    density: float
    mean_span_length: float
    sentinels: int

    def rates(self) -> tuple[int, int, int]:
        """The fields as `_sizes` takes them."""
        return _fixed_point(self.density), _fixed_point(1 / self.mean_span_length), self.sentinels

    def sizes(self, length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """How many of `length` tokens are noise, and in how many spans. One token stays clean."""
        return _sizes(length, *self.rates())

    def bounds(self, width: Size) -> tuple[Size, Size]:
        """Upper bounds of `sizes` for rows of up to `width` tokens: static if it is."""
        noise = _most(scale(width, self.density), 1)
        return noise, _least(_most(scale(noise, 1 / self.mean_span_length), 1), self.sentinels)


class Suffix(NamedTuple):
    """One span that ends a row. Its length is uniform, and a share `density` on average."""

    density: float

    def bound(self, length: Size) -> Size:
        """The longest suffix. One token stays for the prefix."""
        return _least(_most(scale(length, 2 * self.density), 1), _most(length - 1, 0))

    def pick(
        self, keys: draws.RowKeys, eligible: tf.Tensor, real: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Marks it and its first token. Special tokens belong to it, unless they end the row."""
        text = padding.between_ends(eligible) & real
        length = rows.count(text)
        longest = self.bound(length)
        shortest = _least(_most(scale(length, 2 * self.density - 1), 1), longest)
        size = shortest + draws.below(draws.draw(keys, 0, stream=2), longest - shortest + 1)
        place = rows.count_so_far(text) - (length - size)
        return text & (place > 0), text & tf.equal(place, 1)


class Mixture(NamedTuple):
    """Several kinds of noise, and the index of each row's as a column."""

    kinds: Sequence[Noise | Suffix]
    choice: tf.Tensor

    def sizes(self, length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """As `Noise.sizes`, with no span in a row that gets a suffix."""
        rates = [kind.rates() if isinstance(kind, Noise) else (0, 0, 0) for kind in self.kinds]
        return _sizes(length, *tf.unstack(tf.gather(rates, self.choice), axis=2))

    def bounds(self, width: Size) -> tuple[Size, Size]:
        each = [kind.bounds(width) for kind in self.kinds if isinstance(kind, Noise)]
        return _most(*(noise for noise, _ in each)), _most(*(spans for _, spans in each))

    def most_labels(self, width: Size) -> Size:
        """An upper bound of a row's noise and sentinels."""
        return _most(
            *(
                sum(k.bounds(width)) if isinstance(k, Noise) else k.bound(width) + 1
                for k in self.kinds
            )
        )

    def pick(
        self, keys: draws.RowKeys, eligible: tf.Tensor, real: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Marks the noise, and the first token of each span. All rows' spans are laid at once."""
        has_spans = any(isinstance(kind, Noise) for kind in self.kinds)
        noisy = pick(keys, eligible, self) if has_spans else tf.zeros_like(real)
        first = noisy & ~rows.previous(noisy, False)
        for index, kind in enumerate(self.kinds):
            if isinstance(kind, Suffix):
                suffix, start = kind.pick(keys, eligible, real)
                chosen = tf.equal(self.choice, index)
                noisy, first = noisy | (suffix & chosen), first | (start & chosen)
        return noisy, first


def _sizes(
    length: tf.Tensor, density: Size, span_rate: Size, sentinels: Size
) -> tuple[tf.Tensor, tf.Tensor]:
    noise = tf.minimum(tf.maximum(_times(length, density), 1), tf.maximum(length - 1, 0))
    spans = tf.minimum(tf.maximum(_times(noise, span_rate), 1), sentinels)
    return noise, tf.minimum(spans, tf.minimum(noise, length - noise + 1))


def _most(*counts: Size) -> Size:
    """The maximum: a Python int if all are."""
    static = all(isinstance(count, int) for count in counts)
    return functools.reduce(max if static else tf.maximum, counts)


def _least(*counts: Size) -> Size:
    return -_most(*(-count for count in counts))


def scale(count: Size, factor: float) -> Size:
    """`round(count * factor)` in integers, because devices round floats differently."""
    return _times(count, _fixed_point(factor))


def _fixed_point(factor: float) -> int:
    return round(factor * 2**30)


def _times(count: Size, fixed_point: Size) -> Size:
    if isinstance(count, int):
        return (count * fixed_point + 2**29) // 2**30
    if not isinstance(fixed_point, int):
        fixed_point = tf.cast(fixed_point, tf.int64)
    product = tf.cast(count, tf.int64) * fixed_point + 2**29
    return tf.cast(tf.bitwise.right_shift(product, 30), tf.int32)


def pick(keys: draws.RowKeys, eligible: tf.Tensor, noise: Noise | Mixture) -> tf.Tensor:
    """Marks noise tokens, uniformly over all ways to place spans that don't touch.

    Spans are laid over the eligible tokens, and one that meets another token ends there.
    """
    length = rows.count(eligible)
    noise_length, span_count = noise.sizes(length)
    width = rows.size(eligible, 1)
    most_noise, most_spans = noise.bounds(width)

    # Whole blocks of slots are counted fastest.
    slots = tf.range(padding.round_up(most_noise, rows.BLOCK))[tf.newaxis]
    between_noise = (slots > 0) & (slots < noise_length)
    cuts = selection.lowest(draws.draw(keys, slots, stream=0), between_noise, span_count - 1)
    # Span i ends after `cut[i]` noise tokens, and starts after `gap[i]` clean ones.
    cut = compaction.close_up(cuts, most_spans, "right")
    gap = gaps(keys, length - noise_length, span_count, width, most_spans)
    return rows.within(*place(eligible, gap, tf.where(cut < 0, noise_length, cut)), width)


def gaps(
    keys: draws.RowKeys, clean: tf.Tensor, count: tf.Tensor, width: Size, most: Size
) -> tf.Tensor:
    """How many of the `clean` tokens precede each of `count` spans: all different, then -1."""
    # A row with a span has fewer clean tokens than columns, so no slot is missing.
    slots = tf.range(width)[tf.newaxis]
    chosen = selection.lowest(draws.draw(keys, slots, stream=1), slots <= clean, count)
    return compaction.close_up(chosen, most, "right")


def place(eligible: tf.Tensor, gap: tf.Tensor, ends: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The columns where spans start and stop, or -1. `ends` sums their lengths so far.

    eligible  0 1 1 1 0 1 1    gap   0 1    start  1 3
                               ends  1 3    stop   2 4, as column 4 is in the way
    """
    width, length = rows.size(eligible, 1), rows.count(eligible)
    columns, offset = compaction.partition(eligible), rows.previous(ends, 0)
    rank = gap + offset
    start = rows.take(columns, tf.where((gap >= 0) & (rank < length), rank, -1), -1)
    # Of the other tokens, `start - rank` lie before the span.
    barrier = rows.take(columns, length + start - rank, -1)
    stop = tf.minimum(start + ends - offset, tf.where(barrier < 0, width, barrier))
    return start, tf.where(start < 0, -1, stop)
