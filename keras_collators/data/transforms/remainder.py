"""Says when `drop_remainder` leaves no batch at all."""

import tensorflow as tf

from keras_collators.ops import checks

_FAIL_ON_STATE = 2
# Reading these has effects outside the process.
_NOT_TO_BE_READ = ("CacheDataset", "SnapshotDataset", "DataServiceDataset")


def warn_if_empty(owner: str, batches: tf.data.Dataset) -> None:
    checks.warn(
        not tf.inside_function() and _is_empty(batches),
        f"{owner}: the data is too short for one full batch, so drop_remainder=True leaves none. "
        "Lower the batch size, or keep the remainder.",
    )


def _is_empty(batches: tf.data.Dataset) -> bool:
    """Where the length is unknown, this reads one batch from a copy of the pipeline.

    A step that counted batches would change the pipeline's shape, which stored iterators have.
    """
    if (count := int(batches.cardinality())) != tf.data.UNKNOWN_CARDINALITY:
        return count == 0
    try:
        graph = tf.compat.v1.GraphDef.FromString(
            tf.raw_ops.DatasetToGraphV2(
                input_dataset=tf.data.experimental.to_variant(batches),
                external_state_policy=_FAIL_ON_STATE,
            ).numpy()
        )
        inner = [node for function in graph.library.function for node in function.node_def]
        if any(node.op.startswith(_NOT_TO_BE_READ) for node in (*graph.node, *inner)):
            return False
        # A shuffle would fill its whole buffer first.
        skipped = {n.name: n.input[0] for n in graph.node if n.op.startswith("ShuffleDataset")}
        for node in graph.node:
            node.input[:] = [skipped.get(name, name) for name in node.input]
        variant = tf.raw_ops.DatasetFromGraph(graph_def=graph.SerializeToString())
        copy = tf.data.experimental.from_variant(variant, batches.element_spec)
        return not iter(copy).get_next_as_optional().has_value()
    except tf.errors.OpError:  # It can't be copied, or has a fault that the real pass will report.
        return False
