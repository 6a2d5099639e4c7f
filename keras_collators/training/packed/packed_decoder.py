"""What the models share that run a KerasHub decoder on packed rows."""

import math
from collections.abc import Mapping
from typing import Any

import keras
import tensorflow as tf
from keras import ops

from keras_collators.arguments import Arguments
from keras_collators.keys import BRANCH_IDS, DOCUMENT_IDS, PIXEL_VALUES, TOKEN_IDS, VISION_MASK
from keras_collators.ops.checks import require
from keras_collators.training.backend import Tensor, require_on_tensorflow
from keras_collators.training.base_model import WrapperModel
from keras_collators.training.model_files import serialized
from keras_collators.training.packed import families, rewiring, vision
from keras_collators.training.packed.adapters import Documents
from keras_collators.training.packed.attention import branch_mask, document_attention_mask
from keras_collators.training.scoring.lm_head import vocabulary_size

Features = Mapping[str, Tensor]


class PackedDecoder(WrapperModel):
    """Takes `token_ids` and `document_ids`, and the `optional_keys` that a batch has."""

    input_keys: tuple[str, ...] = (TOKEN_IDS, DOCUMENT_IDS)

    def __init__(self, backbone: keras.Model, remat: bool, **kwargs: Any) -> None:
        owner = type(self).__name__
        backbone = families.checked_backbone(backbone, owner)
        super().__init__(backbone, **kwargs)
        self.backbone = backbone
        self.remat = Arguments(owner).flag("remat", remat)
        if remat and getattr(backbone, "_remat_mode", None):
            raise ValueError(
                f"{owner}: remat=True takes the place of keras.RematScope. Build the backbone "
                "outside that scope."
            )

    @property
    def optional_keys(self) -> tuple[str, ...]:
        """The inputs that only some batches have."""
        pixels = vision.pixel_keys(self.backbone)
        return BRANCH_IDS, *pixels, *[VISION_MASK] * bool(pixels)

    def _hidden_states(self, inputs: Features, training: bool | None) -> Tensor:
        if not isinstance(inputs, Mapping) or not all(key in inputs for key in self.input_keys):
            got = sorted(inputs) if isinstance(inputs, Mapping) else type(inputs).__name__
            raise ValueError(
                f"{type(self).__name__} needs a dict with {self.input_keys}, and got {got}. Map "
                "kc.FitFormat.for_model(model) over the batches."
            )
        read = self._with_answers_ready(inputs) if BRANCH_IDS in inputs else inputs
        documents = Documents(read[DOCUMENT_IDS], self._positions(read), read.get(BRANCH_IDS))
        token_ids = ops.cast(read[TOKEN_IDS], "int32")
        if PIXEL_VALUES in inputs or VISION_MASK in inputs:
            owner = type(self).__name__
            documents.images = vision.embedded(owner, self.backbone, inputs, training, self.remat)
            documents.vision_mask = ops.cast(inputs[VISION_MASK] != 0, "int32")
            # A placeholder's id may lie beyond the embeddings.
            token_ids *= 1 - documents.vision_mask
        if keras.backend.backend() == "tensorflow":
            token_ids = self._known(token_ids)
        hidden = rewiring.hidden_states(self.backbone, token_ids, documents, training, self.remat)
        return self._within_short_rope(hidden, inputs) if BRANCH_IDS in inputs else hidden

    def _with_answers_ready(self, inputs: Features) -> Features:
        """What the decoder reads, in a row whose answers share a prompt."""
        return inputs

    def _known(self, token_ids: Tensor) -> Tensor:
        """On a GPU, TensorFlow looks an id beyond the embeddings up as zeros."""
        size, largest = vocabulary_size(self.backbone), tf.reduce_max(token_ids)
        message = (
            f"{type(self).__name__} got the id {{}}, and has {{}} embeddings. Use the model's own "
            "tokenizer."
        )
        with tf.control_dependencies(require(largest < size, message, largest, size)):
            return tf.identity(token_ids)

    def _positions(self, inputs: Features) -> Tensor:
        so_far = document_attention_mask(inputs[DOCUMENT_IDS], causal=True)
        return ops.sum(ops.cast(branch_mask(so_far, inputs.get(BRANCH_IDS)), "int32"), axis=-1) - 1

    def _within_short_rope(self, hidden: Tensor, inputs: Features) -> Tensor:
        """Past a length, LongRoPE turns the prompt otherwise, so that answers can't share it."""
        is_phi = "Phi3Backbone" in families.hub_classes(self.backbone)
        if not (is_phi and self.backbone.rope_scaling_type):
            return hidden
        limit = self.backbone.pretraining_sequence_length
        fits = ops.max(self._positions(inputs)) < limit
        require_on_tensorflow(
            fits,
            f"{type(self).__name__} got a conversation of over {limit} tokens, whose prompt "
            "Phi-3's LongRoPE reads otherwise than a shorter one's. Pass share_prompt=False.",
        )
        return hidden * ops.cast(ops.where(fits, 1.0, math.nan), hidden.dtype)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "backbone": serialized(self.backbone), "remat": self.remat}
