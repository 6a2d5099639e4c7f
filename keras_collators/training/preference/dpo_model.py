"""A policy beside the reference that it is compared with in each step."""

from typing import Any, Unpack

import keras
from keras import ops

from keras_collators.arguments import Arguments
from keras_collators.keywords import LayerOptions
from keras_collators.training.backend import Tensor
from keras_collators.training.base_model import WrapperModel
from keras_collators.training.model_files import serialized
from keras_collators.training.preference.answer_loss import AnswerLoss
from keras_collators.training.scoring.policies import scores_of
from keras_collators.training.scoring.scorer import Inputs, next_token_request
from keras_collators.training.scoring.token_scores import ScoreRequest
from keras_collators.training.tasks import PREFERENCE


@keras.saving.register_keras_serializable(package="keras_collators")
class DPOModel(WrapperModel):
    """A policy beside a frozen reference, for DPO, KTO or GRPO. Neither uses dropout.

    Args:
        policy: A causal LM that puts out logits. Fitting this model trains it.
        reference: Another one with the same inputs, and `trainable = False`. Leave it out if the
            batches hold the reference's scores.

    Takes the policy's inputs, and returns `log policy/reference` of each next token,
    `[rows, width]`, or with no reference the policy's logits. A KerasHub decoder, packed or not,
    is scored a chunk of logits at a time.

    >>> ids = keras.Input([None], dtype="int32")
    >>> policy = keras.Model(ids, keras.layers.Embedding(9, 9)(ids))
    >>> reference = keras.models.clone_model(policy)
    >>> reference.set_weights(policy.get_weights())
    >>> reference.trainable = False
    >>> kc.DPOModel(policy, reference)(np.array([[5, 6]])).numpy().tolist()
    [[0.0, 0.0]]
    """

    fit_task = PREFERENCE

    def __init__(
        self,
        policy: keras.Model,
        reference: keras.Model | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        check = Arguments("DPOModel")
        check.instance("policy", policy, keras.Model, "a Keras model")
        check.instance("reference", reference, keras.Model | None, "a Keras model")
        if reference and set(map(id, policy.weights)) <= set(map(id, reference.weights)):
            raise ValueError(
                "DPOModel got a reference with the policy's own weights, which would change with "
                "it. Load the model a second time, or use kc.add_reference_log_probs."
            )
        if reference and reference.trainable_weights:
            raise ValueError(
                f"DPOModel got a reference with {len(reference.trainable_weights)} trainable "
                "weights. Set reference.trainable = False."
            )
        super().__init__(policy, **{"autocast": False, **kwargs})
        self.policy, self.reference = policy, reference
        self.finish()

    def takes_requests(self) -> bool:
        # Its output is log-ratios, so only a loss that expects a reference may ask for more.
        is_expected = self.reference is None or isinstance(self.loss, AnswerLoss)
        return is_expected and super().takes_requests()

    def call(self, inputs: Inputs | ScoreRequest) -> Tensor:
        if isinstance(inputs, ScoreRequest):
            return self._scores(inputs)
        if self.reference is None:
            return self.policy(inputs, training=False)
        log_probs, _, reference = self._scores(next_token_request(self.policy, inputs))
        return log_probs - reference

    def _scores(self, request: ScoreRequest) -> tuple[Tensor, ...]:
        if self.reference is None:
            return scores_of(self.policy, request)
        reference = ops.stop_gradient(scores_of(self.reference, request)[0])
        return *scores_of(self.policy, request), reference

    def get_config(self) -> dict[str, Any]:
        both = {key: serialized(getattr(self, key)) for key in ("policy", "reference")}
        return {**super().get_config(), **both}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DPOModel":
        if reference := keras.saving.deserialize_keras_object(config["reference"]):
            reference.trainable = False
        return super().from_config({**config, "reference": reference})
