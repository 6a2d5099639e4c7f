"""The Bradley-Terry loss of a reward model."""

import math

import keras
from keras import ops

from keras_collators.arguments import Arguments
from keras_collators.training.backend import Tensor
from keras_collators.training.preference import channels
from keras_collators.training.preference.answer_loss import PairLoss, mean_of_weighed, on_both_sides
from keras_collators.training.preference.scored_answers import ScoredPairs
from keras_collators.training.tasks import REWARD


@keras.saving.register_keras_serializable(package="keras_collators")
class RewardLoss(PairLoss):
    """The mean over pairs of `-log sigmoid(chosen reward - rejected reward - margin)`.

    Takes the targets that `FitFormat("reward")` makes of a `PreferenceCollator`'s batch, whose
    feature `margin` is optional. The model is a `RewardModel`, or any that puts out one number for
    each row, or `[rows, width, 1]`, of which an answer's last token counts.

    Args:
        center_rewards_coefficient: Adds this much of the squared sum of a pair's rewards, which
            keeps their mean near 0.
        name: The loss's name.

    >>> _, y, weights = kc.FitFormat("reward")({"labels": [[-100, 1], [-100, 0]], "margin": [1.0]})
    >>> round(float(kc.RewardLoss()(y, np.array([3.0, 2.0]), weights)), 4)  # log(2)
    0.6931

    A pair beyond the collator's `max_length` is cut, where TRL's reward trainer drops it.
    """

    scored_task = REWARD
    uses_reference = False

    def __init__(
        self, *, center_rewards_coefficient: float | None = None, name: str = "reward"
    ) -> None:
        super().__init__(name)
        given = center_rewards_coefficient or 0.0
        centering = Arguments(self).number("center_rewards_coefficient", given, 0, math.inf)
        self.center_rewards_coefficient = centering

    def of_pairs(self, pairs: ScoredPairs) -> Tensor:
        rewards, weights = self.rewards(pairs)
        losses = -ops.log_sigmoid(rewards[0] - rewards[1] - pairs.value(channels.LEAST_MARGIN)[0])
        losses += self.center_rewards_coefficient * ops.square(rewards[0] + rewards[1])
        return mean_of_weighed(pairs, losses, weights[0], empty=math.log(2))

    def rewards(self, pairs: ScoredPairs) -> tuple[Tensor, Tensor]:
        # The last token may be no target, as the newline after a chat's end of turn is none.
        last = ops.where(pairs.values[channels.IS_LAST] > 0, _per_token(pairs), 0.0)
        return on_both_sides(pairs.by_answer("sum", last, 0.0), pairs.weights_of_whole)


def _per_token(pairs: ScoredPairs) -> Tensor:
    shape = tuple(getattr(pairs.output, "shape", [None] * 3))
    is_per_row = len(shape) == 1 or shape[1:] == (1,)
    if is_per_row and channels.SLOT not in pairs.values:
        return ops.reshape(ops.cast(pairs.output, "float32"), (-1, 1))
    if shape[2:] == (1,):
        return ops.cast(pairs.output, "float32")[..., 0]
    wanted = "each token of a row that answers share" if is_per_row else "each row"
    raise ValueError(
        f"{pairs.owner} needs one reward for {wanted}, and the model put out the shape {shape}. "
        "Fit kc.RewardModel(backbone), with this package's loss and metrics."
    )
