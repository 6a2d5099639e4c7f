"""A batch of texts as one stream of code points, which every step before the model rewrites.

Numbers beyond Unicode are markers: the end of a row, or an added token that has been found. No
step matches or changes them, so rows and the stretches between added tokens stay apart for free.
"""

import functools
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.text import indexing

ROW_END = 0x110000
FIRST_ADDED = ROW_END + 1
_FENCE = b"\xff"  # not UTF-8, so no text holds it


class Text(NamedTuple):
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

    def select(self, at: tf.Tensor) -> "Text":
        return Text(*(tf.gather(values, at) for values in self))

    def splice(
        self,
        at: tf.Tensor,
        removed: tf.Tensor,
        chars: tf.Tensor,
        lengths: tf.Tensor,
        spans: tf.Tensor | None = None,
    ) -> "Text":
        """Swaps `removed` characters at each position for the next `lengths` of `chars`.

        New characters take the span of the character at their position, unless given `spans`.
        """
        index, _ = indexing.splice(tf.size(self.chars), at, removed, lengths)
        anchors = indexing.repeat(at, lengths)
        spans = tf.gather(self.spans, anchors) if spans is None else spans
        sources = tf.gather(tf.concat([tf.range(tf.size(self.chars)), anchors], 0), index)
        return Text(
            tf.gather(tf.concat([self.chars, chars], 0), index),
            tf.gather(tf.concat([self.spans, spans], 0), index),
            tf.gather(self.word_starts, sources) & (sources != indexing.previous(sources, -1)),
        )

    def replace(
        self, at: tf.Tensor, removed: tf.Tensor, content: str, spans: tf.Tensor | None = None
    ) -> "Text":
        """`splice` with the same content, and one span for it, at every position."""
        chars = tf.tile(tf.constant(list(map(ord, content)), tf.int32), tf.shape(at))
        spans = None if spans is None else tf.repeat(spans, len(content), axis=0)
        return self.splice(at, removed, chars, tf.fill(tf.shape(at), len(content)), spans)


Step = Callable[[Text], Text]


def read(strings: tf.Tensor) -> Text:
    """Decodes a vector of strings. Invalid UTF-8 becomes U+FFFD."""
    chars, splits = decode(tf.strings.join([strings, " "]))
    chars = indexing.put(chars, splits[1:] - 1, tf.fill(tf.shape(strings), ROW_END))
    starts, _ = indexing.ranges(tf.zeros_like(splits[1:]), indexing.lengths_of(splits))
    return Text(chars, tf.stack([starts, starts + 1], 1), tf.zeros_like(chars, tf.bool))


def write(text: Text) -> tf.Tensor:
    """The string of each row: the inverse of `read`."""
    ends = indexing.positions(text.markers)
    chars = tf.gather(text.chars, indexing.positions(~text.markers))
    return encode(chars, tf.concat([[0], ends - tf.range(tf.size(ends))], 0))


def decode(strings: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    splits, chars = tf.raw_ops.UnicodeDecode(input=strings, input_encoding="UTF-8")
    return chars, tf.cast(splits, tf.int32)


def encode(chars: tf.Tensor, splits: tf.Tensor) -> tf.Tensor:
    """Code points as strings. Markers become U+FFFD."""
    return tf.raw_ops.UnicodeEncode(
        input_values=chars, input_splits=splits, output_encoding="UTF-8"
    )


def splits_at(starts: tf.Tensor) -> tf.Tensor:
    return indexing.positions(tf.concat([starts, [True]], 0))


def find(text: Text, pattern: str) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
    """The positions, lengths and strings of an RE2 pattern's matches between markers."""
    stretches = encode(text.chars, splits_at(text.stretch_starts))
    fenced = tf.strings.regex_replace(stretches, pattern, _FENCE + rb"\0" + _FENCE)
    parts = tf.raw_ops.StringSplitV2(input=tf.strings.reduce_join(fenced)[None], sep=_FENCE).values
    lengths = tf.strings.length(parts, "UTF8_CHAR")
    starts = tf.cumsum(lengths, exclusive=True)
    # Every other part is a match, unless it is the character that spells a marker.
    found = 2 * indexing.positions(tf.gather(text.chars, starts[1::2]) < ROW_END) + 1
    return tf.gather(starts, found), tf.gather(lengths, found), tf.gather(parts, found)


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
    return tf.cast(tf.gather(table, tf.minimum(chars, len(table) - 1)), tf.int32)
