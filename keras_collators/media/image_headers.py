"""What a vector of files say about themselves, before any pixel is decoded."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_collators.media import image_bmp, image_gif, image_orientation, image_png
from keras_collators.media.image_bytes import among, big, little, octets, piece, starts

FORMATS = ("JPEG", "PNG", "WebP", "GIF", "BMP")
UNKNOWN = len(FORMATS)

_MOST_SEGMENTS, _WINDOW = 2**14, 32
_START_OF_SCAN, _END_OF_IMAGE, _APP1 = 0xDA, 0xD9, 0xE1
_FRAME_MARKERS = tuple(set(range(0xC0, 0xD0)) - {0xC4, 0xC8, 0xCC})
_DCT_FRAME_MARKERS = (0xC0, 0xC1, 0xC2, 0xC9, 0xCA)
_BARE_MARKERS = (0x01, *range(0xD0, 0xD9))
_XMP_NAME = b"http://ns.adobe.com/xap/1.0/\0"


class ImageHeaders(NamedTuple):
    """`kind` indexes `FORMATS`. The sides are the upright image's, and 0 if they can't be read."""

    kind: tf.Tensor
    height: tf.Tensor
    width: tf.Tensor
    orientation: tf.Tensor
    is_supported: tf.Tensor


class _StoredFacts(NamedTuple):
    height: tf.Tensor
    width: tf.Tensor
    is_supported: tf.Tensor
    exif: tf.Tensor
    xmp: tf.Tensor


def read(files: tf.Tensor) -> ImageHeaders:
    kind = _kind(files)
    nothing = tf.zeros_like(kind, tf.int64)
    facts = _plain(files, nothing, nothing)
    for index, reader in enumerate((_jpeg, _png, _webp, _gif, _bmp)):
        facts = _with_format(facts, reader, files, tf.equal(kind, index))
    orientation = image_orientation.stated(facts.exif, facts.xmp)
    swaps = image_orientation.swaps_sides(orientation)
    height = tf.where(swaps, facts.width, facts.height)
    width = tf.where(swaps, facts.height, facts.width)
    headers = (kind, height, width, orientation, facts.is_supported)
    return ImageHeaders(*(tf.reshape(column, [-1]) for column in headers))


def _kind(files: tf.Tensor) -> tf.Tensor:
    head = tf.strings.substr(files, 0, 18)
    matches = [
        starts(head, b"\xff\xd8\xff"),
        starts(head, b"\x89PNG\r\n\x1a\n"),
        tf.strings.regex_full_match(head, r"RIFF\C{4}WEBP\C*"),
        tf.strings.regex_full_match(head, r"GIF8[79]a\C*"),
        tf.strings.regex_full_match(head, r"BM\C{13}\x00{3}"),
        tf.ones_like(head, tf.bool),
    ]
    return tf.argmax(tf.cast(tf.stack(matches), tf.int32), 0, tf.int32)


def _with_format(
    facts: _StoredFacts,
    reader: Callable[[tf.Tensor], _StoredFacts],
    files: tf.Tensor,
    chosen: tf.Tensor,
) -> _StoredFacts:
    """Fills in the chosen files. A format that the batch lacks costs nothing."""

    def fill() -> _StoredFacts:
        rows = tf.where(chosen)
        pairs = zip(facts, reader(tf.gather(files, rows[:, 0])), strict=True)
        return _StoredFacts(*(tf.tensor_scatter_nd_update(old, rows, new) for old, new in pairs))

    return tf.cond(tf.reduce_any(chosen), fill, lambda: facts)


def _plain(files: tf.Tensor, height: tf.Tensor, width: tf.Tensor) -> _StoredFacts:
    empty = tf.zeros_like(files)
    return _StoredFacts(height, width, tf.ones_like(files, tf.bool), empty, empty)


def _walk(
    files: tf.Tensor, start: tf.Tensor, step: Callable[..., tuple[tf.Tensor, tf.Tensor]], count: int
) -> list[tf.Tensor]:
    """Where the first segment of each of `count` sorts starts, or the file's end if there is none.

    `step` takes places, and gives the next places and `[count, files]` flags for the sorts.
    """
    ends = tf.cast(tf.strings.length(files), tf.int64)

    def advance(at: tf.Tensor, found: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        following, flags = step(at, ends)
        return following, tf.minimum(found, tf.where(flags, at, ends))

    _, found = tf.while_loop(
        lambda at, _: tf.reduce_any(at < ends),
        advance,
        (start, tf.stack([ends] * count)),
        shape_invariants=(tf.TensorShape([None]), tf.TensorShape([count, None])),
        maximum_iterations=_MOST_SEGMENTS,
    )
    return tf.unstack(found, count)


def _jpeg(files: tf.Tensor) -> _StoredFacts:
    """Follows the segments, since a search would find the thumbnail's size and orientation."""

    def step(at: tf.Tensor, ends: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        window = octets(files, at, _WINDOW)
        # Decoders pass over padding and stray bytes between segments.
        is_marker = tf.equal(window[:, :-1], 0xFF) & (window[:, 1:] % 0xFF > 0)
        stray = tf.reduce_sum(tf.math.cumprod(tf.cast(~is_marker, tf.int64), 1), 1)
        marker = window[:, 1] * tf.cast(is_marker[:, 0], tf.int64)
        length = tf.where(
            among(marker, *_BARE_MARKERS), 2 * tf.ones_like(at), 2 + big(window, 2, 2)
        )
        following = at + tf.where(stray > 0, stray, length)
        name, is_app1 = piece(files, at + 4, len(_XMP_NAME)), tf.equal(marker, _APP1)
        flags = [among(marker, *_FRAME_MARKERS), is_app1 & starts(name, b"Exif\0\0")]
        flags.append(is_app1 & tf.equal(name, _XMP_NAME))
        is_last = among(marker, _START_OF_SCAN, _END_OF_IMAGE)
        return tf.where(is_last, ends, following), tf.stack(flags)

    frame_at, *others = _walk(files, 2 * tf.ones_like(files, tf.int64), step, 3)
    exif, xmp = (piece(files, at + 4, big(octets(files, at, 4), 2, 2) - 2) for at in others)
    frame = octets(files, frame_at, 9)
    is_supported = among(frame[:, 1], *_DCT_FRAME_MARKERS) & tf.equal(frame[:, 4], 8)
    return _StoredFacts(big(frame, 5, 2), big(frame, 7, 2), is_supported, exif, xmp)


def _png(files: tf.Tensor) -> _StoredFacts:
    head = octets(files, 0, 24)
    has_size = tf.cast(tf.equal(piece(files, 12, 4), b"IHDR"), tf.int64)
    facts = _plain(files, big(head, 20, 4) * has_size, big(head, 16, 4))
    return facts._replace(exif=image_png.exif(files), xmp=image_png.xmp(files))


def _webp(files: tf.Tensor) -> _StoredFacts:
    head, first_chunk = octets(files, 0, 30), piece(files, 12, 4)
    bits = little(head, 21, 4)
    sides_by_chunk = {
        b"VP8 ": [little(head, 28, 2) % 2**14, little(head, 26, 2) % 2**14],
        b"VP8L": [bits // 2**14 % 2**14 + 1, bits % 2**14 + 1],
        b"VP8X": [little(head, 27, 3) + 1, little(head, 24, 3) + 1],
    }
    sides = tf.add_n(
        [
            tf.stack(pair) * tf.cast(tf.equal(first_chunk, name), tf.int64)
            for name, pair in sides_by_chunk.items()
        ]
    )

    def step(at: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        length = little(octets(files, at, 8), 4, 4)
        return at + 8 + length + length % 2, tf.equal(piece(files, at, 4), [[b"EXIF"], [b"XMP "]])

    places = _walk(files, 12 * tf.ones_like(bits), step, 2)
    exif, xmp = (piece(files, at + 8, little(octets(files, at, 8), 4, 4)) for at in places)
    return _plain(files, sides[0], sides[1])._replace(exif=exif, xmp=xmp)


def _gif(files: tf.Tensor) -> _StoredFacts:
    sides = tf.map_fn(
        lambda file: tf.stack(image_gif.first_frame(file)[2:]), files, fn_output_signature=tf.int64
    )
    return _plain(files, sides[:, 0], sides[:, 1])


def _bmp(files: tf.Tensor) -> _StoredFacts:
    layout = image_bmp.layout(files)
    facts = _plain(files, tf.abs(layout.height), layout.width)
    return facts._replace(is_supported=layout.is_supported())
