"""Checked reading of the JSON objects that describe a tokenizer."""

import json
import re
import reprlib
from collections.abc import Iterator
from typing import Any, NoReturn

MAX_FILE_BYTES = 64 * 2**20
MAX_PIECES = 2**20
MAX_PIECE_LENGTH = 1024
MAX_STEPS = 16

_REQUIRED: Any = object()
_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class JsonObject:
    """A JSON object, and the name that errors call it by."""

    def __init__(self, name: str, fields: Any) -> None:
        self.name = name
        if not isinstance(fields, dict):
            self.raise_invalid(f"must be a JSON object, not {reprlib.repr(fields)}")
        self.fields: dict[str, Any] = fields

    @classmethod
    def parse(cls, name: str, text: str) -> "JsonObject":
        if len(text) > MAX_FILE_BYTES:
            raise ValueError(f"Tokenizer: {name} is over the limit of {MAX_FILE_BYTES} bytes.")
        try:
            fields = json.loads(text)
            # JSON can spell half of a surrogate pair, which no kernel can take.
            (json.dumps(fields, ensure_ascii=False) if _SURROGATE.search(text) else text).encode()
        except (ValueError, RecursionError) as error:
            raise ValueError(
                f"Tokenizer: {name} is not valid JSON ({error}). Download or save it again."
            ) from None
        return cls(name, fields)

    @property
    def kind(self) -> str:
        return self.get("type", str)

    def get(self, key: str, expected: Any, default: Any = _REQUIRED) -> Any:
        """A field of the `expected` type. One that is null counts as absent."""
        value = self.fields.get(key)
        if value is None and default is not _REQUIRED:
            return default
        if not isinstance(value, expected) or (expected is int and isinstance(value, bool)):
            name = getattr(expected, "__name__", expected)
            self.raise_invalid(f"needs `{key}` of type {name}, and has {reprlib.repr(value)}")
        return value

    def index(self, key: str, size: int, default: Any = _REQUIRED) -> Any:
        """An integer field from 0 to `size - 1`."""
        value = self.get(key, int, default)
        if value is not None and not 0 <= value < size:
            self.raise_invalid(f"needs `{key}` from 0 to {size - 1}, and has {reprlib.repr(value)}")
        return value

    def child(self, key: str) -> "JsonObject":
        return JsonObject(key, self.get(key, dict))

    def steps(self, key: str, list_key: str) -> list["JsonObject"]:
        """The optional component under `key`, with every Sequence in it spelled out."""
        pending, found = [] if self.fields.get(key) is None else [self.fields[key]], []
        while pending:
            step = JsonObject(key, pending.pop())
            if step.kind == "Sequence":
                pending += reversed(step.get(list_key, list))
            else:
                found.append(JsonObject(f"{key} {step.kind[:60]}", step.fields))
            if len(found) > MAX_STEPS:
                step.raise_invalid(f"has more than the limit of {MAX_STEPS} steps")
        return found

    def children(self, key: str) -> Iterator["JsonObject"]:
        return (JsonObject(f"an entry of {key}", item) for item in self.get(key, list, []))

    def forbid(self, *keys: str) -> None:
        """Refuses options that are switched on."""
        for key in keys:
            if self.fields.get(key):
                self.raise_unsupported(f"with {key}={reprlib.repr(self.fields[key])}")

    def raise_unsupported(self, detail: str = "") -> NoReturn:
        raise ValueError(
            f"Tokenizer does not support the {f'{self.name} {detail}'.strip()}, and will not "
            "approximate it. Tokenize with its own library, and give the ids to a collator."
        )

    def raise_invalid(self, problem: str) -> NoReturn:
        raise ValueError(f"Tokenizer: {self.name} {problem}. Check the tokenizer's files.")
