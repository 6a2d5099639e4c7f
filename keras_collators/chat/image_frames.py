"""What a template itself writes for an image part.

An image is a marker in a message's text to us, and a part to the template. Renderings of both forms
show what the template puts around its token, and in which roles the two forms come to the same.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from keras_collators.chat.dialect import MARKS, PLAIN_PROBE, PROBE_TOOLS, Dialect, call_probe
from keras_collators.chat.sandbox import Sandbox, placeholder

_FIRST, _SECOND, _IMAGE = (placeholder(len(MARKS) + at) for at in range(3))
_LAYOUTS = [[_IMAGE], [_IMAGE, _FIRST], [_FIRST, _IMAGE], [_FIRST, _IMAGE, _IMAGE, _SECOND]]


class ImageFrame(NamedTuple):
    """The defaults are for a template that has no branch for images.

    Attributes:
        before, after: What it writes around its token for an image.
        strips: Whether the texts beside an image lose their whitespace.
        refused: The roles in which it moves or drops an image part.
    """

    before: str = ""
    after: str = ""
    strips: bool = True
    refused: Sequence[str] = ()


def learn_frame(sandbox: Sandbox, dialect: Dialect, token: str) -> ImageFrame:
    """`token` is what the family's templates write for an image."""
    question, reply = dialect.write(PLAIN_PROBE[:2])
    system = {"role": "system", "content": ""}
    places = {
        "user": ([question, reply], 0),
        "assistant": ([question, reply], 1),
        "system": ([system, question, reply], 0),
        "tool": (dialect.write(call_probe(None)), 2),
    }

    def rendered(role: str, content: Any) -> str | None:
        messages, at = places[role]
        chat = [*messages[:at], messages[at] | {"content": content}, *messages[at + 1 :]]
        tools = {"tools": PROBE_TOOLS} if role == "tool" else {}
        return sandbox.render([chat], False, add_generation_prompt=False, **tools)[0].text

    def as_parts(texts: Sequence[str]) -> list[dict[str, str]]:
        return [{"type": "image"} if t == _IMAGE else {"type": "text", "text": t} for t in texts]

    def between(first: str, second: str) -> str:
        text = rendered("user", as_parts([first, _IMAGE, second])) or ""
        return text.partition(_FIRST)[2].partition(_SECOND)[0]

    def agrees(role: str, layout: list[str]) -> bool:
        joined = "".join(layout)
        text = rendered(role, [{"type": "text", "text": joined}] if dialect.in_parts else joined)
        return text is not None and text.replace(_IMAGE, frame) == rendered(role, as_parts(layout))

    frame = between(_FIRST, _SECOND)
    if not token or frame.count(token) != 1:
        return ImageFrame()
    refused = [role for role in places if not all(agrees(role, layout) for layout in _LAYOUTS)]
    before, _, after = frame.partition(token)
    return ImageFrame(before, after, between(f"{_FIRST} ", f" {_SECOND}") == frame, refused)
