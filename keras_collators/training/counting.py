"""Rows that add nothing to the loss."""

from collections.abc import Mapping

import tensorflow as tf

from keras_collators.features.conversion import Feature
from keras_collators.features.table import Role, checked_roles
from keras_collators.keys import BRANCH_IDS
from keras_collators.ops.checks import require
from keras_collators.training import targets, tasks
from keras_collators.training.batches import Batch, Collated, to_tensors
from keras_collators.training.preference import sides


def count_targets(
    batch: Batch, task: str, *, features: Mapping[str, Role] | None = None
) -> tf.Tensor:
    """Counts the targets that each row adds to the loss.

    The first label of a causal row or document is no target, since nothing comes before it.

    Args:
        batch: A collator's output, with `labels`.
        task: One of `FitFormat`'s tasks.
        features: As for `FitFormat`.

    Returns:
        int32 `[rows]`.

    >>> batch = {"labels": [[7, 8, 9], [7, -100, -100]]}
    >>> kc.count_targets(batch, "causal_lm").numpy().tolist()
    [2, 0]
    """
    return _count("count_targets", to_tensors("count_targets", batch), task, features)


def _count(owner: str, batch: Batch, task: str, features: Mapping[str, Role] | None) -> tf.Tensor:
    tasks.check_task(owner, task)
    weights = targets.default_weights(Collated(owner, batch, checked_roles(owner, features)), task)
    counts = tf.add_n([tf.cast(each != 0, tf.int32) for each in weights])
    return tf.reduce_sum(counts, axis=list(range(1, counts.shape.rank)))


def drop_rows_without_targets(
    batch: Batch, task: str, *, features: Mapping[str, Role] | None = None
) -> dict[str, Feature]:
    """Removes the rows that add nothing to the loss, such as a prompt whose answer was cut off.

    Args:
        batch: A collator's output, with `labels`.
        task: One of `FitFormat`'s tasks. A pair in two rows loses both when either has no
            target.
        features: As for `FitFormat`.

    Returns:
        The same features with fewer rows, possibly none.

    >>> batch = {"labels": [[7, 8, 9], [7, -100, -100]], "id": [41, 42]}
    >>> kc.drop_rows_without_targets(batch, "causal_lm")["id"].numpy().tolist()
    [41]

    The number of rows may become 0. At a fixed width, `dataset.rebatch(n)` restores it, but not for
    pairs, whose order it would break.
    """
    owner = "drop_rows_without_targets"
    batch = to_tensors(owner, batch)
    keep = _count(owner, batch, task, features) > 0
    rows = examples = tf.size(keep)
    if task in tasks.PAIRED and BRANCH_IDS not in batch:
        examples = sides.count(owner, rows)
        keep = tf.tile(keep[:examples] & (keep[examples:] | (task == tasks.UNPAIRED)), [2])

    def kept(key: str, feature: Feature) -> Feature:
        if isinstance(feature, Mapping):
            return {name: kept(f"{key}.{name}", field) for name, field in feature.items()}
        if feature.shape.rank == 0:
            return feature
        ragged = isinstance(feature, tf.RaggedTensor)
        size = feature.nrows(tf.int32) if ragged else tf.shape(feature)[0]
        require(
            (size == rows) | (size == examples),
            f"{owner} got a feature {key!r} of {{}} rows beside {{}} rows of labels. For a "
            "PreferenceCollator's batch pass task='preference'. Flattened ones have no rows.",
            size,
            rows,
        )
        return tf.ragged.boolean_mask(feature, keep[:size])

    return {key: kept(key, feature) for key, feature in batch.items()}
