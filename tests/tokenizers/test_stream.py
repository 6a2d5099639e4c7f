"""The short cuts around the Unicode kernels, against Python's own strings."""

import random
import re

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.text import stream as texts


def test_reading_equals_pythons_decoder():
    rng = random.Random(0)
    units = [letter.encode() for letter in "aa  \0é今🫠"] + [b"\x80", b"\xff", b"\xed\xa0\x80"]
    units += [unit[:cut] for unit in units[5:8] for cut in range(1, len(unit))]
    rows = [b"".join(rng.choices(units, k=rng.randrange(6))) for _ in range(3000)]
    decoded = [[*map(ord, row.decode(errors="replace")), texts.ROW_END] for row in rows]
    text = texts.read(tf.constant(rows))
    assert text.chars.numpy().tolist() == [char for row in decoded for char in row]
    assert text.spans.numpy()[:, 0].tolist() == [i for row in decoded for i in range(len(row))]


def test_finding_equals_pythons_patterns():
    rng, tokens = random.Random(0), ["<é>", "今a", "þ", "\ufffd", "aa"]
    rows = ["".join(rng.choices([*tokens, *"a<é> 🫠"], k=rng.randrange(6))) for _ in range(1000)]
    expected = list(re.finditer("|".join(tokens), "\n".join(rows)))
    found = texts.find(texts.read(tf.constant(rows)), "|".join(map(texts.literal, tokens)))
    assert list(zip(*(column.numpy().tolist() for column in found), strict=True)) == [
        (match.start(), len(match[0]), match[0].encode()) for match in expected
    ]


def test_a_packed_stretch_is_its_memory():
    values = np.arange(300, dtype=np.int32) * 70_001
    splits = [0, 0, 1, 200, 300, 300]
    packed = texts.pack(tf.constant(values), tf.constant(splits[:-1]), tf.constant(splits[1:]))
    assert packed.numpy().tolist() == [part.tobytes() for part in np.split(values, splits[1:-1])]
