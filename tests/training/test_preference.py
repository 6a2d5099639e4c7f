import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.training.decoders import VISION, decoder, hub

PAIRS = {
    "prompt_ids": [[1, 2], [3], [4, 5, 1]],
    "chosen_ids": [[3, 4], [5, 1, 2], [2]],
    "rejected_ids": [[5], [2, 2], [3, 3]],
}
POLICY, REFERENCE = np.random.default_rng(0).normal(size=(2, 6, 6)).astype("float32")
SPEC = kc.TokenizerSpec(6, pad_token_id=0)


def bigrams(table, trainable=True):
    model = keras.Sequential([keras.Input([None], dtype="int32"), keras.layers.Embedding(6, 6)])
    model.set_weights([table])
    model.trainable = trainable
    return model


def log_probs(table, side):
    table = table - np.log(np.exp(table).sum(-1, keepdims=True))
    return np.array(
        [
            sum(table[a, b] for a, b in zip([prompt[-1], *answer], answer, strict=False))
            for prompt, answer in zip(PAIRS["prompt_ids"], PAIRS[f"{side}_ids"], strict=True)
        ]
    )


# Equation 7 of Rafailov et al. (2023).
MARGINS = sum(
    sign * (log_probs(POLICY, side) - log_probs(REFERENCE, side))
    for sign, side in ((1, "chosen"), (-1, "rejected"))
)
LOSSES = np.log1p(np.exp(-0.3 * MARGINS))


def batches(side="right", **extra):
    batch = kc.PreferenceCollator(SPEC, padding_side=side)(PAIRS)
    return tf.data.Dataset.from_tensors({**batch, **extra})


def compiled(model, **options):
    metrics = [kc.RewardAccuracy()]
    model.compile(
        keras.optimizers.SGD(5.0), kc.DPOLoss(beta=0.3), weighted_metrics=metrics, **options
    )
    return model


@pytest.mark.parametrize("side", ["left", "right"])
def test_precomputed_log_probs_and_the_loss_equal_the_paper_s(side):
    words = tf.ragged.constant([["a"], [], ["b", "c"]])
    data = batches(side, words=words, loss_weights=[1.0, 0.0, 3.0])
    [batch] = scored = kc.add_reference_log_probs(data, bigrams(REFERENCE))
    assert batch["words"].to_list() == words.to_list()
    assert scored.element_spec["input_ids"] == data.element_spec["input_ids"]
    for answer in ("chosen", "rejected"):
        np.testing.assert_allclose(batch[f"ref_{answer}_logps"], log_probs(REFERENCE, answer), 1e-5)
    ids, y, weights = kc.FitFormat("preference", "input_ids")(batch)
    loss = kc.DPOLoss(beta=0.3)(y, POLICY[ids], weights)
    assert float(loss) == pytest.approx(np.dot(LOSSES, [1, 0, 3]) / 2, 1e-5)


@pytest.mark.slow
def test_a_frozen_model_trains_as_precomputed_scores_do_and_saves(tmp_path):
    reference = bigrams(REFERENCE, trainable=False)
    frozen = compiled(kc.DPOModel(bigrams(POLICY), reference), jit_compile=True)
    alone = compiled(bigrams(POLICY))
    for model, data in (
        (alone, kc.add_reference_log_probs(batches(), reference)),
        (frozen, batches()),
    ):
        data = data.map(kc.FitFormat.for_model(model, "preference"))
        logs = model.fit(data, epochs=20, verbose=0, shuffle=False).history
        assert logs["loss"][0] == pytest.approx(LOSSES.mean(), 1e-5)
        assert logs["reward_accuracy"][::19] == pytest.approx([np.mean(MARGINS > 0), 1])
    np.testing.assert_allclose(frozen.policy.get_weights()[0], alone.get_weights()[0], atol=1e-4)
    assert np.array_equal(reference.get_weights()[0], REFERENCE)

    frozen.save(tmp_path / "dpo.keras")
    loaded = keras.saving.load_model(tmp_path / "dpo.keras")
    assert kc.FitFormat.for_model(loaded).task == "preference"
    assert loaded.evaluate(data, verbose=0) == pytest.approx(frozen.evaluate(data, verbose=0))


def test_a_token_s_weight_scales_its_share_of_the_margin():
    ids = np.array([[1, 2, 3], [1, 4, 5]])
    batch = {"input_ids": ids, "labels": np.where([0, 1, 1], ids, -100)}
    batch["loss_weights"] = np.array([[0, 2, 1], [0, 0, 2]], "float32")
    [scored] = kc.add_reference_log_probs(tf.data.Dataset.from_tensors(batch), bigrams(REFERENCE))
    _, y, weights = kc.FitFormat("preference")(scored)
    ratio = tf.nn.log_softmax(POLICY).numpy() - tf.nn.log_softmax(REFERENCE).numpy()
    expected = 2 * np.log1p(np.exp(-0.1 * (ratio[1, 2] + ratio[2, 3] / 2 - ratio[4, 5])))
    assert float(kc.DPOLoss()(y, POLICY[ids], weights)) == pytest.approx(expected, 1e-5)


