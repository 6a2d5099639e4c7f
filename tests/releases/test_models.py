"""Each release's `.keras` files and SavedModels open, and compute what they computed."""

import json
import shutil
import zipfile

import keras
import pytest
import tensorflow as tf
import tensorflow_text  # noqa: F401  (registers the kernels)

import keras_collators  # noqa: F401  (registers the classes)
from tests.releases import records

FIRST = records.STORED / "0.1.0"
MODELS = [
    (release, name.removesuffix(".keras"))
    for release in records.RELEASES
    for name in zipfile.ZipFile(records.STORED / release / "models.zip").namelist()
    if name.endswith(".keras")
]


@pytest.mark.slow
@pytest.mark.parametrize(("release", "name"), MODELS)
def test_model(release, name, tmp_path):
    shutil.unpack_archive(records.STORED / release / "models.zip", tmp_path)
    stored = json.loads((tmp_path / f"{name}.json").read_bytes())
    served = tf.saved_model.load(tmp_path / name)
    functions = {
        "keras": keras.saving.load_model(tmp_path / f"{name}.keras"),
        "saved_model": served.serve,
    }
    for kind, function in functions.items():
        found = records.replay(function, stored[kind]["calls"])
        records.assert_same(found, stored[kind]["outputs"], kind)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["wordpiece", "bpe", "unigram"])
def test_a_tokenizer_answers_as_the_tokenizers_library_did(family, tmp_path):
    shutil.unpack_archive(FIRST / f"{family}.zip", tmp_path)
    expected = json.loads((tmp_path / "expected.json").read_bytes())
    served = tf.saved_model.load(tmp_path / "saved_model")
    for model in (keras.saving.load_model(tmp_path / "model.keras"), served.serve):
        found = model(tf.constant(expected["texts"]))
        assert found["ids"].to_list() == expected["ids"]
        assert [text.decode() for text in found["decoded"].numpy()] == expected["decoded"]


@pytest.mark.slow
def test_every_collator_in_one_file():
    """The layers of these two files have the names and options of some in `layers.json.gz`."""
    stored = records.read("0.1.0", "layers")
    configs = json.loads((FIRST / "configs.json").read_bytes())
    model = keras.saving.load_model(FIRST / "collators.keras")
    assert configs.keys() == model.input.keys()
    for name, config in configs.items():
        calls, outputs = stored[name]["calls"][:2], stored[name]["outputs"][:2]
        for layer in (records.from_config(config), model.get_layer(name)):
            records.assert_same(records.replay(layer, calls), outputs, name)
    assert model.get_layer("strip")([[5, 3, 6]]).to_list() == [[5, 6]]


def test_an_exported_collator_that_masks_everything():
    served = tf.saved_model.load(FIRST / "saved_model")
    batch = served.serve(tf.ragged.constant([[1, 5, 6, 2], [7]]))
    assert {name: value.numpy().tolist() for name, value in batch.items()} == {
        "input_ids": [[1, 3, 3, 2], [3, 0, 0, 0]],
        "attention_mask": [[1, 1, 1, 1], [1, 0, 0, 0]],
        "labels": [[-100, 5, 6, -100], [7, -100, -100, -100]],
    }
