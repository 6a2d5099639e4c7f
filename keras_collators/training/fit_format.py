"""Turns a collator's batch into what `Model.fit` takes."""

import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.base_layer import TensorLayer
from keras_collators.features.roles import Declarations
from keras_collators.features.table import Role, checked_roles
from keras_collators.keys import LABELS, LOSS_WEIGHTS, MASK_POSITIONS
from keras_collators.keywords import LayerOptions, spelled_out
from keras_collators.migrations.iterator_checkpoints import keep_map_sequential
from keras_collators.ops import checks
from keras_collators.training import backend, class_weights, model_inputs, readiness, signatures
from keras_collators.training.batches import Batch, Collated, to_tensors
from keras_collators.training.image_layouts import ImageLayout
from keras_collators.training.model_inputs import Shapes, gather_masked
from keras_collators.training.preference import sides
from keras_collators.training.signatures import Names
from keras_collators.training.targets import (
    Target,
    check_next_tokens,
    check_unread,
    default_keys,
    read,
)
from keras_collators.training.tasks import OF_ANSWERS, SHIFTED, check_task


class FormatOptions(LayerOptions, total=False):
    """The arguments of `FitFormat` that `for_model` hands on."""

    targets: Names | None
    class_weight: Sequence[float] | Mapping[Any, Any] | None
    features: Mapping[str, Role] | None
    max_predictions: int | None
    ignore_boundaries: bool
    check_labels: bool
    empty_media: Shapes | None
    image_seq_length: int | None
    pooling_kernel_size: int | None


