"""The collators that put several answers after a prompt, and what may follow them."""

import io

import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.layers.common import EOS, SPEC, lists, random_rows, real_rows, spec
from tests.training import judged


def answers_alone(batch):
    """Each answer with its prompt, its positions and its labels."""
    keys = ("input_ids", "position_ids", "labels", "branch_ids")
    rows = lists(batch)
    numbers = rows.get("document_ids", rows["attention_mask"])
    for own, *values in zip(numbers, *(rows[key] for key in keys), strict=True):
        for number in sorted(set(own) - {0}):
            cells = [cell for n, *cell in zip(own, *values, strict=True) if n == number]
            for branch in sorted({cell[3] for cell in cells} - {0}):
                yield [tuple(cell[:3]) for cell in cells if cell[3] in (0, branch)]


def expected_alone(prompt, answer):
    labels = [-100] * len(prompt) + answer
    return list(zip(prompt + answer, range(len(labels)), labels, strict=True))


@pytest.mark.parametrize("seed", range(3))
def test_every_answer_comes_out_of_packing_once_after_its_prompt(seed):
    rng = np.random.default_rng(seed)
    prompts = random_rows(rng, 30, 9, 1)
    groups = [random_rows(rng, rng.integers(2, 5), 5, 1) for _ in prompts]
    rollouts = {"completion_ids": groups, "rewards": [[1.0] * len(group) for group in groups]}
    pairs = {"chosen_ids": [g[0] for g in groups], "rejected_ids": [g[1] for g in groups]}
    options = {"share_prompt": True, "return_position_ids": True, "padding_side": "left"}
    for layer, answers, count in (
        (kc.RolloutCollator, rollouts, 9),
        (kc.PreferenceCollator, pairs, 2),
    ):
        features = {
            k: tf.ragged.constant(v) for k, v in (answers | {"prompt_ids": prompts}).items()
        }
        examples = tf.data.Dataset.from_tensor_slices(features).batch(4)
        rows = kc.data.collate(examples, layer(SPEC, **options))
        packed = kc.data.pack(rows, kc.PackingCollator(SPEC, max_length=32), 2, buffer_size=7)
        expected = [
            expected_alone(prompt, answer)
            for prompt, group in zip(prompts, groups, strict=True)
            for answer in group[:count]
        ]
        task = "preference" if count == 2 else "rollouts"
        for batches in (rows, packed)[: 1 if seed else 2]:
            assert sorted(x for batch in batches for x in answers_alone(batch)) == sorted(expected)
            report = kc.describe(batches, SPEC, task)
            targets = sum(label >= 0 for text in expected for *_, label in text)
            assert report.targets_in == report.targets_out == targets
            assert not any(flag.startswith("targets") for flag in report.flags)


@pytest.mark.parametrize(
    ("side", "expected"),
    [("right", [5, 6, 7, 8, 10, 10, 11]), ("left", [8, 10, 10, 10, 10, 11, 11])],
)
def test_a_shared_row_loses_its_prompt_or_its_longer_answer_first(side, expected):
    pair = {"prompt_ids": [[5, 6, 7, 8]], "chosen_ids": [[10] * 9], "rejected_ids": [[11, 11]]}
    collator = kc.PreferenceCollator(SPEC, share_prompt=True, max_length=7, truncation_side=side)
    assert real_rows(collator(pair)) == [expected]


@pytest.mark.parametrize("share_prompt", [False, True])
def test_a_conversation_with_a_mask_is_read_as_its_prompt_and_answer(share_prompt):
    collator = kc.UnpairedPreferenceCollator(SPEC, share_prompt=share_prompt)
    apart = {"prompt_ids": [[5, 6], [7], [8]], "completion_ids": [[9, 2, 4], [2], [10, 2]]}
    apart["completion_mask"] = [[1, 1, 0], [1], [1, 1]]
    whole = {"input_ids": [[5, 6, 9, 2, 4], [7, 2], [8, 10, 2]]}
    whole["completion_mask"] = [[0, 0, 1, 1, 0], [0, 1], [0, 1, 1]]
    label = {"label": [True, False, True]}
    batch = collator(whole | label)
    assert lists(batch) == lists(collator(apart | label))
    mismatched = np.where(batch["kl_mask"], batch["labels"], -100)[-3:]
    assert [row[row >= 0].tolist() for row in mismatched] == [[10, 2], [9, 2], [2]]
    assert sum(kc.count_targets(batch, "unpaired_preference")) == 5
    for source in (whole, apart):
        report = kc.describe([batch], SPEC, "unpaired_preference", source=[source])
        assert (report.targets_in, report.targets_out, report.flags) == (5, 5, {})
        assert report.desirable_share == pytest.approx(2 / 3)


