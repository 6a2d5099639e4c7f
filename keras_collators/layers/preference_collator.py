"""Chosen and rejected answers to one prompt."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from keras_collators.features.conversion import Feature
from keras_collators.layers import _features
from keras_collators.layers._segments import Segments
from keras_collators.layers.collator import Collator, Tensors
from keras_collators.ops import labels, pairing


@keras.saving.register_keras_serializable(package="keras_collators")
class PreferenceCollator(Collator):
    """Puts each prompt before its chosen and its rejected answer, for DPO and reward models.

    Reads `prompt_ids`, `chosen_ids` and `rejected_ids` `[batch, tokens]`, and adds no special
    token. Returns `input_ids`, `completion_mask` and unshifted `labels` (the answer alone) as
    `[2 * batch, width]`, chosen rows first. Per-example features stay `[batch]`. Takes
    `PaddingCollator`'s arguments: `truncation_side="left"` cuts the prompt, not the answer.

    >>> collator = kc.PreferenceCollator(kc.TokenizerSpec(20, 0))
    >>> batch = collator({"prompt_ids": [[5]], "chosen_ids": [[6, 2]], "rejected_ids": [[2]]})
    >>> batch["input_ids"].numpy().tolist(), batch["completion_mask"].numpy().tolist()
    ([[5, 6, 2], [5, 2, 0]], [[0, 1, 1], [0, 1, 0]])
    """

    def _collate(self, inputs: Mapping[str, Feature], seed: tf.Tensor | None) -> dict[str, Feature]:
        segments = Segments(self._reader, inputs, ("prompt", "chosen", "rejected"))
        _features.set_aside_example_labels(segments.others)
        prompt, chosen, rejected = segments.stretches
        prompts, answers = pairing.stack(prompt, prompt), pairing.stack(chosen, rejected)
        lengths = prompts.length + answers.length
        width = self._layout.width(segments.longest(lengths, [(0, 1), (0, 2)]))
        self._check_lengths(lengths, width, self._layout)
        index, stretch = pairing.join([prompts, answers], self._layout, width)
        tokens = segments.gather(index, stretch >= 0)
        tokens["completion_mask"] = tf.cast(stretch > 0, segments.dtype)
        return {**segments.others, **self._finish(tokens, lengths, None)}

    def _derive(self, tokens: Tensors, real: tf.Tensor, seed: tf.Tensor | None) -> Tensors:
        return {"labels": labels.causal(tokens, None)}
