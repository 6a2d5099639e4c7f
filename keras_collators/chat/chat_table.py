"""A chat template as data: the text around a message, for each context and shape."""

import dataclasses
import json
from collections.abc import Sequence
from typing import Any, NamedTuple

# The first roles of every table.
SYSTEM, USER, ASSISTANT = range(3)
# How a message holds reasoning: not at all, `<think>R</think>A`, `R</think>A`, or in a field.
PLAIN, TAGGED, CLOSED, SEPARATE = range(4)
# What the reasoning or the answer is.
TEXT, EMPTY, NEWLINES, BLANK = range(4)
# What a template strips from one side of a text.
NOTHING, ITS_NEWLINES, ITS_WHITESPACE = range(3)
DROPPED = -1
SHAPES = 64
# Of a stored layer: its table, and the arguments that the table was made for.
FORMAT_VERSION = 2


class Context(NamedTuple):
    """All that a message's text may depend on. With `n` roles, `n` stands for no message.

    `previous` is `n + 1` after a system message that opens the conversation.
    """

    previous: int
    role: int
    following: int
    user_before: bool
    user_after: bool
    assistant_after: bool

    def number(self, n: int) -> int:
        """Works on tensors of integers too."""
        roles = (self.previous * n + self.role) * (n + 1) + self.following
        return roles * 8 + self.user_before * 4 + self.user_after * 2 + self.assistant_after


def contexts(roles: Sequence[int], n: int) -> list[Context]:
    previous = [n, *roles] if roles[0] != SYSTEM else [n, n + 1, *roles[1:]]
    following = [*roles[1:], n]
    return [
        Context(
            previous[i],
            role,
            following[i],
            USER in roles[:i],
            USER in roles[i + 1 :],
            ASSISTANT in roles[i + 1 :],
        )
        for i, role in enumerate(roles)
    ]


class Shape(NamedTuple):
    form: int = PLAIN
    reasoning: int = EMPTY
    answer: int = TEXT

    def number(self) -> int:
        """Works on tensors of integers too."""
        return self.form * 16 + self.reasoning * 4 + self.answer


class Piece(NamedTuple):
    """What a message becomes. The mask runs from `opening` to `closing`:

        head                   opening    R   middle         A   closing     tail
        <|im_start|>assistant  <think>\\n  ..  \\n</think>\\n\\n  ..  <|im_end|>  \\n

    Each of R and A is `DROPPED`, or stripped as `3 * left + right` says.
    """

    head: str
    opening: str
    middle: str
    closing: str
    tail: str
    reasoning_strip: int
    answer_strip: int


@dataclasses.dataclass
class ChatTable:
    """All that the graph knows of a template. What it doesn't list is refused.

    Attributes:
        sought: For each role, strings that the template looks for in a plain message. One more
            list has those for a reply with reasoning tags.
        fields: The other fields of a message that it reads, each with the roles concerned.
        markup: See `ReplyFinder`.
        max_messages: The longest conversation checked, if longer ones may come out otherwise.
        prompts_keep_reasoning: A prompt may hold reasoning that goes once the reply is there.
        dated: It prints the date.
        refusal: Why the table is empty.
        variables: The variables that it reads, or the usual ones for a table stored without them.
        image_frame: The fields of an `ImageFrame`, for a layer that reads images.
    """

    roles: list[str]
    entries: dict[tuple[int, int], Piece] = dataclasses.field(default_factory=dict)
    sought: list[list[str]] = dataclasses.field(default_factory=list)
    fields: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    markup: str = ""
    max_messages: int = 2**31 - 1
    prompts_keep_reasoning: bool = False
    dated: bool = False
    refusal: str = ""
    variables: Sequence[str] = ("enable_thinking", "reasoning_effort")
    image_frame: Sequence[Any] = ()

    def indexed(self) -> tuple[list[Piece], list[int], list[int]]:
        """The distinct pieces; and for each entry a key, and the index of its piece."""
        pieces = {piece: index for index, piece in enumerate(dict.fromkeys(self.entries.values()))}
        keys = [context * SHAPES + shape for context, shape in self.entries]
        return list(pieces), keys, [pieces[piece] for piece in self.entries.values()]

    def to_json(self) -> str:
        return json.dumps({**vars(self), "entries": self.indexed()}, separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "ChatTable":
        try:
            fields = json.loads(text)
            listed, keys, indices = fields.pop("entries")
            pieces = dict(enumerate(Piece(*piece) for piece in listed))
            entries = {divmod(k, SHAPES): pieces[i] for k, i in zip(keys, indices, strict=True)}
            return cls(entries=entries, **fields)
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            raise ValueError(
                f"ChatTokenizer: the stored `table` is damaged ({error!r:.100}). Make the layer "
                "anew from its tokenizer."
            ) from None
