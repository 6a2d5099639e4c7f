"""Group relative policy optimization."""

import math

import keras
from keras import ops

from keras_collators.arguments import Arguments
from keras_collators.keys import OLD_PER_TOKEN_LOGPS, REF_PER_TOKEN_LOGPS
from keras_collators.training.backend import Tensor
from keras_collators.training.losses import MEAN, reduced
from keras_collators.training.preference import channels
from keras_collators.training.preference.answer_loss import AnswerLoss
from keras_collators.training.preference.scored_answers import Output, ScoredTokens
from keras_collators.training.tasks import ROLLOUTS

# Servers write -9999 for a probability of 0. Its ratio would overflow, and make gradients NaN.
_LARGEST_LOG_RATIO = 20.0


@keras.saving.register_keras_serializable(package="keras_collators")
class GRPOLoss(AnswerLoss):
    """The clipped objective of GRPO (Shao et al., 2024), with an optional KL term.

    A token's loss is `-min(ratio * advantage, clip(ratio) * advantage) + beta * KL`, where the
    ratio is its probability now over that when it was sampled. Takes the targets that
    `FitFormat("rollouts")` makes of a `RolloutCollator`'s batch. The defaults are TRL's.

    Args:
        beta: Weighs the KL from a reference: `ref_per_token_logps`, or a `DPOModel`'s.
        epsilon, epsilon_high: The ratio is clipped to `[1 - epsilon, 1 + epsilon_high]`, which are
            equal by default.
        delta: Also caps the ratio where the advantage is negative.
        loss_type: `"dapo"` is the mean over all tokens, and `"grpo"` the mean over answers of each
            one's mean. `"dr_grpo"` divides each answer's sum by `max_completion_length`.
        max_completion_length: The limit at which answers were sampled.
        importance_sampling_level: `"sequence"` gives each token its answer's mean log-ratio (GSPO).
        use_bias_correction_kl: Multiplies the KL by the token's ratio. False is the paper's.
        on_policy: The batches need no `old_per_token_logps`, since the model has not changed since
            it sampled them. Nothing is clipped then.
        reduction: `"sum"`, for `"dapo"` on the weights of `kc.normalize_weights`.
        name: The loss's name.

    >>> group = {"prompt_ids": [[1]], "completion_ids": [[[0, 1], [0]]], "rewards": [[3, 1]]}
    >>> batch = kc.RolloutCollator(kc.TokenizerSpec(3, 2), scale_rewards="none")(group)
    >>> _, y, weights = kc.FitFormat("rollouts", ["input_ids", "branch_ids"])(batch)
    >>> round(float(kc.GRPOLoss(on_policy=True)(y, np.zeros((1, 4, 3)), weights)), 4)  # -(2 - 1)/3
    -0.3333

    Unlike TRL, it scores at temperature 1, whichever the answers were sampled at, and without
    dropout. It caps a token's log-ratios at 20, beyond which they have no gradient, where TRL's can
    overflow. For `RolloutCollator` any special token ends an answer, where TRL asks for EOS or the
    pad token.
    """

    scored_task = ROLLOUTS

    def __init__(
        self,
        beta: float = 0.0,
        *,
        epsilon: float = 0.2,
        epsilon_high: float | None = None,
        delta: float | None = None,
        loss_type: str = "dapo",
        max_completion_length: int | None = None,
        importance_sampling_level: str = "token",
        use_bias_correction_kl: bool = True,
        on_policy: bool = False,
        reduction: str = MEAN,
        name: str = "grpo",
    ) -> None:
        check = Arguments(self)
        super().__init__(name, check.choice("reduction", reduction, (MEAN, "sum")))
        self.beta = check.number("beta", beta, 0, math.inf)
        self.uses_reference = self.beta > 0
        self.epsilon = check.number("epsilon", epsilon)
        high = epsilon if epsilon_high is None else epsilon_high
        self.epsilon_high = check.number("epsilon_high", high, 0, math.inf)
        self.delta = None if delta is None else check.number("delta", delta, 1, math.inf)
        self.loss_type = check.choice("loss_type", loss_type, ("dapo", "grpo", "dr_grpo"))
        self.max_completion_length = check.optional("max_completion_length", max_completion_length)
        level, levels = importance_sampling_level, ("token", "sequence")
        self.importance_sampling_level = check.choice("importance_sampling_level", level, levels)
        self.use_bias_correction_kl = check.flag("use_bias_correction_kl", use_bias_correction_kl)
        self.on_policy = check.flag("on_policy", on_policy)
        if (loss_type == "dr_grpo") != (max_completion_length is not None):
            raise ValueError(
                'GRPOLoss: loss_type="dr_grpo" divides by `max_completion_length`, and no other '
                "reads it. Give both or neither."
            )
        if reduction == "sum" and loss_type != "dapo":
            raise ValueError(
                f"GRPOLoss: loss_type={loss_type!r} is a mean over answers. Leave out `reduction`."
            )

    @property
    def is_mean_over_tokens(self) -> bool:
        return self.loss_type == "dapo" and self.reduction != "sum"

    def __call__(
        self, y_true: Tensor, y_pred: Output, sample_weight: Tensor | None = None
    ) -> Tensor:
        tokens = ScoredTokens("GRPOLoss", ROLLOUTS, y_true, y_pred, sample_weight)
        losses, weights = self._of_tokens(tokens), tokens.token_weights
        if self.loss_type == "dapo":
            return reduced(losses, weights, mean=self.reduction != "sum")
        sums = tokens.by_slot("sum", ops.where(tokens.counted, losses, 0.0) * weights)
        # As in TRL, an answer with no token to train still counts among the answers.
        cells = tokens.by_slot("sum", ops.cast(tokens.values[channels.SLOT] >= 0, "float32"))
        means = sums / (self.max_completion_length or _lengths(tokens))
        return reduced(means, ops.cast(cells > 0, "float32"))

    def _of_tokens(self, tokens: ScoredTokens) -> Tensor:
        log_ratios = ops.where(tokens.counted, tokens.log_probs - self._old(tokens), 0.0)
        weighing = log_ratios = ops.minimum(log_ratios, _LARGEST_LOG_RATIO)
        if self.importance_sampling_level == "sequence":
            weighing = tokens.from_slots(tokens.by_slot("sum", log_ratios) / _lengths(tokens))
        ratios, advantages = ops.exp(weighing), tokens.values[channels.ADVANTAGE]
        clipped = ops.clip(ratios, 1 - self.epsilon, 1 + self.epsilon_high)
        capped = ratios if self.delta is None else ops.minimum(ratios, self.delta)
        losses = -ops.minimum(capped * advantages, clipped * advantages)
        if not self.beta:
            return losses
        # Schulman's estimator, which is never negative.
        gap = ops.where(tokens.counted, -_against_reference(tokens), 0.0)
        gap = ops.minimum(gap, _LARGEST_LOG_RATIO)
        correction = ops.exp(log_ratios) if self.use_bias_correction_kl else 1.0
        return losses + self.beta * (ops.expm1(gap) - gap) * correction

    def _old(self, tokens: ScoredTokens) -> Tensor:
        if channels.OLD in tokens.values:
            return tokens.values[channels.OLD]
        if not self.on_policy:
            raise ValueError(
                f"GRPOLoss got no {OLD_PER_TOKEN_LOGPS!r}, so it can't tell how far the model has "
                "moved since it sampled. kc.generate(..., return_dict=True) gives them. If each "
                "update has new samples, pass on_policy=True."
            )
        return ops.stop_gradient(tokens.log_probs)


def _against_reference(tokens: ScoredTokens) -> Tensor:
    if (ratios := tokens.token_log_ratios()) is not None:
        return ratios
    if channels.REFERENCE not in tokens.values:
        raise tokens.no_reference(repr(REF_PER_TOKEN_LOGPS))
    return tokens.log_probs - tokens.values[channels.REFERENCE]


def _lengths(tokens: ScoredTokens) -> Tensor:
    return ops.maximum(tokens.by_slot("sum", ops.cast(tokens.counted, "float32")), 1.0)
