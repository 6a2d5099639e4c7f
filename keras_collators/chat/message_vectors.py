"""The messages of a batch as tensors, and how each is read from its fields."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf

from keras_collators.chat import complaints
from keras_collators.chat import spellings as names
from keras_collators.chat.conversation import IMAGE_MARKER
from keras_collators.chat.spellings import Spellings
from keras_collators.media import image_values
from keras_collators.media.image_values import BYTES, PATH
from keras_collators.ops import checks
from keras_collators.tokenizers.text import indexing

# From a field's name, the roles in whose messages the template reads it.
ReadIn: TypeAlias = Callable[[str], Sequence[str]]


class MessageVectors(NamedTuple):
    """`conversation.Message`, with an element for each message of a batch."""

    row: tf.Tensor
    role: tf.Tensor
    content: tf.Tensor
    thought: tf.Tensor
    weight: tf.Tensor
    note: tf.Tensor  # What it holds that the graph can't express, or "".
    wants_training: tf.Tensor
    in_prompt: tf.Tensor
    images: tf.Tensor  # The files that its parts hold, each in base64 and followed by a space.

    def where(self, flags: tf.Tensor) -> "MessageVectors":
        at = indexing.positions(flags)
        return MessageVectors(*(tf.gather(values, at) for values in self))

    def has_role(self, roles: Sequence[str]) -> tf.Tensor:
        return tf.reduce_any(self.role[:, None] == list(roles), 1)

    def places(self) -> tf.Tensor:
        """Each message's number in its conversation."""
        return tf.range(tf.size(self.row)) - indexing.search(self.row, self.row)

    def is_last(self) -> tf.Tensor:
        return self.row != indexing.following(self.row, -1)

    def as_prompt(self) -> "MessageVectors":
        return self._replace(in_prompt=tf.ones_like(self.in_prompt))

    def require(self, good: tf.Tensor, problem: str) -> None:
        """`problem` reads on from the name of the first message that is not good."""
        message = complaints.about("{}", "message {} " + problem)
        checks.require_each(good, message, self.row, self.places())


def from_fields(
    row: tf.Tensor, fields: dict[str, Any], spellings: Spellings, read_in: ReadIn
) -> MessageVectors | None:
    """Reads vectors as `message_formats` reads one message. None if the content is no text."""
    given, content = fields.pop("role"), fields.pop("content")
    spelled, meant = zip(*spellings.roles.items(), strict=True)
    matches = tf.strings.lower(given, "utf-8")[:, None] == spelled
    known = tf.gather(meant, tf.argmax(tf.cast(matches, tf.int32), 1))
    role = tf.where(tf.reduce_any(matches, 1), known, given)
    thought = note = images = tf.zeros_like(role)
    if isinstance(content, Mapping):
        content, thought, note, images = _from_parts(content, row, spellings.reads_images)
    if not holds_text(content, (1,)):
        return None
    if holds_text(refusal := fields.get(names.REFUSAL), (1,)):
        is_refusal = (content == "") & is_set(refusal)
        content = tf.where(is_refusal, refusal, content)
        fields[names.REFUSAL] = tf.where(is_refusal, "", refusal)
    is_call = tf.reduce_any(role[:, None] == names.CALL_ROLES, 1)
    role, note = tf.where(is_call, "assistant", role), tf.where(is_call, "it is a call", note)
    messages = one_a_row("", content)._replace(row=row, role=role, images=images)
    for name in names.REASONING_FIELDS:
        if holds_text(fields.get(name), (1,)):
            thought = tf.where(thought == "", fields.pop(name), thought)
    for name, values in fields.items():
        if names.is_type_field(name) and holds_text(values, (1,)):
            is_file = tf.strings.regex_full_match(values, names.MEDIA_TYPES)
            messages.require(~is_file, complaints.typed_as_media(name))
        if name in (*names.WEIGHTS, *names.FLAGS, names.MASKED) and _is_number(values):
            messages = _weighed_by(messages, name, tf.cast(values, tf.float32))
        elif name in names.NEUTRAL:
            is_plain = _is_among(values, names.NEUTRAL[name]) | ~is_set(values)
            messages.require(is_plain, complaints.not_neutral(name))
        elif spellings.is_unread_field(name):
            problem = names.unread(name, filter(spellings.is_unread_field, fields))
            messages.require(~is_set(values), problem)
        elif name in (names.DETAIL, *names.CALL_FIELDS):
            note = tf.where(is_set(values), f"it has `{name}`", note)
        elif name in names.FIELDS:
            wanted = "a string" if name in names.REASONING_FIELDS else "a number, or true or false"
            messages.require(~is_set(values), f"has a bad `{name}`. Give it {wanted}")
        elif roles := read_in(name):
            note = tf.where(is_set(values) & messages.has_role(roles), f"it has `{name}`", note)
    return messages._replace(thought=thought, note=note)


