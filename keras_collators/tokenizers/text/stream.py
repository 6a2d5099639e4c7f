"""A batch of texts as one stream of code points, which every step before the model rewrites.

Numbers beyond Unicode are markers: the end of a row, or an added token that has been found. No
step matches or changes them, so rows and the stretches between added tokens stay apart for free.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.text import indexing

ROW_END = 0x110000
FIRST_ADDED = ROW_END + 1
FENCE, _MARKER_BYTE = b"\xff", 0xFE  # not UTF-8, so no text holds them


class CharStream(NamedTuple):
    """What is known of each character. The graph drops the parts that nobody asks for."""

    chars: tf.Tensor
    spans: tf.Tensor  # [characters, 2]: where it stood in its row
    word_starts: tf.Tensor

    @property
    def markers(self) -> tf.Tensor:
        return self.chars >= ROW_END

    @property
    def stretch_starts(self) -> tf.Tensor:
        """True for each marker, and for the first character of each stretch between markers."""
        markers = self.markers
        return markers | indexing.previous(markers, True)

    def spans_of(self, first: tf.Tensor, last: tf.Tensor) -> tf.Tensor:
        """Where the characters from each `first` to its `last` stood."""
        return tf.stack([tf.gather(self.spans, first)[:, 0], tf.gather(self.spans, last)[:, 1]], 1)

    def select(self, at: tf.Tensor) -> "CharStream":
        return CharStream(*(indexing.take(values, at) for values in self))

    def splice(
        self,
        at: tf.Tensor,
        removed: tf.Tensor,
        chars: tf.Tensor,
        lengths: tf.Tensor,
        spans: tf.Tensor | None = None,
    ) -> "CharStream":
        """Swaps `removed` characters at each position for the next `lengths` of `chars`.

        New characters take the span of the character at their position, unless given `spans`.
        """
        splice, anchors = indexing.Splice(at, removed, lengths), indexing.repeat(at, lengths)
        spans = tf.gather(self.spans, anchors) if spans is None else spans
        sources = splice(tf.range(tf.size(self.chars)), anchors)
        return CharStream(
            splice(self.chars, chars),
            splice(self.spans, spans),
            tf.gather(self.word_starts, sources) & (sources != indexing.previous(sources, -1)),
        )

    def replace(
        self, at: tf.Tensor, removed: tf.Tensor, content: str, spans: tf.Tensor | None = None
    ) -> "CharStream":
        """`splice` with the same content, and one span for it, at every position."""
        chars = tf.tile(tf.constant(list(map(ord, content)), tf.int32), tf.shape(at))
        spans = None if spans is None else tf.repeat(spans, len(content), axis=0)
        return self.splice(at, removed, chars, tf.fill(tf.shape(at), len(content)), spans)


Step = Callable[[CharStream], CharStream]


def read(strings: tf.Tensor) -> CharStream:
    """Decodes a vector of strings. Invalid UTF-8 becomes U+FFFD."""
    joined = tf.strings.reduce_join(tf.concat([strings, [""]], 0), separator=" ")
    ends = tf.cumsum(tf.strings.length(strings) + 1) - 1
    codes = indexing.put(tf.io.decode_raw(joined, tf.uint8), ends, tf.zeros_like(ends, tf.uint8))
    # The decoder takes 18 ns a character, so it is spared the ASCII, but for spaces between words.
    wide = codes >= 0x80
    at, stops = indexing.runs_of(wide | indexing.previous(wide, False) & (codes == ord(" ")))
    chars, splits = decode(tf.strings.substr(joined, at, stops - at))
    splice = indexing.Splice(at, stops - at, indexing.lengths_of(splits))
    chars, ends = splice(tf.cast(codes, tf.int32), chars), splice.move(ends)
    chars = indexing.put(chars, ends, tf.fill(tf.shape(ends), ROW_END))
    lengths = ends - indexing.previous(ends, -1)
    starts, _ = indexing.ranges(tf.zeros_like(lengths), lengths)
    return CharStream(chars, tf.stack([starts, starts + 1], 1), tf.zeros_like(chars, tf.bool))


def write(text: CharStream) -> tf.Tensor:
    """The string of each row: the inverse of `read`."""
    ends = indexing.positions(text.markers)
    chars = tf.gather(text.chars, indexing.positions(~text.markers))
    return encode(chars, tf.concat([[0], ends - tf.range(tf.size(ends))], 0))


def decode(strings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    splits, chars = tf.raw_ops.UnicodeDecode(input=strings, input_encoding="UTF-8")
    return chars, tf.cast(splits, tf.int32)


def code_points(strings: Sequence[str]) -> tuple[np.ndarray, np.ndarray]:
    """`decode` on the host."""
    chars = np.frombuffer("".join(strings).encode("utf-32-le", "surrogatepass"), "<i4")
    lengths = np.fromiter(map(len, strings), np.int32, len(strings))
    return chars, np.append(0, np.cumsum(lengths)).astype(np.int32)


def encode(chars: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """Code points as strings. Markers become U+FFFD."""
    return tf.raw_ops.UnicodeEncode(
        input_values=chars, input_splits=splits, output_encoding="UTF-8"
    )


def pack(values: tf.Tensor, starts: tf.Tensor, stops: tf.Tensor) -> tf.Tensor:
    """The memory of each stretch of a vector as a string, far cheaper to make than UTF-8."""
    starts, lengths = starts - tf.size(values), stops - starts
    # A serialised tensor ends in its memory, so positions count from the end.
    width = values.dtype.size
    return tf.strings.substr(tf.io.serialize_tensor(values), width * starts, width * lengths)


def unpack(strings: tf.Tensor, dtype: tf.DType) -> tuple[tf.Tensor, tf.Tensor]:
    """The inverse of `pack`."""
    values = tf.io.decode_raw(tf.strings.reduce_join(strings), dtype)
    return values, indexing.splits_of(tf.strings.length(strings) // dtype.size)


def find(text: CharStream, pattern: str) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The positions, lengths and strings of the matches of `literal` patterns between markers."""
    at, stops = indexing.runs_of((text.chars >= 0x80) & ~text.markers)
    index, splits = indexing.ranges(at, stops - at)
    runs = encode(indexing.take(text.chars, index), splits)
    codes = indexing.Splice(at, stops - at, tf.strings.length(runs))(
        tf.cast(tf.minimum(text.chars, _MARKER_BYTE), tf.uint8),
        tf.io.decode_raw(tf.strings.reduce_join(runs), tf.uint8),
    )
    joined = pack(codes, tf.constant([0]), tf.shape(codes))
    fenced = tf.strings.regex_replace(joined, pattern, FENCE + rb"\0" + FENCE)
    parts = tf.raw_ops.StringSplitV2(input=fenced, sep=FENCE).values
    lengths = tf.strings.length(parts, "UTF8_CHAR")
    return tf.cumsum(lengths, exclusive=True)[1::2], lengths[1::2], parts[1::2]


