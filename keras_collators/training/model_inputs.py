"""Picks a model's inputs from a batch."""

from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from keras_collators.features import documents, table
from keras_collators.keys import (
    ATTENTION_MASK,
    BRANCH_IDS,
    DOCUMENT_IDS,
    INPUT_FEATURES,
    INPUT_IDS,
    OFFSETS,
    PIXEL_POSITION_IDS,
    PIXEL_VALUES,
    POSITION_IDS,
    PREFIX_MASK,
    TOKEN_IDS,
    TOKEN_TYPE_IDS,
    VISION_INDICES,
    VISION_MASK,
)
from keras_collators.ops import rows
from keras_collators.ops.checks import require
from keras_collators.training.batches import Collated
from keras_collators.training.targets import Target

_BOUNDARY_KEYS = {*documents.PACKED_KEYS, OFFSETS}
# The shape of a row of each input. None stands for the width of the ids.
Shapes = Mapping[str, Sequence[int | None]]


def find(batch: Collated, key: str) -> tf.Tensor:
    """The feature that a model calls `key`. One that the batch implies is made."""
    source = key if key in batch else _our_name(key)
    if source == DOCUMENT_IDS and source in batch and ATTENTION_MASK in batch:
        ids = batch.dense(source)
        # A packed model takes 0 for padding, so rows whose documents count from 0 move up by one.
        real = tf.cast(batch.aligned(ATTENTION_MASK, ids, "id"), tf.bool)
        from_zero = tf.reduce_any(real & (ids == 0), axis=-1, keepdims=True)
        return ids + tf.cast(real & from_zero, ids.dtype)
    if source in batch:
        return batch.dense(source)
    if source.endswith(TOKEN_TYPE_IDS):
        return tf.zeros_like(find(batch, source.replace(TOKEN_TYPE_IDS, INPUT_IDS)))
    if source in (ATTENTION_MASK, DOCUMENT_IDS) and (ids := batch.document_ids()) is not None:
        return ids if source == DOCUMENT_IDS else tf.sign(ids)
    if source == DOCUMENT_IDS and ATTENTION_MASK in batch:
        return tf.sign(tf.cast(batch.dense(ATTENTION_MASK), tf.int32))
    also = "" if source == key else f" (or {source!r})"
    fix = (
        "Give the collator a decoder_start_token_id."
        if source.startswith("decoder_")
        else "Add it, or name its source: FitFormat(task, keys={model_key: batch_key})."
    )
    raise ValueError(
        f"FitFormat: the model needs {key!r}{also}, and the batch has only {sorted(batch.batch)}. "
        f"{fix}"
    )


def spare(batch: Collated, taken: Collection[str]) -> set[str]:
    """The keys that a model of packed rows does without, and that this batch lacks."""
    keys = set() if BRANCH_IDS in batch else {BRANCH_IDS}
    is_text = VISION_MASK not in batch and PIXEL_VALUES not in batch
    if is_text and DOCUMENT_IDS in taken and VISION_INDICES not in taken:
        keys |= {VISION_MASK, PIXEL_VALUES, PIXEL_POSITION_IDS}
    return keys


def for_text(batch: Collated, keys: Collection[str], media: Shapes) -> dict[str, tf.Tensor]:
    """What a decoder takes beside rows of text: positions from 0, and no image or sound."""
    made = {}
    sound = [key for key in media if key.startswith(("audio_", INPUT_FEATURES))]
    sight = [key for key in media if key not in sound]
    for own, others in ((sight, [PIXEL_VALUES]), (sound, table.AUDIO_KEYS)):
        if own and not any(key in batch for key in (*own, *others)):
            height, width = (rows.size(find(batch, TOKEN_IDS), axis) for axis in (0, 1))
            for key in own:
                sizes = [width if size is None else size for size in media[key]]
                made[key] = tf.zeros([height, *sizes], tf.int32)
    if POSITION_IDS in keys and ATTENTION_MASK in batch and batch.document_ids() is None:
        real = tf.cast(batch.dense(ATTENTION_MASK), tf.bool)
        made[POSITION_IDS] = tf.maximum(rows.count_so_far(real) - 1, 0)
    return {key: value for key, value in made.items() if key not in batch}


def gather_masked(target: Target, max_predictions: int | None) -> tuple[tf.Tensor, Target]:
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
    return positions, Target(labels, weights)


def _our_name(key: str) -> str:
    """KerasHub's names may carry a prefix: `query_token_ids` is `query_input_ids`."""
    parts = key.split("_")
    for start in range(len(parts)):
        if name := table.KERAS_HUB_NAMES.get("_".join(parts[start:])):
            return "_".join([*parts[:start], name])
    return key


def check_branches(batch: Collated, taken: Collection[str]) -> None:
    if BRANCH_IDS in batch and BRANCH_IDS not in taken:
        raise ValueError(
            "FitFormat got rows in which answers share a prompt, and a model that doesn't take "
            "'branch_ids', so that one answer would read another. Use FitFormat.for_model with "
            "kc.PackedCausalLM(model) or kc.RewardModel, or give the collator share_prompt=False."
        )


def check_boundaries(batch: Collated, taken: Collection[str], task: str) -> None:
    """Refuses a batch whose attention pattern the features `taken` don't tell the model."""
    takes = f"the model takes {list(taken)}" if taken else "`keys` doesn't say what the model takes"
    if PREFIX_MASK in batch and PREFIX_MASK not in taken:
        raise ValueError(
            f"FitFormat got a prefix LM's batch, but {takes}, so it may read the prefix one way "
            "only. Give it the input 'prefix_mask', for document_attention_mask, or pass "
            "ignore_boundaries=True."
        )
    if _BOUNDARY_KEYS.intersection(taken):
        return
    message = (
        f"FitFormat got a packed or flattened batch, but {takes}, so documents may attend to each "
        "other. Use FitFormat.for_model with a model that takes 'document_ids', such as "
        "PackedCausalLM, or name that input in `keys`, or pass ignore_boundaries=True."
    )
    if documents.are_marked(batch.batch):
        raise ValueError(message)
    # transformers' models find the boundaries in restarting positions.
    if task == "causal_lm" and POSITION_IDS not in taken:
        ids = batch.document_ids()
        if ids is not None:
            before = rows.previous(ids, 0)
            require(tf.reduce_all((ids == before) | (ids == 0) | (before == 0)), message)
