"""Turns a collator's batch into what `Model.fit` takes."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from keras_collators.base_layer import TensorLayer
from keras_collators.ops.checks import require
from keras_collators.training import models, targets

# KerasHub's name for a feature, and the collators'.
_ALIASES = {
    "token_ids": "input_ids",
    "padding_mask": "attention_mask",
    "segment_ids": "token_type_ids",
    "encoder_token_ids": "input_ids",
    "encoder_padding_mask": "attention_mask",
    "decoder_token_ids": "decoder_input_ids",
    "decoder_padding_mask": "decoder_attention_mask",
}
_PACKED_KEYS = {"document_ids", "seq_idx", "cu_seq_lens_q", "cu_seq_lens_k"}
# Alone, a feature called "offsets" is as likely to be a tokenizer's.
_BOUNDARY_KEYS = {*_PACKED_KEYS, "offsets"}


@keras.saving.register_keras_serializable(package="keras_collators")
class FitFormat(TensorLayer):
    """Turns a collator's batch into `(x, y, sample_weight)`.

    This is the one place where causal labels shift; the width is kept. An ignored label, or one
    predicted from padding or from another document, becomes 0 with weight 0. Other labels weigh 1,
    or their value in the feature `loss_weights`.

    Args:
        task: `"masked_lm"`, `"causal_lm"`, `"seq2seq"`, `"token_classification"` or
            `"classification"`.
        keys: What `x` holds: a list of names, a dict from the model's names to the batch's, or
            one name for a bare tensor. KerasHub's names (`token_ids`, `padding_mask`, ...) are
            understood, and missing `segment_ids` are 0. With `mask_positions`, labels and weights
            are gathered to match. `None` gives every feature but `labels` and `loss_weights`,
            which suits only a model that looks its inputs up by name.
        max_predictions: The width of `mask_positions`; by default the batch's. A row with more
            targets is an error. Under XLA, which cannot raise, its weights are NaN.
        ignore_boundaries: Accept a packed or flattened batch although `x` would not tell the
            model where documents end, so that they attend to each other.

    >>> batch = {"input_ids": [[5, 6, 7]], "labels": [[5, -100, 7]]}
    >>> x, y, weights = kc.FitFormat("causal_lm", keys=["token_ids"])(batch)
    >>> x["token_ids"].numpy().tolist(), y.numpy().tolist(), weights.numpy().tolist()
    ([[5, 6, 7]], [[0, 7, 0]], [[0.0, 1.0, 0.0]])
    """

    def __init__(
        self,
        task: str,
        keys: str | Sequence[str] | Mapping[str, str] | None = None,
        *,
        max_predictions: int | None = None,
        ignore_boundaries: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        targets.check_task("FitFormat", task)
        self.task = task
        self.keys = _checked_keys(keys)
        self.max_predictions = max_predictions
        self.ignore_boundaries = ignore_boundaries
        self._gathers = task == "masked_lm" and "mask_positions" in self._sources({}).values()
        if max_predictions is not None and not self._gathers:
            raise ValueError(
                f"FitFormat got max_predictions={max_predictions!r}, which needs task='masked_lm' "
                "and a model that takes 'mask_positions'. Leave it out."
            )
        if max_predictions is not None and (
            type(max_predictions) is not int or max_predictions < 1
        ):
            raise ValueError(
                f"FitFormat got max_predictions={max_predictions!r}. Pass a positive int or None."
            )

    @classmethod
    def for_model(cls, model: keras.Model, task: str | None = None, **options: Any) -> "FitFormat":
        """Makes the format with exactly the keys of a KerasHub task or a Functional model.

        Args:
            model: The model to be fitted. A single unnamed input receives `input_ids`.
            task: Needed for a plain model with an output for each token, whose shape does not
                say whether labels shift.
            **options: `max_predictions` and `ignore_boundaries`.
        """
        if getattr(model, "preprocessor", None) is not None:
            raise ValueError(
                f"FitFormat.for_model got a {type(model).__name__} with a preprocessor, which "
                "would tokenize the collated batch again. Load it with preprocessor=None, or set "
                "model.preprocessor = None."
            )
        keys = models.input_keys(model)
        return cls(task or models.infer_task(model, keys), keys, **options)

    def _to_tensors(self, inputs: Any) -> Any:
        return targets.to_tensors("FitFormat", inputs)

    def call(self, batch: targets.Batch, inputs_only: bool = False) -> Any:
        if inputs_only and (not self._gathers or "mask_positions" in batch):
            return self._select(batch)
        labels, weights = targets.labels_and_weights(
            "FitFormat", batch, self.task, self.ignore_boundaries
        )
        if self._gathers:
            positions, labels, weights = self._gather_targets(labels, weights)
            batch = {**batch, "mask_positions": positions}
        return self._select(batch) if inputs_only else (self._select(batch), labels, weights)

    def model_inputs(self, batch: targets.Batch) -> Any:
        """Returns `x` alone: for `predict`, or between a collator and a model in a served graph."""
        return self(batch, inputs_only=True)

    def _select(self, batch: targets.Batch) -> Any:
        sources = self._sources(batch)
        if _PACKED_KEYS.intersection(batch) and not (
            self.ignore_boundaries or _BOUNDARY_KEYS.intersection(sources.values())
        ):
            raise ValueError(
                f"FitFormat got a packed or flattened batch, but the model takes {list(sources)} "
                "and so would let documents attend to each other. Use a model that takes "
                "'document_ids', such as PackedCausalLM, or pass ignore_boundaries=True."
            )
        if self.keys is None:
            return {key: batch[key] for key in sources}
        x = {key: _find(batch, source) for key, source in sources.items()}
        return x[self.keys] if isinstance(self.keys, str) else x

    def _sources(self, batch: targets.Batch) -> Mapping[str, str]:
        if self.keys is None:
            return {key: key for key in batch if key not in ("labels", "loss_weights")}
        return {self.keys: self.keys} if isinstance(self.keys, str) else self.keys

    def _gather_targets(self, labels: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, ...]:
        rows, width = tf.shape(labels)[0], tf.shape(labels)[1]
        slots = self.max_predictions or labels.shape[1] or width
        is_target = tf.cast(weights != 0, tf.int32)
        counts = tf.reduce_sum(is_target, axis=1, keepdims=True)
        if self.max_predictions:
            require(
                tf.reduce_all(counts <= slots),
                f"FitFormat got a row with {{}} targets, and max_predictions={slots}. Raise it, or "
                "give MaskedLMCollator the same max_predictions.",
                tf.reduce_max(counts),
            )
        ordinals = tf.broadcast_to(tf.range(slots) + 1, [rows, slots])
        # An unused slot finds the position past the end, where an empty label is put.
        positions = tf.searchsorted(tf.cumsum(is_target, axis=1), ordinals)
        labels, weights = (
            tf.gather(tf.pad(values, [[0, 0], [0, 1]]), positions, batch_dims=1)
            for values in (labels, weights)
        )
        weights = tf.where(counts <= slots, weights, float("nan"))
        return tf.where(positions < width, positions, 0), labels, weights

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "task": self.task,
            "keys": dict(self.keys) if isinstance(self.keys, Mapping) else self.keys,
            "max_predictions": self.max_predictions,
            "ignore_boundaries": self.ignore_boundaries,
        }


def _checked_keys(keys: Any) -> str | dict[str, str] | None:
    if isinstance(keys, str | None):
        return keys
    if isinstance(keys, Iterable):
        pairs = list(keys.items() if isinstance(keys, Mapping) else ((key, key) for key in keys))
        if pairs and all(isinstance(name, str) for pair in pairs for name in pair):
            return dict(pairs)
    raise ValueError(
        f"FitFormat got keys={keys!r}. Pass the names of the model's inputs, or a dict from them "
        "to the batch's names."
    )


def _find(batch: targets.Batch, key: str) -> tf.Tensor:
    source = key if key in batch else _ALIASES.get(key, key)
    if source in batch:
        return targets.dense_feature("FitFormat", batch, source)
    if source == "token_type_ids":
        return tf.zeros_like(_find(batch, "input_ids"))
    if source == "attention_mask" and "document_ids" in batch:
        return tf.sign(_find(batch, "document_ids"))
    also = "" if source == key else f" (or {source!r})"
    fix = (
        "Give the collator a decoder_start_token_id."
        if source.startswith("decoder_")
        else "Add it, or name its source: FitFormat(task, keys={model_key: batch_key})."
    )
    raise ValueError(
        f"FitFormat: the model needs {key!r}{also}, and the batch has only {sorted(batch)}. {fix}"
    )
