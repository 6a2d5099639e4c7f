"""Traces a tokenizer's many small ops once, for eager calls and other graphs to share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf


class TraceCache:
    """Not trackable, so a SavedModel holds only the traces that its own functions call."""

    def __init__(self) -> None:
        self._traced: dict[Hashable, Any] = {}

    def run(self, key: Hashable, function: Callable[..., Any], vectors: Sequence[Any]) -> Any:
        """Calls `function` on nested vectors of any length. Equal keys share a trace."""
        if key not in self._traced:

            def on_host(*arguments: Any) -> Any:
                with tf.device("CPU:0"):
                    return function(*arguments)

            specs = tf.nest.map_structure(
                lambda vector: tf.TensorSpec([None], vector.dtype), vectors
            )
            with tf.init_scope():
                traced = tf.function(on_host, autograph=False).get_concrete_function(*specs)
            self._traced[key] = traced
        return self._traced[key](*vectors)
