"""Whether a role that was guessed from a feature's form is in doubt.

Lengths that match prove nothing. Lengths can only rule a reading out.
"""

from collections.abc import Callable, Collection, Mapping

import numpy as np
import tensorflow as tf

from keras_collators.features import alignment, roles, table
from keras_collators.features.batch import Batch
from keras_collators.features.roles import Reading
from keras_collators.ops import checks, compilation, rows
from keras_collators.ops.rows import Feature


def reviewed(
    name: str, batch: Mapping[str, Feature], reading: Reading, declared: Collection[str]
) -> Reading:
    """The reading, no longer marked as a guess if the other one is impossible."""
    feature, ids = batch[name], batch.get("input_ids")
    if ids is None or name in declared or roles.settled(name, feature):
        return reading
    if name in table.LABEL_KEYS and isinstance(feature, tf.RaggedTensor):
        if reading.role == "token":
            vectors = reading.guessed and _may_be_vectors(feature)
            if (
                vectors
                and name == "label_ids"
                and not alignment.same_rows(feature, rows.as_ragged(ids))
            ):
                return Reading("example")
            return reading._replace(guessed=vectors)
        if reading.role == "example" and tf.executing_eagerly() and _are_sequences(feature, ids):
            return Reading("token", guessed=True)
    if reading.guessed and reading.role == "example":
        return reading._replace(guessed=_is_as_wide(feature, ids))
    return reading


def report(
    owner: str,
    batch: Batch,
    label_key: str | None,
    declared: Collection[str],
    warn: Callable[[str], None],
) -> None:
    """Warns of each guess. The labels came under the name `label_key`."""
    labels_declared = label_key in declared or "labels" in declared
    for name, reading in batch.readings.items():
        is_label = name in table.LABEL_KEYS
        own_name = label_key if is_label and label_key else name
        if reading.guessed:
            warn(_warning(owner, own_name, reading))
        elif is_label and reading.role == "example" and not labels_declared:
            _refuse_sequences(owner, own_name, batch[name], batch["input_ids"])


def _refuse_sequences(owner: str, name: str, labels: Feature, ids: Feature) -> None:
    """A graph must take float labels for vectors before it sees that they are none."""
    if isinstance(labels, tf.RaggedTensor) and not compilation.in_xla():
        checks.require(
            ~_are_sequences(labels, ids),
            f"{owner} takes `{name}` for one vector per example, but its rows are as long as "
            f'those of the ids. Pass features={{"{name}": "token"}}, or "example".',
        )


def _warning(owner: str, name: str, reading: Reading) -> str:
    meaning = {"token": "a value for each token", "example": "one value for each example"}
    other = "example" if reading.role == "token" else "token"
    return (
        f"{owner} can't know what `{name}` is, and takes it for {meaning[reading.role]}. Say so "
        f'with features={{"{name}": "{reading.role}"}}, or pass "{other}" for {meaning[other]}.'
    )


def _are_sequences(labels: tf.RaggedTensor, ids: Feature) -> tf.Tensor:
    """Whether the rows have the ids' lengths, and those differ, as no label vectors' do."""
    if not isinstance(ids, tf.RaggedTensor):
        return tf.constant(False)
    lengths = rows.lengths(labels)
    return alignment.same_rows(labels, ids) & tf.reduce_any(lengths < rows.largest(lengths))


def _may_be_vectors(labels: tf.RaggedTensor) -> bool:
    # In a graph, the first vector that is not as long as its ids is an error anyway.
    if not tf.executing_eagerly() or not labels.dtype.is_integer:
        return False
    return len(set(labels.row_lengths().numpy())) == 1 and not np.any(
        labels.flat_values.numpy() < 0
    )


def _is_as_wide(feature: tf.Tensor, ids: Feature) -> bool:
    if not isinstance(ids, tf.RaggedTensor):
        return feature.shape[1:2] == ids.shape[1:2]
    return tf.executing_eagerly() and set(ids.row_lengths().numpy()) == {feature.shape[1]}
