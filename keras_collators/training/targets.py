"""Which labels of a batch count, and how much."""

from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_collators.features.conversion import to_tensor
from keras_collators.ops.checks import require
from keras_collators.ops.labels import IGNORED

TASKS = ("masked_lm", "causal_lm", "seq2seq", "token_classification", "classification")

Batch = Mapping[str, Any]


def check_task(owner: str, task: str, known: tuple[str, ...] = TASKS) -> None:
    if task not in known:
        raise ValueError(f"{owner} got task={task!r}. Use one of: {', '.join(known)}.")


def to_tensors(owner: str, batch: Batch) -> dict[str, Any]:
    """Converts a collated batch, whose nested lists are dense unlike a collator's input."""
    if not isinstance(batch, Mapping):
        raise ValueError(
            f"{owner} takes the dict that a collator returns, and got a {type(batch).__name__}."
        )
    features = {key: to_tensor(key, feature, ragged_rank=0) for key, feature in batch.items()}
    return tf.nest.map_structure(tf.convert_to_tensor, features, expand_composites=True)


def dense_feature(owner: str, batch: Batch, key: str) -> tf.Tensor:
    if key not in batch:
        raise ValueError(
            f"{owner} needs the feature {key!r}, and the batch has only {sorted(batch)}. "
            "Use a collator that adds it, or add it to the examples."
        )
    if isinstance(batch[key], tf.RaggedTensor):
        raise ValueError(f"{owner} got a ragged {key!r}. Run a collator on the batch first.")
    return batch[key]


def labels_and_weights(
    owner: str, batch: Batch, task: str, ignore_boundaries: bool = False
) -> tuple[tf.Tensor, tf.Tensor]:
    """Returns what the model should predict at each output, and float32 weights (0: no target)."""
    labels = dense_feature(owner, batch, "labels")
    per_example = task == "classification"
    rank = 1 if per_example else 2
    if labels.shape.rank < rank:
        raise ValueError(
            f"{owner} with task={task!r} needs a batch of 'labels' for each "
            f"{'example' if per_example else 'token'}, and got shape {labels.shape}. "
            "Check the task, and batch the examples."
        )
    # A score or a per-example label may be negative on purpose; a token's class may not.
    signed = per_example or labels.dtype.is_floating
    ignored = tf.cast(labels, tf.float32) == IGNORED if signed else tf.cast(labels, tf.int64) < 0
    trailing = list(range(rank, labels.shape.rank))
    counts = ~tf.reduce_any(ignored, axis=trailing)
    if per_example and trailing:
        require(
            tf.reduce_all(counts | tf.reduce_all(ignored, axis=trailing)),
            f"{owner} with task='classification' got an example with only some labels of -100, "
            "and would drop it whole. For a label on each token, use 'token_classification'.",
        )

    if not per_example:
        real = _real_positions(owner, batch, task, counts)
        counts &= real
        if task == "causal_lm":
            counts &= _shift_right(real)
        if task == "causal_lm" and "document_ids" in batch and not ignore_boundaries:
            documents = _aligned(owner, batch, "document_ids", counts)
            counts &= documents == _shift_right(documents)
    weights = tf.cast(counts, tf.float32)
    if "loss_weights" in batch:
        scale = tf.cast(_aligned(owner, batch, "loss_weights", counts), tf.float32)
        weights = tf.where(counts, scale, 0.0)

    labels = tf.where(counts[(..., *[tf.newaxis] * len(trailing))], labels, tf.zeros_like(labels))
    if task == "causal_lm":
        return _shift_left(labels), _shift_left(weights)
    return labels, weights


def _real_positions(owner: str, batch: Batch, task: str, like: tf.Tensor) -> tf.Tensor:
    if task == "seq2seq":
        masks = ["decoder_attention_mask"]
    else:
        masks = ["attention_mask", "document_ids"]
        if "input_ids" in batch:
            _aligned(owner, batch, "input_ids", like)
    for key in masks:
        if key in batch:
            return tf.cast(_aligned(owner, batch, key, like), tf.bool)
    return tf.ones_like(like)


def _aligned(owner: str, batch: Batch, key: str, like: tf.Tensor) -> tf.Tensor:
    """Returns a feature that has one value for each label, so that nothing broadcasts."""
    feature = dense_feature(owner, batch, key)
    message = (
        f"{owner} needs one value of {key!r} for each label, and got shape {{}} beside labels of "
        "shape {}. Check that the task is the collator's."
    )
    if not feature.shape.is_compatible_with(like.shape):
        raise ValueError(message.format(feature.shape, like.shape))
    shapes = tf.shape(feature), tf.shape(like)
    require(tf.reduce_all(shapes[0] == shapes[1]), message, *shapes)
    return feature


def _shift_right(values: tf.Tensor) -> tf.Tensor:
    return tf.pad(values, [[0, 0], [1, 0]])[:, :-1]


def _shift_left(values: tf.Tensor) -> tf.Tensor:
    return tf.pad(values, [[0, 0], [0, 1]] + [[0, 0]] * (values.shape.rank - 2))[:, 1:]


def count_targets(batch: Batch, task: str) -> tf.Tensor:
    """Counts the targets that each row adds to the loss.

    The first label of a causal row or document is no target, since nothing comes before it.

    Args:
        batch: A collator's output, with `labels`.
        task: One of `FitFormat`'s tasks, or `"preference"`, which counts as `"causal_lm"` does.

    Returns:
        int32 `[rows]`.

    >>> batch = {"labels": [[7, 8, 9], [7, -100, -100]]}
    >>> kc.count_targets(batch, "causal_lm").numpy().tolist()
    [2, 0]
    """
    return _count("count_targets", to_tensors("count_targets", batch), task)


def _count(owner: str, batch: Batch, task: str) -> tf.Tensor:
    check_task(owner, task, (*TASKS, "preference"))
    _, weights = labels_and_weights(owner, batch, "causal_lm" if task == "preference" else task)
    return tf.reduce_sum(tf.cast(weights != 0, tf.int32), axis=list(range(1, weights.shape.rank)))


def drop_rows_without_targets(batch: Batch, task: str) -> dict[str, Any]:
    """Removes the rows that add nothing to the loss, such as a prompt whose answer was cut off.

    Args:
        batch: A collator's output, with `labels`.
        task: One of `FitFormat`'s tasks, or `"preference"` for a `PreferenceCollator` batch, which
            loses both rows of a pair when either has no target.

    Returns:
        The same features with fewer rows, possibly none.

    >>> batch = {"labels": [[7, 8, 9], [7, -100, -100]], "id": [41, 42]}
    >>> kc.drop_rows_without_targets(batch, "causal_lm")["id"].numpy().tolist()
    [41]
    """
    owner = "drop_rows_without_targets"
    batch = to_tensors(owner, batch)
    keep = _count(owner, batch, task) > 0
    rows = examples = tf.size(keep)
    if task == "preference":
        require(
            rows % 2 == 0,
            f"{owner} with task='preference' needs chosen rows and as many rejected ones, and got "
            "{} rows. Pass a PreferenceCollator's batch.",
            rows,
        )
        examples = rows // 2
        keep = tf.tile(keep[:examples] & keep[examples:], [2])

    def kept(key: str, feature: Any) -> Any:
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
