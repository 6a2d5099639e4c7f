"""Cross-entropy averaged over real targets."""

import math
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_collators.arguments import Arguments
from keras_collators.ops.labels import INVALID
from keras_collators.training.backend import Tensor
from keras_collators.training.preference import channels
from keras_collators.training.scoring.token_scores import TokenScores, token_log_probs

MEAN = "mean_with_sample_weight"


class _TimesKerasMask(keras.losses.Loss):
    """Keras multiplies any loss by the mask of the predictions, and so these weights too."""

    def call(self, weights: Tensor, predictions: Tensor) -> Tensor:
        return weights


def real_targets(
    y_true: Tensor, y_pred: Tensor | TokenScores, sample_weight: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Returns valid labels, and a weight for each."""
    if isinstance(y_pred, TokenScores):
        return _labels_and_weights(y_true, sample_weight, rank=2)
    rank = len(ops.convert_to_tensor(y_pred).shape) - 1
    labels, weights = _labels_and_weights(y_true, sample_weight, rank)
    return labels, _TimesKerasMask("keras_mask", reduction=None, dtype="float32")(weights, y_pred)


def _labels_and_weights(
    y_true: Tensor, sample_weight: Tensor | None, rank: int
) -> tuple[Tensor, Tensor]:
    y_true = ops.convert_to_tensor(y_true)
    if rank == 2 and (task := channels.task_of(y_true)):
        raise ValueError(
            f"A cross-entropy or an accuracy got the y of FitFormat({task!r}), and needs one label "
            "for each token. Use that task's own loss and metrics, or task='causal_lm'."
        )
    labels = ops.cast(y_true, "int32")
    if len(labels.shape) == rank + 1:
        labels = ops.squeeze(labels, axis=-1)
    weights = ops.cast(1.0 if sample_weight is None else sample_weight, "float32")
    if len(weights.shape) > len(labels.shape):
        weights = ops.squeeze(weights, axis=-1)
    for _ in range(len(labels.shape) - len(weights.shape)):
        weights = ops.expand_dims(weights, -1)
    weights = ops.where(labels >= 0, weights, ops.where(labels == INVALID, math.nan, 0.0))
    return ops.maximum(labels, 0), weights


def crossentropies(labels: Tensor, y_pred: Tensor | TokenScores, from_logits: bool) -> Tensor:
    if from_logits:
        return -token_log_probs(labels, y_pred)
    return ops.sparse_categorical_crossentropy(labels, ops.cast(y_pred, "float32"))


def weighted_sum(values: Tensor, weights: Tensor) -> Tensor:
    # A model may put out anything at padding, and 0 * inf is NaN.
    return ops.sum(ops.where(ops.not_equal(weights, 0), values, 0.0) * weights)


def over_replicas(sums: Tensor) -> Tensor:
    """Adds up what each replica of `tf.distribute` has summed. On JAX a batch is whole anyway."""
    replica = tf.distribute.get_replica_context()
    is_alone = replica is None or replica.num_replicas_in_sync == 1
    return sums if is_alone else replica.all_reduce("SUM", sums)


def reduced(
    losses: Tensor,
    weights: Tensor,
    mean: bool = True,
    empty: Tensor = 0.0,
    plus: Tensor = 0.0,
    rows: Tensor | None = None,
) -> Tensor:
    """The weighted mean or sum, over all replicas together. A mean of nothing is `empty`.

    `plus` is a further term, which this function has reduced too. Keras logs a mean over rows:
    given the batch's `rows`, it logs one over the weights instead.
    """
    # A negative weight, as an advantage may be, must not turn the other targets' gradients round.
    total, weight = weighted_sum(losses, weights), ops.sum(ops.abs(weights))
    replica = tf.distribute.get_replica_context()
    if replica is None or replica.num_replicas_in_sync == 1:
        # A sum counts at any weight, and the comparison is there to depend on the batch.
        counts = ops.not_equal(weight, 0 if mean else -math.inf)
        loss = ops.divide_no_nan(total, weight) if mean else total
        logged = counts if rows is None else weight / ops.cast(rows, "float32")
        return _logged_if(logged, ops.where(counts, loss, empty) + plus)

    sums = over_replicas(tf.stop_gradient(tf.stack([total, weight])))
    divisor = sums[1] if mean else 1.0
    own_share = tf.math.divide_no_nan(total, divisor)
    equal_share = tf.where(divisor == 0, empty, sums[0] / divisor) / replica.num_replicas_in_sync
    # Gradients are summed, so each replica gives its own. Keras averages the reported values
    # by row count, which is only exact if all replicas report the same.
    return own_share + tf.stop_gradient(equal_share - own_share) + plus


def _logged_if(counts: Tensor, loss: Tensor) -> Tensor:
    """Gives the loss a Keras mask, without which a batch with no target would be logged as 0.

    The mask also makes Keras's count of rows wait for the batch. Otherwise the step that finds a
    dataset of unknown length empty is counted, and n batches report n / (n + 1) of their loss.
    """
    masking = keras.layers.Lambda(lambda x: x, mask=lambda *_: counts, dtype="float32", name="loss")
    return masking(loss)


@keras.saving.register_keras_serializable(package="keras_collators")
class MaskedCrossentropy(keras.losses.Loss):
    """Sparse cross-entropy, as the weighted mean over real targets, or 0 when there are none.

    A target is real if its label is not negative, its weight is not 0 and no Keras mask hides it.
    So `FitFormat`'s weights, labels of -100 and `Embedding(mask_zero=True)` all work. Keras's own
    loss divides by all positions, padding included. Under `tf.distribute` the mean is over the
    targets of all replicas together. Weights may be negative: it divides by their sizes.

    Args:
        from_logits: Whether the model puts out logits or probabilities.
        reduction: `"sum"` doesn't divide by the weights, for those of `kc.normalize_weights`.
            `"mean_with_sample_weight"` is the default, and when given also allows accumulation.
        name: The loss's name.

    >>> loss = kc.MaskedCrossentropy()
    >>> round(float(loss(np.array([[1, -100, -100]]), np.zeros((1, 3, 2)))), 4)  # log(2)
    0.6931

    On one TensorFlow device, with this loss as the only one, the loss that Keras logs leaves out a
    batch with no target. Elsewhere such a batch counts as 0.
    """

    def __init__(
        self,
        *,
        from_logits: bool = True,
        reduction: str | None = None,
        name: str = "masked_crossentropy",
    ) -> None:
        chosen = Arguments(self).choice("reduction", reduction or MEAN, (MEAN, "sum"))
        super().__init__(name=name, reduction=chosen, dtype="float32")
        self.has_default_reduction = reduction is None
        self.from_logits = from_logits
        self.scored_task = "causal_lm" if from_logits else None

    def scored_tokens(self, y_true: Tensor, sample_weight: Tensor | None) -> tuple[Tensor, Tensor]:
        """The token that this loss reads at each position, and whether it counts."""
        labels, weights = _labels_and_weights(y_true, sample_weight, rank=2)
        return labels, ops.not_equal(weights, 0)

    def __call__(
        self, y_true: Tensor, y_pred: Tensor, sample_weight: Tensor | None = None
    ) -> Tensor:
        labels, weights = real_targets(y_true, y_pred, sample_weight)
        return reduced(self.call(labels, y_pred), weights, mean=self.reduction != "sum")

    def call(self, y_true: Tensor, y_pred: Tensor) -> Tensor:
        return crossentropies(y_true, y_pred, self.from_logits)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, "from_logits": self.from_logits, "reduction": self.reduction}
