"""Ragged rows, by the ops that XLA compiles.

Under XLA the size of a tensor can't depend on values, so dropping tokens leaves unused values
after the last row. Everything here reads rows through their splits and never sees those.
"""

from collections.abc import Callable
from typing import TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from keras_collators.ops import compilation

Feature: TypeAlias = tf.Tensor | tf.RaggedTensor
Rows = dict[str, tf.RaggedTensor]
# A length: a Python int where it is static.
Size: TypeAlias = int | tf.Tensor
# What stands in a cell that has no value.
Fill: TypeAlias = int | float | str
_Result = TypeVar("_Result")

# Flags are counted in words of so many bits.
BLOCK = 32
_BITS = (1 << np.arange(BLOCK)).astype(np.uint32)
_HIGHER_BITS = -(_BITS * 2)


def size(tensor: tf.Tensor, axis: int) -> Size:
    """The length of an axis of a dense tensor: a Python int where it is static."""
    known = tensor.shape[axis]
    return tf.shape(tensor)[axis] if known is None else known


def columns(tensor: tf.Tensor) -> tf.Tensor:
    """0, 1, 2, … along the second axis, as one row."""
    return tf.range(size(tensor, 1))[tf.newaxis]


def splits(rows: tf.RaggedTensor) -> tf.Tensor:
    return tf.cast(rows.row_splits, tf.int32)


def lengths(rows: tf.RaggedTensor) -> tf.Tensor:
    return tf.cast(rows.row_lengths(), tf.int32)


def largest(values: tf.Tensor) -> tf.Tensor:
    """The maximum of counts, and 0 when there are none."""
    return tf.maximum(tf.reduce_max(values), 0)


def longest(tensor: Feature) -> Size:
    """The length of the longest row: a Python int where a dense width is static."""
    return largest(lengths(tensor)) if isinstance(tensor, tf.RaggedTensor) else size(tensor, 1)


def running_total(counts: tf.Tensor) -> tf.Tensor:
    """The splits of rows that have these lengths."""
    return tf.pad(tf.cumsum(tf.cast(counts, tf.int32)), [[1, 0]])


def flat(tensor: tf.Tensor) -> tf.Tensor:
    """The cells of dense rows, in one list."""
    trailing = [size(tensor, axis) for axis in range(2, tensor.shape.rank)]
    return tf.reshape(tensor, [size(tensor, 0) * size(tensor, 1), *trailing])


def as_ragged(tensor: Feature) -> tf.RaggedTensor:
    """Dense rows as ragged ones, with every cell."""
    if isinstance(tensor, tf.RaggedTensor):
        return tensor
    row_splits = tf.range(size(tensor, 0) + 1) * size(tensor, 1)
    return tf.RaggedTensor.from_row_splits(flat(tensor), row_splits, validate=False)


def in_form_of(like: Feature, values: tf.Tensor) -> Feature:
    """Flat values, one for each cell, as rows that are ragged or dense as `like`'s are."""
    if isinstance(like, tf.RaggedTensor):
        return like.with_values(values)
    trailing = [size(values, axis) for axis in range(1, values.shape.rank)]
    return tf.reshape(values, [size(like, 0), size(like, 1), *trailing])


def unless(
    skip: Callable[[], tf.Tensor], result: Callable[[], _Result], work: Callable[[], _Result]
) -> _Result:
    """`work()`, or where `skip()` says that it is the same, the cheap `result()`."""
    return work() if compilation.in_xla() else tf.cond(skip(), result, work)


