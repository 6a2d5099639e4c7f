"""Sorts a batch into per-token and other features, and checks it."""

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

import tensorflow as tf

from keras_collators.features.conversion import Feature
from keras_collators.ops import checks, compilation, labels, padding, rows

PAD_VALUES = {
    "labels": labels.IGNORED,
    "word_labels": labels.IGNORED,
    "word_ids": -1,
    "seq_idx": -1,
    "chinese_ref": -1,
    "special_tokens_mask": 1,
}
# These take the integer type of the ids.
_INTEGER_KEYS = {
    "assistant_masks",
    "attention_mask",
    "completion_mask",
    "document_ids",
    "input_ids",
    "labels",
    "position_ids",
    "special_tokens_mask",
    "token_type_ids",
    "word_ids",
}
TOKEN_KEYS = _INTEGER_KEYS | {"loss_weights", "offset_mapping", "seq_idx"}
# Rows that count something other than the input's tokens.
OWN_LENGTH_KEYS = {"chinese_ref", "decoder_attention_mask", "decoder_input_ids", "word_labels"}


@dataclasses.dataclass
class Batch:
    """`tokens` are all dense, or all ragged with the rows of `input_ids`."""

    tokens: dict[str, Feature]
    others: dict[str, Feature]

    @property
    def ids(self) -> Feature:
        return self.tokens["input_ids"]

    @property
    def is_ragged(self) -> bool:
        return isinstance(self.ids, tf.RaggedTensor)


@dataclasses.dataclass(frozen=True)
class Reader:
    """Reads batches for the layer called `owner`."""

    owner: str
    pad_values: Mapping[str, Any]
    # The id whose run on `padding_side` is padding in dense rows that have no mask.
    telltale_pad_id: int | None
    padding_side: str

    def read(
        self, features: Mapping[str, Feature], key: str = "input_ids", token_labels: bool = False
    ) -> Batch:
        """Splits a batch whose ids are under `key`. `token_labels` rules out label vectors."""
        features = dict(features)
        ids = self.ids(features, key)
        del features[key]
        renamed = rename_label(features)

        batch = Batch({"input_ids": ids}, {})
        for name, feature in features.items():
            if name == "labels":
                per_token = _are_token_labels(feature, ids, features, renamed, token_labels)
            else:
                per_token = self._is_per_token(name, feature)
            feature = with_type_of(ids, feature) if name in _INTEGER_KEYS else feature
            (batch.tokens if per_token else batch.others)[name] = feature
        for name, feature in batch.tokens.items():
            if name in TOKEN_KEYS and feature.dtype == tf.string:
                raise TypeError(f"{self.owner}: `{name}` holds strings. Map them to numbers first.")
        batch.tokens = self._line_up(batch.tokens, key)
        return batch

    def ids(self, features: Mapping[str, Feature], key: str, rank: int = 2) -> Feature:
        """The ids under `key`, as int32 or int64: labels of -100 fit no narrower type of id."""
        if key not in features:
            raise ValueError(
                f"{self.owner} needs `{key}`, and this batch has only {sorted(features)}. "
                "Tokenize the text first, or rename the feature."
            )
        ids = features[key]
        if not ids.dtype.is_integer:
            fix = "Tokenize the text first." if ids.dtype == tf.string else "Cast them to int32."
            raise TypeError(f"{self.owner}: `{key}` must be integers, not {ids.dtype.name}. {fix}")
        if ids.shape.rank is None:
            raise ValueError(f"{self.owner}: `{key}` has no known rank. Use tf.ensure_shape.")
        if ids.shape.rank != rank:
            fix = "Batch the examples first, as kc.data.collate does."
            if ids.shape.rank > rank:
                fix = "Batch only once, or use MultipleChoiceCollator for choices."
            raise ValueError(
                f"{self.owner}: `{key}` must be a batch of rank {rank}, and has shape "
                f"{ids.shape}. {fix}"
            )
        return tf.cast(ids, tf.int32 if ids.dtype.max <= tf.int32.max else tf.int64)

    def fill(self, name: str, feature: Feature) -> Any:
        """The value that pads this feature."""
        if name not in self.pad_values:
            return {tf.string: "", tf.bool: False}.get(feature.dtype, 0)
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

    def real(self, tokens: Mapping[str, tf.Tensor]) -> tf.Tensor:
        """Which cells of dense features hold a token."""
        for name in ("attention_mask", "document_ids"):
            if name in tokens:
                return tf.not_equal(tokens[name], 0)
        if self.telltale_pad_id is None:
            return tf.ones_like(tokens["input_ids"], tf.bool)
        filler = tf.equal(tokens["input_ids"], self.telltale_pad_id)
        return padding.outside_run(filler, self.padding_side)

    def real_rows(self, tokens: Mapping[str, Feature]) -> rows.Rows:
        """The features as ragged rows with no padding, and so with no `attention_mask`."""
        ragged = {name: value for name, value in tokens.items() if name != "attention_mask"}
        if not isinstance(tokens["input_ids"], tf.RaggedTensor):
            ragged = {name: rows.as_ragged(value) for name, value in ragged.items()}
            return rows.keep(ragged, tf.reshape(self.real(tokens), [-1]))
        if "attention_mask" in tokens:
            return rows.keep(ragged, tf.not_equal(tokens["attention_mask"].values, 0))
        return ragged

    def _is_per_token(self, name: str, feature: Feature) -> bool:
        if name in OWN_LENGTH_KEYS:
            return False
        if name in TOKEN_KEYS and feature.shape.rank < 2:
            raise ValueError(
                f"{self.owner}: `{name}` needs a value for each token, and has shape "
                f"{feature.shape}."
            )
        named = name in TOKEN_KEYS or name in self.pad_values
        return isinstance(feature, tf.RaggedTensor) or (named and feature.shape.rank >= 2)

    def _line_up(self, tokens: dict[str, Feature], key: str) -> dict[str, Feature]:
        """Gives every feature the form and the row lengths of the ids."""
        ids = tokens["input_ids"]
        lined_up = {"input_ids": ids}
        # The mask goes first: ragged features beside dense ids follow it.
        for name in sorted(tokens.keys() - {"input_ids"}, key=lambda n: (n != "attention_mask", n)):
            feature, fill = tokens[name], self.fill(name, tokens[name])
            problem = (
                f"{self.owner}: per-token features must be as long as `{key}`, and `{name}` is "
                "not. Fix its lengths, give one vector per example as a dense tensor, or use "
                "Seq2SeqCollator for labels of their own length. "
            )
            if isinstance(feature, tf.RaggedTensor):
                feature = feature.with_values(padding.to_dense(feature.values, fill))
            if isinstance(ids, tf.RaggedTensor):
                lined_up[name] = _beside_ragged(feature, ids, fill, problem)
            elif isinstance(feature, tf.RaggedTensor):
                lined_up[name] = _ragged_beside_dense(feature, self.real(lined_up), fill, problem)
            else:
                lined_up[name] = _dense_beside_dense(feature, ids, problem)
        return lined_up


