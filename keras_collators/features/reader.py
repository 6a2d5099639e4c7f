"""Reads a batch for a layer: roles, types, and what is padding."""

import dataclasses
from collections.abc import Mapping

import tensorflow as tf

from keras_collators.features import alignment, documents, roles, table
from keras_collators.features.batch import Batch
from keras_collators.features.table import Role
from keras_collators.keys import (
    ATTENTION_MASK,
    COMPLETIONS,
    DOCUMENT_IDS,
    HEADER_LENGTH,
    INPUT_IDS,
    LABELS,
    PADDING_MASK,
    PROMPT_IDS,
    SEQ_IDX,
)
from keras_collators.ops import dropping, padding, rows
from keras_collators.ops.rows import Feature


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads batches for the layer called `owner`.

    Attributes:
        declared: The user's `features`, and what earlier layers handed on.
        expected: The roles in which the layer reads its own keys.
        padding_id: The id whose run on `padding_side` is padding in dense rows with no mask.
    """

    owner: str
    declared: Mapping[str, Role]
    expected: Mapping[str, Role]
    pad_values: Mapping[str, rows.Fill]
    padding_id: int | None
    padding_side: str

    def with_roles(self, features: Mapping[str, Feature]) -> Batch:
        """The features as they are, each with its role."""
        declared = dict(self.declared)
        if (key := table.label_key(features)) and LABELS in declared:
            declared.setdefault(key, declared[LABELS])
        found = {name: roles.role_of(name, features, declared, self.expected) for name in features}
        batch = Batch(features, found)
        batch.declared = declared
        return batch

    def read(self, features: Mapping[str, Feature]) -> Batch:
        """Its labels are called `labels`, and its token features line up with `input_ids`."""
        has_ids = INPUT_IDS in features
        if has_ids:
            features = {**features, INPUT_IDS: self.ids(features, INPUT_IDS)}
        batch = self.with_roles(features)
        if key := table.label_key(batch):
            batch.rename(key, LABELS)
        if not has_ids:
            return batch
        if ATTENTION_MASK not in batch and batch.role(PADDING_MASK) == "token":
            batch.put(ATTENTION_MASK, batch[PADDING_MASK], "token")
        for name, feature in batch.items():
            if name in table.KEYS and table.KEYS[name].like_ids:
                batch[name] = with_type_of(batch[INPUT_IDS], feature)
        batch.update(self.line_up(batch.tokens))
        batch.longest = rows.longest(batch[INPUT_IDS])
        if DOCUMENT_IDS not in batch and documents.are_marked(batch):
            batch.put(DOCUMENT_IDS, self._number_documents(batch), "token")
        return batch

    def ids(self, features: Mapping[str, Feature], key: str, rank: int = 2) -> Feature:
        """The ids under `key`, as int32 or int64: labels of -100 fit no narrower type of id."""
        ids = self.need(features, key)
        if not ids.dtype.is_integer:
            fix = (
                "Tokenize text first, and keep ids in JSON or Parquet, not CSV."
                if ids.dtype == tf.string
                else "Cast them to int32."
            )
            raise TypeError(f"{self.owner}: `{key}` must be integers, not {ids.dtype.name}. {fix}")
        if ids.shape.rank is None:
            raise ValueError(f"{self.owner}: `{key}` has no known rank. Use tf.ensure_shape.")
        if ids.shape.rank != rank:
            fix = "Batch the examples first, as kc.data.collate does."
            if ids.shape.rank > rank:
                fix = "To batch a dataset of batches anew, `unbatch()` it first. For choices, use "
                fix += "MultipleChoiceCollator."
            raise ValueError(
                f"{self.owner}: `{key}` must be a batch of rank {rank}, and has shape "
                f"{ids.shape}. {fix}"
            )
        return tf.cast(ids, tf.int32 if ids.dtype.max <= tf.int32.max else tf.int64)

    def need(self, features: Mapping[str, Feature], key: str) -> Feature:
        if key not in features:
            fix = "Tokenize the text first" if key.endswith("_ids") else "Add it"
            if key.endswith("_ids") and COMPLETIONS in features:
                fix = "Give the ids that were sampled, as kc.generate does with return_dict=True"
            if key == PROMPT_IDS and HEADER_LENGTH in features:
                fix = "For replies that each have a `label`, use UnpairedPreferenceCollator"
            raise ValueError(
                f"{self.owner} needs `{key}`, and this batch has only {sorted(features)}. "
                f"{fix}, or rename the feature."
            )
        return features[key]

    def fill(self, name: str, feature: Feature) -> rows.Fill:
        """The value that pads this feature."""
        if name not in self.pad_values:
            blanks: dict[tf.DType, rows.Fill] = {tf.string: "", tf.bool: False}
            return blanks.get(feature.dtype, 0)
        value, dtype = self.pad_values[name], feature.dtype
        if dtype.is_integer:
            fits = isinstance(value, int) and dtype.min <= value <= dtype.max
        else:
            fits = isinstance(value, str) == (dtype == tf.string)
        if not fits:
            raise TypeError(
                f"{self.owner}: the pad value {value!r} doesn't fit `{name}`, which is "
                f"{dtype.name}. Change `pad_values`, or cast the feature."
            )
        return bool(value) if dtype == tf.bool else value

    def dense(self, name: str, feature: Feature) -> tf.Tensor:
        """A feature with every ragged axis padded to its own longest row."""
        if not isinstance(feature, tf.RaggedTensor):
            return feature
        return padding.to_dense(feature, self.fill(name, feature))

    def real(self, tokens: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Which cells of dense features hold a token that the model may see."""
        for name in (ATTENTION_MASK, DOCUMENT_IDS):
            if name in tokens:
                return tf.cast(tokens[name], tf.bool)
        if self.padding_id is None:
            return tf.ones_like(tokens[INPUT_IDS], tf.bool)
        filler = tf.equal(tokens[INPUT_IDS], self.padding_id)
        return padding.outside_run(filler, self.padding_side)

    def inside(self, tokens: Mapping[str, Feature]) -> Feature | None:
        """Which cells are no padding, or None for all. A masked token among real ones counts."""
        if not isinstance(tokens[INPUT_IDS], tf.RaggedTensor):
            return padding.between_ends(self.real(tokens))
        if ATTENTION_MASK not in tokens:
            return None
        mask = tokens[ATTENTION_MASK]
        return dropping.trimmed(mask.with_values(tf.not_equal(mask.values, 0)), ("left", "right"))

    def cells(self, tokens: Mapping[str, Feature]) -> tf.RaggedTensor:
        """As `inside`, but always ragged."""
        if (inside := self.inside(tokens)) is not None:
            return rows.as_ragged(inside)
        ids = tokens[INPUT_IDS]
        return ids.with_values(tf.ones_like(ids.values, tf.bool))

    def unpadded(self, tokens: Mapping[str, Feature]) -> rows.Rows:
        """Lined-up features as ragged rows with no padding."""
        return dropping.keep_tokens(tokens, self.inside(tokens))

    def line_up(
        self, tokens: Mapping[str, Feature], key: str = INPUT_IDS, fix: str = ""
    ) -> dict[str, Feature]:
        """Gives every feature the form and the lengths of the ids, which errors call `key`.

        `fix` is the way out, where a feature can have no other role.
        """
        ids = tokens[INPUT_IDS]
        lined_up = {INPUT_IDS: ids}
        # The mask goes first: ragged features beside dense ids follow it.
        for name in sorted(tokens.keys() - {INPUT_IDS}, key=lambda n: (n != ATTENTION_MASK, n)):
            feature = self._checked(name, tokens[name])
            fill = self.fill(name, feature)
            problem = f"{self.owner}: per-token features must be as long as `{key}`, and `{name}` "
            problem += "is not. " + (
                fix
                or f'Fix its lengths, or say what it is: features={{"{name}": "example"}} for '
                'one value of any shape, or "target" for a sequence of its own length. '
            )
            if getattr(feature, "ragged_rank", 0) > 1:
                feature = feature.with_values(padding.to_dense(feature.values, fill))
            if isinstance(ids, tf.RaggedTensor):
                lined_up[name] = alignment.beside_ragged(feature, ids, fill, problem)
            elif isinstance(feature, tf.RaggedTensor):
                inside = self.inside(lined_up)
                lined_up[name] = alignment.ragged_beside_dense(feature, inside, fill, problem)
            else:
                lined_up[name] = alignment.dense_beside_dense(feature, ids, problem)
        return lined_up

    def _checked(self, name: str, feature: Feature) -> Feature:
        if name in table.KEYS and feature.dtype == tf.string:
            raise TypeError(f"{self.owner}: `{name}` holds strings. Map them to numbers first.")
        if feature.shape.rank < 2:
            raise ValueError(
                f"{self.owner}: `{name}` needs a value for each token, and has shape "
                f'{feature.shape}. If it has one for each example, pass features={{"{name}": '
                '"example"}.'
            )
        return feature

    def _number_documents(self, batch: Batch) -> Feature:
        ids = batch[INPUT_IDS]
        if SEQ_IDX in batch:
            return with_type_of(ids, batch[SEQ_IDX] + 1)
        numbers = documents.from_lengths(documents.listed_lengths(batch), self.cells(batch.tokens))
        return rows.in_form_of(ids, tf.cast(numbers.values, ids.dtype))


def with_type_of(ids: Feature, feature: Feature) -> Feature:
    if feature.dtype == ids.dtype or not (feature.dtype.is_integer or feature.dtype == tf.bool):
        return feature
    return tf.cast(feature, ids.dtype)
