"""One message, as any library spells it, as a `Message`."""

import json
import math
import numbers
import re
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_collators import keys
from keras_collators.chat import complaints, row_images
from keras_collators.chat import spellings as names
from keras_collators.chat.conversation import END_THINK, IMAGE_MARKER, THINK, Call, Message, Refusal
from keras_collators.chat.spellings import Spellings

ARGUMENTS = ("arguments", "parameters", "args")
_OPENING_THOUGHT = re.compile(rf"\s*{THINK}.*?{END_THINK}\s*", re.DOTALL)
_CALL_TAG = re.compile(r"<tool_call>\s*")
_END_CALL_TAG = re.compile(r"\s*</tool_call>\s*")
_IMAGE_KEYS = "If that is the image, put its path or its data: URL under `image`"
_CONVERT = "Convert the row to OpenAI's layout, with `tool_calls` and results in the role `tool`"


class Parsed(NamedTuple):
    """A message, and what the choice of trained messages must know of how it was given."""

    message: Message
    is_weighted: bool = False  # It has a number for a weight.
    wants_training: bool = False  # It has a flag that asks for that.
    is_call_alone: bool = False  # It belongs to the reply before it, if there is one.


class Rebuilt(dict[str, Any]):
    """An object that was put together from tensors. A template must not print it."""


def parse(given: Any, spellings: Spellings, from_table: bool, beside: Iterable[Any]) -> Parsed:
    """A refusal reads on from the message's name. `from_table` is as for `plain`.

    One error lists the unread fields of all the messages `beside` it.
    """
    if type(given) is dict and len(given) == 2 and not spellings.columns:  # Most messages are so.
        role, content = given.get("role"), given.get("content")
        if type(content) is str and role in ("user", "assistant"):
            return Parsed(Message(spellings.roles[role], content))
    if not isinstance(given, Mapping):
        raise Refusal(f'is {shown(given)}, not a dict such as {{"role": "user", "content": "Hi"}}')
    fields = spellings.of_message(given)
    role, content = fields.pop("role", None), fields.pop("content", None)
    if not isinstance(role, str | bytes) or not role:
        fix = "Move the others to the row" if "messages" in given else "Map one with `columns`"
        if len(given) > 1 and all(spellings.role(str(key)) in names.ROLES for key in given):
            fix = 'Make a message of each, as in {"role": "user", "content": "Hi"}'
        raise Refusal(f"has no `role`, only {sorted(map(str, given))}. {fix}")
    role = spellings.role(to_text(role))
    if not fields and type(content) is str and role not in names.CALL_ROLES:
        return Parsed(Message(role, content))

    parts = content if isinstance(content, list | tuple | np.ndarray) else [content]
    if not spellings.reads_images and any(map(_is_image_part, parts)):
        raise Refusal(f"has an image part, {names.NO_PROCESSOR}")
    is_call_alone = role in names.CALL_ROLES
    calls = [c for f in names.CALL_FIELDS for c in _calls(fields.pop(f, None), from_table)]
    thoughts = [fields.pop(name) for name in names.REASONING_FIELDS if name in fields]
    reasoning = to_text(next(filter(is_set, thoughts), ""))
    if role in names.CALL_ROLES:
        if isinstance(content, list) and content and all(map(_is_part, content)):
            content = _with_parts(Message(role, ""), content, from_table).text
        if isinstance(content, str | bytes):
            content, own = _text_and_calls(to_text(content))
        else:
            content, own = "", _calls(content, from_table)
        role, calls = "assistant", calls + own
    message = _with_content(Message(role, None, reasoning, tuple(calls)), content, from_table)
    if not message.text and is_set(fields.get(names.REFUSAL)):
        message = message._replace(text=to_text(fields.pop(names.REFUSAL)))
    if message.text is None and not message.calls and not message.reasoning:
        held = sorted(str(name) for name, value in given.items() if is_set(value))
        raise Refusal(f"has no content, only {held}. Map one with `columns`, or drop the row")
    if role != "assistant" and (message.calls or message.reasoning):
        raise Refusal(f"has the role {role!r}, and only a reply can hold calls or reasoning")

    weight, is_weighted, wants_training = _weight(fields)
    if is_set(detail := fields.pop(names.DETAIL, None)):
        skipped = _skipped(detail, len(message.text or ""))
        wants_training = skipped != [(0, len(message.text or ""))]
        message = message._replace(skipped=(*message.skipped, *skipped))
        weight *= wants_training
    others = {name: value for name, value in fields.items() if is_set(value)}
    for name, value in others.items():
        is_type = isinstance(value, str | bytes) and names.is_type_field(name)
        if is_type and re.fullmatch(names.MEDIA_TYPES, to_text(value)):
            raise Refusal(complaints.typed_as_media(name))
        if name in names.NEUTRAL and plain(value, notes=True) not in names.NEUTRAL[name]:
            raise Refusal(complaints.not_neutral(name))
        if spellings.is_unread_field(name):
            every = (spellings.of_message(m).items() for m in beside if isinstance(m, Mapping))
            held = [key for items in every for key, item in items if is_set(item)]
            raise Refusal(names.unread(name, filter(spellings.is_unread_field, held)))
        if name in spellings.read_fields:
            _refuse_rebuilt(value, f"`{name}`")
    # A note such as a timestamp is of no concern unless the template reads it.
    message = message._replace(weight=weight, fields=plain(others, from_table, notes=True))
    return Parsed(message, is_weighted, wants_training, is_call_alone)


