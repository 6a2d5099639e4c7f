"""The reference model's log-probabilities: computed once beforehand, or in each step."""

from collections.abc import Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import ops

from keras_collators.arguments import Arguments
from keras_collators.training import models
from keras_collators.training.backend import Tensor
from keras_collators.training.fit_format import FitFormat
from keras_collators.training.preference import pairs
from keras_collators.training.steps import WholeStepModel

Inputs = Tensor | Mapping[str, Tensor]


def _next_token_log_probs(model: keras.Model, x: Inputs, training: bool | None) -> Tensor:
    """`[rows, width]`. The last column has no next token, and never has a weight."""
    ids = x.get("token_ids", x.get("input_ids")) if isinstance(x, Mapping) else x
    if ids is None:
        raise ValueError(
            f"DPO needs a model whose ids are called 'token_ids' or 'input_ids', and "
            f"{model.name!r} takes {sorted(x)}. Rename that input."
        )
    return pairs.token_log_probs(ops.roll(ids, -1, axis=1), model(x, training=training))


@keras.saving.register_keras_serializable(package="keras_collators")
class DPOModel(WholeStepModel):
    """A policy beside a frozen reference, to be fitted with `DPOLoss`.

    Args:
        policy: A causal LM that puts out logits. Fitting this model trains it.
        reference: Another one with the same inputs, and `trainable = False`.

    Takes the policy's inputs, and returns `log policy/reference` of each next token,
    `[rows, width]`.

    >>> ids = keras.Input([None], dtype="int32")
    >>> policy = keras.Model(ids, keras.layers.Embedding(9, 9)(ids))
    >>> reference = keras.models.clone_model(policy)
    >>> reference.set_weights(policy.get_weights())
    >>> reference.trainable = False
    >>> kc.DPOModel(policy, reference)(np.array([[5, 6]])).numpy().tolist()
    [[0.0, 0.0]]
    """

    fit_task = "preference"

    def __init__(self, policy: keras.Model, reference: keras.Model, **kwargs: Any) -> None:
        check = Arguments("DPOModel")
        check.instance("policy", policy, keras.Model, "a Keras model")
        check.instance("reference", reference, keras.Model, "a Keras model")
        if set(map(id, policy.weights)) <= set(map(id, reference.weights)):
            raise ValueError(
                "DPOModel got a reference with the policy's own weights, which would change with "
                "it. Load the model a second time, or use kc.add_reference_log_probs."
            )
        if reference.trainable_weights:
            raise ValueError(
                f"DPOModel got a reference with {len(reference.trainable_weights)} trainable "
                "weights. Set reference.trainable = False."
            )
        super().__init__(**{"autocast": False, **kwargs})
        self.policy, self.reference = policy, reference
        self.built = True

    @property
    def input_keys(self) -> str | list[str]:
        return models.input_keys(self.policy)

    def call(self, inputs: Inputs, training: bool | None = None) -> Tensor:
        reference = _next_token_log_probs(self.reference, inputs, False)
        return _next_token_log_probs(self.policy, inputs, training) - ops.stop_gradient(reference)

    def get_config(self) -> dict[str, Any]:
        both = {key: keras.layers.serialize(getattr(self, key)) for key in ("policy", "reference")}
        return {"name": self.name, **both}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "DPOModel":
        both = {key: keras.layers.deserialize(config[key]) for key in ("policy", "reference")}
        both["reference"].trainable = False
        return cls(**{**config, **both})


class _Scorer(keras.Model):
    """Reduces the logits on the device, since they are far larger than their use."""

    def __init__(self, model: keras.Model) -> None:
        super().__init__(name="scorer")
        self.model = model
        self.built = True

    def call(self, inputs: Inputs) -> Tensor:
        return _next_token_log_probs(self.model, inputs, False)


def add_reference_log_probs(batches: tf.data.Dataset, model: keras.Model) -> tf.data.Dataset:
    """Scores every pair with `model` now, so that training needs no second model.

    Args:
        batches: A finite dataset of `PreferenceCollator` batches. It is read once, and kept in
            memory, so the scores can't part from their pairs. Shuffle and repeat the result.
        model: A causal LM that puts out logits, usually the policy before it is trained.

    Returns:
        The batches with `ref_chosen_logps` and `ref_rejected_logps`, float32 `[pairs]`.

    >>> model = keras.Sequential([keras.Input([None], dtype="int32")])
    >>> model.add(keras.layers.Embedding(2, 2, "zeros"))
    >>> batch = {"input_ids": [[0, 1, 1], [0, 1, 0]], "labels": [[-100, 1, 1], [-100, 1, -100]]}
    >>> [scored] = kc.add_reference_log_probs(tf.data.Dataset.from_tensors(batch), model)
    >>> [round(float(scored[key][0]), 2) for key in ("ref_chosen_logps", "ref_rejected_logps")]
    [-1.39, -0.69]
    """
    owner = "add_reference_log_probs"
    Arguments(owner).instance("batches", batches, tf.data.Dataset, "a tf.data.Dataset")
    if batches.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError(f"{owner} got an endless dataset. Call repeat() on the result instead.")
    if not isinstance(batches.element_spec, Mapping):
        raise ValueError(f"{owner} takes PreferenceCollator's batches. Map FitFormat afterwards.")
    fit_format, scorer = FitFormat("preference", models.input_keys(model)), _Scorer(model)
    stored = []
    for batch in batches:
        # A pair of weight 0 has its scores too.
        x, _, weights = fit_format({k: v for k, v in batch.items() if k != "loss_weights"})
        totals = np.where(np.asarray(weights) != 0, scorer.predict_on_batch(x), 0).sum(axis=1)
        batch = {**batch, **dict(zip(pairs.REFERENCE_KEYS, np.split(totals, 2), strict=True))}
        parts = tf.nest.flatten(batch, expand_composites=True)
        stored.append([tf.io.serialize_tensor(part).numpy() for part in parts])
    if not stored:
        raise ValueError(f"{owner} got no batch. Check the data, and `drop_remainder`.")

    height = batches.element_spec["labels"].shape[0]
    scores = tf.TensorSpec([height and height // 2], tf.float32)
    spec = {**batches.element_spec, **dict.fromkeys(pairs.REFERENCE_KEYS, scores)}

    def restore(serialized: tf.Tensor) -> dict[str, Any]:
        parts = [
            tf.ensure_shape(tf.io.parse_tensor(serialized[index], part.dtype), part.shape)
            for index, part in enumerate(tf.nest.flatten(spec, expand_composites=True))
        ]
        return tf.nest.pack_sequence_as(spec, parts, expand_composites=True)

    return tf.data.Dataset.from_tensor_slices(np.array(stored, object)).map(restore)
