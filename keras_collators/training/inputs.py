"""Picks a model's inputs from a batch."""

from collections.abc import Collection

import tensorflow as tf

from keras_collators.features import documents, table
from keras_collators.ops import rows
from keras_collators.ops.checks import require, warn
from keras_collators.training.batches import Collated

_BOUNDARY_KEYS = {*documents.PACKED_KEYS, "offsets"}


def find(batch: Collated, key: str) -> tf.Tensor:
    """The feature that a model calls `key`. One that the batch implies is made."""
    source = key if key in batch else _our_name(key)
    if source == "document_ids" and source in batch and "attention_mask" in batch:
        ids = batch.dense(source)
        warn(
            tf.reduce_any(
                (ids == 0) & tf.cast(batch.aligned("attention_mask", ids, "id"), tf.bool)
            ),
            "FitFormat got real tokens with 'document_ids' of 0, which a packed model takes for "
            "padding. Number the documents from 1.",
        )
    if source in batch:
        return batch.dense(source)
    if source.endswith("token_type_ids"):
        return tf.zeros_like(find(batch, source.replace("token_type_ids", "input_ids")))
    if source in ("attention_mask", "document_ids") and (ids := batch.document_ids()) is not None:
        return ids if source == "document_ids" else tf.sign(ids)
    if source == "document_ids" and "attention_mask" in batch:
        return tf.sign(tf.cast(batch.dense("attention_mask"), tf.int32))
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


def _our_name(key: str) -> str:
    """KerasHub's names may carry a prefix: `query_token_ids` is `query_input_ids`."""
    parts = key.split("_")
    for start in range(len(parts)):
        if name := table.KERAS_HUB_NAMES.get("_".join(parts[start:])):
            return "_".join([*parts[:start], name])
    return key


def check_boundaries(batch: Collated, taken: Collection[str], task: str) -> None:
    """Refuses a batch whose attention pattern the features `taken` don't tell the model."""
    if "prefix_mask" in batch and "prefix_mask" not in taken:
        raise ValueError(
            f"FitFormat got a prefix LM's batch, but the model takes {list(taken)} and so would "
            "read the prefix one way only. Give it the input 'prefix_mask', for "
            "document_attention_mask, or pass ignore_boundaries=True."
        )
    if _BOUNDARY_KEYS.intersection(taken):
        return
    message = (
        f"FitFormat got a packed or flattened batch, but the model takes {list(taken)} and so "
        "would let documents attend to each other. Use a model that takes 'document_ids', such "
        "as PackedCausalLM, or pass ignore_boundaries=True."
    )
    if documents.are_marked(batch.batch):
        raise ValueError(message)
    # transformers' models find the boundaries in restarting positions.
    if task == "causal_lm" and "position_ids" not in taken:
        ids = batch.document_ids()
        if ids is not None:
            before = rows.previous(ids, 0)
            require(tf.reduce_all((ids == before) | (ids == 0) | (before == 0)), message)
