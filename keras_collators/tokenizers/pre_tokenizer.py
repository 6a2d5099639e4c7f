"""The pre-tokenizers that a tokenizer can declare. Each splits the words so far further."""

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.patterns import char_sets
from keras_collators.tokenizers.patterns.pattern import Pattern
from keras_collators.tokenizers.text import indexing
from keras_collators.tokenizers.text import stream as texts
from keras_collators.tokenizers.text import unicode_classes as classes
from keras_collators.tokenizers.text.stream import Step

_OTHER, _LETTER, _NUMBER, _ALONE, _SPACE = range(5)
_BEHAVIORS = ("Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext")


def build(components: list[JsonObject]) -> list[Step]:
    for component in components[:-1]:
        if component.kind == "ByteLevel":
            component.raise_unsupported("ahead of another pre-tokenizer")
    return [_step(component) for component in components]


def prepend_scheme(metaspace: JsonObject) -> str:
    default = "always" if metaspace.get("add_prefix_space", bool, True) else "never"
    scheme = metaspace.get("prepend_scheme", str, default)
    if scheme not in ("always", "first", "never"):
        metaspace.raise_unsupported(f"with prepend_scheme={scheme[:60]!r}")
    return scheme


def space_mark(metaspace: JsonObject) -> str:
    mark = metaspace.get("replacement", str)
    if len(mark) != 1:
        metaspace.raise_invalid(f"needs one character as `replacement`, and has {mark[:60]!r}")
    return mark


def _step(component: JsonObject) -> Step:
    match component.kind:
        case "BertPreTokenizer":
            return _split({classes.PUNCTUATION: _ALONE, classes.WHITESPACE: _SPACE})
        case "WhitespaceSplit":
            return _split({classes.WHITESPACE: _SPACE})
        case "Whitespace":
            return _split({classes.WORD: _LETTER, classes.WHITESPACE: _SPACE})
        case "Digits":
            alone = component.get("individual_digits", bool)
            return _split({classes.DIGITS: _ALONE if alone else _NUMBER})
        case "Punctuation":
            return _punctuation(read_behavior(component, "Isolated"))
        case "Split":
            return _by_pattern(component)
        case "Metaspace":
            return _metaspace(component)
        case "ByteLevel":
            return _byte_level(component)
    return component.raise_unsupported()


def _split(kinds: dict[str, int]) -> Step:
    """Starts a word wherever the kind of character changes, and drops spaces."""
    table = texts.kinds_table(kinds)

    def split(text: texts.CharStream) -> texts.CharStream:
        kind = texts.look_up(table, text.chars)
        starts = text.word_starts | (kind != indexing.previous(kind, _OTHER)) | (kind == _ALONE)
        text = text._replace(word_starts=starts)
        return text.select(indexing.positions(kind != _SPACE)) if _SPACE in kinds.values() else text

    return split


def _punctuation(behavior: str) -> Step:
    table = texts.kinds_table({classes.PUNCTUATION: 1})

    def punctuation(text: texts.CharStream) -> texts.CharStream:
        at = indexing.positions(texts.look_up(table, text.chars) == 1)
        return cut(text, at, at + 1, behavior)

    return punctuation


def _metaspace(component: JsonObject) -> Step:
    mark, scheme = space_mark(component), prepend_scheme(component)
    splits = component.get("split", bool, True)

    def metaspace(text: texts.CharStream) -> texts.CharStream:
        text = text._replace(chars=tf.where(text.chars == ord(" "), ord(mark), text.chars))
        if scheme != "never":
            text = _prefix_words(text, mark, only_first=scheme == "first")
        if not splits:
            return text
        return text._replace(word_starts=text.word_starts | (text.chars == ord(mark)))

    return metaspace


def _prefix_words(text: texts.CharStream, mark: str, only_first: bool = False) -> texts.CharStream:
    lacking = text.word_starts & ~text.markers & (text.chars != ord(mark))
    at = indexing.positions(lacking & (text.spans[:, 0] == 0) if only_first else lacking)
    return text.replace(at, tf.zeros_like(at), mark)


