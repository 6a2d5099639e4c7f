"""Carries the roles that layers have settled from one dataset to those made from it."""

from collections.abc import Iterator, Mapping
from typing import Any

import tensorflow as tf

from keras_collators.features import roles, structs

_ATTRIBUTE = "_keras_collators_readings"

# By name: a feature's reading, and the type and rank that it had then.
Readings = dict[str, tuple[roles.Reading, tf.DType, int | None]]


def readings_of(batch: Any) -> Readings:
    features = structs.flatten(batch)[0] if isinstance(batch, Mapping) else {}
    return {
        name: (reading, feature.dtype, feature.shape.rank)
        for name, feature in features.items()
        if (reading := roles.settled(name, feature))
    }


def restored(batch: Any, readings: Readings) -> Any:
    """Marks the features that are still what they were."""
    if not readings or not isinstance(batch, Mapping):
        return batch
    features, paths = structs.flatten(batch)
    for name in features.keys() & readings.keys():
        reading, dtype, rank = readings[name]
        if (features[name].dtype, features[name].shape.rank) == (dtype, rank):
            features[name] = roles.settle(name, features[name], reading)
    return structs.nest(features, paths)


def record(dataset: tf.data.Dataset, readings: Readings) -> tf.data.Dataset:
    """For a dataset that this package has just made."""
    # In a closure, TensorFlow doesn't track them for checkpoints.
    setattr(dataset, _ATTRIBUTE, lambda: readings)
    return dataset


def inherited(dataset: tf.data.Dataset) -> Readings:
    """The readings of the nearest datasets upstream that have any."""
    return {name: reading for found in _nearest(dataset) for name, reading in found.items()}


def _nearest(dataset: tf.data.Dataset) -> Iterator[Readings]:
    pending, seen = [dataset], set()
    while pending:
        current = pending.pop()
        if hasattr(current, _ATTRIBUTE):
            yield getattr(current, _ATTRIBUTE)()
        elif id(current) not in seen:
            seen.add(id(current))
            pending += current._inputs()  # tf.data has no public name for them.
