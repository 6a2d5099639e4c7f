"""SavedModel export for string, ragged and dense inputs."""

import os
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from keras_collators.ops.compilation import without_xla
from keras_collators.ops.rows import Feature

_Spec: TypeAlias = tf.TensorSpec | tf.RaggedTensorSpec
_Specs: TypeAlias = _Spec | Mapping[str, _Spec]
# What a function may use without listing it among its variables.
_UNLISTED_STATE = (tf.random.Generator, tf.saved_model.experimental.TrackableResource)


def export(
    model_or_layer: keras.layers.Layer,
    path: str | os.PathLike[str],
    input_signature: _Specs | Sequence[_Specs],
    *,
    training: bool = False,
) -> None:
    """Writes a SavedModel that runs without Keras, this package or XLA.

    The loaded object's `serve(inputs)` takes and returns what the model does. The signature
    `serving_default`, for TensorFlow Serving, has named dense tensors only. A bare input is called
    `inputs`, a bare output `outputs`, and a ragged `name` travels as `name_values` and
    `name_row_lengths`. Import `tensorflow_text` before loading a model that holds a tokenizer.

    Args:
        model_or_layer: A Keras model or layer of one argument.
        path: The folder to write.
        input_signature: A `tf.TensorSpec`, a `tf.RaggedTensorSpec` or a dict of them, with or
            without the list around it that `tf.function` wants.
        training: Passed to the model. With `True`, a random collator corrupts, afresh each call.

    >>> import tempfile
    >>> layer = kc.PaddingCollator(kc.TokenizerSpec(10, pad_token_id=0))
    >>> with tempfile.TemporaryDirectory() as path:
    ...     kc.export(layer, path, tf.RaggedTensorSpec([None, None], tf.int32))
    ...     loaded = tf.saved_model.load(path)
    >>> loaded.serve(tf.ragged.constant([[5, 6], [7]]))["input_ids"].numpy().tolist()
    [[5, 6], [7, 0]]
    """
    if (backend := keras.backend.backend()) != "tensorflow":
        raise ValueError(
            f"export needs Keras's TensorFlow backend, and this process runs on {backend!r}. Save "
            "the model as a .keras file, and export it from a process with "
            "KERAS_BACKEND=tensorflow."
        )
    if not isinstance(model_or_layer, keras.layers.Layer):
        raise ValueError(
            f"export got model_or_layer={model_or_layer!r}. Pass a Keras model or layer; to join "
            "several, keep them as attributes of a keras.Model, so that their state is found."
        )
    specs = _checked_specs(input_signature)
    named_specs = _by_name(specs, "inputs")

    @tf.function(input_signature=[specs], autograph=False)
    def serve(inputs: Any) -> Any:
        with without_xla():
            return model_or_layer(inputs, training=training)

    @tf.function(autograph=False)
    def serving_default(**parts: tf.Tensor) -> dict[str, tf.Tensor]:
        inputs = [_join(name, spec, parts) for name, spec in named_specs.items()]
        outputs = _by_name(serve(keras.tree.pack_sequence_as(specs, inputs)), "outputs")
        return {key: part for item in outputs.items() for key, part in _split(*item).items()}

    part_specs = {part.name: part for item in named_specs.items() for part in _part_specs(*item)}
    signature = serving_default.get_concrete_function(**part_specs)

    # Saving the model itself would also save its optimizer, and trace its other functions.
    root = tf.Module()
    root.serve = serve
    root.state = list(serve.get_concrete_function().variables) + [
        part
        for part in tf.train.TrackableView(model_or_layer).descendants()
        if isinstance(part, _UNLISTED_STATE)
    ]
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(root, os.fspath(path), {"serving_default": signature}, options)


def _checked_specs(signature: object) -> _Specs:
    specs = (
        signature[0] if isinstance(signature, list | tuple) and len(signature) == 1 else signature
    )
    leaves = list(specs.values()) if isinstance(specs, Mapping) else [specs]
    if not leaves or not all(isinstance(leaf, _Spec) for leaf in leaves):
        raise ValueError(
            f"export got input_signature={signature!r}. Pass a tf.TensorSpec, a "
            "tf.RaggedTensorSpec or a dict of them, such as tf.TensorSpec([None], tf.string)."
        )
    return dict(specs) if isinstance(specs, Mapping) else specs


def _by_name(structure: Any, bare_name: str) -> dict[str, Any]:
    """Names each leaf by its path: `key`, `outputs`, or `outputs_0_key` inside a tuple."""
    prefix = () if isinstance(structure, Mapping) else (bare_name,)
    return {
        "_".join(map(str, (*prefix, *path))): leaf
        for path, leaf in keras.tree.flatten_with_path(structure)
    }


def _lengths_name(name: str, axis: int) -> str:
    return f"{name}_row_lengths" + ("" if axis == 1 else f"_{axis}")


def _part_specs(name: str, spec: _Spec) -> list[tf.TensorSpec]:
    if isinstance(spec, tf.TensorSpec):
        return [tf.TensorSpec(spec.shape, spec.dtype, name)]
    values = tf.TensorSpec(
        [None, *spec.shape[spec.ragged_rank + 1 :]], spec.dtype, f"{name}_values"
    )
    return [values] + [
        tf.TensorSpec(
            [spec.shape[0] if axis == 1 else None], spec.row_splits_dtype, _lengths_name(name, axis)
        )
        for axis in range(1, spec.ragged_rank + 1)
        if spec.shape[axis] is None
    ]


def _join(name: str, spec: _Spec, parts: Mapping[str, tf.Tensor]) -> Feature:
    if isinstance(spec, tf.TensorSpec):
        return parts[name]
    rows = parts[f"{name}_values"]
    for axis in range(spec.ragged_rank, 0, -1):
        if spec.shape[axis] is None:
            rows = tf.RaggedTensor.from_row_lengths(rows, parts[_lengths_name(name, axis)])
        else:
            length = tf.constant(spec.shape[axis], spec.row_splits_dtype)
            nrows = spec.shape[0] if axis == 1 else None
            rows = tf.RaggedTensor.from_uniform_row_length(rows, length, nrows)
    return rows


def _split(name: str, value: Feature) -> dict[str, tf.Tensor]:
    if not isinstance(value, tf.RaggedTensor):
        return {name: value}
    lengths = enumerate(value.nested_row_lengths(), start=1)
    return {f"{name}_values": value.flat_values} | {_lengths_name(name, i): n for i, n in lengths}
