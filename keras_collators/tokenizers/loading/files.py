"""Reads a tokenizer's files as a tokenizer.json and the options that go with it."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from keras_collators.tokenizers.loading import definitions, sentencepiece_file
from keras_collators.tokenizers.loading.json_object import MAX_FILE_BYTES, JsonObject

_SENTENCEPIECE_NAMES = ("spiece.model", "spm.model", "sentencepiece.bpe.model", "tokenizer.model")

Locate = Callable[[str], Path | None]


def load(source: str | os.PathLike[str], revision: str | None) -> tuple[JsonObject, dict[str, Any]]:
    path = Path(source).expanduser()
    if path.is_dir():
        names = [*_SENTENCEPIECE_NAMES, *_other_model(path)]
        found = _load(lambda name: path / name if (path / name).is_file() else None, names)
    elif path.exists():
        raise ValueError(f"Tokenizer: {str(source)!r} is a file. Give the folder that holds it.")
    elif isinstance(source, str):
        found = _load(lambda name: _download(source, name, revision), _SENTENCEPIECE_NAMES)
    else:
        found = None
    if found is None:
        raise FileNotFoundError(
            f"Tokenizer: {str(source)!r} is no folder or model hub name with a tokenizer.json, a "
            "vocab.txt, a vocab.json with merges.txt, or one SentencePiece .model file."
        )
    return found


def _other_model(folder: Path) -> list[str]:
    names = [path.name for path in folder.glob("*.model")]
    return names if len(names) == 1 else []


def _download(repository: str, name: str, revision: str | None) -> Path | None:
    import huggingface_hub
    from huggingface_hub import errors

    try:
        return Path(huggingface_hub.hf_hub_download(repository, name, revision=revision))
    except errors.HFValidationError:
        return None
    except (errors.EntryNotFoundError, errors.RepositoryNotFoundError) as error:
        # A failed connection must not pass for a missing file, and so change the special tokens.
        cause = error.__cause__
        status = getattr(getattr(cause, "response", None), "status_code", None)
        missing = status in (401, 403, 404) or isinstance(cause, errors.OfflineModeIsEnabled | None)
        if missing and not isinstance(error, errors.GatedRepoError):
            return None
        raise


def _load(locate: Locate, model_names: Sequence[str]) -> tuple[JsonObject, dict[str, Any]] | None:
    settings = _optional(locate, "tokenizer_config.json")
    if "added_tokens_decoder" not in settings.fields:
        settings.fields.update(_optional(locate, "special_tokens_map.json").fields)
    options = {
        "special_tokens_map": _named_tokens(settings),
        "chat_template": _chat_template(locate, settings),
        "padding_side": settings.get("padding_side", str, "right"),
        "truncation_side": settings.get("truncation_side", str, "right"),
    }
    if path := locate("tokenizer.json"):
        return JsonObject.parse(str(path), _read_text(path)), options
    added = _optional(locate, "added_tokens.json")
    if not settings.get("tokenizer_class", str, None):
        model = _optional(locate, "config.json")
        declared = model.get("tokenizer_class", str, None) or model.get("model_type", str, None)
        settings.fields["tokenizer_class"] = declared
    if path := locate("vocab.txt"):
        fields = definitions.wordpiece(_read_pieces(path), settings, added)
    elif (path := locate("vocab.json")) and (merges := locate("merges.txt")):
        vocabulary = JsonObject.parse(str(path), _read_text(path)).fields
        fields = definitions.byte_level(vocabulary, _read_lines(merges), settings, added)
    elif path := next(filter(None, map(locate, model_names)), None):
        fields = sentencepiece_file.convert(path.name, _read(path), settings, added)
    else:
        return None
    return JsonObject(str(path), fields), options


def _optional(locate: Locate, name: str) -> JsonObject:
    path = locate(name)
    return JsonObject.parse(str(path), _read_text(path)) if path else JsonObject(name, {})


def _read(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"Tokenizer: {path} is over the limit of {MAX_FILE_BYTES} bytes.")
    return path.read_bytes()


def _read_text(path: Path) -> str:
    try:
        return _read(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"Tokenizer: {path} is not UTF-8 ({error}). Save it as UTF-8.") from None


def _read_pieces(path: Path) -> list[str]:
    pieces = _read_lines(path)
    if not any(pieces):
        raise ValueError(f"Tokenizer: {path} is empty. Download or save it again.")
    if "" in pieces:
        raise ValueError(
            f"Tokenizer: {path} has a blank line {pieces.index('') + 1}, and line numbers are ids. "
            "Delete it, or write a placeholder such as [unused] there to keep the ids after it."
        )
    return pieces


def _read_lines(path: Path) -> list[str]:
    """`str.splitlines` would also split at U+2028, which is a piece of Chinese BERT."""
    lines = _read_text(path).replace("\r\n", "\n").replace("\r", "\n").rstrip("\n \t").split("\n")
    return [line.rstrip(" \t") for line in lines]


def parse_definition(name: str, text: str) -> JsonObject:
    return JsonObject.parse(name, text)


def _named_tokens(settings: JsonObject) -> dict[str, str | None]:
    fields = settings.fields
    keys = [k for k in fields if k.endswith("_token") and isinstance(fields[k], str | dict | None)]
    return {key: definitions.named_token(settings, key) for key in keys if key[:4] != "add_"}


def _chat_template(locate: Locate, settings: JsonObject) -> str | dict[str, str] | None:
    if path := locate("chat_template.jinja"):
        return _read_text(path)
    if not settings.fields.get("chat_template"):
        settings = _optional(locate, "chat_template.json")
    template = settings.get("chat_template", str | list | dict, None)
    if isinstance(template, list):
        entries = settings.children("chat_template")
        return {entry.get("name", str): entry.get("template", str) for entry in entries}
    return template
