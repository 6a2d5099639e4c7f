"""From messages to features by a template's table, inside the graph."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import tensorflow as tf

from keras_collators.chat import (
    complaints,
    image_vectors,
    message_vectors,
    table_lookup,
    tensor_layouts,
)
from keras_collators.chat import spellings as names
from keras_collators.chat.chat_arguments import ChatSettings
from keras_collators.chat.chat_table import ChatTable
from keras_collators.chat.conversation import CONTINUATION, ChatRow, Message
from keras_collators.chat.encoding import ChatEncoder
from keras_collators.chat.image_tokens import ChatImages
from keras_collators.chat.spellings import Spellings
from keras_collators.chat.token_rows import ChatStrings
from keras_collators.keys import IMAGES
from keras_collators.ops import checks
from keras_collators.tokenizers.text import indexing
from keras_collators.tokenizers.trace_cache import TraceCache

_USE_RENDER = "Use the layer's `render`, which runs the template itself, outside the graph"
_TEXTS = ("role", "content", "thought", "note")


class GraphRoute:
    """Takes a dict of vectors with an element for each message, and their `lengths`.

    `weight` holds flags unless the data has weights. `lengths` is `[sides, rows]`, or `[sides]`
    for one example, where a pair has two sides. With an image processor, `images` has the fields of
    `ChatImages`.
    """

    def __init__(
        self, encoder: ChatEncoder, settings: ChatSettings, make_table: Callable[[], ChatTable]
    ) -> None:
        self._encoder, self._settings, self._make_table = encoder, settings, make_table
        self._graphs = TraceCache()

    @functools.cached_property
    def table(self) -> ChatTable:
        """Made on first use, as the other route needs none."""
        return self._make_table()

    def from_tensors(
        self, columns: Mapping[str, Any], spellings: Spellings
    ) -> dict[str, tf.Tensor]:
        reader = tensor_layouts.TensorLayouts(columns, spellings, self._settings, self._read_in)
        for name in reader.columns.keys() & {*names.VARIABLES, *spellings.variables}:
            is_set = message_vectors.holds_anything(reader.columns[name])
            checks.require(~is_set, _own_variable(name))
        messages, lengths = reader.read()
        shape = [1 + reader.is_pair, *([] if reader.is_single else [reader.rows])]
        extra = {}
        if spellings.reads_images:
            messages, images = image_vectors.attached(
                messages,
                lengths,
                reader.rows,
                [*map(reader.batched, names.IMAGE_COLUMNS)],
                self._settings.prepend_images,
            )
            extra[IMAGES] = images._asdict()
        return {
            **extra,
            **{name: getattr(messages, name) for name in _TEXTS},
            "weight": messages.weight if reader.is_weighted else messages.weight > 0,
            "lengths": tf.reshape(lengths, shape),
        }

    def from_rows(self, rows: Sequence[ChatRow], is_single: bool) -> dict[str, tf.Tensor]:
        for name in itertools.chain.from_iterable(row.variables for row in rows):
            is_column = name in (*names.VARIABLES, *self.table.variables)
            raise ValueError(_own_variable(name if is_column else names.VARIABLES[-1]))
        sides = list(zip(*(row.conversations for row in rows), strict=True)) or [()]
        messages = [message for side in sides for chat in side for message in chat]
        texts = [(m.role, m.text or "", m.reasoning, self._note(m)) for m in messages]
        try:
            vectors = {
                name: tf.constant([text[at].encode() for text in texts], tf.string)
                for at, name in enumerate(_TEXTS)
            }
        except UnicodeEncodeError as error:
            raise ValueError(
                f"ChatTokenizer: a text is not valid Unicode ({error}). Repair or drop it."
            ) from None
        weights = tf.constant([message.weight for message in messages], tf.float32)
        lengths = tf.constant([[len(chat) for chat in side] for side in sides], tf.int32)
        if self._encoder.images:
            vectors[IMAGES] = ChatImages.of([row.images for row in rows] * len(sides))._asdict()
        return {
            **vectors,
            "weight": weights if any(row.is_weighted for row in rows) else weights > 0,
            "lengths": lengths[:, 0] if is_single else lengths,
        }

    def __call__(self, chats: Mapping[str, tf.Tensor]) -> dict[str, Any]:
        self._check_template()
        lengths, weights = chats["lengths"], tf.cast(chats["weight"], tf.float32)
        is_pair, splits = lengths.shape[0] == 2, indexing.splits_of(tf.reshape(lengths, [-1]))
        vectors = [*(chats[name] for name in _TEXTS), weights, splits]
        join = functools.partial(self._join, 0.0 if is_pair else self._settings.base_weight)
        strings, problems = self._graphs.run(is_pair, join, vectors)
        rows = tf.range(tf.size(lengths)) % tf.maximum(tf.size(lengths) // lengths.shape[0], 1)
        images = ChatImages(**chats[IMAGES]) if IMAGES in chats else None
        tokens, later = self._encoder(
            strings, self._settings, is_pair, chats["weight"].dtype.is_floating, images
        )
        problems = tf.where(problems == "", later, problems)
        first = indexing.positions(problems != "")[:1]
        row, problem = (
            tf.strings.reduce_join(tf.gather(v, first)) for v in (tf.as_string(rows), problems)
        )
        checks.require(
            tf.size(first) == 0, complaints.about("{}", "{}"), *map(_shown, (row, problem))
        )
        features = self._encoder.features(tokens, self._settings.max_length, is_pair, images)
        if lengths.shape.rank != 1:
            return features
        return {
            k: v.values if isinstance(v, tf.RaggedTensor) else v[0] for k, v in features.items()
        }

    def _check_template(self) -> None:
        if not self.table.entries:
            raise ValueError(
                f"ChatTokenizer can't run this template in the graph: {self.table.refusal}. "
                f"{_USE_RENDER}."
            )
        if self._settings.continue_final_message in names.REASONING_FIELDS:
            raise ValueError(f"ChatTokenizer can't continue reasoning in the graph. {_USE_RENDER}.")

    def _read_in(self, field: str) -> Sequence[str]:
        return self.table.fields.get(field, ())

    def _note(self, message: Message) -> str:
        read = [name for name in message.fields if message.role in self._read_in(name)]
        held = ["tool_calls"] * bool(message.calls) + [names.DETAIL] * bool(message.skipped) + read
        return f"it has `{held[0]}`" if held else ""

    def _join(self, base: float, *vectors: tf.Tensor) -> tuple[ChatStrings, tf.Tensor]:
        """The strings, and for each conversation what the graph can't do with it."""
        role, content, thought, notes, weights, splits = vectors
        lengths = indexing.lengths_of(splits)
        rows = indexing.repeat(tf.range(tf.size(lengths)), lengths)
        is_last = rows != indexing.following(rows, -1)
        content, thought = _repaired(content), _repaired(thought)
        if self._settings.continue_final_message:
            content = tf.where(is_last, content + CONTINUATION, content)
        strings, problems, lacks = table_lookup.join(self.table, role, content, thought, splits)
        if self._settings.continue_final_message:
            strings, problems = _cut_open(strings, problems, is_last)
        ways_out = tf.fill(tf.shape(role), _USE_RENDER)
        if not self._settings.drop_reasoning and not self._settings.is_serving:
            # A reply that later messages follow may have seen reasoning that is gone by the end.
            is_past = (weights > 0) & (~is_last | self.table.prompts_keep_reasoning)
            counts = indexing.splits_of(tf.cast(is_past, tf.int32))
            is_needed = (weights > 0) | (
                tf.gather(counts, tf.gather(splits, rows + 1)) > counts[:-1]
            )
            problem = (
                "the template leaves out its reasoning here (to train without that, pass "
                "drop_reasoning=True)"
            )
            is_lost = lacks & is_needed & (problems == "")
            problems = tf.where(is_lost, problem, problems)
            way_out = "Pass a `chat_template` that keeps it"
            if_last = f"{_USE_RENDER}, if that writes a last reply's reasoning. If not: {way_out}"
            ways_out = tf.where(
                is_lost & (notes == ""), tf.where(is_last, way_out, if_last), ways_out
            )
        problems = tf.where(notes == "", problems, notes)

        at = indexing.positions(problems != "")[:1]
        row = tf.gather(rows, at)
        problem = tf.strings.join(
            [
                *("in the graph, message ", tf.strings.as_string(at - tf.gather(splits, row))),
                *(" (", tf.strings.substr(tf.gather(role, at), 0, 40), ") is refused, as "),
                *(tf.gather(problems, at), ". ", tf.gather(ways_out, at)),
            ]
        )
        typed = tf.tile(table_lookup.TYPED, tf.shape(weights))
        weights = tf.reshape(tf.where(table_lookup.REPLY, weights[:, None], base), [-1])
        joined = ChatStrings(
            tf.reshape(strings, [-1]), typed, weights, splits * len(table_lookup.TYPED)
        )
        return joined, tf.strings.unsorted_segment_join(problem, row, tf.size(lengths))


