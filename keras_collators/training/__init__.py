"""What joins batches to models."""

from keras_collators.training.fit_format import FitFormat
from keras_collators.training.losses import MaskedCrossentropy
from keras_collators.training.metrics import MaskedAccuracy, MaskedPerplexity
from keras_collators.training.packed.attention import document_attention_mask
from keras_collators.training.packed.models import PackedCausalLM, PackedGPT2
from keras_collators.training.targets import count_targets, drop_rows_without_targets

__all__ = [
    "FitFormat",
    "MaskedAccuracy",
    "MaskedCrossentropy",
    "MaskedPerplexity",
    "PackedCausalLM",
    "PackedGPT2",
    "count_targets",
    "document_attention_mask",
    "drop_rows_without_targets",
]
