"""Kahneman-Tversky optimization, on answers that are each judged good or bad."""

import math

import keras
from keras import ops

from keras_collators.arguments import Arguments
from keras_collators.training.backend import Tensor
from keras_collators.training.losses import over_replicas
from keras_collators.training.preference import channels
from keras_collators.training.preference.answer_loss import PairLoss, mean_of_weighed
from keras_collators.training.preference.scored_answers import ScoredPairs
from keras_collators.training.tasks import UNPAIRED


@keras.saving.register_keras_serializable(package="keras_collators")
class KTOLoss(PairLoss):
    """Raises good answers above the policy's KL from the reference, and lowers bad ones below it.

    A good answer's loss is `1 - sigmoid(beta * (log policy/reference - KL))`, and a bad one's has
    the opposite sign inside (Ethayarajh et al., 2024). The KL is the batch's mean log-ratio of the
    mismatched answers, at least 0, and has no gradient. Takes the targets that
    `FitFormat("unpaired_preference")` makes of an `UnpairedPreferenceCollator`'s batch, and a
    reference as `DPOLoss` does.

    Args:
        beta: How strongly the policy is held to the reference.
        desirable_weight, undesirable_weight: Scale the losses of good and of bad answers, to make
            up for unequal numbers of them.
        name: The loss's name.

    >>> examples = {"prompt_ids": [[1], [1]], "completion_ids": [[0], [1]], "label": [1, 0]}
    >>> batch = kc.UnpairedPreferenceCollator(kc.TokenizerSpec(3, 2))(examples)
    >>> _, y, weights = kc.FitFormat("unpaired_preference")(batch)
    >>> float(kc.KTOLoss()(y, np.zeros((4, 2)), weights))  # The policy is the reference.
    0.5

    A last example that is alone in its batch has a KL of 0, and `add_reference_log_probs` refuses a
    stream of such batches.
    """

    scored_task = UNPAIRED

    def __init__(
        self,
        beta: float = 0.1,
        *,
        desirable_weight: float = 1.0,
        undesirable_weight: float = 1.0,
        name: str = "kto",
    ) -> None:
        super().__init__(name)
        check = Arguments(self)
        self.beta = check.number("beta", beta, 1e-9, math.inf)
        self.desirable_weight = check.number("desirable_weight", desirable_weight, 0, math.inf)
        undesirable = check.number("undesirable_weight", undesirable_weight, 0, math.inf)
        self.undesirable_weight = undesirable

    def of_pairs(self, pairs: ScoredPairs) -> Tensor:
        ratios, is_good = pairs.log_ratios(), pairs.value(channels.IS_GOOD)[0] > 0
        has_other = ops.cast(pairs.lengths[1] > 0, "float32")
        sums = ops.stack([ops.sum(ratios[1] * has_other), ops.sum(has_other)])
        sums = over_replicas(ops.stop_gradient(sums))
        gain = self.beta * (ratios[0] - ops.relu(ops.divide_no_nan(sums[0], sums[1])))
        good = self.desirable_weight * ops.sigmoid(-gain)
        bad = self.undesirable_weight * ops.sigmoid(gain)
        return mean_of_weighed(pairs, ops.where(is_good, good, bad), pairs.weights, empty=0.5)

    def rewards(self, pairs: ScoredPairs) -> tuple[Tensor, Tensor]:
        own, is_good = self.beta * pairs.log_ratios()[0], pairs.value(channels.IS_GOOD)[0]
        return ops.stack([own, own]), ops.stack([is_good, 1 - is_good]) * pairs.weights
