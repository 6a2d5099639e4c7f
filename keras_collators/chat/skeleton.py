"""Finds out what a template made of each text of a conversation.

The conversation is rendered again with one placeholder for each text. If putting the texts back
gives the real rendering, then we know where each one lies, and which are missing:

    outline  <|user|>a<|end|><|assistant|>b<|end|>
    text     <|user|>Hi <|end|><|end|><|assistant|>Yes<|end|>
    slots            |........|                    |.|
"""

import html
import json
import os
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from keras_collators.chat.conversation import END_THINK, THINK, Call, Message, Refusal
from keras_collators.chat.sandbox import (
    FIRST_PLACEHOLDER,
    PLACEHOLDER,
    PLACEHOLDERS,
    placeholder,
)

# What a text is. All but the last must be in the rendering.
ANSWER, REASONING, NAME, ARGUMENT, TOOL, DOCUMENT, OTHER = range(7)
# In place of a message's number, for what belongs to the whole conversation.
NO_MESSAGE = -1

_AT_PLACEHOLDERS = re.compile(f"({PLACEHOLDER})")
_WORD = re.compile(r"\w+", re.ASCII)
# How templates spell a text.
_SPELLINGS: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: json.dumps(text, ensure_ascii=False)[1:-1],
    lambda text: json.dumps(text)[1:-1],
    lambda text: repr(text + '"')[1:-2],
    lambda text: html.escape(text, quote=False),
    lambda text: html.escape(text).replace("&#x27;", "&#39;").replace("&quot;", "&#34;"),
    str.upper,
    str.lower,
)


class Item(NamedTuple):
    """Something that a conversation holds. `number` tells its calls, or its tools, apart."""

    at: int
    kind: int
    number: int = 0


class Fragment(NamedTuple):
    """What one placeholder stands for: all of an item's text, or a part from `offset` on."""

    text: str
    item: Item
    offset: int


class Slot(NamedTuple):
    """Where a fragment lies. `origin` is where its start would be, had none of it been stripped."""

    start: int
    end: int
    number: int
    origin: int | None  # None if it is spelled in another way


def any_of(strings: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(strings, key=len, reverse=True))) or "(?!)"


