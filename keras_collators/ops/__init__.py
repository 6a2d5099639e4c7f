"""Pure functions on tensors. Those listed here are for writing a collator."""

from keras_collators.ops.checks import require
from keras_collators.ops.draws import Draws
from keras_collators.ops.dropping import keep_tokens
from keras_collators.ops.labels import IGNORED
from keras_collators.ops.labels import only as labels_where
from keras_collators.ops.replacement import hide
from keras_collators.ops.rows import count, count_so_far, previous
from keras_collators.ops.selection import ordinary_tokens

__all__ = [
    "IGNORED",
    "Draws",
    "count",
    "count_so_far",
    "hide",
    "keep_tokens",
    "labels_where",
    "ordinary_tokens",
    "previous",
    "require",
]
