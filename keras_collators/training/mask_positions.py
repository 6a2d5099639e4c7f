"""The targets of a masked LM, gathered for a head that scores only them."""

import tensorflow as tf

from keras_collators.ops import rows
from keras_collators.ops.checks import require
from keras_collators.training.targets import Target


def gather(target: Target, max_predictions: int | None) -> tuple[tf.Tensor, Target]:
    """Returns the targets' positions, and the labels and weights there. Unused slots hold 0.

    weights    0 1 0 1
    slot       . 0 . 1
    positions  1 3 0 0
    """
    slots = max_predictions or rows.size(target.labels, 1)
    is_target = target.weights != 0
    counts = rows.count(is_target)
    if max_predictions:
        require(
            tf.reduce_all(counts <= slots),
            f"FitFormat got a row with {{}} targets, and max_predictions={slots}. Raise it, or "
            "give MaskedLMCollator the same max_predictions.",
            tf.reduce_max(counts),
        )
    so_far = rows.count_so_far(is_target)
    slot = tf.where(is_target & (so_far <= slots), so_far - 1, -1)
    columns = tf.zeros_like(slot) + rows.columns(slot)
    positions, labels, weights = (rows.scatter(each, slot, slots) for each in (columns, *target))
    return positions, Target(labels, tf.where(counts <= slots, weights, float("nan")))
