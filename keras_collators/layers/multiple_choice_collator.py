"""Several texts for each example."""

from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import conversion
from keras_collators.features.conversion import Feature
from keras_collators.layers import _features
from keras_collators.layers.collator import Collator
from keras_collators.ops import checks, padding, rows


@keras.saving.register_keras_serializable(package="keras_collators")
class MultipleChoiceCollator(Collator):
    """Pads the tokens of each choice, and the choices of each example.

    Args:
        tokenizer: As for `PaddingCollator`, whose other arguments apply too.
        num_choices: Makes the choice axis static. An example with more choices is an error.

    Reads `input_ids` `[batch, choices, tokens]` and `label` `[batch]`. Returns
    `[batch, choices, width]` features, `labels`, and `choice_mask` `[batch, choices]`, which is 0
    for a choice that is only padding. Hugging Face's collator needs one number of choices.

    >>> collator = kc.MultipleChoiceCollator(kc.TokenizerSpec(20, 0))
    >>> batch = collator({"input_ids": [[[5, 6], [7]], [[8]]], "label": [1, 0]})
    >>> batch["input_ids"].numpy().tolist(), batch["choice_mask"].numpy().tolist()
    ([[[5, 6], [7, 0]], [[8, 0], [0, 0]]], [[1, 1], [1, 0]])
    """

    def __init__(self, tokenizer: Any, *, num_choices: int | None = None, **kwargs: Any) -> None:
        super().__init__(tokenizer, **kwargs)
        self.num_choices = Arguments(self).optional("num_choices", num_choices)

    def _to_tensors(self, inputs: Any) -> dict[str, Feature]:
        return conversion.to_batch(inputs, ragged_rank=2)

    def _collate(self, inputs: Mapping[str, Feature], seed: tf.Tensor | None) -> dict[str, Feature]:
        ids = self._reader.ids(inputs, "input_ids", rank=3)
        choices = rows.as_ragged(ids)
        by_choice = {
            name: self._as_choices(name, feature, choices).values
            for name, feature in inputs.items()
            if self._is_per_token(name, feature)
        }
        tokens, lengths = self._pad(self._read(by_choice).tokens, self._layout, self._reader)
        # Not compiled apart: the number of rows would change with every batch.
        tokens.update(self._complete(tokens, lengths, None))
        if isinstance(ids, tf.RaggedTensor):
            tokens["choice_mask"] = tf.ones([rows.size(tokens["input_ids"], 0)], ids.dtype)
        else:
            tokens["choice_mask"] = tf.minimum(tf.reduce_sum(tokens["attention_mask"], axis=1), 1)

        count = self._choice_count(rows.lengths(choices), ids.shape[1])
        per_choice = {name: choices.with_values(value) for name, value in tokens.items()}
        others = {name: feature for name, feature in inputs.items() if name not in by_choice}
        _features.rename_label(others)
        if "labels" in others:
            others["labels"] = _features.with_type_of(ids, others["labels"])
            self._check_labels(others["labels"], rows.lengths(choices))
        for name, feature in others.items():
            if isinstance(feature, tf.RaggedTensor) or name == "choice_mask":
                per_choice[name] = self._as_choices(name, feature, choices)
        return others | {
            name: padding.pad_right(feature, count, self._reader.fill(name, feature))
            for name, feature in per_choice.items()
        }

    def _is_per_token(self, name: str, feature: Feature) -> bool:
        named = name in _features.TOKEN_KEYS or name in self.pad_values
        return feature.shape.rank >= 3 and (named or isinstance(feature, tf.RaggedTensor))

    def _as_choices(self, name: str, feature: Feature, choices: tf.RaggedTensor) -> tf.RaggedTensor:
        feature = rows.as_ragged(feature)
        found, expected = rows.lengths(feature), rows.lengths(choices)
        message = f"MultipleChoiceCollator: `{name}` has {{}} choices, and `input_ids` has {{}}."
        same = tf.reduce_all(tf.equal(found, expected))
        with tf.control_dependencies(checks.require(same, message, found, expected)):
            return feature.with_values(tf.identity(feature.values))

    def _choice_count(self, counts: tf.Tensor, static: int | None) -> Any:
        most = rows.largest(counts) if static is None else static
        count = self.num_choices or most
        if self.num_choices:
            message = f"MultipleChoiceCollator has num_choices={count}, and an example has {{}}."
            checks.require(most <= count, message + " Raise it.", most)
        if self.spec.pad_token_id is None:
            message = (
                "MultipleChoiceCollator has a tokenizer with no pad token, and examples of {} "
                "choices need padding. Give it one (EOS will do)."
            )
            checks.require(tf.reduce_all(tf.equal(counts, count)), message, counts)
        return count

    def _check_labels(self, labels: Feature, counts: tf.Tensor) -> None:
        if labels.shape.rank == 1 and labels.dtype.is_integer:
            message = (
                "MultipleChoiceCollator: the labels {} point past the last of {} choices. "
                "Count choices from 0."
            )
            checks.require(
                tf.reduce_all(labels < tf.cast(counts, labels.dtype)), message, labels, counts
            )
