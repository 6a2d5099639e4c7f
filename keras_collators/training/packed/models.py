"""Models that give each document of a packed row the logits that it has alone."""

import inspect
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_collators.training.backend import Tensor
from keras_collators.training.packed import families, rewiring
from keras_collators.training.packed.adapters import Documents
from keras_collators.training.packed.attention import document_attention_mask
from keras_collators.training.steps import WholeStepModel


@keras.saving.register_keras_serializable(package="keras_collators")
class PackedCausalLM(WholeStepModel):
    """Runs a KerasHub decoder on packed or flattened rows, each document as if it were alone.

    The layers and weights are shared, so fitting this model trains the one it was given, which can
    then `generate`. A multimodal Gemma runs on text alone. For GPT-2 and OPT, a document longer
    than `max_sequence_length` is an error, or under XLA makes its row's logits NaN.

    Args:
        backbone: A backbone, or a `CausalLM`, whose preprocessor is not used. Recurrent models and
            others that can't keep documents apart are refused.
        final_logit_cap: Squashes the logits into this range by tanh. By default the task's.

    Takes `token_ids` and `document_ids` (0 at padding), each `[batch, width]`, and returns logits
    `[batch, width, vocabulary]`.

    >>> import keras_hub
    >>> model = kc.PackedCausalLM(keras_hub.models.LlamaBackbone(50, 1, 2, 8, 16, 1))
    >>> model({"token_ids": np.array([[7, 8, 9]]), "document_ids": np.array([[1, 1, 2]])}).shape
    TensorShape([1, 3, 50])
    """

    fit_task = "causal_lm"
    input_keys: tuple[str, ...] = ("token_ids", "document_ids")
    _families: tuple[str, ...] = families.SUPPORTED

    def __init__(
        self, backbone: keras.Model, *, final_logit_cap: float | None = None, **kwargs: Any
    ) -> None:
        final_logit_cap = final_logit_cap or getattr(backbone, "final_logit_cap", None)
        backbone = families.checked_backbone(type(self).__name__, backbone, self._families)
        super().__init__(**{"dtype": backbone.dtype_policy, **kwargs})
        self.backbone = backbone
        self.final_logit_cap = final_logit_cap
        self.built = True

    def call(self, inputs: Mapping[str, Tensor], training: bool | None = None) -> Tensor:
        if not isinstance(inputs, Mapping) or not all(key in inputs for key in self.input_keys):
            got = sorted(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise ValueError(
                f"{type(self).__name__} needs a dict with {self.input_keys}, and got {got}. Map "
                "kc.FitFormat.for_model(model) over the batches."
            )
        ids = inputs["document_ids"]
        documents = Documents(
            ops.not_equal(ids, 0), document_attention_mask(ids), self._positions(inputs)
        )
        token_ids = ops.cast(inputs["token_ids"], "int32")
        hidden = rewiring.hidden_states(self.backbone, token_ids, documents, training)
        text_model = getattr(self.backbone, "language_model", self.backbone)
        logits = text_model.token_embedding(hidden, reverse=True)
        cap = self.final_logit_cap
        return ops.tanh(logits / cap) * cap if cap else logits

    def _positions(self, inputs: Mapping[str, Tensor]) -> Tensor:
        so_far = document_attention_mask(inputs["document_ids"], causal=True)
        return ops.sum(ops.cast(so_far, "int32"), axis=-1) - 1

    def get_config(self) -> dict[str, Any]:
        cap = {"final_logit_cap": self.final_logit_cap} if self.final_logit_cap else {}
        return {"name": self.name, "backbone": _serialized(self.backbone), **cap}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "PackedCausalLM":
        return cls(**{**config, "backbone": keras.layers.deserialize(config["backbone"])})


@keras.saving.register_keras_serializable(package="keras_collators")
class PackedGPT2(PackedCausalLM):
    """`PackedCausalLM` for GPT-2 alone, with positions taken from the batch.

    Args:
        backbone: A `GPT2Backbone`, or a `GPT2CausalLM`.

    Takes `token_ids`, `position_ids` and `document_ids`, each `[batch, width]`, and returns logits
    `[batch, width, vocabulary]`.

    >>> import keras_hub
    >>> model = kc.PackedGPT2(keras_hub.models.GPT2Backbone(50, 1, 2, 8, 16))
    >>> x = {"token_ids": [[7, 8, 9]], "position_ids": [[0, 1, 0]], "document_ids": [[1, 1, 2]]}
    >>> model({key: np.array(rows) for key, rows in x.items()}).shape
    TensorShape([1, 3, 50])
    """

    input_keys = ("token_ids", "position_ids", "document_ids")
    _families = ("GPT2",)

    def _positions(self, inputs: Mapping[str, Tensor]) -> Tensor:
        return inputs["position_ids"]


def _serialized(backbone: keras.Model) -> dict[str, Any]:
    """With the arguments that KerasHub's configs omit, such as Llama's `tie_word_embeddings`."""
    entry = keras.layers.serialize(backbone)
    for name in inspect.signature(type(backbone).__init__).parameters:
        if name not in entry["config"] and name in vars(backbone):
            entry["config"][name] = getattr(backbone, name)
    return entry
