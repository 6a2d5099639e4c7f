"""Answers that are each judged good or bad."""

import keras
import tensorflow as tf

from keras_collators.features.batch import Batch
from keras_collators.keys import (
    COMPLETION_IDS,
    COMPLETION_MASK,
    HEADER_LENGTH,
    INPUT_IDS,
    KL_MASK,
    LABEL,
    LABELS,
    PROMPT_IDS,
    REF_KL_LOGPS,
)
from keras_collators.layers.answers_collator import AnswersCollator
from keras_collators.layers.collation import Outputs
from keras_collators.layers.segments import Segments
from keras_collators.ops import checks, labels, rows
from keras_collators.ops.pairing import Stretch

_OWNER = "UnpairedPreferenceCollator"


@keras.saving.register_keras_serializable(package="keras_collators")
class UnpairedPreferenceCollator(AnswersCollator):
    """Makes the batches of KTO, which also scores each prompt with another example's answer.

    Reads a `label` for each example, true or 1 if its answer is good. The text is `input_ids` with
    a `completion_mask`, as `ChatTokenizer` gives them, or `prompt_ids` and `completion_ids`.
    Returns `PreferenceCollator`'s features, and takes its arguments. An example's own answer comes
    first, and then that of the example before it, which `kl_mask` marks. An example that is alone
    in its batch gets no second answer. Given `ChatTokenizer`'s `header_length`, each answer follows
    the header that it had, such as one with an empty `<think></think>`.

    >>> examples = {"prompt_ids": [[5], [6]], "completion_ids": [[7], [8]], "label": [True, False]}
    >>> batch = kc.UnpairedPreferenceCollator(kc.TokenizerSpec(20, 0))(examples)
    >>> batch["input_ids"].numpy().tolist(), batch["kl_mask"].numpy().tolist()
    ([[5, 7], [6, 8], [5, 8], [6, 7]], [[0, 0], [0, 0], [0, 1], [0, 1]])
    """

    reads = {}
    may_read = {INPUT_IDS: "token", PROMPT_IDS: "target", COMPLETION_IDS: "target"}
    writes = {COMPLETION_MASK: "token", KL_MASK: "token", LABELS: "token"}
    moves_tokens = True

    def prepare(self, batch: Batch) -> Outputs:
        _check(batch)
        reader = self._padder().reader
        headers = None
        if INPUT_IDS in batch:
            headers = batch.take(HEADER_LENGTH) if HEADER_LENGTH in batch else None
            lengths = _prompt_lengths(batch, is_declared=headers is not None)
            segments = Segments.of_tokens(reader, batch)
            [whole] = segments.stretches
            prompt, own = whole.cut(lengths, "right"), whole.cut(whole.length - lengths, "left")
        else:
            if COMPLETION_MASK in batch:  # Its name would make it the feature `mask` of that text.
                batch.rename(COMPLETION_MASK, f"completion_{COMPLETION_MASK}")
            segments = self._segments(reader, batch, ("prompt", "completion"))
            prompt, own = segments.stretches
        self._require_prompts(prompt.length, own.length)
        count = rows.size(own.start, 0)
        checks.require(
            tf.equal(rows.size(batch[LABEL], 0), count),
            f"{_OWNER} got {{}} values of `label` for {{}} examples. Give one for each.",
            rows.size(batch[LABEL], 0),
            count,
        )
        before = (tf.range(count) - 1) % tf.maximum(count, 1)
        other = Stretch(tf.gather(own.start, before), tf.gather(own.length, before))
        if headers is not None:
            headers = tf.maximum(tf.minimum(tf.cast(headers, tf.int32), prompt.length - 1), 0)
            prompt, own, other = _with_own_headers(
                segments, prompt, own, other, headers, tf.gather(headers, before)
            )
        has_other = (prompt.length > 0) & (count > 1)
        other = Stretch(other.start, tf.where(has_other, other.length, 0))
        marks, in_other = self._join_two(batch, segments, (prompt, own, other), ())
        return {**marks, KL_MASK: tf.cast(in_other, segments.dtype)}


def _with_own_headers(
    segments: Segments, prompt: Stretch, own: Stretch, other: Stretch, *headers: tf.Tensor
) -> tuple[Stretch, Stretch, Stretch]:
    """Gives each answer its header, from where the two headers part.

    A header depends on its reply: its last characters may join the reply's first token, and it has
    empty tags in place of reasoning.

        prompt  Hi <end> <start> assistant     own    <think> </think> Hello
                                               other  <think> Hm. </think> Bye
    """
    first = Stretch(own.start - headers[0], headers[0])
    second = Stretch(other.start - headers[1], headers[1])
    common = segments.shared_start(first, second, tf.minimum(*headers))
    fits = (common > 0) & (own.length > 0) & (other.length > 0)
    mine, theirs = (tf.where(fits, header - common, 0) for header in headers)
    return (
        Stretch(prompt.start, prompt.length - mine),
        Stretch(own.start - mine, own.length + mine),
        Stretch(other.start - theirs, other.length + theirs),
    )


def _check(batch: Batch) -> None:
    if REF_KL_LOGPS in batch:
        raise ValueError(
            f"{_OWNER} picks each prompt's second answer, so the given `{REF_KL_LOGPS}` are those "
            "of other answers. Remove them, and call kc.add_reference_log_probs on the batches."
        )
    label = batch.get(LABEL)
    if label is None or label.shape.rank != 1 or label.dtype == tf.string:
        raise ValueError(
            f"{_OWNER} needs a `label` of true or false for each example, and this batch has "
            f"{'another kind of `label`' if LABEL in batch else sorted(batch)}. ChatTokenizer "
            "drops a `label` that is text. If the column has another name, map it, as in "
            'ChatTokenizer(tokenizer, columns={"tag": "label"}). For a chosen and a rejected '
            "answer, use PreferenceCollator."
        )
    values = tf.cast(label, tf.float32)
    checks.require_each(
        tf.equal(values, values * values),
        f"{_OWNER} got the `label` {{}}. Give true or 1 for a good answer, false or 0 for a bad.",
        values,
    )


def _prompt_lengths(batch: Batch, is_declared: bool) -> tf.Tensor:
    """The tokens of each row before its first that is trained.

    `is_declared` says that the mask was made for the label, so that any gap is inside one answer.
    """
    if not batch.keys() & {LABELS, *labels.COMPLETION_KEYS}:
        raise ValueError(
            f"{_OWNER} can't tell where the answers begin in `input_ids`. Add a `completion_mask`, "
            "or give `prompt_ids` and `completion_ids`."
        )
    ids = batch[INPUT_IDS]
    flat = {name: feature.values for name, feature in batch.tokens.items()}
    row, place = rows.locate(rows.splits(ids), rows.size(ids.values, 0))
    lengths = rows.lengths(ids)
    counted = (labels.causal(flat, None) >= 0) & (row < rows.size(lengths, 0))
    owners, count = tf.where(counted, row, -1), rows.size(lengths, 0)
    if not is_declared:
        opens = tf.cast((place == 0) | ~rows.previous(counted, False), tf.int32)
        checks.require_each(
            tf.math.unsorted_segment_sum(opens, owners, count) < 2,
            f"{_OWNER}: the mask of example {{}} covers several replies, and its `label` would "
            'judge them all. Give ChatTokenizer train_on="last", or data whose `label` is true or '
            "false. If they are one answer, give `prompt_ids`, and `completion_ids` with their "
            "`completion_mask`.",
            tf.range(count),
        )
    return tf.minimum(tf.math.unsorted_segment_min(place, owners, count), lengths)
