"""Whole batches for each replica of a tf.distribute strategy."""

import inspect
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from keras_collators.data.arguments import check_dataset
from keras_collators.data.transforms.streams import as_element


def distribute(
    strategy: tf.distribute.Strategy, dataset_fn: Callable[..., tf.data.Dataset]
) -> tf.distribute.DistributedDataset:
    """Gives each replica whole batches, so that flattened rows and their offsets stay together.

    A step takes one batch for each replica. If the last step of an epoch has too few, the other
    replicas get a batch of no rows.

    Keras 3's `fit` makes two calls to `strategy.reduce` that fail with several workers or with
    batches of unequal widths. This function wraps that method on `strategy` to answer them.

    Args:
        strategy: A `tf.distribute.Strategy`.
        dataset_fn: Makes a dataset of batches of one replica's size, once on each worker. If it
            takes an argument, that is a `tf.distribute.InputContext`, and it must return that
            worker's share of the data. If not, it must return the same batches on every worker,
            and they are dealt out in turn.

    Returns:
        A distributed dataset, for `fit` or a training loop.

    >>> strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    >>> batches = kc.data.distribute(strategy, lambda: tf.data.Dataset.range(4).batch(2))
    >>> [batch.numpy().tolist() for batch in batches]
    [[0, 1], [2, 3]]
    """
    if not isinstance(strategy, tf.distribute.Strategy) or not callable(dataset_fn):
        raise TypeError(
            "distribute needs a tf.distribute.Strategy and a function that makes the dataset, "
            f"such as `lambda: batches`. Got {type(strategy).__name__} and "
            f"{type(dataset_fn).__name__}."
        )

    def for_worker(context: tf.distribute.InputContext) -> tf.data.Dataset:
        shards_itself = _takes_context(dataset_fn)
        dataset = dataset_fn(context) if shards_itself else dataset_fn()
        check_dataset("distribute", dataset)
        if not shards_itself and context.num_input_pipelines > 1:
            dataset = dataset.shard(context.num_input_pipelines, context.input_pipeline_id)
        if (
            context.num_replicas_in_sync == 1
            or dataset.cardinality() == tf.data.INFINITE_CARDINALITY
        ):
            return dataset
        # Keras takes a known length for the number of steps, and a worker with one step more
        # than another would wait for ever. A filter hides the length.
        return dataset.filter(lambda *batch: True).map(_with_any_row_count)

    distributed = strategy.distribute_datasets_from_function(for_worker)
    if strategy.num_replicas_in_sync > 1:
        if not isinstance(strategy.reduce, _ReduceForKeras):
            strategy.reduce = _ReduceForKeras(strategy)
        strategy.reduce.batch_layouts.append(_layout(distributed.element_spec))
    return distributed


def _takes_context(dataset_fn: Callable[..., Any]) -> bool:
    try:
        inspect.signature(dataset_fn).bind()
    except TypeError:
        return True
    return False


def _with_any_row_count(*batch: Any) -> Any:
    """Forgets static row counts, with which TensorFlow would drop a last step that is not full."""

    def relax(tensor: Any) -> Any:
        if not isinstance(tensor, tf.Tensor) or not tensor.shape.rank:
            return tensor
        return tf.raw_ops.PlaceholderWithDefault(input=tensor, shape=[None, *tensor.shape[1:]])

    return tf.nest.map_structure(relax, as_element(batch))


class _ReduceForKeras:
    """A strategy's `reduce`, which also answers the two calls that Keras gets wrong."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._reduce = strategy.reduce
        self._local_results = strategy.experimental_local_results
        self.batch_layouts: list[Any] = []

    def __call__(self, reduce_op: Any, value: Any, axis: int | None = None) -> Any:
        if reduce_op == "MEAN":
            local = self._local_results(value)[0]
            if axis is None and tf.executing_eagerly() and self._is_batch(value):
                return local  # Keras averages the first batch, only to learn its shapes.
            if axis == 0 and tf.is_tensor(local) and local.shape.rank == 0:
                axis = None  # It also averages scalar logs along their first axis.
        return self._reduce(reduce_op, value, axis)

    def _is_batch(self, value: Any) -> bool:
        return tf.nest.is_nested(value) and _layout(value) in self.batch_layouts


def _layout(batch: Any) -> Any:
    return tf.nest.map_structure(lambda leaf: None, batch)
