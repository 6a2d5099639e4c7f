"""What joins batches to models."""

from keras_collators.training.attention import document_attention_mask
from keras_collators.training.fit_format import FitFormat
from keras_collators.training.losses import MaskedCrossentropy
from keras_collators.training.metrics import MaskedAccuracy, MaskedPerplexity
from keras_collators.training.packed_gpt2 import PackedGPT2
from keras_collators.training.targets import count_targets, drop_rows_without_targets

__all__ = [
    "FitFormat",
    "MaskedAccuracy",
    "MaskedCrossentropy",
    "MaskedPerplexity",
    "PackedGPT2",
    "count_targets",
    "document_attention_mask",
    "drop_rows_without_targets",
]
