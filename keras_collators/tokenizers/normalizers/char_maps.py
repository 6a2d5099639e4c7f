"""Normalisers that look characters up in a table."""

import base64
import functools
import unicodedata
from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.text import indexing
from keras_collators.tokenizers.text import stream as texts
from keras_collators.tokenizers.text import unicode_classes as classes
from keras_collators.tokenizers.text.lookup import KeyTable

Mapping = dict[int, str]

# Stands for the character being replaced, so that all Chinese characters share one rule.
_SELF = "\ud800"
_DELETE = 1
_TAIL, _HEAD, _CONTROL = 1, 2, 3
_MAX_RULES = 2**16
_MAX_TRIE_NODES = 100_000
_MAX_REPLACEMENT_BYTES = 128


class CharMap:
    """Replaces each character in `mapping` by its string."""

    def __init__(self, mapping: Mapping, extra: tuple[str, ...] = ()) -> None:
        self.mapping = mapping
        outputs = [output.replace(chr(code), _SELF) for code, output in mapping.items()]
        distinct = [_SELF, "", *sorted({*outputs, *extra} - {_SELF, ""})]
        self.rule_of = {output: rule for rule, output in enumerate(distinct)}
        self.table = np.zeros(max(mapping, default=0) + 2, np.uint16)
        self.table[list(mapping)] = [self.rule_of[output] for output in outputs]
        self._chars = np.array(list(map(ord, "".join(distinct))), np.int32)
        self._splits = np.cumsum([0, *map(len, distinct)], dtype=np.int32)

    def __call__(self, text: texts.CharStream) -> texts.CharStream:
        return self.apply(text, texts.look_up(self.table, text.chars))

    def apply(self, text: texts.CharStream, rules: tf.Tensor) -> texts.CharStream:
        at = indexing.positions(rules > 0)
        chars, splits = self._spell(tf.gather(text.chars, at), tf.gather(rules, at))
        return text.splice(at, tf.ones_like(at), chars, indexing.lengths_of(splits))

    def lengths(self, rules: tf.Tensor) -> tf.Tensor:
        return tf.gather(np.diff(self._splits), rules)

    def spell(self, chars: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """What the characters become, and the splits between them."""
        return self._spell(chars, texts.look_up(self.table, chars))

    def _spell(self, old: tf.Tensor, rules: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        lengths = self.lengths(rules)
        index, splits = indexing.ranges(tf.gather(self._splits, rules), lengths)
        chars = tf.gather(self._chars, index)
        return tf.where(chars == ord(_SELF), indexing.repeat(old, lengths), chars), splits


def chain(*mappings: Mapping) -> Mapping:
    """One mapping with the effect of applying these in turn."""
    result: Mapping = {}
    for mapping in mappings:
        # Most outputs have no letter that changes, and `translate` is slow to find that out.
        stays = set(map(chr, mapping)).isdisjoint
        changed = {code: old.translate(mapping) for code, old in result.items() if not stays(old)}
        result = mapping | result | changed
    return result


def constant(ranges: str, output: str) -> Mapping:
    return dict.fromkeys(texts.members(ranges).tolist(), output)


def lowercase() -> Mapping:
    """A character at a time, so a final sigma gets no form of its own."""
    pairs = (pair.split(":") for pair in classes.NEWER_LOWERCASE.split())
    known = {code: chr(code).lower() for code in texts.members(classes.UPPERCASE).tolist()}
    return known | {int(upper, 16): chr(int(lower, 16)) for upper, lower in pairs}


def decomposition(compatible: bool) -> Mapping:
    codes = texts.members(classes.DECOMPOSABLE).tolist()
    return {
        code: unicodedata.normalize("NFKD" if compatible else "NFD", chr(code)) for code in codes
    }


def nmt() -> Mapping:
    spaces = "9-A C-D 1680 200B-200F 2028-2029 2581 FEFF FFFD"
    return constant("1-8 B E-1F 7F 8F 9F", "") | constant(spaces, " ")


@functools.cache
def bert(clean: bool, chinese: bool, strip_accents: bool, lower: bool) -> CharMap:
    steps = []
    if clean:
        steps += [constant(classes.UNPRINTABLE, ""), constant(classes.WHITESPACE, " ")]
    if chinese:
        steps.append({code: f" {chr(code)} " for code in texts.members(classes.CHINESE).tolist()})
    if strip_accents:
        steps += [decomposition(compatible=False), constant(classes.ACCENTS, "")]
    if lower:
        steps.append(lowercase())
    return CharMap(chain(*steps))


class Precompiled:
    """SentencePiece's table, applied as `tokenizers` applies it.

    A grapheme of under six bytes is replaced whole by the rule for its shortest prefix that has
    one. Everything else goes a character at a time.
    """

    def __init__(self, component: JsonObject) -> None:
        try:
            blob = base64.b64decode(component.get("precompiled_charsmap", str, ""), validate=True)
            rules = dict(_short_rules(blob)) if blob else {}
        except (ValueError, IndexError) as error:
            component.raise_invalid(f"has a damaged precompiled_charsmap ({error})")
        if len(set(rules.values())) > _MAX_RULES - 2:
            component.raise_invalid(f"has more than the limit of {_MAX_RULES - 2} replacements")
        longer = {_pack(key): output for key, output in rules.items() if 2 <= len(key) <= 3}
        singles = {ord(key): output for key, output in rules.items() if len(key) == 1}
        self._map = CharMap(singles, tuple(longer.values()))
        self._longer = KeyTable(
            list(longer), [self._map.rule_of[out] for out in longer.values()], 0
        )
        self._kinds = texts.kinds_table(
            {
                classes.GRAPHEME_TAIL: _TAIL,
                classes.GRAPHEME_HEAD: _HEAD,
                classes.GRAPHEME_CONTROL: _CONTROL,
            },
        )

    def __call__(self, text: texts.CharStream) -> texts.CharStream:
        rules = texts.look_up(self._map.table, text.chars)
        joined = self._continues_grapheme(text.chars)
        heads = indexing.positions(~joined & indexing.following(joined, False))
        window = tf.minimum(heads[:, None] + tf.range(4), tf.size(joined) - 1)
        tails = tf.math.cumprod(tf.cast(tf.gather(joined, window[:, 1:]), tf.int32), axis=1)
        inside = tf.pad(tails, [[0, 0], [1, 0]], constant_values=1)
        chars = tf.gather(text.chars, window) * inside
        whole = tf.gather(rules, heads)
        for count in (2, 3):
            whole = tf.where(whole > 0, whole, self._rule_for(chars[:, :count]))
        short = tf.reduce_sum(texts.utf8_lengths(chars) * inside, 1) < 6
        replaced = indexing.positions(short & (whole > 0))
        heads = tf.gather(heads, replaced)
        tails = tf.gather(tf.reduce_sum(tails, 1), replaced)
        dropped, _ = indexing.ranges(heads + 1, tails)
        rules = indexing.put(rules, heads, tf.gather(whole, replaced))
        rules = indexing.put(rules, dropped, tf.fill(tf.shape(dropped), _DELETE))
        sizes = indexing.put(tf.ones_like(rules), heads, tails + 1)
        sources = _aligned(sizes, self._map.lengths(rules))
        return self._map.apply(text, rules)._replace(spans=tf.gather(text.spans, sources))

    def _continues_grapheme(self, chars: tf.Tensor) -> tf.Tensor:
        kinds = tf.where(chars >= texts.ROW_END, _CONTROL, texts.look_up(self._kinds, chars))
        before = indexing.previous(kinds, _CONTROL)
        crlf = (chars == ord("\n")) & (indexing.previous(chars, 0) == ord("\r"))
        attached = (kinds == _TAIL) | (before == _HEAD)
        return crlf | (attached & (kinds != _CONTROL) & (before != _CONTROL))

    def _rule_for(self, chars: tf.Tensor) -> tf.Tensor:
        keys = tf.reduce_sum(tf.cast(chars, tf.int64) * [1, 2**21, 2**42][: chars.shape[1]], 1)
        return self._longer(keys)


def _aligned(sizes: tf.Tensor, lengths: tf.Tensor) -> tf.Tensor:
    """Whose offsets `tokenizers` gives each new character, when `sizes` old ones become `lengths`.

    They go out in order, and extra characters share the last. But an extra one takes those of a
    deleted character after it.
    """
    places = tf.range(tf.size(sizes))
    index, splits = indexing.ranges(places, lengths)
    sources = tf.minimum(index, indexing.repeat(places + sizes - 1, lengths))
    grown = indexing.positions(lengths > sizes)
    deleted = tf.cast(tf.gather(lengths, grown + tf.gather(sizes, grown)) == 0, tf.int32)
    last = tf.gather(splits, grown + 1) - 1
    return indexing.put(sources, last, tf.gather(sources, last) + deleted)


def _pack(key: str) -> int:
    return sum(ord(char) << 21 * place for place, char in enumerate(key))


def _short_rules(blob: bytes) -> Iterator[tuple[str, str]]:
    """The keys of up to five bytes in a Darts double-array trie, with their replacements."""
    size = int.from_bytes(blob[:4], "little")
    units = np.frombuffer(blob, "<u4", size // 4, 4)
    outputs = blob[4 + size :]
    labels, offsets = units & 0x800000FF, (units >> 10) << ((units & 0x200) >> 6)
    nodes, keys = offsets[:1], [b""]
    for _ in range(5):
        children = nodes[:, None] ^ np.arange(1, 256, dtype=np.uint32)
        parents, columns = np.nonzero(labels[children] == np.arange(1, 256))
        if len(parents) > _MAX_TRIE_NODES:
            raise ValueError(f"more than {_MAX_TRIE_NODES} keys of one length")
        children = children[parents, columns]
        nodes = children ^ offsets[children]
        keys = [keys[i] + bytes([j + 1]) for i, j in zip(parents, columns.tolist(), strict=True)]
        for leaf in np.flatnonzero(units[children] & 0x100):
            start = int(units[nodes[leaf]]) & 0x7FFFFFFF
            end = outputs.index(0, start, start + _MAX_REPLACEMENT_BYTES)
            yield keys[leaf].decode(), outputs[start:end].decode()
