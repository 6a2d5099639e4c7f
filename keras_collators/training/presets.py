"""Saves a tuned decoder with its tokenizer, as a folder that KerasHub loads."""

import json
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

import keras

from keras_collators.arguments import Arguments
from keras_collators.chat.chat_tokenizer import ChatTokenizer
from keras_collators.tokenizers import saving
from keras_collators.tokenizers.tokenizer import Tokenizer, to_tokenizer
from keras_collators.training import hub_tasks, model_files

_OWNER = "save_to_preset"
# KerasHub would read these as part of the new model. One file of weights hides sharded ones.
_STALE: tuple[str, ...] = (
    "model*.weights.h5",
    "model.weights.json",
    "task.json",
    "task.weights.h5",
)
_STALE += ("preprocessor.json", *saving.SIDE_FILES)


def save_to_preset(model: keras.Model, tokenizer: Any, folder: str | os.PathLike[str]) -> None:
    """Writes a folder for `CausalLM.from_preset` and `kc.Tokenizer.from_pretrained`.

    Unlike KerasHub's own method, it keeps the settings that a config omits, such as tied
    embeddings. LoRA is merged into the saved kernels, and stays apart in `model`. To go on with a
    run, optimizer included, use `model.save`.

    Args:
        model: A KerasHub `CausalLM` or its backbone, a `PackedCausalLM`, or a `DPOModel`, whose
            policy is saved.
        tokenizer: A `Tokenizer`, transformers' or KerasHub's, or a `ChatTokenizer`, whose template
            is then the saved one, with its `chat_template_kwargs` as defaults.
        folder: A local folder. An earlier preset in it is replaced once the new one is written.

    >>> import keras_hub, tempfile
    >>> tokenizer = kc.Tokenizer.from_vocabulary(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "hi"])
    >>> backbone = keras_hub.models.LlamaBackbone(5, 1, 2, 8, 16, 1, tie_word_embeddings=True)
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     kc.save_to_preset(kc.PackedCausalLM(backbone), tokenizer, folder)
    ...     lm = keras_hub.models.CausalLM.from_preset(folder, preprocessor=None)
    >>> lm.backbone.tie_word_embeddings
    True

    - KerasHub loads a float model in the current dtype policy, or in the `dtype` that you give.
    - A quantized preset may differ a little: merging LoRA rounds the kernels again, and Keras loads
      an int4 head so that it rounds its input too. `model.save` of a `PackedCausalLM` or a
      `DPOModel` is exact.
    - A template that prints the date goes on printing the day on which it runs. The tokenizer's EOS
      stays as it was, also where a new template ends turns with another token.
    - A folder that holds a transformers model is refused.
    """
    kind, backbone, options = hub_tasks.parts_of(_OWNER, model)
    tokenizer, config = _tokenizer_and_config(tokenizer)
    with saving.staged(_OWNER, folder, _STALE) as staging:
        _check_replaceable(Path(folder).expanduser() / "config.json")
        saving.write(staging, config, tokenizer.pipeline)
        backbone.save_to_preset(str(staging))
        entry: Any = model_files.serialized(backbone)
        if backbone.dtype_policy.name.startswith("mixed_"):  # KerasHub fails to read that name.
            plain = keras.DTypePolicy(backbone.variable_dtype)
            entry["config"]["dtype"] = keras.dtype_policies.serialize(plain)
        # With a task.json, KerasHub keeps quantization, and seeks no tokenizer of its own.
        task = {
            "module": kind.__module__,
            "class_name": kind.__name__,
            "registered_name": keras.saving.get_registered_name(kind),
            "config": {"backbone": entry, "preprocessor": None, **options},
        }
        files = {"config.json": entry, "task.json": task}
        if kind.__name__ == "Gemma3nCausalLM":
            # Its head copies the embeddings when it is made, so they must be loaded before.
            del files["task.json"]
        for name, content in files.items():
            (staging / name).write_text(json.dumps(content, indent=4), encoding="utf-8")


def _tokenizer_and_config(given: Any) -> tuple[Tokenizer, dict[str, Any]]:
    if not isinstance(given, ChatTokenizer):
        tokenizer = to_tokenizer(Arguments(_OWNER), given)
        return tokenizer, tokenizer.get_config()
    config = given.tokenizer.get_config()
    own = config["chat_template"]
    if not isinstance(own, dict) or given.chat_template != own.get("default"):
        config["chat_template"] = own = given.chat_template
    if defaults := _as_defaults(given.chat_template_kwargs, given.tokenizer.special_tokens_map):
        named = own if isinstance(own, dict) else {"default": own}
        config["chat_template"] = {name: defaults + text for name, text in named.items()}
    return given.tokenizer, config


def _as_defaults(variables: dict[str, Any], always_given: Collection[str]) -> str:
    """Lines for the top of a template, since a folder has no other place for its variables."""
    lines = []
    for name, value in variables.items():
        literal = ascii(value)  # Jinja reads Python's literals, and no text can end one.
        if name not in always_given:
            literal += f" if {name} is not defined or {name} is none else {name}"
        lines += [f"{{% set {name} = {literal} %}}\n"] * name.isidentifier()
    return "".join(lines)


def _check_replaceable(config: Path) -> None:
    if config.is_file() and b'"registered_name"' not in config.read_bytes():
        raise FileExistsError(
            f"{_OWNER} would overwrite {config}, which is not a KerasHub preset's. Save to "
            "another folder."
        )