@pytest.mark.parametrize("scale", ["group", "batch", "none"])
def test_advantages(scale):
    batch = kc.RolloutCollator(SPEC, scale_rewards=scale, share_prompt=False)(judged.GROUPS)
    last = [row[-1] for row in real_rows(batch, "advantages")]
    np.testing.assert_allclose(last, judged.advantages(scale).ravel(), atol=1e-5)
    assert last[3:6] == [0, 0, 0]
    compiled = tf.function(
        kc.RolloutCollator(
            SPEC, scale_rewards=scale, share_prompt=False, padding="max_length", max_length=8
        ),
        jit_compile=True,
    )
    found = compiled({key: tf.ragged.constant(value) for key, value in judged.GROUPS.items()})
    assert real_rows(found, "labels") == real_rows(batch, "labels")
    np.testing.assert_allclose(found["advantages"], batch["advantages"], atol=1e-5)


def test_padded_arrays_and_missing_rewards_read_as_plain_lists():
    plain = {"prompt_ids": [[5, 6]], "completion_ids": [[[7, EOS], [EOS], [8, 9, 7]]]}
    for pad in (0, EOS):
        collator = kc.RolloutCollator(spec(pad_token_id=pad))
        answers = np.array([[[7, EOS, pad], [EOS, pad, pad], [8, 9, 7]]])
        padded = {"prompt_ids": np.array([[pad] * 4 + [5, 6]]), "completion_ids": answers}
        padded["rewards"] = [[1, None, 0]]
        if pad == EOS:
            with pytest.raises(ValueError, match="prompt_attention_mask"):
                collator(padded)
            padded["prompt_mask"] = np.array([[0, 0, 0, 0, 1, 1]])
        assert lists(collator(padded)) == lists(collator(plain | {"rewards": [[1, np.nan, 0]]}))


@pytest.mark.parametrize("form", [list, np.array])
@pytest.mark.parametrize(
    ("pad", "given", "kept"),
    [
        (0, [7, 2, 0, 0], [7, 2]),
        (0, [7, 2, 2, 2], [7, 2]),
        (2, [7, 2, 2, 2], [7, 2]),
        (2, [7, 3, 2, 2], [7, 3]),
        (2, [2, 2, 2, 2], [2]),
        (0, [7, 2, 0, 2], [7, 2, 0, 2]),
    ],
)
def test_filler_after_a_stop_token_is_padding(form, pad, given, kept):
    collator = kc.RolloutCollator(spec(pad_token_id=pad), eos_token_ids=[2, 3])
    group = {"prompt_ids": [[5]], "completion_ids": form([[[8, 8, 8, 2], given]])}
    assert real_rows(collator(group | {"rewards": [[1, 0]]})) == [[5, 8, 8, 8, 2, *kept]]


def test_describe_and_show_say_what_answers_teach():
    group = {"prompt_ids": [[5]], "completion_ids": [[[6, EOS], [7, EOS]]]}
    equal = kc.RolloutCollator(SPEC)(group | {"rewards": [[1, 1]]})
    assert list(kc.describe(equal, SPEC, "rollouts").flags) == ["equal_rewards"]
    collator = kc.UnpairedPreferenceCollator(SPEC)
    alone = collator({"prompt_ids": [[5]], "completion_ids": [[6, EOS]], "label": [True]})
    flags = kc.describe([alone] * 3, SPEC, "unpaired_preference").flags
    assert list(flags) == ["one_label", "no_mismatched_answers"]
    with pytest.raises(ValueError, match="task='rollouts'"):
        kc.describe(equal, SPEC, "causal_lm")

    def shown(batch):
        kc.show(batch, file=(file := io.StringIO()))
        return " ".join(file.getvalue().split())

    unequal = kc.RolloutCollator(SPEC, scale_rewards="none")(group | {"rewards": [[3, 1]]})
    assert "5 [advantage +1.00] 6 2 [advantage -1.00] 7 2" in shown(unequal)
    pair = {"prompt_ids": [[5]], "chosen_ids": [[6]], "rejected_ids": [[7]]}
    assert "5 [chosen] 6 [rejected] 7" in shown(
        kc.PreferenceCollator(SPEC, share_prompt=True)(pair)
    )
    two = collator({"prompt_ids": [[5], [6]], "completion_ids": [[7], [8]], "label": [1, 0]})
    assert all(x in shown(two) for x in ("5 [good] 7", "6 [bad] 8", "5 [mismatched] 8"))


