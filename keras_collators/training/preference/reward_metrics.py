"""What people watch while they tune on preferences: the rewards, as a loss defines them."""

import math
from typing import Any

import keras
from keras import ops

from keras_collators.arguments import Arguments
from keras_collators.training.backend import Tensor
from keras_collators.training.losses import weighted_sum
from keras_collators.training.metrics import TargetMean
from keras_collators.training.preference import channels
from keras_collators.training.preference.answer_loss import PairLoss
from keras_collators.training.preference.dpo import DPOLoss
from keras_collators.training.preference.scored_answers import Output, ScoredPairs
from keras_collators.training.tasks import UNPAIRED

_NO_PAIRS = (
    "RewardAccuracy compares the answers of a pair, and KTO has no pairs. "
    "Watch kc.RewardMargin(loss) instead."
)


class _OfLoss(keras.metrics.Metric):
    def _watch(self, loss: PairLoss) -> None:
        wanted = "the model's DPOLoss, SimPOLoss, ORPOLoss, KTOLoss or RewardLoss"
        self.watched = Arguments(self).instance("loss", loss, PairLoss, wanted)
        self.scored_task = loss.scored_task

    def _rewards(self, y: Tensor, output: Output, weights: Tensor | None) -> tuple[Tensor, Tensor]:
        own, loss = type(self).__name__, type(self.watched).__name__
        owner = f"{own}, which watches a {loss} (for another, pass {own}(loss)),"
        return self.watched.rewards(ScoredPairs(owner, self.scored_task, y, output, weights))

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "loss": keras.saving.serialize_keras_object(self.watched)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(keras.saving.deserialize_keras_object(config.get("loss")), name=config["name"])


@keras.saving.register_keras_serializable(package="keras_collators")
class RewardAccuracy(_OfLoss, TargetMean):
    """The share of pairs whose chosen answer has the higher reward, as TRL's `rewards/accuracies`.

    Args:
        loss: The loss whose rewards count; by default DPO's.
        name: The metric's name.

    >>> batch = {"labels": [[-100, 1], [-100, 0]],
    ...          "ref_chosen_logps": [-3.0], "ref_rejected_logps": [-1.0]}
    >>> _, y, weights = kc.FitFormat("preference")(batch)
    >>> float(kc.RewardAccuracy()(y, np.zeros((2, 2, 2)), weights))
    1.0
    """

    def __init__(self, loss: PairLoss | None = None, *, name: str = "reward_accuracy") -> None:
        super().__init__(name, require_weights=False)
        self._watch(DPOLoss() if loss is None else loss)
        if self.scored_task == UNPAIRED:
            raise ValueError(_NO_PAIRS)

    def _weighted_scores(
        self, y_true: Tensor, y_pred: Output, sample_weight: Tensor | None
    ) -> tuple[Tensor, Tensor]:
        if channels.task_of(y_true) == UNPAIRED:
            raise ValueError(_NO_PAIRS)
        rewards, weights = self._rewards(y_true, y_pred, sample_weight)
        return ops.cast(rewards[0] > rewards[1], "float32"), weights[0]


class _MeanRewards(_OfLoss):
    """Keeps the mean reward of the good answers and that of the bad ones."""

    def __init__(self, loss: PairLoss, name: str) -> None:
        super().__init__(name=name, dtype="float32")
        self._watch(loss)
        self.totals = self.add_variable(shape=(2,), initializer="zeros", name="totals")
        self.counts = self.add_variable(shape=(2,), initializer="zeros", name="counts")

    def update_state(
        self, y_true: Tensor, y_pred: Output, sample_weight: Tensor | None = None
    ) -> None:
        rewards, weights = self._rewards(y_true, y_pred, sample_weight)
        self.totals.assign_add(ops.stack([weighted_sum(rewards[i], weights[i]) for i in (0, 1)]))
        self.counts.assign_add(ops.sum(weights, axis=1))

    def _means(self) -> Tensor:
        """NaN for a side that the other's answers have come without, as KTO's may."""
        is_missing = ops.logical_and(ops.equal(self.counts, 0), ops.any(self.counts > 0))
        return ops.where(is_missing, math.nan, ops.divide_no_nan(self.totals, self.counts))


@keras.saving.register_keras_serializable(package="keras_collators")
class ChosenReward(_MeanRewards):
    """The mean reward of the chosen answers, or for KTO of the good ones, as `loss` defines it.

    >>> _, y, weights = kc.FitFormat("reward")({"labels": [[-100, 1], [-100, 0]]})
    >>> float(kc.ChosenReward(kc.RewardLoss())(y, np.array([3.0, 2.0]), weights))
    3.0
    """

    def __init__(self, loss: PairLoss, *, name: str = "chosen_reward") -> None:
        super().__init__(loss, name)

    def result(self) -> Tensor:
        return self._means()[0]


@keras.saving.register_keras_serializable(package="keras_collators")
class RejectedReward(_MeanRewards):
    """The mean reward of the rejected answers, or for KTO of the bad ones, as `loss` defines it.

    >>> _, y, weights = kc.FitFormat("reward")({"labels": [[-100, 1], [-100, 0]]})
    >>> float(kc.RejectedReward(kc.RewardLoss())(y, np.array([3.0, 2.0]), weights))
    2.0
    """

    def __init__(self, loss: PairLoss, *, name: str = "rejected_reward") -> None:
        super().__init__(loss, name)

    def result(self) -> Tensor:
        return self._means()[1]


@keras.saving.register_keras_serializable(package="keras_collators")
class RewardMargin(_MeanRewards):
    """`ChosenReward` less `RejectedReward`, as TRL's `rewards/margins`.

    >>> _, y, weights = kc.FitFormat("reward")({"labels": [[-100, 1], [-100, 0]]})
    >>> float(kc.RewardMargin(kc.RewardLoss())(y, np.array([3.0, 2.0]), weights))
    1.0
    """

    def __init__(self, loss: PairLoss, *, name: str = "reward_margin") -> None:
        super().__init__(loss, name)

    def result(self) -> Tensor:
        means = self._means()
        return means[0] - means[1]
