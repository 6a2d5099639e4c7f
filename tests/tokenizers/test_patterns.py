"""Split's patterns and behaviours: the same cuts as Oniguruma's, or a refusal by name."""

import os
import random
import re

import numpy as np
import pytest
import tensorflow as tf
import tokenizers

import keras_collators as kc
from keras_collators.tokenizers import pre_tokenizer
from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.patterns import char_sets, unicode_properties
from keras_collators.tokenizers.text import stream
from tests.tokenizers import layouts, small
from tests.tokenizers.layouts import split, splitters

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "40"))
RANDOM = random.Random(0)
LETTERS = "aaabbcsSſkK  \n\r1٣²-_]é今\u0301"
TEXTS = ["".join(RANDOM.choices(LETTERS, k=RANDOM.randrange(12))) for _ in range(200)]
TEXTS += ["".join(RANDOM.choices("ab ", k=RANDOM.randrange(12))) for _ in range(100)]


def our_words(fields, texts):
    """Where each word starts and ends. The steps run eagerly, which saves a trace for each."""
    text = stream.read(tf.constant(texts))
    text = text._replace(word_starts=text.stretch_starts)
    for step in pre_tokenizer.build([JsonObject("pre_tokenizer Split", step) for step in fields]):
        text = step(text)
    rows = [[]]
    for char, (start, end), starts_word in zip(*(v.numpy().tolist() for v in text), strict=True):
        if char == stream.ROW_END:
            rows.append([])
        else:
            rows[-1].append((start if starts_word else rows[-1].pop()[0], end))
    return rows[:-1]


def assert_same_words(*fields, texts=TEXTS):
    found = our_words(fields, texts)
    peer = small.peer("bpe", **splitters(*fields)).pre_tokenizer
    for text, words in zip(texts, found, strict=True):
        assert words == [span for _, span in peer.pre_tokenize_str(text)], (fields, text)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize(
    "behavior", ["Isolated", "Removed", "Contiguous", "MergedWithPrevious", "MergedWithNext"]
)
def test_behaviours(behavior, invert):
    assert_same_words(split(behavior, invert, String="a"))
    assert_same_words(split(behavior, invert, String="ab"))
    assert_same_words(split(Regex="..."), split(behavior, invert, Regex=r"\s(?!\S)|^[ab]|c"))


@pytest.mark.parametrize(
    "pattern",
    [
        r"'(?i:[sdmt]|ll|ve|re)|[^\r\n\p{L}\p{N}]?+\p{L}++|\p{N}{1,3}+| ?[^\s\p{L}\p{N}]++[\r\n]*+"
        r"|\s++$|\s*[\r\n]|\s+(?!\S)|\s",
        r" ?[^(\s|[.,!?…。，、।۔،])]+",
        r"[\p{Han}]+|[\p{Lu}\p{Lo}\p{M}&&[^\p{Han}]]*[\p{Ll}&&[^a]]+",
        r"(?<=a)b|\b[ab]+\b|(?<![ab\s]) ?\w|\B\W",
        r"a(?i)k|s",
        r"(?<name>ab)+c?|a{2}?b|\x61\u0062{,2}|[]\-]|(?m:\x{4ECA}.)",
        r"(a+)+b",
        r"[ab]++[bc]|c+?(?=\s|$)",
    ],
)
def test_a_translated_pattern(pattern):
    assert_same_words(split("Removed", True, Regex=pattern))


def test_named_classes_have_the_edges_of_oniguruma():
    for name in unicode_properties.PROPERTIES:
        flips = np.array(char_sets.named(name))
        codes = np.unique([flips - 1, flips])
        text = "".join(chr(c) for c in codes if 0 <= c < 0xD800 or 0xE000 <= c < 0x110000)
        pattern = "[[:punct:]]" if name == "posixpunct" else rf"[\p{{{name}}}]"
        rest = tokenizers.normalizers.Replace(tokenizers.Regex(pattern), "").normalize_str(text)
        inside = char_sets.contains(tuple(flips), np.array(list(map(ord, text))))
        assert rest == "".join(c for c, found in zip(text, inside, strict=True) if not found), name