def test_a_pair_that_was_cut_to_nothing_does_not_lower_the_logged_loss():
    pairs = {"prompt_ids": [[1], [1, 2]], "chosen_ids": [[3], [4]], "rejected_ids": [[5], [5]]}
    rows = tf.data.Dataset.from_tensor_slices({k: tf.ragged.constant(pairs[k]) for k in pairs})
    data = kc.data.collate(rows, kc.PreferenceCollator(SPEC, max_length=2), 1)
    model = compiled(kc.DPOModel(bigrams(POLICY), bigrams(POLICY, trainable=False)))
    data = data.map(kc.FitFormat.for_model(model))
    assert model.evaluate(data, verbose=0)[0] == pytest.approx(np.log(2))
    x, y, weights = list(data)[1]
    assert float(kc.DPOLoss()(y, model(x), weights)) == pytest.approx(np.log(2))


def test_scored_batches_keep_their_order_or_their_shuffling():
    numbered = batches().repeat(5).enumerate()
    numbered = numbered.map(lambda n, batch: {**batch, "n": n})
    for data, orders in ((numbered, 1), (numbered.shuffle(5, seed=0), 3)):
        scored = kc.add_reference_log_probs(data, bigrams(REFERENCE))
        epochs = {tuple(int(batch["n"]) for batch in scored) for _ in range(3)}
        assert len(epochs) == orders
        assert all(sorted(epoch) == list(range(5)) for epoch in epochs)


def training_loss(model, batch):
    x, y, weights = kc.FitFormat.for_model(model, "preference")(batch)
    return float(kc.DPOLoss(beta=1)(y, model(x, training=True), weights))


def test_dropout_is_off_or_refused():
    task, reference = (decoder("GPT2", num_layers=1, dropout=0.5) for _ in range(2))
    reference.trainable = False
    [batch], [scored] = batches(), kc.add_reference_log_probs(batches(), task)
    for model, data in (
        (kc.DPOModel(task, reference), batch),
        (kc.DPOModel(task), scored),
        (compiled(kc.PackedCausalLM(task)), scored),
    ):
        assert training_loss(model, data) == pytest.approx(np.log(2), abs=1e-5)
    with pytest.raises(ValueError, match=r"dropout.*kc.DPOModel\(model\)"):
        training_loss(task, scored)


def test_a_task_s_default_metric_is_refused_and_its_precision_kept():
    task, [batch] = decoder("Llama", num_layers=1, dtype="mixed_float16"), batches()
    made_before = kc.FitFormat.for_model(task, "preference")
    task.compile("adam", kc.DPOLoss())
    for mistake in (lambda: made_before(batch), lambda: kc.FitFormat.for_model(task, "preference")):
        with pytest.raises(ValueError, match=r"weighted_metrics=\[\]"):
            mistake()
    for model in (kc.DPOModel(task), kc.PackedCausalLM(task)):
        assert isinstance(compiled(model).optimizer, keras.optimizers.LossScaleOptimizer)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "vision"),
    [
        ("Gemma4", lambda: None),
        ("Gemma4", lambda: hub.Gemma4VisionEncoder(**VISION, head_dim=4)),
        ("Gemma3", lambda: hub.Gemma3VisionEncoder(**VISION)),
    ],
    ids=["Gemma 4", "Gemma 4 with vision", "Gemma 3 with vision"],
)
def test_a_gemma_with_further_inputs_is_tuned_on_text(family, vision):
    task = decoder(family, num_layers=1, vision_encoder=vision())
    [scored] = kc.add_reference_log_probs(batches("left"), task)
    for model in (task, kc.DPOModel(task), kc.PackedCausalLM(task)):
        assert training_loss(model, scored) == pytest.approx(np.log(2), abs=1e-3)
    data = tf.data.Dataset.from_tensors(scored).map(kc.FitFormat.for_model(task, "preference"))
    task.compile(keras.optimizers.SGD(0.01), kc.DPOLoss(), weighted_metrics=[])
    first, second = task.fit(data, epochs=2, verbose=0, shuffle=False).history["loss"]
    assert second < first


def test_what_would_train_the_wrong_thing_is_refused():
    [batch], policy, loss = batches(), bigrams(POLICY), kc.DPOLoss()
    ids, y, weights = kc.FitFormat("preference", "input_ids")(batch)
    logits, ratios = POLICY[ids], np.zeros(ids.shape)
    half = {"ref_chosen_logps": [0.0] * 3}
    answers = [[0, 1], [0, 1]]

    def unpaired(**masks):
        rows = kc.CausalLMCollator(SPEC)({"input_ids": [[1, 2], [3, 4]], **masks})
        return tf.data.Dataset.from_tensors(rows)

    mistakes = {
        "no reference": lambda: loss(y, logits, weights),
        "FitFormat.'preference'": lambda: loss(batch["labels"], logits, weights),
        "weighted_metrics": lambda: kc.RewardAccuracy()(y, ratios),
        "first half is not the chosen": lambda: loss(y[:3], ratios[:3], weights[:3]),
        "needs the feature 'ref_rejected_logps'": lambda: kc.FitFormat("preference")(batch | half),
        "as many rejected": lambda: kc.FitFormat("preference")({"labels": [[1, 2]]}),
        "policy's own weights": lambda: kc.DPOModel(policy, policy),
        "trainable = False": lambda: kc.DPOModel(policy, bigrams(REFERENCE)),
        "no pairs": lambda: kc.add_reference_log_probs(unpaired(completion_mask=answers), policy),
        "same prompt": lambda: kc.add_reference_log_probs(unpaired(), policy),
        "endless": lambda: kc.add_reference_log_probs(batches().repeat(), policy),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()
    assert np.isnan(tf.function(loss, jit_compile=True)(y[:2], ratios[:2], weights[:2]))
