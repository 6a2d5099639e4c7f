"""Chosen and rejected answers to one prompt."""

import keras

from keras_collators.features.batch import Batch
from keras_collators.keys import CHOSEN_IDS, COMPLETION_MASK, LABELS, PROMPT_IDS, REJECTED_IDS
from keras_collators.layers.answers_collator import AnswersCollator
from keras_collators.layers.collation import Outputs
from keras_collators.ops import labels


@keras.saving.register_keras_serializable(package="keras_collators")
class PreferenceCollator(AnswersCollator):
    """Puts each prompt before its chosen and its rejected answer, for DPO and reward models.

    Reads `prompt_ids`, `chosen_ids` and `rejected_ids` `[batch, tokens]`, and adds no special
    token. Returns `input_ids`, `completion_mask` and unshifted `labels` (the answer alone) as
    `[2 * batch, width]`, chosen rows first. Given `chosen_assistant_masks` and
    `rejected_assistant_masks`, as `ChatTokenizer` makes them, only the tokens that they mark have
    labels. Per-example features stay `[batch]`. Takes
    `PaddingCollator`'s arguments: `truncation_side="left"` cuts the prompt, alike for both answers,
    and the ends of the answers only when one token of it is left. A pair that is cut before its
    answers differ loses both.

    Args:
        share_prompt: A pair is one row: the prompt once, then both answers, with `branch_ids` of
            0, 1 and 2. `PackedCausalLM` and `RewardModel` keep the answers apart. `max_length` is
            that of the whole row, and cuts the longer answer first.

    >>> pair = {"prompt_ids": [[5]], "chosen_ids": [[6, 2]], "rejected_ids": [[2]]}
    >>> batch = kc.PreferenceCollator(kc.TokenizerSpec(20, 0))(pair)
    >>> batch["input_ids"].numpy().tolist(), batch["completion_mask"].numpy().tolist()
    ([[5, 6, 2], [5, 2, 0]], [[0, 1, 1], [0, 1, 0]])
    >>> batch = kc.PreferenceCollator(kc.TokenizerSpec(20, 0), share_prompt=True)(pair)
    >>> batch["input_ids"].numpy().tolist(), batch["branch_ids"].numpy().tolist()
    ([[5, 6, 2, 2]], [[0, 1, 1, 2]])

    A shared prompt needs at least one token. A mixture of experts counts it once in its balancing
    loss. Phi-3 with LongRoPE refuses a conversation beyond its pretraining length, since it would
    read the one prompt in two ways.
    """

    reads = dict.fromkeys((PROMPT_IDS, CHOSEN_IDS, REJECTED_IDS), "target")
    writes = {COMPLETION_MASK: "token", LABELS: "token"}
    compares_answers = True

    def prepare(self, batch: Batch) -> Outputs:
        for mask in labels.COMPLETION_KEYS:
            if (f"chosen_{mask}" in batch) != (f"rejected_{mask}" in batch):
                raise ValueError(
                    f"PreferenceCollator takes `chosen_{mask}` and `rejected_{mask}` together, and "
                    "this batch has only one. Add the other."
                )
            batch.pop(mask, None)  # It belongs to no text.
        segments = self._segments(self._padder().reader, batch, ("prompt", "chosen", "rejected"))
        prompt, chosen, rejected = segments.stretches
        texts = ((0, 1, 2),) if self.share_prompt else ((0, 1), (0, 2))
        return self._join_two(batch, segments, (prompt, chosen, rejected), texts)[0]
