"""Whole batches for each replica of a tf.distribute strategy."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from typing import TypeAlias

import tensorflow as tf

from keras_collators.data.transforms import replica_shards
from keras_collators.data.transforms.streams import as_element, no_autograph
from keras_collators.features import table
from keras_collators.keys import ATTENTION_MASK

Batch: TypeAlias = tf.Tensor | tuple | dict


def distribute(
    strategy: tf.distribute.Strategy, dataset_fn: Callable[..., tf.data.Dataset]
) -> tf.distribute.DistributedDataset:
    """Gives each replica whole batches, so that flattened rows and their offsets stay together.

    A step takes one batch for each replica. If the last step of an epoch has too few, the other
    replicas get a batch of no rows. Batches with a static row count keep it: then those replicas
    get a batch that is all padding, or whose sample weights are 0.

    Args:
        strategy: A `tf.distribute.Strategy`.
        dataset_fn: Makes a dataset of batches of one replica's size. If it takes `num_shards` and
            `shard_index`, by name or as `**place`, it is called with them for each replica. If it
            takes one argument, that is a `tf.distribute.InputContext`, and it must return that
            worker's share of the data. If none, it must return the same batches on every worker,
            and they are dealt out in turn.

    Returns:
        A distributed dataset, for `fit` or a training loop. If every replica is known to have the
        same number of batches, as a store's shards do, it keeps that length and its static shapes.

    >>> strategy = tf.distribute.OneDeviceStrategy("CPU:0")
    >>> batches = kc.data.distribute(strategy, lambda: tf.data.Dataset.range(4).batch(2))
    >>> [batch.numpy().tolist() for batch in batches]
    [[0, 1], [2, 3]]

    If a function of no argument gives workers different first batches, that is an error. An idle
    replica's batch keeps a static row count only on one worker, and if it has a mask, labels or
    weights.

    Under a strategy, `fit` averages the first step's batches to learn their shapes, and with
    several workers its scalar logs along an axis. TensorFlow refuses the first if the shapes
    differ, and the second always. So in these cases this function stands in for `strategy.reduce`
    and answers those two calls, until its dataset is freed.
    """
    if not isinstance(strategy, tf.distribute.Strategy) or not callable(dataset_fn):
        raise TypeError(
            "distribute needs a tf.distribute.Strategy and a function that makes the dataset, "
            f"such as `lambda: batches`. Got {type(strategy).__name__} and "
            f"{type(dataset_fn).__name__}."
        )

    by_replica = replica_shards.takes_place(dataset_fn, "shard_index")
    shards_itself = by_replica or _takes_context(dataset_fn)
    replicas = strategy.num_replicas_in_sync
    specs: list[Batch] = []
    lengths: set[int | None] = set()

    def shard(index: int) -> tf.data.Dataset:
        place = {"num_shards": replicas, "shard_index": index}
        return replica_shards.made_at("distribute", dataset_fn, **place)

    def for_worker(context: tf.distribute.InputContext) -> tf.data.Dataset:
        workers, worker = context.num_input_pipelines, context.input_pipeline_id
        own = range(replicas * worker // workers, replicas * (worker + 1) // workers)
        if by_replica:
            dataset = replica_shards.in_turn([shard(index) for index in own])
        else:
            made = dataset_fn(context) if shards_itself else dataset_fn()
            dataset = replica_shards.checked("distribute", made)
        count, per_step = int(dataset.cardinality()), len(own) if shards_itself else replicas
        steps = _common_steps(strategy, count, per_step)
        is_finite = replicas > 1 and count != tf.data.INFINITE_CARDINALITY
        if is_finite and steps is None and has_several_workers(strategy):
            dataset = dataset.map(_with_any_row_count)  # TensorFlow evens the workers out.
        elif is_finite and steps is None:
            dataset = _in_whole_steps(dataset, per_step)
        if not shards_itself and workers > 1:
            dataset = dataset.shard(workers, worker)
        specs.append(dataset.element_spec)
        lengths.add(steps)
        # Keras takes a worker's batches for the number of steps, and a worker with one step more
        # than another would wait for ever. A filter hides the length.
        return dataset.filter(lambda *batch: True) if is_finite else dataset

    if by_replica and replicas > 1:
        replica_shards.refuse_equal_shards("distribute", shard(0), shard(1))
    distributed = strategy.distribute_datasets_from_function(for_worker)
    if len(lengths) == 1 and None not in lengths:
        # TensorFlow has no public way to be told that all replicas end together. Without these it
        # reports no steps, and with several workers it forgets the row count and votes each step.
        distributed._cardinality, distributed._enable_get_next_as_optional = lengths.pop(), False
    if has_several_workers(strategy) and not shards_itself:
        _refuse_unequal_batches(strategy, dataset_fn())
    can_average = replicas == 1 or all(map(_has_fixed_numbers, specs))
    if has_several_workers(strategy) or not can_average:
        _KerasMeans.lend(strategy, distributed, specs[0])
    return distributed


def has_several_workers(strategy: tf.distribute.Strategy | None) -> bool:
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return False
    return strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)


def all_agree(strategy: tf.distribute.Strategy, number: int) -> bool:
    """Whether every worker has this number. It returns once all of them have asked."""
    if not has_several_workers(strategy):
        return True

    # Each replica fills in its own cell. `gather` would trace a new function on every call.
    def own_cell(context: tf.distribute.experimental.ValueContext) -> tf.Tensor:
        index, count = context.replica_id_in_sync_group, context.num_replicas_in_sync
        return tf.one_hot(index, count, dtype=tf.float64) * number

    cells = strategy.experimental_distribute_values_from_function(own_cell)
    return len(set(strategy.reduce("SUM", cells, axis=None).numpy())) == 1


def _common_steps(strategy: tf.distribute.Strategy, batches: int, per_step: int) -> int | None:
    """The number of steps, if each worker is known to have batches for just so many whole ones."""
    steps = batches // per_step if batches > 0 and batches % per_step == 0 else 0
    return steps if all_agree(strategy, steps) and steps else None


def _refuse_unequal_batches(strategy: tf.distribute.Strategy, dataset: tf.data.Dataset) -> None:
    """Dealing out batches that differ between the workers would skip some rows and repeat some."""
    if not all_agree(strategy, replica_shards.checksum(next(iter(dataset), ()))):
        raise ValueError(
            "distribute: `dataset_fn` gives each worker other batches. Give every shuffle, mix and "
            "collate a `seed`, or take the InputContext and return that worker's share."
        )


class _KerasMeans:
    """Stands in for `strategy.reduce` while a dataset of ours lives, for two calls of `fit`.

    Keras averages the first step's batches to learn their shapes, and with several workers its
    scalar logs along an axis. TensorFlow refuses both. Every other call goes to it unchanged.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy, self._reduce = strategy, strategy.reduce
        self._replaced = vars(strategy).get("reduce")
        self._specs: list[Batch] = []

    @classmethod
    def lend(cls, strategy: tf.distribute.Strategy, dataset: object, spec: Batch) -> None:
        loan = strategy.reduce if isinstance(strategy.reduce, cls) else cls(strategy)
        loan._specs.append(spec)
        strategy.reduce = loan
        weakref.finalize(dataset, loan._take_back, spec)

    def __call__(self, reduce_op: str, value: Batch, axis: int | None = None) -> Batch:
        local = self._strategy.experimental_local_results(value)
        if reduce_op == "MEAN" and axis == 0 and getattr(local[0], "shape", None) == []:
            axis = None
        elif reduce_op == "MEAN" and axis is None and self._are_unlike_batches(local):
            return local[0]
        return self._reduce(reduce_op, value, axis)

    def _are_unlike_batches(self, local: tuple[Batch, ...]) -> bool:
        specs = [tf.nest.map_structure(tf.type_spec_from_value, batch) for batch in local]
        if _outline(specs[0]) not in map(_outline, self._specs):
            return False
        if has_several_workers(self._strategy):
            return tf.nest.is_nested(specs[0])
        return specs.count(specs[0]) < len(specs) or not _has_fixed_numbers(specs[0])

    def _take_back(self, spec: Batch) -> None:
        self._specs.remove(spec)
        if not self._specs and vars(self._strategy).get("reduce") is self:
            del self._strategy.reduce
            if self._replaced:
                self._strategy.reduce = self._replaced


