"""How `y` carries whole answers from `FitFormat` to a loss.

Keras hands a loss one tensor, so `y` is float32 `[rows, width, channels]`. Each kind of batch has
its own number of channels, by which a loss refuses a wrong one on every backend, and under XLA.
"""

from collections.abc import Mapping

import tensorflow as tf
from keras import ops

from keras_collators.training.backend import Tensor
from keras_collators.training.tasks import PREFERENCE, REWARD, ROLLOUTS, UNPAIRED

# The token to score; in which of a row's pairs or answers it lies; whether that is a pair's first.
TOKEN, SLOT, IS_FIRST = "token", "slot", "is first"
REFERENCE, OLD, ADVANTAGE = "reference", "old", "advantage"
IS_GOOD, IS_LAST, LEAST_MARGIN = "is good", "is last", "least margin"

_PAIR, _ROLLOUT = (TOKEN, IS_FIRST), (TOKEN, SLOT, ADVANTAGE)
# The first has two channels, and each later one has one more. Spare channels hold zeros.
_KINDS = [
    *((PREFERENCE, (*_PAIR, *more)) for more in ((), [REFERENCE], [SLOT], [SLOT, REFERENCE])),
    *((UNPAIRED, (*_PAIR, IS_GOOD, *more)) for more in ((), [REFERENCE], [SLOT])),
    (UNPAIRED, (*_PAIR, IS_GOOD, SLOT, REFERENCE)),
    *((REWARD, (*_PAIR, IS_LAST, LEAST_MARGIN, *more)) for more in ((), [SLOT])),
    *((ROLLOUTS, (*_ROLLOUT, *more)) for more in ((), [OLD], [REFERENCE], [OLD, REFERENCE])),
]


def stacked(task: str, values: Mapping[str, tf.Tensor]) -> tf.Tensor:
    """`y`, from the values `[rows, width]` of its channels."""
    kinds = [(own, set(names)) for own, names in _KINDS]
    at = kinds.index((task, set(values)))
    used = tf.stack([tf.cast(values[name], tf.float32) for name in _KINDS[at][1]], axis=-1)
    return tf.pad(used, [[0, 0], [0, 0], [0, at + 2 - len(values)]])


def task_of(y: Tensor) -> str | None:
    size = y.shape[-1] if len(y.shape) == 3 else 0
    return _KINDS[size - 2][0] if size in range(2, len(_KINDS) + 2) else None


def named(owner: str, task: str, y: Tensor, weights: Tensor | None) -> dict[str, Tensor]:
    """The channels of `y`, if it is of this task."""
    if len(y.shape) == 3 and y.shape[-1] is None:
        raise ValueError(
            f"{owner} got another kind of batch than this model's step has run on. Give all the "
            "same layout, and reference scores (kc.add_reference_log_probs) to all or to none."
        )
    if task_of(y) != task or weights is None:
        got = f"the y of {task_of(y)!r}" if task_of(y) else f"y of shape {y.shape}"
        raise ValueError(
            f"{owner} needs the y and weights of FitFormat({task!r}), and got {got}"
            f"{' and no weights' if weights is None else ''}. Map "
            f"FitFormat.for_model(model, {task!r}), and put metrics in `weighted_metrics`."
        )
    y = ops.cast(y, "float32")
    return {name: y[..., at] for at, name in enumerate(_KINDS[y.shape[-1] - 2][1])}
