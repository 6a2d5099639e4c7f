"""The normalisers that a tokenizer can declare."""

import math
import re
from collections.abc import Callable

import tensorflow as tf

from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.normalizers import char_maps
from keras_collators.tokenizers.text import indexing
from keras_collators.tokenizers.text import stream as texts
from keras_collators.tokenizers.text import unicode_classes as classes

Step = Callable[[texts.Text], texts.Text]

# The patterns that mean the same to Oniguruma, which wrote them, and to RE2, once \s is spelled
# out: alternatives of one character, class or escape, each repeated at least once.
_ESCAPE = r"\\[snrt]"
_ATOM = rf"(?:[\w ▁]|{_ESCAPE}|\[(?:[\w ▁]|{_ESCAPE})+\])(?:\+|\{{[1-9],\}})?"
_PORTABLE_PATTERN = re.compile(rf"{_ATOM}(?:\|{_ATOM})*")
_MAX_PATTERN_LENGTH = 256
_MAX_GROWTH = 2048
WHITESPACE = texts.literal("".join(map(chr, texts.members(classes.WHITESPACE))))


def build(definition: JsonObject) -> list[Step]:
    components = definition.steps("normalizer", "normalizers")
    _check_growth(components)
    steps: list[Step] = []
    for component in components:
        if component.kind == "StripAccents" and steps and steps[-1] == _order_marks:
            steps.pop()  # The marks are about to go, so their order is of no interest.
        for step in _steps(component):
            if steps and type(steps[-1]) is type(step) is char_maps.CharMap:
                step = char_maps.CharMap(char_maps.chain(steps.pop().mapping, step.mapping))  # type: ignore[attr-defined]
            steps.append(step)
    return steps


def _steps(component: JsonObject) -> list[Step]:
    match component.kind:
        case "BertNormalizer":
            lower = component.get("lowercase", bool)
            clean = component.get("clean_text", bool)
            chinese = component.get("handle_chinese_chars", bool)
            return [
                char_maps.bert(clean, chinese, component.get("strip_accents", bool, lower), lower)
            ]
        case "Lowercase":
            return [char_maps.CharMap(char_maps.lowercase())]
        case "StripAccents":
            return [char_maps.CharMap(char_maps.constant(classes.MARKS, ""))]
        case "NFD" | "NFKD" | "NFC" | "NFKC" as form:
            decompose = char_maps.CharMap(char_maps.decomposition(compatible="K" in form))
            return [decompose, _compose if form.endswith("C") else _order_marks]
        case "Precompiled":
            return [char_maps.Precompiled(component)]
        case "Replace":
            return [_replace(component)]
        case "Strip":
            return [_strip(component.get("strip_left", bool), component.get("strip_right", bool))]
    return component.raise_unsupported()


def _check_growth(components: list[JsonObject]) -> None:
    """Steps that each lengthen the text would together fill the memory."""
    growth = {"BertNormalizer": 4, "NFC": 4, "NFD": 4, "NFKC": 18, "NFKD": 18, "Precompiled": 64}
    factors = (growth.get(c.kind) or len(c.get("content", str, "")) or 1 for c in components)
    if math.prod(factors) > _MAX_GROWTH:
        components[-1].raise_invalid(
            f"may make a text over the limit of {_MAX_GROWTH} times as long"
        )


def _replace(component: JsonObject) -> Step:
    content, pattern = component.get("content", str), component.child("pattern")
    string = pattern.get("String", str, "")
    source = string or pattern.get("Regex", str)
    if len(source) > _MAX_PATTERN_LENGTH or not (string or _PORTABLE_PATTERN.fullmatch(source)):
        component.raise_unsupported(f"with the pattern {source[:_MAX_PATTERN_LENGTH]!r}")
    regex = texts.literal(string) or re.sub(r"\[.*?\]|\\s", _spell_whitespace, source)

    def replace(text: texts.Text) -> texts.Text:
        at, lengths, _ = texts.find(text, regex)
        return text.replace(at, lengths, content, tf.gather(text.spans, at + lengths - 1))

    def replace_if_present(text: texts.Text) -> texts.Text:
        present = tf.reduce_any(text.chars == ord(string[0]))
        return tf.cond(present, lambda: replace(text), lambda: text)

    return replace_if_present if string else replace


def _spell_whitespace(match: re.Match[str]) -> str:
    return "[" + match[0].strip("[]").replace(r"\s", WHITESPACE) + "]"


def _strip(left: bool, right: bool) -> Step:
    table = texts.kinds_table({classes.WHITESPACE: 1})

    def strip(text: texts.Text) -> texts.Text:
        starts, ends = _runs_of(texts.look_up(table, text.chars) == 1)
        leading = tf.gather(text.stretch_starts, starts)
        trailing = tf.gather(text.markers, ends)
        found = indexing.positions((leading & left) | (trailing & right))
        return text.replace(tf.gather(starts, found), tf.gather(ends - starts, found), "")

    return strip


def _order_marks(text: texts.Text) -> texts.Text:
    return _normalize_clusters(text, "NFD")


def _compose(text: texts.Text) -> texts.Text:
    return _normalize_clusters(text, "NFC")


def _normalize_clusters(text: texts.Text, form: str) -> texts.Text:
    """Finishes a normal form on decomposed text, where only a base and its marks can change."""
    import tensorflow_text

    # Marks and Hangul's vowels and finals join the character before them.
    table = texts.kinds_table({classes.MARKS: 1, "1161-1175 11A8-11C2": 1})
    starts, ends = _runs_of(texts.look_up(table, text.chars) == 1)
    starts -= tf.cast(~tf.gather(text.stretch_starts, starts), tf.int32)
    index, splits = indexing.ranges(starts, ends - starts)
    clusters = texts.encode(tf.gather(text.chars, index), splits)
    chars, splits = texts.decode(tensorflow_text.normalize_utf8(clusters, form))
    lengths = indexing.lengths_of(splits)
    sources = tf.minimum(indexing.ranges(starts, lengths)[0], indexing.repeat(ends - 1, lengths))
    return text.splice(starts, ends - starts, chars, lengths, tf.gather(text.spans, sources))


def _runs_of(flags: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Where runs of true flags start and end. The last flag, a row end's, is false."""
    edges = indexing.positions(flags != indexing.previous(flags, False))
    return edges[::2], edges[1::2]
