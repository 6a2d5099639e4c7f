import json
import math

import pytest

BRIEFLY = ["--max-length", "32", "--num-layers", "1"]


@pytest.mark.slow
def test_chat_tuning_learns_the_form_of_a_reply(example):
    results = example("chat_tuning").main([*BRIEFLY, "--steps", "60", "--learning-rate", "5e-3"])
    # A reply is one of five colours, a full stop and the end of the turn: ln(5) / 3 = 0.54.
    assert results["loss"][1] < 0.8 < 4 < results["loss"][0]


@pytest.mark.slow
def test_dpo_learns_from_a_file_of_judged_answers(example, tmp_path):
    dpo, path = example("dpo"), tmp_path / "judged.json"
    rows = [
        {"q": pair["prompt"], "a": pair[first], "b": pair[second], "best": best}
        for pair in dpo.generated_pairs()
        for best, first, second in [(1, "chosen", "rejected"), (2, "rejected", "chosen")]
    ]
    path.write_text(json.dumps(rows[:200]), encoding="utf-8")
    options = ["--data", str(path), "--columns", "q", "a", "b", "--better", "best"]
    results = dpo.main([*BRIEFLY, "--steps", "20", *options])
    assert results["loss"][0] == pytest.approx(math.log(2), abs=1e-3)
    assert results["loss"][1] < 0.5
    assert results["reward_accuracy"][1] > 0.9
