"""The one model of a conversation. Every layout is parsed into it, and all else sees only this."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any, NamedTuple

THINK, END_THINK = "<think>", "</think>"
# Put after a text that the model is to go on with, to find its end in the rendering.
CONTINUATION = "CONTINUE_THE_TEXT_HERE "
# Stands for an image in a text, as in LLaVA's data. An image part becomes one.
IMAGE_MARKER = "<image>"
_NOTHING: Mapping[str, Any] = MappingProxyType({})


class Refusal(Exception):
    """Why one row can't be used, and the way out. Whoever catches it knows which row that is."""


class Call(NamedTuple):
    """A call of a tool. `json_text` spells its arguments, as the data did if it gave them so."""

    name: str
    arguments: dict[str, Any]
    json_text: str
    fields: Mapping[str, Any] = _NOTHING  # such as its `id`


class Image(NamedTuple):
    """An encoded file, and its name if it has one."""

    content: bytes
    name: str


class Message(NamedTuple):
    """One turn.

    Attributes:
        text: The content, with any reasoning that it holds in tags. None if the data has none.
        reasoning: The reasoning that the data holds apart from the content.
        weight: What its tokens count for in the loss. 0 is not trained on.
        skipped: The ranges of `text` that are left out of the loss.
        fields: What else the template may read, such as `name` and `tool_call_id`.
        images: An `Image` for each marker in `text`. Until the whole row is read, one may be its
            place in the row's column, or None for the next.
    """

    role: str
    text: str | None
    reasoning: str = ""
    calls: tuple[Call, ...] = ()
    weight: float = 1.0
    skipped: tuple[tuple[int, int], ...] = ()
    fields: Mapping[str, Any] = _NOTHING
    images: tuple[Any, ...] = ()

    def is_empty_reply(self) -> bool:
        is_blank = not (self.text or "").strip() and not self.reasoning.strip()
        return self.role == "assistant" and is_blank and not self.calls

    def ends_in_reasoning(self) -> bool:
        text = "" if self.reasoning else self.text or ""  # Beside reasoning, tags are text.
        is_open = text.lstrip().startswith(THINK) and END_THINK not in text
        return self.role == "assistant" and is_open

    def says_the_same(self, other: "Message") -> bool:
        return self[:4] == other[:4]


class ChatRow(NamedTuple):
    """A row of data.

    Attributes:
        conversations: One, or a pair's chosen and rejected one.
        variables: Its own `tools`, `documents` and other variables for the template.
        is_weighted: It gives a number as some message's weight.
        is_judged: Its `label` says whether its reply is good.
    """

    conversations: tuple[list[Message], ...]
    variables: dict[str, Any]
    is_weighted: bool
    is_judged: bool

    @property
    def is_pair(self) -> bool:
        return len(self.conversations) == 2

    @property
    def images(self) -> list[Image]:
        """Both sides of a pair have the same."""
        return [image for message in self.conversations[0] for image in message.images]


def name_of(at: int, role: str) -> str:
    """A message, as errors speak of it."""
    return f"message {at} ({role:.40})"
