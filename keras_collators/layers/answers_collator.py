"""The base of the collators that put several answers after a prompt."""

from collections.abc import Sequence
from typing import Any, Unpack

import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import mistakes
from keras_collators.features.batch import Batch
from keras_collators.features.reader import Reader
from keras_collators.keys import (
    ATTENTION_MASK,
    BRANCH_IDS,
    COMPLETION_MASK,
    INPUT_IDS,
    LABELS,
    POSITION_IDS,
    REF_CHOSEN_LOGPS,
    REF_LOGPS,
    REF_REJECTED_LOGPS,
)
from keras_collators.layers.collation import Outputs
from keras_collators.layers.collator import Collator
from keras_collators.layers.options import CollatorOptions
from keras_collators.layers.segments import Segments
from keras_collators.ops import branches, checks, labels, padding, pairing, rows
from keras_collators.ops.pairing import Stretch

_REFERENCE_TOTALS = {REF_CHOSEN_LOGPS, REF_REJECTED_LOGPS, REF_LOGPS}


class AnswersCollator(Collator):
    """With `share_prompt`, a prompt and its answers are one row, and `branch_ids` part them.

    input_ids   5 6 7 2 8 9 2
    branch_ids  0 0 1 1 2 2 2
    """

    next_token_labels = True
    # Whether the two answers of `_join_two` teach only by what differs between them.
    compares_answers = False

    def __init__(
        self, tokenizer: Any, *, share_prompt: bool = False, **kwargs: Unpack[CollatorOptions]
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        self.share_prompt = Arguments(self).flag("share_prompt", share_prompt)

    def _segments(self, reader: Reader, batch: Batch, names: Sequence[str]) -> Segments:
        """The texts, once it is clear what their padding is."""
        if "prompt_mask" in batch and f"prompt_{ATTENTION_MASK}" not in batch:  # TRL's name
            batch.rename("prompt_mask", f"prompt_{ATTENTION_MASK}")
        for name in names:
            ids = reader.ids(batch, f"{name}_ids")
            # Prompts come padded on the left for generation, whichever side we pad on.
            is_unmasked = isinstance(ids, tf.Tensor) and f"{name}_{ATTENTION_MASK}" not in batch
            if is_unmasked and reader.padding_id is not None:
                real = padding.between_ends(tf.not_equal(ids, reader.padding_id))
                batch.put(f"{name}_{ATTENTION_MASK}", tf.cast(real, ids.dtype), "example")
            elif is_unmasked:  # The pad id is EOS, so only a long run of it is surely padding.
                text = Batch({INPUT_IDS: ids}, {INPUT_IDS: "token"})
                owner = f"{reader.owner}, in `{name}_ids` with no `{name}_{ATTENTION_MASK}`,"
                pad_id, side = self.spec.pad_token_id, reader.padding_side
                mistakes.check_padding(owner, text, pad_id, is_eos=True, side=side)
        return Segments(reader, batch, names)

    def _join_two(
        self,
        batch: Batch,
        segments: Segments,
        stretches: tuple[Stretch, Stretch, Stretch],
        texts: tuple[tuple[int, ...], ...],
    ) -> tuple[Outputs, tf.Tensor]:
        """Lays out a prompt and two answers, and marks the cells of the second.

        `texts` says which of the segments' texts may be in a row, for its widest width.
        """
        prompt, first, second = stretches
        padder, limit = self._padder(), self.max_length
        if self.share_prompt:
            self._require_prompts(prompt.length, first.length + second.length)
            needed = first.length + second.length
            lengths = prompt.length + needed
        else:
            needed = tf.maximum(first.length, second.length)
            lengths = tf.concat([prompt.length + first.length, prompt.length + second.length], 0)
        if limit and self.share_prompt and batch.keys() & _REFERENCE_TOTALS:
            checks.require(
                rows.largest(lengths) <= limit,
                f"{type(self).__name__} would cut a row of {{}} tokens to max_length={limit}, "
                "which with share_prompt=True counts both answers, so the reference's scores would "
                "be of other tokens. Raise it, or remove them and call kc.add_reference_log_probs.",
                rows.largest(lengths),
            )
        width = padder.width(lengths, segments.longest(lengths, texts))
        if limit and self.truncation_side == "left":
            # Both answers must follow one prompt, and it keeps at least its last token.
            prompt = prompt.cut(tf.minimum(prompt.length, tf.maximum(limit - needed, 1)), "left")

        if limit:
            room = tf.maximum(limit - prompt.length, 0)
            kept = tf.minimum(first.length, room), tf.minimum(second.length, room)
            if self.share_prompt:  # A cut at the row's end would take from the second answer alone.
                kept = pairing.longest_first(first.length, second.length, room)
            if self.compares_answers:
                kept = _unless_cut_alike(segments, first, second, *kept)
            prompt = segments.without_cut_images(
                prompt.cut(tf.minimum(prompt.length, limit), "right")
            )
            # Answers to an image that is gone would teach a model to guess.
            if (is_blind := segments.is_blinded(stretches[0], prompt)) is not None:
                kept = tf.where(is_blind, 0, kept[0]), tf.where(is_blind, 0, kept[1])
            first, second = first.cut(kept[0], "right"), second.cut(kept[1], "right")

        if not self.share_prompt:
            both = [pairing.stack(prompt, prompt)], [pairing.stack(first, second)]
            is_answer = segments.join(*both, padder.layout, width)
            height = rows.size(is_answer, 0)
            in_second = is_answer & (tf.range(height) >= height // 2)[:, tf.newaxis]
            return self._marks(batch, segments, is_answer), in_second
        is_answer = segments.join([prompt], [first, second], padder.layout, width)
        in_second = is_answer & (rows.count_so_far(is_answer) > first.length[:, tf.newaxis])
        numbers = tf.cast(is_answer, segments.dtype) + tf.cast(in_second, segments.dtype)
        batch.put(BRANCH_IDS, numbers, "token")
        return self._marks(batch, segments, is_answer), in_second

    def _marks(self, batch: Batch, segments: Segments, is_answer: tf.Tensor) -> Outputs:
        targets = is_answer & batch.real if segments.has_mask else is_answer
        marks = {
            COMPLETION_MASK: tf.cast(is_answer, segments.dtype),
            LABELS: labels.causal(batch, targets),
        }
        if self.share_prompt and self.return_position_ids:
            real, one = batch.real, tf.zeros_like(batch[INPUT_IDS])
            found = branches.positions(real, one, batch[BRANCH_IDS]) + self.position_ids_start
            marks[POSITION_IDS] = tf.cast(tf.where(real, found, 0), segments.dtype)
        return marks

    def _require_prompts(self, prompt_lengths: tf.Tensor, answer_lengths: tf.Tensor) -> None:
        checks.require(
            tf.reduce_all((prompt_lengths > 0) | tf.equal(answer_lengths, 0)),
            f"{type(self).__name__} got an answer with no prompt, so nothing would predict its "
            "first token. Give each a prompt, if only BOS.",
        )


def _unless_cut_alike(
    segments: Segments, first: Stretch, second: Stretch, *kept: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """The `kept` lengths, or 0 for both where the cut leaves nothing that tells them apart."""
    common = tf.minimum(*kept)
    is_cut = (common < first.length) & (common < second.length)
    is_cut |= tf.equal(*kept) & tf.not_equal(first.length, second.length)
    is_tie = is_cut & tf.equal(segments.shared_start(first, second, common), common)
    return tf.where(is_tie, 0, kept[0]), tf.where(is_tie, 0, kept[1])
