"""A row's images as Python values, each given to the message that shows it.

`image_vectors` keeps the same rules in the graph.
"""

import base64
import itertools
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from keras_collators.chat import complaints
from keras_collators.chat.conversation import IMAGE_MARKER, Image, Message, Refusal
from keras_collators.chat.spellings import PART_IMAGES, Spellings
from keras_collators.media import image_values
from keras_collators.media.image_values import BYTES, PATH

# In a question whose images have no marker, such a tag is another model's.
LIKE_A_MARKER = r"(?is).*(<\|?[a-z_]{0,12}?(image|img)[a-z0-9_ ]{0,20}\|?>|\[IMG\]).*"


def of_part(part: dict[str, Any]) -> Image | int | None:
    """Takes an image out of a part. Without one, the part may give its place in the column."""
    given = [part.pop(key) for key in (*PART_IMAGES, "value") if key in part]
    # OpenAI's `image_url` is an object.
    given = [each.get("url", each) if isinstance(each, Mapping) else each for each in given]
    if images := [_image(each) for each in given if not _is_blank(each)]:
        if len({image.content for image in images}) > 1:
            raise Refusal("has a part with several images. Give each a part of its own")
        return images[0]
    index = part.get("index")
    return int(index) if isinstance(index, int | float | np.number) and index >= 0 else None


def attached(
    conversations: Sequence[list[Message]], columns: Sequence[Any], prepends: bool
) -> list[list[Message]]:
    """The conversations, whose messages then hold one `Image` for each of their markers."""
    held = [[*itertools.filterfalse(_is_blank, own if _is_many(own) else [own])] for own in columns]
    try:
        images, others = ([*map(_image, own)] for own in held)
    except Refusal as refusal:
        raise Refusal(f"`images` {refusal}") from None
    if images and others and [i.content for i in images] != [i.content for i in others]:
        raise Refusal(complaints.IMAGES_TWICE)
    if len(conversations) == 2 and any(
        IMAGE_MARKER in (own[-1].text or "") for own in conversations
    ):
        raise Refusal(complaints.IMAGES_OF_PAIR)
    sides = [_filled(messages, images or others, prepends) for messages in conversations]
    if len({tuple(i.content for m in messages for i in m.images) for messages in sides}) > 1:
        raise Refusal(complaints.IMAGES_OF_PAIR)
    return sides


def refuse_strays(row: Mapping[Any, Any], spellings: Spellings, has_images: bool) -> None:
    """Refuses an image in a column that nothing reads. Beside images, a file's name is a note."""
    for name in spellings.ignored(row):
        if _holds_image(row[name], stray_pattern(has_images)):
            raise Refusal(complaints.stray_image(name))


def _holds_image(value: Any, pattern: str) -> bool:
    if isinstance(value, Mapping):
        is_file = BYTES in value and not _is_blank(value)
        return is_file or any(_holds_image(inner, pattern) for inner in value.values())
    if isinstance(value, list | tuple) or getattr(value, "dtype", None) == np.dtype(object):
        return any(_holds_image(item, pattern) for item in value)
    if isinstance(value, str | bytes):
        text = value[:9999]
        return bool(
            re.fullmatch(pattern, text if isinstance(text, str) else text.decode("latin-1"))
        )
    return hasattr(value, "getbands")


def stray_pattern(has_images: bool) -> str:
    """A data: URL, the base64 of a PNG or a JPEG, or in a row with no image a file's name."""
    return r"(?is)(data:image/|iVBORw0KGgo|/9j/4).*" + r"|[^\n]*\.(png|jpe?g|webp|gif|bmp)" * (
        not has_images
    )


def inlined(value: Any, is_image: bool) -> Any:
    """A column's value as JSON can hold it. `is_image` says that it is one, or a list of them."""
    if image_values.is_struct(value) and isinstance(value.get(BYTES), bytes):
        return inlined(value[BYTES], True) if value[BYTES] else {**value, BYTES: None}
    if isinstance(value, Mapping):
        is_part = "type" in value or value.keys() <= {*PART_IMAGES}
        return {key: inlined(own, is_part and key in PART_IMAGES) for key, own in value.items()}
    if _is_many(value):
        return [inlined(item, is_image) for item in value]
    is_image |= isinstance(value, bytes) and value.startswith((b"\x89PNG", b"\xff\xd8"))
    if not (is_image or hasattr(value, "getbands")) or isinstance(value, str | float | None):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return f"data:image/*;base64,{base64.b64encode(image_values.encoded(value)).decode()}"


def _is_many(value: Any) -> bool:
    """An array of pixels is one image."""
    is_array = isinstance(value, np.ndarray) and value.ndim in (1, 4)
    return is_array or isinstance(value, list | tuple)


def _filled(messages: list[Message], images: list[Image], prepends: bool) -> list[Message]:
    if any(IMAGE_MARKER in message.reasoning for message in messages):
        raise Refusal(complaints.IMAGE_IN_REASONING)
    slots = [m.images or (None,) * (m.text or "").count(IMAGE_MARKER) for m in messages]
    users = [at for at, message in enumerate(messages) if message.role == "user"]
    if prepends and images and users and not any(slots):
        if any(re.fullmatch(LIKE_A_MARKER, messages[at].text or "") for at in users):
            raise Refusal(complaints.OTHER_MARKER)
        messages, first = list(messages), messages[users[0]]
        markers = IMAGE_MARKER * len(images)
        skipped = tuple((a + len(markers), b + len(markers)) for a, b in first.skipped)
        messages[users[0]] = first._replace(text=markers + (first.text or ""), skipped=skipped)
        slots[users[0]] = (None,) * len(images)
    shown = iter(_resolved([slot for own in slots for slot in own], images))
    return [
        message._replace(images=tuple(next(shown) for _ in own)) if own else message
        for message, own in zip(messages, slots, strict=True)
    ]


def _resolved(slots: list[Image | int | None], column: list[Image]) -> list[Image]:
    if inline := [slot for slot in slots if isinstance(slot, Image)]:
        if column and [i.content for i in column] != [i.content for i in inline]:
            raise Refusal(complaints.IMAGES_TWICE)
        column = column or inline
    places = [slot if isinstance(slot, int) else at for at, slot in enumerate(slots)]
    if {*places} == {*range(len(column))}:
        return [column[place] for place in places]
    if len(slots) == len(column):
        raise Refusal(
            f"its image parts have the `index` {places}, which leaves one of its {len(column)} "
            "images out. Number them from 0"
        )
    raise Refusal(complaints.IMAGE_COUNT.format(len(slots), len(column)))


def _image(value: Any) -> Image:
    name = value.get(PATH) if isinstance(value, Mapping) else getattr(value, "filename", "")
    content = value.get(BYTES) or name if isinstance(value, Mapping) else value
    if isinstance(content, bytes) and content.startswith(b"data:"):
        content = content.decode(errors="replace")
    if isinstance(content, str | os.PathLike) and not str(content).startswith("data:"):
        raise Refusal(
            f"has the image {str(content)!r:.120}, and this layer opens no path or web address. "
            "Give the file's bytes, or let kc.data.prepare or kc.data.from_files read the rows"
        )
    try:
        return Image(image_values.encoded(content), os.fsdecode(name or ""))
    except (TypeError, ValueError) as error:
        cause = str(error).removeprefix("ImageProcessor: ").removesuffix(".")
        raise Refusal(f"has a bad image: {cause}") from None


def _is_blank(value: Any) -> bool:
    if isinstance(value, Mapping):
        return all(map(_is_blank, value.values()))
    if isinstance(value, str | bytes):
        return not value
    return value is None or (isinstance(value, float) and value != value)
