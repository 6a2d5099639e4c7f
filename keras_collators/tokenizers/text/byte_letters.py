"""Byte-level models spell each byte of a text with a printable letter: a space is "Ġ"."""

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.text import indexing
from keras_collators.tokenizers.text import stream as texts

_PRINTABLE = {*range(0x21, 0x7F), *range(0xA1, 0x100)} - {0xAD}
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_LETTERS = [
    byte if byte in _PRINTABLE else 256 + _UNPRINTABLE.index(byte) for byte in range(256)
]
_LATIN1 = dict.fromkeys(range(256), "\u0100") | dict(zip(BYTE_LETTERS, range(256), strict=True))


def bytes_of(piece: str) -> bytes | None:
    """The bytes that a piece spells, or None if it has other letters."""
    try:
        return piece.translate(_LATIN1).encode("latin-1")
    except UnicodeEncodeError:
        return None


def texts_of(letters: np.ndarray, splits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The code points of the texts that pieces spell, and the splits between them.

    Where a piece is not whole characters it gets surrogates, so that it equals no text.
    """
    # UTF-8 never uses the last two bytes. One stands for what spells nothing, and one ends a piece.
    table = np.full(max(BYTE_LETTERS) + 2, 0xFE, np.uint8)
    table[BYTE_LETTERS[:0xFE]] = np.arange(0xFE)
    joined = np.insert(table.take(letters, mode="clip"), splits[1:], 0xFF).tobytes()
    chars, _ = texts.code_points([joined.decode(errors="surrogateescape")])
    ends = np.flatnonzero(chars == 0xDCFF)
    return np.delete(chars, ends), np.append(0, ends - np.arange(len(ends))).astype(np.int32)


def spell(text: texts.CharStream) -> texts.CharStream:
    wide = indexing.positions((text.chars >= 0x80) & ~text.markers)
    text = text.splice(wide, tf.ones_like(wide), *texts.utf8_bytes(tf.gather(text.chars, wide)))
    letters = texts.look_up(np.array(BYTE_LETTERS, np.int32), text.chars)
    return text._replace(chars=tf.where(text.markers, text.chars, letters))


def of_words(chars: tf.Tensor, splits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The letters of all words in a row, and the splits between them."""
    values, splits = texts.unpack(texts.encode(chars, splits), tf.uint8)
    return texts.look_up(np.array(BYTE_LETTERS, np.int32), tf.cast(values, tf.int32)), splits
