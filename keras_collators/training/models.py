"""Reads from a model which features it takes and which task it solves."""

import re
import sys

import keras

from keras_collators.training.packed.models import PackedCausalLM

# Seq2SeqLM is a kind of CausalLM, so it comes first.
_HUB_TASKS = {
    "Seq2SeqLM": "seq2seq",
    "CausalLM": "causal_lm",
    "MaskedLM": "masked_lm",
    "TextClassifier": "classification",
}
_AUTOMATIC_NAME = re.compile(r"(keras_tensor|input_layer)(_\d+)?")


def input_keys(model: keras.Model) -> str | list[str]:
    """Returns the keys of the model's input dict, or the one name of its bare input."""
    if isinstance(model, PackedCausalLM):
        return list(model.input_keys)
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
    return "input_ids" if _AUTOMATIC_NAME.fullmatch(names[0]) else names[0]


def infer_task(model: keras.Model, keys: str | list[str]) -> str:
    if isinstance(model, PackedCausalLM):
        return "causal_lm"
    # A KerasHub model can only exist once that slow import has happened.
    if hub := sys.modules.get("keras_hub"):
        for name, task in _HUB_TASKS.items():
            if isinstance(model, getattr(hub.models, name)):
                return task
    names = {keys} if isinstance(keys, str) else set(keys)
    if "mask_positions" in names:
        return "masked_lm"
    if names & {"decoder_token_ids", "decoder_input_ids"}:
        return "seq2seq"
    shapes = [tuple(output.shape) for output in model.outputs]
    if len(shapes) == 1 and len(shapes[0]) <= 2:
        return "classification"
    raise ValueError(
        f"FitFormat.for_model cannot tell the task of {model.name!r} from its output shapes "
        f"{shapes}, and the task decides whether labels shift. Pass task='causal_lm', "
        "'masked_lm', 'token_classification', 'seq2seq' or 'classification'."
    )
