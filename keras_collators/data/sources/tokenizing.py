"""The tokenizers that the text functions take."""

from typing import Protocol, cast

import keras
import tensorflow as tf


class Spec(Protocol):
    @property
    def eos_token_id(self) -> int | None: ...


class GraphTokenizer(Protocol):
    """What the text functions use of a `kc.Tokenizer`."""

    add_special_tokens: bool

    @property
    def spec(self) -> Spec: ...

    @property
    def leading_ids(self) -> tuple[int, ...]: ...

    @property
    def trailing_ids(self) -> tuple[int, ...]: ...

    def encode(self, texts: tf.Tensor) -> tf.RaggedTensor: ...

    def __call__(self, texts: tf.Tensor) -> dict[str, tf.RaggedTensor]: ...


def in_graph(function: str, tokenizer: GraphTokenizer | keras.Layer) -> GraphTokenizer:
    """Ours as it is, and KerasHub's as ours, whose ids are exact and which can be checkpointed."""
    if hasattr(tokenizer, "leading_ids"):
        return cast(GraphTokenizer, tokenizer)
    if hasattr(getattr(tokenizer, "tokenizer", tokenizer), "get_vocabulary"):
        # By the name that saved models know it by, since this part imports no layer.
        ours = keras.saving.get_registered_object("keras_collators>Tokenizer")
        return ours.from_keras_hub(tokenizer)
    raise TypeError(
        f"{function} tokenizes in the graph, so it needs a kc.Tokenizer or a KerasHub tokenizer, "
        f"got {type(tokenizer).__name__}. Load one with kc.Tokenizer.from_pretrained(name)."
    )
