"""The bases of the losses that judge whole answers."""

import inspect
from typing import Any, ClassVar

import keras
from keras import ops

from keras_collators.training.backend import Tensor
from keras_collators.training.losses import MEAN, reduced
from keras_collators.training.preference import channels
from keras_collators.training.preference.scored_answers import Output, ScoredPairs
from keras_collators.training.tasks import PREFERENCE


class AnswerLoss(keras.losses.Loss):
    """A subclass keeps each argument as an attribute of the same name.

    Attributes:
        scored_task: The `FitFormat` task whose `y` it takes.
        uses_reference: Whether it compares the policy with a reference.
    """

    scored_task: ClassVar[str] = PREFERENCE
    uses_reference = True

    def __init__(self, name: str, reduction: str = MEAN) -> None:
        super().__init__(name=name, reduction=reduction, dtype="float32")

    def scored_tokens(self, y_true: Tensor, sample_weight: Tensor | None) -> tuple[Tensor, Tensor]:
        """The token that this loss reads at each position, and whether it counts."""
        values = channels.named(type(self).__name__, self.scored_task, y_true, sample_weight)
        return ops.cast(values[channels.TOKEN], "int32"), ops.not_equal(sample_weight, 0)

    def get_config(self) -> dict[str, Any]:
        ours = next(x for x in type(self).__mro__ if x.__module__.startswith("keras_collators."))
        return {name: getattr(self, name) for name in inspect.signature(ours).parameters}


class PairLoss(AnswerLoss):
    """A loss of two answers for each example, each of which has a reward that metrics can watch."""

    def __call__(
        self, y_true: Tensor, y_pred: Output, sample_weight: Tensor | None = None
    ) -> Tensor:
        owner = type(self).__name__
        return self.of_pairs(ScoredPairs(owner, self.scored_task, y_true, y_pred, sample_weight))

    def of_pairs(self, pairs: ScoredPairs) -> Tensor:
        raise NotImplementedError

    def rewards(self, pairs: ScoredPairs) -> tuple[Tensor, Tensor]:
        """The rewards `[2, pairs]` of the good and of the bad answers, and their weights."""
        raise NotImplementedError


def on_both_sides(rewards: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    return rewards, ops.stack([weights, weights])


def mean_of_weighed(
    pairs: ScoredPairs, losses: Tensor, weights: Tensor, **options: Tensor
) -> Tensor:
    """Divides by how many have a weight. By the weights' sum, that of a lone pair would cancel."""
    counted = ops.cast(ops.not_equal(weights, 0), "float32")
    return reduced(losses * weights, counted, rows=ops.shape(pairs.token_weights)[0], **options)


def smoothed_logistic(logits: Tensor, smoothing: float) -> Tensor:
    """The cross-entropy of a preference that is the wrong way round with this probability."""
    return -(1 - smoothing) * ops.log_sigmoid(logits) - smoothing * ops.log_sigmoid(-logits)


def supervised_loss(pairs: ScoredPairs) -> Tensor:
    """The mean cross-entropy over the tokens of all chosen answers."""
    return mean_of_weighed(
        pairs, -pairs.log_probs, ops.where(pairs.is_first, pairs.token_weights, 0.0)
    )
