"""Keras 3 layers that turn text or ids into training batches, and ids back into text."""

from keras_collators import data
from keras_collators.export import export
from keras_collators.inspection.show import show
from keras_collators.layers import (
    CausalLMCollator,
    FlatteningCollator,
    MaskedLMCollator,
    MultipleChoiceCollator,
    PackingCollator,
    PaddingCollator,
    PermutationLMCollator,
    PreferenceCollator,
    SentenceOrderCollator,
    Seq2SeqCollator,
    SpanCorruptionCollator,
    StripTokens,
    TokenClassificationCollator,
)
from keras_collators.tokenizers import ChatTokenizer, Detokenizer, Tokenizer, TokenizerSpec
from keras_collators.training import (
    DPOLoss,
    DPOModel,
    FitFormat,
    MaskedAccuracy,
    MaskedCrossentropy,
    MaskedPerplexity,
    PackedCausalLM,
    PackedGPT2,
    RewardAccuracy,
    add_reference_log_probs,
    count_targets,
    document_attention_mask,
    drop_rows_without_targets,
    normalize_weights,
)

__version__ = "0.2.0.dev0"

__all__ = [
    "CausalLMCollator",
    "ChatTokenizer",
    "DPOLoss",
    "DPOModel",
    "Detokenizer",
    "FitFormat",
    "FlatteningCollator",
    "MaskedAccuracy",
    "MaskedCrossentropy",
    "MaskedLMCollator",
    "MaskedPerplexity",
    "MultipleChoiceCollator",
    "PackedCausalLM",
    "PackedGPT2",
    "PackingCollator",
    "PaddingCollator",
    "PermutationLMCollator",
    "PreferenceCollator",
    "RewardAccuracy",
    "SentenceOrderCollator",
    "Seq2SeqCollator",
    "SpanCorruptionCollator",
    "StripTokens",
    "TokenClassificationCollator",
    "Tokenizer",
    "TokenizerSpec",
    "add_reference_log_probs",
    "count_targets",
    "data",
    "document_attention_mask",
    "drop_rows_without_targets",
    "export",
    "normalize_weights",
    "show",
]
