"""A `Message` in the form that one template reads."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_collators.chat.conversation import Call, Message
from keras_collators.chat.sandbox import Sandbox, placeholder
from keras_collators.chat.spellings import REASONING_FIELDS

# What a template gets as the content of a reply that has only calls, if it gets one.
_BLANKS: dict[str, dict[str, Any]] = {
    "absent": {},
    "empty": {"content": ""},
    "null": {"content": None},
}

MARKS = [placeholder(number) for number in range(5)]
PLAIN_PROBE = [Message(role, MARKS[at]) for at, role in enumerate(["user", "assistant"] * 2)]
_SCHEMA = {"type": "object", "properties": {"key": {"type": "string", "description": "Key"}}}
PROBE_TOOLS = [
    {"type": "function", "function": {"name": "tool", "description": "Tool", "parameters": _SCHEMA}}
]


def call_probe(text: str | None) -> list[Message]:
    """A question, a call with its name and one argument, the result, and an answer."""
    call = Call(MARKS[1], {"key": MARKS[2]}, f'{{"key": "{MARKS[2]}"}}', {"id": "123456789"})
    return [
        Message("user", MARKS[0]),
        Message("assistant", text, calls=(call,)),
        Message("tool", MARKS[3], fields={"tool_call_id": "123456789"}),
        Message("assistant", MARKS[4]),
    ]


class Dialect(NamedTuple):
    """The defaults are what transformers hands to a template.

    Attributes:
        in_parts: It reads a content only as a list of parts, as templates for pictures do.
        arguments_as_text: It wants a call's arguments as JSON text, as DeepSeek V3's does.
        for_null: Which of `_BLANKS` stands for no content beside a call.
        for_empty: And which for an empty one.
    """

    in_parts: bool = False
    arguments_as_text: bool = False
    for_null: str = "absent"
    for_empty: str = "empty"

    def write(self, messages: Sequence[Message]) -> list[dict[str, Any]]:
        return [self._message(message) for message in messages]

    def _message(self, message: Message) -> dict[str, Any]:
        role, text, reasoning, calls, _, _, fields, _ = message
        written: dict[str, Any] = {"role": role}
        if calls and not text:
            written |= _BLANKS[self.for_null if text is None else self.for_empty]
        else:
            written["content"] = (
                [{"type": "text", "text": text or ""}] if self.in_parts else text or ""
            )
        if reasoning:
            written |= dict.fromkeys(REASONING_FIELDS, reasoning)
        if calls:
            written["tool_calls"] = [self._call(call) for call in calls]
        return {**written, **fields} if fields else written

    def _call(self, call: Call) -> dict[str, Any]:
        arguments = call.json_text if self.arguments_as_text else call.arguments
        function = {"name": call.name, "arguments": arguments}
        return {**call.fields, "type": call.fields.get("type", "function"), "function": function}


def learn(sandbox: Sandbox) -> Dialect:
    """The first dialect in which the template writes all of a few made-up conversations."""
    plain = [Dialect(in_parts).write(PLAIN_PROBE) for in_parts in (False, True)]
    as_text, as_parts = (
        all(mark in (found.text or "") for mark in MARKS[:4])
        for found in sandbox.render(plain, add_generation_prompt=False)
    )
    dialect = Dialect(in_parts=as_parts and not as_text)
    tried = [
        dialect._replace(arguments_as_text=is_text, for_null=blank)
        for is_text, blank in itertools.product((False, True), _BLANKS)
    ]
    probes = [option.write(call_probe(None)) for option in tried]
    renderings = sandbox.render(probes, tools=PROBE_TOOLS, add_generation_prompt=False)
    working = {
        option: text
        for option, (text, *_) in zip(tried, renderings, strict=True)
        # A template that prints the object as Python does was written for text.
        if text and MARKS[1] in text and MARKS[2] in text and "{'key': " not in text
    }
    if not working:  # Then the error should be about the calls, and not about a missing content.
        return dialect._replace(for_null="empty")
    first = next(iter(working))
    empty = first._replace(for_null="empty")
    if empty not in working:
        return first._replace(for_empty=first.for_null)
    # One of LFM's writes the end-of-turn tag only after a content.
    return empty if working[empty].count("<") > working[first].count("<") else first
