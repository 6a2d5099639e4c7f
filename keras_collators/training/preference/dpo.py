"""Direct preference optimization."""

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


@keras.saving.register_keras_serializable(package="keras_collators")
class DPOLoss(PairLoss):
    """The mean over pairs of a loss of the margin, by default `-log sigmoid(beta * margin)`.

    The margin is `log policy/reference` of the chosen answer, less that of the rejected one. The
    loss takes `FitFormat("preference")`'s targets, with the logits of a policy if the batches hold
    `ref_chosen_logps` and `ref_rejected_logps`, or else with the output of a `DPOModel`.

    Args:
        beta: How strongly the policy is held to the reference.
        loss_type: `"sigmoid"`; `"hinge"`, as in SLiC; `"ipo"`, on each answer's mean over its
            tokens; or `"robust"`, which corrects for preferences that are the wrong way round.
        label_smoothing: The share of those, below 0.5, for `"sigmoid"` and `"robust"`.
        sft_weight: Adds this much of the mean cross-entropy of the chosen answers' tokens.
        name: The loss's name.

    >>> batch = {"labels": [[-100, 1], [-100, 0]],
    ...          "ref_chosen_logps": [-3.0], "ref_rejected_logps": [-1.0]}
    >>> _, y, weights = kc.FitFormat("preference")(batch)
    >>> round(float(kc.DPOLoss(beta=0.5)(y, np.zeros((2, 2, 2)), weights)), 4)  # log(1 + 1/e)
    0.3133

    An answer's reward is `beta` times its `log policy/reference`, summed over its tokens. "hinge"
    is `max(0, 1 - beta * margin)`, and "ipo" is `(margin - 1 / (2 * beta)) ** 2`. These rules hold
    for all losses of pairs:

    - A `loss_weights` value for each pair multiplies its loss, and the mean is over the pairs whose
      weight is not 0. With one for each token, the pair weighs as its heaviest token, and each
      token counts by its share of that. Reference columns must be summed likewise.
    - A pair in which neither answer has a token left weighs 0, and except in DPO so does one that
      lacks either. A batch of such pairs has the loss of a margin of 0, which Keras leaves out of
      its log.
    - A pair whose answers are the same in the data counts, as in TRL, and `describe` flags it.
    - The two rows of a pair must have the same prompt. For DPO on pairs without one, give
      `FitFormat` `check_labels=False`.

    For a loss of your own on pairs in two rows, the weights are `[2 * pairs, width]`, and not 0
    where an answer's token is predicted. `y` is float32 `[2 * pairs, width, channels]`: the next
    token, 1 in a chosen row, and the answer's reference log-probability if the batch has one.

    `label_smoothing` changes the sigmoid loss, as in conservative DPO, while TRL ignores it there.
    `sft_weight=w` is TRL's `loss_type=["sigmoid", "sft"]` with `loss_weights=[1, w]`.
    """

    def __init__(
        self,
        beta: float = 0.1,
        *,
        loss_type: str = "sigmoid",
        label_smoothing: float = 0.0,
        sft_weight: float = 0.0,
        name: str = "dpo",
    ) -> None:
        super().__init__(name)
        check = Arguments(self)
        self.beta = check.number("beta", beta, 1e-9, math.inf)
        self.loss_type = check.choice("loss_type", loss_type, ("sigmoid", "hinge", "ipo", "robust"))
        self.label_smoothing = check.number("label_smoothing", label_smoothing, 0, 0.499)
        self.sft_weight = check.number("sft_weight", sft_weight, 0, math.inf)
        if label_smoothing and loss_type in ("hinge", "ipo"):
            raise ValueError(
                f"DPOLoss: loss_type={loss_type!r} has no `label_smoothing`. Leave it out, or use "
                '"sigmoid" or "robust".'
            )

    def of_pairs(self, pairs: ScoredPairs) -> Tensor:
        ratios = pairs.log_ratios()
        if self.loss_type == "ipo":
            ratios = ops.divide_no_nan(ratios, pairs.lengths)
        more = self.sft_weight * supervised_loss(pairs) if self.sft_weight else 0.0
        # With no answer left a batch has no gradient, and the loss of a margin of 0.
        at_zero = self._of_margin(ops.zeros((), "float32"))
        losses = self._of_margin(ratios[0] - ratios[1])
        return mean_of_weighed(pairs, losses, pairs.weights, empty=at_zero, plus=more)

    def _of_margin(self, margin: Tensor) -> Tensor:
        logits, flipped = self.beta * margin, self.label_smoothing
        if self.loss_type == "hinge":
            return ops.relu(1 - logits)
        if self.loss_type == "ipo":
            return ops.square(margin - 1 / (2 * self.beta))
        if self.loss_type == "robust":
            clean, noisy = -ops.log_sigmoid(logits), -ops.log_sigmoid(-logits)
            return ((1 - flipped) * clean - flipped * noisy) / (1 - 2 * flipped)
        return smoothed_logistic(logits, flipped)

    def rewards(self, pairs: ScoredPairs) -> tuple[Tensor, Tensor]:
        return on_both_sides(self.beta * pairs.log_ratios(), pairs.weights)
