"""Reading settings and writing parts of a tokenizer.json, for every format of vocabulary."""

import itertools
import json
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from keras_collators.tokenizers.loading.json_object import JsonObject

Fields = dict[str, Any]

# In the order in which transformers gives ids to those that the vocabulary lacks.
_ROLES = [f"{role}_token" for role in ("bos", "eos", "unk", "sep", "pad", "cls", "mask")]
_MAX_MERGE_WORK = 2**27
_FLAGS = ("special", "normalized", "lstrip", "rstrip", "single_word")
_FIELDS_AT_ONCE = 512
_dump = json.JSONEncoder(ensure_ascii=False, separators=(",", ":")).encode


def named_token(settings: JsonObject, *keys: str) -> str | None:
    """The first token that tokenizer_config.json gives under one of `keys`."""
    for key in keys:
        if token := settings.get(key, str | dict, None):
            return token if isinstance(token, str) else settings.child(key).get("content", str)
    return None


def named_tokens(settings: JsonObject) -> dict[str, str | None]:
    """Every token that the settings name, such as `bos_token` or Gemma's `boi_token`."""
    extra = settings.fields.get("extra_special_tokens")
    named = JsonObject(settings.name, (extra if isinstance(extra, dict) else {}) | settings.fields)
    return {
        key: named_token(named, key)
        for key, value in named.fields.items()
        if key.endswith("_token")
        and not key.startswith("add_")
        and (key in _ROLES or isinstance(value, str | dict))
    }


def declared_layout(settings: JsonObject) -> str | None:
    """The folder's tokenizer class or model type, as "xlmroberta" for XLMRobertaTokenizerFast."""
    declared = settings.get("tokenizer_class", str, None)
    return declared and re.sub("[-_]|Tokenizer(Fast)?$", "", declared).lower()


def layout(file_name: str, settings: JsonObject, supported: Sequence[str]) -> str | None:
    """A bare vocabulary does not say how it is used: the class that the folder declares does."""
    name = declared_layout(settings)
    if name is not None and name not in supported:
        detail = f"in the layout of {settings.fields['tokenizer_class'][:60]} without a"
        JsonObject(file_name, {}).raise_unsupported(f"{detail} tokenizer.json")
    return name


def prepend_scheme(settings: JsonObject, default: bool) -> str:
    """Whether SentencePiece puts a space first, and with `legacy` also after each added token."""
    if not settings.get("add_prefix_space", bool, default):
        return "never"
    return "always" if settings.get("legacy", bool, True) else "first"


def around(kind: str, start: str, end: str, ids: Fields) -> Fields:
    return {"type": kind, "cls": [start, ids[start]], "sep": [end, ids[end]]}


def template(leading: list[str], trailing: list[str], ids: Fields, joined: bool = False) -> Fields:
    """These tokens around each text of a pair, or if `joined` once around both."""
    before, after = (
        [{"SpecialToken": {"id": token, "type_id": 0}} for token in tokens]
        for tokens in (leading, trailing)
    )
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    between = [] if joined else after + before
    return {
        "type": "TemplateProcessing",
        "single": [*before, first, *after],
        "pair": [*before, first, *between, second, *after],
        "special_tokens": {token: {"ids": [ids[token]]} for token in leading + trailing},
    }


def every_merge(file: JsonObject, ranks: Mapping[str, float]) -> list[str]:
    """Each way to join two pieces into a third, for models that rank pieces, not pairs.

    Among equal ranks the leftmost pair merges. They occur among runs of spaces, which then grow
    from the left: so the longest left part goes first.
    """
    if sum(len(piece) ** 2 for piece in ranks) > _MAX_MERGE_WORK:
        file.raise_invalid(f"has pieces whose squared lengths sum to over {_MAX_MERGE_WORK}")
    merges = [
        f"{piece[:cut]} {piece[cut:]}"
        for piece in sorted(ranks, key=ranks.__getitem__)
        for cut in range(len(piece) - 1, 0, -1)
        if piece[cut:] in ranks and piece[:cut] in ranks
    ]
    joined = [rank for piece, rank in ranks.items() if len(piece) > 1]
    if len(set(joined)) < len(joined):
        merges.sort(key=lambda merge: (ranks[merge.replace(" ", "")], -merge.index(" ")))
    return merges


