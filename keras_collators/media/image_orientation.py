"""Which way up a camera was held, and the turn that undoes it."""

import tensorflow as tf

from keras_collators.media.image_bytes import big, little, octets, piece, starts

_ORIENTATION_TAG, _ENTRY_BYTES, _MOST_ENTRIES, _LONG = 0x0112, 12, 128, 4
_IN_XMP = r'\C*?tiff:Orientation(?:="|>)([0-9])\C*'


def stated(exif: tf.Tensor, xmp: tf.Tensor) -> tf.Tensor:
    """EXIF's code from 1 to 8 for each image. As in Pillow, XMP counts where EXIF has none."""

    def read() -> tf.Tensor:
        found = _from_exif(exif)
        found = tf.where(found > 0, found, _from_xmp(xmp))
        return tf.where((found >= 1) & (found <= 8), found, tf.ones_like(found))

    has_any = tf.reduce_any(tf.not_equal(exif, "") | tf.not_equal(xmp, ""))
    return tf.cond(has_any, read, lambda: tf.ones_like(exif, tf.int64))


def _from_exif(exif: tf.Tensor) -> tf.Tensor:
    tiff = tf.where(starts(exif, b"Exif\0\0"), piece(exif, 6, 2**31), exif)
    is_little = starts(tiff, b"II")[:, None]

    def number(values: tf.Tensor, start: int, count: int) -> tf.Tensor:
        return tf.where(is_little, little(values, start, count), big(values, start, count))

    directory = number(octets(tiff, 0, 8)[:, None], 4, 4)[:, 0]
    count = number(octets(tiff, directory, 2)[:, None], 0, 2)
    entries = octets(tiff, directory + 2, _MOST_ENTRIES * _ENTRY_BYTES)
    entries = tf.reshape(entries, [-1, _MOST_ENTRIES, _ENTRY_BYTES])
    is_wanted = tf.equal(number(entries, 0, 2), _ORIENTATION_TAG)
    is_wanted &= tf.range(_MOST_ENTRIES, dtype=tf.int64) < count
    is_long = tf.equal(number(entries, 2, 2), _LONG)
    values = tf.where(is_long, number(entries, 8, 4), number(entries, 8, 2))
    return tf.reduce_max(values * tf.cast(is_wanted, tf.int64), 1)


def _from_xmp(xmp: tf.Tensor) -> tf.Tensor:
    digits = tf.strings.regex_replace(xmp, _IN_XMP, r"\1", replace_global=False)
    is_stated = tf.strings.regex_full_match(xmp, _IN_XMP)
    return tf.strings.to_number(tf.where(is_stated, digits, "0"), tf.int64)


def swaps_sides(orientation: tf.Tensor) -> tf.Tensor:
    return orientation >= 5


def upright(image: tf.Tensor, orientation: tf.Tensor) -> tf.Tensor:
    """Turns one `[height, width, channels]` image."""

    def turn() -> tf.Tensor:
        turned = tf.cond(
            swaps_sides(orientation), lambda: tf.transpose(image, [1, 0, 2]), lambda: image
        )
        # Codes 5 to 8 are codes 1 to 4 after a transposition: no flip, the columns, both, the rows.
        flips = tf.gather(
            [[False, False], [False, True], [True, True], [True, False]], (orientation - 1) % 4
        )
        return tf.reverse(turned, tf.where(flips)[:, 0])

    return tf.cond(orientation > 1, turn, lambda: image)
