"""Packing a stream of documents into batches of one shape."""

import copy
import functools
from collections.abc import Callable, Mapping
from typing import Any

import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.data import quick
from keras_collators.data.protocols import Packing
from keras_collators.data.provenance import Noted
from keras_collators.data.transforms.streams import (
    as_element,
    batch_examples,
    check_dataset,
    mark_last,
    named,
    no_autograph,
    too_short,
)
from keras_collators.features import roles, structs, table
from keras_collators.keys import INPUT_IDS, LABELS, VISION_MASK
from keras_collators.ops import checks, prompts, rows
from keras_collators.ops.image_spans import ImageSpans

# Features of some documents: ragged for each token, dense for each document.
Documents = dict[str, Any]


def pack(
    dataset: tf.data.Dataset,
    collator: Packing,
    batch_size: int,
    *,
    buffer_size: int = 1000,
    drop_remainder: bool = False,
) -> tf.data.Dataset:
    """Packs a stream of documents into `[batch_size, max_length]` batches.

    Documents are packed a buffer at a time. Those in a buffer's last row go into the next buffer,
    and rows left over from a batch into the next batch, so nothing is lost between them.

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
    check = Arguments("pack")
    batch_size = check.integer("batch_size", batch_size)
    buffer_size = check.integer("buffer_size", buffer_size)
    if not isinstance(collator, Packing) or collator.num_rows is not None:
        raise ValueError(
            "pack needs a PackingCollator without num_rows, since batch_size sets the rows. To "
            f"mask packed batches, give them to kc.data.collate. Got {collator!r}."
        )
    given = roles.Declarations()

    @no_autograph
    def as_documents(*parts: Any) -> Documents:
        documents = collator.documents(named(as_element(parts)), given)
        return tf.nest.map_structure(_with_wide_splits, documents)

    def pack_buffer(documents: Documents, is_last: tf.Tensor) -> tuple[Documents, Any]:
        ids, declared = documents[INPUT_IDS], copy.copy(given)
        numbers = ids.with_values(tf.range(tf.size(ids.values)))
        packed = collator({**documents, table.PACKED_SOURCE: numbers}, declared=declared)
        sources = packed.pop(table.PACKED_SOURCE)
        _refuse_unpacked(packed, declared)
        done = tf.maximum(tf.shape(sources)[0] - tf.cast(~is_last, tf.int32), 0)
        flat, _ = structs.flatten(packed)
        last_row = {key: packed[key][done:] for key in prompts.MARK_KEYS if key in packed}
        last_row |= {key: flat[key][done:] for key in _media(documents, given)}
        held = _unpack(documents, given, sources[done:], last_row)
        return held, (tf.nest.map_structure(lambda feature: feature[:done], packed), is_last)

    def fill_last_batch(spare: tf.Tensor, element: tuple[Documents, tf.Tensor]) -> tuple:
        (packed, paths), is_last = structs.flatten(element[0]), element[1]
        spare -= tf.shape(packed[INPUT_IDS])[0]
        # Until the first batch is full, the count stays above `batch_size`.
        none_full = spare > batch_size
        spare = tf.where(none_full, spare, spare % batch_size)
        if drop_remainder:
            checks.require(~(is_last & none_full), too_short("pack"))
        count = tf.where(is_last & (not drop_remainder), spare % batch_size, 0)
        fills = {
            k: collator.pad_value(k) or collator.pad_value(paths.get(k, [k])[0]) for k in packed
        }
        return spare, structs.nest(
            {k: _add_rows(v, count, fills[k]) for k, v in packed.items()}, paths
        )

    buffers = _buffers(_as_batches(dataset, buffer_size).map(as_documents), buffer_size)
    filled = quick.scan(
        _carry(buffers.prefetch(1), pack_buffer).prefetch(1), 2 * batch_size, fill_last_batch
    )
    filled = quick.filter(filled, lambda packed: tf.size(packed[INPUT_IDS]) > 0)
    batches = filled.rebatch(batch_size, drop_remainder=True).prefetch(tf.data.AUTOTUNE)
    sizes = {"batch_size": batch_size, "buffer_size": buffer_size}
    return Noted(batches, "pack", dataset, [collator], **sizes, drop_remainder=drop_remainder)


def _as_batches(dataset: tf.data.Dataset, size: int) -> tf.data.Dataset:
    spec = named(dataset.element_spec)
    ids: Any = spec.get(INPUT_IDS) if isinstance(spec, Mapping) else spec
    if not hasattr(ids, "shape") or ids.shape.rank not in (1, 2):
        raise ValueError(
            "pack needs documents with input_ids of shape [tokens], or batches of them, got "
            f"{spec}. Tokenize the text first, or rename the feature."
        )
    return batch_examples(dataset, size, False) if ids.shape.rank == 1 else dataset


def _with_wide_splits(feature: rows.Feature) -> rows.Feature:
    is_ragged = isinstance(feature, tf.RaggedTensor)
    return feature.with_row_splits_dtype(tf.int64) if is_ragged else feature


def _buffers(batches: tf.data.Dataset, size: int) -> tf.data.Dataset:
    """Joins batches until they have `size` documents, and marks the last such buffer."""

    def is_ready(documents: Documents, is_last: tf.Tensor) -> tf.Tensor:
        return is_last | (documents[INPUT_IDS].nrows() >= size)

    def step(documents: Documents, is_last: tf.Tensor) -> tuple[Documents, tuple]:
        nothing = _no_documents(batches.element_spec)
        held = tf.cond(is_ready(documents, is_last), lambda: nothing, lambda: documents)
        return held, (documents, is_last)

    return quick.filter(_carry(mark_last(batches), step), lambda buffer: is_ready(*buffer))


def _carry(marked: tf.data.Dataset, step: Callable[..., tuple[Documents, Any]]) -> tf.data.Dataset:
    """Maps `step(documents, is_last)`, which returns documents to put ahead of the next ones."""

    def apart(documents: Documents) -> dict[str, tuple]:  # A scan's state cannot be ragged.
        return {
            key: (getattr(value, "flat_values", value), getattr(value, "nested_row_splits", ()))
            for key, value in structs.flatten(documents)[0].items()
        }

    def scan(state: dict[str, tuple], element: tuple[Documents, tf.Tensor]) -> tuple:
        (new, paths), is_last = structs.flatten(element[0]), element[1]
        join = functools.partial(tf.RaggedTensor.from_nested_row_splits, validate=False)
        joined = {key: tf.concat([join(*state[key]), new[key]], 0) for key in new}
        held, output = step(structs.nest(joined, paths), is_last)
        return apart(held), output

    return quick.scan(marked, apart(_no_documents(marked.element_spec[0])), scan)


def _no_documents(specs: Mapping[str, Any]) -> Documents:
    def empty(spec: Any) -> Any:
        depth = getattr(spec, "ragged_rank", 0)
        values = tf.zeros([0, *(size or 0 for size in spec.shape[depth + 1 :])], spec.dtype)
        splits = [tf.zeros([1], tf.int64)] * depth
        return tf.RaggedTensor.from_nested_row_splits(values, splits, validate=False)

    return tf.nest.map_structure(empty, specs)


def _unpack(
    documents: Documents, declared: roles.Declarations, sources: tf.Tensor, marks: Documents
) -> Documents:
    """The documents of one packed row, or of none, as they were before packing.

    Their `marks` come from that row, so that context which a part repeats stays untrained. So do
    their images.
    """
    tokens = tf.cast(sources[sources >= 0], tf.int64)
    owner = tf.searchsorted(documents[INPUT_IDS].row_limits(), tokens, side="right")
    firsts = tf.where(tf.not_equal(owner, rows.previous(owner, -1)))[:, 0]
    places = tf.RaggedTensor.from_row_starts(tokens, firsts, validate=False)
    features, paths = structs.flatten(documents)
    held, label_key = {}, table.label_key(features)
    media = _media(documents, declared)
    for key, value in features.items():
        if key in media:
            mask = places.with_values(tf.gather(features[VISION_MASK].values, tokens))
            counts = tf.cast(ImageSpans(mask).counts(), tf.int64)
            images = rows.flat(marks[key])[: tf.reduce_sum(counts)]
            held[key] = tf.RaggedTensor.from_row_lengths(images, counts, validate=False)
        elif roles.role_of(key, features, declared.features) != "token":
            held[key] = tf.gather(value, tf.gather(owner, firsts))
        elif (mark := marks.get(LABELS if key == label_key else key)) is not None:
            held[key] = places.with_values(tf.cast(mark[sources >= 0], value.dtype))
        else:
            held[key] = places.with_values(tf.gather(value.values, tokens))
    return structs.nest(held, paths)


def _media(documents: Documents, declared: roles.Declarations) -> list[str]:
    features, _ = structs.flatten(documents)
    return [key for key in features if roles.role_of(key, features, declared.features) == "media"]


def _refuse_unpacked(packed: Documents, declared: roles.Declarations) -> None:
    features, _ = structs.flatten(packed)
    for key, value in features.items():
        if roles.role_of(key, features, declared.features) not in ("token", "media"):
            filler = '""' if value.dtype == tf.string else "0"
            raise ValueError(
                f"pack: '{key}' has one value for each document, and a row holds several. "
                "Remove it, or put it on its tokens with "
                f"PackingCollator(pad_values={{'{key}': {filler}}}). If it has a value for each "
                f"token, pass features={{'{key}': 'token'}}."
            )


def _add_rows(feature: tf.Tensor, count: tf.Tensor, value: Any) -> tf.Tensor:
    """Copies even if `count` is 0, since `rebatch` logs an error for each view that it gets."""
    filler = tf.zeros([], feature.dtype) if not value else tf.constant(value, feature.dtype)
    empty = tf.fill(tf.concat([[count], tf.shape(feature)[1:]], 0), filler)
    return tf.ensure_shape(tf.concat([feature, empty], 0), [None, *feature.shape[1:]])
