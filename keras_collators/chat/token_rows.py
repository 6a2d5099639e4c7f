"""A batch of conversations as strings and as tokens, and the features that are cut from those."""

from typing import Any, NamedTuple

import tensorflow as tf

from keras_collators import keys
from keras_collators.arguments import MAX_LENGTH
from keras_collators.tokenizers.text import indexing


class ChatStrings(NamedTuple):
    """The stretches of all conversations, and the splits between conversations."""

    values: tf.Tensor
    typed: tf.Tensor  # it comes from a message, and not from the template
    weights: tf.Tensor
    splits: tf.Tensor


class TokenRows(NamedTuple):
    ids: tf.Tensor
    mask: tf.Tensor  # flags, or weights if the data has any
    splits: tf.Tensor
    headers: tf.Tensor  # for each row, see `header_lengths`

    def cut(self, starts: tf.Tensor, ends: tf.Tensor) -> "TokenRows":
        """Keeps, of each of the first rows, the tokens from its start to its end."""
        count = tf.size(starts)
        ends = tf.minimum(ends, indexing.lengths_of(self.splits)[:count])
        at, splits = indexing.ranges(self.splits[:count] + starts, tf.maximum(ends - starts, 0))
        return self._gathered(at, splits, self.headers[:count])

    def take(self, rows: tf.Tensor) -> "TokenRows":
        lengths = tf.gather(indexing.lengths_of(self.splits), rows)
        at, splits = indexing.ranges(tf.gather(self.splits, rows), lengths)
        return self._gathered(at, splits, tf.gather(self.headers, rows))

    def first(self, flags: tf.Tensor) -> tf.Tensor:
        """Where each row first has a flag, or else its length."""
        at = tf.concat([indexing.positions(flags), tf.shape(flags)], 0)
        before = tf.gather(indexing.splits_of(tf.cast(flags, tf.int32)), self.splits[:-1])
        return tf.minimum(tf.gather(at, before), self.splits[1:]) - self.splits[:-1]

    def ragged(self, values: tf.Tensor, dtype: tf.DType = tf.int32) -> tf.RaggedTensor:
        return tf.RaggedTensor.from_row_splits(
            tf.cast(values, dtype), tf.cast(self.splits, tf.int64), validate=False
        )

    def _gathered(self, at: tf.Tensor, splits: tf.Tensor, headers: tf.Tensor) -> "TokenRows":
        return TokenRows(tf.gather(self.ids, at), tf.gather(self.mask, at), splits, headers)


def header_lengths(rows: TokenRows, is_said: tf.Tensor, turn_end_id: int) -> tf.Tensor:
    """How many of the template's own tokens lead to each row's first target.

    They start at the token that ends a user's turn, since the message bears on none after that.
    A row that has no such token after its last text gets 0.

        tokens  42 </result> <end> <start> assistant : Hello
        header               1     2       3         4
    """

    def last_before_targets(flags: tf.Tensor) -> tf.Tensor:
        at = indexing.positions(flags)
        return tf.gather(tf.concat([[-1], at], 0), indexing.search(at, targets))

    targets = rows.splits[:-1] + rows.first(rows.mask)
    since = tf.maximum(last_before_targets(is_said) + 1, rows.splits[:-1])
    starts = last_before_targets(rows.ids == turn_end_id)
    return tf.where(starts >= since, targets - starts, 0)


def wanted(features: dict[str, Any], is_judged: bool) -> dict[str, Any]:
    """A header's length also tells KTO's collator that the mask covers what the `label` judges."""
    return {name: own for name, own in features.items() if is_judged or name != keys.HEADER_LENGTH}


def to_features(
    rows: TokenRows, max_length: tf.Tensor | int | None, is_pair: bool
) -> dict[str, tf.RaggedTensor]:
    """The rows of pairs are the chosen ones, then the rejected ones. A limit may be a vector."""
    if is_pair:
        prompts, chosen, rejected = _split_pairs(
            rows, MAX_LENGTH if max_length is None else max_length
        )
        return {
            keys.PROMPT_IDS: prompts.ragged(prompts.ids),
            keys.CHOSEN_IDS: chosen.ragged(chosen.ids),
            keys.REJECTED_IDS: rejected.ragged(rejected.ids),
            keys.CHOSEN_ASSISTANT_MASKS: chosen.ragged(chosen.mask),
            keys.REJECTED_ASSISTANT_MASKS: rejected.ragged(rejected.mask),
        }
    if max_length is not None:
        lengths = indexing.lengths_of(rows.splits)
        rows = rows.cut(tf.zeros_like(lengths), tf.minimum(lengths, max_length))
    features = {
        keys.INPUT_IDS: rows.ragged(rows.ids),
        keys.COMPLETION_MASK: rows.ragged(tf.cast(rows.mask, tf.bool)),
        keys.HEADER_LENGTH: rows.headers,
    }
    if rows.mask.dtype.is_floating:
        features[keys.LOSS_WEIGHTS] = rows.ragged(rows.mask, tf.float32)
    return features


def _split_pairs(
    rows: TokenRows, max_length: tf.Tensor | int
) -> tuple[TokenRows, TokenRows, TokenRows]:
    """Splits chosen rows, then as many rejected ones, into the prompts and the two answers.

    A prompt ends where either reply starts or the rows part, so that it rejoins both exactly:

        chosen    5 6 7 | 8 2        mask  0 0 0 0 1
        rejected  5 6 7 | 9 9 2            0 0 0 1 1 1
    """
    count = (tf.size(rows.splits) - 1) // 2
    chosen = rows._replace(splits=rows.splits[: count + 1])
    rejected = rows._replace(splits=rows.splits[count:])
    replies = rows.first(rows.mask)
    limits = tf.broadcast_to(max_length, [2 * count])
    zeros, limit = tf.zeros([count], tf.int32), tf.maximum(limits[:count], limits[count:])
    ends = tf.minimum(tf.minimum(replies[:count], replies[count:]), limit)
    prompts = chosen.cut(zeros, ends)
    ends = prompts.first(prompts.ids != rejected.cut(zeros, ends).ids)
    # A pair that is cut before its sides differ prefers nothing, so it loses both answers.
    lengths = indexing.lengths_of(rows.splits)
    common = tf.minimum(tf.minimum(lengths[:count], lengths[count:]), limit)
    starts = chosen.cut(zeros, common)
    alike = starts.first(starts.ids != rejected.cut(zeros, common).ids)
    is_cut = tf.maximum(lengths[:count], lengths[count:]) > limit
    limit = tf.where(is_cut & (alike == limit), 0, limit)
    return chosen.cut(zeros, ends), chosen.cut(ends, limit), rejected.cut(ends, limit)
