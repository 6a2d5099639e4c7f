"""Prints every benchmark as a table, and draws a chart."""

import argparse
import importlib
from pathlib import Path

from benchmarks import harness, report

SUITES = (
    "layer",
    "objective",
    "compat",
    "tokenizer",
    "data",
    "store",
    "chat",
    "image",
    "speech",
    "scaling",
)


def main(argv: list[str] | None = None) -> None:
    defaults = harness.Options()
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--text", type=Path, help="a text a line (default: Python's own help)")
    parser.add_argument("--documents", type=Path, help="JSON lines to pack (default: --text)")
    parser.add_argument("--chats", type=Path, help="JSON lines of chats (default: from --text)")
    parser.add_argument("--tool-chats", type=Path, help="ShareGPT JSON (default: from --text)")
    parser.add_argument("--tokenizer", default=defaults.tokenizer, help="a hub name or a folder")
    parser.add_argument(
        "--tokenizer-folders", type=Path, nargs="+", default=(), help="more tokenizers to time"
    )
    parser.add_argument("--suite", choices=SUITES, action="append", help="default: all")
    parser.add_argument("--only", default="", help="parts of case names, separated by commas")
    parser.add_argument("--grid", action="store_true", help="every batch size, width and padding")
    parser.add_argument("--rounds", type=int, default=defaults.rounds)
    parser.add_argument("--chart", type=Path, default=Path("benchmark.png"))
    arguments = vars(parser.parse_args(argv))
    suites, chart = arguments.pop("suite") or SUITES, arguments.pop("chart")
    folders = tuple(arguments.pop("tokenizer_folders"))  # The options are a cache's key.
    options = harness.Options(**arguments, tokenizer_folders=folders)

    print(report.HEADER)
    results = []
    for suite in suites:
        for case in importlib.import_module(f"benchmarks.{suite}_cases").cases(options):
            results.append(harness.measure(case, options.rounds))
            print(report.row(results[-1]), flush=True)
    if not results:
        parser.error(f"no case has {options.only!r} in its name")
    report.chart(results, chart)


if __name__ == "__main__":
    main()
