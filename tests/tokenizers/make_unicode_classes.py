"""Writes keras_collators/tokenizers/text/unicode_classes.py by asking `tokenizers` itself.

Run it from the repository's root when `tokenizers` moves to a newer Unicode version.
"""

import base64
import itertools
import json
import textwrap
import unicodedata
from pathlib import Path

import regex
import tokenizers
from huggingface_hub import hf_hub_download
from tokenizers import normalizers, pre_tokenizers

HEADER = f'''"""How `tokenizers` {tokenizers.__version__} classes characters, by code point.

Its parts follow several Unicode versions, none of them Python's, so `unicodedata` will not do.
Written by tests/tokenizers/make_unicode_classes.py.
"""
'''
CHARACTERS = [chr(code) for code in range(0x110000) if not 0xD800 <= code < 0xE000]
# Planes 4 to 13 are unassigned and 15 and 16 private: only the cleaning step tells them apart.
ASSIGNED = [char for char in CHARACTERS if ord(char) < 0x40000 or 0xE0000 <= ord(char) < 0xE1000]


def ranges(test, characters=ASSIGNED):
    codes = [ord(char) for char in characters if test(char)]
    for _, run in itertools.groupby(enumerate(codes), lambda pair: pair[1] - pair[0]):
        first, *rest = (code for _, code in run)
        yield f"{first:X}-{rest[-1]:X}" if rest else f"{first:X}"


def bert(**on):
    off = dict.fromkeys(["clean_text", "handle_chinese_chars", "strip_accents", "lowercase"], False)
    return normalizers.BertNormalizer(**off | on).normalize_str


def gives(count, pre_tokenizer, around):
    return lambda char: len(pre_tokenizer.pre_tokenize_str(around + char + around)) == count


def continues_grapheme():
    """T5's table replaces "ª" and its marks by "a", where all is under six bytes."""
    definition = json.loads(
        Path(hf_hub_download("google-t5/t5-small", "tokenizer.json")).read_bytes()
    )
    table = normalizers.Precompiled(
        base64.b64decode(definition["normalizer"]["precompiled_charsmap"])
    )
    listed = regex.compile(r"[\p{GCB=EX}\p{GCB=SM}\p{GCB=ZWJ}]").match
    return lambda char: listed(char) and (char > "\uffff" or table.normalize_str("ª" + char) == "a")


def combines(char):
    """Whether NFD sorts it among marks of the lowest or of the highest combining class."""
    nfd = normalizers.NFD().normalize_str
    if not unicodedata.combining(char) or nfd(char) != char:
        return False
    return any(nfd(pair) != pair for pair in (char + "\u0334", "\u0345" + char))


def classes():
    clean, chinese = bert(clean_text=True), bert(handle_chinese_chars=True)
    strip_accents, strip_marks = bert(strip_accents=True), normalizers.StripAccents().normalize_str
    nfkd, lower = normalizers.NFKD().normalize_str, normalizers.Lowercase().normalize_str
    return {
        "WHITESPACE": ranges(gives(2, pre_tokenizers.WhitespaceSplit(), "a")),
        "UNPRINTABLE": ranges(lambda char: not clean(char), CHARACTERS),
        "CHINESE": ranges(lambda char: chinese(char) != char),
        "PUNCTUATION": ranges(gives(3, pre_tokenizers.BertPreTokenizer(), "a")),
        "ACCENTS": ranges(lambda char: not strip_accents(char)),
        "MARKS": ranges(lambda char: not strip_marks(char)),
        "COMBINING": ranges(combines),
        "DECOMPOSABLE": ranges(lambda char: nfkd(char) != char),
        "DIGITS": ranges(gives(3, pre_tokenizers.Digits(), "a")),
        "WORD": ranges(gives(1, pre_tokenizers.Whitespace(), "a")),
        "GRAPHEME_TAIL": ranges(continues_grapheme()),
        "GRAPHEME_HEAD": ranges(regex.compile(r"\p{GCB=Prepend}").match),
        "GRAPHEME_CONTROL": ranges(regex.compile(r"[\p{GCB=CN}\r\n]").match),
        "UPPERCASE": ranges(lambda char: lower(char) != char),
        # Pairs that Python 3.11, the oldest we run on, does not know. Run this script with it.
        "NEWER_LOWERCASE": (
            f"{ord(char):X}:{ord(lower(char)):X}"
            for char in ASSIGNED
            if lower(char) not in (char, char.lower())
        ),
    }


if __name__ == "__main__":
    blocks = [
        f'{name} = """\n{textwrap.fill(" ".join(items), 100, break_on_hyphens=False)}\n"""\n'
        for name, items in classes().items()
    ]
    Path("keras_collators/tokenizers/text/unicode_classes.py").write_text(
        "\n".join([HEADER, *blocks])
    )