REFUSED = {
    r"(a)\1": r"the escape `\1`",
    r"(?>a+)b": "the group `(?>`",
    r"\d{1,3}(?=(?:\d{3})*\b)": "a look-around `(?=...)` of other than one character",
    r"a*": "the empty string",
    r"(?:a*)+b": "can match nothing",
    r"(?i:ss)": "`ss` with case ignored",
    r"(?i)é": "letters beyond ASCII",
    r"\p{Emoji}": r"the property `\p{Emoji}`",
    r"a\Z": r"the escape `\Z`",
    r"a?+[ab]": "possessive",
    r"(?:ab)+$": "`$` between parts",
    r"a*b|a": "read on without end",
    r"<[^>]*>|.": "read on without end",
    r"(?:abc)*d|a": "read on without end",
    r"[ab]*a[ab]{40}": "too many states",
    r"(?:a{999}){999}": "more than 1000 parts",
    "(" * 5000: "nested more than 16 deep",
    "[" * 5000: "nested more than 8 deep",
    "a" * 10**6: "limit of 8192 characters",
    r"\p{L}" * 1000: "more than 128 named classes",
    "(a": "never closed",
    "a)": "closes nothing",
    "[a": "an end in the middle",
    "+a": "nothing to repeat",
    "[b-a]": "runs backwards",
}


@pytest.mark.parametrize("pattern", REFUSED, ids=lambda pattern: pattern[:30])
def test_any_other_is_refused_by_name(pattern):
    with pytest.raises(ValueError, match=f"pre_tokenizer Split.*{re.escape(REFUSED[pattern])}"):
        kc.Tokenizer(small.definition("bpe", **splitters(split(Regex=pattern))))


ATOMS = [
    r"a",
    r"a",
    r"b",
    r"b",
    r"s",
    r"\x20",
    r".",
    r"\s",
    r"\S",
    r"\w",
    r"\W",
    r"\d",
    r"[ab]",
    r"[^a]",
    r"[^\s\p{L}]",
    r"\p{Ll}",
    r"[[:alpha:]]",
    r"(?i:k)",
]
ASSERTIONS = [
    r"^",
    r"$",
    r"\A",
    r"\z",
    r"\b",
    r"\B",
    r"(?!a)",
    r"(?=\s)",
    r"(?!\S)",
    r"(?<=a)",
    r"(?<!\w)",
    r"(?=b|$)",
]
COUNTS = [""] * 10 + [
    "?",
    "*",
    "+",
    "+",
    "??",
    "*?",
    "+?",
    "?+",
    "*+",
    "++",
    "{2}",
    "{1,2}",
    "{2,}",
    "{1,3}?",
    "{1,2}+",
]


def random_pattern(rng, depth=0):
    def item():
        draw = rng.random()
        if draw < 0.12:
            return rng.choice(ASSERTIONS)
        grouped = draw > 0.85 and depth < 2
        atom = f"(?:{random_pattern(rng, depth + 1)})" if grouped else rng.choice(ATOMS)
        return atom + rng.choice(COUNTS)

    options = ("".join(item() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 3)))
    return "|".join(options)


def damaged_pattern(rng):
    pattern = rng.choice([layouts.LLAMA3, *layouts.DEEPSEEK_V3, random_pattern(rng)])
    at = rng.randrange(len(pattern))
    junk = rng.choice([*"()[]{}|\\^$-&?*+:<", "", "&&", "(?", "[:", "{,", r"\x", r"\p{", "(?i)"])
    return pattern[:at] + junk + pattern[at + rng.randrange(3) :]


@pytest.mark.slow
@pytest.mark.parametrize("make", [random_pattern, damaged_pattern])
def test_random_patterns(make):
    translated = 0
    for number in range(3 * ROUNDS):
        pattern = make(random.Random(number))
        try:
            step = ("Removed", True) if number % 3 else ("Isolated", False)
            assert_same_words(split(*step, Regex=pattern), texts=TEXTS[::2])
            translated += 1
        except ValueError as error:
            assert str(error).startswith("Tokenizer") and "pattern" in str(error), pattern
    assert translated > ROUNDS // 2
