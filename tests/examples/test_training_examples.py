"""Each example learns, and `kc.describe` finds nothing wrong with its batches."""

import json
import math

import pytest

import keras_collators as kc

pytestmark = pytest.mark.slow
BRIEFLY = "--steps 80 --max-length 24 --batch-size 20 --num-layers 1"


@pytest.fixture
def run(example, monkeypatch):
    """Runs an example, and audits what it trains and validates on."""
    common, seen = example("common"), {}
    load_tokenizer, fit = common.load_tokenizer, common.fit_and_compare

    def remember_tokenizer(*args, **options):
        return seen.setdefault("tokenizer", load_tokenizer(*args, **options))

    def audit_and_fit(model, fit_format, batches, validation, steps):
        options = {"tokenizer": seen["tokenizer"], "task": fit_format.task, "max_batches": 20}
        for data, training in ((batches, True), (validation, False)):
            report = kc.describe(data, training=training, **options)
            assert report.targets_per_row.sum() > 0
            assert not report.flags, report
            # So that XLA has one shape to compile, whether or not this run uses it.
            assert data.element_spec["input_ids"].shape[1:].is_fully_defined()
        return fit(model, fit_format, batches, validation, steps)

    monkeypatch.setattr(common, "load_tokenizer", remember_tokenizer)
    monkeypatch.setattr(common, "fit_and_compare", audit_and_fit)
    return lambda name, options="", *more: example(name).main(
        [*f"{BRIEFLY} {options}".split(), *more]
    )


@pytest.mark.parametrize(
    ("name", "options", "accuracy"),
    [
        ("text_classification", "--columns title text --steps 50", 0.9),
        ("token_classification", "", 0.9),
        ("multiple_choice", "--steps 50", 0.9),
        ("seq2seq", "--source report --target summary", 0.9),
        # Always saying EOS scores 0.27.
        ("instruction_tuning", "--max-length 48 --steps 200 --batch-size 10", 0.4),
    ],
)
def test_a_task_is_learned_from_its_built_in_data(run, name, options, accuracy):
    results = run(name, f"{options} --no-xla")
    assert results["loss"][1] < 0.7 * results["loss"][0]
    assert results["accuracy"][0] < accuracy < results["accuracy"][1]


def test_masked_lm_learns_and_reports(run, capsys):
    before, after = run("masked_lm", "--steps 50 --no-xla")["loss"]
    assert after < before - 1
    printed = capsys.readouterr().out
    assert "[MASK]" in printed
    assert "tokens per second" in printed


def test_entities(example):
    found = example("token_classification").entities(["B-A", "I-A", "B-A", "O", "I-B", "I-A"])
    assert found == {(0, 2, "A"), (2, 3, "A"), (4, 5, "B"), (5, 6, "A")}


def test_question_answering_learns_and_scores_as_squad_does(run, example):
    results = run("question_answering", "--steps 300 --no-xla")
    assert results["exact match"][0] < 0.2 and results["exact match"][1] > 0.8
    script = example("question_answering")
    assert script.words("The U.S., 火车") == ["us", "火", "车"]
    assert script.f1(["new", "york", "city"], ["york"]) == 0.5


def test_chat_tuning_learns_the_form_of_a_reply_under_xla(run, tmp_path):
    options = "--max-length 48 --batch-size 8 --steps 60 --learning-rate 5e-3"
    results = run("chat_tuning", options, "--save", str(tmp_path))
    saved = kc.ChatTokenizer(kc.Tokenizer.from_pretrained(tmp_path))
    assert saved({"prompt": ["Name"], "completion": ["red"]})["completion_mask"].numpy().any()
    # A reply is one of five colours, a full stop and the end of the turn: ln(5) / 3 = 0.54.
    assert results["loss"][1] < 0.8 < 4 < results["loss"][0]


def test_dpo_learns_from_a_file_of_judged_answers(run, example, tmp_path):
    rows = [
        {"q": pair["prompt"], "a": pair[first], "b": pair[second], "best": best}
        for pair in example("dpo").generated_pairs()
        for best, first, second in [(1, "chosen", "rejected"), (2, "rejected", "chosen")]
    ]
    path = tmp_path / "judged.json"
    path.write_text(json.dumps(rows[:200]), encoding="utf-8")
    options = "--max-length 32 --batch-size 8 --steps 20 --columns q a b --better best --no-xla"
    results = run("dpo", options, "--data", str(path))
    assert results["loss"][0] == pytest.approx(math.log(2), abs=1e-3)
    assert results["loss"][1] < 0.5
    assert results["reward_accuracy"][1] > 0.9


def test_grpo_raises_the_reward(example):
    before, after = example("grpo").main(["--num-layers", "1", "--no-xla"])["reward"]
    assert before < 0.3 and after > 0.5


def test_a_model_that_sees_beats_one_that_does_not(example):
    options = "--steps 120 --max-length 48 --batch-size 4 --num-layers 1 --no-xla"
    results = example("images").main(options.split())
    assert results["blanked"] <= 0.5 and results["with images"] > 0.9