def _outline(spec: Batch) -> Batch:
    return tf.nest.map_structure(lambda leaf: (leaf.dtype, leaf.shape.rank), spec)


def _has_fixed_numbers(spec: Batch) -> bool:
    return all(
        isinstance(leaf, tf.TensorSpec) and leaf.shape.is_fully_defined() and leaf.dtype.is_numeric
        for leaf in tf.nest.flatten(spec)
    )


def _takes_context(dataset_fn: Callable[..., tf.data.Dataset]) -> bool:
    try:
        inspect.signature(dataset_fn).bind()
    except TypeError:
        return True
    return False


def _in_whole_steps(dataset: tf.data.Dataset, step: int) -> tf.data.Dataset:
    """With static shapes, TensorFlow would drop a last step that has too few batches."""
    specs = tf.nest.flatten(dataset.element_spec)
    is_static = all(hasattr(s, "shape") and s.shape[:1].is_fully_defined() for s in specs)
    if not is_static or not _can_be_blank(dataset.element_spec):
        return dataset.map(_with_any_row_count)

    @no_autograph
    def filled(*window: tf.data.Dataset) -> tf.data.Dataset:
        batches = tf.data.Dataset.zip(as_element(window))
        blanks = batches.take(1).map(_blank).repeat(step - batches.cardinality())
        return batches.concatenate(blanks)

    return dataset.window(step).flat_map(filled)


def _can_be_blank(spec: Batch) -> bool:
    """Whether a batch of this form can say that nothing in it counts."""
    if not all(isinstance(leaf, tf.TensorSpec) for leaf in tf.nest.flatten(spec)):
        return False
    if isinstance(spec, Mapping):
        marks = [spec[key] for key in (*table.LABEL_KEYS, ATTENTION_MASK) if key in spec]
        return bool(marks) and not any(mark.dtype.is_floating for mark in marks)
    return isinstance(spec, tuple) and len(spec) == 3


@no_autograph
def _blank(*parts: Batch) -> Batch:
    batch = as_element(parts)
    if isinstance(batch, tuple):  # Real inputs, since a NaN would survive a weight of 0.
        return (*batch[:2], tf.nest.map_structure(tf.zeros_like, batch[2]))
    blank = tf.nest.map_structure(tf.zeros_like, batch)
    pads = {key: pad for key, pad in table.pad_values(0).items() if pad and key in blank}
    for key, pad in pads.items():
        blank[key] = tf.cast(tf.fill(tf.shape(blank[key]), pad), blank[key].dtype)
    return blank


@no_autograph
def _with_any_row_count(*batch: Batch) -> Batch:
    """Forgets static row counts, so that an idle replica can be given no rows."""

    def relax(tensor: tf.Tensor) -> tf.Tensor:
        if not isinstance(tensor, tf.Tensor) or not tensor.shape.rank:
            return tensor
        return tf.raw_ops.PlaceholderWithDefault(input=tensor, shape=[None, *tensor.shape[1:]])

    return tf.nest.map_structure(relax, as_element(batch))
