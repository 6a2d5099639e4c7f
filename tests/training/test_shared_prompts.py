"""Answers that share a prompt train a real decoder as they do in rows of their own."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.training.decoders import FAMILIES, alone, decoder
from tests.training.judged import GROUPS, MARGINS, PAIRS, UNPAIRED
from tests.training.test_answer_losses import SPEC

pytestmark = pytest.mark.slow
PACKING = kc.PackingCollator(SPEC, max_length=19)


@pytest.mark.parametrize("family", FAMILIES)
def test_each_answer_gets_the_logits_that_it_has_alone(family):
    """Every window is shorter than the way from the last answer back to the prompt."""
    options = {"pretraining_sequence_length": 8} if "LongRoPE" in family else {}
    options |= (
        {"use_sliding_window_attention": True, "sliding_window_size": 3}
        if family == "QwenMoe"
        else {}
    )
    task = decoder(family, **options)
    groups = [[[3, 4, 5], [6, 7, 8], [9, 10, 11]], [[12, 13, 14], [15, 16, 17]]]
    prompts = [[18, 19, 20], [21, 22, 23]]
    group = {"prompt_ids": prompts, "completion_ids": groups, "rewards": [[1, 2, 3], [1, 2]]}
    batch = kc.PackingCollator(SPEC, max_length=23)(kc.RolloutCollator(SPEC)(group))
    model = kc.PackedCausalLM(task)
    x, _, weights = kc.FitFormat.for_model(model, "rollouts")(batch)
    texts = [prompt + answer for prompt, own in zip(prompts, groups, strict=True) for answer in own]
    expected = alone(task, texts).reshape(5, 6, -1)[:, 2:5].reshape(15, -1)
    np.testing.assert_allclose(model(x)[weights > 0], expected, atol=2e-4)


def test_long_rope_refuses_a_prompt_that_it_would_read_in_two_ways():
    model = kc.PackedCausalLM(decoder("Phi3 LongRoPE", num_layers=1))
    batch = kc.PreferenceCollator(SPEC, share_prompt=True)(PAIRS)
    with pytest.raises(ValueError, match="over 4 tokens"):
        model(kc.FitFormat.for_model(model, "preference").model_inputs(batch))


def small():
    return decoder("Mistral", num_layers=1)


def reference():
    model = small()
    model.set_weights([0.9 * weight for weight in model.get_weights()])
    model.trainable = False
    return model


def step(model, loss, batch, **options):
    """The logs of one step, and the gradient."""
    watches = [] if isinstance(loss, kc.GRPOLoss) else [kc.RewardMargin(loss)]
    model.compile(keras.optimizers.SGD(1.0), loss, weighted_metrics=watches, **options)
    before = [weight.numpy() for weight in model.trainable_weights]
    logs = model.train_on_batch(*kc.FitFormat.for_model(model)(batch), return_dict=True)
    moved = zip(before, model.trainable_weights, strict=True)
    return logs, np.concatenate([(old - new.numpy()).ravel() for old, new in moved])


def scored(batch):
    [batch] = kc.add_reference_log_probs(
        tf.data.Dataset.from_tensors(batch), reference(), verbose=0
    )
    return batch


@pytest.mark.parametrize(
    ("loss", "layer", "examples"),
    [
        (kc.DPOLoss(0.5, sft_weight=0.5), kc.PreferenceCollator, PAIRS),
        (kc.KTOLoss(0.5), kc.UnpairedPreferenceCollator, UNPAIRED),
        (kc.GRPOLoss(0.5, loss_type="grpo", on_policy=True), kc.RolloutCollator, GROUPS),
    ],
    ids=["DPO", "KTO", "GRPO"],
)
def test_every_layout_and_kind_of_reference_gives_one_step(loss, layer, examples):
    rows, shared = (layer(SPEC, share_prompt=each)(examples) for each in (False, True))
    plain = small()  # Its own logits, whole.
    logs, gradient = step(plain, loss, scored(rows), run_eagerly=True)
    assert np.abs(gradient).max() > 1e-3
    beside = kc.DPOModel(kc.PackedCausalLM(small()), kc.PackedCausalLM(reference()))
    for model, batch, options in (
        (kc.PackedCausalLM(small()), PACKING(scored(shared)), {"run_eagerly": True}),
        (kc.PackedCausalLM(small(), remat=True), scored(PACKING(shared)), {"jit_compile": True}),
        (beside, shared, {"run_eagerly": True}),
    ):
        found = step(model, loss, batch, **options)
        assert found[0] == pytest.approx(logs, abs=1e-5)
        np.testing.assert_allclose(found[1], gradient, atol=1e-5)


@pytest.mark.filterwarnings("ignore:Gradients do not exist")
def test_a_reward_model_scores_the_last_token_in_every_layout_and_saves(tmp_path):
    def build():
        keras.utils.set_random_seed(0)
        return kc.RewardModel(small())

    model, examples = build(), PAIRS | {"margin": MARGINS}
    texts = [
        a + b
        for key in list(PAIRS)[1:]
        for a, b in zip(PAIRS["prompt_ids"], PAIRS[key], strict=True)
    ]
    hidden = [
        model.backbone({"token_ids": np.array([text]), "padding_mask": np.ones((1, len(text)))})[
            0, -1
        ]
        for text in texts
    ]
    rewards = (np.array(hidden) @ model.score.kernel.numpy())[:, 0]
    expected = np.mean(np.log1p(np.exp(rewards[4:] - rewards[:4] + MARGINS)))
    # The pad id is EOS, with which some of the answers end.
    spec = kc.TokenizerSpec(9, pad_token_id=2, eos_token_id=2)
    left = kc.PreferenceCollator(spec, padding_side="left")(examples)
    x = kc.FitFormat.for_model(model).model_inputs(left)
    np.testing.assert_allclose(model(x), rewards, atol=1e-5)

    packed = PACKING(kc.PreferenceCollator(SPEC, share_prompt=True)(examples))
    logs, gradient = step(build(), kc.RewardLoss(), left, run_eagerly=True)
    found = step(model, kc.RewardLoss(), packed, jit_compile=False)
    assert logs["loss"] == pytest.approx(expected, abs=1e-5)
    assert found[0] == pytest.approx(logs, abs=1e-5)
    np.testing.assert_allclose(found[1], gradient, atol=1e-5)

    model.save(tmp_path / "rewards.keras")
    loaded = keras.saving.load_model(tmp_path / "rewards.keras")
    np.testing.assert_allclose(loaded(x), model(x), atol=1e-6)
    assert kc.FitFormat.for_model(loaded).task == "reward"
    with pytest.raises(ValueError, match="several answers"):
        model(kc.FitFormat.for_model(model).model_inputs(packed))


def test_models_that_would_train_something_else_are_refused():
    def fitted(model, loss, batch, optimizer="sgd"):
        model.compile(optimizer, loss, run_eagerly=True)
        return lambda: model.train_on_batch(*kc.FitFormat.for_model(model)(batch))

    shared = kc.PreferenceCollator(SPEC, share_prompt=True)(PAIRS)
    rollouts = kc.RolloutCollator(SPEC)(GROUPS)
    accumulating = keras.optimizers.SGD(gradient_accumulation_steps=2)
    alone = tf.data.Dataset.from_tensors({k: v[:1] for k, v in UNPAIRED.items()}).repeat(2)
    alone = alone.map(kc.UnpairedPreferenceCollator(SPEC))
    packed = kc.PackedCausalLM
    mistakes = {
        "would not use": fitted(kc.DPOModel(small(), reference()), kc.SimPOLoss(), shared),
        "doesn't take 'branch_ids'": fitted(kc.DPOModel(small()), kc.SimPOLoss(), shared),
        "reference a kc.Packed": fitted(
            kc.DPOModel(packed(small()), reference()), kc.DPOLoss(), shared
        ),
        "RewardLoss goes with": fitted(packed(small()), kc.RewardLoss(), shared),
        "PreferenceCollator's batch": fitted(packed(small()), kc.MaskedCrossentropy(), shared),
        "normalize_weights": fitted(packed(small()), kc.GRPOLoss(), rollouts, accumulating),
        "at least two": lambda: kc.add_reference_log_probs(alone, small(), verbose=0),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()


def test_sampled_answers_come_with_their_ids_and_log_probabilities():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", *"abcdefghijklmnopqrst"]
    tokenizer, task = kc.Tokenizer.from_vocabulary(pieces), small()
    options = {"max_new_tokens": 6, "temperature": 2.0, "seed": 0, "num_return_sequences": 4}
    groups = kc.generate(task, tokenizer, ["a b c", "d"], **options, return_dict=True)
    assert sum(groups["completions"], []) == kc.generate(task, tokenizer, ["a b c", "d"], **options)
    assert groups["prompt_ids"] == [[2, 4, 5, 6], [2, 7]]
    keys = ("prompt_ids", "completion_ids", "old_per_token_logps")
    for prompt, answers, scores in zip(*map(groups.get, keys), strict=True):
        assert len({*map(tuple, answers)}) > 1
        for answer, found in zip(answers, scores, strict=True):
            assert len(answer) == 6 or answer[-1] == tokenizer.spec.eos_token_id
            every = tf.nn.log_softmax(alone(task, [prompt + answer])[0, len(prompt) - 1 : -1])
            np.testing.assert_allclose(found, tf.gather(every, answer, batch_dims=1), atol=1e-5)
    with pytest.raises(ValueError, match="temperature=1.0"):
        kc.generate(task, tokenizer, ["a"], num_return_sequences=2)


def test_the_logged_loss_is_the_mean_over_pairs_however_they_are_packed():
    spec, model = kc.TokenizerSpec(24, pad_token_id=0), kc.PackedCausalLM(decoder("Llama"))
    model.compile(loss=kc.SimPOLoss(), run_eagerly=True)
    shared = kc.PreferenceCollator(spec, share_prompt=True)(PAIRS)
    packed = kc.PackingCollator(spec, max_length=22)(shared)
    assert len(set(np.max(packed["document_ids"], axis=1))) > 1
    fit_format = kc.FitFormat.for_model(model)
    rows = tf.data.Dataset.from_tensor_slices(dict(packed)).batch(1).map(fit_format)
    expected = model.test_on_batch(*fit_format(shared))
    assert model.evaluate(rows, verbose=0) == pytest.approx(expected, abs=1e-5)
