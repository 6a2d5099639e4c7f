"""Today's tokenizers by their layout: equal to `tokenizers`, stored and restored, and damaged."""

import functools
import inspect
import json
import subprocess
import sys

import keras
import pytest
import tensorflow as tf
import tokenizers

import keras_collators as kc
from tests.tokenizers import layouts, parity, samples, test_damage, test_saving

pytestmark = pytest.mark.slow

TEXTS = samples.TEXTS + samples.random_texts(300, 0) + samples.dense_texts(500, 0)
TEXTS.append(inspect.getsource(json.decoder))
# Between them they have every kind of step.
STORED = ["Qwen", "Llama 2"]


@functools.cache
def ours(name):
    return kc.Tokenizer(layouts.definition(name), pad_token="[PAD]", **parity.EVERY_FEATURE)


def peer(name):
    return tokenizers.Tokenizer.from_str(layouts.definition(name))


@pytest.mark.parametrize("name", layouts.NAMES)
def test_every_feature(name):
    assert parity.differences(ours(name), peer(name), TEXTS) == {}
    assert ours(name)(tf.zeros([0], tf.string))["input_ids"].to_list() == []
    assert parity.differences(ours(name), peer(name), [""]) == {}


@pytest.mark.parametrize("name", ["Llama 3", "Gemma"])
def test_long_lines(name):
    """Work that grew with the square of these lengths would take hours."""
    lines = ["x" + unit * (60_000 // len(unit)) + "x" for unit in (" ", "\n", "the", "1", " \n")]
    assert parity.differences(ours(name), peer(name), lines) == {}


def test_pieces_without_the_space_mark_continue_a_word():
    tokenizer = ours("Llama 2")
    assert tokenizer.token_to_id("e") in tokenizer.spec.continuation_ids
    assert tokenizer.token_to_id("▁the") not in tokenizer.spec.continuation_ids


def test_from_a_keras_file_to_a_saved_model_in_a_fresh_process(tmp_path):
    expected = []
    for name in STORED:
        tokenizer = kc.Tokenizer(layouts.definition(name))
        texts = keras.Input([], dtype="string")
        decoded = kc.Detokenizer(tokenizer, skip_special_tokens=True)(tokenizer(texts))
        keras.Model(texts, decoded).save(tmp_path / "echo.keras")
        model = keras.saving.load_model(tmp_path / "echo.keras")
        kc.export(model, tmp_path / name, test_saving.STRINGS)
        rows = [row.ids for row in peer(name).encode_batch(samples.ODD[:20])]
        expected.append(peer(name).decode_batch(rows))
    command = [sys.executable, "-c", test_saving.SERVER, *STORED]
    given = json.dumps(samples.ODD[:20])
    reply = subprocess.check_output(command, input=given, text=True, cwd=tmp_path)
    assert json.loads(reply) == expected


@pytest.mark.parametrize("name", STORED)
def test_an_iterator_resumes(name, tmp_path):
    batches = tf.data.Dataset.from_tensor_slices(samples.TEXTS).batch(4)
    iterator = iter(batches.map(ours(name), num_parallel_calls=2))
    next(iterator)
    path = tf.train.Checkpoint(iterator).save(tmp_path / "checkpoint")
    next(iterator)
    tf.train.Checkpoint(iterator).restore(path)
    found = [row for batch in iterator for row in parity.rows_of(batch)]
    assert found == list(map(parity.features_of, peer(name).encode_batch(samples.TEXTS[4:])))


@pytest.mark.parametrize("name", ["Qwen", "Llama 2"])
def test_a_damaged_step(name):
    fields = json.loads(layouts.definition(name))
    parts = [key for key in ("normalizer", "pre_tokenizer", "model", "decoder") if fields[key]]
    uses = iter(range(test_damage.ROUNDS // 40))

    def attempt(rng):
        part = rng.choice(parts)
        damaged = fields | {part: test_damage.damage_value(fields[part], rng)}
        tokenizer = kc.Tokenizer(json.dumps(damaged))
        if part == "decoder":
            kc.Detokenizer(tokenizer)
        if next(uses, None) is not None:
            test_damage.use(tokenizer)

    assert test_damage.count_refusals(attempt, name) > test_damage.ROUNDS // 5
