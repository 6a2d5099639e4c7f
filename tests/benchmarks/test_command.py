"""The benchmark command runs, and reports a miss as a miss. No time is asserted."""

import dataclasses

from benchmarks import __main__ as command
from benchmarks import harness, report


def test_it_prints_a_row_and_draws_a_chart(tmp_path, capsys):
    chart = tmp_path / "chart.png"
    options = ["--rounds", "2", "--chart", str(chart), "--tokenizer-folders", str(tmp_path)]
    command.main(["--suite", "layer", "--only", "flatten", *options])
    row = capsys.readouterr().out.splitlines()[-1]
    assert row.startswith("| Flattening | 64 x 512, longest |")
    assert "x transformers" in row
    assert chart.read_bytes().startswith(b"\x89PNG")


def test_ratios_and_misses():
    peers = {"slow": lambda: (10.0, 1), "fast": lambda: (1.0, 1)}
    case = harness.Case(
        "a", "b", "batch", lambda: (4.0, 2), peers, lambda: (1.0, 1), {"slow": 4}, 1.5, 60
    )
    result = harness.measure(case, rounds=2)
    assert result.speedups == {"slow": 5, "fast": 0.5}
    assert result.over_floor == 2
    assert report.row(result).endswith("| 1x fast, 1.5x floor |")
    assert dataclasses.replace(result, startup_seconds=61).misses[-1] == "60 s start-up"
