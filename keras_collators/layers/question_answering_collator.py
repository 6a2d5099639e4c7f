"""An answer's characters as token positions."""

import warnings
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import table
from keras_collators.features.batch import Batch
from keras_collators.keys import (
    ANSWER_END,
    ANSWER_TEXT,
    CONTEXT,
    CONTEXT_MASK,
    END_POSITIONS,
    INPUT_IDS,
    OFFSET_MAPPING,
    SEQUENCE_IDS,
    START_POSITIONS,
    TOKEN_TYPE_IDS,
    WINDOW_SPAN,
)
from keras_collators.layers.collation import Outputs
from keras_collators.layers.collator import Collator
from keras_collators.layers.options import CollatorOptions
from keras_collators.ops import answers, checks, labels, padding, rows, vocabulary

_OWNER = "QuestionAnsweringCollator"
_TEXT_KEYS = (ANSWER_TEXT, "answers.text")


@keras.saving.register_keras_serializable(package="keras_collators")
class QuestionAnsweringCollator(Collator):
    """Pads windows of a question and its context, and finds the answer's first and last token.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply too.
        labelled_text: The text of a pair that is the context: "first" or "last". The default is
            the last, unless the tokenizer has `truncation="only_first"`.

    Reads `input_ids`, `offset_mapping` `[windows, tokens, 2]` and if present `sequence_ids`. The
    answer is `answer_start`, in characters, with `answer_text` or `answer_end`; or SQuAD's struct
    `answers`. Of several the first counts, and an empty list, an empty text or a start of -1 means
    none. Answers are checked against the strings in `context`.

    Adds `context_mask` `[windows, width]`, and with answers `start_positions` and `end_positions`
    `[windows]`: both the first real token where the window lacks any of the answer.

    >>> pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "who", "ada", "wrote", "it"]
    >>> options = {"max_length": 8, "truncation": "only_second", "return_offsets_mapping": True}
    >>> tokenizer = kc.Tokenizer.from_vocabulary(pieces, **options)
    >>> answer = {"answer_start": [0], "answer_text": ["Ada"]}
    >>> windows = tokenizer({"text": ["Who"], "text_pair": ["Ada wrote it"], **answer})
    >>> batch = kc.QuestionAnsweringCollator(tokenizer)(windows)
    >>> batch["start_positions"].numpy().tolist(), batch["end_positions"].numpy().tolist()
    ([3], [3])

    The positions cover every token that overlaps the answer, without the whitespace around it. A
    window also lacks the answer if this layer's own cut takes some of it. Under XLA, give
    `answer_end` and no strings.

    A `Tokenizer` with windows, or one that cuts only one text, keeps `context` for a batch that has
    answers. It adds `window_span` too, which shows where a window holds only some of a character's
    tokens. Pass `context` yourself with another library's windows, and at inference.

    On XQuAD (Artetxe et al.; 1,190 questions each in English and Chinese), with windows of 384
    tokens and a stride of 128, every labelled window has exactly the tokens that overlap its
    answer, and every answer is in some window. That holds for multilingual BERT, GPT-2, RoBERTa and
    XLM-RoBERTa: `python -m tests.layers.squad_spans en.json zh.json`. A token may reach past the
    answer's edge, as in up to 3% of XLM-RoBERTa's windows.
    """

    reads = {INPUT_IDS: "token", OFFSET_MAPPING: "token"}
    writes = {
        CONTEXT_MASK: "token",
        START_POSITIONS: "position",
        END_POSITIONS: "position",
        "_edges": "token",
    }

    def __init__(
        self, tokenizer: Any, *, labelled_text: str | None = None, **kwargs: Unpack[CollatorOptions]
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        if labelled_text is None:
            cuts_first = getattr(tokenizer, "truncation", None) == "only_first"
            labelled_text = "first" if cuts_first else "last"
        choices = ("first", "last")
        self.labelled_text = Arguments(self).choice("labelled_text", labelled_text, choices)

    def prepare(self, batch: Batch) -> Outputs:
        ids, offsets = batch[INPUT_IDS], _offsets(batch)
        in_context = answers.in_text(self._text_numbers(batch, offsets), self.labelled_text)
        if CONTEXT in batch:
            in_context = _checked_context(batch, offsets, in_context)
        outputs = {CONTEXT_MASK: ids.with_values(tf.cast(in_context, ids.dtype))}
        if (span := self._answer(batch)) is not None:
            outputs["_edges"] = ids.with_values(answers.edges(offsets, in_context, *span))
        return outputs

    def transform(self, batch: Batch) -> Outputs:
        if "_edges" not in batch:
            return {}
        first, last = (
            answers.first_column(tf.bitwise.bitwise_and(batch["_edges"], edge) > 0)
            for edge in (answers.FIRST, answers.LAST)
        )
        null = answers.first_column(batch.real)
        null, whole = labels.only(null >= 0, null), (first >= 0) & (last >= 0)
        dtype = batch[INPUT_IDS].dtype
        return {
            START_POSITIONS: tf.cast(tf.where(whole, first, null), dtype),
            END_POSITIONS: tf.cast(tf.where(whole, last, null), dtype),
        }

    def _text_numbers(self, batch: Batch, offsets: tf.RaggedTensor) -> tf.RaggedTensor:
        if SEQUENCE_IDS in batch:
            return batch[SEQUENCE_IDS]
        special = vocabulary.among(batch[INPUT_IDS].values, self.spec.special_token_ids)
        special &= tf.equal(offsets.values[:, 1], 0)
        marks = [batch[TOKEN_TYPE_IDS].values] if TOKEN_TYPE_IDS in batch else []
        return answers.text_numbers(offsets.with_values(offsets.values[:, 0]), special, marks)

    def _answer(self, batch: Batch) -> tuple[tf.Tensor, tf.Tensor] | None:
        """Each window's answer, in characters. It is empty where it can't be labelled."""
        start_key = next((key for key in table.ANSWER_STARTS if key in batch), None)
        text_key = next((key for key in _TEXT_KEYS if key in batch), None)
        has_end = text_key is not None or ANSWER_END in batch
        if start_key is None and not has_end:
            return None
        if start_key is None or not has_end:
            raise ValueError(
                f"{_OWNER} needs `answer_start` with `answer_text` or `answer_end`, and this "
                f"batch has {sorted(batch)}. Add the missing one."
            )
        start = _first(batch, start_key, -1)
        text = None if text_key is None else _first(batch, text_key, "")
        end = _first(batch, ANSWER_END, -1) if text is None else start + answers.length(text)
        is_none = tf.equal(start, -1) | tf.equal(start, end)
        _require_all(
            is_none | ((start >= 0) & (start < end)),
            "an answer runs from character {} to {}, outside any text. For no answer give -1.",
            start,
            end,
        )
        if CONTEXT in batch:
            spelled = _checked_answer(_first(batch, CONTEXT, ""), start, end, text, is_none)
            _, start, end = answers.stripped(spelled, start)
        elif text is not None:
            warnings.warn(
                f"{_OWNER} can't check the answers against their texts. Pass the text that holds "
                "them as the feature `context` too.",
                stacklevel=1,
            )
            _, start, end = answers.stripped(text, start)
        if WINDOW_SPAN in batch:  # Offsets don't show a character that the window has in part.
            span = tf.cast(padding.to_dense(batch[WINDOW_SPAN], 0), tf.int32)
            is_none |= (start < span[:, 0]) | (end > span[:, 1])
        return start, tf.where(is_none, start, end)


def _offsets(batch: Batch) -> tf.RaggedTensor:
    offsets = batch[OFFSET_MAPPING]
    values = offsets.values
    if values.shape[0] == 0:  # Empty lists show no last axis.
        values = tf.zeros([0, 2], tf.int32)
    if not values.dtype.is_integer or not values.shape.is_compatible_with([None, 2]):
        raise TypeError(
            f"{_OWNER}: `offset_mapping` must be integers of shape [windows, tokens, 2], not "
            f"{offsets.dtype.name} of shape {offsets.shape}. Use return_offsets_mapping=True."
        )
    return offsets.with_values(tf.reshape(tf.cast(values, tf.int32), [-1, 2]))


def _first(batch: Batch, name: str, none: int | str) -> tf.Tensor:
    """One value for each window: the feature's, or the first of each of its lists."""
    feature, is_text = batch[name], isinstance(none, str)
    height = rows.size(batch[INPUT_IDS].row_splits, 0) - 1
    if isinstance(feature, tf.RaggedTensor) and feature.values.shape == [0]:
        return tf.fill([height], none)  # Empty lists show no type.
    fits = feature.dtype == tf.string if is_text else feature.dtype.is_integer
    if not fits or feature.shape.rank not in ((1,) if name == CONTEXT else (1, 2)):
        raise TypeError(
            f"{_OWNER}: `{name}` must hold {'a string' if is_text else 'an integer'} for each "
            f"window, and is {feature.dtype.name} of shape {feature.shape}."
        )
    feature = feature if is_text else tf.cast(feature, tf.int32)
    if feature.shape.rank == 2:
        feature = rows.take(feature, tf.zeros([1, 1], tf.int32), none)[:, 0]
    message = (
        f"{_OWNER}: `{name}` has {{}} values for {{}} windows. Pass it through the Tokenizer, "
        "which repeats it for each window."
    )
    count = rows.size(feature, 0)
    with tf.control_dependencies(checks.require(tf.equal(count, height), message, count, height)):
        return tf.identity(feature)


def _checked_context(batch: Batch, offsets: tf.RaggedTensor, in_context: tf.Tensor) -> tf.Tensor:
    context = _first(batch, CONTEXT, "")
    # A blank context has no token, and would leave the question as the row's last text.
    filled = tf.not_equal(answers.stripped(context, 0)[0], "")
    in_context &= rows.spread(filled, offsets).values
    reach = answers.row_maximum(offsets.with_values(tf.where(in_context, offsets.values[:, 1], 0)))
    _require_all(
        reach <= answers.length(context),
        "`offset_mapping` reaches character {} of a `context` of {}. Pass the text that was "
        "tokenized, and check `labelled_text`.",
        reach,
        answers.length(context),
    )
    return in_context


def _checked_answer(
    context: tf.Tensor, start: tf.Tensor, end: tf.Tensor, text: tf.Tensor | None, is_none: tf.Tensor
) -> tf.Tensor:
    """What the context has at each answer's place."""
    inside = _require_all(
        is_none | (end <= answers.length(context)),
        "the answer from character {} to {} lies outside its `context` of {} characters. "
        "`answer_start` counts characters, not bytes or tokens.",
        start,
        end,
        answers.length(context),
    )
    with tf.control_dependencies(inside):
        spelled = answers.characters(context, start, end)
    if text is not None:
        _require_all(
            is_none | tf.equal(spelled, text),
            "the answer {} doesn't match its offsets: at character {} the `context` has {}. "
            "Correct `answer_start`, or drop the example.",
            text,
            start,
            spelled,
        )
    return spelled


def _require_all(good: tf.Tensor, message: str, *values: tf.Tensor) -> list[tf.Operation]:
    return checks.require_each(good, f"{_OWNER}: {message}", *values)
