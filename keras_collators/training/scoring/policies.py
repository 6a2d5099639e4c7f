"""Scores from any causal LM: in chunks if we know its parts, and otherwise from its logits."""

import math
from collections.abc import Collection, Mapping

import keras
from keras import ops

from keras_collators.keys import BRANCH_IDS, DOCUMENT_IDS, PADDING_MASK, TOKEN_IDS, VISION_MASK
from keras_collators.training.backend import Tensor, require_on_tensorflow
from keras_collators.training.base_model import WrapperModel
from keras_collators.training.packed import families
from keras_collators.training.scoring.lm_head import LMHead
from keras_collators.training.scoring.token_scores import ScoreRequest, best_tokens, token_log_probs


def scores_of(model: keras.Model, request: ScoreRequest) -> tuple[Tensor, Tensor]:
    """The `log_probs` and `best` of `TokenScores`, without dropout."""
    if isinstance(model, WrapperModel) and model.takes_requests():
        return model(request, training=False)
    x = request.inputs
    own = getattr(model, "input", None)
    if isinstance(x, Mapping) and isinstance(own, dict) and DOCUMENT_IDS in x.keys() - own.keys():
        return _on_padded_rows(model, request, own)
    head = _head_of(model)
    if head and isinstance(x, Mapping) and x.keys() == model.input.keys():
        hidden = model.backbone({key: x[key] for key in model.backbone.input}, training=False)
        return head.scores(hidden, request.tokens, request.wanted)
    logits = model(x, training=False)
    return token_log_probs(request.tokens, logits), best_tokens(logits)


def _on_padded_rows(
    model: keras.Model, request: ScoreRequest, keys: Collection[str]
) -> tuple[Tensor, Tensor]:
    """A plain reference beside a packed policy. Keras would match its inputs by position."""
    x = request.inputs
    message = (
        f"The policy takes packed rows and shared prompts, and this {type(model).__name__} "
        "doesn't. Make the reference a kc.PackedCausalLM too."
    )
    if BRANCH_IDS in x or VISION_MASK in x or {*keys} != {TOKEN_IDS, PADDING_MASK}:
        raise ValueError(message)
    is_padded = ops.all(x[DOCUMENT_IDS] <= 1)
    require_on_tensorflow(is_padded, message)
    padded = {TOKEN_IDS: x[TOKEN_IDS], PADDING_MASK: x[DOCUMENT_IDS]}
    log_probs, best = scores_of(model, request._replace(inputs=padded))
    return ops.where(is_padded, log_probs, math.nan), best


def _head_of(model: keras.Model) -> LMHead | None:
    """The head of a task that is no more than a backbone and a head. A subclass may be more."""
    name = type(model).__name__
    is_plain = type(model).__module__.startswith("keras_hub.") and name.endswith("CausalLM")
    if not is_plain or not families.is_supported(model):
        return None
    head = LMHead(model.backbone, getattr(model, "final_logit_cap", None))
    # A quantized Gemma 3n task keeps the unrounded embeddings that it was built with.
    return None if name == "Gemma3nCausalLM" and head.embedding.quantization_mode else head
