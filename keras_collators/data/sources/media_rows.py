"""The images that a row of Python values names, in its columns and in the parts of its messages."""

import base64
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any

from keras_collators.data.sources.media_files import MediaFolder
from keras_collators.keys import IMAGE, IMAGES

IMAGE_COLUMNS = (IMAGE, IMAGES)
# Where a part may give its image. Under `image_url`, OpenAI has an object with the `url`.
PART_KEYS = (IMAGE, "path", "url", "image_url", "value")
_PART_TYPES = ("image", "image_url", "input_image")
_MARKER = "<image>"
_SUBTYPES = re.compile(rb"(?P<jpeg>\xff\xd8)|(?P<png>\x89PNG)|(?P<gif>GIF8)|(?P<webp>RIFF)")


def with_images(row: Mapping[str, Any], folder: MediaFolder, columns: Collection[str]) -> dict:
    """A new row that holds its images, and no longer only names them.

    In `columns` each image becomes `{"bytes", "path"}`, and a list stays a list. A missing one has
    empty bytes. In the other columns, each image part of a message gets a `data:` URL. A fault is a
    `ValueError` with the cause and the fix, to which the caller adds the row's place.

    >>> with_images({"image": "data:,GIF8", "id": 1}, MediaFolder(None, None), ["image"])
    {'image': {'bytes': b'GIF8', 'path': 'a data: URL'}, 'id': 1}
    """

    def image(value: Any) -> dict[str, Any]:
        content, name = folder.read(value)
        return {"bytes": content, "path": name}

    return _visited(row, columns, image, lambda value: _data_url(folder.read(value)[0]))


def check_images(row: Mapping[str, Any], folder: MediaFolder, columns: Collection[str]) -> None:
    """Raises what `with_images` would for a path, without opening any file."""
    _visited(row, columns, folder.check, folder.check)


def shows_image(value: Any) -> bool:
    """Whether a text in it has LLaVA's marker, or a message in it an image part."""
    if isinstance(value, Mapping):
        return _is_image_part(value) or any(map(shows_image, value.values()))
    if isinstance(value, list):
        return any(map(shows_image, value))
    return isinstance(value, str) and _MARKER in value


def is_blank(value: Any) -> bool:
    """Whether a cell names nothing. Arrow and pandas each have their own ways to say so."""
    if isinstance(value, Mapping):
        return all(map(is_blank, value.values()))
    if isinstance(value, str):
        return not value.strip()
    if isinstance(value, bytes | list | tuple):
        return not value
    return value is None or (isinstance(value, float) and value != value)


def _visited(
    row: Mapping[str, Any], columns: Collection[str], in_column: Callable, in_part: Callable
) -> dict:
    found = dict(row)
    for name, value in row.items():
        try:
            if name not in columns:
                found[name] = _with_parts(value, in_part, False)
            elif isinstance(value, list | tuple):
                found[name] = list(map(in_column, value))
            else:
                found[name] = {"bytes": b"", "path": ""} if is_blank(value) else in_column(value)
        except ValueError as error:
            raise ValueError(f"in column '{name}', {error}") from None
    return found


def _with_parts(value: Any, replace: Callable, is_part: bool) -> Any:
    """Only a message's content has parts. A tool's arguments may look like one, and are text."""
    if isinstance(value, list) and value and isinstance(value[-1], Mapping | list | str):
        return [_with_parts(item, replace, is_part) for item in value]
    if not isinstance(value, Mapping):
        return value
    if is_part:
        return _with_image(value, replace) if _is_image_part(value) else value
    if "role" in value or "from" in value:
        contents = value.keys() & {"content", "value", "parts"}
        return {**value, **{key: _with_parts(value[key], replace, True) for key in contents}}
    return {key: _with_parts(item, replace, False) for key, item in value.items()}


def _with_image(part: Mapping[str, Any], replace: Callable) -> dict:
    found = dict(part)
    for key in PART_KEYS:
        value = part.get(key)
        if isinstance(value, Mapping) and "url" in value:
            found[key] = (
                value if is_blank(value["url"]) else {**value, "url": replace(value["url"])}
            )
        elif key in part:
            found[key] = None if is_blank(value) else replace(value)
    return found


def _is_image_part(value: Mapping[str, Any]) -> bool:
    # Qwen's examples leave the type out, and write {"image": path}.
    kind = value.get("type")
    return kind in _PART_TYPES or (not kind and not is_blank(value.get(IMAGE)))


def _data_url(content: bytes) -> str:
    known = _SUBTYPES.match(content)
    kind = f"image/{known.lastgroup}" if known else "application/octet-stream"
    return f"data:{kind};base64,{base64.b64encode(content).decode()}"
