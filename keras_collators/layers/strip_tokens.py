"""Removing ids from rows."""

from collections.abc import Iterable, Mapping
from typing import Any, Unpack

import keras

from keras_collators.arguments import Arguments
from keras_collators.base_layer import TensorLayer
from keras_collators.features import conversion
from keras_collators.keys import INPUT_IDS
from keras_collators.keywords import LayerOptions
from keras_collators.ops import stripping
from keras_collators.ops.rows import Feature


@keras.saving.register_keras_serializable(package="keras_collators")
class StripTokens(TensorLayer):
    """Drops the given ids along the last axis.

    Takes dense or ragged ids of any rank from 1, or a batch that holds `input_ids`, and returns
    ids alone: ragged from rank 2. Under XLA the result's size is dynamic, bounded by the input's.

    >>> kc.StripTokens([0, 3])([[5, 3, 6, 0], [3, 0]]).to_list()
    [[5, 6], []]
    """

    def __init__(self, token_ids: int | Iterable[int], **kwargs: Unpack[LayerOptions]) -> None:
        super().__init__(**kwargs)
        listed = token_ids if isinstance(token_ids, Iterable) else [token_ids]
        check = Arguments(self)
        self.token_ids = tuple(check.integer("token_ids", i, -(2**63), 2**63 - 1) for i in listed)

    def _to_tensors(self, inputs: Any) -> Feature:
        if isinstance(inputs, Mapping):
            if INPUT_IDS not in inputs:
                raise ValueError(f"StripTokens needs `input_ids`, and got only {sorted(inputs)}.")
            inputs = inputs[INPUT_IDS]
        return conversion.to_tensor(INPUT_IDS, inputs)

    def call(self, inputs: Feature) -> Feature:
        if not inputs.dtype.is_integer or not inputs.shape.rank:
            raise TypeError(
                "StripTokens takes integer ids of a known rank from 1, not "
                f"{inputs.dtype.name} of shape {inputs.shape}."
            )
        return stripping.strip(inputs, self.token_ids)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "token_ids": list(self.token_ids)}
