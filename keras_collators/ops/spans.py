"""The noise spans of T5 and UL2."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_collators.ops import draws, padding, rows, selection


class Noise(NamedTuple):
    """The rates of span corruption, and how many sentinels there are to mark spans."""

    density: float
    mean_span_length: float
    sentinels: int

    def sizes(self, length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """How many of `length` tokens are noise, and in how many spans. One token stays clean."""
        noise = tf.minimum(tf.maximum(scale(length, self.density), 1), tf.maximum(length - 1, 0))
        spans = tf.clip_by_value(scale(noise, 1 / self.mean_span_length), 1, self.sentinels)
        return noise, tf.minimum(spans, tf.minimum(noise, length - noise + 1))

    def bounds(self, width: Any) -> tuple[Any, Any]:
        """Upper bounds of `sizes` for rows of up to `width` tokens: static if it is."""
        noise = _most(scale(width, self.density), 1)
        return noise, _least(_most(scale(noise, 1 / self.mean_span_length), 1), self.sentinels)


class Suffix(NamedTuple):
    """One span that ends a row. Its length is uniform, and a share `density` on average."""

    density: float

    def bound(self, length: Any) -> Any:
        """The longest suffix. One token stays for the prefix."""
        return _least(_most(scale(length, 2 * self.density), 1), _most(length - 1, 0))

    def pick(self, keys: draws.RowKeys, eligible: tf.Tensor, real: tf.Tensor) -> tf.Tensor:
        """Special tokens belong to it, but for those that end the row."""
        text = padding.between_ends(eligible) & real
        length = rows.count(text)
        longest = self.bound(length)
        shortest = _least(_most(scale(length, 2 * self.density - 1), 1), longest)
        size = shortest + draws.below(draws.draw(keys, 0, stream=2), longest - shortest + 1)
        return text & (rows.count_so_far(text) > length - size)


class Mixture(NamedTuple):
    """Several kinds of noise, and the index of each row's as a column."""

    kinds: Sequence[Noise | Suffix]
    choice: tf.Tensor

    def sizes(self, length: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """As `Noise.sizes`, with no span in a row that gets a suffix."""
        sizes = tf.zeros([2, 1, 1], tf.int32)
        for index, kind in enumerate(self.kinds):
            if isinstance(kind, Noise):
                sizes = tf.where(tf.equal(self.choice, index), tf.stack(kind.sizes(length)), sizes)
        return sizes[0], sizes[1]

    def bounds(self, width: Any) -> tuple[Any, Any]:
        each = [kind.bounds(width) for kind in self.kinds if isinstance(kind, Noise)]
        return _most(*(noise for noise, _ in each)), _most(*(spans for _, spans in each))

    def most_labels(self, width: Any) -> Any:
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
                suffix = kind.pick(keys, eligible, real) & tf.equal(self.choice, index)
                noisy |= suffix
                first |= suffix & tf.equal(rows.count_so_far(suffix), 1)
        return noisy, first


def _most(*counts: Any) -> Any:
    """The maximum: a Python int if all are."""
    static = all(isinstance(count, int) for count in counts)
    return functools.reduce(max if static else tf.maximum, counts)


def _least(*counts: Any) -> Any:
    return -_most(*(-count for count in counts))


def scale(count: Any, factor: float) -> Any:
    """`round(count * factor)` in integers, because devices round floats differently."""
    wide = count if isinstance(count, int) else tf.cast(count, tf.int64)
    scaled = (wide * round(factor * 2**30) + 2**29) // 2**30
    return scaled if isinstance(count, int) else tf.cast(scaled, tf.int32)


def pick(keys: draws.RowKeys, eligible: tf.Tensor, noise: Noise | Mixture) -> tf.Tensor:
    """Marks noise tokens, uniformly over all ways to place spans that don't touch.

    Spans are laid over the eligible tokens, and one that meets another token ends there.
    """
    length = rows.count(eligible)
    noise_length, span_count = noise.sizes(length)
    width = rows.size(eligible, 1)
    most_noise, most_spans = noise.bounds(width)

    # Span i ends after `cut[i]` noise tokens, and starts after `gap[i]` clean ones.
    slots = tf.range(most_noise)[tf.newaxis]
    between_noise = (slots > 0) & (slots < noise_length)
    cuts = selection.lowest(draws.draw(keys, slots, stream=0), between_noise, span_count - 1)
    cut = close_up(cuts, most_spans, "right")
    gap = gaps(keys, length - noise_length, span_count, width, most_spans)
    return rows.within(*place(eligible, gap, tf.where(cut < 0, noise_length, cut)), width)


def gaps(
    keys: draws.RowKeys, clean: tf.Tensor, count: tf.Tensor, width: Any, most: Any
) -> tf.Tensor:
    """How many of the `clean` tokens precede each of `count` spans: all different, then -1."""
    slots = tf.range(width + 1)[tf.newaxis]
    chosen = selection.lowest(draws.draw(keys, slots, stream=1), slots <= clean, count)
    return close_up(chosen, most, "right")


def place(eligible: tf.Tensor, gap: tf.Tensor, ends: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The columns where spans start and stop, or -1. `ends` sums their lengths so far."""
    width, offset = rows.size(eligible, 1), rows.previous(ends, 0)
    rank = tf.where(gap < 0, -1, gap + offset)
    start = rows.take(rows.as_ragged(close_up(eligible, width, "right")), rank, -1)
    barrier = rows.take(rows.as_ragged(close_up(~eligible, width, "right")), start - rank, -1)
    stop = tf.minimum(start + ends - offset, tf.where(barrier < 0, width, barrier))
    return start, tf.where(start < 0, -1, stop)


def close_up(kept: tf.Tensor, width: Any, side: str) -> tf.Tensor:
    """For new rows of the `kept` cells alone: each column's old one, and -1 at padding."""
    column = rows.count_so_far(kept) - 1
    if side == "left":
        column += width - rows.count(kept)
    old = tf.zeros_like(column) + rows.columns(kept)
    return rows.scatter(old + 1, tf.where(kept, column, -1), width) - 1


def make_room(
    kept: tf.Tensor, new: tf.Tensor, lead: tf.Tensor, width: Any, side: str
) -> tuple[tf.Tensor, tf.Tensor]:
    """As `close_up`, with the ids `new` (-1 for none) put after the first `lead` cells.

    kept  1 1 0 1     lead 1     old column   0 -1 -1  1  3
    new   8 9                    new id      -1  8  9 -1 -1
    """
    added, place = rows.count(new >= 0), tf.range(width)[tf.newaxis]
    if side == "left":
        place -= width - rows.count(kept) - added
    ids = rows.take(rows.as_ragged(new), place - lead, -1)
    place = tf.where(place < lead, place, tf.where(ids < 0, place - added, -1))
    return rows.take(rows.as_ragged(close_up(kept, rows.size(kept, 1), "right")), place, -1), ids


def targets(
    ids: tf.Tensor, noisy: tf.Tensor, first: tf.Tensor, sentinels: tf.Tensor, eos_id: int | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """Each token after its sentinel, then EOS; and which of those cells the labels keep."""
    height, width = rows.size(ids, 0), rows.size(ids, 1)
    values = tf.reshape(tf.stack([sentinels, ids], axis=2), [height, 2 * width])
    kept = tf.reshape(tf.stack([first, noisy], axis=2), [height, 2 * width])
    return with_eos(values, kept, eos_id)


def with_eos(values: tf.Tensor, kept: tf.Tensor, eos_id: int | None) -> tuple[tf.Tensor, tf.Tensor]:
    """Adds a column of EOS, which every row keeps that keeps anything."""
    if eos_id is None:
        return values, kept
    values = tf.pad(values, [[0, 0], [0, 1]], constant_values=tf.constant(eos_id, values.dtype))
    return values, tf.concat([kept, tf.reduce_any(kept, axis=1, keepdims=True)], axis=1)
