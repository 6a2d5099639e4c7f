"""Tokens such as [MASK], which are found in the text as they stand."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_collators.tokenizers.loading.json_object import MAX_PIECES, JsonObject
from keras_collators.tokenizers.normalizers.steps import WHITESPACE
from keras_collators.tokenizers.text import stream as texts
from keras_collators.tokenizers.text.lookup import Table, fingerprints

# RE2 gives up on much longer patterns.
MAX_ADDED_BYTES = 200_000

_SPACES = f"[{WHITESPACE}]*"

# From the ids, rows, starts and ends of occurrences (without spaces), those to leave as text.
StaysText = Callable[[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor], tf.Tensor]


class AddedToken(NamedTuple):
    id: int
    content: str
    special: bool
    normalized: bool
    lstrip: bool
    rstrip: bool


def read(definition: JsonObject) -> list[AddedToken]:
    tokens = []
    for entry in definition.children("added_tokens"):
        content = entry.get("content", str)
        entry.name = f"added token {content[:60]!r}"
        entry.forbid("single_word")
        flags = (entry.get(name, bool, False) for name in AddedToken._fields[2:])
        tokens.append(AddedToken(entry.index("id", MAX_PIECES), content, *flags))
    return tokens


class Matcher:
    """Turns each leftmost, longest occurrence of a token into a marker."""

    def __init__(self, tokens: list[AddedToken], trim_spans: bool) -> None:
        tokens = list({token.content: token for token in tokens if token.content}.values())
        size = sum(len(t.content.encode()) + 32 * (t.lstrip + t.rstrip) for t in tokens)
        if size > MAX_ADDED_BYTES:
            raise ValueError(
                f"Tokenizer: the added tokens take {size} bytes, over the limit of "
                f"{MAX_ADDED_BYTES}. Put them in the model's vocabulary instead."
            )
        # RE2 takes the first alternative that matches, and shares the prefixes of neighbours.
        self._tokens = sorted(tokens, key=lambda token: token.content, reverse=True)
        self._trim_spans = trim_spans
        contents = tf.constant([token.content for token in tokens], tf.string)
        self._ids_by_content = Table(fingerprints(contents), [token.id for token in tokens], -1)
        self._pattern = "|".join(
            _SPACES * token.lstrip + texts.literal(token.content) + _SPACES * token.rstrip
            for token in self._tokens
        )

    def __call__(
        self, text: texts.Text, strings: tf.Tensor | None = None, stays: StaysText | None = None
    ) -> texts.Text:
        """`strings`, which spell the text, let a batch without any token skip the search."""
        if not self._tokens:
            return text
        if strings is None or stays:
            return self._mark(text, stays)
        absent = tf.reduce_all(
            tf.strings.regex_replace(strings, self._pattern, "", False) == strings
        )
        return tf.cond(absent, lambda: text, lambda: self._mark(text))

    def _mark(self, text: texts.Text, stays: StaysText | None = None) -> texts.Text:
        at, lengths, found = texts.find(text, self._pattern)
        if stays:
            rows = tf.gather(tf.cumsum(tf.cast(text.chars == texts.ROW_END, tf.int32)), at)
            first = at + lengths - tf.maximum(_length_without(found, f"^{_SPACES}"), 1)
            last = tf.maximum(at + _length_without(found, f"{_SPACES}$") - 1, first)
            starts, ends = tf.gather(text.spans[:, 0], first), tf.gather(text.spans[:, 1], last)
            kept = ~stays(self._ids(found), rows, starts, ends)
            at, lengths, found = at[kept], lengths[kept], found[kept]
        first, last = at, at + lengths - 1
        if self._trim_spans:
            first += lengths - _length_without(found, f"^{_SPACES}")
            last = tf.maximum(at + _length_without(found, f"{_SPACES}$") - 1, first)
        starts, ends = tf.gather(text.spans[:, 0], first), tf.gather(text.spans[:, 1], last)
        markers = texts.FIRST_ADDED + self._ids(found)
        return text.splice(at, lengths, markers, tf.ones_like(at), tf.stack([starts, ends], 1))

    def _ids(self, found: tf.Tensor) -> tf.Tensor:
        ids = self._ids_by_content(fingerprints(found))
        stripping = [token for token in self._tokens if token.lstrip or token.rstrip]
        if stripping:
            either = "|".join(texts.literal(token.content) for token in stripping)
            bare = tf.strings.regex_replace(found, f"^{_SPACES}?({either}){_SPACES}$", r"\1")
            ids = tf.where(ids >= 0, ids, self._ids_by_content(fingerprints(bare)))
        return ids


def _length_without(strings: tf.Tensor, pattern: str) -> tf.Tensor:
    return tf.strings.length(tf.strings.regex_replace(strings, pattern, "", False), "UTF8_CHAR")
