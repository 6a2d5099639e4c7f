"""Getting Keras 3's `fit` and `evaluate` past two calls to `strategy.reduce` that fail."""

import sys
import traceback
import weakref
from collections.abc import Iterator

import tensorflow as tf

# The private method of Keras's trainer that takes a first batch, to learn its shapes.
SHAPE_READER = "_maybe_symbolic_build"


def has_several_workers(strategy: tf.distribute.Strategy) -> bool:
    if not isinstance(strategy, tf.distribute.MultiWorkerMirroredStrategy):
        return False
    return strategy.num_replicas_in_sync > len(strategy.extended.worker_devices)


def prepare_for_fit(
    dataset: tf.distribute.DistributedDataset, strategy: tf.distribute.Strategy
) -> None:
    """Changes how `dataset`, which must be our own, is iterated when Keras is the caller."""
    plain = type(dataset)

    def iterate(self: tf.distribute.DistributedDataset) -> Iterator:
        iterator = plain.__iter__(self)
        caller = sys._getframe(1)
        if not caller.f_globals.get("__name__", "").startswith("keras."):
            return iterator
        if any(frame.f_code.co_name == SHAPE_READER for frame, _ in traceback.walk_stack(caller)):
            # Given every replica's batch it would average them, whatever their widths and types.
            return (strategy.experimental_local_results(step)[0] for step in iterator)
        if has_several_workers(strategy):
            _ScalarMeans.lend(strategy, iterator)
        return iterator

    # Keras takes only TensorFlow's own classes of dataset, so a wrapper would not do.
    dataset.__class__ = type(plain.__name__, (plain,), {"__iter__": iterate})


class _ScalarMeans:
    """With several workers, Keras averages its scalar logs along an axis that they lack.

    This stands in for `strategy.reduce` while Keras holds an iterator of ours. It changes only
    that call, which would be an error.
    """

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy, self._reduce, self._borrowers = strategy, strategy.reduce, 0
        self._replaced = vars(strategy).get("reduce")

    @classmethod
    def lend(cls, strategy: tf.distribute.Strategy, iterator: Iterator) -> None:
        loan = strategy.reduce if isinstance(strategy.reduce, cls) else cls(strategy)
        loan._borrowers += 1
        strategy.reduce = loan
        weakref.finalize(iterator, loan._take_back)

    def __call__(self, reduce_op: str, value: tf.Tensor, axis: int | None = None) -> tf.Tensor:
        local = self._strategy.experimental_local_results(value)[0]
        if reduce_op == "MEAN" and axis == 0 and tf.is_tensor(local) and local.shape.rank == 0:
            axis = None
        return self._reduce(reduce_op, value, axis)

    def _take_back(self) -> None:
        self._borrowers -= 1
        if not self._borrowers and vars(self._strategy).get("reduce") is self:
            del self._strategy.reduce
            if self._replaced:
                self._strategy.reduce = self._replaced
