import keras
import keras_hub
import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.training.decoders import alone, packed


@pytest.mark.parametrize("causal", [False, True])
def test_mask_equals_plain_python(causal):
    ids = np.array([[1, 1, 2, 2, 2, 0, 0], [0, 0, 1, 2, 3, 3, 3]])
    expected = [
        [
            [q == k or (row[q] == row[k] != 0 and (k < q or not causal)) for k in range(7)]
            for q in range(7)
        ]
        for row in ids
    ]
    symbolic = keras.Input([None], dtype="int64")
    model = keras.Model(symbolic, kc.document_attention_mask(symbolic, causal=causal))
    assert tf.function(model, jit_compile=True)(ids).numpy().tolist() == expected
    assert kc.document_attention_mask(ids, causal=causal).numpy().tolist() == expected


@pytest.mark.slow
def test_distilgpt2_gives_a_packed_document_the_logits_it_has_alone():
    gpt2 = keras_hub.models.GPT2CausalLM(
        keras_hub.models.GPT2Backbone.from_preset("hf://distilbert/distilgpt2")
    )
    # "Hello world, this is a test.", "The capital of France is" and "One two three".
    documents = [[15496, 995, 11, 428, 318, 257, 1332, 13], [464, 3139, 286, 4881, 318]]
    documents.append([3198, 734, 1115])
    model, x, expected = kc.PackedGPT2(gpt2), packed(documents), alone(gpt2, documents)
    np.testing.assert_allclose(model(x)[:, :-2], expected, atol=1e-4, rtol=0)
    leaky = model({**x, "document_ids": np.sign(x["document_ids"])})
    assert np.abs(leaky[:, :-2] - expected).max() > 1


@pytest.mark.slow
def test_fit_trains_the_original_and_the_model_saves(tmp_path):
    backbone = keras_hub.models.GPT2Backbone(12, 1, 2, 8, 8, dropout=0, max_sequence_length=4)
    gpt2, model = keras_hub.models.GPT2CausalLM(backbone), kc.PackedGPT2(backbone)
    documents = [[1, 2, 3, 4], [5, 6, 7]]
    x = packed(documents)
    batch = {**x, "labels": np.where(x["position_ids"], x["token_ids"], -100)}
    data = tf.data.Dataset.from_tensors(batch).repeat(60).map(kc.FitFormat.for_model(model))
    model.compile(keras.optimizers.Adam(0.03), kc.MaskedCrossentropy(), jit_compile=True)
    model.fit(data, verbose=0, shuffle=False)
    assert alone(gpt2, [[1, 2, 3], [5, 6]]).argmax(-1).tolist() == [[2, 3, 4, 6, 7]]

    model.save(tmp_path / "packed.keras")
    loaded = keras.saving.load_model(tmp_path / "packed.keras", compile=False)
    np.testing.assert_allclose(loaded(x)[:, :-2], alone(gpt2, documents), atol=1e-5)

    too_long = tf.function(model, jit_compile=True)(packed([[1, 2, 3, 4, 5]]))
    assert np.isnan(too_long).all()


def test_other_models_are_refused():
    with pytest.raises(ValueError, match="backbone=Dense"):
        kc.PackedGPT2(keras.layers.Dense(2))
