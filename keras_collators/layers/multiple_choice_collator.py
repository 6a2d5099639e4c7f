"""Several texts for each example."""

import dataclasses
from collections.abc import Mapping
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.features import structs, table, undeclared
from keras_collators.features.batch import Batch
from keras_collators.features.reader import with_type_of
from keras_collators.features.roles import Declarations
from keras_collators.features.table import Role
from keras_collators.keys import ATTENTION_MASK, CHOICE_MASK, INPUT_IDS, LABELS
from keras_collators.layers.collator import Collator
from keras_collators.layers.options import CollatorOptions
from keras_collators.ops import checks, padding, rows
from keras_collators.ops.rows import Feature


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

    may_read = {CHOICE_MASK: "token"}
    ragged_rank = 2

    def __init__(
        self, tokenizer: Any, *, num_choices: int | None = None, **kwargs: Unpack[CollatorOptions]
    ) -> None:
        super().__init__(tokenizer, **kwargs)
        self.num_choices = Arguments(self).optional("num_choices", num_choices)
        self.supports_jit &= self.num_choices is not None

    def _collate(
        self,
        features: Mapping[str, Feature],
        paths: structs.Paths,
        seed: tf.Tensor | None,
        declared: Declarations,
    ) -> Batch:
        """Pads each choice as a row of its own, and then groups the rows again."""
        padder = self._padder(paths, declared.features)
        reader = padder.reader
        ids = reader.ids(features, INPUT_IDS, rank=3)
        choices, batch = rows.as_ragged(ids), reader.with_roles(features)
        self._check_undeclared(batch, choices)
        by_choice: dict[str, Feature] = {}
        as_rows: dict[str, Role] = {}
        for name, feature in (batch.tokens | batch.having("position")).items():
            if feature.shape.rank > 1:
                # As rows, a feature with one value for each choice is an example's.
                is_value = feature.shape.rank == 2 and name in batch.tokens
                as_rows[name] = "example" if is_value else batch.role(name) or "token"
                by_choice[name] = self._as_choices(name, batch.take(name), choices).values
        if key := table.label_key(batch.keys() - by_choice.keys()):
            batch.rename(key, LABELS)
            batch[LABELS] = with_type_of(ids, batch[LABELS])
            self._check_labels(batch[LABELS], rows.lengths(choices))
        for name in batch.having("position"):
            raise ValueError(
                f"MultipleChoiceCollator needs the position `{name}` for each choice, and it has "
                f'shape {batch[name].shape}. If it is none, pass features={{"{name}": "example"}}.'
            )
        reader = dataclasses.replace(reader, declared=as_rows)
        padded = self._collation(dataclasses.replace(padder, reader=reader)).run(
            by_choice, {}, None
        )
        if CHOICE_MASK not in padded:
            filled = tf.minimum(tf.reduce_sum(padded[ATTENTION_MASK], axis=1), 1)
            padded[CHOICE_MASK] = tf.ones_like(filled) if choices is ids else filled

        count = self._choice_count(rows.lengths(choices), ids.shape[1])
        batch.update({name: reader.dense(name, feature) for name, feature in batch.items()})
        for name, value in padded.items():
            grouped = padding.pad_right(choices.with_values(value), count, reader.fill(name, value))
            batch.put(name, grouped, "position" if padded.role(name) == "position" else "token")
        return batch

    def _check_undeclared(self, batch: Batch, choices: tf.RaggedTensor) -> None:
        """What has a row for each choice might have to be padded with the choices or the tokens."""
        each = rows.lengths(rows.as_ragged(choices.values))
        cells = choices.with_values(tf.ones_like(each, tf.bool))
        for name, feature in batch.undeclared.items():
            if (feature.shape.rank or 0) > 1:
                stays = not self.num_choices and (
                    feature.shape.rank == 2 or not self._padder().changes_columns(choices)
                )
                undeclared.require_no_tokens("MultipleChoiceCollator", name, feature, cells, stays)

    def _as_choices(self, name: str, feature: Feature, choices: tf.RaggedTensor) -> tf.RaggedTensor:
        feature = rows.as_ragged(feature)
        found, expected = rows.lengths(feature), rows.lengths(choices)
        message = f"MultipleChoiceCollator: `{name}` has {{}} choices, and `input_ids` has {{}}."
        same = tf.reduce_all(tf.equal(found, expected))
        with tf.control_dependencies(checks.require(same, message, found, expected)):
            return feature.with_values(tf.identity(feature.values))

    def _choice_count(self, counts: tf.Tensor, static: int | None) -> rows.Size:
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
