"""Writes keras_collators/tokenizers/patterns/unicode_properties.py by asking `tokenizers` itself.

Run it from the repository's root when `tokenizers` moves to a newer Oniguruma.
"""

import textwrap
from pathlib import Path

import numpy as np
import tokenizers

HEADER = f'''"""The named classes of the Oniguruma in `tokenizers` {tokenizers.__version__}.

Each lists other classes that it includes, and ranges of code points.
Written by tests/tokenizers/make_unicode_properties.py.
"""

PROPERTIES = {{
'''
CATEGORIES = (
    "Lu Ll Lt Lm Lo Mn Mc Me Nd Nl No Pc Pd Ps Pe Pi Pf Po Sm Sc Sk So Zs Zl Zp Cc Cf Co Cn"
)
UNIONS = "LC L M N P S Z C Upper Lower Alpha Alnum Word Space Blank PosixPunct Graph Print"
OTHERS = """ASCII XDigit Any Arabic Armenian Bengali Cyrillic Devanagari Ethiopic Georgian Greek
Gujarati Gurmukhi Han Hangul Hebrew Hiragana Kannada Katakana Khmer Lao Latin Malayalam Myanmar
Oriya Sinhala Tamil Telugu Thai Tibetan"""
CODES = np.r_[:0xD800, 0xE000:0x110000]
EVERYTHING = "".join(map(chr, CODES))


def members(name):
    """A flag for each code point. Whole runs are matched, which keeps the answer short."""
    pattern = "[[:punct:]]+" if name == "PosixPunct" else rf"[\p{{{name}}}]+"
    split = tokenizers.pre_tokenizers.Split(tokenizers.Regex(pattern), "removed", invert=True)
    flags = np.zeros(0x110000, bool)
    for _, (start, end) in split.pre_tokenize_str(EVERYTHING):
        flags[CODES[start:end]] = True
    return flags


def items(flags, known):
    """The largest known classes inside it, and ranges for the rest."""
    rest = flags.copy()
    for name, other in sorted(known.items(), key=lambda item: -item[1].sum()):
        if not (other & ~flags).any() and (other & rest).any():
            rest &= ~other
            yield name
    for first, end in np.flatnonzero(np.diff(rest, prepend=False, append=False)).reshape(-1, 2):
        yield f"{first:X}-{end - 1:X}" if end - first > 1 else f"{first:X}"


if __name__ == "__main__":
    known, entries = {}, []
    for name in f"{CATEGORIES} {UNIONS} {OTHERS}".split():
        flags = members(name)
        listed = " ".join(items(flags, known if name in UNIONS.split() else {}))
        lines = textwrap.fill(listed, 100, break_on_hyphens=False)
        value = f'"{listed}"' if len(listed) < 75 else f'"""\n{lines}\n"""'
        entries.append(f'    "{name.lower()}": {value},\n')
        known[name.lower()] = flags
    path = Path("keras_collators/tokenizers/patterns/unicode_properties.py")
    path.write_text("".join([HEADER, *entries, "}\n"]))
