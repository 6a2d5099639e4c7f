"""Traces a tokenizer's many small ops once, for eager calls and other graphs to share."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import tensorflow as tf

# An untraced call computes every feature, wanted or not, so it only pays on little text.
_UNTRACED_BYTES = 2**14


class TraceCache:
    """Not trackable, so a SavedModel holds only the traces that its own functions call.

    The first `untraced_calls` eager calls on little text run op by op, and wait for no trace.
    """

    def __init__(self, untraced_calls: int = 0) -> None:
        self._traced: dict[Hashable, Any] = {}
        self._untraced_calls = untraced_calls

    def run(self, key: Hashable, function: Callable[..., Any], vectors: Sequence[Any]) -> Any:
        """Calls `function` on nested vectors of any length. Equal keys share a trace."""

        def on_host(*arguments: Any) -> Any:
            with tf.device("CPU:0"):
                return function(*arguments)

        if key not in self._traced:
            if self._untraced_calls > 0 and _is_small_and_eager(vectors):
                self._untraced_calls -= 1
                return on_host(*vectors)
            specs = tf.nest.map_structure(
                lambda vector: tf.TensorSpec([None], vector.dtype), vectors
            )
            with tf.init_scope():
                traced = tf.function(on_host, autograph=False).get_concrete_function(*specs)
            self._traced[key] = traced
        return self._traced[key](*vectors)


def _is_small_and_eager(vectors: Sequence[Any]) -> bool:
    if not tf.executing_eagerly():
        return False
    strings = (vector for vector in tf.nest.flatten(vectors) if vector.dtype == tf.string)
    return sum(tf.strings.length(vector).numpy().sum() for vector in strings) <= _UNTRACED_BYTES
