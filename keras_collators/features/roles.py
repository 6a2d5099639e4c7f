"""The role of a feature in a batch: declared, settled by an earlier layer, or known by name."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import tensorflow as tf

from keras_collators.features import table
from keras_collators.features.table import Role
from keras_collators.ops.rows import Feature

_ATTRIBUTE = "_keras_collators_reading"


class Reading(NamedTuple):
    """What a layer takes a feature for.

    Attributes:
        role: See `table.Role`.
        guessed: Only its form spoke for the role.
        aligned: Labels that their own position predicts, such as tags, and not the one before.
        counts_from: For `position_ids` that a layer made, the first one.
    """

    role: Role
    guessed: bool = False
    aligned: bool = False
    counts_from: int | None = None


def settle(name: str, feature: Feature, reading: Reading) -> Feature:
    """A copy that tells later layers the reading, as a Keras mask travels with its tensor."""
    return mark(name, tf.identity(feature), reading)


def mark(name: str, feature: Feature, reading: Reading) -> Feature:
    """As `settle`, for a tensor that no one else holds."""
    setattr(feature, _ATTRIBUTE, (name, reading))
    return feature


def settled(name: str, feature: Feature) -> Reading | None:
    """What an earlier layer took the feature for, unless it has been renamed since."""
    marked_name, reading = getattr(feature, _ATTRIBUTE, (None, None))
    return reading if marked_name == name else None


def copy_marks(source: Any, target: Any) -> None:
    """Marks each leaf of `target` as the same leaf of `source` is marked."""
    for old, new in zip(tf.nest.flatten(source), tf.nest.flatten(target), strict=True):
        if hasattr(old, _ATTRIBUTE):
            setattr(new, _ATTRIBUTE, getattr(old, _ATTRIBUTE))


def role_of(
    name: str, batch: Mapping[str, Feature], features: Mapping[str, Role] | None = None
) -> Role:
    """The role of `batch[name]`, where the user has declared `features`."""
    return read(name, batch, features or {}, {}).role


def read(
    name: str,
    batch: Mapping[str, Feature],
    declared: Mapping[str, Role],
    expected: Mapping[str, Role],
) -> Reading:
    """The user's word goes first, then an earlier layer's, this layer's, and the table's."""
    feature = batch[name]
    earlier = settled(name, feature)
    if name in declared:
        return (earlier or Reading(declared[name]))._replace(role=declared[name], guessed=False)
    # A decoder can take any row of tokens for its target.
    if earlier and not (
        (earlier.guessed and name in expected)
        or (earlier.role == "token" and expected.get(name) == "target")
    ):
        return earlier
    key, rank = table.KEYS.get(name), feature.shape.rank
    role = expected.get(name, key and key.role)
    if role == "position":
        return Reading(role)
    if rank is not None and rank < (key.rank or 0 if key and role == "token" else 2):
        return Reading("example")
    # A layer that takes even `label` for a sequence does so with floats too.
    scores = name in table.LABEL_KEYS and feature.dtype.is_floating and "label" not in expected
    if name in expected and not scores:
        return Reading(expected[name])
    if name in table.LABEL_KEYS:
        return _read_labels(name, batch)
    if name == "loss_weights" and (labels := table.label_key(batch)):
        follows = read(labels, batch, declared, expected).role == "target"
        return Reading("target" if follows else "token")
    if role:
        return Reading(role)
    return Reading("token" if isinstance(feature, tf.RaggedTensor) else "example", guessed=True)


def _read_labels(name: str, batch: Mapping[str, Feature]) -> Reading:
    labels, ids = batch[name], batch.get("input_ids")
    if name == "label" or labels.dtype.is_floating:
        return Reading("example")
    if "decoder_input_ids" in batch or ids is None:
        return Reading("target")
    # Integers may be tags or a multi-label vector. This is how release 0.1.0 told them apart.
    if isinstance(labels, tf.RaggedTensor):
        return Reading("token", guessed=True)
    as_wide = not isinstance(ids, tf.RaggedTensor) and labels.shape[1:2] == ids.shape[1:2]
    return Reading("token" if name == "labels" and as_wide else "example", guessed=True)
