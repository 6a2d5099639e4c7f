import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from keras_collators.base_layer import TensorLayer

ROWS = tf.RaggedTensorSpec([None, None], tf.int32)


class Echo(TensorLayer):
    def _to_tensors(self, inputs):
        return inputs

    def call(self, inputs):
        return inputs


class Lookup(Echo):
    def __init__(self):
        super().__init__(dtype="string")
        words = tf.lookup.KeyValueTensorInitializer(["a", "b"], [1, 2])
        self.table = tf.lookup.StaticHashTable(words, 0)
        self.generator = tf.random.Generator.from_seed(0)

    def call(self, inputs, training=None):
        ids = self.table.lookup(inputs)
        return self.generator.uniform(tf.shape(ids), 0, 1000, tf.int32) if training else ids


def reloaded(model, path, signature, **options):
    kc.export(model, path, signature, **options)
    return tf.saved_model.load(str(path))


def test_tables_and_generators_of_nested_layers_are_saved_without_the_optimizer(tmp_path):
    texts = keras.Input([], dtype="string")
    embedding = keras.layers.Embedding(1000, 64)
    model = keras.Model(texts, embedding(keras.Sequential([Lookup()])(texts)))
    model.compile("adam", "mse")
    model.optimizer.build(model.trainable_weights)
    spec, words = [tf.TensorSpec([None], tf.string)], tf.constant(["b", "?", "a"])

    loaded = reloaded(model, tmp_path / "served", spec)
    expected = embedding.get_weights()[0][[2, 0, 1]]
    np.testing.assert_array_equal(loaded.serve(words), expected)
    np.testing.assert_array_equal(
        loaded.signatures["serving_default"](inputs=words)["outputs"], expected
    )
    size = sum(file.stat().st_size for file in (tmp_path / "served" / "variables").iterdir())
    assert size < 1.1 * 4 * 64_000

    loaded = reloaded(model, tmp_path / "random", spec, training=True)
    assert np.any(loaded.serve(words) != loaded.serve(words))


def plain_export(model, path):
    model.export(path, verbose=False)
    return tf.saved_model.load(str(path))


def plain_save(model, path):
    tf.saved_model.save(model, str(path))
    return tf.saved_model.load(str(path))


def answer(loaded, inputs):
    (outputs,) = loaded.signatures["serving_default"](inputs).values()
    return outputs.numpy()


def test_strings_reach_a_model_with_its_own_keys_by_each_route(tmp_path):
    tokenizer = kc.Tokenizer.from_vocabulary(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "cat"])
    x = {key: keras.Input([None], dtype="int32", name=key) for key in ("token_ids", "segment_ids")}
    embedding = keras.layers.Embedding(6, 3)
    inner = keras.Model(x, embedding(x["token_ids"] + x["segment_ids"]))
    fit_format = kc.FitFormat.for_model(inner, "token_classification")
    texts = keras.Input([], dtype="string")
    batch = kc.PaddingCollator(tokenizer)(tokenizer(texts))
    model = keras.Model(texts, inner(fit_format.model_inputs(batch)))

    expected = embedding.get_weights()[0][np.array([[2, 4, 5, 3], [2, 3, 0, 0]])]
    for loaded in [
        reloaded(model, tmp_path / "ours", tf.TensorSpec([None], tf.string)),
        plain_export(model, tmp_path / "keras"),
        plain_save(model, tmp_path / "tensorflow"),
    ]:
        np.testing.assert_array_equal(answer(loaded, tf.constant(["A cat", ""])), expected)
    assert b"_XlaMustCompile" not in (tmp_path / "ours" / "saved_model.pb").read_bytes()


def masking_model():
    ids = keras.Input([200], dtype="int32")
    collator = kc.MaskedLMCollator(kc.TokenizerSpec(10, pad_token_id=0, mask_token_id=1))
    return keras.Model(ids, collator(ids)["input_ids"])


def test_a_random_collator_corrupts_only_when_exported_for_training(tmp_path):
    model, spec, ids = masking_model(), tf.TensorSpec([None, 200], tf.int32), tf.fill([1, 200], 7)
    assert np.all(answer(reloaded(model, tmp_path / "served", spec), ids) == 7)
    loaded = reloaded(model, tmp_path / "training", spec, training=True)
    assert np.any(answer(loaded, ids) != answer(loaded, ids))


@pytest.mark.parametrize("route", [plain_export, plain_save])
def test_a_random_collator_survives_the_plain_routes(route, tmp_path):
    loaded, ids = route(masking_model(), tmp_path), tf.fill([1, 200], 7)
    assert np.any(answer(loaded, ids) != answer(loaded, ids))


def test_serving_default_has_named_dense_tensors_only(tmp_path):
    specs = {
        "ids": ROWS,
        "choices": tf.RaggedTensorSpec([None, 2, None], tf.int32, row_splits_dtype=tf.int32),
        "text": tf.TensorSpec([None], tf.string),
    }
    signature = reloaded(Echo(), tmp_path, specs).signatures["serving_default"]
    request = {
        "ids_values": [5, 6, 7],
        "ids_row_lengths": [3, 0],
        "choices_values": [1, 2, 3],
        "choices_row_lengths_2": [1, 0, 0, 2],
        "text": [b"x", b"y"],
    }
    takes = signature.structured_input_signature[1]
    assert sorted(takes) == sorted(request)
    reply = signature(**{key: tf.constant(request[key], takes[key].dtype) for key in request})
    assert {key: value.numpy().tolist() for key, value in reply.items()} == {
        **request,
        "choices_row_lengths": [2, 2],
    }
    with pytest.raises(tf.errors.InvalidArgumentError):
        wrong = {**request, "ids_row_lengths": [3, 1]}
        signature(**{key: tf.constant(wrong[key], takes[key].dtype) for key in wrong})


def test_a_fixed_batch_size_and_tuple_outputs(tmp_path):
    loaded = reloaded(Echo(), tmp_path / "fixed", tf.RaggedTensorSpec([2, None], tf.int32))
    assert loaded.serve(tf.ragged.constant([[1], []])).to_list() == [[1], []]
    specs = dict.fromkeys(["input_ids", "labels"], tf.TensorSpec([None, None], tf.int32))
    loaded = reloaded(kc.FitFormat("causal_lm"), tmp_path / "tuple", specs)
    ids = tf.constant([[4, 5]])
    reply = loaded.signatures["serving_default"](input_ids=ids, labels=ids)
    assert {key: value.numpy().tolist() for key, value in reply.items()} == {
        "outputs_0_input_ids": [[4, 5]],
        "outputs_1": [[5, 0]],
        "outputs_2": [[1, 0]],
    }


@pytest.mark.parametrize(
    ("model", "signature", "message"),
    [
        (len, ROWS, "Keras model or layer"),
        (Echo(), [ROWS, ROWS], "or a dict"),
        (Echo(), None, "None"),
    ],
)
def test_errors(model, signature, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        kc.export(model, tmp_path, signature)