def _refuse_rebuilt(value: Any, what: str) -> None:
    if any(isinstance(item, Rebuilt) for item in (value if isinstance(value, list) else [value])):
        raise Refusal(complaints.rebuilt(what))


def is_set(value: Any) -> bool:
    if isinstance(value, str | bytes):
        return (value if isinstance(value, str) else value.decode("latin-1")) not in names.NOTHING
    if isinstance(value, Mapping):
        return any(map(is_set, value.values()))
    if isinstance(value, float | np.floating):
        return not math.isnan(value)
    return len(value) > 0 if isinstance(value, list | tuple | np.ndarray) else value is not None


def to_text(value: Any) -> str:
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    if not isinstance(value, str):
        raise Refusal(f"has {shown(value)} where a string belongs")
    return str(value)


def plain(value: Any, from_table: bool = False, notes: bool = False) -> Any:
    """A value of JSON's types alone.

    Arrow gives each object the keys of all others, as nulls. So from a table, nulls are left out.
    """
    if value is None or type(value) in (str, int, float, bool):
        return value
    if isinstance(value, Mapping):
        for key in ARGUMENTS if isinstance(value, Rebuilt) and not notes else ():
            _refuse_rebuilt(value.get(key), f"a call's `{key}`")
        items = ((k, v) for k, v in value.items() if v is not None or not from_table)
        return {str(key): plain(item, from_table, notes) for key, item in items}
    if isinstance(value, list | tuple):
        return [plain(item, from_table, notes) for item in value]
    if isinstance(value, np.ndarray | np.generic):
        return plain(value.tolist(), from_table, notes)
    if isinstance(value, str | bytes):
        return to_text(value)
    if notes:
        return str(value)
    raise Refusal(
        f"holds a {type(value).__name__}. Give it strings, numbers, lists and dicts; a tool is "
        "given as its JSON schema"
    )


def shown(value: Any) -> str:
    """A value as an error quotes it, with a tensor's bytes as text."""
    return f"{plain(value, notes=True)!r:.100}"


def from_json(value: Any, what: str, from_table: bool) -> Any:
    """A value that may have been given as JSON text."""
    if not isinstance(value, str | bytes):
        return plain(value, from_table)
    try:
        return json.loads(value)
    except ValueError as error:
        raise Refusal(f"has {what} that is no JSON ({error}): {shown(value)}") from None


