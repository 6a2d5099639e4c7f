"""Keeps the step that finds a dataset empty from counting.

On TensorFlow, Keras learns that a dataset of unknown length has ended by starting one more step.
Without XLA, whatever in that step doesn't wait for the batch still runs. With a static batch size
the loss's count of rows is such a thing, and n batches report n / (n + 1) of their loss.
"""

import contextlib
from typing import Any

import keras
import tensorflow as tf

from keras_collators.training.backend import Tensor


def counted_with_its_batch(loss: Tensor) -> Tensor:
    """Gives the loss a Keras mask, always true, for which the count of rows has to wait."""
    if tf.is_symbolic_tensor(loss):
        loss._keras_mask = tf.math.is_nan(loss) | tf.equal(loss, loss)
    return loss


class WholeStepModel(keras.Model):
    """A model whose whole step waits for the batch, the optimizer's count and decay included."""

    def train_step(self, *args: Any) -> Any:
        with self._after(args, [self.optimizer, *self.metrics]):
            return super().train_step(*args)

    def test_step(self, *args: Any) -> Any:
        with self._after(args, self.metrics):
            return super().test_step(*args)

    def _after(self, data: Any, parts: list[object]) -> contextlib.AbstractContextManager[Any]:
        # No variable may be made inside the scope. A trace that makes some is followed by another.
        is_built = all(getattr(part, "built", True) for part in parts)
        if keras.backend.backend() != "tensorflow" or not is_built:
            return contextlib.nullcontext()
        return tf.control_dependencies(list(filter(tf.is_symbolic_tensor, tf.nest.flatten(data))))
