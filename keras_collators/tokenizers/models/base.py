"""What the three kinds of model have in common."""

import reprlib
from collections.abc import Callable
from typing import Any, NamedTuple

import tensorflow as tf

from keras_collators.tokenizers.loading.json_object import MAX_PIECE_LENGTH, MAX_PIECES, JsonObject
from keras_collators.tokenizers.text import indexing


class Pieces(NamedTuple):
    """What a model makes of words, given as code points and the splits between them."""

    ids: tf.Tensor
    lengths: tf.Tensor  # the characters that each covers
    splits: tf.Tensor  # between words


def read_vocabulary(model: JsonObject, vocabulary: dict[Any, Any]) -> dict[str, int]:
    if not 0 < len(vocabulary) <= MAX_PIECES:
        model.raise_invalid(f"needs from 1 to {MAX_PIECES} pieces, and has {len(vocabulary)}")
    for piece, index in vocabulary.items():
        if type(index) is not int or not 0 <= index < MAX_PIECES:
            model.raise_invalid(
                f"needs ids from 0 to {MAX_PIECES - 1}, and gives {reprlib.repr(piece)} "
                f"the id {reprlib.repr(index)}"
            )
        if len(piece) > MAX_PIECE_LENGTH:
            model.raise_invalid(
                f"has a piece over the limit of {MAX_PIECE_LENGTH} characters: id {index}"
            )
    if len(set(vocabulary.values())) < len(vocabulary):
        model.raise_invalid("gives two pieces the same id")
    return vocabulary


def id_of(model: JsonObject, vocabulary: dict[str, int], piece: str) -> int:
    if piece not in vocabulary:
        model.raise_invalid(f"uses {reprlib.repr(piece)}, which is not in its vocabulary")
    return vocabulary[piece]


def once_per_word(
    words: tf.Tensor, encode: Callable[[tf.Tensor], tuple[tf.Tensor, tf.Tensor]]
) -> tuple[tf.Tensor, tf.Tensor]:
    """Encodes each distinct string once, and gives the ids and splits for all of them."""
    distinct, which = tf.unique(words)
    ids, splits = encode(distinct)
    index, splits = indexing.ranges(
        tf.gather(splits, which), tf.gather(indexing.lengths_of(splits), which)
    )
    return tf.gather(ids, index), splits
