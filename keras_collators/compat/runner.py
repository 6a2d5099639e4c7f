"""Runs a collator on Python examples through a traced graph, several times as fast as op by op."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from keras_collators.compat.convention import Arrays, Columns
from keras_collators.features import conversion, table
from keras_collators.layers.collator import Collator
from keras_collators.ops import compilation


class ExampleRunner:
    """Takes columns of Python or NumPy values, and gives NumPy arrays with int64 ids."""

    def __init__(self, layer: Collator, ragged_rank: int = 1) -> None:
        self.layer = layer
        self._ragged_rank = ragged_rank
        self._graphs: dict[Any, Callable[..., Any]] = {}

    def __call__(self, columns: Columns) -> Arrays:
        rows = {
            name: conversion.to_arrays(name, c, self._ragged_rank) for name, c in columns.items()
        }
        ids_splits = rows["input_ids"][1] if "input_ids" in rows else []
        # What the layer would only hand back stays out of the graph, and keeps NumPy's type.
        passed = {
            name: np.array(columns[name])
            for name, (_, splits) in rows.items()
            if self._is_per_example(name, splits, ids_splits)
        }
        rows = {name: row for name, row in rows.items() if name not in passed}
        if "input_ids" in rows and rows["input_ids"][0].dtype.kind in "iu":
            rows["input_ids"] = (rows["input_ids"][0].astype(np.int64), ids_splits)

        arrays = [array for values, splits in rows.values() for array in (values, *splits)]
        tensors = [tf.constant(array) for array in arrays]
        form = tuple((name, len(splits)) for name, (_, splits) in rows.items())
        key = (
            form,
            tuple(
                (tensor.dtype, array.shape[1:])
                for tensor, array in zip(tensors, arrays, strict=True)
            ),
        )
        if key not in self._graphs:
            self._graphs[key] = self._trace(form, tensors)
        outputs = None
        with contextlib.suppress(tf.errors.InvalidArgumentError):
            outputs = self._graphs[key](*tensors)
        if outputs is None:
            # Op by op, a failed check is a plain ValueError.
            outputs = self._collate(form, tensors)
        return {name: value.numpy() for name, value in outputs.items()} | passed

    def _is_per_example(
        self, name: str, splits: list[np.ndarray], ids_splits: list[np.ndarray]
    ) -> bool:
        if name == "input_ids" or not splits:
            return name != "input_ids"
        if name in table.KEYS and table.KEYS[name].role != "example" and name != "label_ids":
            return False
        like_ids = len(splits) >= len(ids_splits) and all(map(np.array_equal, splits, ids_splits))
        return not like_ids and all(np.ptp(np.diff(level)) == 0 for level in splits)

    def _trace(self, form: Any, tensors: list[tf.Tensor]) -> Callable[..., Any]:
        specs = [tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype) for tensor in tensors]
        function = tf.function(lambda *flat: self._collate(form, list(flat)), autograph=False)
        # Batches from Python vary in size, and each size would be compiled anew.
        with compilation.without_xla():
            return function.get_concrete_function(*specs)

    def _collate(self, form: Any, tensors: list[tf.Tensor]) -> dict[str, tf.Tensor]:
        remaining = iter(tensors)
        return self.layer.call(
            {
                name: tf.RaggedTensor.from_nested_row_splits(
                    next(remaining), [next(remaining) for _ in range(depth)], validate=False
                )
                for name, depth in form
            }
        )
