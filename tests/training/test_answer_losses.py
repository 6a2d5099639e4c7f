"""The losses of whole answers equal TRL's, in every layout of rows."""

import json
import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.training import judged
from tests.training.judged import CASES, GROUPS, PAIRS, POLICY, REFERENCE, UNPAIRED

SPEC = kc.TokenizerSpec(judged.VOCABULARY, pad_token_id=0, eos_token_id=judged.EOS)
KEYS = ["input_ids", "document_ids", "branch_ids"]
LAYOUTS = ["rows", "left", "shared", "shared left", "packed"]


@pytest.fixture(scope="module")
def trl(pytestconfig):
    command = [sys.executable, "-m", "tests.training.trl_losses"]
    output = subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True)
    return json.loads(output.splitlines()[-1])


def totals(prompts, answers):
    pairs = zip(prompts, answers, strict=True)
    return [sum(judged.log_probs(REFERENCE, prompt, answer)) for prompt, answer in pairs]


def batch_for(task, layout="rows", more=None, **options):
    options |= {"share_prompt": layout not in ("rows", "left")}
    options |= {"padding_side": "left" if "left" in layout else "right"}
    if task == "rollouts":
        scores = {"ref_per_token_logps": judged.group_scores(REFERENCE)}
        batch = kc.RolloutCollator(SPEC, **options)(GROUPS | scores | (more or {}))
    elif task == "unpaired_preference":
        batch = kc.UnpairedPreferenceCollator(SPEC, **options)(UNPAIRED | (more or {}))
        prompts, answers = UNPAIRED["prompt_ids"], UNPAIRED["completion_ids"]
        batch["ref_logps"] = totals(prompts, answers)
        batch["ref_KL_logps"] = totals(prompts, answers[-1:] + answers[:-1])
    else:
        sides = ("chosen", "rejected")
        values = {f"ref_{s}_logps": totals(PAIRS["prompt_ids"], PAIRS[f"{s}_ids"]) for s in sides}
        values |= {"margin": judged.MARGINS} | (more or {})
        batch = kc.PreferenceCollator(SPEC, **options)(PAIRS | values)
    return kc.PackingCollator(SPEC, max_length=19)(batch) if layout == "packed" else batch


def output_of(table, x, task):
    """A bigram model's. Just before an answer, it has the prompt's last token to go by."""
    ids = x["input_ids"].numpy()
    if task == "reward":
        return tf.gather(table[:, 1:2], ids)
    branches, read = np.asarray(x.get("branch_ids", 0 * ids)), ids.copy()
    for row, at in np.argwhere(branches[:, 1:] > branches[:, :-1]):
        read[row, at] = ids[row, np.flatnonzero(branches[row, : at + 1] == 0)[-1]]
    return tf.gather(table, read)


def value_and_gradient(loss, batch):
    x, y, weights = kc.FitFormat(loss.scored_task, KEYS)(batch)
    table = tf.Variable(POLICY)
    with tf.GradientTape() as tape:
        output = output_of(table, x, loss.scored_task)
        value = loss(y, output, weights)
    return float(value), tf.convert_to_tensor(tape.gradient(value, table)), (y, output, weights)


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_loss_gradient_and_rewards_equal_trl_s(trl, case):
    name, options = CASES[case]
    config = json.loads(json.dumps(keras.losses.serialize(getattr(kc, name)(**options))))
    loss, (value, gradient, rewards) = keras.losses.deserialize(config), trl[case]
    more, options = {}, {}
    if name == "GRPOLoss":
        options = {"mask_truncated_completions": case in judged.MASKS_TRUNCATED}
        more = (
            {} if loss.on_policy else {"old_per_token_logps": judged.group_scores(judged.SAMPLER)}
        )
    metrics = {"chosen": kc.ChosenReward, "rejected": kc.RejectedReward, "margins": kc.RewardMargin}
    for layout in LAYOUTS:
        found = value_and_gradient(loss, batch_for(loss.scored_task, layout, more, **options))
        assert found[0] == pytest.approx(value, abs=1e-5), layout
        np.testing.assert_allclose(found[1], gradient, atol=1e-5, err_msg=layout)
        for key, expected in rewards.items():
            assert float(metrics[key](loss)(*found[2])) == pytest.approx(expected, abs=1e-5)
    assert np.abs(gradient).max() > 0.01