class Skeleton:
    """A conversation with placeholders for its texts.

    Attributes:
        fragments: What each placeholder stands for.
        words: For a message, or `NO_MESSAGE`, the keys and numbers of its calls or tools. They stay
            as they are, since templates sort them and branch on them.
    """

    def __init__(
        self,
        messages: Sequence[Message],
        variables: Mapping[str, Any],
        tokens: re.Pattern[str],
        arguments_as_text: bool,
        kept: Mapping[Item, Collection[str]],
    ) -> None:
        """`tokens` finds what could pass for markup. `kept` has strings that stay in their item."""
        self.fragments: list[Fragment] = []
        self.words: dict[int, list[str]] = {}
        self._tokens, self._as_text, self._kept = tokens, arguments_as_text, kept
        self.messages = [self._message(message, at) for at, message in enumerate(messages)]
        self.variables = {name: self._variable(name, value) for name, value in variables.items()}

    def align(self, text: str, outline: str) -> list[Slot] | None:
        """The slots in the order of the text, or None if the two renderings differ otherwise."""
        first, *parts = _AT_PLACEHOLDERS.split(outline)
        if not text.startswith(first):
            return None
        slots, at = [], len(first)
        for mark, joint in zip(parts[::2], parts[1::2], strict=True):
            number = ord(mark) - FIRST_PLACEHOLDER
            if number >= len(self.fragments):
                return None
            fragment = self.fragments[number].text
            if text.startswith(fragment, at) and text.startswith(joint, at + len(fragment)):
                slot: Slot | None = Slot(at, at + len(fragment), number, at)
            else:
                slot = _find_changed(text, at, fragment, joint, number)
            if slot is None:
                return None
            slots.append(slot)
            at = slot.end + len(joint)
        return slots if at == len(text) else None

    def _mark(self, text: str, item: Item, offset: int = 0) -> str:
        if not text or text.isspace():
            return text
        if len(self.fragments) == PLACEHOLDERS:
            raise Refusal(
                f"it has over {PLACEHOLDERS} messages, arguments and other texts. Split it"
            )
        self.fragments.append(Fragment(text, item, offset))
        return placeholder(len(self.fragments) - 1)

    def _swap(self, text: str, item: Item, offset: int = 0, tags: Sequence[str] = ()) -> str:
        kept = self._kept.get(item, ()) if self._kept else ()
        if not kept and not tags:
            return self._mark(text, item, offset)
        parts = re.split(f"((?i:{any_of([*kept, *tags])}))", text)
        for at, part in enumerate(parts):
            parts[at] = part if at % 2 else self._mark(part, item, offset)
            offset += len(part)
        return "".join(parts)

    def _message(self, message: Message, at: int) -> Message:
        role, text, reasoning, calls, weight, skipped, fields, _ = message
        if reasoning:
            reasoning = self._swap(reasoning, Item(at, REASONING))
        if text and role == "assistant" and (THINK in text or END_THINK in text):
            # A reply's tags count as the template's text, which writes its own in their place.
            thought, tag, answer = text.rpartition(END_THINK)
            tags = (THINK, END_THINK)
            text = self._swap(thought, Item(at, REASONING, 1), 0, tags) + tag
            text += self._swap(answer, Item(at, ANSWER), len(thought + tag), tags)
        elif text:
            text = self._swap(text, Item(at, ANSWER))
        if calls:
            calls = tuple(self._call(call, at, number) for number, call in enumerate(calls))
        if fields:
            fields = self._data(fields, Item(at, OTHER))
        return Message(role, text, reasoning, calls, weight, skipped, fields)

    def _call(self, call: Call, at: int, number: int) -> Call:
        name, item = self._swap(call.name, Item(at, NAME, number)), Item(at, ARGUMENT, number)
        fields = self._data(call.fields, Item(at, OTHER))
        if self._as_text:
            return Call(name, {}, self._swap(call.json_text, item), fields)
        return Call(name, self._data(call.arguments, item), "", fields)

    def _variable(self, name: str, value: Any) -> Any:
        if name == "tools" and isinstance(value, list):
            return [self._tool(tool, Item(NO_MESSAGE, TOOL, n)) for n, tool in enumerate(value)]
        if name == "documents" and isinstance(value, list):
            return [self._document(d, Item(NO_MESSAGE, DOCUMENT, n)) for n, d in enumerate(value)]
        return self._data(value, Item(NO_MESSAGE, OTHER))

    def _tool(self, tool: Any, item: Item) -> Any:
        """Its name, its description and the names of its parameters must be written."""
        if not isinstance(tool, dict):
            return self._data(tool, Item(NO_MESSAGE, OTHER))
        swapped = {}
        for key, value in tool.items():
            if key == "function":
                swapped[key] = self._tool(value, item)
            elif key in ("name", "description") and isinstance(value, str):
                swapped[key] = self._swap(value, item)
            else:
                swapped |= self._data({key: value}, Item(NO_MESSAGE, OTHER))
        schema = tool.get("parameters")
        if isinstance(schema, dict) and isinstance(properties := schema.get("properties"), dict):
            self.words.setdefault(NO_MESSAGE, []).extend(filter(_WORD.fullmatch, properties))
        return swapped

    def _document(self, document: Any, item: Item) -> Any:
        """Its longest text must be written. A template may leave out a title or an id."""
        if not isinstance(document, dict):
            return self._data(document, item)
        texts = [key for key, value in document.items() if isinstance(value, str)]
        body = max(texts, key=lambda key: len(document[key]), default=None)
        swapped: dict[str, Any] = {}
        for key, value in document.items():
            swapped |= self._data({key: value}, item if key == body else Item(NO_MESSAGE, OTHER))
        return swapped

    def _data(self, value: Any, item: Item) -> Any:
        """Of what needn't be written, only texts that could forge a token are swapped."""
        if type(value) is str:
            if item.kind == OTHER and value.isascii() and not self._tokens.search(value):
                return value
            return self._swap(value, item)
        if type(value) is list:
            return [self._data(inner, item) for inner in value]
        if isinstance(value, Mapping):
            return {self._key(key, item): self._data(inner, item) for key, inner in value.items()}
        if item.kind == ARGUMENT and type(value) in (int, float):
            self.words.setdefault(item.at, []).append(json.dumps(value))
        return value

    def _key(self, key: str, item: Item) -> str:
        if self._tokens.search(key):
            return self._swap(key, item)
        if item.kind == ARGUMENT and _WORD.fullmatch(key):
            self.words.setdefault(item.at, []).append(key)
        return key


def _find_changed(text: str, at: int, fragment: str, joint: str, number: int) -> Slot | None:
    """The slot from `at` of a fragment that was stripped or escaped, if `joint` follows it."""
    core = fragment.strip()
    before = len(fragment) - len(fragment.lstrip())
    for spell in _SPELLINGS:
        lead, middle, trail = map(spell, (fragment[:before], core, fragment[before + len(core) :]))
        start = text.find(middle, at, at + len(lead) + len(middle))
        if start < 0 or not lead.endswith(text[at:start]):
            continue
        end = start + len(middle)
        most = len(os.path.commonprefix([trail, text[end : end + len(trail)]]))
        for size in range(most, -1, -1):
            if text.startswith(joint, end + size):
                return Slot(at, end + size, number, start - before if spell is str else None)
    return None
