"""Settings of the whole process, each tried in one of its own."""

import json
import subprocess
import sys

import pytest

import keras_collators as kc
from tests.tokenizers import samples, small

START = """
import json, sys
import tensorflow as tf
definitions, texts = json.load(sys.stdin)
"""
NUMPY_BEHAVIOR = """
import keras_collators as kc
options = {"max_length": 9, "stride": 2, "return_overflowing_tokens": True}
options |= {"return_offsets_mapping": True, "return_word_ids": True}

def run():
    found = []
    for definition in definitions:
        pair = kc.Tokenizer(definition, **options)({"text": texts, "text_pair": ["a"] * len(texts)})
        found.append({name: (rows.dtype, repr(rows.numpy())) for name, rows in pair.items()})
    return found

before = run()
tf.experimental.numpy.experimental_enable_numpy_behavior()
assert run() == before
tokenizer = kc.Tokenizer(definitions[0])
words = tf.data.Dataset.from_tensors(tf.ragged.constant([["a", "b"]])).map(tokenizer)
(mapped,) = words
print(json.dumps([mapped["input_ids"].to_list(), tokenizer("a b")["input_ids"].tolist()]))
"""
NO_KERNELS = """
sys.modules["tensorflow_text"] = None
import keras_collators as kc

def attempt(definition):
    try:
        return kc.Tokenizer(definition)(texts)["input_ids"].to_list()
    except ImportError as error:
        return str(error)

print(json.dumps(list(map(attempt, definitions))))
"""


def run(program, definitions):
    given = json.dumps([definitions, samples.PROSE])
    command = [sys.executable, "-c", START + program]
    return json.loads(subprocess.check_output(command, input=given, text=True))


@pytest.mark.slow
def test_numpy_behavior_changes_nothing(tmp_path):
    small.write(tmp_path, {"a.model": small.sentencepiece_model(model_type="bpe")})
    lone = kc.Tokenizer.from_pretrained(tmp_path).get_config()["definition"]
    expected = small.peer("wordpiece").encode("a b").ids
    found = run(NUMPY_BEHAVIOR, [*map(small.definition, small.FAMILIES), lone])
    assert found == [[expected], expected]


@pytest.mark.slow
def test_without_tensorflow_text_bpe_works_and_the_others_say_what_is_missing():
    wordpiece, bpe, unigram = run(NO_KERNELS, list(map(small.definition, small.FAMILIES)))
    assert bpe == [row.ids for row in small.peer("bpe").encode_batch(samples.PROSE)]
    assert "needs the tensorflow-text package" in wordpiece and wordpiece == unigram