def test_smoothing_the_sigmoid_is_conservative_dpo():
    """TRL no longer smooths this loss, so the formula is that of Mitchell (2023)."""
    prompts = PAIRS["prompt_ids"]
    ratios = [
        [
            sum(judged.log_probs(POLICY, *text)) - sum(judged.log_probs(REFERENCE, *text))
            for text in zip(prompts, PAIRS[key], strict=True)
        ]
        for key in ("chosen_ids", "rejected_ids")
    ]
    logits = 0.3 * np.subtract(*ratios)
    expected = np.mean(0.8 * np.log1p(np.exp(-logits)) + 0.2 * np.log1p(np.exp(logits)))
    loss = kc.DPOLoss(0.3, label_smoothing=0.2)
    assert value_and_gradient(loss, batch_for("preference"))[0] == pytest.approx(expected, 1e-5)


@pytest.mark.parametrize("layout", ["rows", "shared", "packed"])
@pytest.mark.parametrize("loss", [kc.DPOLoss(), kc.SimPOLoss(), kc.RewardLoss()], ids=type)
def test_a_pair_of_weight_two_counts_as_two_pairs(loss, layout):
    weighed = batch_for(loss.scored_task, layout, {"loss_weights": [2.0, 0.0, 1.0, 1.0]})
    rows = {key: np.asarray(value) for key, value in batch_for(loss.scored_task).items()}
    twice = {key: value[[0, 0, 2, 3, 4, 4, 6, 7][: len(value)]] for key, value in rows.items()}
    found, expected = (value_and_gradient(loss, each) for each in (weighed, twice))
    # The first mean is over three pairs, and the second over four.
    assert 3 * found[0] == pytest.approx(4 * expected[0], abs=1e-4)
    np.testing.assert_allclose(3 * found[1], 4 * expected[1], atol=1e-4)


@pytest.mark.parametrize("layout", ["rows", "shared"])
def test_a_mismatched_answer_s_weights_leave_the_example_s_own_alone(layout):
    lengths = map(len, UNPAIRED["completion_ids"])
    on_tokens = [[w] * n for w, n in zip([1.0, 5.0, 1.0, 2.0], lengths, strict=True)]
    forms = {"completion_loss_weights": on_tokens}, {"loss_weights": [1.0, 5.0, 1.0, 2.0]}
    found = [
        value_and_gradient(kc.KTOLoss(), batch_for("unpaired_preference", layout, form))[0]
        for form in forms
    ]
    assert found[0] == pytest.approx(found[1], abs=1e-6)


def test_answers_that_are_certain_or_missing_leave_the_gradient_finite():
    pairs = {"prompt_ids": [[1], [1]], "chosen_ids": [[3], [3]], "rejected_ids": [[4], []]}
    _, y, weights = kc.FitFormat("preference")(kc.PreferenceCollator(SPEC)(pairs))
    logits = tf.Variable(tf.one_hot([[3, 0]] * 4, 9) * 80)
    for loss, expected in ((kc.ORPOLoss(), 0), (kc.SimPOLoss(1, 81), np.log1p(np.e))):
        with tf.GradientTape() as tape:
            value = loss(y, logits, weights)
        assert float(value) == pytest.approx(expected, abs=1e-4)
        assert np.isfinite(tape.gradient(value, logits)).all()


@pytest.mark.parametrize("layout", ["rows", "packed"])
def test_a_missing_margin_is_none_and_a_missing_reference_an_error(layout):
    gap, zero = (batch_for("reward", layout, {"margin": [x, 1.0, 2.0, 3.0]}) for x in (np.nan, 0.0))
    assert (
        value_and_gradient(kc.RewardLoss(), gap)[0] == value_and_gradient(kc.RewardLoss(), zero)[0]
    )
    gap = batch_for("preference", layout, {"ref_rejected_logps": [-1.0, np.nan, -1.0, -1.0]})
    with pytest.raises(ValueError, match="missing or not finite"):
        value_and_gradient(kc.DPOLoss(), gap)


def test_a_token_that_the_sampler_gave_no_chance_leaves_the_gradient_finite():
    old = judged.group_scores(judged.SAMPLER)
    old[0][1][0] = old[0][2][0] = -9999.0  # Their advantages have opposite signs.
    batch = batch_for("rollouts", more={"old_per_token_logps": old})
    value, gradient, _ = value_and_gradient(kc.GRPOLoss(0.1), batch)
    assert np.isfinite(value) and np.isfinite(gradient).all()


