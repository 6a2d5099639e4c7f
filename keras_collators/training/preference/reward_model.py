"""A decoder that gives a conversation one number."""

import math
from typing import Unpack

import keras
from keras import ops

from keras_collators.keys import BRANCH_IDS, DOCUMENT_IDS
from keras_collators.keywords import LayerOptions
from keras_collators.training.backend import Tensor, require_on_tensorflow
from keras_collators.training.packed.packed_decoder import Features, PackedDecoder
from keras_collators.training.scoring.token_scores import ScoreRequest
from keras_collators.training.tasks import REWARD

_SEVERAL = (
    "RewardModel gives one reward for each row, and got a row with several answers. Predict on "
    "padded rows, and fit such rows with this package's loss and metrics alone."
)


@keras.saving.register_keras_serializable(package="keras_collators")
class RewardModel(PackedDecoder):
    """A KerasHub decoder with a new head that scores the last real token, for `RewardLoss`.

    It shares the decoder's weights, and uses no dropout. Padding may be on either side, and its id
    may be EOS. It trains on packed rows and shared prompts too.

    Args:
        backbone: A backbone or a `CausalLM`, of a family that `PackedCausalLM` takes.
        remat: As for `PackedCausalLM`.

    Takes `token_ids` and `document_ids` (0 at padding), each `[batch, width]`, and returns float32
    rewards `[batch]`.

    >>> import keras_hub
    >>> model = kc.RewardModel(keras_hub.models.LlamaBackbone(50, 1, 2, 8, 16, 1))
    >>> model({"token_ids": np.array([[7, 8, 0]]), "document_ids": np.array([[1, 1, 0]])}).shape
    TensorShape([1])
    """

    fit_task = REWARD

    def __init__(
        self, backbone: keras.Model, *, remat: bool = False, **kwargs: Unpack[LayerOptions]
    ) -> None:
        super().__init__(backbone, remat, **kwargs)
        # A bias would cancel in each pair. In half precision, close rewards would tie.
        small = keras.initializers.RandomNormal(stddev=0.02)
        self.score = keras.layers.Dense(1, None, False, small, dtype="float32", name="score")
        size = getattr(self.backbone, "text_hidden_size", None) or self.backbone.hidden_dim
        self.score.build((None, size))
        self.finish()

    def call(self, inputs: Features | ScoreRequest) -> Tensor:
        if isinstance(inputs, ScoreRequest):
            return self.score(self._hidden_states(inputs.inputs, training=False))
        rewards = self.score(self._hidden_states(inputs, training=False))[..., 0]
        if BRANCH_IDS in inputs:
            raise ValueError(_SEVERAL)
        numbers = ops.cast(inputs[DOCUMENT_IDS], "int32")
        real = ops.not_equal(numbers, 0)
        is_last = ops.logical_and(real, ops.flip(ops.cumsum(ops.flip(real, 1), 1, "int32"), 1) == 1)
        own = ops.logical_or(numbers == ops.max(numbers, 1, keepdims=True), ops.logical_not(real))
        require_on_tensorflow(ops.all(own), _SEVERAL)
        return ops.where(ops.all(own, 1), ops.sum(ops.where(is_last, rewards, 0.0), 1), math.nan)
