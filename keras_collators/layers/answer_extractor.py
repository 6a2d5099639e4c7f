"""From a span model's logits back to text."""

from collections.abc import Mapping
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.keys import (
    ANSWER_END,
    ANSWER_START,
    ANSWER_TEXT,
    ATTENTION_MASK,
    CONTEXT,
    CONTEXT_MASK,
    OFFSET_MAPPING,
)
from keras_collators.keywords import LayerOptions
from keras_collators.layers.predictions import SAMPLES, PredictionReader
from keras_collators.ops import answers, checks, rows
from keras_collators.ops.rows import Feature


@keras.saving.register_keras_serializable(package="keras_collators")
class AnswerExtractor(PredictionReader):
    """Finds each question's best answer among all its windows.

    Args:
        max_answer_length: The most tokens in an answer.
        null_score_diff_threshold: Lets a question have no answer, as in SQuAD 2.0: where its
            `null_score` exceeds its `score` by more than this. With None it always gets one.
        group_by: The feature that is equal for the windows of a question, such as an id. The
            default is `overflow_to_sample_mapping`, or without it a question for each row.

    Reads a `QuestionAnsweringCollator`'s batch, with `start_logits` and `end_logits` `[windows,
    width]` added. Gives, for each question in the order of their first windows, `answer_start` and
    `answer_end` in characters (-1 for none), `answer_text` if the batch has `context`, `score`
    (the sum of the two logits), `null_score` (the lowest such sum at a window's first token), and
    the `group_by` feature.

    >>> batch = {"context": ["Ada wrote"], "offset_mapping": [[[0, 0], [0, 3], [4, 9]]]}
    >>> batch |= {"attention_mask": [[1, 1, 1]], "context_mask": [[0, 1, 1]]}
    >>> batch |= {"start_logits": [[9.0, 2.0, 1.0]], "end_logits": [[9.0, 2.0, 1.0]]}
    >>> kc.AnswerExtractor()(batch)["answer_text"].numpy().tolist()
    [b'Ada']

    `overflow_to_sample_mapping` counts within one call of the tokenizer, so for windows from
    several calls pass an id through, and name it in `group_by`. The layer runs on the host.
    """

    def __init__(
        self,
        *,
        max_answer_length: int = 30,
        null_score_diff_threshold: float | None = None,
        group_by: str | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**kwargs)
        check, threshold = Arguments(self), null_score_diff_threshold
        self.max_answer_length = check.integer("max_answer_length", max_answer_length)
        if threshold is not None:
            threshold = check.number("null_score_diff_threshold", threshold, -1e9, 1e9)
        self.null_score_diff_threshold = threshold
        self.group_by = check.instance("group_by", group_by, str | None, "a feature's name")
        self.supports_jit = False

    def call(self, inputs: Mapping[str, Feature]) -> dict[str, tf.Tensor]:
        allowed = self._need(inputs, CONTEXT_MASK, "QuestionAnsweringCollator")
        offsets, real, starts, ends = (
            self._beside(inputs, name, allowed, rank)
            for name, rank in [
                (OFFSET_MAPPING, 3),
                (ATTENTION_MASK, 2),
                ("start_logits", 2),
                ("end_logits", 2),
            ]
        )
        begins, stops = tf.unstack(tf.cast(offsets, tf.int32), 2, axis=2)
        starts, ends = tf.cast(starts, tf.float32), tf.cast(ends, tf.float32)
        allowed = tf.not_equal(allowed, 0) & (begins < stops)
        span = answers.best_span(starts, ends, allowed, self.max_answer_length)
        null = _at(starts + ends, answers.first_column(tf.not_equal(real, 0)))

        outputs, question, count = self._questions(inputs, rows.size(allowed, 0))
        score = tf.math.unsorted_segment_max(span.score, question, count)
        is_best = ~(span.score < tf.gather(score, question))
        window = tf.math.unsorted_segment_min(
            tf.range(tf.size(question)), tf.where(is_best, question, -1), count
        )
        null = tf.math.unsorted_segment_min(null, question, count)
        found = tf.gather(span.exists, window)
        if self.null_score_diff_threshold is not None:
            found &= null - score <= self.null_score_diff_threshold
        start = tf.where(found, tf.gather(_at(begins, span.first), window), 0)
        end = tf.where(found, tf.gather(_at(stops, span.last), window), 0)
        if CONTEXT in inputs:
            context = _one_context(inputs[CONTEXT], window, question)
            text = answers.characters(context, start, end)
            outputs[ANSWER_TEXT], start, end = answers.stripped(text, start)
        return outputs | {
            ANSWER_START: tf.where(found, start, -1),
            ANSWER_END: tf.where(found, end, -1),
            "score": score,
            "null_score": null,
        }

    def _questions(
        self, batch: Mapping[str, Feature], height: rows.Size
    ) -> tuple[dict[str, tf.Tensor], tf.Tensor, rows.Size]:
        """What names the questions, each window's question, and how many there are."""
        if self.group_by is None and SAMPLES not in batch:
            return {}, tf.range(height), height
        key = self.group_by or SAMPLES
        names, question = tf.unique(self._need(batch, key, "Tokenizer", rank=1))
        return {key: names}, question, tf.size(names)

    def get_config(self) -> dict[str, Any]:
        names = ("max_answer_length", "null_score_diff_threshold", "group_by")
        return {**super().get_config(), **{name: getattr(self, name) for name in names}}


def _at(values: tf.Tensor, column: tf.Tensor) -> tf.Tensor:
    return rows.take(values, column[:, tf.newaxis], 0)[:, 0]


def _one_context(contexts: tf.Tensor, window: tf.Tensor, question: tf.Tensor) -> tf.Tensor:
    context = tf.gather(contexts, window)
    checks.require(
        tf.reduce_all(tf.equal(tf.gather(context, question), contexts)),
        f"AnswerExtractor got windows of one question with different contexts. `{SAMPLES}` counts "
        "within one call of the Tokenizer: give each question an id, and pass group_by='id'.",
    )
    return context