def locate(row_splits: tf.Tensor, total: Size) -> tuple[tf.Tensor, tf.Tensor]:
    """The row of each of `total` values, and its place there. Unused values get one row more."""
    ends = tf.minimum(row_splits[1:], total)
    if compilation.in_xla():
        row = tf.cumsum(tf.math.unsorted_segment_sum(tf.ones_like(ends), ends, total + 1)[:-1])
        return row, tf.range(total) - tf.gather(row_splits, row)
    # Three times as fast, but XLA has no ragged range. It counts places under each row's number.
    counts = tf.concat([ends, [total]], 0) - tf.concat([[0], ends], 0)
    first = tf.range(size(counts, 0), dtype=tf.int64) * 2**32
    both = tf.raw_ops.RaggedRange(
        starts=first, limits=first + tf.cast(counts, tf.int64), deltas=tf.constant(1, tf.int64)
    ).rt_dense_values
    return tf.cast(tf.bitwise.right_shift(both, 32), tf.int32), tf.cast(both, tf.int32)


def ranges(starts: tf.Tensor, counts: tf.Tensor, most: Size) -> tf.Tensor:
    """So many rising numbers from each start, in one list. XLA adds unused ones up to `most`.

    starts  7 0 3
    counts  2 0 3    result  7 8 3 4 5
    """
    if compilation.in_xla():
        run, place = locate(running_total(counts), most)
        return tf.gather(tf.pad(starts, [[0, 1]]), run) + place
    return tf.raw_ops.RaggedRange(starts=starts, limits=starts + counts, deltas=1).rt_dense_values


def gather(values: tf.Tensor, index: tf.Tensor, valid: tf.Tensor, fill: Fill) -> tf.Tensor:
    """`values[index]` where `valid`, and `fill` elsewhere."""
    filler = tf.fill(tf.concat([[1], tf.shape(values)[1:]], 0), tf.constant(fill, values.dtype))
    extended = tf.ensure_shape(tf.concat([values, filler], 0), [None, *values.shape[1:]])
    return tf.gather(extended, tf.where(valid, index, size(values, 0)))


def take(rows: Feature, place: tf.Tensor, fill: Fill) -> tf.Tensor:
    """The values at `place[row, column]` of each row, and `fill` for a place outside it."""
    if isinstance(rows, tf.RaggedTensor):
        valid = (place >= 0) & (place < lengths(rows)[:, tf.newaxis])
        return gather(rows.values, splits(rows)[:-1, tf.newaxis] + place, valid, fill)
    width, values = size(rows, 1), flat(rows)
    index = tf.range(size(rows, 0))[:, tf.newaxis] * width + place
    valid = (place >= 0) & (place < width)
    if compilation.in_xla() and rows.shape[1] and rows.shape.rank == 2:
        # XLA clamps an index. This spares it a branch for each cell.
        return tf.where(valid, tf.gather(values, index), tf.constant(fill, values.dtype))
    return gather(values, index, valid, fill)


def scatter(values: tf.Tensor, column: tf.Tensor, width: Size) -> tf.Tensor:
    """Rows of `width` zeros, with each value added at its `column` unless that is negative."""
    height = size(values, 0)
    cell = tf.where(column < 0, -1, tf.range(height)[:, tf.newaxis] * width + column)
    return tf.reshape(tf.math.unsorted_segment_sum(values, cell, height * width), [height, width])


def look_up(rows: tf.RaggedTensor, row: tf.Tensor, place: tf.Tensor, fill: Fill) -> tf.Tensor:
    """The value at each pair of `row` and `place`, and `fill` for a pair that doesn't exist."""
    row_splits = splits(rows)
    last = size(row_splits, 0) - 1
    index = tf.gather(row_splits, tf.minimum(row, last)) + place
    valid = (place >= 0) & (index < tf.gather(row_splits, tf.minimum(row + 1, last)))
    return gather(rows.values, index, valid, fill)


def align(rows: tf.RaggedTensor, like: tf.RaggedTensor, fill: Fill) -> tf.RaggedTensor:
    """Cuts or fills each row to the length it has in `like`."""
    return like.with_values(look_up(rows, *locate(splits(like), size(like.values, 0)), fill))


