"""Texts that tokenizers tend to get wrong."""

import random

PROSE = [
    "The ferry left at 6:45, and nobody on the quay waved.",
    "She said: \"It's not what you'd think, we've tried; they'll see, I'm sure you're right.\"",
    "Unbelievably, the thermodynamics lecture overran by 1,250.75 seconds (about 21 minutes).",
    "Die Straßenbahn fährt über die Brücke, während es regnet.",
]
ODD = [
    "",
    " ",
    "\n",
    "a",
    "First paragraph.\n\nSecond one.\r\n\r\n\tIndented.\n",
    "  runs   of \t spaces\u00a0\u2003and\u3000more  \n \n x  ",
    "café naïve Ångström, cafe\u0301 nai\u0308ve A\u030angstro\u0308m",
    "Tiếng Việt, Tie\u0302\u0301ng Vie\u0323\u0302t, Vie\u0302\u0323t",
    "İstanbul ΟΔΥΣΣΕΥΣ ǅ ß ẞ ﬁne Ⅻ ½ x² ＡＢＣ ㍿ ™",
    "नमस्ते दुनिया, क़िला श्री। தமிழ் মাতৃভাষা ภาษาไทยน้ำ",
    "مَرْحَبًا بالعالم ﷺ \u0600١٢٣ שָׁלוֹם \u200fx\u200e",
    "今天天气很好。東京タワーへ行きました、ｶﾞｷﾞ 한국어 \u1112\u1161\u11ab 𠮷野家",
    "👩\u200d👩\u200d👧\u200d👦 🇩🇪🇫🇷 👍🏽 ❤\ufe0f 1\ufe0f\u20e3 🫠",
    "def f(x):\n    if x >= 10_000:\n        return {'a': [x**2]}  # ok\n\n\n\tpass\n",
    "https://example.com/a_b?c=1&d=%20#e ``quoted'' '''''' 'S 'LL ''s  's x's'd 1's",
    "pneumonoultramicroscopicsilicovolcanoconiosis" * 2,
    "x" * 100 + " " + "x" * 101 + " " + "é" * 100 + " " + "é" * 101,
    "a" * 501 + "=" * 333 + "0" * 77 + " " * 150 + "." * 50,
    "nul\0 bell\a soft\u00adhyphen zero\u200bwidth \ufeffbom \ufffd \uffff \U0010ffff \x85 \u2028",
    "##ing ## # ▁already▁marked ▁ Ġ",
    "A [MASK] b[MASK]c [mask] [CLS][SEP] [UNK] [PAD] [MASK",
    "A <mask> b<mask>c  \n<mask>  <s></s> <unk> <pad><mask>",
    "<extra_id_0> x <extra_id_10><extra_id_1>y <extra_id_100>",
    "a<|endoftext|> b <|im_start|>user\nHi 12<|im_end|>\n",
]
TEXTS = PROSE + ODD

_BLOCKS = [
    *[(0x20, 0x7F), (0x61, 0x7B)] * 4,
    (0, 0x100),
    (0x100, 0x370),
    (0x300, 0x370),
    (0x370, 0x700),
    (0x900, 0x1000),
    (0x1100, 0x1200),
    (0x1E00, 0x2200),
    (0x3000, 0x3400),
    (0x4E00, 0x5000),
    (0xAC00, 0xD7A4),
    (0xF900, 0x10000),
    (0x1F300, 0x1FB00),
    (0x80, 0xD800),
    (0xE000, 0x110000),
]
_FRAGMENTS = [" ", " ", " ", "  ", "\n", "\r\n", "\t", "'", "'s", "'re", "''", "``", "the", "ing"]
_FRAGMENTS += ["[MASK]", "<mask>", "</s>", "<|endoftext|>", "\u0301", "\u200d", "00", "##"]


def random_texts(count, seed):
    """Short runs from blocks all over Unicode, between fragments that the rules treat specially."""
    rng = random.Random(seed)

    def fragment():
        if rng.random() < 0.5:
            return rng.choice(_FRAGMENTS)
        block = rng.choice(_BLOCKS)
        return "".join(chr(rng.randrange(*block)) for _ in range(rng.randint(1, 4)))

    return ["".join(fragment() for _ in range(rng.randrange(12))) for _ in range(count)]


_DENSE = [
    " " * 8 + "\t\n\n\r\x0b\x0c\x1c\x85\u00a0\u2009\u2028\u3000▁",
    "0123456789٣²½Ⅷ９",
    "''''’`",
    "sStTdDmMlLrReEvVſKaeiouAÉǅʰ",
    "\u0300\u0301\u0308\u0323\u0327\u0344\u0345\u05b0\u093c\u0f73\u1161\u11a8\u3099\u200d\ufe0f",
    ".,-/<>=_$#今の한か\u1112\u0915\u212b🫠",
]


def dense_texts(count, seed):
    """Heavy in whitespace, digits, apostrophes and combining marks."""
    rng = random.Random(seed)

    def run():
        chars = rng.choice(_DENSE)
        return "".join(
            rng.choice(chars) * rng.choice([1] * 9 + [2, 19]) for _ in range(rng.randint(1, 3))
        )

    return ["".join(run() for _ in range(rng.randrange(14))) for _ in range(count)]
