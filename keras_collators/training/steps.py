"""Keeps the step that finds a dataset empty from counting.

On TensorFlow, Keras learns that a dataset of unknown length has ended by starting one more step.
Without XLA, whatever in that step doesn't wait for the batch still runs. With a static batch size
the loss's count of rows is such a thing, and n batches report n / (n + 1) of their loss.
"""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from keras_collators.ops import compilation
from keras_collators.training.backend import Tensor


def counted_with_its_batch(loss: Tensor) -> Tensor:
    """Gives the loss a Keras mask, always true, for which the count of rows has to wait."""
    if tf.is_symbolic_tensor(loss):
        loss._keras_mask = tf.math.is_nan(loss) | tf.equal(loss, loss)
    return loss


class WholeStepModel(keras.Model):
    """A model whose whole step waits for the batch, the optimizer's count and decay included."""

    def train_step(self, *args: Any) -> Any:
        if not _can_run_early():
            return super().train_step(*args)
        # A variable can't be made inside the scope.
        if not self.optimizer.built:
            self.optimizer.build(self.trainable_weights)
        with _after(args):
            return super().train_step(*args)

    def test_step(self, *args: Any) -> Any:
        with _after(args) if _can_run_early() else contextlib.nullcontext():
            return super().test_step(*args)

    def compute_metrics(self, *args: Any, **kwargs: Any) -> Any:
        """Leaves the scope: metrics make their variables here, and wait for the batch anyway."""
        with tf.control_dependencies(None) if _can_run_early() else contextlib.nullcontext():
            return super().compute_metrics(*args, **kwargs)


def _can_run_early() -> bool:
    is_graph = keras.backend.backend() == "tensorflow" and not tf.executing_eagerly()
    return is_graph and not compilation.in_xla()


def _after(data: Any) -> contextlib.AbstractContextManager[Any]:
    return tf.control_dependencies([tf.identity(tf.nest.flatten(data)[0])])