def _text_and_calls(value: str) -> tuple[str, list[Call]]:
    """LLaMA-Factory's call: any reasoning, then JSON, or words and then JSON in tags."""
    thought = _OPENING_THOUGHT.match(value)
    at = thought.end() if thought else 0
    tag = _CALL_TAG.search(value, at)
    if not tag or value[at:].lstrip().startswith(("{", "[{")):
        return value[:at], _calls(value[at:], False)
    text, calls = value[:at] + value[at : tag.start()].rstrip(), []
    while tag:
        try:
            call, at = json.JSONDecoder().raw_decode(value, tag.end())
        except ValueError as error:
            raise Refusal(f"has a call that is no JSON ({error}): {shown(value)}") from None
        calls += _calls(call, False)
        at = end.end() if (end := _END_CALL_TAG.match(value, at)) else at
        tag = _CALL_TAG.match(value, at)
    if value[at:].strip():
        raise Refusal(f"has {value[at:]!r:.100} after a call. Put a reply's words before its calls")
    return text, calls


def _calls(given: Any, from_table: bool) -> list[Call]:
    if not is_set(given):
        return []
    from_table &= not isinstance(given, str | bytes)
    calls = from_json(given, "a call", from_table)
    return [_call(call) for call in (calls if isinstance(calls, list) else [calls])]


