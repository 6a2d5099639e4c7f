"""Where the documents of a row begin, however the batch marks that."""

from collections.abc import Mapping

import tensorflow as tf

from keras_collators.keys import (
    ATTENTION_MASK,
    CU_SEQ_LENS_K,
    CU_SEQ_LENS_Q,
    DOCUMENT_IDS,
    INPUT_IDS,
    LABELS,
    OFFSETS,
    POSITION_IDS,
    SEQ_IDX,
    SEQ_LENGTHS,
)
from keras_collators.ops import checks, padding, rows
from keras_collators.ops.rows import Feature

# A batch with one of these has several documents in a row. `position_ids` may or may not restart.
PACKED_KEYS = (DOCUMENT_IDS, SEQ_IDX, SEQ_LENGTHS, CU_SEQ_LENS_Q, CU_SEQ_LENS_K)


def document_ids(batch: Mapping[str, Feature]) -> tf.Tensor | None:
    """Each cell's document in a padded batch, and 0 at padding. None if nothing marks any.

    Neighbours are in one document if their numbers are equal.
    """
    if DOCUMENT_IDS in batch:
        return batch[DOCUMENT_IDS]
    if SEQ_IDX in batch:
        return batch[SEQ_IDX] + 1
    like = next((batch[key] for key in (ATTENTION_MASK, INPUT_IDS, LABELS) if key in batch), None)
    if like is None or like.shape.rank != 2:
        return None
    real = tf.not_equal(like, 0) if ATTENTION_MASK in batch else tf.ones_like(like, tf.bool)
    if (lengths := listed_lengths(batch)) is not None:
        inside = rows.as_ragged(padding.between_ends(real))
        return tf.reshape(from_lengths(lengths, inside).values, tf.shape(real))
    if POSITION_IDS in batch and batch[POSITION_IDS].shape.rank == 2:
        positions = tf.where(real, tf.cast(batch[POSITION_IDS], tf.int32), tf.int32.max)
        return tf.where(real, rows.count_so_far(counts_anew(positions)) + 1, 0)
    return None


def are_marked(batch: Mapping[str, Feature]) -> bool:
    """Whether a feature is there to say where documents begin."""
    return (
        DOCUMENT_IDS in batch
        or SEQ_IDX in batch
        or (SEQ_LENGTHS in batch and batch[SEQ_LENGTHS].shape.rank == 2)
        or any(name in batch for name in (CU_SEQ_LENS_Q, CU_SEQ_LENS_K))
        or has_flat_offsets(batch)
    )


def counts_anew(position_ids: Feature) -> tf.Tensor:
    """Flags the tokens at which positions begin: those with the lowest of their row.

    The flags of ragged rows come in one list.
    """
    positions = tf.cast(position_ids, tf.int32)
    if not isinstance(positions, tf.RaggedTensor):
        return tf.equal(positions, tf.reduce_min(positions, axis=1, keepdims=True))
    row, _ = rows.locate(rows.splits(positions), rows.size(positions.values, 0))
    lowest = tf.math.unsorted_segment_min(positions.values, row, rows.size(positions.row_splits, 0))
    return tf.equal(positions.values, tf.gather(lowest, row))


def restarts(tokens: rows.Rows) -> tf.Tensor:
    """Flags the tokens of ragged rows at which `position_ids` begin, be it in a row or with it."""
    positions = tokens[POSITION_IDS]
    if ATTENTION_MASK in tokens:  # A masked token among real ones has the position 0.
        real = tf.cast(tokens[ATTENTION_MASK].values, tf.bool)
        values = tf.where(real, tf.cast(positions.values, tf.int32), tf.int32.max)
        return rows.firsts(positions) | (counts_anew(positions.with_values(values)) & real)
    return rows.firsts(positions) | counts_anew(positions)


