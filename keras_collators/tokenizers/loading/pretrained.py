"""Reads a tokenizer's files as a definition and the options that go with it."""

import os
import re
from pathlib import Path

from keras_collators.arguments import Arguments
from keras_collators.tokenizers.loading import (
    definitions,
    folders,
    hub,
    languages,
    merge_pairs,
    rank_files,
    sentencepiece_file,
    vocabulary_files,
)
from keras_collators.tokenizers.loading import settings as settings_of
from keras_collators.tokenizers.loading.definitions import Fields
from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.tokenizer_options import ROLES

_FILE_NAME = re.compile(r"tokenizer|vocab|.*\.(model|spm|tiktoken|json)\b", re.IGNORECASE)
# What a caller may pass in place of an entry of tokenizer_config.json.
_SETTINGS = {
    "add_prefix_space": bool,
    "do_lower_case": bool,
    "src_lang": str,
    "language": str,
    "task": str,
    "predict_timestamps": bool,
    "pattern": str,
}

_check = Arguments("Tokenizer.from_pretrained")


def find(
    source: str | os.PathLike[str],
    subfolder: str | None,
    revision: str | None,
    token: str | bool | None,
    cache_dir: str | os.PathLike[str] | None,
    local_files_only: bool,
) -> Path:
    """The file that holds the vocabulary. The settings lie beside it."""
    _check.instance("name_or_folder", source, str | os.PathLike, "a name or a path")
    _check.instance("token", token, str | bool | None, "a string")
    subfolder = _check.instance("subfolder", subfolder, str | None, "a string") or ""
    offline = _check.flag("local_files_only", local_files_only)
    path = Path(source).expanduser()
    if path.is_file():
        if subfolder or not _FILE_NAME.match(path.name):
            raise ValueError(
                f"Tokenizer: {str(source)!r} is a file. Give the folder that holds it, and call "
                "it vocab.txt if it is a WordPiece vocabulary."
            )
        return path
    if path.is_dir() or not isinstance(source, str):
        folder = path / subfolder
    else:
        options = {"revision": revision, "token": token, "cache_dir": cache_dir}
        folder = hub.download(source.removeprefix("hf://"), subfolder, offline, **options)
    name = folders.vocabulary_file([file.name for file in folder.glob("*") if file.is_file()])
    if name is None:
        raise folders.not_found(folder)
    return folder / name


def load(path: Path, options: Fields) -> tuple[str, Fields]:
    """The definition, and the caller's `options` on top of those that the files give."""
    given = {name: options[name] for name in _SETTINGS if options.get(name) is not None}
    for name, value in given.items():
        _check.instance(name, value, _SETTINGS[name], f"a {_SETTINGS[name].__name__}")
    settings, added = settings_of.read(path.parent)
    settings.fields.update(given)
    definition = _convert(path, settings, added, given.pop("pattern", None))
    if given.pop("do_lower_case", None) not in (None, settings_of.lowercases(definition)):
        raise ValueError(
            "Tokenizer: `do_lower_case` does not apply to this tokenizer. Leave it out."
        )
    languages.apply(definition, settings, given)
    declared = settings_of.options(settings)
    declared["chat_template"] = settings_of.chat_template(path.parent, settings)
    options = {name: value for name, value in options.items() if name not in _SETTINGS}
    return definitions.to_text(definition.fields), override(declared, options)


def override(declared: Fields, options: Fields) -> Fields:
    """A special token that the caller gives is also the one that a chat template sees."""
    roles = {role: options[role] for role in ROLES if isinstance(options.get(role), str)}
    named = declared["special_tokens_map"] | roles
    return declared | {"special_tokens_map": named} | options


def parse_definition(name: str, text: str) -> JsonObject:
    """A tokenizer.json, or the reason why another file of that name is none."""
    # Keras 2's file is often stored as one JSON string, with its quotes escaped.
    if re.match(r'\s*"?\{\s*\\?"class_name\\?": ?\\?"Tokenizer', text):
        raise ValueError(
            f"Tokenizer: {name} was saved by Keras 2's keras.preprocessing.text.Tokenizer, which "
            "looks up whole words. Give its `word_index` to keras.layers.TextVectorization, and "
            "the ids to a collator."
        )
    definition = JsonObject.parse(name, text)
    if "class_name" in definition.fields and "model" not in definition.fields:
        raise ValueError(
            f"Tokenizer: {name} is the config of a Keras layer, as in a KerasHub preset. Load it "
            "with keras_hub.tokenizers.Tokenizer.from_preset, and pass that to `from_keras_hub`."
        )
    return definition


def _convert(
    path: Path, settings: JsonObject, added: JsonObject, pattern: str | None
) -> JsonObject:
    suffix = path.suffix.lower()
    content = b"" if suffix in (".json", ".txt") else folders.read(path)
    if rank_files.is_tiktoken(content):
        return JsonObject(str(path), rank_files.tiktoken(path.name, content, settings, added))
    if pattern is not None:
        raise ValueError(f"Tokenizer: `pattern` is for tiktoken files, and {path} is none.")
    if path.name.endswith(("-vocab.json", "_vocab.json")):
        raise ValueError(f"Tokenizer: call {path} vocab.json, and the merges beside it merges.txt.")
    if suffix == ".json" and path.name != "vocab.json":
        text = folders.decode(path, merge_pairs.join(folders.read(path)))
        definition = parse_definition(str(path), text)
        if {"config", "vocab"} <= definition.fields.keys():
            return JsonObject(str(path), rank_files.tekken(definition, settings, added))
        settings_of.apply(definition, settings, added)
        return definition

    if not settings.get("tokenizer_class", str, None):
        model = folders.optional_json(path.with_name("config.json"))
        declared = model.get("tokenizer_class", str, None) or model.get("model_type", str, None)
        settings.fields["tokenizer_class"] = declared
    if suffix == ".txt":
        pieces = vocabulary_files.read_pieces(path)
        fields = vocabulary_files.wordpiece(pieces, settings, added)
        vocabulary_files.check_case(pieces, settings, "do_lower_case")
    elif suffix == ".json":
        if not (merges := path.with_name("merges.txt")).is_file():
            raise folders.not_found(path.parent)
        vocabulary = JsonObject.parse(str(path), folders.read_text(path)).fields
        lines = vocabulary_files.read_lines(merges)
        fields = vocabulary_files.byte_level(vocabulary, lines, settings, added)
    else:
        fields = sentencepiece_file.convert(path.name, content, settings, added)
    return JsonObject(str(path), fields)
