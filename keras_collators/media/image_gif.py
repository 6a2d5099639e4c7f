"""The first frame of one GIF file.

TensorFlow's kernel unpacks every frame whichever is asked for, so a small file can fill the memory.
It also paints transparent pixels black. So it is given a file of the first frame alone, with a
palette of greys that makes it return the indices.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_collators.media.image_bytes import among, little, octets, piece

_EXTENSION, _FRAME, _TRAILER, _CONTROL = 0x21, 0x2C, 0x3B, 0xF9
_GREYS = np.repeat(np.arange(256, dtype=np.uint8), 3).tobytes()
_MOST_STEPS, _LOOK_AHEAD = 4096, 256


class GifFrame(NamedTuple):
    """Where the first frame starts in the file, its transparent index or -1, and the canvas."""

    start: tf.Tensor
    transparent: tf.Tensor
    height: tf.Tensor
    width: tf.Tensor


def first_frame(file: tf.Tensor) -> GifFrame:
    """A file without a frame has a canvas of no pixels."""
    data, screen = tf.io.decode_raw(file, tf.uint8), octets(file, 0, 13)

    def is_before(at: tf.Tensor, _: tf.Tensor) -> tf.Tensor:
        return (at < tf.size(data, tf.int64)) & ~among(_at(data, at), _FRAME, _TRAILER)

    def skip(at: tf.Tensor, transparent: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        block = octets(file, at, 7)
        is_extension = tf.equal(block[0], _EXTENSION)
        names_one = is_extension & tf.equal(block[1], _CONTROL) & tf.equal(block[3] % 2, 1)
        following = tf.cond(is_extension, lambda: _end_of_blocks(data, at + 2), lambda: at + 1)
        return tf.reshape(following, []), tf.reshape(tf.where(names_one, block[6], transparent), [])

    first = (tf.reshape(13 + _palette_bytes(screen[10]), []), tf.constant(-1, tf.int64))
    start, transparent = tf.while_loop(is_before, skip, first, maximum_iterations=_MOST_STEPS)
    frame = octets(file, start, 10)
    found = tf.cast(tf.equal(frame[0], _FRAME), tf.int64)
    height = tf.maximum(little(screen, 8, 2), little(frame, 3, 2) + little(frame, 7, 2))
    width = tf.maximum(little(screen, 6, 2), little(frame, 1, 2) + little(frame, 5, 2))
    return GifFrame(start, transparent, height * found, width * found)


def decode(file: tf.Tensor) -> tf.Tensor:
    """uint8 `[height, width, 3]`, white where it is transparent."""
    start, transparent, height, width = first_frame(file)
    frame = octets(file, start, 10)
    own_bytes = _palette_bytes(frame[9])
    shared = piece(file, 13, _palette_bytes(octets(file, 10, 1)[0]))
    palette = tf.where(own_bytes > 0, piece(file, start + 10, own_bytes), shared)
    palette = tf.where(tf.equal(palette, ""), _GREYS, palette)
    colours = tf.reshape(tf.io.decode_raw(palette, tf.uint8, fixed_length=768), [256, 3])
    is_clear = tf.equal(tf.range(256, dtype=tf.int64), transparent)[:, None]
    colours = tf.where(is_clear, tf.constant(255, tf.uint8), colours)

    indices = _indices(file, start, start + 10 + own_bytes, tf.equal(frame[9] // 64 % 2, 1))
    top, left = little(frame, 3, 2), little(frame, 1, 2)
    below, right = height - top - little(frame, 7, 2), width - left - little(frame, 5, 2)
    around = tf.cast(tf.maximum(transparent, 0), tf.int32)
    return tf.gather(
        colours, tf.pad(indices, [[top, below], [left, right]], constant_values=around)
    )


def _indices(
    file: tf.Tensor, start: tf.Tensor, codes: tf.Tensor, is_interlaced: tf.Tensor
) -> tf.Tensor:
    end = _end_of_blocks(tf.io.decode_raw(file, tf.uint8), codes + 1)
    size, flags = piece(file, start + 5, 4), tf.where(is_interlaced, b"\x40", b"\0")
    screen = [b"GIF89a", size, b"\xf7\0\0" + _GREYS]
    alone = tf.strings.join(
        [*screen, b",\0\0\0\0", size, flags, piece(file, codes, end - codes), b";"]
    )
    # The kernel forgives some files that are cut short, and refuses an empty one.
    alone = tf.where(end <= tf.cast(tf.strings.length(file), tf.int64), alone, b"")
    return tf.cast(tf.io.decode_gif(alone)[0, :, :, 0], tf.int32)


def _palette_bytes(flags: tf.Tensor) -> tf.Tensor:
    return flags // 128 * 6 * 2 ** (flags % 8)


def _at(data: tf.Tensor, places: tf.Tensor) -> tf.Tensor:
    size = tf.size(data, tf.int64)
    values = tf.cast(tf.gather(data, tf.minimum(places, size - 1)), tf.int64)
    return values * tf.cast(places < size, tf.int64)


def _end_of_blocks(data: tf.Tensor, start: tf.Tensor) -> tf.Tensor:
    """Passes blocks that each start with their length, up to and including an empty one."""

    # Writers give all blocks but the last one length, so each step passes a run of equal ones.
    def skip(at: tf.Tensor) -> list[tf.Tensor]:
        length = _at(data, at)
        lengths = _at(data, at + (length + 1) * tf.range(_LOOK_AHEAD, dtype=tf.int64))
        run = tf.reduce_sum(tf.math.cumprod(tf.cast(tf.equal(lengths, length), tf.int64)))
        return [tf.reshape(at + run * (length + 1), [])]

    return tf.while_loop(lambda at: _at(data, at) > 0, skip, [tf.reshape(start, [])])[0] + 1