TASKS = ("preference", "unpaired_preference", "reward", "rollouts")


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("layout", ["rows", "shared"])
def test_a_batch_of_another_kind_is_refused(task, layout):
    batch = batch_for(task, layout)
    x, y, weights = kc.FitFormat(task, KEYS)(batch)
    losses = [kc.DPOLoss(), kc.SimPOLoss(), kc.KTOLoss(), kc.RewardLoss(), kc.GRPOLoss()]
    for loss in [kc.MaskedCrossentropy(), *losses]:
        if loss.scored_task != task:
            with pytest.raises(ValueError, match=f"the y of (FitFormat.)?'{task}'"):
                loss(y, output_of(POLICY, x, "logits"), weights)
    of_pairs = {"preference", "reward"}
    same = of_pairs | ({"causal_lm"} if layout == "rows" else set()) if task in of_pairs else {task}
    for other in {"causal_lm", *TASKS} - same:
        with pytest.raises(ValueError, match="Collator's batch"):
            kc.FitFormat(other, KEYS)(batch)


def test_what_a_loss_lacks_is_named():
    def loss_of(loss, batch):
        return lambda: value_and_gradient(loss, batch)

    rollouts, positive = (
        kc.RolloutCollator(SPEC)(GROUPS),
        {"old_per_token_logps": GROUPS["tool_mask"]},
    )
    two_rows = kc.PackingCollator(SPEC, max_length=19)(kc.PreferenceCollator(SPEC)(PAIRS))
    _, y, weights = kc.FitFormat("reward", KEYS)(batch_for("reward", "shared"))
    mistakes = {
        "on_policy=True": loss_of(kc.GRPOLoss(), rollouts),
        "ref_per_token_logps": loss_of(kc.GRPOLoss(0.1, on_policy=True), rollouts),
        "positive or not finite": loss_of(kc.GRPOLoss(), batch_for("rollouts", more=positive)),
        "ref_KL_logps": loss_of(kc.KTOLoss(), kc.UnpairedPreferenceCollator(SPEC)(UNPAIRED)),
        "share_prompt=True": loss_of(kc.SimPOLoss(), two_rows),
        "negative": loss_of(kc.SimPOLoss(), batch_for("reward", more={"loss_weights": [-1.0] * 4})),
        "one reward for each token": lambda: kc.RewardLoss()(y, np.zeros(4), weights),
        "doesn't take 'branch_ids'": lambda: kc.FitFormat("rollouts", "input_ids")(rollouts),
        "has no `label_smoothing`": lambda: kc.DPOLoss(loss_type="ipo", label_smoothing=0.1),
        "both or neither": lambda: kc.GRPOLoss(loss_type="dr_grpo"),
        "KTO has no pairs": lambda: kc.RewardAccuracy(kc.KTOLoss()),
    }
    for message, mistake in mistakes.items():
        with pytest.raises(ValueError, match=message):
            mistake()


def test_kto_has_no_reward_for_a_label_that_never_came():
    examples = {"prompt_ids": [[1], [1]], "completion_ids": [[3], [4]], "label": [1, 1]}
    _, y, weights = kc.FitFormat("unpaired_preference")(
        kc.UnpairedPreferenceCollator(SPEC)(examples)
    )
    ratios, loss = np.ones(y.shape[:2], np.float32), kc.KTOLoss(0.5)
    assert float(kc.ChosenReward(loss)(y, ratios, weights)) == 0.5
    assert np.isnan(
        [kind(loss)(y, ratios, weights) for kind in (kc.RejectedReward, kc.RewardMargin)]
    ).all()
    with pytest.raises(ValueError, match="KTO has no pairs. Watch kc.RewardMargin"):
        kc.RewardAccuracy()(y, ratios, weights)


@pytest.mark.parametrize("loss", [kc.SimPOLoss(), kc.ORPOLoss()])
def test_a_pair_s_weight_counts_when_it_is_alone_in_its_batch(loss):
    def value(weight):
        pair = {"prompt_ids": [[1]], "chosen_ids": [[3]], "rejected_ids": [[4, 5]]}
        batch = kc.PreferenceCollator(SPEC)(pair | {"loss_weights": [weight]})
        _, y, weights = kc.FitFormat("preference")(batch)
        return float(loss(y, np.zeros((*y.shape[:2], judged.VOCABULARY), np.float32), weights))

    assert value(0.25) == pytest.approx(value(1.0) / 4)
