"""What a picked token turns into."""

from collections.abc import Sequence

import tensorflow as tf

from keras_collators.ops import draws, vocabulary


def hide(ids: tf.Tensor, hidden: tf.Tensor, mask_id: int) -> tf.Tensor:
    """The ids, with `mask_id` where `hidden` is true."""
    return tf.where(hidden, tf.constant(mask_id, ids.dtype), ids)


def substitute(
    ids: tf.Tensor, replaced: tf.Tensor, bits: tf.Tensor, vocab_size: int, special: Sequence[int]
) -> tf.Tensor:
    """Replaces tokens by uniform draws from the ids that aren't special."""
    index = draws.below(bits, vocab_size - len(special))
    return tf.where(replaced, tf.cast(vocabulary.nth_outside(index, special), ids.dtype), ids)
