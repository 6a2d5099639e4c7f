"""Writes the tokenizer.json that a plain vocabulary and its settings stand for."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

from keras_collators.tokenizers.loading.json_object import JsonObject

Fields = dict[str, Any]

_ROLES = (
    "unk_token",
    "pad_token",
    "mask_token",
    "cls_token",
    "sep_token",
    "bos_token",
    "eos_token",
)
# The tokenizer classes and model types that read each kind of file as we do.
_BERT_LAYOUTS = ("bert", "convbert", "distilbert", "electra", "mobilebert", "squeezebert")
_ROBERTA_LAYOUTS = ("roberta", "bart", "longformer")
_GPT2_LAYOUTS = ("gpt2", "gptj", "gptneo")
_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")


def named_token(settings: JsonObject, *keys: str) -> str | None:
    """The first token that tokenizer_config.json gives under one of `keys`."""
    for key in keys:
        if token := settings.get(key, str | dict, None):
            return token if isinstance(token, str) else settings.child(key).get("content", str)
    return None


def layout(file_name: str, settings: JsonObject, supported: Sequence[str]) -> str | None:
    """A bare vocabulary does not say how it is used: the class that the folder declares does."""
    declared = settings.get("tokenizer_class", str, None)
    if declared is None:
        return None
    name = re.sub("[-_]|Tokenizer(Fast)?$", "", declared).lower()
    if name not in supported:
        detail = f"in the layout of {declared[:60]} without a tokenizer.json"
        JsonObject(file_name, {}).raise_unsupported(detail)
    return name


def wordpiece(pieces: Sequence[str], settings: JsonObject, added: JsonObject) -> Fields:
    layout("vocab.txt", settings, _BERT_LAYOUTS)
    vocabulary = {piece: index for index, piece in enumerate(pieces)}
    defaults = ("[UNK]", "[PAD]", "[MASK]", "[CLS]", "[SEP]")
    names = [
        named_token(settings, key) or name for key, name in zip(_ROLES, defaults, strict=False)
    ]
    tokens = added_tokens(
        vocabulary, [name for name in names if name in vocabulary], settings, added
    )
    unknown, _, _, start, end = names
    ids = vocabulary | {token["content"]: token["id"] for token in tokens}
    if missing := [name for name in (unknown, start, end) if name not in ids]:
        raise ValueError(f"Tokenizer: the WordPiece vocabulary lacks {missing}. Add them to it.")
    if not settings.get("do_basic_tokenize", bool, True):
        settings.raise_unsupported("with do_basic_tokenize=False")
    settings.forbid("never_split", "word_tokenizer_type")
    return {
        "added_tokens": tokens,
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.get("tokenize_chinese_chars", bool, True),
            "strip_accents": settings.get("strip_accents", bool, None),
            "lowercase": settings.get("do_lower_case", bool, True),
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": around("BertProcessing", start, end, ids),
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": unknown,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocabulary,
        },
    }


def byte_level(
    vocabulary: Fields, lines: list[str], settings: JsonObject, added: JsonObject
) -> Fields:
    """With no layout declared, RoBERTa's if the vocabulary has its special tokens, else GPT-2's."""
    declared = layout("vocab.json", settings, _ROBERTA_LAYOUTS + _GPT2_LAYOUTS)
    roberta = ["<s>", "<pad>", "</s>", "<mask>"]
    is_roberta = declared not in _GPT2_LAYOUTS and all(name in vocabulary for name in roberta)
    if not is_roberta:
        if declared in _ROBERTA_LAYOUTS:
            JsonObject("vocab.json", {}).raise_invalid(f"needs the special tokens {roberta}")
        settings.forbid("add_bos_token", "add_eos_token")
    special = [*roberta, "<unk>"] if is_roberta else ["<|endoftext|>"]
    if "Ġ" not in vocabulary or any(piece.endswith("</w>") for piece in vocabulary):
        JsonObject("vocab.json", {}).raise_unsupported("of a model other than byte-level BPE")
    tokens = added_tokens(
        vocabulary, [name for name in special if name in vocabulary], settings, added
    )
    for token in tokens:
        token.setdefault("lstrip", is_roberta and token["content"] == "<mask>")
    prefix = {"add_prefix_space": settings.get("add_prefix_space", bool, False)}
    processor = (
        around("RobertaProcessing", "<s>", "</s>", vocabulary) | prefix if is_roberta else None
    )
    merges = [line for line in lines if line and not line.startswith("#version")]
    made = {"Ġ", *(merge.replace(" ", "") for merge in merges), *(t["content"] for t in tokens)}
    if unmade := [piece for piece in vocabulary if piece.startswith("Ġ") and piece not in made]:
        JsonObject("merges.txt", {}).raise_invalid(
            f"is incomplete: no merge makes {unmade[0][:60]!r}"
        )
    return {
        "added_tokens": tokens,
        "pre_tokenizer": {"type": "ByteLevel", **prefix},
        "post_processor": processor,
        "decoder": {"type": "ByteLevel"},
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }


def around(kind: str, start: str, end: str, ids: Fields) -> Fields:
    return {"type": kind, "cls": [start, ids[start]], "sep": [end, ids[end]]}


def added_tokens(
    vocabulary: Fields, special: Iterable[str], settings: JsonObject, added: JsonObject
) -> list[Fields]:
    """The tokens that the files add. A special token with no id yet gets the next free one."""
    tokens: dict[str, Fields] = {
        content: {"id": added.get(content, int), "normalized": True} for content in added.fields
    }
    extra = settings.get("additional_special_tokens", list, [])
    extra = extra or settings.get("extra_special_tokens", list | dict, [])
    extra = dict(enumerate(extra.values() if isinstance(extra, dict) else extra))
    others = JsonObject("additional_special_tokens", {str(i): token for i, token in extra.items()})
    names = [*special, *(named_token(settings, key) for key in _ROLES)]
    names += [named_token(others, key) for key in others.fields]

    declared = JsonObject("added_tokens_decoder", settings.get("added_tokens_decoder", dict, {}))
    complete = {}
    for key in declared.fields:
        entry = declared.child(key)
        if not key.isdecimal() or len(key) > 9:
            declared.raise_invalid(f"needs ids as keys, and has {key[:60]!r}")
        flags = {flag: entry.get(flag, bool, False) for flag in _FLAGS}
        complete[entry.get("content", str)] = {"id": int(key), **flags}

    tokens |= complete
    ids = [*vocabulary.values(), *(token["id"] for token in tokens.values())]
    next_id = max((index for index in ids if type(index) is int), default=-1) + 1
    for name in names:
        if name and name not in complete:
            index = tokens[name]["id"] if name in tokens else vocabulary.get(name, next_id)
            next_id += index == next_id
            tokens[name] = {"id": index, "special": True}
    return [{"content": content, **token} for content, token in tokens.items()]


def set_prefix_space(definition: JsonObject, add: bool) -> None:
    steps = definition.steps("pre_tokenizer", "pretokenizers")
    if not any(step.kind == "ByteLevel" for step in steps):
        raise ValueError(
            "Tokenizer: `add_prefix_space` applies to byte-level BPE only. Leave it out."
        )
    for step in [*steps, *definition.steps("post_processor", "processors")]:
        if step.kind in ("ByteLevel", "RobertaProcessing"):
            step.fields["add_prefix_space"] = add
