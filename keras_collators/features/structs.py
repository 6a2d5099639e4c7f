"""Struct columns, which arrive as dicts. Each field counts as a feature called `column.field`."""

from collections.abc import Mapping
from typing import Any

from keras_collators.ops.rows import Feature

Paths = dict[str, tuple[str, ...]]


def flatten(batch: Mapping[str, Any]) -> tuple[dict[str, Feature], Paths]:
    """The features without nesting, and the keys that lead to each field."""
    flat: dict[str, Feature] = {}
    paths: Paths = {}
    for name, feature in batch.items():
        if not isinstance(feature, Mapping):
            flat[name] = feature
            continue
        fields, inner = flatten(feature)
        for field, value in fields.items():
            if (joined := f"{name}.{field}") in batch:
                raise ValueError(f"`{joined}` is a feature and a field of `{name}`. Rename one.")
            flat[joined], paths[joined] = value, (name, *inner.get(field, [field]))
    return flat, paths


def nest(flat: Mapping[str, Feature], paths: Paths) -> dict[str, Any]:
    batch: dict[str, Any] = {}
    for name, feature in flat.items():
        *parents, key = paths.get(name, [name])
        struct = batch
        for parent in parents:
            struct = struct.setdefault(parent, {})
        struct[key] = feature
    return batch


def inherit(settings: Mapping[str, Any], paths: Paths) -> dict[str, Any]:
    """What is said of a struct holds for each field of which nothing is said."""
    fields = {name: settings[path[0]] for name, path in paths.items() if path[0] in settings}
    return {**fields, **settings}
