"""Uncompressed BMP files.

TensorFlow's kernel takes palette indices for greys and padding for alpha, and refuses a file with
spare bytes at its end, so the rows are unpacked here.
"""

from typing import NamedTuple

import tensorflow as tf

from keras_collators.media.image_bytes import among, little, octets, piece

_FILE_HEADER, _OLDEST_HEADER, _HEADER_WITH_ALPHA, _BIT_FIELDS = 14, 12, 56, 3


class BmpLayout(NamedTuple):
    """A header's facts. The height is negative if the top row comes first."""

    height: tf.Tensor
    width: tf.Tensor
    depth: tf.Tensor
    compression: tf.Tensor
    header_bytes: tf.Tensor

    def is_supported(self) -> tf.Tensor:
        return among(self.compression, 0, _BIT_FIELDS) & among(self.depth, 1, 2, 4, 8, 16, 24, 32)


def layout(files: tf.Tensor) -> BmpLayout:
    """Reads one file or a vector of them."""
    head = octets(files, 0, 34)
    header_bytes = little(head, 14, 4)
    oldest = [little(head, start, 2) for start in (20, 18, 24)] + [tf.zeros_like(header_bytes)]
    height = (little(head, 22, 4) + 2**31) % 2**32 - 2**31
    later = [height, little(head, 18, 4), little(head, 28, 2), little(head, 30, 4)]
    facts = tf.where(tf.equal(header_bytes, _OLDEST_HEADER), tf.stack(oldest), tf.stack(later))
    return BmpLayout(facts[0], facts[1], facts[2], facts[3], header_bytes)


def decode(file: tf.Tensor) -> tf.Tensor:
    """uint8 `[height, width, 3 or 4]`."""
    facts = layout(file)
    height, row_bytes = tf.abs(facts.height), (facts.width * facts.depth + 31) // 32 * 4
    # Some writers leave out the last row's padding.
    padding = piece(tf.constant(bytes(3)), 0, row_bytes - (facts.width * facts.depth + 7) // 8)
    body = piece(file + padding, _start_of_rows(file, facts), height * row_bytes)
    # This fails if the file is cut short.
    rows = tf.reshape(tf.io.decode_raw(body, tf.uint8), [height, row_bytes])
    rows = tf.cond(facts.height > 0, lambda: tf.reverse(rows, [0]), lambda: rows)
    readers = [
        lambda: _from_palette(file, rows, facts),
        lambda: tf.reverse(_pixels(rows, facts), [2]),
        lambda: _from_masks(file, _pixels(rows, facts), facts),
    ]
    which = tf.where(facts.depth <= 8, 0, tf.where(tf.equal(facts.depth, 24), 1, 2))
    return tf.switch_case(which, readers)


def _start_of_rows(file: tf.Tensor, facts: BmpLayout) -> tf.Tensor:
    """Some writers state 0, or forget that the palette comes first."""
    head, end_of_header = octets(file, 0, 50), _FILE_HEADER + facts.header_bytes
    stated, is_oldest = little(head, 10, 4), tf.equal(facts.header_bytes, _OLDEST_HEADER)
    used = little(head, 46, 4)
    colours = tf.where(is_oldest | tf.equal(used, 0), 2**facts.depth, used)
    palette_bytes = colours * tf.cast(facts.depth <= 8, tf.int64) * _entry_bytes(facts)
    return tf.where(stated > end_of_header, stated, end_of_header + palette_bytes)


def _entry_bytes(facts: BmpLayout) -> tf.Tensor:
    return 4 - tf.cast(tf.equal(facts.header_bytes, _OLDEST_HEADER), tf.int64)


def _pixels(rows: tf.Tensor, facts: BmpLayout) -> tf.Tensor:
    size = facts.depth // 8
    return tf.reshape(rows[:, : facts.width * size], [-1, facts.width, size])


def _from_palette(file: tf.Tensor, rows: tf.Tensor, facts: BmpLayout) -> tf.Tensor:
    depth = tf.cast(facts.depth, tf.int32)
    shifted = tf.bitwise.right_shift(
        tf.cast(rows, tf.int32)[..., None], tf.range(8 - depth, -1, -depth)
    )
    indices = tf.reshape(shifted % 2**depth, [tf.shape(rows)[0], -1])[:, : facts.width]
    palette = tf.cast(octets(file, _FILE_HEADER + facts.header_bytes, 1024), tf.uint8)
    entries = tf.range(256, dtype=tf.int64) * _entry_bytes(facts)
    colours = tf.gather(palette, entries[:, None] + [2, 1, 0])
    return tf.gather(colours, indices)


def _from_masks(file: tf.Tensor, pixels: tf.Tensor, facts: BmpLayout) -> tf.Tensor:
    stated = little(tf.reshape(octets(file, 54, 16), [4, 4]), 0, 4)
    stated *= tf.cast([True, True, True, facts.header_bytes >= _HEADER_WITH_ALPHA], tf.int64)
    usual = tf.constant([[0x7C00, 0x3E0, 0x1F, 0], [0xFF0000, 0xFF00, 0xFF, 0]], tf.int64)
    is_stated = tf.equal(facts.compression, _BIT_FIELDS) & tf.reduce_any(stated > 0)
    masks = tf.where(is_stated, stated, tf.gather(usual, facts.depth // 32))
    words = tf.pad(pixels, [[0, 0], [0, 0], [0, 4 - facts.depth // 8]])
    words = tf.cast(tf.bitcast(tf.ensure_shape(words, [None, None, 4]), tf.uint32), tf.int64)
    channels = [
        tf.cast(tf.bitwise.bitwise_and(words, mask) * 255 // tf.maximum(mask, 1), tf.uint8)
        for mask in tf.unstack(masks, 4)
    ]
    return tf.stack(channels, -1)[..., : tf.where(masks[3] > 0, 4, 3)]
