"""Which pieces make up a word."""

from collections.abc import Sequence

import tensorflow as tf

from keras_collators.ops import rows


def repeats(values: tf.Tensor) -> tf.Tensor:
    """Where a value equals its left neighbour."""
    return tf.equal(values, rows.previous(values, -1))


def numbers(continues: tf.Tensor, ordinary: tf.Tensor) -> tf.Tensor:
    """One number for all pieces of a word. A word never runs across a special token."""
    return rows.count_so_far(~(continues & rows.previous(ordinary, False)))


def in_text(word_ids: tf.RaggedTensor, marks: Sequence[tf.Tensor], which: str) -> tf.Tensor:
    """Flags the tokens of each row's "first" or "last" text. A row of one text is both.

    A text begins where words are counted anew, or where one of the per-token `marks` changes.

    word_ids  -1  0 -1  0  1 -1
    last       0  0  0  1  1  1
    """
    words = tf.cast(word_ids.values, tf.int32)
    total, bounds = rows.size(words, 0), rows.splits(word_ids)
    before = rows.previous(rows.latest(words >= 0), -1)
    follows = (words >= 0) & (before >= rows.spread(bounds[:-1], word_ids).values)
    last_word = rows.gather(words, before, follows, 0)
    begins = (words < last_word) | (tf.equal(words, last_word) & (before < tf.range(total) - 1))
    for mark in marks:
        begins |= tf.not_equal(mark, rows.gather(mark, before, follows, 0))
    text = rows.running_total(begins & follows)
    wanted = tf.gather(text, bounds[:-1] if which == "first" else bounds[1:])
    return tf.equal(text[1:], rows.spread(wanted, word_ids).values)


def listed(places: rows.Feature, tokens: tf.RaggedTensor) -> tf.RaggedTensor:
    """Flags the tokens at `places` of each row."""
    places = rows.as_ragged(places)
    row, _ = rows.locate(rows.splits(places), rows.size(places.values, 0))
    total = rows.size(tokens.values, 0)
    index = rows.look_up(
        tokens.with_values(tf.range(total)), row, tf.cast(places.values, tf.int32), -1
    )
    return tokens.with_values(rows.flagged(index, total))
