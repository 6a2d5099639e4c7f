"""A ChatTokenizer as `kc.data.prepare` uses it: the `RowEncoder` of `data/protocols.py`."""

import functools
import hashlib
import itertools
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_collators import keys
from keras_collators.chat import chat_arguments, complaints, python_input, row_images, token_rows
from keras_collators.chat import spellings as names
from keras_collators.chat.conversation import ChatRow
from keras_collators.chat.host_route import RenderedRows
from keras_collators.chat.python_input import PythonRows
from keras_collators.chat.routes import Routes
from keras_collators.keys import LABEL, LOSS_WEIGHTS
from keras_collators.media.image_processor import ImageProcessor
from keras_collators.tokenizers import text_rows
from keras_collators.tokenizers.tokenizer import Tokenizer

if TYPE_CHECKING:
    from keras_collators.chat.chat_tokenizer import ChatTokenizer

_CLOCK = "strftime_now"
_FLAGS = {"true": True, "false": False}


class ChatRowEncoder:
    def __init__(
        self, layer: "ChatTokenizer", routes: Routes, arguments: dict[str, Any], columns: Any
    ) -> None:
        """`arguments` made the layer, beside its tokenizer. Their `date` is None if none did."""
        if routes.settings.is_serving:
            raise ValueError(
                "prepare stores examples to train on, and this ChatTokenizer is for serving. Make "
                "one without add_generation_prompt and continue_final_message."
            )
        self._layer, self._columns, self._given = layer, columns, arguments
        self._listed = None if isinstance(columns, Mapping | None) else {*map(str.lower, columns)}
        templates = [
            chat_arguments.choose_template(layer.tokenizer, arguments["chat_template"], has_tools)
            for has_tools in (False, True)
        ]
        changes: dict[str, Any] = {}
        if isinstance(columns, Mapping) and columns:
            changes["columns"] = chat_arguments.check_columns(layer.columns | dict(columns))
        elif columns:
            unread = [name for name in columns if not _is_read(name, routes.spellings)]
            changes["keep_columns"] = list(dict.fromkeys([*layer.keep_columns, *unread]))
        is_dated = any(_CLOCK in template for template in templates)
        if is_dated and arguments["date"] is None:
            # Every process that prepares on one day must print the same.
            changes["date"] = chat_arguments.check_date(layer.date[:10])
        self._arguments = arguments | changes
        if not changes:
            self._routes = routes
        plain, self.reads_images = dict(self._arguments), bool(routes.images)
        if processor := plain.pop("image_processor"):
            plain["image_processor"] = processor.get_config() | {"name": "image_processor"}
        else:
            del plain["prepend_images"]
        self.config = {
            "class": text_rows.class_of(layer),
            "tokenizer": text_rows.tokenizer_config(layer.tokenizer),
            **plain,
            "chat_template": templates,
            "date": self._arguments["date"] if is_dated else None,
            "listed_columns": self._listed and sorted(self._listed),
        }

    def __reduce__(self) -> tuple:
        arguments = self._given | {"date": self._arguments["date"]}
        arguments["image_processor"] = self.config.get("image_processor")
        return _rebuilt, (type(self._layer), self.config["tokenizer"], arguments, self._columns)

    @functools.cached_property
    def _routes(self) -> Routes:
        """Made on first use, since opening a finished store needs no template."""
        return type(self._layer)(self._layer.tokenizer, **self._arguments).row_encoder()._routes

    @functools.cached_property
    def tokenizer_facts(self) -> dict[str, Any]:
        return text_rows.tokenizer_facts(self._layer.tokenizer)

    def reads(self, column: str) -> bool:
        spellings = self._routes.spellings
        is_known = column in spellings.kept or bool(spellings.of_row({column: True}))
        # Any other column may hold an image, which must not be lost.
        is_known |= self.reads_images and bool(spellings.ignored({column: True}))
        return is_known and (self._listed is None or column.lower() in self._listed)

    def image_columns(self, columns: Iterable[str]) -> list[str]:
        return sorted(filter(self._routes.spellings.is_image_column, columns))

    def inlined(self, row: Mapping[str, Any]) -> dict[str, Any]:
        columns = self.image_columns(map(str, row))
        return {
            name: row_images.inlined(value, name in columns) if self.reads(str(name)) else None
            for name, value in row.items()
        }

    def keeps(self, column: str) -> bool:
        spellings = self._routes.spellings
        ours = spellings.of_row({column: True})
        is_kept = any(name in ours for name in (*names.KEPT, LABEL))
        return self.reads(column) and (is_kept or (column in spellings.kept and not ours))

    def read(self, row: Mapping[str, Any]) -> tuple[str, bytes, dict[str, Any], ChatRow]:
        spellings, settings = self._routes.spellings, self._routes.settings
        if self._listed is not None:
            wanted = (n for n in row if str(n).lower() in self._listed or n in spellings.kept)
            row = {name: row[name] for name in wanted}
        row = {name: _as_flag(name, value, spellings) for name, value in row.items()}
        parsed, failures = python_input.parse(PythonRows([row]), spellings, settings)
        if failures:
            lacks_one = "no message" in failures[0] or failures[0] == complaints.ANSWER_ALONE
            has = f". The row has the columns {list(row)[:30]}" * lacks_one
            raise ValueError(failures[0] + has)
        named = spellings.of_row(row)
        kept = {name: named[name] for name in names.KEPT if name in named}
        if python_input.is_label(label := named.get(LABEL)):
            kept[LABEL] = bool(label)
        elif LABEL in (self._listed or ()):
            kept[LABEL] = label
        for name in spellings.kept:
            if text_rows.is_missing(row.get(name)):
                raise ValueError(f"it has no value for `{name}`, among {list(row)[:30]}")
            kept[name] = row[name]
        kept = {name: value for name, value in kept.items() if not text_rows.is_missing(value)}
        if not python_input.is_label(weight := kept.get(LOSS_WEIGHTS, 1)):
            raise ValueError(f"its `{LOSS_WEIGHTS}` is {weight!r:.60}, where one number belongs")
        layout = "a pair of answers" if parsed[0].is_pair else "one conversation"
        return layout, _content(parsed[0]), kept, parsed[0]

    def encode(self, rows: Sequence[ChatRow], kept: Collection[str]) -> RenderedRows:
        with tf.device("CPU:0"):
            found = self._routes.host(dict(enumerate(rows)), [])
            is_judged = all(row.is_judged for row in rows)
            found = found._replace(features=token_rows.wanted(found.features, is_judged))
            limit = self._routes.settings.max_length
            if not limit:
                return found
            # A cut stops short of an image that it would part.
            reach = limit - (self._routes.images.widest if self._routes.images else 0)
            return _without_emptied(found, len(rows), limit, reach)


