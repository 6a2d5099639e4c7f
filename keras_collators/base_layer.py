"""What every layer of this package needs from Keras."""

from typing import Any, Unpack

import keras
import tensorflow as tf

from keras_collators.features import conversion
from keras_collators.keywords import ConstructorSignature, LayerOptions
from keras_collators.ops import compilation


class TensorLayer(keras.layers.Layer):
    """A layer of TensorFlow ops that also takes Python values and runs under any Keras backend.

    `dtype` is the type of the input that `keras.Sequential` makes for its first layer. The layer
    itself casts nothing to it.
    """

    __signature__ = ConstructorSignature()
    # How many inner axes of nested lists are ragged whatever their lengths.
    ragged_rank = 1

    def __init__(self, **kwargs: Unpack[LayerOptions]) -> None:
        super().__init__(**{"dtype": "int32", **kwargs, "autocast": False})
        self.built = True

    def _to_tensors(self, inputs: Any) -> Any:
        return conversion.to_batch(inputs, self.ragged_rank)

    # No control flow here depends on a tensor, and AutoGraph would add seconds to each trace.
    @tf.autograph.experimental.do_not_convert
    def __call__(self, inputs: Any, *extra: Any, **kwargs: Any) -> Any:
        if extra:
            raise TypeError(
                f"{type(self).__name__} takes one batch, and got {1 + len(extra)} positional "
                "arguments. Put all features in one dict, and pass options by keyword."
            )
        if _is_symbolic(inputs):
            return super().__call__(inputs, **kwargs)
        inputs = self._to_tensors(inputs)
        if keras.backend.backend() == "tensorflow":
            return super().__call__(inputs, **kwargs)
        # Keras would turn the tensors of a tf.data pipeline into those of its own backend.
        return self.call(inputs, **kwargs)

    def compute_output_spec(self, inputs: Any, **kwargs: Any) -> Any:
        tensors = {name: value for name, value in kwargs.items() if _is_symbolic(value)}

        def call(inputs: Any, tensors: dict[str, Any]) -> Any:
            return self.call(self._to_tensors(inputs), **{**kwargs, **tensors})

        specs = keras.tree.map_structure(_to_spec, (inputs, tensors))
        with compilation.without_xla():
            traced = tf.function(call, autograph=False).get_concrete_function(*specs)
        return tf.nest.map_structure(_to_symbolic, traced.structured_outputs)


def _is_symbolic(value: Any) -> bool:
    if isinstance(value, dict):
        return any(map(_is_symbolic, value.values()))
    if isinstance(value, list | tuple) and value:
        return isinstance(value[0], keras.KerasTensor)
    return isinstance(value, keras.KerasTensor)


def _to_spec(tensor: keras.KerasTensor) -> tf.TypeSpec:
    if tensor.ragged:
        return tf.RaggedTensorSpec(tensor.shape, tensor.dtype, tensor.ragged_rank)
    return tf.TensorSpec(tensor.shape, tensor.dtype)


def _to_symbolic(tensor: Any) -> keras.KerasTensor:
    shape, dtype = tensor.shape.as_list(), tensor.dtype.name
    if isinstance(tensor, tf.RaggedTensor | tf.RaggedTensorSpec):
        return keras.KerasTensor(shape, dtype, ragged=True, ragged_rank=tensor.ragged_rank)
    return keras.KerasTensor(shape, dtype)