def _is_among(values: Any, options: Sequence[Any]) -> tf.Tensor:
    if isinstance(options[0], str) and holds_text(values, (1,)):
        return tf.reduce_any(values[:, None] == options, 1)
    if isinstance(options[0], bool) and _is_number(values):
        return tf.cast(values, tf.float32) == float(options[0])
    return tf.constant(False)


def _weighed_by(messages: MessageVectors, name: str, values: tf.Tensor) -> MessageVectors:
    is_given = ~tf.math.is_nan(values)
    if name in names.WEIGHTS:
        is_valid, wanted = (values >= 0) & tf.math.is_finite(values), "a number from 0 up"
    else:
        is_valid, wanted = (values == 0) | (values == 1), "true or false"
    messages.require(is_valid | ~is_given, f"has a bad `{name}`. Give it {wanted}")
    factor = tf.where(is_given, 1 - values if name == names.MASKED else values, 1.0)
    wants_training = messages.wants_training | ((values == 1) & (name in names.FLAGS))
    return messages._replace(weight=messages.weight * factor, wants_training=wants_training)


def is_set(values: Any) -> tf.Tensor:
    """Whether each element of the first axis holds anything. A file's gaps are empty, or NaN."""
    if isinstance(values, Mapping):
        return tf.reduce_any([is_set(inner) for inner in values.values()], 0)
    if isinstance(values, tf.RaggedTensor):
        return values.row_lengths() > 0
    if values.dtype == tf.string:
        flags = tf.reduce_all(values[..., None] != names.NOTHING, -1)
    else:
        flags = ~tf.math.is_nan(tf.cast(values, tf.float32))
    return tf.reduce_any(flags, list(range(1, values.shape.rank)))


def marks_image(texts: tf.Tensor) -> tf.Tensor:
    return tf.strings.regex_full_match(texts, rf"\C*{IMAGE_MARKER}\C*")


def holds_anything(column: Any) -> tf.Tensor:
    leaves = (getattr(leaf, "flat_values", leaf) for leaf in tf.nest.flatten(column))
    return tf.reduce_any([tf.reduce_any(is_set(tf.reshape(leaf, [-1]))) for leaf in leaves])


def _from_parts(parts: Mapping[str, Any], row: tf.Tensor, reads_images: bool) -> tuple[Any, ...]:
    """Each message's text, reasoning, note and images. The text is None if these are no parts."""
    blank = tf.fill(tf.shape(row), "")
    keys = [key for key in names.PART_TEXTS if holds_text(parts.get(key), (2,))]
    if not keys or ("type" in parts and not holds_text(parts["type"], (2,))):
        return None, blank, blank, blank
    rows = as_ragged(parts[keys[0]])
    fields = tf.nest.map_structure(lambda field: as_ragged(field).values, dict(parts))
    values = [fields.pop(key) for key in keys]
    texts = functools.reduce(lambda a, b: tf.where(a == "", b, a), values)
    kinds = fields.get("type", tf.fill(tf.shape(texts), "text"))
    is_text, is_thought = (
        tf.reduce_any(kinds[:, None] == own, 1) for own in (names.TEXT_PARTS, names.REASONING_PARTS)
    )
    is_other, images = ~is_text & ~is_thought, blank
    if reads_images:
        is_image, files, is_odd = _image_parts(fields, kinds, tf.gather(row, rows.value_rowids()))
        is_other = is_other & ~is_image | is_odd | is_image & is_set(texts)
        is_text, texts = is_text | is_image, tf.where(is_image, IMAGE_MARKER, texts)
        images = tf.strings.unsorted_segment_join(files, rows.value_rowids(), rows.nrows())
    elif "type" in fields:
        checks.require_each(
            tf.reduce_all(kinds[:, None] != names.IMAGE_PARTS, 1),
            complaints.about("{}", f"it has an image part, {names.NO_PROCESSOR}"),
            tf.gather(row, rows.value_rowids()),
        )
    is_other |= tf.math.count_nonzero([is_set(own) for own in values], 0) > 1
    if _is_number(fields.get(names.THOUGHT)):
        flags = tf.cast(fields.pop(names.THOUGHT), tf.float32)
        is_other |= is_set(flags) & ~(is_text & ((flags == 0) | (flags == 1)))
        is_text, is_thought = is_text & (flags != 1), is_thought | (flags == 1)
    for key in sorted(fields.keys() - names.PLAIN_PART_FIELDS):
        is_other |= is_set(fields[key])
    text, thought, others = (
        tf.strings.unsorted_segment_join(
            tf.where(flags, values, ""), rows.value_rowids(), rows.nrows()
        )
        for flags, values in ((is_text, texts), (is_thought, texts), (is_other, "x"))
    )
    note = tf.where(others == "", blank, "it has a part that is not plain text or the next image")
    return text, thought, note, images


