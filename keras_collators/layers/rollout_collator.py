"""Groups of sampled answers, with their rewards."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import alignment
from keras_collators.features.batch import Batch
from keras_collators.features.reader import Reader
from keras_collators.features.table import WRITTEN_MASKS
from keras_collators.keys import (
    ADVANTAGES,
    ATTENTION_MASK,
    BRANCH_IDS,
    COMPLETION_IDS,
    COMPLETION_MASK,
    COMPLETIONS,
    INPUT_IDS,
    LABELS,
    LOSS_WEIGHTS,
    OLD_PER_TOKEN_LOGPS,
    PROMPT_IDS,
    REF_PER_TOKEN_LOGPS,
    REWARDS,
)
from keras_collators.layers.answers_collator import AnswersCollator
from keras_collators.layers.collation import Outputs
from keras_collators.layers.options import CollatorOptions
from keras_collators.layers.segments import Segments
from keras_collators.ops import branches, checks, dropping, rows
from keras_collators.ops.pairing import Stretch
from keras_collators.ops.vocabulary import among

_OWNER = "RolloutCollator"
_SCORES = (OLD_PER_TOKEN_LOGPS, REF_PER_TOKEN_LOGPS)
_ONE_A_TOKEN = "Give it a value for each token of the answer, with its stop token and tool results."
_PADDING = f"completion_{ATTENTION_MASK}"


@keras.saving.register_keras_serializable(package="keras_collators")
class RolloutCollator(AnswersCollator):
    """Turns groups of sampled answers and their rewards into the batches of `GRPOLoss`.

    Reads `prompt_ids` `[groups, tokens]`, `completion_ids` `[groups, answers, tokens]` and
    `rewards` `[groups, answers]`. In the shape of the completions it may read
    `old_per_token_logps`, `ref_per_token_logps`, and a `tool_mask` that is 0 on what the model did
    not write. Returns `input_ids`, `completion_mask`, unshifted `labels`, and on each answer's
    tokens its `advantages` and log-probabilities.

    A reward of NaN is left out of its group's mean, and gets the advantage 0, as do the answers of
    a group with equal rewards. An answer with no token is padding. No answer is ever cut, since
    its reward is that of the whole: a row beyond `max_length` is an error.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply.
        share_prompt: A group is one row, the prompt once and then its answers, for
            `PackedCausalLM`. False gives a row for each answer, which suits long answers.
        scale_rewards: Divides advantages by the standard deviation of the `"group"` or of the
            `"batch"`, or by `"none"`.
        mask_truncated_completions: Trains nothing of an answer that was cut at the limit. Its
            reward still counts in its group's mean.
        eos_token_ids: The tokens that a whole answer ends with; by default all special ones. The
            pad id is padding unless it is EOS or among these, as it should be if sampling stops at
            it, as Qwen's does.

    >>> group = {"prompt_ids": [[5]], "completion_ids": [[[6, 2], [2]]], "rewards": [[3, 1]]}
    >>> batch = kc.RolloutCollator(kc.TokenizerSpec(20, 0), scale_rewards="none")(group)
    >>> [batch[key].numpy().tolist() for key in ("input_ids", "branch_ids", "advantages")]
    [[[5, 6, 2, 2]], [[0, 1, 1, 2]], [[0.0, 1.0, 1.0, -1.0]]]
    """

    ragged_rank = 2
    reads = {PROMPT_IDS: "target", COMPLETION_IDS: "example", REWARDS: "example"}
    may_read = dict.fromkeys((*WRITTEN_MASKS, *_SCORES, _PADDING), "example")
    writes = {COMPLETION_MASK: "token", LABELS: "token"}

    def __init__(
        self,
        tokenizer: Any,
        *,
        share_prompt: bool = True,
        scale_rewards: str = "group",
        mask_truncated_completions: bool = False,
        eos_token_ids: Sequence[int] | None = None,
        **kwargs: Unpack[CollatorOptions],
    ) -> None:
        super().__init__(tokenizer, share_prompt=share_prompt, **kwargs)
        check = Arguments(self)
        scales = ("group", "batch", "none")
        self.scale_rewards = check.choice("scale_rewards", scale_rewards, scales)
        masks = check.flag("mask_truncated_completions", mask_truncated_completions)
        self.mask_truncated_completions = masks
        given = eos_token_ids is not None
        self.eos_token_ids = check.labels("eos_token_ids", eos_token_ids) if given else None
        if masks and not self.eos_token_ids:
            self._require_token("EOS", ", or pass `eos_token_ids`")

    @property
    def _stop_ids(self) -> list[int]:
        eos = self.spec.eos_token_id
        return [*([] if eos is None else [eos]), *(self.eos_token_ids or ())]

    def prepare(self, batch: Batch) -> Outputs:
        if ADVANTAGES in batch:
            raise ValueError(
                f"{_OWNER} makes `advantages` from `rewards`. Remove yours, or give them as the "
                'rewards, with scale_rewards="none", which only takes off the mean of each group.'
            )
        if LOSS_WEIGHTS in batch and batch[LOSS_WEIGHTS].shape.rank != 1:
            raise ValueError(
                f"{_OWNER} takes one value of `loss_weights` for each group, and got the shape "
                f"{batch[LOSS_WEIGHTS].shape}. To leave tokens out, give them a `tool_mask` of 0."
            )
        padder = self._padder()
        groups, answers = self._take_answers(padder.reader, batch)
        ids = answers[INPUT_IDS]
        group, place = rows.locate(groups, rows.size(ids.row_splits, 0) - 1)
        lengths = rows.lengths(ids)
        found = self._advantages(batch.take(REWARDS), groups, group, lengths > 0)
        answers[ADVANTAGES] = rows.spread(found, ids)
        if self.share_prompt:
            answers[BRANCH_IDS] = rows.spread(place + 1, ids)

        # A group's answers lie end to end, so together they are one text beside the prompt.
        bounds = tf.gather(rows.splits(ids), groups)
        for name, feature in answers.items():
            joined = tf.RaggedTensor.from_row_splits(feature.values, bounds, validate=False)
            batch.put(f"_answers_{'ids' if name == INPUT_IDS else name}", joined, "example")
        batch.pop(COMPLETIONS, None)
        # What came as one value for each group is now a feature of tokens.
        segments = self._segments(
            dataclasses.replace(padder.reader, expected={}), batch, ("prompt", "_answers")
        )
        prompt, tail = segments.stretches
        self._require_prompts(prompt.length, tail.length)
        each = Stretch(rows.splits(ids)[:-1] + tf.gather(tail.start - bounds[:-1], group), lengths)
        self._refuse_echoes(segments, prompt, each, group)
        if not self.share_prompt:
            tail = each
            kept = tf.where(lengths > 0, tf.gather(prompt.length, group), 0)
            prompt = Stretch(tf.gather(prompt.start, group), kept)

        total = prompt.length + tail.length
        if self.max_length:
            checks.require(
                rows.largest(total) <= self.max_length,
                f"{_OWNER} has max_length={self.max_length}, and a row needs {{}} tokens. A reward "
                "is that of a whole answer, so none is cut. Raise the limit"
                f"{', or pass share_prompt=False' * self.share_prompt}.",
                rows.largest(total),
            )
        width = padder.width(total, rows.largest(total))
        most = rows.size(total, 0) * width
        is_answer = segments.join([prompt], [tail], padder.layout, width, most=most)
        return self._marks(batch, segments, is_answer)

    def _refuse_echoes(
        self, segments: Segments, prompt: Stretch, answers: Stretch, group: tf.Tensor
    ) -> None:
        """A model may repeat a text, but not from its BOS or first header, and in every sample."""
        own = Stretch(tf.gather(prompt.start, group), tf.gather(prompt.length, group))
        shared = segments.shared_start(own, answers, tf.minimum(own.length, answers.length))
        count = rows.size(prompt.start, 0)
        echoes, others = (
            tf.math.unsorted_segment_sum(tf.cast(flags, tf.int32), group, count)
            for flags in (shared == own.length, (shared < own.length) & (answers.length > 0))
        )
        is_marked = among(segments.sample([prompt])[0][:, 0], self.spec.special_token_ids)
        checks.require_each(
            ~(is_marked & (prompt.length > 1) & (echoes > 0) & (others == 0)),
            f"{_OWNER}: every answer of group {{}} begins with its prompt, as transformers' "
            "`generate` returns them. Keep only the new tokens in `completion_ids`.",
            tf.range(count),
        )

    def _take_answers(self, reader: Reader, batch: Batch) -> tuple[tf.Tensor, rows.Rows]:
        """Where each group's answers begin, and the features of all answers, one in a row."""
        if batch[COMPLETION_IDS].shape.rank != 3:
            raise ValueError(
                f"{_OWNER} takes `completion_ids` as [groups, answers, tokens], and got the shape "
                f"{batch[COMPLETION_IDS].shape}. Give each prompt once, with a list of its answers."
            )
        given = rows.as_ragged(reader.ids(batch, COMPLETION_IDS, rank=3))
        batch.take(COMPLETION_IDS)
        groups, tokens = rows.splits(given), {INPUT_IDS: given.values}
        for name in sorted(batch.keys() & self.may_read.keys()):
            values = _of_answers(name, batch.take(name), groups, rank=3)
            kind = tf.float32 if name in _SCORES else given.dtype
            tokens[ATTENTION_MASK if name == _PADDING else name] = tf.cast(values, kind)
        # Answers grow to the right, on whichever side their prompts are padded.
        reader = dataclasses.replace(reader, padding_side="right")
        if reader.padding_id in self._stop_ids:
            reader = dataclasses.replace(reader, padding_id=None)
        with tf.control_dependencies(_check_lengths(tokens, groups)):
            tokens = reader.line_up(tokens, COMPLETION_IDS, f"{_ONE_A_TOKEN} ")
        masks = [tokens.pop(name) for name in WRITTEN_MASKS if name in tokens]
        ids = tokens[INPUT_IDS]
        trained = tf.ones_like(rows.as_ragged(ids).values)
        for mask in masks:
            trained *= tf.sign(tf.abs(rows.as_ragged(mask).values))
        tokens[COMPLETION_MASK] = rows.in_form_of(ids, trained)
        answers = self._without_filler(reader.unpadded(tokens))
        if self.mask_truncated_completions:
            trained = answers[COMPLETION_MASK]
            whole = rows.spread(tf.cast(self._ends(answers[INPUT_IDS]), trained.dtype), trained)
            answers[COMPLETION_MASK] = trained.with_values(trained.values * whole.values)
        return groups, answers

    def _without_filler(self, answers: rows.Rows) -> rows.Rows:
        """Sampling ends at a stop token, and libraries fill the rest with the pad id or EOS."""
        ids, pad, eos = answers[INPUT_IDS], self.spec.pad_token_id, self.spec.eos_token_id
        stops = self._stop_ids
        has_stopped = rows.previous(among(ids.values, stops), False) & ~rows.firsts(ids)
        filler = (
            among(ids.values, [token for token in (eos, pad) if token is not None]) & has_stopped
        )
        if pad is not None and pad not in stops:
            filler |= tf.equal(ids.values, pad)
        return dropping.keep(answers, dropping.trimmed(ids.with_values(~filler), ["right"]).values)

    def _ends(self, ids: tf.RaggedTensor) -> tf.Tensor:
        last = rows.take(ids, rows.lengths(ids)[:, tf.newaxis] - 1, -1)
        return among(last[:, 0], self.eos_token_ids or self.spec.special_token_ids)

    def _advantages(
        self, rewards: rows.Feature, groups: tf.Tensor, group: tf.Tensor, present: tf.Tensor
    ) -> tf.Tensor:
        if rewards.dtype == tf.string:
            raise TypeError(f"{_OWNER}: `rewards` holds strings. Map them to numbers first.")
        values = tf.cast(_of_answers(REWARDS, rewards, groups, rank=2), tf.float32)
        checks.require(
            ~tf.reduce_any(tf.math.is_inf(values)),
            f"{_OWNER} got an infinite reward. Give NaN to an answer that can't be judged.",
        )
        count = rows.size(groups, 0) - 1
        sizes = tf.math.unsorted_segment_sum(tf.cast(present, tf.int32), group, count)
        checks.require(
            tf.not_equal(rows.largest(sizes), 1),
            f"{_OWNER} got one answer for each prompt. An advantage compares the answers of a "
            "group, so sample at least two, or filter out the groups of one, which teach nothing.",
        )
        known = tf.where(present, values, math.nan)
        return branches.advantages(known, group, count, self.scale_rewards)


