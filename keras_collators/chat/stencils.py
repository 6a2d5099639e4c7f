"""What was found out about one plain conversation, for the next with the same roles.

Most of the host's work is to find a conversation's texts in its rendering. If they stood there
whole and in order, the markup between them is a stencil. A later conversation whose rendering is
that stencil, filled with its texts, has the same stretches and weights.
"""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

from keras_collators.chat.contexts import Stretches
from keras_collators.chat.conversation import END_THINK, THINK, ChatRow, Message


def shape_of(row: ChatRow) -> Hashable | None:
    """Equal for rows that differ only in their texts. None if a row has more than plain texts."""
    shape, has_margins = [], False
    for messages in row.conversations:
        for role, text, reasoning, calls, weight, skipped, fields, _ in messages:
            core = text and text.strip()
            if not core or reasoning or calls or skipped or fields:
                return None
            if THINK in core or END_THINK in core:
                return None
            has_margins |= core != text  # Many templates strip these, and then have no stencil.
            shape.append((role, weight))
        shape.append(("", 0))
    return None if row.variables else (*shape, has_margins)


class Stencil(NamedTuple):
    """One conversation's example, and which of its stretches are the messages' texts."""

    example: Stretches
    places: list[int]

    @classmethod
    def of(cls, example: Stretches, messages: Sequence[Message]) -> "Stencil | None":
        places = [at for at, is_typed in enumerate(example.typed) if is_typed]
        texts = [(message.text or "").encode() for message in messages]
        return cls(example, places) if [example.values[at] for at in places] == texts else None

    def filled(self, messages: Sequence[Message], rendering: str | None) -> Stretches | None:
        """The example of these messages, if the template has written no more and no less."""
        values = self.example.values.copy()
        for at, message in zip(self.places, messages, strict=True):
            values[at] = (message.text or "").encode()
        fits = rendering is not None and b"".join(values) == rendering.encode()
        return Stretches(values, self.example.typed, self.example.weights) if fits else None
