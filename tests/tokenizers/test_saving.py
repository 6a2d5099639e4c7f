"""Strings → tokenizer → collator → model → detokenizer, saved and loaded again."""

import json
import shutil
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.tokenizers import samples, small

STRINGS = tf.TensorSpec([None], tf.string)
SERVER = """
import json, sys
for name in ("keras_collators", "keras_hub", "sentencepiece", "tokenizers", "huggingface_hub"):
    sys.modules[name] = None
import tensorflow as tf, tensorflow_text

texts, answers = tf.constant(json.load(sys.stdin)), []
for path in sys.argv[1:]:
    model = tf.saved_model.load(path)
    signature = model.signatures["serving_default"]
    (name,) = signature.structured_input_signature[1]
    (answer,) = signature(**{name: texts}).values()
    answers.append([text.decode() for text in answer.numpy()])
print(json.dumps(answers))
"""


def echo_model(tokenizer):
    """Its weights map each id to itself, so the answer is known."""
    size = tokenizer.spec.vocab_size
    texts = keras.Input([], dtype="string")
    batch = kc.PaddingCollator(tokenizer)(tokenizer(texts))
    scores = keras.layers.Embedding(size, size, weights=np.eye(size))(batch["input_ids"])
    detokenizer = kc.Detokenizer(tokenizer, skip_special_tokens=True)
    return keras.Model(texts, detokenizer(keras.ops.argmax(scores, -1)))


def echoed(family):
    peer = small.peer(family)
    return peer.decode_batch([row.ids for row in peer.encode_batch(samples.TEXTS)])


def from_deleted_files(family, folder):
    small.write(folder, {"tokenizer.json": small.definition(family)})
    tokenizer = kc.Tokenizer.from_pretrained(folder)
    shutil.rmtree(folder)
    return tokenizer


@pytest.mark.slow
def test_saved_models_answer_in_a_process_with_tensorflow_alone(tmp_path):
    models = {f: echo_model(from_deleted_files(f, tmp_path / "files")) for f in small.FAMILIES}
    for family, model in models.items():
        kc.export(model, tmp_path / family, STRINGS)
    models["bpe"].export(tmp_path / "by_keras", verbose=False)
    serve = tf.function(lambda texts: models["wordpiece"](texts), input_signature=[STRINGS])
    tf.saved_model.save(models["wordpiece"], tmp_path / "by_tensorflow", serve)

    lone = small.sentencepiece_model(model_type="bpe", user_defined_symbols="ing")
    folder = small.write(tmp_path / "files", {"a.model": lone})
    tokenizer = kc.Tokenizer.from_pretrained(folder, pad_token="</s>")
    echo_model(tokenizer).save(tmp_path / "lone.keras")
    kc.export(keras.saving.load_model(tmp_path / "lone.keras"), tmp_path / "lone", STRINGS)
    expected = kc.Detokenizer(tokenizer, skip_special_tokens=True)(tokenizer(samples.TEXTS))

    paths = [*small.FAMILIES, "by_keras", "by_tensorflow", "lone"]
    command = [sys.executable, "-c", SERVER, *paths]
    reply = subprocess.check_output(
        command, input=json.dumps(samples.TEXTS), text=True, cwd=tmp_path
    )
    *answers, last = json.loads(reply)
    assert last == [text.decode() for text in expected.numpy()]
    assert answers == list(map(echoed, [*small.FAMILIES, "bpe", "wordpiece"]))


@pytest.mark.parametrize("family", small.FAMILIES)
def test_a_keras_file_holds_its_vocabulary(family, tmp_path):
    echo_model(from_deleted_files(family, tmp_path / "files")).save(tmp_path / "echo.keras")
    found = keras.saving.load_model(tmp_path / "echo.keras")(tf.constant(samples.TEXTS))
    assert [text.decode() for text in found.numpy()] == echoed(family)


def test_a_config_keeps_every_option():
    options = {"max_length": 5, "truncation_side": "left", "padding_side": "left"}
    options |= {"add_special_tokens": False, "pad_token": "[SEP]", "return_word_ids": True}
    tokenizer = kc.Tokenizer.from_vocabulary([*small.PIECES, "class_name"], **options)
    stored = json.loads(json.dumps(keras.saving.serialize_keras_object(tokenizer)))
    rebuilt = keras.saving.deserialize_keras_object(stored)
    assert {name: getattr(rebuilt, name) for name in options} == options
    assert rebuilt.spec == tokenizer.spec
    assert rebuilt("the the ball playing!")["input_ids"].numpy().tolist() == [8, 9, 5, 6, 7]


def test_pairs_of_ragged_words_go_in_and_ragged_ids_come_out(tmp_path):
    words = tf.RaggedTensorSpec([None, None], tf.string)
    tokenizer = kc.Tokenizer.from_vocabulary(small.PIECES, return_word_ids=True)
    kc.export(tokenizer, tmp_path, {"text": words, "text_pair": words})
    loaded = tf.saved_model.load(tmp_path)
    first, second = tf.ragged.constant([["the", "playing"], []]), tf.ragged.constant([[], ["ball"]])
    found = loaded.serve({"text": first, "text_pair": second})
    assert found["input_ids"].to_list() == [[2, 8, 5, 6, 3, 3], [2, 3, 9, 3]]
    assert found["word_ids"].to_list() == [[-1, 0, 1, 1, -1, -1], [-1, -1, 0, -1]]
