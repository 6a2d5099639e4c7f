"""Plans that put documents into rows of one capacity."""

import functools
from typing import NamedTuple

import tensorflow as tf

from keras_collators.ops import compilation, rows

# The planning loop is compiled once for each of these sizes, not for each number of documents.
_PLAN_SIZES = tuple(64 * 4**step for step in range(7))
# A row's rank is its tokens times this, plus the rows after it: fuller wins, and then earlier.
_ROW_STRIDE = _PLAN_SIZES[-1]
_KERNEL = compilation.Kernel()


class Pieces(NamedTuple):
    """Runs of tokens, some of them empty: where each comes from, and where it goes."""

    source: tf.Tensor
    length: tf.Tensor
    row: tf.Tensor
    column: tf.Tensor

    def rows_used(self) -> tf.Tensor:
        return rows.largest(tf.where(self.length > 0, self.row + 1, 0))


def best_fit(splits: tf.Tensor, capacity: int, most_tokens: rows.Size) -> Pieces:
    """Gives whole rows to the head of each overlong document, then packs the rest."""
    starts, lengths = splits[:-1], splits[1:] - splits[:-1]
    whole, rest = lengths // capacity, lengths % capacity
    whole_splits = rows.running_total(whole)
    document, part = rows.locate(whole_splits, most_tokens // capacity)
    row = tf.range(rows.size(document, 0))
    heads = Pieces(
        source=tf.gather(splits, document) + part * capacity,
        length=tf.where(row < whole_splits[-1], capacity, 0),
        row=row,
        column=tf.zeros_like(row),
    )
    row, column = _assign(rest, capacity, most_tokens)
    return _concat(heads, Pieces(starts + whole * capacity, rest, row + whole_splits[-1], column))


def wrap(splits: tf.Tensor, capacity: int, most_tokens: rows.Size) -> Pieces:
    """Fills rows in order, cutting a document wherever a row ends."""
    row_starts = tf.minimum(tf.range(most_tokens // capacity + 1) * capacity, splits[-1])
    cuts = _sorted(tf.concat([splits, row_starts], 0))
    starts = cuts[:-1]
    return Pieces(starts, cuts[1:] - starts, starts // capacity, starts % capacity)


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
        gaps = Pieces(most_tokens + filler_splits[:-1], width - used, tf.range(height), used)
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

    @functools.cached_property
    def _segments(self) -> tuple[tf.Tensor, tf.Tensor]:
        """The splits that cut values and fillers into runs, and the order to read those in."""
        sources = self._runs.source[: tf.math.count_nonzero(self._runs.length, dtype=tf.int32)]
        cuts = tf.concat([_sorted(sources), [self._height * self._width]], 0)
        return cuts, tf.searchsorted(cuts, sources)

    def _count_from(self, firsts: tf.Tensor) -> tf.Tensor:
        """In the cells of each run, rising numbers that begin with its own of `firsts`."""
        numbers = rows.ranges(firsts, self._runs.length, self._height * self._width)
        return tf.reshape(numbers, [self._height, self._width])


def _assign(
    lengths: tf.Tensor, capacity: int, most_tokens: rows.Size
) -> tuple[tf.Tensor, tf.Tensor]:
    """The row and column of each length under best fit decreasing."""
    count = rows.size(lengths, 0)
    size = _plan_size(count)
    # No two rows would fit into one, which bounds their number.
    height = _plan_size(most_tokens // capacity * 2 + 2, size)
    longest_first, order = tf.math.top_k(tf.pad(lengths, [[0, size - count]]), size)
    last_row = tf.cast(height - 1, tf.int64)
    chosen = _KERNEL(
        _fill_rows,
        "",
        tf.cast(tf.reshape(longest_first, [size]), tf.int64) * _ROW_STRIDE,
        last_row - tf.range(last_row + 1),
        tf.constant((capacity + 1) * _ROW_STRIDE, tf.int64),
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


def _fill_rows(lengths: tf.Tensor, ranks: tf.Tensor, too_full: tf.Tensor) -> tf.Tensor:
    """Adds each length in turn to the highest rank that has room, and returns that rank."""
    filled = tf.reduce_sum(tf.cast(lengths > 0, tf.int32))

    def place(index: tf.Tensor, ranks: tf.Tensor, chosen: tf.Tensor) -> tuple[tf.Tensor, ...]:
        length = tf.gather(lengths, index)
        best = tf.reduce_max(tf.where(ranks + length < too_full, ranks, -1))
        ranks = tf.where(tf.equal(ranks, best), ranks + length, ranks)
        return index + 1, ranks, tf.tensor_scatter_nd_update(chosen, [[index]], [best])

    start = (0, ranks, tf.zeros_like(lengths))
    return tf.while_loop(lambda index, *_: index < filled, place, start)[2]


def _ranking(values: tf.Tensor) -> tf.Tensor:
    return tf.reshape(tf.math.top_k(-values, rows.size(values, 0)).indices, tf.shape(values))


def _sorted(values: tf.Tensor) -> tf.Tensor:
    return tf.gather(values, _ranking(values))


def _concat(first: Pieces, second: Pieces) -> Pieces:
    return Pieces(*(tf.concat(pair, 0) for pair in zip(first, second, strict=True)))