def _call(given: Any) -> Call:
    given = from_json(given, "a call", False) if isinstance(given, str) else given
    function = given.get("function") or given if isinstance(given, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise Refusal(f"has a call with no `name`: {shown(given)}")
    if others := sorted(function.keys() - {"name", "id", "type", "index", *ARGUMENTS}):
        raise Refusal(f"has a call with {others}, where `name` and `arguments` belong")
    spelled: Any = next((function[key] for key in ARGUMENTS if function.get(key)), {})
    is_text = isinstance(spelled, str)
    arguments = from_json(spelled, "a call's `arguments`", False) if is_text else spelled
    if not isinstance(arguments, dict):
        raise Refusal(f"has a call whose `arguments` are no JSON object: {spelled!r:.100}")
    json_text = spelled if is_text else json.dumps(arguments, ensure_ascii=False)
    own = ("function", "name", *ARGUMENTS)
    fields = {key: value for key, value in given.items() if key not in own and value is not None}
    return Call(function["name"], arguments, json_text, fields)


def _with_content(message: Message, content: Any, from_table: bool) -> Message:
    if content is None or (isinstance(content, float) and math.isnan(content)):
        return message
    if isinstance(content, str | bytes):
        return message._replace(text=to_text(content))
    parts = [content] if isinstance(content, Mapping) else content
    is_list = isinstance(parts, list | tuple | np.ndarray)
    if message.role == "tool" and not (is_list and len(parts) and all(map(_is_part, parts))):
        _refuse_rebuilt(content, "a tool's result")
        return message._replace(text=json.dumps(plain(content, from_table), ensure_ascii=False))
    if not is_list:
        raise Refusal(f"has the content {shown(content)}. Give it a string or a list of parts")
    return _with_parts(message, parts, from_table)


def _is_part(value: Any) -> bool:
    """A tool's result may be any JSON, so there only what looks like a part is taken for one."""
    kind = value.get("type") if isinstance(value, Mapping) else None
    if isinstance(kind, str) and re.fullmatch("(input_)?(image|audio|video)(_url)?", kind):
        return True
    return kind in names.TEXT_PARTS and any(key in value for key in names.PART_TEXTS)


def _is_image_part(value: Any) -> bool:
    kind = value.get("type") if isinstance(value, Mapping) else None
    return isinstance(kind, str) and kind in names.IMAGE_PARTS


def _with_parts(message: Message, parts: Iterable[Any], from_table: bool) -> Message:
    text, reasoning, calls, skipped = "", message.reasoning, list(message.calls), []
    images: list[Any] = []
    shows_image = False
    for given in parts:
        if not isinstance(given, Mapping):
            given = {"text": given}
        part = {key: value for key, value in given.items() if value is not None}
        kind = part.get("type", "text")
        if _is_image_part(part) or ("type" not in part and is_set(part.get(keys.IMAGE))):  # Qwen's
            images.append(row_images.of_part(part))
            _refuse_unread(part, _IMAGE_KEYS)
            text, shows_image = text + IMAGE_MARKER, True
            continue
        is_flagged = kind in names.TEXT_PARTS and plain(part.get(names.THOUGHT), notes=True) in (
            0,
            1,
        )
        if is_flagged and part.pop(names.THOUGHT):
            kind = "reasoning"
        if kind not in (*names.TEXT_PARTS, *names.REASONING_PARTS, "tool_call", "tool_calls"):
            raise Refusal(
                f"has a part of the type {kind!r:.40}, and this layer reads only text, images, "
                f"reasoning and calls. {_CONVERT}, or remove the part"
            )
        held = [key for key in (*names.PART_TEXTS, kind) if key in part]
        if not held:
            raise Refusal(f"has a part with no `text` or `value`: {shown(part)}. {_CONVERT}")
        value = part.pop(next((key for key in held if is_set(part[key])), held[0]))
        weight = _weight(part)[0]
        _refuse_unread(
            part, "Give an image a part of its own" if is_set(part.get(keys.IMAGE)) else _CONVERT
        )
        if weight != 1 and (weight or kind not in names.TEXT_PARTS):
            raise Refusal("weighs one of its parts. Weigh the message, or turn a text off with 0")
        if kind in names.TEXT_PARTS:
            start, text = len(text), text + to_text(value)
            skipped += [] if weight else [(start, len(text))]
            images += [None] * text.count(IMAGE_MARKER, start)
        elif kind in names.REASONING_PARTS:
            reasoning += to_text(value)
        else:
            calls += _calls(value, from_table)
    found = Message(message.role, text, reasoning, tuple(calls), skipped=tuple(skipped))
    return found._replace(images=tuple(images)) if shows_image else found


def _refuse_unread(part: Mapping[str, Any], advice: str) -> None:
    for key, item in part.items():
        if key not in names.PLAIN_PART_FIELDS and is_set(item):
            raise Refusal(f"has a part with `{key}`, which is not read. {advice}, or remove it")


def _weight(fields: dict[str, Any]) -> tuple[float, bool, bool]:
    """Takes out all that weighs a message. Gives the first three things that `Parsed` tells."""
    weight, is_weighted, wants_training = 1.0, False, False
    for name in (*names.WEIGHTS, *names.FLAGS, names.MASKED):
        if name not in fields or not is_set(value := fields.pop(name)):
            continue
        is_number = isinstance(value, numbers.Real | np.bool_)
        if name in names.WEIGHTS:
            if not is_number or not 0 <= value <= np.finfo(np.float32).max:
                raise Refusal(f"has the `{name}` {shown(value)}. Give it a number from 0 up")
            weight, is_weighted = weight * float(value), True
        elif not is_number or value not in (0, 1):
            raise Refusal(f"has {shown(value)} for `{name}`. Give it true or false")
        else:
            weight *= bool(value) != (name == names.MASKED)
            wants_training |= bool(value) and name != names.MASKED
    return weight, is_weighted, wants_training


def _skipped(detail: Any, length: int) -> list[tuple[int, int]]:
    """The ranges that axolotl's `train_detail` doesn't train on. Its ends are inclusive."""
    try:
        ranges = [(d["begin_offset"], d["end_offset"] + 1, d["train"]) for d in plain(detail)]
        is_valid = all(type(a) is type(b) is int and 0 <= a < min(b, length) for a, b, _ in ranges)
    except (KeyError, TypeError):
        is_valid = False
    if not is_valid:
        raise Refusal(
            f"has a `{names.DETAIL}` that is no list of `begin_offset`, `end_offset` and `train` "
            f"within its {length} characters"
        )
    skipped, at = [], 0
    for start, end, _ in sorted(r for r in ranges if r[2]) + [(length, length, True)]:
        skipped += [(at, start)] if start > at else []
        at = max(at, end)
    return skipped
