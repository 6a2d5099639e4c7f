"""Other libraries' tokenizers as ours, for the layers that tokenize in the graph."""

from typing import Any

import keras

from keras_collators.arguments import Arguments
from keras_collators.tokenizers.options import ROLES
from keras_collators.tokenizers.tokenizer import Tokenizer


def to_tokenizer(check: Arguments, tokenizer: Any) -> Tokenizer:
    if isinstance(tokenizer, Tokenizer):
        return tokenizer
    if hasattr(tokenizer, "backend_tokenizer"):
        named = {k: str(v) for k, v in tokenizer.special_tokens_map.items() if k.endswith("_token")}
        roles: dict[str, Any] = {role: named.get(role) for role in ROLES}
        return Tokenizer(
            tokenizer.backend_tokenizer.to_str(),
            chat_template=tokenizer.chat_template,
            special_tokens_map=named,
            **roles,
        )
    wanted = "a kc.Tokenizer, or transformers' fast one, or KerasHub's"
    fix = "Load one with kc.Tokenizer.from_pretrained."
    check.instance("tokenizer", tokenizer, keras.layers.Layer, wanted, fix)
    return Tokenizer.from_keras_hub(tokenizer)
