"""The losses of pairs that need no reference. Both judge an answer by its mean log-probability."""

import math

import keras
from keras import ops

from keras_collators.arguments import Arguments
from keras_collators.training.backend import Tensor
from keras_collators.training.preference.answer_loss import (
    PairLoss,
    mean_of_weighed,
    on_both_sides,
    smoothed_logistic,
    supervised_loss,
)
from keras_collators.training.preference.scored_answers import ScoredPairs


class _MeanLogProbLoss(PairLoss):
    uses_reference = False

    def __init__(self, beta: float, name: str) -> None:
        super().__init__(name)
        self.beta = Arguments(self).number("beta", beta, 1e-9, math.inf)

    def rewards(self, pairs: ScoredPairs) -> tuple[Tensor, Tensor]:
        return on_both_sides(self.beta * pairs.mean_log_probs(), pairs.weights_of_whole)


@keras.saving.register_keras_serializable(package="keras_collators")
class SimPOLoss(_MeanLogProbLoss):
    """Simple preference optimization: `-log sigmoid(chosen reward - rejected reward - gamma)`.

    An answer's reward is `beta` times its mean log-probability (Meng et al., 2024). Takes
    `FitFormat("preference")`'s targets, and a policy's logits.

    Args:
        beta: Scales the rewards. The paper's are from 2 to 2.5, far above DPO's.
        gamma: The margin that the chosen answer should win by. The paper's are from 0.5 to 1.5.
        label_smoothing: The share of preferences that are the wrong way round.
        name: The loss's name.

    >>> _, y, weights = kc.FitFormat("preference")({"labels": [[-100, 1], [-100, 0]]})
    >>> round(float(kc.SimPOLoss(2.0, 1.0)(y, np.zeros((2, 2, 2)), weights)), 4)  # log(1 + e)
    1.3133

    This is the paper's loss, which is that of TRL's `CPOTrainer` with `cpo_alpha=0`.
    """

    def __init__(
        self,
        beta: float = 2.0,
        gamma: float = 0.5,
        *,
        label_smoothing: float = 0.0,
        name: str = "simpo",
    ) -> None:
        super().__init__(beta, name)
        check = Arguments(self)
        self.gamma = check.number("gamma", gamma, 0, math.inf)
        self.label_smoothing = check.number("label_smoothing", label_smoothing, 0, 0.499)

    def of_pairs(self, pairs: ScoredPairs) -> Tensor:
        rewards, weights = self.rewards(pairs)
        losses = smoothed_logistic(rewards[0] - rewards[1] - self.gamma, self.label_smoothing)
        return mean_of_weighed(
            pairs, losses, weights[0], empty=math.log1p(math.exp(min(self.gamma, 700)))
        )


@keras.saving.register_keras_serializable(package="keras_collators")
class ORPOLoss(_MeanLogProbLoss):
    """Odds ratio preference optimization: a supervised loss, plus `beta` times that of the odds.

    The supervised loss is the mean over the chosen answers' tokens; TRL's also covers the prompts.
    The other is `-log sigmoid` of the log odds ratio of the two answers, each at its mean
    log-probability (Hong et al., 2024). Takes `FitFormat("preference")`'s targets, and logits.

    Args:
        beta: The paper's lambda.
        name: The loss's name.

    >>> _, y, weights = kc.FitFormat("preference")({"labels": [[-100, 1], [-100, 0]]})
    >>> round(float(kc.ORPOLoss(1.0)(y, np.zeros((2, 2, 2)), weights)), 4)  # 2 log(2)
    1.3863

    An answer's reward is `beta` times its mean log-probability.

    The supervised loss covers the chosen answers, where TRL's also covers their prompts.
    """

    def __init__(self, beta: float = 0.1, *, name: str = "orpo") -> None:
        super().__init__(beta, name)

    def of_pairs(self, pairs: ScoredPairs) -> Tensor:
        # An answer that float32 rounds to certain would have infinite odds.
        means = ops.minimum(pairs.mean_log_probs(), -1e-7)
        log_odds = means - ops.log(-ops.expm1(means))
        losses = -self.beta * ops.log_sigmoid(log_odds[0] - log_odds[1])
        empty = self.beta * math.log(2)
        return mean_of_weighed(
            pairs, losses, pairs.weights_of_whole, empty=empty, plus=supervised_loss(pairs)
        )
