"""Plans that put documents into rows of one capacity."""

import functools
from typing import NamedTuple

import tensorflow as tf

from keras_collators.ops import compilation, rows, splitting
from keras_collators.ops.image_spans import ImageSpans
from keras_collators.ops.prompts import Prompts
from keras_collators.ops.splitting import FindPrompts

# The planning loop is compiled once for each of these sizes, not for each number of documents.
_PLAN_SIZES = tuple(64 * 4**step for step in range(7))
# A row's rank is its tokens times this, plus the rows after it: fuller wins, and then earlier.
_ROW_STRIDE = _PLAN_SIZES[-1]
_KERNEL = compilation.Kernel()


class Pieces(NamedTuple):
    """Runs of tokens, some of them empty: where each comes from, and where it goes.

    `context` counts the tokens at a run's start that are there only to be read.
    """

    source: tf.Tensor
    length: tf.Tensor
    row: tf.Tensor
    column: tf.Tensor
    context: tf.Tensor

    def rows_used(self) -> tf.Tensor:
        return rows.largest(tf.where(self.length > 0, self.row + 1, 0))


def best_fit(
    splits: tf.Tensor,
    capacity: int,
    most_tokens: rows.Size,
    find: FindPrompts | None,
    images: ImageSpans | None = None,
    max_images: int | None = None,
) -> Pieces:
    """Gives whole rows to all but the last part of each overlong document, then packs the rest."""
    parts = splitting.split(splits, capacity, most_tokens, find)
    alone = (parts.length > 0) & ~rows.flagged(parts.last, rows.size(parts.length, 0))
    before = rows.running_total(alone)
    heads = Pieces(
        parts.source, tf.where(alone, parts.length, 0), before[:-1], before[:-1] * 0, parts.context
    )
    source, length, context = (tf.gather(field, parts.last) for field in parts[:3])
    needs = (images.count(source, source + length), max_images) if images and max_images else None
    row, column = _assign(length, capacity, most_tokens, needs)
    return _concat(heads, Pieces(source, length, row + before[-1], column, context))


