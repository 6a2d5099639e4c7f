"""Models that give each document of a packed row the logits that it has alone."""

from typing import Any, Unpack

import keras
from keras import ops

from keras_collators.keys import BRANCH_IDS, DOCUMENT_IDS, TOKEN_IDS
from keras_collators.keywords import LayerOptions
from keras_collators.migrations import packed_gpt2
from keras_collators.training.backend import Tensor
from keras_collators.training.packed.attention import document_attention_mask
from keras_collators.training.packed.packed_decoder import Features, PackedDecoder
from keras_collators.training.preference.answer_loss import AnswerLoss
from keras_collators.training.scoring.lm_head import LMHead
from keras_collators.training.scoring.token_scores import ScoreRequest


@keras.saving.register_keras_serializable(package="keras_collators")
class PackedCausalLM(PackedDecoder):
    """Runs a KerasHub decoder on packed or flattened rows, each document as if it were alone.

    The layers and weights are shared, so fitting this model trains the one it was given, which can
    then `generate`. For GPT-2 and OPT, a document longer than `max_sequence_length` is an error, or
    under XLA makes its row's logits NaN.

    Args:
        backbone: A backbone, or a `CausalLM`, whose preprocessor is not used. Recurrent models and
            others that can't keep documents apart are refused.
        final_logit_cap: Squashes the logits into this range by tanh. By default the task's.
        remat: Compute each block again in the backward pass, a few rows at a time, and keep only
            its input until then. A step takes far less memory, and about a quarter more time.

    Takes `token_ids` and `document_ids` (0 at padding), each `[batch, width]`, and returns logits
    `[batch, width, vocabulary]`. With this package's loss and metrics, `fit` and `evaluate` make
    only a chunk of them at a time. Given `branch_ids`, each answer of a shared prompt is blind to
    the others, and the logits just before it are those that follow the prompt.

    Gemma 3 and Gemma 4 also take `vision_mask` and `pixel_values` `[batch, slots, ...]`, and the
    latter `pixel_position_ids`. A row's n-th run of placeholders gets the image in its n-th slot.

    >>> import keras_hub
    >>> model = kc.PackedCausalLM(keras_hub.models.LlamaBackbone(50, 1, 2, 8, 16, 1))
    >>> model({"token_ids": np.array([[7, 8, 9]]), "document_ids": np.array([[1, 1, 2]])}).shape
    TensorShape([1, 3, 50])

    Positions with no target are not scored, except under XLA and JAX, where shapes are fixed. With
    `remat`, both passes draw the same dropout, and the experts' loss counts once. Blocks of one
    kind then share a graph, so on TensorFlow the first step also comes sooner.

    A .keras file keeps LoRA's factors, what is frozen and the optimizer, so training goes on from
    it exactly. With an int8 head, LoRA learns only through this model or `DPOModel`, since Keras's
    own head stops the gradient.
    """

    fit_task = "causal_lm"

    def __init__(
        self,
        backbone: keras.Model,
        *,
        final_logit_cap: float | None = None,
        remat: bool = False,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        super().__init__(backbone, remat, **kwargs)
        self.final_logit_cap = final_logit_cap or getattr(backbone, "final_logit_cap", None)
        self.finish()

    def call(self, inputs: Features | ScoreRequest, training: bool | None = None) -> Tensor:
        if isinstance(getattr(self, "loss", None), AnswerLoss):
            training = False  # The scores that it is compared with were made without dropout.
        head = LMHead(self.backbone, self.final_logit_cap)
        if isinstance(inputs, ScoreRequest):
            hidden = self._hidden_states(inputs.inputs, training)
            return head.scores(hidden, inputs.tokens, inputs.wanted)
        return head.logits(self._hidden_states(inputs, training))

    def _with_answers_ready(self, inputs: Features) -> Features:
        """An answer's last token predicts nothing, so its cell ends the prompt for the next one.

        token_ids   P Q a b c d    read  P Q a Q c d
        branch_ids  0 0 1 1 2 2          0 1 1 2 2 2
        """
        ids, numbers, branches = (inputs[key] for key in (TOKEN_IDS, DOCUMENT_IDS, BRANCH_IDS))
        following = ops.roll(branches, -1, axis=1)
        opens = ops.logical_and(following > branches, ops.roll(numbers, -1, axis=1) == numbers)
        columns = ops.cumsum(ops.ones_like(ids, dtype="int32"), axis=1) - 1
        own_prompt = ops.logical_and(document_attention_mask(numbers), (branches == 0)[:, None])
        end = ops.max(ops.where(own_prompt, columns[:, None], 0), axis=-1)
        return {
            **inputs,
            TOKEN_IDS: ops.where(opens, ops.take_along_axis(ids, end, axis=1), ids),
            BRANCH_IDS: ops.where(opens, following, branches),
        }

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "final_logit_cap": self.final_logit_cap}


packed_gpt2.register(PackedCausalLM)
