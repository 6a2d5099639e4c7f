"""What a decoder starts from. The rows are labels, and `real` flags their flat values."""

import tensorflow as tf

from keras_collators.ops import rows


def _counted(targets: tf.RaggedTensor, flags: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """At each value, how many flags its row has so far, and in all."""
    before = rows.running_total(flags)
    bounds = tf.gather(before, rows.splits(targets))
    start = rows.spread(bounds[:-1], targets).values
    return before[1:] - start, rows.spread(bounds[1:], targets).values - start


def picked(targets: tf.RaggedTensor, flags: tf.Tensor, otherwise: int) -> tf.Tensor:
    """The value at each row's one flag, as a column."""
    row, _ = rows.locate(rows.splits(targets), rows.size(targets.values, 0))
    count = rows.size(targets.row_splits, 0)
    found = tf.math.unsorted_segment_max(targets.values, tf.where(flags, row, -1), count)
    return tf.where(found < 0, tf.constant(otherwise, found.dtype), found)[:-1, tf.newaxis]


def last_labels(targets: tf.RaggedTensor, real: tf.Tensor) -> tf.Tensor:
    """Flags each row's last label."""
    real &= targets.values >= 0
    so_far, total = _counted(targets, real)
    return real & tf.equal(so_far, total)


def own_starts(
    targets: tf.RaggedTensor, real: tf.Tensor, start_id: int, is_eos: bool, has_prompt: bool
) -> tf.Tensor:
    """Flags each first label that is the decoder's first input, and no target.

    It is the start id, or begins a prompt that comes before the start id, as Whisper's does. Where
    EOS is the start id, EOS alone is an empty target.

    labels  START en a b | PREV x START en a | en a b
    result    1   0  0 0 |  1   0   0   0  0 | 0  0 0
    """
    starts = real & tf.equal(targets.values, start_id)

    def find() -> tf.Tensor:
        so_far, total = _counted(targets, real)
        first = real & tf.equal(so_far, 1)
        if is_eos:
            return first & starts & (total > 1)
        return first & (_counted(targets, starts)[1] > 0 if has_prompt else starts)

    def none_begins_a_row() -> tf.Tensor:
        edges = rows.flagged(rows.splits(targets), rows.size(real, 0)) | ~rows.previous(real, False)
        return ~tf.reduce_any(starts & edges)

    if has_prompt:
        return find()
    return rows.unless(none_begins_a_row, lambda: tf.zeros_like(real), find)
