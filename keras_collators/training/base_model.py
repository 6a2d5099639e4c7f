"""What our models add to the ones that they wrap: whole steps, and files that open as saved."""

import contextlib
import functools
import inspect
import sys
from typing import Any

import keras
import tensorflow as tf

from keras_collators.keywords import ConstructorSignature
from keras_collators.ops import compilation
from keras_collators.training import model_files, readiness
from keras_collators.training.scoring.token_scores import ScoreRequest, TokenScores


class WrapperModel(keras.Model):
    """A model that trains the weights of another, in that one's precision.

    On TensorFlow, Keras learns that a dataset of unknown length has ended by starting one more
    step. Without XLA, whatever in that step doesn't wait for the batch still runs, such as the
    optimizer's count and its weight decay. Here the whole step waits.

    If the loss and the metrics need no logits, a step calls the model with a `ScoreRequest` in
    place of `x`. Keras's own steps run as they are, on every backend.
    """

    __signature__ = ConstructorSignature()
    fit_task: str

    def __init__(self, trained: keras.Model, **kwargs: Any) -> None:
        # The bare name, since a quantized model's policy would make this one look for kernels.
        mixed = "" if trained.compute_dtype == trained.variable_dtype else "mixed_"
        super().__init__(**{"dtype": mixed + trained.compute_dtype, **kwargs})
        self._needs_logits, self._has_unweighted_metrics = True, False

    def finish(self) -> None:
        """Ends `__init__`. Keras loads layers in the order in which they were added."""
        self.unmerged = model_files.UnmergedLoRA(self)
        self.built = True

    def takes_requests(self) -> bool:
        """Whether `call` is still ours. A subclass's knows nothing of a `ScoreRequest`."""
        return _is_ours(self.call) and type(self).__call__ is keras.Model.__call__

    @functools.wraps(keras.Model.compile)
    def compile(self, *args: Any, **kwargs: Any) -> None:
        super().compile(*args, **kwargs)
        given = _arguments(super().compile, args, kwargs)
        plain, weighted = (
            [x for x in keras.tree.flatten(given[name]) if x is not None]
            for name in ("metrics", "weighted_metrics")
        )
        readers = [given["loss"], *plain, *weighted]
        tasks = {getattr(x, "scored_task", None) if _is_ours(type(x)) else None for x in readers}
        self._needs_logits = None in tasks or len(tasks) > 1
        self._has_unweighted_metrics = bool(plain)

    def compile_from_config(self, config: dict[str, Any]) -> None:
        """Keras's own leaves a model uncompiled if its class has a `compile`, as ours does."""
        if type(self).compile is not WrapperModel.compile:
            super().compile_from_config(config)
            return
        self.compile(**keras.saving.deserialize_keras_object(config))
        if self.optimizer is not None:
            self.optimizer.build(self.trainable_variables)

    @functools.wraps(keras.Model.fit)
    def fit(self, *args: Any, **kwargs: Any) -> Any:
        given = _arguments(super().fit, args, kwargs)
        if self.compiled and given["verbose"]:
            self._announce()
        # Keras ignores its own default for a dataset, and then warns that it did.
        if isinstance(given["x"], tf.data.Dataset) and len(args) <= 1:
            kwargs.setdefault("shuffle", False)
        return super().fit(*args, **kwargs)

    def _announce(self) -> None:
        is_eager = self.run_eagerly or not (
            self.jit_compile or keras.backend.backend() == "tensorflow"
        )
        if self.train_function is None and not is_eager:
            message = "Building the training step. The first batch takes longer than the others."
            print(message, file=sys.stderr, flush=True)

    def make_train_function(self, force: bool = False) -> Any:
        readiness.check(self, self.fit_task)
        # A variable can't be made while a step waits, and making one there costs a second trace.
        if keras.backend.backend() == "tensorflow" and not self.optimizer.built:
            with self.distribute_strategy.scope():
                self.optimizer.build(self.trainable_weights)
        return super().make_train_function(force)

    def train_step(self, *args: Any) -> Any:
        with _after(args):
            return super().train_step(*args[:-1], self._requesting(args[-1]))

    def test_step(self, *args: Any) -> Any:
        with _after(args):
            return super().test_step(*args[:-1], self._requesting(args[-1]))

    def _requesting(self, data: Any) -> Any:
        """The batch, with a request for its targets' scores if no one will look at the logits."""
        hooks_are_ours = _is_ours(self.compute_loss) and _is_ours(self.compute_metrics)
        x, y, weights = keras.utils.unpack_x_y_sample_weight(data)
        if self._needs_logits or not (hooks_are_ours and self.takes_requests()) or y is None:
            return data
        # A metric that gets no weights also reads the labels of weight 0.
        read = self.loss.scored_tokens(y, None if self._has_unweighted_metrics else weights)
        return ScoreRequest(x, *read), y, weights

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Any:
        return super().compute_loss(x, y, _as_one(x, y_pred), sample_weight, training)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        """Leaves the scope: metrics make their variables here, and wait for the batch anyway."""
        with tf.control_dependencies(None) if _can_run_early() else contextlib.nullcontext():
            return super().compute_metrics(x, y, _as_one(x, y_pred), sample_weight)

    def get_config(self) -> dict[str, Any]:
        tuning = model_files.tuning_of(self)
        return {"name": self.name, "dtype": self.dtype_policy.name, "tuning": tuning}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        config = dict(config)
        tuning = config.pop("tuning", None)
        for key, value in config.items():
            if isinstance(value, dict):
                config[key] = keras.saving.deserialize_keras_object(value)
        model = cls(**config)
        if tuning:
            model_files.restore_tuning(model, tuning)
        return model


def _is_ours(code: Any) -> bool:
    return getattr(code, "__module__", "").startswith("keras_collators.")


def _arguments(method: Any, args: Any, kwargs: Any) -> dict[str, Any]:
    bound = inspect.signature(method).bind(*args, **kwargs)
    bound.apply_defaults()
    return bound.arguments


def _as_one(x: Any, y_pred: Any) -> Any:
    """Keras would take the tensors that answer a request for so many heads."""
    is_answer = isinstance(x, ScoreRequest) and isinstance(y_pred, tuple)
    return TokenScores(*y_pred) if is_answer else y_pred


def _can_run_early() -> bool:
    is_graph = keras.backend.backend() == "tensorflow" and not tf.executing_eagerly()
    return is_graph and not compilation.in_xla()


def _after(data: Any) -> contextlib.AbstractContextManager[Any]:
    if not _can_run_early():
        return contextlib.nullcontext()
    return tf.control_dependencies([tf.identity(tf.nest.flatten(data)[0])])
