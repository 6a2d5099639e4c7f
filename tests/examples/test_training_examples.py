import pytest

BRIEFLY = ["--steps", "80", "--max-length", "24", "--batch-size", "20", "--num-layers", "1"]


@pytest.mark.parametrize(
    ("name", "arguments", "accuracy"),
    [
        ("text_classification", ["--columns", "title", "text"], 0.9),
        ("token_classification", [], 0.9),
        ("multiple_choice", [], 0.9),
        ("seq2seq", ["--source", "report", "--target", "summary"], 0.9),
        # Always saying EOS scores 0.27.
        ("instruction_tuning", ["--max-length", "48", "--steps", "200"], 0.4),
    ],
)
def test_a_task_is_learned_from_its_built_in_data(example, name, arguments, accuracy):
    results = example(name).main([*BRIEFLY, *arguments])
    assert results["loss"][1] < 0.7 * results["loss"][0]
    assert results["accuracy"][0] < accuracy < results["accuracy"][1]


def test_masked_lm_learns_and_reports(example, capsys):
    before, after = example("masked_lm").main(BRIEFLY)["loss"]
    assert after < before - 1
    printed = capsys.readouterr().out
    assert "[MASK]" in printed
    assert "tokens per second" in printed


def test_entities(example):
    found = example("token_classification").entities(["B-A", "I-A", "B-A", "O", "I-B", "I-A"])
    assert found == {(0, 2, "A"), (2, 3, "A"), (4, 5, "B"), (5, 6, "A")}


@pytest.mark.slow
def test_question_answering_learns_and_scores_as_squad_does(example):
    script = example("question_answering")
    results = script.main([*BRIEFLY, "--steps", "300"])
    assert results["exact match"][0] < 0.2 and results["exact match"][1] > 0.8
    assert script.words("The U.S., 火车") == ["us", "火", "车"]
    assert script.f1(["new", "york", "city"], ["york"]) == 0.5
