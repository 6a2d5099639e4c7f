"""When work goes to XLA.

Each algorithm has one implementation. A few primitives pick their op by `in_xla()`, because the
fastest plain op has no XLA kernel, or a slow one: `padding.pad_right`, `dropping.keep`,
`packing.Grid` and several in `rows`. Under XLA a ragged tensor may have unused values after its
last row, so ops read rows through their splits. XLA compiles `searchsorted` to a comparison of
every pair, so ops count with a scatter instead.

Random numbers are an integer hash (`ops/draws.py`), since stateless float draws differ between XLA
and plain kernels, and Keras' `SeedGenerator` races in a parallel map.
"""

import contextlib
import contextvars
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

_allowed = contextvars.ContextVar("xla_allowed", default=True)


def in_xla() -> bool:
    """Whether the ops being traced belong to a function that XLA compiles."""
    return not tf.executing_eagerly() and tf.__internal__.get_enclosing_xla_context() is not None


def once(tensor: tf.Tensor) -> tf.Tensor:
    """The same values, stored. XLA would compute them inside each reader, and often one by one.

    TensorFlow has no public name for the barrier.
    """
    return xla.optimization_barrier(tensor)[0] if in_xla() else tensor


def together(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
    """Under XLA: the same values, none of which is read before all are computed."""
    return list(xla.optimization_barrier(*tensors))


@contextlib.contextmanager
def without_xla() -> Iterator[None]:
    """Traces layers as plain graph ops, for a runtime that may have no compiler."""
    token = _allowed.set(False)
    try:
        yield
    finally:
        _allowed.reset(token)


class Kernel:
    """Has XLA compile a function on its own, unless the caller is compiled or has opted out.

    Not trackable, so a SavedModel holds only the traces that its own functions call.
    """

    def __init__(self) -> None:
        self._compiled: dict[str, Callable[..., Any]] = {}

    def __call__(self, function: Callable[..., Any], settings: str, *args: Any) -> Any:
        """Runs the function. The first one given stands for all with equal `settings`."""
        if in_xla() or not _allowed.get():
            return function(*args)
        if settings not in self._compiled:
            self._compiled[settings] = tf.function(function, jit_compile=True, autograph=False)
        return self._compiled[settings](*args)

    def __reduce__(self) -> tuple[Any, ...]:
        return Kernel, ()
