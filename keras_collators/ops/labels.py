"""What the loss sees."""

from collections.abc import Mapping, Sequence

import tensorflow as tf

from keras_collators.keys import ASSISTANT_MASKS, COMPLETION_MASK, INPUT_IDS, LABELS, VISION_MASK
from keras_collators.ops import rows

IGNORED = -100
# What a layer writes under XLA in place of an error. The losses turn it into NaN.
INVALID = tf.int32.min
COMPLETION_KEYS = (COMPLETION_MASK, ASSISTANT_MASKS)


def only(targets: tf.Tensor, labels: tf.Tensor, ignored: rows.Fill = IGNORED) -> tf.Tensor:
    """`labels` where `targets` is true, and elsewhere the label that the loss ignores."""
    targets = targets[(..., *[tf.newaxis] * (labels.shape.rank - targets.shape.rank))]
    return tf.where(targets, labels, tf.constant(ignored, labels.dtype))


def invalid_unless(good: tf.Tensor, values: tf.Tensor) -> tf.Tensor:
    """The ids or labels, or if the scalar `good` is false, values that no loss can train on."""
    if values.dtype.is_floating:
        return tf.where(good, values, tf.constant(float("nan"), values.dtype))
    if values.dtype not in (tf.int32, tf.int64):
        return values
    return tf.where(good, values, tf.constant(INVALID, values.dtype))


def nothing(ids: tf.Tensor) -> tf.Tensor:
    """Labels with no target."""
    return tf.zeros_like(ids) + IGNORED


def causal(tokens: Mapping[str, tf.Tensor], real: tf.Tensor | None) -> tf.Tensor:
    """The given labels or else the ids, ignored at padding, on images and outside a completion."""
    labels = tokens.get(LABELS, tokens[INPUT_IDS])
    for name in COMPLETION_KEYS:
        if name in tokens:
            labels = only(tf.not_equal(tokens[name], 0), labels)
    if VISION_MASK in tokens:
        labels = only(~tf.cast(tokens[VISION_MASK], tf.bool), labels)
    return labels if real is None else only(real, labels)


def on_pieces(
    word_labels: tf.RaggedTensor,
    word_ids: tf.RaggedTensor,
    ignored: int,
    all_pieces: bool,
    b_to_i: Sequence[int] | None,
) -> tf.RaggedTensor:
    """Moves each word's label to its first piece, or to all with `b_to_i` applied to the rest."""
    words = tf.cast(word_ids.values, tf.int32)
    row, place = rows.locate(rows.splits(word_ids), rows.size(words, 0))
    labels = rows.look_up(word_labels, row, words, ignored)
    first = tf.not_equal(words, rows.previous(words, -1)) | tf.equal(place, 0)
    if not all_pieces:
        return word_ids.with_values(only(first, labels, ignored))
    if b_to_i:
        listed = (labels >= 0) & (labels < len(b_to_i))
        inside = tf.gather(tf.constant(b_to_i, labels.dtype), only(listed, labels, 0))
        labels = tf.where(listed & ~first, inside, labels)
    return word_ids.with_values(labels)


def decoder_inputs(
    labels: tf.Tensor, real: tf.Tensor, start_id: int | tf.Tensor, pad_id: int, ignored: int
) -> tf.Tensor:
    """Shifts labels right, with `start_id` under the first real one."""
    shifted = rows.previous(labels, ignored)
    inputs = only(tf.not_equal(shifted, ignored), shifted, pad_id)
    first = real & tf.equal(rows.count_so_far(real), 1)
    return tf.where(first, tf.cast(start_id, inputs.dtype), inputs)