def _without_emptied(found: RenderedRows, count: int, limit: int, reach: int) -> RenderedRows:
    """A row fails if the cut has left it, or one side of its pair, with no target."""
    features, sources = found.features, found.sources
    if keys.PROMPT_IDS in features:
        prompts = features[keys.PROMPT_IDS].row_lengths()
        masks = [keys.CHOSEN_ASSISTANT_MASKS, keys.REJECTED_ASSISTANT_MASKS]
    else:
        prompts, masks = 0, [keys.COMPLETION_MASK]
    is_emptied = np.zeros(count, bool)
    for mask in (features[name] for name in masks):
        lengths = mask.row_lengths()
        is_cut = np.bincount(sources, (prompts + lengths >= reach) | (lengths == 0), count) > 0
        is_emptied |= is_cut & (np.bincount(sources, tf.reduce_sum(mask, 1), count) == 0)
    cause = f"max_length={limit} cuts off all that it has to train on. Raise that, or give none"
    failures = found.failures | dict.fromkeys(np.flatnonzero(is_emptied).tolist(), cause)
    good = np.flatnonzero(~is_emptied[sources])
    return RenderedRows(
        {n: tf.gather(v, good) for n, v in features.items()}, sources[good], failures
    )


def _as_flag(column: str, value: Any, spellings: names.Spellings) -> Any:
    """A CSV file has no other way to write a `label` of true or false."""
    flag = _FLAGS.get(value.lower()) if type(value) is str and len(value) < 6 else None
    is_label = flag is not None and LABEL in spellings.of_row({column: True})
    return flag if is_label and column not in spellings.kept else value


def _is_read(column: str, spellings: names.Spellings) -> bool:
    ours = spellings.of_row({column: True})
    return bool(ours) and not any(
        spellings.is_unread_column(name) or spellings.bears_on_order(name) for name in ours
    )


def _content(row: ChatRow) -> bytes:
    """What decides a row's side of a split. Roles are left out, as templates spell them variously.

    Preference data has many rows for each prompt, which would leak it into the held-out side.
    """
    conversations = row.conversations
    if row.is_pair or row.is_judged:
        conversations = ([*itertools.takewhile(lambda m: not m.weight, conversations[0])],)
    said = [
        [(m.text or "", m.reasoning, [(c.name, c.arguments) for c in m.calls]) for m in messages]
        for messages in conversations
    ]
    digests = (hashlib.sha256(image.content).digest() for image in row.images)
    return b"".join([json.dumps(said, sort_keys=True).encode(), *digests])


def _rebuilt(kind: Any, tokenizer: dict, arguments: dict, columns: Any) -> ChatRowEncoder:
    if config := arguments["image_processor"]:
        arguments = arguments | {"image_processor": ImageProcessor.from_config(config)}
    return kind(Tokenizer(**tokenizer), **arguments).row_encoder(columns)
