"""New padded rows from some cells of old ones. A `source` is each new cell's old column, or -1."""

from typing import NamedTuple

import tensorflow as tf

from keras_collators.ops import rows


class Compacted(NamedTuple):
    """New rows.

    Attributes:
        source: Each cell's old column, and -1 at padding and at new cells.
        place: Each cell's place in its row, and -1 at padding.
    """

    source: tf.Tensor
    place: tf.Tensor

    @property
    def is_new(self) -> tf.Tensor:
        return (self.place >= 0) & (self.source < 0)


def close_up(kept: tf.Tensor, width: rows.Size, side: str) -> tf.Tensor:
    """The source of rows that hold the `kept` cells alone, padded on `side`."""
    return with_room(kept, 0, 0, width, side).source


def with_room(
    kept: tf.Tensor, before: tf.Tensor | int, added: tf.Tensor | int, width: rows.Size, side: str
) -> Compacted:
    """As `close_up`, with `added` new cells in each row, of which so many lie `before` each cell.

    kept    1 0 1 1    added 2        source   0 -1  2  3 -1 -1
    before  0 0 1 1                   place    0  1  2  3  4 -1
    """
    length = rows.count(kept) + added
    start = width - length if side == "left" else 0
    column = tf.where(kept, start + rows.count_so_far(kept) + before - 1, -1)
    place = tf.range(width)[tf.newaxis] - start
    return Compacted(_inverse(column, width), tf.where((place >= 0) & (place < length), place, -1))


def partition(flags: tf.Tensor) -> tf.Tensor:
    """The columns of each row's flags that are set, and then those of the others.

    flags   0 1 1 0 1
    result  1 2 4 0 3
    """
    so_far = rows.count_so_far(flags)
    column = tf.where(flags, so_far - 1, rows.count(flags) + rows.columns(flags) - so_far)
    return _inverse(column, rows.size(flags, 1))


def _inverse(new_column: tf.Tensor, width: rows.Size) -> tf.Tensor:
    """Each new cell's old column. A negative `new_column` is none."""
    old = tf.zeros_like(new_column) + rows.columns(new_column)
    return rows.scatter(old + 1, new_column, width) - 1