def wrap(
    splits: tf.Tensor, capacity: int, most_tokens: rows.Size, find: FindPrompts | None
) -> Pieces:
    """Fills rows in order, cutting a document wherever a row ends."""

    def plain() -> Pieces:
        row_starts = tf.minimum(tf.range(most_tokens // capacity + 1) * capacity, splits[-1])
        cuts = _sorted(tf.concat([splits, row_starts], 0))
        starts = cuts[:-1]
        return Pieces(starts, cuts[1:] - starts, starts // capacity, starts % capacity, starts * 0)

    if find is None or splits.shape[0] == 1:
        return plain()
    prompts = find()
    return rows.unless(
        lambda: ~tf.reduce_any(prompts.prompted),
        plain,
        lambda: _pieces_of(splits, *_wrapped_rows(splits, capacity, most_tokens, prompts)),
    )


def _wrapped_rows(
    splits: tf.Tensor, capacity: int, most_tokens: rows.Size, prompts: Prompts
) -> list[tf.Tensor]:
    """Where each row starts and ends in the flat values, and how much context it opens with.

    A document whose first target would not fit at a row's end starts afresh in the next row.
    """
    context, total = splitting.context_length(capacity), splits[-1]
    # Any two rows in turn bring at least as many new tokens as one with context does.
    count = 2 * (most_tokens // (capacity - context)) + 2

    def fill(row: tf.Tensor, start: tf.Tensor, repeated: tf.Tensor, filled: tf.Tensor) -> tuple:
        cut = tf.minimum(start + capacity, total)
        document = tf.reduce_sum(tf.cast(prompts.starts <= cut, tf.int32)) - 1
        begins = tf.gather(prompts.starts, document)
        useless = tf.gather(prompts.prompted, document) & (cut < total) & (begins >= start)
        useless &= prompts.next_target(begins) >= cut
        end, afresh = tf.where(useless, begins, cut), useless & (begins > start)
        filled = tf.tensor_scatter_nd_update(filled, [[row]], [[start, end, repeated]])
        following, repeated = prompts.resume(cut, document, context)
        return (
            row + tf.cast(end > start, tf.int32),
            tf.where(afresh, begins, following),
            tf.where(afresh, 0, repeated),
            filled,
        )

    state = (0, 0, 0, tf.tile([[total, total, 0]], [count, 1]))
    return tf.unstack(tf.while_loop(lambda _, start, *rest: start < total, fill, state)[3], 3, 1)


def _pieces_of(splits: tf.Tensor, starts: tf.Tensor, ends: tf.Tensor, context: tf.Tensor) -> Pieces:
    """One piece that opens each row, and one for each document that begins later in a row."""
    last = rows.size(splits, 0) - 1
    limit = tf.gather(splits, tf.minimum(tf.searchsorted(splits, starts, side="right"), last))
    row = tf.range(rows.size(starts, 0))
    openers = Pieces(starts, tf.minimum(limit, ends) - starts, row, row * 0, context)
    row = tf.searchsorted(ends, splits[:-1], side="right")
    row = tf.minimum(row, rows.size(starts, 0) - 1)
    column = splits[:-1] - tf.gather(starts, row)
    length = tf.maximum(tf.minimum(splits[1:], tf.gather(ends, row)) - splits[:-1], 0)
    return _concat(
        openers, Pieces(splits[:-1], tf.where(column > 0, length, 0), row, column, row * 0)
    )


class Grid:
    """`[height, width]` cells, read in order as runs: each row's pieces, and then its padding."""

    def __init__(
        self, pieces: Pieces, height: rows.Size, width: int, most_tokens: rows.Size
    ) -> None:
        used = tf.math.unsorted_segment_sum(
            pieces.length, tf.minimum(pieces.row, height), height + 1
        )[:-1]
        # Padding comes from fillers that `move` puts after the values.
        filler_splits = rows.running_total(width - used)
        gaps = Pieces(
            most_tokens + filler_splits[:-1], width - used, tf.range(height), used, used * 0
        )
        runs = _concat(pieces, gaps)
        start = tf.where(runs.length > 0, runs.row * width + runs.column, height * width)
        order = _ranking(start)
        self._runs = Pieces(*(tf.gather(part, order) for part in runs))
        self._start, self._most_tokens = tf.gather(start, order), most_tokens
        self._height, self._width, self._fillers = height, width, filler_splits[-1]

    def move(self, values: tf.Tensor, fill: rows.Fill) -> tf.Tensor:
        """Each token's value in its cell."""
        if compilation.in_xla():
            source = self._count_from(self._runs.source)
            return rows.gather(values, source, source < self._most_tokens, fill)
        # This copies whole runs, several times as fast as a gather, but XLA has no such op.
        trailing = tf.shape(values)[1:]
        fillers = tf.fill(
            tf.concat([[self._fillers], trailing], 0), tf.constant(fill, values.dtype)
        )
        cuts, segments = self._segments
        moved = tf.raw_ops.RaggedGather(
            params_nested_splits=[cuts],
            params_dense_values=tf.concat([values, fillers], 0),
            indices=segments,
            OUTPUT_RAGGED_RANK=1,
        ).output_dense_values
        moved = tf.reshape(moved, tf.concat([[self._height, self._width], trailing], 0))
        moved.set_shape([tf.get_static_value(self._height), self._width, *values.shape[1:]])
        return moved

    def marks(self) -> tuple[tf.Tensor, tf.Tensor]:
        """Each cell's piece, from 1 in each row and 0 at padding, and its place in its run."""
        runs = self._runs
        # XLA's `searchsorted` would compare every run with every other.
        row = tf.minimum(self._start // self._width, self._height)
        counts = tf.math.unsorted_segment_sum(tf.ones_like(row), row, self._height + 1)
        first_of_row = tf.gather(rows.running_total(counts), row)
        number = tf.range(1, rows.size(runs.row, 0) + 1) - first_of_row
        number = tf.where(runs.source < self._most_tokens, number, 0)
        places = self._count_from(tf.zeros_like(number))
        return self._count_from(number) - places, places

    def context(self) -> tf.Tensor:
        """Flags the cells that are there only to be read."""
        return self._count_from(-self._runs.context) < 0

    @functools.cached_property
    def _segments(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The splits that cut values and fillers wherever a run begins or ends, and the order to
        read those segments in. Runs that overlap share some.
        """
        count = tf.math.count_nonzero(self._runs.length, dtype=tf.int32)
        starts = self._runs.source[:count]
        ends = starts + self._runs.length[:count]
        cuts, _ = tf.unique(_sorted(tf.concat([[0], starts, ends], 0)))
        first, last = tf.searchsorted(cuts, starts), tf.searchsorted(cuts, ends)
        return cuts, rows.ranges(first, last - first, 0)

    def _count_from(self, firsts: tf.Tensor) -> tf.Tensor:
        """In the cells of each run, rising numbers that begin with its own of `firsts`."""
        numbers = rows.ranges(firsts, self._runs.length, self._height * self._width)
        return tf.reshape(numbers, [self._height, self._width])


def _assign(
    lengths: tf.Tensor, capacity: int, most_tokens: rows.Size, needs: tuple[tf.Tensor, int] | None
) -> tuple[tf.Tensor, tf.Tensor]:
    """The row and column of each length under best fit decreasing.

    `needs` has the images of each, and the most that a row takes.
    """
    count = rows.size(lengths, 0)
    size = _plan_size(count)
    # No two rows would fit into one, which bounds their number.
    height = size if needs else _plan_size(most_tokens // capacity * 2 + 2, size)
    longest_first, order = tf.math.top_k(tf.pad(lengths, [[0, size - count]]), size)
    last_row = tf.cast(height - 1, tf.int64)
    slots = []
    if needs:
        images = tf.gather(tf.pad(tf.minimum(*needs), [[0, size - count]]), order)
        slots = [tf.reshape(images, [size]), tf.fill([height], needs[1])]
    chosen = _KERNEL(
        _fill_rows,
        "",
        tf.cast(tf.reshape(longest_first, [size]), tf.int64) * _ROW_STRIDE,
        last_row - tf.range(last_row + 1),
        tf.constant((capacity + 1) * _ROW_STRIDE, tf.int64),
        *slots,
    )
    chosen = tf.math.unsorted_segment_sum(chosen, tf.reshape(order, [size]), size)[:count]
    row, column = last_row - chosen % _ROW_STRIDE, chosen // _ROW_STRIDE
    return tf.cast(row, tf.int32), tf.cast(column, tf.int32)


def _plan_size(count: rows.Size, limit: rows.Size = _PLAN_SIZES[-1]) -> rows.Size:
    """The smallest size that holds `count`, or `limit` if that is less."""
    if isinstance(count, int) and isinstance(limit, int):
        return min([limit, *(size for size in _PLAN_SIZES if size >= count)])
    sizes = tf.constant(_PLAN_SIZES)
    return tf.minimum(tf.reduce_min(tf.where(sizes >= count, sizes, limit)), limit)


def _fill_rows(
    lengths: tf.Tensor, ranks: tf.Tensor, too_full: tf.Tensor, *slots: tf.Tensor
) -> tf.Tensor:
    """Adds each length in turn to the highest rank that has room, and returns that rank.

    With images, `slots` are those that each length needs, and those that each row has.
    """
    filled = tf.reduce_sum(tf.cast(lengths > 0, tf.int32))

    def place(index: tf.Tensor, ranks: tf.Tensor, chosen: tf.Tensor, *free: tf.Tensor) -> tuple:
        length = tf.gather(lengths, index)
        fits = ranks + length < too_full
        if slots:
            left = free[0] - tf.gather(slots[0], index)
            fits &= left >= 0
        best = tf.reduce_max(tf.where(fits, ranks, -1))
        taken = tf.equal(ranks, best)
        free = tuple(tf.where(taken, left, own) for own in free)
        chosen = tf.tensor_scatter_nd_update(chosen, [[index]], [best])
        return index + 1, tf.where(taken, ranks + length, ranks), chosen, *free

    start = (0, ranks, tf.zeros_like(lengths), *slots[1:])
    return tf.while_loop(lambda index, *_: index < filled, place, start)[2]


def _ranking(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.math.top_k(-values, rows.size(values, 0)).indices, tf.shape(values))


def _sorted(values: tf.Tensor) -> tf.Tensor:
    return tf.gather(values, _ranking(values))


def _concat(first: Pieces, second: Pieces) -> Pieces:
    return Pieces(*(tf.concat(pair, 0) for pair in zip(first, second, strict=True)))
