"""From a conversation's strings to its ids and mask. They are joined first, then tokenized once."""

import functools
import re

import numpy as np
import tensorflow as tf

from keras_collators.chat import complaints, token_rows
from keras_collators.chat.chat_arguments import ChatSettings
from keras_collators.chat.conversation import END_THINK, THINK
from keras_collators.chat.image_tokens import ChatImages, ImageTokens
from keras_collators.chat.replies import TAG
from keras_collators.chat.token_rows import ChatStrings, TokenRows
from keras_collators.tokenizers.pipeline import Pipeline
from keras_collators.tokenizers.text import indexing
from keras_collators.tokenizers.text_inputs import MAX_CALL_BYTES
from keras_collators.tokenizers.trace_cache import TraceCache


class ChatEncoder:
    """Tokenizes so that no message can forge a turn.

    Attributes:
        guarded: The tokens that only the template may write: the special ones, and any other
            added token that it puts between turns, as DeepSeek's does with `<｜User｜>`.
    """

    def __init__(self, pipeline: Pipeline, markup: str, images: ImageTokens | None) -> None:
        self._pipeline, self._graphs, self.images = pipeline, TraceCache(), images
        self._markup = markup
        tags = set(re.findall(TAG, markup)) - {THINK, END_THINK}
        tags |= images.guarded if images else set()
        guarded = [token for token in pipeline.added if token.special or token.content in tags]
        self.guarded = [token.content for token in guarded]
        ids = np.arange(len(pipeline.pieces))
        self._is_guarded = np.isin(ids, [token.id for token in guarded])
        # These may cover a message's text without being spelled by it.
        wide = {token.id for token in pipeline.added if token.lstrip} | {pipeline.model.unknown_id}
        self._is_suspect = np.isin(ids, [token.id for token in guarded if token.id not in wide])
        spaces = [at for at, piece in enumerate(pipeline.pieces) if piece in (" ", "▁", "Ġ")]
        self._is_space = np.isin(ids, spaces)
        self._takes_right = np.isin(ids, [token.id for token in pipeline.added if token.rstrip])

    def __call__(
        self,
        strings: ChatStrings,
        settings: ChatSettings,
        is_pair: bool,
        is_weighted: bool,
        images: ChatImages | None,
    ) -> tuple[TokenRows, tf.Tensor]:
        """The rows, and for each what is wrong with it, or an empty string."""
        base = 0.0 if is_pair else settings.base_weight
        if self.images:
            strings, markers = self._graphs.run("write", self.images.written, [strings])
        vectors = [strings.values, strings.typed, strings.weights != base, strings.splits]
        rows, problems, places, bounds = self._graphs.run("encode", self._encode, vectors)
        if is_weighted or base:
            # A token has the weight of the first string with one of its own that it touches.
            owners = indexing.search(bounds, tf.where(rows.mask, places, 0), "right") - 1
            weights = tf.where(rows.mask, tf.gather(strings.weights, owners), base)
            rows = rows._replace(mask=weights if is_weighted else weights > 0)
        if self.images and images:
            found = self.images.problems(images, markers)
            problems = tf.where(found == "", problems, found)
            rows = self.images.placed(rows, images)
            if is_pair:
                is_apart = self.images.follows_target(rows) & (problems == "")
                problems = tf.where(is_apart, complaints.IMAGES_OF_PAIR, problems)
        if settings.is_serving and settings.max_length:
            problem = (
                f"it is longer than max_length={settings.max_length}. A cut would lose the "
                "generation prompt, so drop earlier messages, or raise max_length"
            )
            is_long = indexing.lengths_of(rows.splits) > settings.max_length
            problems = tf.where(is_long, problem, problems)
        return rows, problems

    def features(
        self, rows: TokenRows, max_length: int | None, is_pair: bool, images: ChatImages | None
    ) -> dict[str, tf.RaggedTensor]:
        """The rows of pairs are the chosen ones, then the rejected ones."""
        if not (self.images and images):
            return token_rows.to_features(rows, max_length, is_pair)
        limits = max_length and self.images.spans(rows).limits(max_length, "right")
        return self.images.features(token_rows.to_features(rows, limits, is_pair), images)

    @functools.cached_property
    def _turn_end_id(self) -> int:
        """The first token with a letter after a user's text. Spaces and signs may join the text."""
        if not (letter := re.search(r"[^\W\d]", self._markup)):
            return -1
        with tf.init_scope(), tf.device("CPU:0"):
            tokens = self._pipeline.encode(tf.constant([self._markup]))
            return next(iter(tokens.ids[tokens.offsets[:, 1] > letter.start()].numpy()), -1)

    def _encode(self, *vectors: tf.Tensor) -> tuple[TokenRows, tf.Tensor, tf.Tensor, tf.Tensor]:
        """Takes flags for weights. Also gives each token's first flagged character, and the bounds
        of the strings, both counted over all rows."""
        strings = ChatStrings(*vectors)
        size = tf.reduce_sum(tf.cast(tf.strings.length(strings.values), tf.int64))
        values = tf.where(size <= MAX_CALL_BYTES, strings.values, "")
        counts = indexing.lengths_of(strings.splits)
        owners = indexing.repeat(tf.range(tf.size(counts)), counts)
        texts = tf.strings.unsorted_segment_join(values, owners, tf.size(counts))
        lengths = tf.strings.length(values, "UTF8_CHAR")
        bounds = indexing.splits_of(lengths)
        row_starts = tf.gather(bounds, strings.splits)
        typed, trained = (_past_flag(flags, bounds) for flags in (strings.typed, strings.weights))

        def touches(
            past: tf.Tensor, rows: tf.Tensor, start: tf.Tensor, end: tf.Tensor
        ) -> tf.Tensor:
            gap = -tf.gather(past, tf.gather(row_starts, rows) + start)
            return tf.maximum(gap, 0) < end - start

        def is_typed(
            ids: tf.Tensor, rows: tf.Tensor, start: tf.Tensor, end: tf.Tensor
        ) -> tf.Tensor:
            return tf.gather(self._is_guarded, ids) & touches(typed, rows, start, end)

        tokens = self._pipeline.encode(texts, is_typed)
        rows = indexing.repeat(tf.range(tf.size(counts)), indexing.lengths_of(tokens.splits))
        starts, ends = tf.unstack(tokens.offsets, 2, 1)
        # Trimmed offsets leave a token of spaces empty, at its end. And a header's token that
        # swallows the spaces after it is no part of the reply.
        starts = tf.maximum(tf.minimum(starts, ends - 1), 0)
        ends = tf.where(tf.gather(self._takes_right, tokens.ids), starts + 1, ends)
        places = tf.gather(row_starts, rows) + starts
        gaps = tf.maximum(-tf.gather(trained, places), 0)

        # Some unigram vocabularies can spell a special token from plain text.
        at = indexing.positions(tf.gather(self._is_suspect, tokens.ids))
        suspects = [tf.gather(values, at) for values in (rows, starts, ends)]
        spelled = indexing.scatter(
            suspects[0], tf.cast(touches(typed, *suspects), tf.int32), tf.size(counts)
        )
        problems = tf.where(
            spelled > 0,
            "a message holds a special token, and this tokenizer can't keep it as text. Remove it",
            "",
        )
        too_large = f"it or its batch has over {MAX_CALL_BYTES} bytes of text. Make it smaller"
        problems = tf.where(size <= MAX_CALL_BYTES, problems, too_large)
        # A header's last space is mostly part of the reply's first token, so the model writes it.
        # Before a digit it is a token of its own, and the model must write that too.
        mask = gaps < ends - starts
        opens = indexing.following(mask, False) & (indexing.following(rows, -1) == rows)
        is_said = touches(typed, rows, starts, ends)
        mask |= tf.gather(self._is_space, tokens.ids) & ~is_said & opens & (gaps <= 1)
        found = TokenRows(tokens.ids, mask, tokens.splits, tf.zeros_like(counts))
        headers = token_rows.header_lengths(found, is_said, self._turn_end_id)
        return found._replace(headers=headers), problems, places + gaps, bounds


def _past_flag(flags: tf.Tensor, bounds: tf.Tensor) -> tf.Tensor:
    """How far each character, and the end, lies past the start of the next flagged string.

    strings   a b c | d e | f |      The second is flagged. So is the end, for want of another.
    past     -3-2-1   0 1  -1   0
    """
    lengths = tf.concat([indexing.lengths_of(bounds), [1]], 0)
    flags = tf.concat([flags, [True]], 0) & (lengths > 0)
    before = tf.cumsum(tf.cast(flags, tf.int32), exclusive=True)
    following = tf.gather(tf.gather(bounds, indexing.positions(flags)), before)
    return indexing.ranges(bounds - following, lengths)[0]
