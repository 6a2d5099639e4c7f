"""From ragged rows to a rectangle."""

import dataclasses

import tensorflow as tf

from keras_collators.ops import compilation, rows


@dataclasses.dataclass(frozen=True)
class Layout:
    """How rows of any length are cut and padded. The fields are the layers' length arguments."""

    padding: str | bool = "longest"
    max_length: int | None = None
    pad_to_multiple_of: int | None = None
    padding_side: str = "right"
    truncation_side: str = "right"

    @property
    def cuts_left(self) -> bool:
        return self.max_length is not None and self.truncation_side == "left"

    def cap(self, length: rows.Size) -> rows.Size:
        if self.max_length is None:
            return length
        return (min if isinstance(length, int) else tf.minimum)(length, self.max_length)

    def width(self, longest: rows.Size) -> rows.Size:
        """The width for a batch whose longest row, before cutting, has this length."""
        width = self.max_length if self.padding == "max_length" else self.cap(longest)
        return round_up(width, self.pad_to_multiple_of)

    def places(self, lengths: tf.Tensor, width: rows.Size) -> tf.Tensor:
        """The place in its row of the token at each output column, and -1 at padding."""
        lengths = lengths[:, tf.newaxis]
        kept = self.cap(lengths)
        place = tf.range(width)[tf.newaxis]
        if self.padding_side == "left":
            place -= width - kept
        real = (place >= 0) & (place < kept)
        if self.truncation_side == "left":
            place += lengths - kept
        return tf.where(real, place, -1)

    def real(self, lengths: tf.Tensor, width: rows.Size) -> tf.Tensor:
        """Which output columns hold a token."""
        kept, column = self.cap(lengths[:, tf.newaxis]), tf.range(width)
        return column < kept if self.padding_side == "right" else column >= width - kept

    def pad(self, feature: tf.RaggedTensor, width: rows.Size, fill: rows.Fill) -> tf.Tensor:
        cuts_at_width = self.max_length is None or (
            self.truncation_side == "right"
            and self.max_length % (self.pad_to_multiple_of or 1) == 0
        )
        if self.padding_side == "right" and cuts_at_width:
            return pad_right(feature, width, fill)
        return rows.take(feature, self.places(rows.lengths(feature), width), fill)


def round_up(length: rows.Size, multiple: int | None) -> rows.Size:
    return length if multiple is None else (length + multiple - 1) // multiple * multiple


def pad_right(feature: tf.RaggedTensor, width: rows.Size, fill: rows.Fill) -> tf.Tensor:
    """Cuts and pads on the right."""
    if compilation.in_xla():
        return rows.take(feature, tf.range(width)[tf.newaxis], fill)
    # Several times as fast as the gather, but XLA has no such op.
    trailing = feature.values.shape[1:]
    padded = tf.raw_ops.RaggedTensorToTensor(
        shape=[-1, width] + [-1] * trailing.rank,
        values=feature.values,
        default_value=tf.constant(fill, feature.dtype),
        row_partition_tensors=[feature.row_splits],
        row_partition_types=["ROW_SPLITS"],
    )
    padded.set_shape([feature.shape[0], width if isinstance(width, int) else None, *trailing])
    return padded


def to_dense(feature: rows.Feature, fill: rows.Fill) -> tf.Tensor:
    """Pads every ragged axis to its longest row."""
    if not isinstance(feature, tf.RaggedTensor):
        return feature
    feature = feature.with_values(to_dense(feature.values, fill))
    width = feature.shape[1]
    return pad_right(feature, rows.largest(rows.lengths(feature)) if width is None else width, fill)


def outside_run(filler: tf.Tensor, side: str) -> tf.Tensor:
    """Marks everything but the unbroken run of `filler` flags on `side` of each row."""
    column = rows.columns(filler)
    if side == "right":
        return column <= tf.reduce_max(tf.where(filler, -1, column), axis=1, keepdims=True)
    return column >= tf.reduce_min(tf.where(filler, tf.int32.max, column), axis=1, keepdims=True)


def between_ends(real: tf.Tensor) -> tf.Tensor:
    """Marks each row from its first real cell to its last: a hole in a mask is no padding."""
    return outside_run(~real, "right") & outside_run(~real, "left")


def positions(real: tf.Tensor, start: int, documents: tf.Tensor | None = None) -> tf.Tensor:
    """Counts real tokens from `start`, anew in each of the `documents`, with 0 at padding."""
    count = rows.count_so_far(real)
    if documents is not None:
        starts = tf.reshape(real & tf.not_equal(documents, rows.previous(documents, 0)), [-1])
        first = rows.latest(starts)
        count -= (
            rows.in_form_of(real, rows.gather(tf.reshape(count, [-1]), first, first >= 0, 1)) - 1
        )
    return tf.where(real, count + (start - 1), 0)