def rename_label(features: dict[str, Feature]) -> bool:
    """Turns `label` or `label_ids` into `labels` if that key is free, and says whether it did."""
    for alias in ("label", "label_ids"):
        if alias in features and "labels" not in features:
            features["labels"] = features.pop(alias)
            return True
    return False


def set_aside_example_labels(others: dict[str, Feature]) -> None:
    """Keeps one label per example as `label`, for layers that write `labels` of their own."""
    if "labels" in others:
        others["label"] = others.pop("labels")


def without_labels(batch: Batch) -> Batch:
    """Frees `labels` for a layer that draws its own targets."""
    set_aside_example_labels(batch.others)
    batch.tokens.pop("labels", None)
    return batch


def _are_token_labels(
    feature: Feature, ids: Feature, names: Collection[str], renamed: bool, expected: bool
) -> bool:
    if feature.shape.rank < 2 or (not expected and "decoder_input_ids" in names):
        return False
    if expected or isinstance(feature, tf.RaggedTensor):
        return True
    return not renamed and isinstance(ids, tf.Tensor) and feature.shape[1] == ids.shape[1]


def with_type_of(ids: Feature, feature: Feature) -> Feature:
    integral = feature.dtype.is_integer or feature.dtype == tf.bool
    return tf.cast(feature, ids.dtype) if integral else feature


def _beside_ragged(feature: Feature, ids: tf.RaggedTensor, fill: Any, problem: str) -> Feature:
    feature = rows.as_ragged(feature)
    if feature.row_splits is ids.row_splits:
        return feature
    if compilation.in_xla():
        return rows.align(feature, ids, fill)
    # As bytes, splits of different lengths compare unequal instead of failing to broadcast.
    splits = (tf.cast(feature.row_splits, ids.row_splits.dtype), ids.row_splits)
    same = tf.equal(*map(tf.io.serialize_tensor, splits))
    message = problem + "Its rows end at {}, and those of the ids at {}."
    with tf.control_dependencies(checks.require(same, message, feature.row_splits, ids.row_splits)):
        values = tf.identity(feature.values)
    return ids.with_values(values)


def _ragged_beside_dense(
    feature: tf.RaggedTensor, real: tf.Tensor, fill: Any, problem: str
) -> tf.Tensor:
    """A row either covers all columns, or only the real tokens."""
    lengths, real_lengths = rows.lengths(feature), rows.count(real)[:, 0]
    full = tf.equal(lengths, rows.size(real, 1))
    message = problem + "Its rows have {} values, for {} tokens."
    checks.require(
        tf.reduce_all(full | tf.equal(lengths, real_lengths)), message, lengths, real_lengths
    )
    among_real = tf.where(real, rows.count_so_far(real) - 1, -1)
    return rows.take(feature, tf.where(full[:, tf.newaxis], rows.columns(real), among_real), fill)


def _dense_beside_dense(feature: tf.Tensor, ids: tf.Tensor, problem: str) -> tf.Tensor:
    if not feature.shape[:2].is_compatible_with(ids.shape):
        raise ValueError(f"{problem}Its shape is {feature.shape}, and the ids' {ids.shape}.")
    shape, expected = tf.shape(feature)[:2], tf.shape(ids)
    message = problem + "Its shape is {}, and that of the ids {}."
    same = tf.reduce_all(tf.equal(shape, expected))
    with tf.control_dependencies(checks.require(same, message, shape, expected)):
        return tf.ensure_shape(feature, [*ids.shape, *feature.shape[2:]])