@keras.saving.register_keras_serializable(package="keras_collators")
class FitFormat(TensorLayer):
    """Turns a collator's batch into `(x, y, sample_weight)`.

    This is the one place where causal labels shift; the width is kept. An ignored label, or one
    predicted from padding or from another document, becomes 0 with weight 0. Other labels weigh 1,
    times their token's or example's value in the feature `loss_weights`. Under XLA, which cannot
    raise, a batch that fails a check has weights of NaN.

    Args:
        task: `"masked_lm"`, `"causal_lm"`, `"seq2seq"`, `"token_classification"`,
            `"classification"`, `"question_answering"`, `"retrieval"`, `"preference"`,
            `"unpaired_preference"`, `"reward"` or `"rollouts"`.
        keys: What `x` holds: a list of names, a dict from the model's names to the batch's, or
            one name for a bare tensor. KerasHub's names (`token_ids`, `padding_mask`, ...) are
            understood, and missing `segment_ids` are 0. With `mask_positions`, labels and weights
            are gathered to match. `branch_ids` is left out where the batch has none. `None` gives
            every feature but the targets and their weights, which suits only a model that looks
            its inputs up by name.
        targets: What `y` and the weights hold, for a model with several heads: a list of features,
            or a dict from the model's outputs to features. `task` applies to `labels`; any other
            is read by its role.
        class_weight: A list of weights or a dict from classes to them, for `labels`. For other
            targets, a dict from features to such weights.
        features: The roles of targets and of `loss_weights`, where the name doesn't say.
        max_predictions: The width of `mask_positions`; by default the batch's. A row with more
            targets is an error.
        ignore_boundaries: Accept a packed or flattened batch although `x` would not tell the
            model where documents end, so that they attend to each other.
        check_labels: Refuse causal labels that are not their own tokens, and pairs whose rows have
            different prompts.
        empty_media: For a multimodal model's images and sound, the shape of a row of zeros that
            stands in when the batch is text alone. `for_model` sets it.
        image_seq_length, pooling_kernel_size: How Gemma 3's and PaliGemma's, or Gemma 4's, images
            become tokens, for KerasHub's own tasks. `for_model` sets them.

    >>> batch = {"input_ids": [[5, 6, 7]], "labels": [[5, -100, 7]]}
    >>> x, y, weights = kc.FitFormat("causal_lm", keys=["token_ids"])(batch)
    >>> x["token_ids"].numpy().tolist(), y.numpy().tolist(), weights.numpy().tolist()
    ([[5, 6, 7]], [[0, 7, 0]], [[0.0, 1.0, 0.0]])

    Each task gives its own `y`. A negative label, and padding, have the weight 0.

    - "causal_lm" gives `labels` moved one to the left. The last position weighs 0.
    - "masked_lm", which is also for permutation LM, and "token_classification" give `labels`.
    - "seq2seq", which is also for speech and denoisers, gives `labels`, and goes by the decoder's
      padding.
    - "classification", which is also for multiple choice and regression, gives a label for each
      example. It ignores -100, and the integer -1 that test splits give to an example without a
      label. Among floats only -100 is ignored, so give scores and ±1 labels as floats.
    - "question_answering" gives the tuple `(start_positions, end_positions)`, and ignores -100.
    - "retrieval" gives `labels` as for classification, or else each row's own index, which is the
      right column of a `[queries, texts]` matrix of scores.
    - The other four give what the losses of whole answers take.

    A key of `x` comes from the feature of that name, except for these:

    - `token_ids` come from `input_ids`, and `padding_mask` from `attention_mask` or else
      `document_ids > 0`. So do `encoder_token_ids` and `encoder_padding_mask`. With any other
      prefix, such as `decoder_` or `query_`, they come from the features with that prefix.
    - `segment_ids` come from `token_type_ids`, and `encoder_features` from `input_features`.
    - `document_ids` come from whatever marks the boundaries, or else from `attention_mask`. A
      decoder's missing `position_ids` count a padded row's tokens from 0.
    - `images` come from `pixel_values`, and `vision_indices` from `vision_mask`. PaliGemma's rows
      lose their placeholders, and its `response_mask` begins at the first target.
    - For text alone, a multimodal Gemma's `images`, `vision_mask` and the like are empty. A Gemma 3
      gets a blank image, unless its `vision_encoder` is frozen.

    With several heads, an example's `loss_weights` count for each, and a token's for `labels`
    alone. A class that a dict of `class_weight` lacks weighs 1. Under the JAX and torch backends a
    direct call gives NumPy arrays, which `train_on_batch` takes.

    These batches are refused, unless you say that you mean them:

    - Causal labels that are tags, masked tokens or shifted beforehand need `check_labels=False`.
    - A causal batch with a `loss_mask` or the like that nothing has read, or with a boolean `label`
      that is false, needs that name in `features`.
    - Packed rows need `ignore_boundaries=True`, or `keys` with one of `document_ids`, `seq_idx`,
      `seq_lengths`, `offsets`, `cu_seq_lens_q` and `cu_seq_lens_k`. `position_ids` will do where
      they alone mark the boundaries. A batch with a `prefix_mask` needs that key.
    """

    def __init__(
        self,
        task: str,
        keys: Names | None = None,
        *,
        targets: Names | None = None,
        class_weight: Sequence[float] | Mapping[Any, Any] | None = None,
        features: Mapping[str, Role] | None = None,
        max_predictions: int | None = None,
        ignore_boundaries: bool = False,
        check_labels: bool = True,
        empty_media: Shapes | None = None,
        image_seq_length: int | None = None,
        pooling_kernel_size: int | None = None,
        **kwargs: Unpack[LayerOptions],
    ) -> None:
        super().__init__(**kwargs)
        check_task("FitFormat", task)
        self.task = task
        keys = _checked_names("keys", keys, "inputs")
        self.keys = dict(zip(keys, keys, strict=True)) if isinstance(keys, tuple) else keys
        self.targets = _checked_names("targets", targets, "outputs")
        self.class_weight = class_weights.by_target(class_weight, tf.nest.flatten(self._heads()))
        self.features = checked_roles("FitFormat", features)
        self.max_predictions = Arguments(self).optional("max_predictions", max_predictions)
        self.ignore_boundaries = ignore_boundaries
        self.check_labels = Arguments(self).flag("check_labels", check_labels)
        self.empty_media = dict(empty_media or {})
        self.image_seq_length = Arguments(self).optional("image_seq_length", image_seq_length)
        self.pooling_kernel_size = Arguments(self).optional(
            "pooling_kernel_size", pooling_kernel_size
        )
        self._model: Callable[[], keras.Model | None] = lambda: None
        self._gathers = task == "masked_lm" and MASK_POSITIONS in tf.nest.flatten(keys)
        if max_predictions is not None and not self._gathers:
            raise ValueError(
                f"FitFormat got max_predictions={max_predictions!r}, which needs task='masked_lm' "
                "and a model that takes 'mask_positions'. Leave it out."
            )
        if task in OF_ANSWERS and self.class_weight:
            raise ValueError(
                f"FitFormat got a class_weight, and with task={task!r} whole answers are scored. "
                "Give each example a value of 'loss_weights'."
            )

    @classmethod
    @spelled_out
    def for_model(
        cls, model: keras.Model, task: str | None = None, **options: Unpack[FormatOptions]
    ) -> "FitFormat":
        """Makes the format with exactly the keys of a KerasHub task or a Functional model.

        Args:
            model: The model to be fitted. A single unnamed input receives `input_ids`.
            task: Needed for a plain model with an output for each token, whose shape does not
                say whether labels shift. A loss of whole answers says it, once it is compiled.
            **options: The other arguments. Outputs named as features, or `start…` and `end…`,
                need no `targets`.

        This method, and this package's models, refuse three more mistakes:

        - A model has no weight to train, as when `enable_lora` found no layer. If you mean that,
          set `model.trainable = False`.
        - Adam or AdamW has bfloat16 weights, which Keras would leave unchanged. Use
          "mixed_bfloat16".
        - The optimizer accumulates the means of batches of tokens. Use `kc.normalize_weights`, or
          give the loss `reduction="mean_with_sample_weight"`.

        On TensorFlow without XLA, Keras ends a dataset of unknown length by starting one more step,
        which counts in the logged loss if the batch size is static. This package's models and
        losses prevent that. For a compiled model with another loss or a regularizer this method
        does, by leaving the batch size of `x` open. With several heads or replicas, pass
        `jit_compile=True` or `steps_per_execution=2` to `compile`.
        """
        if getattr(model, "preprocessor", None) is not None:
            raise ValueError(
                f"FitFormat.for_model got a {type(model).__name__} with a preprocessor, which "
                "would tokenize the collated batch again. Load it with preprocessor=None, or set "
                "model.preprocessor = None."
            )
        keys = signatures.input_keys(model)
        task = task or signatures.infer_task(model, keys)
        given = _checked_names("targets", options.pop("targets", None), "outputs")
        if task in SHIFTED:
            options.setdefault("empty_media", signatures.empty_media(model))
            options = signatures.image_options(model) | options  # type: ignore[assignment]
        options["targets"] = signatures.head_targets(model, task, given)
        layer = cls(task, keys, **options)
        readiness.check(model, task)
        layer._model = weakref.ref(model)  # It may be compiled later, so each call looks again.
        return layer

    def _to_tensors(self, inputs: Any) -> Any:
        return to_tensors("FitFormat", inputs)

    def call(
        self, batch: Batch, inputs_only: bool = False, declared: Declarations | None = None
    ) -> Any:
        features = {**(declared.features if declared else {}), **self.features}
        collated = Collated("FitFormat", dict(batch), features)
        with checks.collected() as of_images:
            collated.batch = batch = self._with_images(collated)
        if inputs_only and (not self._gathers or MASK_POSITIONS in batch):
            return backend.for_any_backend(self._select(collated))
        if model := self._model():
            readiness.check(model, self.task)
        heads = LABELS if inputs_only else self._heads()
        with checks.collected() as unraised:
            found = {key: self._target(collated, key) for key in tf.nest.flatten(heads)}
            if self._gathers:
                main = found.get(LABELS) or self._target(collated, LABELS)
                positions, found[LABELS] = gather_masked(main, self.max_predictions)
                collated.batch = {**batch, MASK_POSITIONS: positions}
            x = self._select(collated)
        if inputs_only:
            return backend.for_any_backend(x)
        keep_map_sequential()
        y = tf.nest.map_structure(lambda key: found[key].labels, heads)
        weights = tf.nest.map_structure(lambda key: found[key].weights, heads)
        if unraised := [*of_images, *unraised]:
            factor = tf.where(tf.reduce_all(unraised), 1.0, float("nan"))
            weights = tf.nest.map_structure(lambda each: each * factor, weights)
        if model and isinstance(heads, str) and readiness.counts_an_empty_step(model):
            x = tf.nest.map_structure(_with_unknown_height, x)
        return backend.for_any_backend((x, y, weights))

    def model_inputs(self, batch: Batch) -> Any:
        """Returns `x` alone: for `predict`, or between a collator and a model in a served graph."""
        return self(batch, inputs_only=True)

    def _heads(self) -> Names:
        """The features of `y`, in its structure."""
        if self.targets is None:
            keys = default_keys(self.task)
            return keys if len(keys) > 1 else keys[0]
        if isinstance(self.targets, Mapping):
            return dict(self.targets)
        return self.targets if isinstance(self.targets, str) else tuple(self.targets)

    def _with_images(self, batch: Collated) -> Batch:
        if self.task not in SHIFTED:
            return batch.batch
        model = getattr(self._model(), "policy", self._model())
        name = f"this {type(getattr(model, 'backbone', model)).__name__}" if model else "the model"
        layout = ImageLayout(self.image_seq_length, self.pooling_kernel_size)
        return layout.laid_out(batch, tf.nest.flatten(self.keys or []), name)

    def _target(self, batch: Collated, key: str) -> Target:
        if key == LABELS and (self.check_labels or self.task in OF_ANSWERS):
            sides.check_kind(batch, self.task)
        target = read(batch, self.task, key, not self.ignore_boundaries)
        if key == LABELS:
            check_unread(batch, tf.nest.flatten([self.keys, self._heads()]), self.task, target)
        if self.check_labels and key == LABELS and self.task in SHIFTED:
            check_next_tokens(batch, target)
        if key in self.class_weight:
            target = class_weights.apply(key, target, self.class_weight[key])
        if self.task not in OF_ANSWERS or key != LABELS:
            return target
        if self.check_labels:
            sides.check_prompts(batch, self.task)
        return sides.with_answers(batch, self.task, target)

    def _select(self, batch: Collated) -> Any:
        keys = dict(self.keys) if isinstance(self.keys, Mapping) else self.keys
        if isinstance(keys, dict):
            spare = model_inputs.spare(batch, keys.values())
            keys = {name: source for name, source in keys.items() if source not in spare}
        taken = tf.nest.flatten(keys or [])
        model_inputs.check_branches(batch, taken)
        if not self.ignore_boundaries:
            model_inputs.check_boundaries(batch, taken, self.task)
        if keys is None:
            spent = {batch.labels_key, LOSS_WEIGHTS, *tf.nest.flatten(self._heads())}
            spent |= set(sides.SPENT.get(self.task, ()))
            return {key: value for key, value in batch.batch.items() if key not in spent}
        if self.task in SHIFTED:
            batch.batch = {**batch.batch, **model_inputs.for_text(batch, taken, self.empty_media)}
        return tf.nest.map_structure(lambda source: model_inputs.find(batch, source), keys)

    def get_config(self) -> dict[str, Any]:
        return {
            **super().get_config(),
            "task": self.task,
            "keys": dict(self.keys) if isinstance(self.keys, Mapping) else self.keys,
            "targets": None if self.targets is None else self._heads(),
            "class_weight": {
                key: dict(weights) if isinstance(weights, Mapping) else list(weights)
                for key, weights in self.class_weight.items()
            },
            "features": dict(self.features),
            "max_predictions": self.max_predictions,
            "ignore_boundaries": self.ignore_boundaries,
            "check_labels": self.check_labels,
            "empty_media": {key: list(shape) for key, shape in self.empty_media.items()},
            "image_seq_length": self.image_seq_length,
            "pooling_kernel_size": self.pooling_kernel_size,
        }


def _with_unknown_height(feature: tf.Tensor) -> tf.Tensor:
    """In a graph, makes whoever counts the rows wait for them."""
    shape = [None, *feature.shape[1:]] if feature.shape.rank else []
    return tf.compat.v1.placeholder_with_default(feature, shape)


def _checked_names(
    argument: str, names: Any, ends: str
) -> str | tuple[str, ...] | dict[str, str] | None:
    if isinstance(names, str | None):
        return names
    if isinstance(names, Iterable):
        listed = dict(names) if isinstance(names, Mapping) else tuple(names)
        flat = [*listed, *listed.values()] if isinstance(listed, dict) else listed
        if flat and all(isinstance(name, str) for name in flat):
            return listed
    raise ValueError(
        f"FitFormat got {argument}={names!r}. Pass the names of the model's {ends}, or a dict from "
        "them to the batch's names."
    )
