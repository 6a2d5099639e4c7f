"""Where PNG files keep their orientation.

The chunks are searched for, since they may follow thousands of chunks of pixels.
"""

import tensorflow as tf

from keras_collators.media.image_bytes import after, big, octets, piece

_MOST_BYTES = 2**16
# Enough for the start of EXIF's first directory, which holds the orientation.
_PROFILE_BYTES = 2**11


def exif(files: tf.Tensor) -> tf.Tensor:
    """Each file's EXIF data, or ""."""
    found = _text(files, b"Raw profile type exif")
    found = tf.cond(tf.reduce_any(tf.not_equal(found, "")), lambda: _from_hex(found), lambda: found)
    for order in (b"MM\0*", b"II*\0"):
        rest = after(files, b"eXIf" + order)
        found = tf.where(tf.equal(rest, ""), found, order + piece(rest, 0, _MOST_BYTES))
    return found


def xmp(files: tf.Tensor) -> tf.Tensor:
    """Each file's XMP packet, or ""."""
    return _text(files, b"XML:com.adobe.xmp")


def _text(files: tf.Tensor, keyword: bytes) -> tf.Tensor:
    """The text that each file holds under a keyword, or "" if it has none that can be read."""
    rest = after(files, keyword + b"\0")

    def read() -> tf.Tensor:
        start = tf.maximum(tf.strings.length(files) - tf.strings.length(rest) - len(keyword) - 9, 0)
        length = big(octets(files, start, 4), 0, 4) - len(keyword) - 1
        body, sort = piece(rest, 0, tf.minimum(length, _MOST_BYTES)), piece(files, start + 4, 4)
        is_international = tf.equal(sort, b"iTXt")
        is_packed = tf.equal(sort, b"zTXt") | is_international & tf.equal(piece(body, 0, 1), b"\1")
        # iTXt has two flags, a language and a translated keyword. zTXt has one flag.
        text = tf.where(is_packed, piece(body, 1, _MOST_BYTES), body)
        labelled = after(after(piece(body, 2, _MOST_BYTES), b"\0"), b"\0")
        text = tf.where(is_international, labelled, text)
        return tf.where(is_packed, _inflated(text), text)

    return tf.cond(tf.reduce_any(tf.not_equal(rest, "")), read, lambda: rest)


def _inflated(texts: tf.Tensor) -> tf.Tensor:
    """Damaged text must not fail its image, and only a dataset can pass over a kernel's error."""

    @tf.autograph.experimental.do_not_convert
    def inflate(place: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        text = tf.io.decode_compressed(tf.gather(texts, place), "ZLIB")
        return place, tf.strings.substr(text, 0, _MOST_BYTES)

    count = tf.size(texts, tf.int64)
    spare = tf.data.Dataset.from_tensors((count, ""))
    inflated = tf.data.Dataset.range(count).map(inflate).ignore_errors().concatenate(spare)
    places, found = inflated.batch(count + 1).get_single_element()
    return tf.tensor_scatter_nd_update(tf.fill([count + 1], ""), places[:, None], found)[:-1]


def _from_hex(profiles: tf.Tensor) -> tf.Tensor:
    """ImageMagick writes a name and a length, and then the bytes as lines of hexadecimal digits."""
    digits = tf.strings.regex_replace(profiles, r"^\s*\w+\s+\d+|\s", "")
    codes = octets(digits, 0, 2 * _PROFILE_BYTES)
    values = tf.reshape(codes % 16 + codes // 64 * 9, [-1, _PROFILE_BYTES, 2])
    every_byte = tf.constant([bytes([value]) for value in range(256)])
    return tf.strings.reduce_join(
        tf.gather(every_byte, tf.reduce_sum(values * [16, 1], 2) % 256), 1
    )