def to_text(definition: Fields) -> str:
    """Compact JSON. As strings, half a million merges take far less memory to read than pairs."""
    model = definition.get("model")
    merges = model.get("merges") if isinstance(model, dict) else None
    if isinstance(merges, list) and (joined := _joined_pairs(merges)):
        merges[:] = joined
    return _dump_object(definition, ("model", "vocab"))


def _dump_object(fields: Fields, path: Sequence[str]) -> str:
    """As `_dump`, but the large object at the end of `path` is written a few fields at a time.

    `json` makes a tuple of every field first, and so many at once set off the garbage collector.
    """
    if path:
        parts = (
            f"{_dump(key)}:{_dump_object(value, path[1:])}"
            if key == path[0] and isinstance(value, dict)
            else _dump({key: value})[1:-1]
            for key, value in fields.items()
        )
    else:
        items = iter(fields.items())
        chunks = iter(lambda: dict(itertools.islice(items, _FIELDS_AT_ONCE)), {})
        parts = (_dump(chunk)[1:-1] for chunk in chunks)
    return "{" + ",".join(parts) + "}"


def _joined_pairs(merges: list[Any]) -> list[str]:
    """Nothing, unless each merge is two strings without a space."""
    if not set(map(type, merges)) <= {list, tuple} or set(map(len, merges)) != {2}:
        return []
    try:
        joined = list(map(" ".join, merges))
    except TypeError:
        return []
    return joined if "".join(joined).count(" ") == len(joined) else []


def ids_of(vocabulary: Fields, tokens: list[Fields]) -> Fields:
    return vocabulary | {token["content"]: token["id"] for token in tokens}


def added_tokens(
    vocabulary: Fields,
    special: Iterable[str],
    settings: JsonObject,
    added: JsonObject,
    known: Sequence[JsonObject] = (),
) -> list[Fields]:
    """The tokens that the files add to the `known` ones of a tokenizer.json.

    A special token with no id yet gets the next free one.
    """
    tokens: dict[str, Fields] = {
        content: {"id": added.get(content, int), "normalized": True} for content in added.fields
    }
    complete = {entry.get("content", str): entry.fields for entry in known}
    declared = JsonObject("added_tokens_decoder", settings.get("added_tokens_decoder", dict, {}))
    for key in declared.fields:
        entry = declared.child(key)
        if not key.isdecimal() or len(key) > 9:
            declared.raise_invalid(f"needs ids as keys, and has {key[:60]!r}")
        content = entry.get("content", str)
        before = complete.get(content, {})
        flags = {flag: entry.get(flag, bool, before.get(flag, False)) for flag in _FLAGS}
        complete[content] = {"id": int(key), **flags}

    tokens |= complete
    ids = [*vocabulary.values(), *(token.get("id") for token in tokens.values())]
    next_id = max((index for index in ids if type(index) is int), default=-1) + 1
    names = [*special, *(named_token(settings, key) for key in _ROLES), *extra_tokens(settings)]
    for name in names:
        if name and name not in complete:
            index = tokens[name]["id"] if name in tokens else vocabulary.get(name, next_id)
            next_id += index == next_id
            tokens[name] = {"id": index, "special": True}
    return [{"content": content, **token} for content, token in tokens.items()]


def extra_tokens(settings: JsonObject) -> list[str]:
    """The special tokens that have no role."""
    extra = settings.get("additional_special_tokens", list, [])
    extra = extra or settings.get("extra_special_tokens", list | dict, [])
    listed = enumerate(extra.values() if isinstance(extra, dict) else extra)
    others = JsonObject("additional_special_tokens", {str(i): token for i, token in listed})
    return [token for key in others.fields if (token := named_token(others, key))]
