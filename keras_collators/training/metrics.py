"""Accuracy and perplexity over real targets."""

from typing import Any

import keras
from keras import ops

from keras_collators.training.backend import Tensor
from keras_collators.training.losses import crossentropies, real_targets, weighted_sum
from keras_collators.training.scoring.token_scores import best_tokens


class TargetMean(keras.metrics.Metric):
    """The weighted mean of a score over all targets seen, however they fall into batches."""

    def __init__(self, name: str, require_weights: bool) -> None:
        super().__init__(name=name, dtype="float32")
        self.require_weights = require_weights
        self.total = self.add_variable(shape=(), initializer="zeros", name="total")
        self.weight = self.add_variable(shape=(), initializer="zeros", name="weight")

    def _score(self, labels: Tensor, predictions: Tensor) -> Tensor:
        raise NotImplementedError

    def _weighted_scores(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        labels, weights = real_targets(y_true, y_pred, sample_weight)
        return self._score(labels, y_pred), weights

    def update_state(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> None:
        if sample_weight is None and self.require_weights:
            raise ValueError(
                f"{type(self).__name__} got no weights, and would count the labels that FitFormat "
                "set to 0. Use compile(weighted_metrics=[...]), not metrics=[...]. If your ignored "
                "labels are -100, pass require_weights=False."
            )
        scores, weights = self._weighted_scores(y_true, y_pred, sample_weight)
        weights = ops.abs(weights)
        self.total.assign_add(weighted_sum(scores, weights))
        self.weight.assign_add(ops.sum(weights))

    def result(self) -> Tensor:
        return ops.divide_no_nan(self.total, self.weight)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "require_weights": self.require_weights}


@keras.saving.register_keras_serializable(package="keras_collators")
class MaskedAccuracy(TargetMean):
    """The share of real targets that the model ranks first; 0 when there are none.

    Args:
        require_weights: Refuse to run without weights, as happens under `compile(metrics=...)`.
            It belongs in `weighted_metrics`. Turn this off if ignored labels are -100.
        name: The metric's name.

    >>> scores = np.array([[[0, 1], [1, 0], [1, 0]]])
    >>> float(kc.MaskedAccuracy()(np.array([[1, 1, 0]]), scores, np.array([[1, 1, 0]])))
    0.5

    Like `MaskedPerplexity`, it leaves out what a Keras mask hides, such as that of
    `Embedding(mask_zero=True)`.
    """

    scored_task = "causal_lm"

    def __init__(self, *, require_weights: bool = True, name: str = "accuracy") -> None:
        super().__init__(name, require_weights)

    def _score(self, labels: Tensor, predictions: Tensor) -> Tensor:
        return ops.cast(ops.equal(best_tokens(predictions), labels), "float32")


@keras.saving.register_keras_serializable(package="keras_collators")
class MaskedPerplexity(TargetMean):
    """The exponential of the mean cross-entropy over all real targets; 1 when there are none.

    Args:
        from_logits: Whether the model puts out logits or probabilities.
        require_weights: As for `MaskedAccuracy`.
        name: The metric's name.

    >>> perplexity = kc.MaskedPerplexity()
    >>> round(float(perplexity(np.array([[3, 0]]), np.zeros((1, 2, 8)), np.array([[1, 0]]))), 3)
    8.0
    """

    def __init__(
        self, *, from_logits: bool = True, require_weights: bool = True, name: str = "perplexity"
    ) -> None:
        super().__init__(name, require_weights)
        self.from_logits = from_logits
        self.scored_task = "causal_lm" if from_logits else None

    def _score(self, labels: Tensor, predictions: Tensor) -> Tensor:
        return crossentropies(labels, predictions, self.from_logits)

    def result(self) -> Tensor:
        return ops.exp(super().result())

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "from_logits": self.from_logits}