def _own_variable(name: str) -> str:
    return (
        f"ChatTokenizer can't put a row's own `{name}` in the graph. {_USE_RENDER}. Or give all "
        "rows one value in the layer's `chat_template_kwargs`, and ignore the column that holds "
        f'it, as in columns={{"{name}": None}}.'
    )


def _cut_open(
    strings: tf.Tensor, problems: tf.Tensor, is_last: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Ends each conversation before the mark in its last answer, as the other route does."""
    *before, answer, closing, tail = tf.unstack(strings, axis=1)
    mark = f"{CONTINUATION}$|{table_lookup.SPACE}*{CONTINUATION.rstrip()}$"
    cut = tf.strings.regex_replace(answer, mark, "")
    # There the cut would go on into the template's own text.
    is_stripped_away = is_last & (cut == "") & (answer != CONTINUATION)
    problems = tf.where(is_stripped_away, "it has no text to continue", problems)
    ends = [tf.where(is_last, new, old) for new, old in ((cut, answer), ("", closing), ("", tail))]
    return tf.stack([*before, *ends], 1), problems


def _repaired(texts: tf.Tensor) -> tf.Tensor:
    """Invalid bytes become U+FFFD. Finding the texts that have any is the quicker step."""
    is_valid = tf.strings.regex_full_match(texts, r"[\x00-\x{D7FF}\x{E000}-\x{10FFFF}]*")
    repaired = tf.strings.unicode_transcode(tf.where(is_valid, "", texts), "UTF-8", "UTF-8")
    return tf.where(is_valid, texts, repaired)


def _shown(text: tf.Tensor) -> tf.Tensor | str:
    return text.numpy().decode(errors="replace") if tf.executing_eagerly() else text