def spread(per_row: tf.Tensor, like: tf.RaggedTensor) -> tf.RaggedTensor:
    """Repeats each row's one value for all its tokens."""
    row, _ = locate(splits(like), size(like.values, 0))
    return like.with_values(tf.gather(per_row, tf.minimum(row, size(per_row, 0) - 1)))


def flagged(index: tf.Tensor, total: Size) -> tf.Tensor:
    """`total` flags, set at each `index` that lies among them."""
    valid = tf.where(index < total, index, -1)
    return tf.math.unsorted_segment_sum(tf.ones_like(index), valid, total) > 0


def firsts(rows: tf.RaggedTensor) -> tf.Tensor:
    """Flags the first of each row among the flat values."""
    return flagged(splits(rows), size(rows.values, 0))


def latest(flags: tf.Tensor) -> tf.Tensor:
    """For each of a list of flags, the index of the last one that is set so far, or -1.

    flags    0  1  0  1  0
    result  -1  1  1  3  3
    """
    total, number = size(flags, 0), running_total(flags)[1:]
    where = tf.math.unsorted_segment_sum(
        tf.range(total) + 1, tf.where(flags, number, -1), total + 1
    )
    return tf.gather(where, number) - 1


def previous(tensor: tf.Tensor, fill: Fill) -> tf.Tensor:
    """Each element's left neighbour along the last axis."""
    paddings = [[0, 0]] * (tensor.shape.rank - 1) + [[1, 0]]
    return tf.pad(tensor, paddings, constant_values=tf.constant(fill, tensor.dtype))[..., :-1]


def count(flags: tf.Tensor) -> tf.Tensor:
    """How many flags each row has set, as a column."""
    if compilation.in_xla():
        # XLA sums no more than 32 values as it computes them, and `count_so_far` shares the words.
        return tf.reduce_sum(_set_bits(_words(flags)), axis=1, keepdims=True)
    return tf.reduce_sum(tf.cast(flags, tf.int32), axis=1, keepdims=True)


def count_so_far(flags: tf.Tensor) -> tf.Tensor:
    """How many flags a row has set up to each column, that one included.

    Counting the bits of packed words is two to four times as fast as `tf.cumsum` on a CPU.
    """
    words = _words(flags)
    later = _set_bits(tf.bitwise.bitwise_and(words[..., tf.newaxis], _HIGHER_BITS))
    counts = tf.cumsum(_set_bits(words), axis=1)[..., tf.newaxis] - later
    counts = tf.reshape(compilation.once(counts), [size(words, 0), size(words, 1) * BLOCK])
    return counts[:, : size(flags, 1)]


def in_blocks(tensor: tf.Tensor, fill: Fill) -> tf.Tensor:
    """Rows as `[height, blocks, BLOCK]`, with `fill` at the end of the last block."""
    height, width = size(tensor, 0), size(tensor, 1)
    blocks = (width + BLOCK - 1) // BLOCK
    filler = tf.constant(fill, tensor.dtype)
    padded = tf.pad(tensor, [[0, 0], [0, blocks * BLOCK - width]], constant_values=filler)
    return tf.reshape(padded, [height, blocks, BLOCK])


def within(starts: tf.Tensor, stops: tf.Tensor, width: Size) -> tf.Tensor:
    """Marks the columns inside each row's ranges, which may touch but not overlap."""
    edges = tf.concat([starts, stops], axis=1)
    switches = scatter(tf.ones_like(edges), tf.where(edges < width, edges, -1), width)
    return _is_odd(count_so_far(_is_odd(switches)))


def _words(flags: tf.Tensor) -> tf.Tensor:
    """Each block of flags as the bits of one word, the first flag lowest."""
    bits = tf.cast(in_blocks(flags, False), tf.uint32) * _BITS
    return tf.reduce_sum(bits, axis=2)


def _is_odd(counts: tf.Tensor) -> tf.Tensor:
    return tf.bitwise.bitwise_and(counts, 1) > 0


def _set_bits(words: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.raw_ops.PopulationCount(x=tf.cast(words, tf.int32)), tf.int32)
