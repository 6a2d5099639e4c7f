"""The rows of a batch as Python lists, sorted by what each feature is."""

import dataclasses
import itertools
from collections.abc import Mapping
from typing import Any

import tensorflow as tf

from keras_collators.features import conversion, documents, roles, table
from keras_collators.features.conversion import Feature
from keras_collators.features.table import Role
from keras_collators.keys import (
    ADVANTAGES,
    ATTENTION_MASK,
    BRANCH_IDS,
    COMPLETION_MASK,
    DECODER_ATTENTION_MASK,
    DECODER_INPUT_IDS,
    DOCUMENT_IDS,
    INPUT_IDS,
    KL_MASK,
    LABEL,
    OFFSETS,
    POSITION_IDS,
    PREFIX_MASK,
    SEQ_IDX,
    VISION_MASK,
)
from keras_collators.training.batches import Batch
from keras_collators.training.targets import SPAN_KEYS

_DECODER_KEYS = (DECODER_INPUT_IDS, DECODER_ATTENTION_MASK)
_SHOWN = (
    *(*table.LABEL_KEYS, *documents.PACKED_KEYS, *SPAN_KEYS, *table.AUDIO_KEYS),
    *(POSITION_IDS, OFFSETS, PREFIX_MASK, COMPLETION_MASK, VISION_MASK, *table.ANSWER_MARKS),
)


@dataclasses.dataclass
class ShownText:
    """One sequence of tokens, with a value of each list for each token."""

    ids: list[int]
    real: list[int]
    labels: list[Any] | None = None
    documents: list[int] | None = None
    prefix: list[int] | None = None
    span: list[int] | None = None
    # The number of each image's placeholders, by the column of its first.
    images: dict[int, int] = dataclasses.field(default_factory=dict)
    # What to say of each answer, by the column at which it begins.
    answers: dict[int, str] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass
class ShownRow:
    """An example or a packed row. Its own `input_ids` are the text with the empty name."""

    texts: dict[str, ShownText]
    signals: dict[str, list[int]]
    classes: list[Any] | None = None
    decoder_labels: list[Any] | None = None
    decoder_ids: list[int] | None = None
    decoder_mask: list[int] | None = None


def read_rows(
    batch: Batch, features: Mapping[str, Role], limit: int | None
) -> tuple[list[ShownRow], int]:
    """The first rows, and the number of all."""
    keys = list(batch) if isinstance(batch, Mapping) else []
    texts = [key for key in keys if key.endswith(INPUT_IDS) and key not in _DECODER_KEYS]
    sources = texts + [key for key in table.AUDIO_KEYS if key in keys]
    if not sources:
        got = sorted(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise ValueError(
            f"show needs a dict with 'input_ids', and got {got}. Pass one batch from a collator, "
            "before FitFormat."
        )
    tensors = {
        key: conversion.to_tensor(key, batch[key], ragged_rank=0)
        for key in keys
        if key in _SHOWN or key.endswith((INPUT_IDS, ATTENTION_MASK))
    }
    if tensors[sources[0]].shape.rank < 2:
        raise ValueError("show needs a batch, and got a single example. Batch the examples first.")
    height = tensors[sources[0]].shape[0]
    if (ids := _document_ids(tensors)) is not None:
        tensors[DOCUMENT_IDS] = ids
    return [_row(tensors, texts, features, index) for index in range(height)[:limit]], height


def _document_ids(batch: dict[str, Feature]) -> Feature | None:
    ids = batch.get(INPUT_IDS)
    if ids is None or ids.shape.rank != 2 or DOCUMENT_IDS in batch:
        return None
    dense = {
        key: value.to_tensor() if isinstance(value, tf.RaggedTensor) else value
        for key, value in batch.items()
        if key in (INPUT_IDS, ATTENTION_MASK, POSITION_IDS, SEQ_IDX)
    }
    if isinstance(ids, tf.RaggedTensor):
        dense.setdefault(ATTENTION_MASK, tf.ones_like(ids).to_tensor())
    found = documents.document_ids({**batch, **dense})
    if found is None:
        return None
    rows = [row[: len(each)] for row, each in zip(_lists(found), _lists(ids), strict=True)]
    # Positions that never restart mark nothing.
    return tf.ragged.constant(rows) if any(len(set(row) - {0}) > 1 for row in rows) else None


def _row(
    batch: dict[str, Feature], texts: list[str], features: Mapping[str, Role], index: int
) -> ShownRow:
    def get(key: str) -> Any:
        return _lists(batch[key][index]) if key in batch else None

    row = ShownRow(
        {}, {key: list(batch[key][index].shape) for key in table.AUDIO_KEYS if key in batch}
    )
    for source in texts:
        prefix = source.removesuffix(INPUT_IDS)
        ids, name = get(source), prefix.rstrip("_")
        real = get(f"{prefix}{ATTENTION_MASK}") or get(f"{prefix}{DOCUMENT_IDS}")
        if batch[source].shape.rank == 2:
            row.texts[name] = ShownText(ids, real or [1] * len(ids))
            continue
        for i, each in enumerate(ids):
            row.texts[f"{name or 'choice'} {i}"] = ShownText(
                each, real[i] if real else [1] * len(each)
            )
    if own := row.texts.get(""):
        own.documents, own.prefix = get(DOCUMENT_IDS), get(PREFIX_MASK)
        own.images = _runs(get(VISION_MASK) or [])
        if COMPLETION_MASK in batch and not batch.keys().isdisjoint(table.ANSWER_MARKS):
            own.answers = _answers(batch, index)
        if all(key in batch and batch[key].shape.rank == 1 for key in SPAN_KEYS):
            own.span = [get(key) for key in SPAN_KEYS]

    key = table.label_key(batch)
    if key is None:
        return row
    if batch[key].shape[0] != batch[(texts or list(row.signals))[0]].shape[0]:
        row.classes = _lists(batch[key])  # Flattened, with a label for each document.
        return row
    labels, role = get(key), roles.role_of(key, batch, features)
    if role == "example" or not isinstance(labels, list):
        row.classes = labels if isinstance(labels, list) else [labels]
    elif own and role != "target" and len(labels) == len(own.ids):
        own.labels = labels
    else:
        row.decoder_labels = labels
        row.decoder_ids, row.decoder_mask = map(get, _DECODER_KEYS)
    return row


def _runs(flags: list[int]) -> dict[int, int]:
    groups = itertools.groupby(range(len(flags)), lambda at: bool(flags[at]))
    return {run[0]: len(run) for run in (list(own) for flag, own in groups if flag)}


def _answers(batch: dict[str, Feature], index: int) -> dict[int, str]:
    keys = (COMPLETION_MASK, *table.ANSWER_MARKS)
    row = {key: _lists(batch[key][index]) for key in keys if key in batch}
    numbers, found = row.get(BRANCH_IDS, row[COMPLETION_MASK]), {}
    for at, number in enumerate(numbers):
        if not number or (at and number == numbers[at - 1]):
            continue
        if ADVANTAGES in row:
            found[at] = f"advantage {row[ADVANTAGES][at]:+.2f}"
        elif KL_MASK not in row:
            found[at] = "chosen" if number == 1 else "rejected"
        elif row[KL_MASK][at]:
            found[at] = "mismatched"
        else:
            label = _lists(batch[LABEL][index])
            found[at] = "good" if (label[at] if isinstance(label, list) else label) else "bad"
    return found


def _lists(feature: Feature) -> Any:
    return feature.to_list() if isinstance(feature, tf.RaggedTensor) else feature.numpy().tolist()
