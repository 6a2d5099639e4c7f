"""Removing ids from rows."""

from collections.abc import Sequence

import tensorflow as tf

from keras_collators.ops import vocabulary
from keras_collators.ops.rows import Feature


def strip(ids: Feature, token_ids: Sequence[int]) -> Feature:
    """Drops `token_ids` along the last axis. The result is ragged from rank 2."""
    keep = tf.ragged.map_flat_values(lambda values: ~vocabulary.among(values, token_ids), ids)
    return tf.ragged.boolean_mask(ids, keep)
