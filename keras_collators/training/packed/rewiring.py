"""Runs a backbone's own graph with stand-ins for some of its layers, and changes none of them."""

import functools
from collections.abc import Mapping
from typing import Any

import keras
from keras import ops

from keras_collators.keys import PADDING_MASK, TOKEN_IDS, VISION_MASK
from keras_collators.training.backend import Tensor
from keras_collators.training.packed import likeness, windows
from keras_collators.training.packed.adapters import ADAPTERS, Call, Documents
from keras_collators.training.packed.families import hub_classes
from keras_collators.training.packed.remat import RecomputedBlocks


class _StandIn:
    """Called through its adapter, and in all else the layer."""

    def __init__(self, adapter: Call, layer: keras.Layer, documents: Documents) -> None:
        self._adapter, self._layer, self._documents = adapter, layer, documents

    def __call__(self, *args: Tensor, **kwargs: Any) -> Tensor:
        return self._adapter(self._layer, self._documents, *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._layer, name)


def hidden_states(
    backbone: keras.Model,
    token_ids: Tensor,
    documents: Documents,
    training: bool | None,
    remat: bool,
) -> Tensor:
    """The backbone's output, with each document computed as if it were alone."""
    # Padding is a document of its own, so that no softmax is empty.
    given = {TOKEN_IDS: token_ids, PADDING_MASK: ops.ones_like(token_ids)}
    if documents.vision_mask is not None:
        given[VISION_MASK] = documents.vision_mask
    inputs = [given.get(each.name, ops.zeros_like(token_ids)) for each in backbone.inputs]
    blocks = getattr(backbone, "language_model", backbone).transformer_layers
    # Each layer is told: on JAX, and in a second pass, there is no outer call to inherit it from.
    mode: dict[str, Any] = {} if training is None else {"training": training}
    run_block = functools.partial(RecomputedBlocks(functools.partial(_rewired, taken={})), **mode)
    taken = dict.fromkeys(map(id, blocks), run_block) if remat else {}

    def call(operation: keras.Operation, *args: Tensor, **kwargs: Any) -> Tensor:
        if not isinstance(operation, keras.Layer):
            return operation(*args, **kwargs)
        return _rewired(operation, documents, taken)(*args, **kwargs | mode)

    # `keras.models.clone_model` is this method's public face, but it can't add an input.
    hidden = backbone._run_through_graph(inputs, operation_fn=lambda op: op, call_fn=call)
    if documents.masks_given != len(blocks):
        raise ValueError(
            f"Only {documents.masks_given} of the {len(blocks)} blocks of this "
            f"{type(backbone).__name__} could be told where documents end: its layers are not "
            "KerasHub's known ones. Train it on padded rows, from kc.data.collate."
        )
    return hidden


def _rewired(layer: keras.Layer, documents: Documents, taken: Mapping[int, Call]) -> Call:
    """The layer, or a stand-in that holds the same weights and lives for one call.

    `taken` has, by a layer's `id`, an adapter that takes over the layer with all its parts.
    """
    if id(layer) in taken:
        return _StandIn(taken[id(layer)], layer, documents)
    adapter = next((ADAPTERS[name] for name in hub_classes(layer) if name in ADAPTERS), None)
    parts: dict[str, Any]
    parts = {} if isinstance(layer, keras.Model) else _rewired_parts(layer, documents, taken)
    if documents.branches is not None:
        parts |= windows.by_position(layer, documents)
    layer = likeness.twin(layer, **parts) if parts else layer
    return _StandIn(adapter, layer, documents) if adapter else layer


def _rewired_parts(
    layer: keras.Layer, documents: Documents, taken: Mapping[int, Call]
) -> dict[str, Call | list[Call]]:
    parts: dict[str, Call | list[Call]] = {}
    attributes = likeness.attributes(layer)
    for name, part in attributes.items():
        if name == "transformer_layers":
            parts[name] = [_rewired(block, documents, taken) for block in part]
        elif isinstance(part, keras.Layer):
            parts[name] = _rewired(part, documents, taken)
    return {name: new for name, new in parts.items() if new is not attributes[name]}
