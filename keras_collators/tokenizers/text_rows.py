"""A Tokenizer as `kc.data.prepare` uses it: the `RowEncoder` of `data/protocols.py`."""

import functools
import hashlib
import json
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_collators import keys
from keras_collators.features import table
from keras_collators.tokenizers import tokenizer_options
from keras_collators.tokenizers.native import NativeEncoder
from keras_collators.tokenizers.text_inputs import MAX_CALL_BYTES, TEXT_KEYS

if TYPE_CHECKING:
    from keras_collators.tokenizers.tokenizer import Tokenizer

# These stay without being named, since a loss reads them.
_KEPT = (*table.LABEL_KEYS, keys.WORD_LABELS, keys.LOSS_WEIGHTS)
# A character takes tens of bytes on its way through a tokenizer.
_BYTES_IN_A_CALL = 2**19
_BEYOND_IDS = (
    *("max_length", "text_columns", "is_split_into_words"),
    *(name for name in tokenizer_options.NAMES if name.startswith("return_")),
)

Texts = dict[str, bytes | list[bytes]]


class TextRowEncoder:
    def __init__(self, layer: "Tokenizer", columns: Any) -> None:
        self._layer, self._columns = layer, columns
        self._native: list[NativeEncoder | None] = []  # Filled on first use.
        self._texts = tuple(layer.text_columns or TEXT_KEYS)
        given = columns if isinstance(columns, Mapping) else {name: name for name in columns or ()}
        usual = {name.casefold(): name for name in (*self._texts, *_KEPT)}
        if not isinstance(columns, Mapping):
            given = {name: usual.get(name.casefold(), name) for name in given}
        named = [name for name in given.values() if name is not None]
        if len(set(named)) < len(named):
            raise ValueError(f"prepare: `columns` gives two columns one name, in {columns}.")
        self._needed = list(dict.fromkeys([*(layer.text_columns or TEXT_KEYS[:1]), *named]))
        # Each of our names, by the name that it has in the data.
        self._names = {name: ours for name, ours in given.items() if ours is not None}
        if columns is None or isinstance(columns, Mapping):
            taken = {*map(str.casefold, given), *map(str.casefold, named)}
            self._names |= {ours: ours for name, ours in usual.items() if name not in taken}
        if absent := [name for name in self._needed if name not in self._names.values()]:
            raise ValueError(
                f"prepare: the Tokenizer reads `{absent[0]}`, and columns={columns} leaves that "
                f'out. To rename a column, give a dict, as in columns={{"body": "{absent[0]}"}}.'
            )
        self._folded = {name.casefold(): ours for name, ours in self._names.items()}
        self.config: dict[str, Any] = {
            "class": class_of(layer),
            "tokenizer": tokenizer_config(layer),
        }
        self.config["columns"] = dict(sorted(self._names.items()))
        self.config["needed_columns"] = sorted(self._needed)

    def __reduce__(self) -> tuple:
        return _rebuilt, (type(self._layer), self.config["tokenizer"], self._columns)

    @functools.cached_property
    def tokenizer_facts(self) -> dict[str, Any]:
        return tokenizer_facts(self._layer)

    @functools.cached_property
    def _closing_layer(self) -> "Tokenizer":
        return type(self._layer)(**self.config["tokenizer"] | {"add_eos_token": True})

    def _closes(self, row: Texts, kept: Collection[str]) -> bool:
        """Nothing else would show a model where a document ends, so a plain text gets EOS."""
        layer = self._layer
        is_plain = list(row) == ["text"] and not (layer.text_columns or layer.is_split_into_words)
        is_open = (
            layer.add_special_tokens and layer.add_eos_token is None and not layer.trailing_ids
        )
        if not (is_plain and is_open and layer.spec.eos_token_id is not None):
            return False
        if label := table.label_key(kept):
            raise ValueError(
                f"prepare: the rows have a `{label}`, and this tokenizer puts no EOS after a text. "
                "To predict labels, give the Tokenizer add_eos_token=False or True, here and when "
                f'serving. To pretrain on the texts, give columns={{"{label}": None}}.'
            )
        return True

    def reads(self, column: str) -> bool:
        return column.casefold() in self._folded

    def keeps(self, column: str) -> bool:
        return self.reads(column) and self._folded[column.casefold()] not in self._texts

    def read(self, row: Mapping[str, Any]) -> tuple[str, bytes, dict[str, Any], Texts]:
        found = {}
        for name, value in row.items():
            ours = self._names.get(name) or self._folded.get(str(name).casefold())
            if ours and not is_missing(value) and (name in self._names or ours not in found):
                found[ours] = value
        for name in self._needed:
            if name not in found:
                raise ValueError(self._lacks(name, row))
        texts = {name: self._text(name, found.pop(name)) for name in self._texts if name in found}
        layout, content = [], []
        for name, text in texts.items():
            layout.append(f"`{name}`" + " as a list" * isinstance(text, list))
            content.append(b"\xfe".join(text) if isinstance(text, list) else text)
        # UTF-8 has neither of these bytes.
        return " and ".join(layout), b"\xff".join(content), found, texts

    def encode(
        self, rows: Sequence[Texts], kept: Collection[str]
    ) -> tuple[dict[str, Any], np.ndarray, dict[int, str]]:
        failures: dict[int, str] = {}
        if (ids := self._natively(rows, kept)) is not None:
            return {keys.INPUT_IDS: ids}, np.arange(len(rows)), failures
        calls = [c for run in _runs(rows) for c in self._calls(rows, run, kept, failures)]
        if not calls:
            return {}, np.zeros(0, np.int64), failures
        batches, sources = zip(*calls, strict=True)
        with tf.device("CPU:0"):
            features = {name: tf.concat([b[name] for b in batches], 0) for name in batches[0]}
        return features, np.concatenate(sources), failures

    def _natively(self, rows: Sequence[Texts], kept: Collection[str]) -> tf.RaggedTensor | None:
        layer, texts = self._layer, list[Any](row.get("text") for row in rows)
        has_more = any(self.config["tokenizer"][name] for name in _BEYOND_IDS)
        if has_more or list(rows[0]) != ["text"] or sum(map(len, texts)) > MAX_CALL_BYTES:
            return None
        if not self._native:
            self._native = [NativeEncoder.of(layer, texts[0])]
        if not (encoder := self._native[0]):
            return None
        leading, trailing = (
            (layer.leading_ids, layer.trailing_ids) if layer.add_special_tokens else ((), ())
        )
        with tf.device("CPU:0"):
            return encoder(
                texts,
                leading,
                [layer.spec.eos_token_id] if self._closes(rows[0], kept) else trailing,
            )

    def _calls(
        self, rows: Sequence[Texts], run: range, kept: Collection[str], failures: dict[int, str]
    ) -> Iterator[tuple[dict[str, Any], np.ndarray]]:
        """The graph refuses a batch as a whole, so halving finds the rows that are at fault."""
        layer = self._closing_layer if self._closes(rows[0], kept) else self._layer
        try:
            with tf.device("CPU:0"):
                batch = {name: _tensor([rows[at][name] for at in run]) for name in rows[0]}
                # The names of the other features decide whether windows get their spans.
                found = layer.call(batch | dict.fromkeys(kept, tf.range(len(run))))
        except tf.errors.InvalidArgumentError as error:
            if len(run) == 1:
                failures[run[0]] = error.message[max(error.message.find("Tokenizer"), 0) :][:400]
            for half in (run[: len(run) // 2], run[len(run) // 2 :]) if len(run) > 1 else ():
                yield from self._calls(rows, half, kept, failures)
            return
        sources = np.asarray(found.get(keys.OVERFLOW_TO_SAMPLE_MAPPING, range(len(run))), np.int64)
        yield {name: found[name] for name in found if name not in kept}, sources + run.start

    def _text(self, name: str, value: Any) -> Any:
        is_list, layer = isinstance(value, list | tuple | np.ndarray), self._layer
        if is_list and (layer.is_split_into_words or layer.text_columns):
            return [_utf8(name, item) for item in value]
        if is_list or layer.is_split_into_words:
            raise ValueError(
                f"`{name}` is {value!r:.60}. A Tokenizer with is_split_into_words=True takes "
                "lists of words, and any other takes strings"
            )
        return _utf8(name, value)

    def _lacks(self, ours: str, row: Mapping[str, Any]) -> str:
        [name] = [name for name, meant in self._names.items() if meant == ours]
        if name.casefold() in (str(own).casefold() for own in row):
            return f"its `{name}` has no value"
        if keys.INPUT_IDS in row and name not in row:
            return f"it has ids, and no `{name}`. Read tokenized rows with from_files, for pack"
        return (
            f"it has no `{name}`, only the columns {list(row)[:30]}. If one of them is meant, say "
            f'so, as in columns={{"body": "{ours}"}}'
            + ". Conversations need a ChatTokenizer"
            * (ours == TEXT_KEYS[0])
        )


def is_missing(value: Any) -> bool:
    """pandas marks a missing value as NaN."""
    return value is None or (isinstance(value, float | np.floating) and value != value)


def class_of(layer: Any) -> str:
    if not type(layer).__module__.startswith("keras_collators."):
        raise TypeError(
            f"prepare can't tell what the code of {type(layer).__name__} does to the ids, so its "
            "store could go stale. Change the rows first, and give a plain Tokenizer or "
            "ChatTokenizer."
        )
    return type(layer).__name__


def tokenizer_config(layer: "Tokenizer") -> dict[str, Any]:
    """Without what Keras adds, such as a name that it numbers."""
    config = layer.get_config()
    return {name: config[name] for name in ("definition", *tokenizer_options.NAMES)}


def tokenizer_facts(layer: "Tokenizer") -> dict[str, Any]:
    names = ("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")
    pieces = json.dumps(list(layer.pipeline.pieces)).encode()
    vocabulary = hashlib.sha256(pieces).hexdigest()
    return {name: getattr(layer.spec, name) for name in names} | {"vocabulary": vocabulary}


def _rebuilt(kind: Any, config: dict[str, Any], columns: Any) -> TextRowEncoder:
    return TextRowEncoder(kind(**config), columns)


def _utf8(name: str, value: Any) -> bytes:
    if not isinstance(value, str | bytes):
        raise ValueError(f"`{name}` has {value!r:.60} where a string belongs")
    try:
        return (value if isinstance(value, str) else value.decode()).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        raise ValueError(f"`{name}` has {half}, which is half of a character") from None
    except UnicodeDecodeError:
        raise ValueError(f"`{name}` is not UTF-8") from None


def _runs(rows: Sequence[Texts]) -> Iterator[range]:
    start = size = 0
    for at, row in enumerate(rows):
        own = sum(len(t) if isinstance(t, bytes) else sum(map(len, t)) for t in row.values())
        if size and size + own > _BYTES_IN_A_CALL:
            yield range(start, at)
            start, size = at, 0
        size += own
    yield range(start, len(rows))


def _tensor(texts: list[Any]) -> tf.Tensor | tf.RaggedTensor:
    if isinstance(texts[0], bytes):
        return tf.constant(np.array(texts, object), tf.string)
    words = tf.constant(np.array([word for row in texts for word in row], object), tf.string)
    return tf.RaggedTensor.from_row_lengths(words, list(map(len, texts)), validate=False)