def literal(content: str) -> str:
    """An RE2 pattern that matches `content` and nothing else."""
    return "".join(char if char.isalnum() else f"\\x{{{ord(char):X}}}" for char in content)


def utf8_lengths(chars: tf.Tensor) -> tf.Tensor:
    return 1 + tf.add_n([tf.cast(chars >= limit, tf.int32) for limit in (0x80, 0x800, 0x10000)])


def utf8_bytes(chars: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The bytes of all characters in a row, and how many each has."""
    lengths = utf8_lengths(chars)
    index, _ = indexing.ranges(tf.zeros_like(lengths), lengths)
    chars, length = indexing.repeat(chars, lengths), indexing.repeat(lengths, lengths)
    bits = tf.bitwise.right_shift(chars, 6 * (length - 1 - index))
    leading = tf.gather([0, 0, 0xC0, 0xE0, 0xF0], length)
    return tf.where(index == 0, leading + bits, 0x80 + bits % 64), lengths


@functools.cache
def members(ranges: str) -> np.ndarray:
    """The code points in a class of `unicode_classes`."""
    bounds = ([int(code, 16) for code in item.split("-")] for item in ranges.split())
    return np.concatenate([np.arange(pair[0], pair[-1] + 1) for pair in bounds])


def kinds_table(kinds: Mapping[str, int]) -> np.ndarray:
    """A table for `look_up` that gives each class its number, and other characters 0."""
    table = np.zeros(max(members(ranges).max() for ranges in kinds) + 2, np.uint8)
    for ranges, kind in kinds.items():
        table[members(ranges)] = kind
    return table


def look_up(table: np.ndarray, chars: tf.Tensor) -> tf.Tensor:
    """Reads a table by code point. Its last entry stands for everything beyond it."""
    return tf.cast(indexing.take(table, tf.minimum(chars, len(table) - 1)), tf.int32)
