"""Packing a stream of documents into batches of one shape."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_collators.data.arguments import check_count, check_dataset
from keras_collators.data.transforms.streams import batch_examples, mark_last, no_autograph
from keras_collators.ops import padding, rows

# Features of some documents: ragged for each token, dense for each document.
Documents = dict[str, Any]

_SOURCE = "_source_of_token"


def pack(
    dataset: tf.data.Dataset,
    collator: Any,
    batch_size: int,
    *,
    buffer_size: int = 1000,
    drop_remainder: bool = False,
) -> tf.data.Dataset:
    """Packs a stream of documents into `[batch_size, max_length]` batches.

    Documents are packed a buffer at a time. Those in a buffer's last row go into the next buffer,
    and rows left over from a batch into the next batch, so every token comes out once.

    Args:
        dataset: Documents, each a dict of features or ids alone; or batches of them, such as
            `from_arrow` gives, which is much faster.
        collator: A `PackingCollator` without `num_rows`. Its `pad_values` must name any feature
            that has one value for each document.
        batch_size: Rows in a batch.
        buffer_size: Documents packed together. With more, `"best_fit"` wastes less room.
        drop_remainder: Drops a last batch that is not full, instead of adding empty rows to it.

    Returns:
        A dataset of the collator's features. `collate` can mask it further.

    >>> documents = tf.data.Dataset.from_tensor_slices(tf.ragged.constant([[5, 6], [7, 8], [9]]))
    >>> collator = kc.PackingCollator(kc.TokenizerSpec(10, pad_token_id=0), max_length=3)
    >>> [batch["input_ids"].numpy().tolist() for batch in kc.data.pack(documents, collator, 3)]
    [[[5, 6, 9], [7, 8, 0], [0, 0, 0]]]
    """
    check_dataset("pack", dataset)
    check_count("pack", "batch_size", batch_size)
    check_count("pack", "buffer_size", buffer_size)
    if getattr(collator, "num_rows", 0) is not None:
        raise ValueError(
            "pack needs a PackingCollator without num_rows, since batch_size sets the rows. To "
            f"mask packed batches, give them to kc.data.collate. Got {collator!r}."
        )

    def pack_buffer(documents: Documents, is_last: tf.Tensor) -> tuple[Documents, Any]:
        ids = documents["input_ids"]
        packed = collator({**documents, _SOURCE: ids.with_values(tf.range(tf.size(ids.values)))})
        sources = packed.pop(_SOURCE)
        _refuse_unpacked(packed)
        done = tf.maximum(tf.shape(sources)[0] - tf.cast(~is_last, tf.int32), 0)
        held = _unpack(documents, sources[done:], packed["document_ids"][done:])
        return held, ({key: feature[:done] for key, feature in packed.items()}, is_last)

    @no_autograph
    def fill_last_batch(spare: tf.Tensor, element: tuple[Documents, tf.Tensor]) -> tuple:
        packed, is_last = element
        spare = (spare - tf.shape(packed["input_ids"])[0]) % batch_size
        count = tf.where(is_last & (not drop_remainder), spare, 0)
        return spare, {k: _add_rows(v, count, collator.pad_value(k)) for k, v in packed.items()}

    as_documents = no_autograph(lambda batch: _as_documents(batch, collator))
    buffers = _buffers(_as_batches(dataset, buffer_size).map(as_documents), buffer_size)
    return (
        _carry(buffers.prefetch(1), pack_buffer)
        .prefetch(1)
        .scan(0, fill_last_batch)
        .filter(no_autograph(lambda packed: tf.size(packed["input_ids"]) > 0))
        .rebatch(batch_size, drop_remainder=True)
        .prefetch(tf.data.AUTOTUNE)
    )


def _as_batches(dataset: tf.data.Dataset, size: int) -> tf.data.Dataset:
    spec = dataset.element_spec
    ids: Any = spec.get("input_ids") if isinstance(spec, Mapping) else spec
    if not hasattr(ids, "shape") or ids.shape.rank not in (1, 2):
        raise ValueError(
            "pack needs documents with input_ids of shape [tokens], or batches of them, got "
            f"{spec}. Tokenize the text first, or rename the feature."
        )
    return batch_examples(dataset, size, False) if ids.shape.rank == 1 else dataset


def _as_documents(batch: Any, collator: Any) -> Documents:
    """Makes dense rows ragged, so that the parts of documents can join them."""
    batch = dict(batch) if isinstance(batch, Mapping) else {"input_ids": batch}
    ids, spec = batch["input_ids"], collator.spec
    if isinstance(ids, tf.Tensor):
        if "attention_mask" not in batch and spec.pad_token_id != spec.eos_token_id:
            batch["attention_mask"] = padding.outside_run(
                ids == spec.pad_token_id, spec.padding_side
            )
        for key, value in batch.items():
            if value.shape.rank > 1 and value.shape[1] == ids.shape[1]:
                batch[key] = rows.as_ragged(value)
    return {
        key: value.with_row_splits_dtype(tf.int64) if isinstance(value, tf.RaggedTensor) else value
        for key, value in batch.items()
    }


def _buffers(batches: tf.data.Dataset, size: int) -> tf.data.Dataset:
    """Joins batches until they have `size` documents, and marks the last such buffer."""

    def is_ready(documents: Documents, is_last: tf.Tensor) -> tf.Tensor:
        return is_last | (documents["input_ids"].nrows() >= size)

    def step(documents: Documents, is_last: tf.Tensor) -> tuple[Documents, tuple]:
        nothing = _no_documents(batches.element_spec)
        held = tf.cond(is_ready(documents, is_last), lambda: nothing, lambda: documents)
        return held, (documents, is_last)

    return _carry(mark_last(batches), step).filter(is_ready)


def _carry(marked: tf.data.Dataset, step: Callable[..., tuple[Documents, Any]]) -> tf.data.Dataset:
    """Maps `step(documents, is_last)`, which returns documents to put ahead of the next ones."""

    def apart(documents: Documents) -> dict[str, tuple]:  # A scan's state cannot be ragged.
        return {
            key: (getattr(value, "flat_values", value), getattr(value, "nested_row_splits", ()))
            for key, value in documents.items()
        }

    @no_autograph
    def scan(state: dict[str, tuple], element: tuple[Documents, tf.Tensor]) -> tuple:
        new, is_last = element
        join = functools.partial(tf.RaggedTensor.from_nested_row_splits, validate=False)
        held, output = step({k: tf.concat([join(*state[k]), new[k]], 0) for k in new}, is_last)
        return apart(held), output

    return marked.scan(apart(_no_documents(marked.element_spec[0])), scan)


def _no_documents(specs: Mapping[str, Any]) -> Documents:
    def empty(spec: Any) -> Any:
        depth = getattr(spec, "ragged_rank", 0)
        values = tf.zeros([0, *(size or 0 for size in spec.shape[depth + 1 :])], spec.dtype)
        splits = [tf.zeros([1], tf.int64)] * depth
        return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)

    return {key: empty(spec) for key, spec in specs.items()}


def _unpack(documents: Documents, sources: tf.Tensor, document_ids: tf.Tensor) -> Documents:
    """The documents of one packed row, or of none, as they were before packing."""
    real = document_ids > 0
    places = tf.RaggedTensor.from_value_rowids(
        sources[real], tf.cast(document_ids[real] - 1, tf.int64), validate=False
    )
    first_tokens = tf.cast(tf.gather(places.values, places.row_starts()), tf.int64)
    owners = tf.searchsorted(documents["input_ids"].row_limits(), first_tokens, side="right")
    return {
        key: places.with_values(tf.gather(value.values, places.values))
        if isinstance(value, tf.RaggedTensor)
        else tf.gather(value, owners)
        for key, value in documents.items()
    }


def _refuse_unpacked(packed: dict[str, tf.Tensor]) -> None:
    for key, value in packed.items():
        if value.shape.rank < 2 or value.shape[1] != packed["input_ids"].shape[1]:
            filler = '""' if value.dtype == tf.string else "0"
            raise ValueError(
                f"pack: '{key}' has one value for each document, and a row holds several. "
                "Remove it, or put it on its tokens with "
                f"PackingCollator(pad_values={{'{key}': {filler}}})."
            )


def _add_rows(feature: tf.Tensor, count: tf.Tensor, value: Any) -> tf.Tensor:
    """Copies even if `count` is 0, since `rebatch` logs an error for each view that it gets."""
    filler = tf.zeros([], feature.dtype) if not value else tf.constant(value, feature.dtype)
    empty = tf.fill(tf.concat([[count], tf.shape(feature)[1:]], 0), filler)
    return tf.ensure_shape(tf.concat([feature, empty], 0), [None, *feature.shape[1:]])