def test_what_would_part_an_answer_from_its_score_is_refused():
    group = {"prompt_ids": [[5]], "completion_ids": [[[6, 7], [8]]], "rewards": [[1, 0]]}
    example = {"prompt_ids": [[5]], "completion_ids": [[6]], "label": [1]}
    rollouts, unpaired = kc.RolloutCollator(SPEC), kc.UnpairedPreferenceCollator(SPEC)
    shared = rollouts(group)
    mistakes = [
        ("scored whole", kc.PackingCollator(SPEC, max_length=3), shared),
        ("scored whole", kc.PackingCollator(SPEC, max_length=3, overlong="truncate"), shared),
        ("scored whole", kc.PackingCollator(SPEC, max_length=9, strategy="wrap"), shared),
        ("scored whole", kc.PaddingCollator(SPEC, max_length=3), shared),
        ("Use kc.data.pack", kc.FlatteningCollator(SPEC), shared),
        ("share_prompt=True", kc.PackingCollator(SPEC, max_length=9), unpaired(example)),
        ("none is cut", kc.RolloutCollator(SPEC, max_length=3), group),
        ("no prompt", rollouts, group | {"prompt_ids": [[]]}),
        ("`rewards` for each answer", rollouts, group | {"rewards": [[1]]}),
        ("`rewards` for each answer", rollouts, group | {"rewards": [1, 0]}),
        (
            "answer 0 has 2 tokens and 1 values of `tool_mask`",
            rollouts,
            group | {"tool_mask": [[[1], [1, 1]]]},
        ),
        ("for each group", rollouts, group | {"loss_weights": [[1, 2]]}),
        (
            "group 0 begins with its prompt",
            rollouts,
            group | {"prompt_ids": [[1, 5]], "completion_ids": [[[1, 5, 6], [1, 5, 7, 8]]]},
        ),
        (
            "scores would be of other tokens",
            kc.PreferenceCollator(SPEC, share_prompt=True, max_length=3),
            {"prompt_ids": [[5]], "chosen_ids": [[6, 7]], "rejected_ids": [[8]]}
            | {"ref_chosen_logps": [-2.0], "ref_rejected_logps": [-1.0]},
        ),
        ("Remove yours", rollouts, group | {"advantages": [[1, -1]]}),
        ("infinite", rollouts, group | {"rewards": [[1, np.inf]]}),
        ("at least two", rollouts, group | {"completion_ids": [[[6]]], "rewards": [[1]]}),
        ("each prompt once", rollouts, group | {"completion_ids": [[6, 7]]}),
        ("`label` -1", unpaired, example | {"label": [-1]}),
        ("needs a `label`", unpaired, example | {"label": ["false"]}),
        ("other answers", unpaired, example | {"ref_KL_logps": [-1.0]}),
        ("where the answers begin", unpaired, {"input_ids": [[5, 6]], "label": [1]}),
    ]
    for message, layer, batch in mistakes:
        with pytest.raises(ValueError, match=message):
            layer(batch)


@pytest.mark.parametrize("share_prompt", [False, True])
def test_a_pair_that_is_cut_before_its_answers_differ_loses_both(share_prompt):
    chosen = [[6, 7, 8, 2], [6, 8, 8, 2], [6, 2], [6, 2]]
    rejected = [[6, 7, 9, 2], [6, 9, 9, 2], [6, 7, 9, 2], [6, 2]]
    pairs = {"prompt_ids": [[5]] * 4, "chosen_ids": chosen, "rejected_ids": rejected}
    limit = 5 if share_prompt else 3
    batch = kc.PreferenceCollator(SPEC, max_length=limit, share_prompt=share_prompt)(pairs)
    counts = kc.count_targets(batch, "preference").numpy().reshape(-1, 4).sum(0)
    assert counts.tolist() == [0, 4, 4, 4]
    flag = kc.describe(batch, SPEC, "preference").flags["equal_answers"]
    assert flag.startswith("Pairs whose two answers are the same: 1.")


