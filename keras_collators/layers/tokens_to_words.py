"""From a tagger's logits back to words."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.keys import (
    ATTENTION_MASK,
    DOCUMENT_IDS,
    SEQUENCE_IDS,
    TOKEN_TYPE_IDS,
    WORD_IDS,
)
from keras_collators.keywords import LayerOptions
from keras_collators.layers.predictions import SAMPLES, PredictionReader
from keras_collators.ops import checks, compilation, labels, rows, words
from keras_collators.ops.rows import Feature


@keras.saving.register_keras_serializable(package="keras_collators")
class TokensToWords(PredictionReader):
    """Gives one prediction for each word from the logits of its tokens.

    Args:
        tags: The name of each class.
        aggregation_strategy: "first" reads a word's first piece, which is the one that
            `TokenClassificationCollator` labels. "average" takes the mean of its pieces'
            probabilities, and "max" the piece that is surest.
        labelled_text: The text of a pair that is tagged: "first" or "last".
        max_words: Pads the outputs to this many words, for XLA. A row with more is an error.

    Reads `logits` `[batch, width, classes]` and `word_ids` `[batch, width]`. With `words`, ragged
    `[batch, words]`, a row has exactly their number, also if its last ones were cut. Windows are
    joined by `overflow_to_sample_mapping`. Gives ragged `predictions`, their probabilities as
    `scores`, and `tags`, each `[batch, words]`. A word with no token gets -100, 0 and "".

    >>> batch = {"word_ids": [[-1, 0, 0, 1]], "logits": [[[0, 0], [0, 9], [9, 0], [9, 0]]]}
    >>> kc.TokensToWords(["O", "PER"])(batch)["tags"].to_list()
    [[b'PER', b'O']]
    """

    def __init__(
        self,
        tags: Sequence[str] | None = None,
        *,
        aggregation_strategy: str = "first",
        labelled_text: str = "last",
        max_words: int | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**kwargs)
        check, strategies = Arguments(self), ("first", "average", "max")
        for tag in check.instance("tags", tags, list | tuple | None, "a list of names") or ():
            check.instance("tags", tag, str, "strings")
        self._tags = json.dumps(tags)  # One string, so that Keras doesn't track a list.
        self.aggregation_strategy = check.choice(
            "aggregation_strategy", aggregation_strategy, strategies
        )
        self.labelled_text = check.choice("labelled_text", labelled_text, ("first", "last"))
        self.max_words = check.optional("max_words", max_words)
        self.supports_jit = self.max_words is not None and tags is None

    @property
    def tags(self) -> list[str] | None:
        return json.loads(self._tags)

    def call(self, inputs: Mapping[str, Feature]) -> dict[str, Feature]:
        if compilation.in_xla() and (not self.supports_jit or SAMPLES in inputs):
            raise ValueError(
                "TokensToWords has no static shape to compile. Give it `max_words`, no `tags` "
                "and no windows."
            )
        word = self._words(inputs)
        logits = tf.cast(self._beside(inputs, "logits", word, 3), tf.float32)
        sample, counts = self._count_words(inputs, word)
        height, width = rows.size(counts, 0), self.max_words or rows.largest(counts)
        slot = tf.where((word >= 0) & (word < width), sample[:, tf.newaxis] * width + word, -1)
        probabilities = tf.reshape(tf.nn.softmax(logits), [-1, rows.size(logits, 2)])
        pooled = self._pool(probabilities, tf.reshape(slot, [-1]), height * width)

        scores = tf.reshape(tf.reduce_max(pooled, axis=1), [height, width])
        best = tf.reshape(tf.argmax(pooled, axis=1, output_type=tf.int32), [height, width])
        outputs = {"predictions": labels.only(tf.not_equal(scores, 0), best), "scores": scores}
        if (tags := self.tags) is not None:
            message = f"TokensToWords has {len(tags)} `tags`, and the logits have {{}} classes."
            checks.require(rows.size(logits, 2) == len(tags), message, rows.size(logits, 2))
            outputs["tags"] = rows.gather(tf.constant(tags), best, outputs["predictions"] >= 0, "")
        if self.max_words:
            return outputs
        lengths = tf.cast(counts, tf.int64)
        return {name: tf.RaggedTensor.from_tensor(v, lengths) for name, v in outputs.items()}

    def _words(self, batch: Mapping[str, Feature]) -> tf.Tensor:
        """`word_ids`, with -1 at padding and in the other text of a pair."""
        word = tf.cast(self._need(batch, WORD_IDS, "Tokenizer's return_word_ids=True"), tf.int32)
        if DOCUMENT_IDS in batch:
            raise ValueError("TokensToWords got packed rows (`document_ids`). Pad them instead.")
        if ATTENTION_MASK in batch:
            real = tf.not_equal(self._beside(batch, ATTENTION_MASK, word, 2), 0)
            word = labels.only(real, word, -1)
        names = [name for name in (SEQUENCE_IDS, TOKEN_TYPE_IDS) if name in batch]
        marks = [tf.reshape(self._beside(batch, name, word, 2), [-1]) for name in names]
        wanted = words.in_text(rows.as_ragged(word), marks, self.labelled_text)
        return labels.only(rows.in_form_of(word, wanted), word, -1)

    def _count_words(
        self, batch: Mapping[str, Feature], word: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Each row's example, and each example's number of words."""
        counts = tf.maximum(tf.reduce_max(word, axis=1), -1) + 1
        if "words" in batch:
            given = rows.lengths(rows.as_ragged(batch["words"]))
            message = (
                "TokensToWords: `word_ids` count {} words in each row, and `words` has {}. Pass "
                "the words through the Tokenizer, beside `text`."
            )
            same = tf.equal(tf.size(given), tf.size(counts))
            with tf.control_dependencies(checks.require(same, message, counts, given)):
                checks.require(tf.reduce_all(counts <= given), message, counts, given)
            counts = given
        sample = tf.range(rows.size(word, 0))
        if SAMPLES in batch:
            names, sample = tf.unique(self._need(batch, SAMPLES, "Tokenizer", rank=1))
            counts = tf.math.unsorted_segment_max(counts, sample, tf.size(names))
        if self.max_words:
            message = f"TokensToWords has max_words={self.max_words}, and a row has {{}}. Raise it."
            checks.require(rows.largest(counts) <= self.max_words, message, rows.largest(counts))
        return sample, counts

    def _pool(self, probabilities: tf.Tensor, slot: tf.Tensor, count: rows.Size) -> tf.Tensor:
        """The probabilities of each of `count` words, from those of the tokens in its `slot`."""
        if self.aggregation_strategy == "average":
            return tf.math.unsorted_segment_mean(probabilities, slot, count)
        if self.aggregation_strategy == "max":
            sure = tf.reduce_max(probabilities, axis=1)
            surest = tf.math.unsorted_segment_max(sure, slot, count)
            slot = tf.where(sure >= rows.gather(surest, slot, slot >= 0, 0), slot, -1)
        total = rows.size(slot, 0)
        token = tf.math.unsorted_segment_min(tf.range(total), slot, count)
        return rows.gather(probabilities, token, token < total, 0)

    def get_config(self) -> dict[str, Any]:
        names = ("tags", "aggregation_strategy", "labelled_text", "max_words")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}
