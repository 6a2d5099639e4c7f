"""Which of a folder's files make up its tokenizer, and reading them."""

import fnmatch
import io
from collections.abc import Collection
from pathlib import Path

from keras_collators.tokenizers.loading.json_object import MAX_FILE_BYTES, JsonObject

# Without one of these, a tokenizer still loads and is another.
SETTINGS = (
    "chat_template.jinja",
    "special_tokens_map.json",
    "added_tokens.json",
    "tokenizer_config.json",
)
TEMPLATES = "additional_chat_templates/*.jinja"
_MODEL_NAMES = ("spiece.model", "spm.model", "sentencepiece.bpe.model", "tokenizer.model")
_MODEL_PATTERNS = ("*.model", "*.model.v*", "*.spm", "*.tiktoken", "tekken*.json")


def vocabulary_file(names: Collection[str]) -> str | None:
    """The one of a folder's files that its vocabulary is read from."""
    for name in ("tokenizer.json", "vocab.txt", "vocab.json", *_MODEL_NAMES, "tekken.json"):
        if name in names and (name != "vocab.json" or "merges.txt" in names):
            return name
    others = {name for pattern in _MODEL_PATTERNS for name in fnmatch.filter(names, pattern)}
    if len(models := sorted(name for name in others if "/" not in name)) > 1:
        raise ValueError(f"Tokenizer: the folder holds the models {models}. Give the path of one.")
    return models[0] if models else None


def needed(names: Collection[str]) -> list[str]:
    """The files that loading may read, the main settings last. Empty if there is no vocabulary."""
    if not (vocabulary := vocabulary_file(names)):
        return []
    beside = [] if vocabulary == "tokenizer.json" else ["merges.txt", "config.json"]
    files = [vocabulary, *beside, *fnmatch.filter(names, TEMPLATES), "chat_template.json"]
    return [name for name in (*files, *SETTINGS) if name in names]


def not_found(source: object, detail: str = "") -> OSError:
    return FileNotFoundError(
        f"Tokenizer: {str(source)!r} is no folder or model hub name with a tokenizer.json, a "
        "vocab.txt, a vocab.json with merges.txt, a tekken.json, or one SentencePiece or tiktoken "
        f".model file{detail}. Rename a file that has a prefix, such as my-vocab.txt."
    )


def optional_json(path: Path) -> JsonObject:
    return JsonObject.parse(str(path), read_text(path) if path.is_file() else "{}")


def read(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"Tokenizer: {path} is over the limit of {MAX_FILE_BYTES} bytes.")
    content = path.read_bytes()
    if b"version https://git-lfs" in content[:32]:
        raise ValueError(
            f"Tokenizer: {path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in "
            "its folder."
        )
    return content


def read_text(path: Path) -> str:
    return decode(path, read(path))


def decode(path: Path, content: bytes) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise ValueError(f"Tokenizer: {path} is not UTF-8 ({error}). Save it as UTF-8.") from None