def test_a_chat_cut_before_its_replies_differ_loses_both():
    tokenizer = kc.Tokenizer.from_vocabulary(
        ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "user", "assistant", "a", "b"]
    )
    template = "{% for m in messages %}{{ m.role }} {{ m.content }}[SEP]{% endfor %}"
    layer = kc.ChatTokenizer(tokenizer, chat_template=template, max_length=6)
    pairs = {"prompt": ["a"] * 2, "chosen": ["a a a", "a a a"], "rejected": ["a a b", "a b b"]}
    for found in (layer(pairs), layer.render(pairs)):
        assert found["chosen_ids"].to_list() == [[], [6, 6]]
    unknown = [{"role": "user", "content": "a"}, {"role": "chosen_gpt", "content": "b"}]
    tensors = {key: tf.constant([[m[key] for m in unknown]]) for key in unknown[0]}
    for given in (unknown, tensors):
        message = "message 1 .*chosen_gpt.* has a role that neither.* one side of a pair"
        with pytest.raises(ValueError, match=message):
            layer(given)


def test_log_probs_of_another_length_name_their_answer():
    groups = {"prompt_ids": [[5], [6]], "completion_ids": [[[6], [7]], [[8], [9, 2]]]}
    groups |= {"rewards": [[0, 1]] * 2, "old_per_token_logps": [[[-1.0], [-1.0]]] * 2}
    with pytest.raises(ValueError, match="in group 1, answer 1 has 2 tokens and 1 values"):
        kc.RolloutCollator(SPEC)(groups)


@pytest.mark.parametrize("name", ["completion_mask", "assistant_masks", "tool_mask", "env_mask"])
def test_each_mask_on_what_the_model_wrote(name):
    group = {"prompt_ids": [[5]], "completion_ids": [[[6, 7], [8]]], "rewards": [[1, 0]]}
    batch = kc.RolloutCollator(SPEC)(group | {name: [[[0, 1], [1]]]})
    assert lists(batch)["labels"] == [[-100, -100, 7, 8]]


@pytest.mark.parametrize("form", [tf.ragged.constant, lambda x: tf.ragged.constant(x).to_tensor()])
def test_a_pad_id_that_stops_sampling_is_trained_once(form):
    answers = form([[[6, 0, 0], [7, 8, EOS, 0], [9, 9, 9, 9]]])
    collator = kc.RolloutCollator(SPEC, eos_token_ids=[EOS, 0], mask_truncated_completions=True)
    batch = lists(
        collator({"prompt_ids": [[5]], "completion_ids": answers, "rewards": [[1, 0, 0]]})
    )
    assert batch["input_ids"] == [[5, 6, 0, 7, 8, EOS, 9, 9, 9, 9]]
    assert batch["labels"] == [[-100, 6, 0, 7, 8, EOS, *[-100] * 4]]


def test_a_cut_token_is_not_taken_for_the_prompts_of_the_same_id():
    pair = {"prompt_ids": [[5, 6]], "chosen_ids": [[7, 8, 6]], "rejected_ids": [[9, EOS]]}
    batch = kc.PreferenceCollator(SPEC, max_length=3, truncation_side="left")(pair)
    report = kc.describe([batch], SPEC, "preference", source=[pair])
    assert (report.cut_targets, report.lost_targets) == (1, 0)


@pytest.mark.parametrize(("prompt", "other"), [([1, 5], [7]), ([6, 5], [6, 5, 8])])
def test_an_answer_may_repeat_its_prompt(prompt, other):
    group = {"prompt_ids": [prompt], "completion_ids": [[[*prompt, 7], other]], "rewards": [[1, 0]]}
    assert lists(kc.RolloutCollator(SPEC)(group))["labels"] == [[-100, -100, *prompt, 7, *other]]