def _image_parts(fields: dict[str, Any], kinds: tf.Tensor, row: tf.Tensor) -> tuple[tf.Tensor, ...]:
    """Takes the images out of the fields of parts.

    Gives which parts are images, their files as `MessageVectors` holds them, and which are unusual.
    """
    files, is_odd = tf.zeros_like(kinds), tf.zeros_like(kinds, tf.bool)
    for key in names.PART_IMAGES:
        given = fields.get(key)
        if isinstance(given, Mapping):  # A path is the image where there are no bytes.
            own = [
                given[name] for name in (BYTES, "url", PATH) if holds_text(given.get(name), (1,))
            ]
            given = functools.reduce(lambda a, b: tf.where(a == "", b, a), own) if own else None
        if holds_text(given, (1,)):
            del fields[key]
            is_odd |= (files != "") & (given != "")
            files = tf.where(files == "", given, files)
    is_image = tf.reduce_any(kinds[:, None] == names.IMAGE_PARTS, 1) | (kinds == "") & (files != "")
    is_odd |= ~is_image & (files != "")
    if _is_number(index := fields.get("index")):
        earlier = indexing.splits_of(tf.cast(is_image, tf.int32))
        place = earlier[:-1] - tf.gather(earlier, indexing.search(row, row))
        is_odd |= is_image & (tf.cast(index, tf.float32) >= 0) & (tf.cast(index, tf.int32) != place)
    coded = tf.io.encode_base64(image_values.without_data_urls(files)) + " "
    return is_image, tf.where(files == "", "", coded), is_odd


def one_a_row(role: str, texts: tf.Tensor) -> MessageVectors:
    """One message for each row."""
    shape = tf.shape(texts)
    blank, no = tf.fill(shape, ""), tf.fill(shape, False)
    return MessageVectors(
        tf.range(shape[0]), tf.fill(shape, role), texts, blank, tf.ones(shape), blank, no, no, blank
    )


def concat(*runs: MessageVectors | None, by_row: bool = True) -> Any:
    """Each conversation's messages of the first run, then of the next. None if there is no run."""
    there = [run for run in runs if run]
    if len(there) < 2:
        return there[0] if there else None
    joined = MessageVectors(*(tf.concat(parts, 0) for parts in zip(*there, strict=True)))
    if not by_row:
        return joined
    order = tf.argsort(joined.row, stable=True)
    return MessageVectors(*(tf.gather(values, order) for values in joined))


def as_ragged(field: Any) -> tf.RaggedTensor:
    return field if isinstance(field, tf.RaggedTensor) else tf.RaggedTensor.from_tensor(field)


def holds_text(value: Any, ranks: Sequence[int]) -> bool:
    return getattr(value, "dtype", None) == tf.string and value.shape.rank in ranks


def _is_number(value: Any) -> bool:
    return isinstance(value, tf.Tensor) and value.dtype != tf.string and value.shape.rank == 1