def positions_after_left_cut(tokens: rows.Rows, limit: rows.Size) -> tf.RaggedTensor:
    """`position_ids` that begin as they do now, once rows lose all but their last `limit` tokens.

    positions  0 1 2 3 0 1    limit 4
    result     . . 0 1 0 1
    """
    positions, splits = tokens[POSITION_IDS], rows.splits(tokens[POSITION_IDS])
    first_kept = rows.spread(tf.maximum(splits[:-1], splits[1:] - limit), positions).values
    start = rows.latest(restarts(tokens))
    values = tf.concat([positions.values, [0]], 0)
    lost = tf.gather(values, first_kept) - tf.gather(values, start)
    shifted = tf.maximum(positions.values - tf.maximum(lost, 0), 0)
    return positions.with_values(tf.where(start < first_kept, shifted, positions.values))


def recounted(seq_lengths: tf.Tensor, numbers: tf.Tensor) -> tf.Tensor:
    """`seq_lengths` after a cut, from padded `document_ids` that need not start at 1."""
    if seq_lengths.shape.rank != 2:
        return seq_lengths
    numbers = tf.cast(numbers, tf.int32)
    first = tf.reduce_min(tf.where(numbers > 0, numbers, tf.int32.max), axis=1, keepdims=True)
    ones, count = tf.ones_like(numbers, seq_lengths.dtype), rows.size(seq_lengths, 1)
    return rows.scatter(ones, tf.where(numbers > 0, numbers - first, -1), count)


def listed_lengths(batch: Mapping[str, Feature]) -> tf.Tensor | None:
    """The lengths of all documents in order, from TRL's list or from a flat row's offsets."""
    if SEQ_LENGTHS in batch and batch[SEQ_LENGTHS].shape.rank == 2:
        return tf.cast(rows.as_ragged(batch[SEQ_LENGTHS]).values, tf.int32)
    offsets = batch.get(CU_SEQ_LENS_Q, batch.get(CU_SEQ_LENS_K))
    if offsets is None and has_flat_offsets(batch):
        offsets = batch[OFFSETS]
    if offsets is not None and offsets.shape.rank != 1:
        raise ValueError(
            f"`cu_seq_lens_q` is one list for a flat row, and has shape {offsets.shape}. For each "
            "row's documents, give their lengths as `seq_lengths`."
        )
    return None if offsets is None else tf.cast(offsets[1:] - offsets[:-1], tf.int32)


def has_flat_offsets(batch: Mapping[str, Feature]) -> bool:
    """Whether `offsets` are those of one flat row, and not a tokenizer's or an example's."""
    if OFFSETS not in batch or INPUT_IDS not in batch:
        return False
    offsets = batch[OFFSETS]
    is_list = offsets.dtype.is_integer and offsets.shape.rank == 1 and offsets.shape[0] != 1
    return is_list and batch[INPUT_IDS].shape[0] == 1


def from_lengths(lengths: tf.Tensor, inside: tf.RaggedTensor) -> tf.RaggedTensor:
    """Deals the cells `inside` the rows out to documents of these lengths.

    lengths  2 1 | 2
    inside   1 1 1 | 1 1 0
    result   1 1 2 | 1 1 0
    """
    total = rows.size(inside.values, 0)
    before, bounds = rows.running_total(inside.values), rows.running_total(lengths)
    row_bounds = tf.gather(before, rows.splits(inside))
    starts = rows.flagged(tf.minimum(bounds, total), total + 1)
    checks.require(
        tf.reduce_all(tf.gather(starts, row_bounds)) & tf.equal(bounds[-1], row_bounds[-1]),
        "The documents that `seq_lengths` or the offsets list have {} tokens, and the rows {}. "
        "Correct them, or remove the feature if the rows were cut since.",
        lengths,
        row_bounds[1:] - row_bounds[:-1],
    )
    begun = rows.running_total(starts)
    earlier = rows.spread(tf.gather(begun, row_bounds[:-1]), inside).values
    return inside.with_values(tf.where(inside.values, tf.gather(begun, before[1:]) - earlier, 0))
