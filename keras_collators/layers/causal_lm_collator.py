"""Next-token prediction."""

from collections.abc import Mapping

import keras
import tensorflow as tf

from keras_collators.features.conversion import Feature
from keras_collators.layers import _features
from keras_collators.layers.collator import Collator, Tensors
from keras_collators.ops import labels, rows


@keras.saving.register_keras_serializable(package="keras_collators")
class CausalLMCollator(Collator):
    """Adds unshifted `labels`: the ids, with -100 at padding. `FitFormat` shifts them.

    Reads `input_ids`, and if present `labels` (kept) and `completion_mask` or `assistant_masks`
    (loss only where set), all `[batch, tokens]`. Takes `PaddingCollator`'s arguments.

    Unlike Hugging Face's collator it keeps given labels, and keeps EOS in the loss when that is
    also the pad token.

    >>> spec = kc.TokenizerSpec(20, pad_token_id=2, eos_token_id=2)
    >>> kc.CausalLMCollator(spec)([[5, 6, 2], [7, 2]])["labels"].numpy().tolist()
    [[5, 6, 2], [7, 2, -100]]
    """

    _token_labels = True

    def _read(self, inputs: Mapping[str, Feature]) -> _features.Batch:
        batch = super()._read(inputs)
        _features.set_aside_example_labels(batch.others)
        return batch

    def _derive(self, tokens: Tensors, real: tf.Tensor, seed: tf.Tensor | None) -> Tensors:
        if "document_ids" in tokens:
            documents = tokens["document_ids"]
            real &= tf.equal(documents, rows.previous(documents, 0))
        return {"labels": labels.causal(tokens, real)}
