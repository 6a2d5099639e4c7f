"""Reads from a model which features it takes, which task it solves and which heads it has."""

import re
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import keras

from keras_collators.features import table
from keras_collators.keys import (
    BRANCH_IDS,
    DECODER_INPUT_IDS,
    DECODER_TOKEN_IDS,
    INPUT_FEATURES,
    INPUT_IDS,
    MASK_POSITIONS,
    PIXEL_VALUES,
    VISION_INDICES,
    VISION_MASK,
)
from keras_collators.training.model_inputs import Shapes
from keras_collators.training.packed.families import hub_classes
from keras_collators.training.preference.answer_loss import AnswerLoss
from keras_collators.training.targets import SPAN_KEYS

# Seq2SeqLM is a kind of CausalLM, so it comes first.
_HUB_TASKS = {
    "Seq2SeqLM": "seq2seq",
    "CausalLM": "causal_lm",
    "MaskedLM": "masked_lm",
    "TextClassifier": "classification",
}
_AUTOMATIC_NAME = re.compile(r"(keras_tensor|input_layer)(_\d+)?")

Names = str | Sequence[str] | Mapping[str, str]


def input_keys(model: keras.Model) -> str | list[str]:
    """Returns the keys of the model's input dict, or the one name of its bare input."""
    if hasattr(model, "fit_task"):  # One of ours: it says what it takes, or wraps a policy.
        policy = getattr(model, "policy", None)
        if policy is not None:
            return input_keys(policy)
        return [*model.input_keys, *getattr(model, "optional_keys", [BRANCH_IDS])]
    inputs = getattr(model, "inputs" if isinstance(model, keras.Sequential) else "input", None)
    if inputs is None:
        raise ValueError(
            f"FitFormat.for_model cannot read the inputs of a {type(model).__name__}: it is not a "
            "built Functional or Sequential model. Name them with FitFormat(task, keys=[...])."
        )
    if isinstance(inputs, dict):
        return list(inputs)
    names = [tensor.name for tensor in keras.tree.flatten(inputs)]
    if len(names) > 1:
        return names
    return INPUT_IDS if _AUTOMATIC_NAME.fullmatch(names[0]) else names[0]


def empty_media(model: keras.Model) -> Shapes:
    """The shapes that tell a multimodal Gemma that a row is text alone."""
    model = getattr(model, "policy", model)
    inputs = getattr(model, "input", None)
    if not isinstance(inputs, dict) or not inputs.keys() & {VISION_MASK, "audio_mask"}:
        return {}
    # Gemma 4 leaves the size of a patch open, and its encoder doesn't.
    encoder = getattr(getattr(model, "backbone", None), "vision_encoder", None)
    inner: Any = encoder.input if PIXEL_VALUES in inputs and encoder else {}
    shapes: dict[str, Sequence[int | None]] = {
        key: [None]
        if key in (VISION_MASK, "audio_mask")
        else [0, *(size or 1 for size in inner.get(key, tensor).shape[2:])]
        for key, tensor in inputs.items()
        if key.startswith(("images", "pixel_", "vision_", "audio_", INPUT_FEATURES))
    }
    if encoder and type(encoder).__name__ == "Gemma3VisionEncoder" and encoder.trainable_weights:
        # On a CPU, TensorFlow has no gradient for a convolution of no image. So Gemma 3 gets a
        # blank one at index 0, which KerasHub takes for padding.
        shapes["images"] = [1, *shapes["images"][1:]]
        shapes[VISION_INDICES] = [encoder.num_vision_tokens_per_image]
    return shapes


def image_options(model: keras.Model) -> dict[str, Any]:
    """What `FitFormat` must know to lay images out for one of KerasHub's own tasks."""
    model = getattr(model, "policy", model)
    if hasattr(model, "fit_task"):
        return {}
    backbone = getattr(model, "backbone", model)
    encoder = getattr(backbone, "vision_encoder", None)
    if "PaliGemmaBackbone" in hub_classes(backbone):
        return {"image_seq_length": backbone.image_sequence_length}
    if "Gemma3VisionEncoder" in hub_classes(encoder):
        return {"image_seq_length": backbone.num_vision_tokens_per_image}
    if "Gemma4VisionEncoder" in hub_classes(encoder):
        return {"pooling_kernel_size": backbone.vision_encoder.pool_size}
    return {}


def infer_task(model: keras.Model, keys: str | list[str]) -> str:
    if isinstance(loss := getattr(model, "loss", None), AnswerLoss):
        return loss.scored_task
    if hasattr(model, "fit_task"):
        return model.fit_task
    # A KerasHub model can only exist once that slow import has happened.
    if hub := sys.modules.get("keras_hub"):
        for name, task in _HUB_TASKS.items():
            if isinstance(model, getattr(hub.models, name)):
                return task
    names = {keys} if isinstance(keys, str) else set(keys)
    if MASK_POSITIONS in names:
        return "masked_lm"
    if names & {DECODER_TOKEN_IDS, DECODER_INPUT_IDS}:
        return "seq2seq"
    if _span_heads(_head_names(model)):
        return "question_answering"
    shapes = [tuple(output.shape) for output in model.outputs]
    if len(shapes) == 1 and len(shapes[0]) <= 2:
        return "classification"
    raise ValueError(
        f"FitFormat.for_model cannot tell the task of {model.name!r} from its output shapes "
        f"{shapes}, and the task decides whether labels shift. Pass task='causal_lm', "
        "'masked_lm', 'token_classification', 'seq2seq', 'question_answering' or 'classification'."
    )


def head_targets(model: keras.Model, task: str, targets: Names | None) -> Names | None:
    """The targets in the form and order of the model's outputs, which Keras's weights need."""
    heads = _head_names(model)
    if targets is None and task == "question_answering":
        targets = _span_heads(heads) or SPAN_KEYS
    if targets is None and len(heads) > 1 and all(head in table.KEYS for head in heads):
        targets = heads
    if targets is None or isinstance(targets, str) or not heads:
        return targets
    by_name = targets if isinstance(targets, Mapping) else dict(zip(heads, targets, strict=False))
    if len(targets) != len(heads) or set(by_name) != set(heads):
        raise ValueError(
            f"FitFormat.for_model has the targets {targets!r}, and {model.name!r} the outputs "
            f"{heads}. Pass targets={{output: feature}} with one entry for each output."
        )
    if isinstance(getattr(model, "output", None), dict):
        return by_name
    return [by_name[head] for head in heads] if len(heads) > 1 else by_name[heads[0]]


def _head_names(model: keras.Model) -> list[str]:
    if isinstance(output := getattr(model, "output", None), dict):
        return list(output)
    return list(getattr(model, "output_names", ()))


def _span_heads(heads: list[str]) -> dict[str, str] | None:
    """Matches two outputs such as `start_logits` and `end_logits` with their targets."""
    found = {
        head: key for head in heads for key in SPAN_KEYS if key.split("_")[0] in head.split("_")
    }
    return found if len(heads) == 2 and sorted(found.values()) == sorted(SPAN_KEYS) else None
