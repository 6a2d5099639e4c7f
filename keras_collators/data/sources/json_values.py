"""Gives one type to the JSON values whose form differs from row to row, as those of chats do."""

import json
import re
from collections.abc import Callable
from typing import Any

from keras_collators.data.sources.media_rows import IMAGE_COLUMNS, is_blank
from keras_collators.data.sources.table_files import FileOptions

# Beside a "name", these are a tool's, and each call has keys and types of its own in them.
_FREE_FORM = ("arguments", "parameters")
# A row with none of these keys, and none of `json_columns`, needs no fitting.
KEYS = (*_FREE_FORM, "role", "from", "tools")
# Beside messages, a template prints these as they are, which columns would not keep.
_VARIABLES = ("functions", "documents", "chat_template_kwargs")
_TOOL_ROLE = re.compile("tool|function|ipython|observation", re.IGNORECASE)
_TEXT_TYPE = re.compile("((in|out)put_)?text")
_MEDIA_TYPE = re.compile("(input_)?(image|audio|video)(_url)?")


class MixedContent(Exception):
    """Some messages hold a string and others parts, so the files must be read anew, as parts."""


class MixedImages(Exception):
    """The column that this names holds both single images and lists, so all must be lists."""


def fit_images(rows: list[dict], options: FileOptions) -> None:
    """Works in place."""
    named = IMAGE_COLUMNS if options.media.images is None else options.media.images
    wanted = set(map(str.casefold, filter(options.wants, named)))
    for name in [key for key in set().union(*rows) if key.casefold() in wanted]:
        key, own = name.casefold(), [row for row in rows if row.get(name) is not None]
        if key in options.images_as_lists:
            for row in own:
                if not isinstance(row[name], list):
                    row[name] = [] if is_blank(row[name]) else [row[name]]
            continue
        options.image_types.update((key, type(row[name])) for row in own)
        if {(key, list), (key, str)} <= options.image_types:
            raise MixedImages(key)


def has_number(value: Any) -> bool:
    return any(map(has_number, value)) if isinstance(value, list) else _is_number(value)


def as_written(value: Any, written: Any) -> Any:
    """Its numbers and flags as text. `written` is the same JSON with its numbers left unparsed."""
    if isinstance(value, list):
        return list(map(as_written, value, written))
    return (written if isinstance(written, str) else _text(value)) if _is_number(value) else value


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float)


def fit(row: dict, options: FileOptions) -> None:
    """Works in place, and from the outside in, so that what becomes JSON text is as it was."""
    # Only Arrow gives a user's message `tool_calls`. In a row that it wrote, nulls are its gaps.
    openings = (m for column in row.values() if isinstance(column, list) for m in column[:2])
    has_gaps = any(
        isinstance(m, dict) and m.get("role") == "user" and m.get("tool_calls", ()) is None
        for m in openings
    )
    _fit(row, options, _text_without_nulls if has_gaps else _text, None)


def _fit(value: Any, options: FileOptions, text: Callable[[Any], str], owner: str | None) -> None:
    """`owner` is None for a row, "content" or "call" within those of a message, or else ""."""
    if isinstance(value, list):
        for item in value:
            if isinstance(item, dict | list):
                _fit(item, options, text, owner)
        return
    content = "content" if "role" in value else "value" if "from" in value else None
    content = None if owner is None else content
    # A chat layer takes a part's string for its text, so quotation marks would be trained on.
    is_part = owner == "content" and "type" in value
    for key, item in value.items():
        if item is None:
            continue
        is_string, is_named = isinstance(item, str), key in options.json_columns
        if key == content:
            item = _content(item, str(value.get("role", value.get("from"))), options, text)
        elif key.lower() == "tools" and not content and (is_named or not is_string):
            # Always a list, as a chat layer takes one text for ShareGPT's, and wraps its tools.
            tools = item if isinstance(item, list) else [item] if item else []
            item = [text(tool) if isinstance(tool, dict | list) else tool for tool in tools]
        elif (
            (key in _FREE_FORM and "name" in value)
            or (key == "args" and owner == "call")
            or (key in _VARIABLES and any(map(_is_messages, value.values())))
        ):
            item = item if is_string else text(item)
        elif is_named and not (is_part and is_string):
            item = text(item)
        value[key] = item
        if isinstance(item, dict | list):
            is_call = key in ("tool_calls", "function_call", "function")
            _fit(item, options, text, "content" if key == content else "call" if is_call else "")


def _content(content: Any, role: str, options: FileOptions, text: Callable[[Any], str]) -> Any:
    if not isinstance(content, str) and _TOOL_ROLE.search(role):
        parts = content if isinstance(content, list) else [content]
        content = parts if parts and all(map(_is_part, parts)) else text(content)
    if options.content_as_parts:
        parts = content if isinstance(content, list) else [content]
        return [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]
    options.content_types.add(type(content))
    if len(options.content_types) > 1 and options.content_types & {list, dict}:
        raise MixedContent
    return content


def _is_messages(value: Any) -> bool:
    first = value[0] if isinstance(value, list) and value else None
    return isinstance(first, dict) and ("role" in first or "from" in first)


def _is_part(value: Any) -> bool:
    """A tool's result may be any JSON, so only what a chat layer takes for a part is one."""
    kind = str(value.get("type")) if isinstance(value, dict) else ""
    has_text = _TEXT_TYPE.fullmatch(kind) and value.keys() & {"text", "value", "thinking"}
    return bool(has_text or _MEDIA_TYPE.fullmatch(kind))


def _text(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _text_without_nulls(value: Any) -> str:
    def own(pairs: list[tuple[str, Any]]) -> dict:
        return {key: item for key, item in pairs if item is not None}

    return _text(json.loads(_text(value), object_pairs_hook=own))