def _byte_level(component: JsonObject) -> Step:
    """Only cuts. The pipeline spells the bytes, as late as it can."""
    add_prefix_space = component.get("add_prefix_space", bool)
    use_regex = component.get("use_regex", bool, True)
    table = texts.kinds_table(
        {char_sets.ranges("l"): _LETTER, char_sets.ranges("n"): _NUMBER, classes.WHITESPACE: _SPACE}
    )

    def byte_level(text: texts.CharStream) -> texts.CharStream:
        if add_prefix_space:
            text = _prefix_words(text, " ")
        if use_regex:
            text = text._replace(word_starts=_gpt2_word_starts(text, table))
        return text

    return byte_level


def _gpt2_word_starts(text: texts.CharStream, table: np.ndarray) -> tf.Tensor:
    r"""Where GPT-2's pattern starts a match. RE2 cannot run it, for want of look-ahead.

    's|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+
    """
    chars, given = text.chars, text.word_starts
    kind = texts.look_up(table, chars)
    space = kind == _SPACE
    # The last of a run of spaces leaves the run, and joins the next word if it is a plain blank.
    last_space = space & indexing.following(~space & ~given, False)
    after_blank = indexing.previous(last_space & (chars == ord(" ")), False)
    starts = given | last_space | ((kind != indexing.previous(kind, _OTHER)) & ~after_blank)

    at = indexing.positions(starts & (chars == ord("'")))
    window = tf.minimum(at[:, None] + [1, 2], tf.size(chars) - 1)
    after = tf.where(tf.gather(given, window), 0, tf.gather(chars, window))
    short = tf.reduce_any(after[:, :1] == list(b"stmd"), 1)
    pairs = [list(b"re"), list(b"ve"), list(b"ll")]
    long = tf.reduce_any(tf.reduce_all(after[:, None] == pairs, 2), 1)
    found = indexing.positions(short | long)
    at, ends = tf.gather(at, found), tf.gather(at + tf.where(short, 2, 3), found)
    starts = indexing.put(starts, at + 1, tf.zeros_like(at, tf.bool))
    return indexing.put(starts, ends, tf.ones_like(ends, tf.bool))


def _by_pattern(step: JsonObject) -> texts.Step:
    behavior, invert = read_behavior(step), step.get("invert", bool)
    pattern = Pattern(step)

    def split(text: texts.CharStream) -> texts.CharStream:
        if behavior == "Isolated":
            return text._replace(word_starts=pattern.edges(text.chars, text.word_starts))
        starts, ends = pattern.find(text.chars, text.word_starts)
        if pattern.string is None:
            return cut(text, starts, ends, behavior, invert)
        return tf.cond(
            (tf.size(starts) > 0) | invert,
            lambda: cut(text, starts, ends, behavior, invert),
            lambda: text,
        )

    return split


def read_behavior(step: JsonObject, *default: str) -> str:
    behavior = step.get("behavior", str, *default)
    if behavior not in _BEHAVIORS:
        step.raise_unsupported(f"with behavior={behavior[:60]!r}")
    return behavior


def cut(
    text: texts.CharStream, starts: tf.Tensor, ends: tf.Tensor, behavior: str, invert: bool = False
) -> texts.CharStream:
    """With "-" as the delimiter, "a--b" becomes:

    Isolated  a - - b     Contiguous  a -- b     MergedWithPrevious  a- - b
    Removed   a b                                MergedWithNext      a - -b
    """
    size = tf.size(text.chars)
    edges = text.word_starts | indexing.flags(tf.concat([starts, ends], 0), size)
    if behavior == "Isolated":
        return text._replace(word_starts=edges)

    parts = indexing.splits_at(edges)
    matched = indexing.flags(starts, size)
    delimiter = tf.gather(~matched & ~text.markers if invert else matched, parts[:-1])
    if behavior == "Removed":
        text, kept = text._replace(word_starts=edges), indexing.positions(~delimiter)

        def removed() -> texts.CharStream:
            sizes = tf.gather(indexing.lengths_of(parts), kept)
            return text.select(indexing.ranges(tf.gather(parts, kept), sizes)[0])

        return tf.cond(tf.reduce_any(delimiter), removed, lambda: text)

    before = indexing.previous(delimiter, False)
    joined = {
        "Contiguous": delimiter == before,
        "MergedWithPrevious": delimiter & ~before,
        "MergedWithNext": before & ~delimiter,
    }[behavior]
    return text._replace(word_starts=text.word_starts | indexing.put(edges, parts[:-1], ~joined))