def _check_lengths(tokens: rows.Rows, groups: tf.Tensor) -> list[tf.Operation]:
    """Names the group and the answer, which `line_up` doesn't know."""
    ids, checked = tokens[INPUT_IDS], []
    for name in sorted(tokens.keys() - {INPUT_IDS}) if isinstance(ids, tf.RaggedTensor) else ():
        own, wanted = rows.lengths(rows.as_ragged(tokens[name])), rows.lengths(ids)
        checked += checks.require_each(
            tf.equal(own, wanted),
            f"{_OWNER}: in group {{}}, answer {{}} has {{}} tokens and {{}} values of `{name}`. "
            + _ONE_A_TOKEN,
            *(*rows.locate(groups, rows.size(wanted, 0)), wanted, own),
        )
    return checked


def _of_answers(name: str, feature: rows.Feature, groups: tf.Tensor, rank: int) -> rows.Feature:
    """A feature of `[groups, answers, ...]` with the answers of all groups in one list."""
    problem = f"{_OWNER} needs `{name}` for each {'answer' if rank == 2 else 'token'} of each group"
    if feature.shape.rank != rank:
        axes = "[groups, answers]" if rank == 2 else "[groups, answers, tokens]"
        raise ValueError(f"{problem}, one number in {axes}, and got shape {feature.shape}.")
    feature = rows.as_ragged(feature)
    checked = checks.require(
        alignment.same(groups, feature.row_splits),
        f"{problem}. Its groups have {{}} answers, and those of `completion_ids` {{}}.",
        rows.lengths(feature),
        groups[1:] - groups[:-1],
    )
    with tf.control_dependencies(checked):
        return tf.identity(feature.values)
