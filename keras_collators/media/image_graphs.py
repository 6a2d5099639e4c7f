"""Functions that are traced once, and that tf.data accepts as pure.

The op that runs an inner dataset is marked as stateful, and so is every function around it.
tf.data refuses to save an iterator that can reach such a function, which would break
`resumable_fit`. Ours keep no state, so a user's graph gets copies without the mark.
"""

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

_INPUT, _CALL, _SUFFIX = "files", "call", "_pure"
_FILES = tf.TensorSpec([None], tf.string)


def trace(function: Callable[..., Any], *specs: tf.TensorSpec) -> Any:
    """A concrete function that runs on the CPU and belongs to no caller's graph."""

    def on_host(*arguments: tf.Tensor) -> Any:
        with tf.device("CPU:0"):
            return function(*arguments)

    with tf.init_scope():
        return tf.function(on_host, autograph=False).get_concrete_function(*specs)


class PureFunction:
    """A function from a vector of files to a nest of tensors."""

    def __init__(self, function: Callable[[tf.Tensor], Any]) -> None:
        self._traced = trace(function, _FILES)

    def __call__(self, files: tf.Tensor) -> Any:
        if tf.executing_eagerly():
            return self._traced(files)
        results = self._copy(files)
        for result, output in zip(results, self._traced.outputs, strict=True):
            result.set_shape(output.shape)
        return tf.nest.pack_sequence_as(self._traced.structured_outputs, results)

    @functools.cached_property
    def _copy(self) -> Any:
        definition = self._unmarked()
        names = [f"{_CALL}:{place}" for place in range(len(self._traced.outputs))]

        def call(files: tf.Tensor) -> list[tf.Tensor]:
            return tf.graph_util.import_graph_def(definition, {_INPUT: files}, names)

        # Unlike tf.function, this also makes the imported functions known to the runtime.
        with tf.init_scope():
            return tf.compat.v1.wrap_function(call, [_FILES])

    def _unmarked(self) -> tf.compat.v1.GraphDef:
        """A graph of one call, with renamed copies of all the functions that it reaches."""
        with tf.Graph().as_default() as graph:
            files = tf.constant([""], name=_INPUT)
            types = [output.dtype for output in self._traced.outputs]
            tf.raw_ops.PartitionedCall(args=[files], Tout=types, f=self._traced, name=_CALL)
        definition = graph.as_graph_def()
        nodes = list(definition.node)
        for function in definition.library.function:
            function.signature.name += _SUFFIX
            function.signature.is_stateful = False
            nodes += function.node_def
        for value in (value for node in nodes for value in node.attr.values()):
            for callee in (value.func,) if value.HasField("func") else value.list.func:
                callee.name += _SUFFIX
        return definition
