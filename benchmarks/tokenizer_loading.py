"""Times loading a tokenizer, up to its first ids, beside transformers' `AutoTokenizer`.

Each load has a new process and reads a local folder. Times are CPU seconds of all threads, and
start once the library is imported. Our first ids need no graph, but a `tf.data` pipeline does, so
the time to the first batch of one is taken too, in a process of its own.
"""

import argparse
import functools
import multiprocessing
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

MODELS = [
    "HuggingFaceTB/SmolLM3-3B",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "openai-community/gpt2",
    "google-bert/bert-base-uncased",
    "google-t5/t5-small",
    "FacebookAI/xlm-roberta-base",
]
TEXTS = ["How long until the first ids?", "A naïve café sells 12345 teas."]


class Load(NamedTuple):
    loaded: float
    first_ids: float
    ids: list[list[int]]


def ours(folder: str, in_pipeline: bool = False) -> Load:
    import tensorflow as tf

    from keras_collators import Tokenizer

    start = time.process_time()
    tokenizer = Tokenizer.from_pretrained(folder)
    loaded = time.process_time() - start
    if in_pipeline:
        batch = next(iter(tf.data.Dataset.from_tensors(TEXTS).map(tokenizer)))
    else:
        batch = tokenizer(TEXTS)
    ids = batch["input_ids"].to_list()
    return Load(loaded, time.process_time() - start, ids)


def auto_tokenizer(folder: str) -> Load:
    from transformers import AutoConfig, AutoTokenizer

    # Reading a config.json imports the model's code, which must not count.
    if Path(folder, "config.json").is_file():
        AutoConfig.from_pretrained(folder)
    start = time.process_time()
    tokenizer = AutoTokenizer.from_pretrained(folder)
    loaded = time.process_time() - start
    ids = tokenizer(TEXTS)["input_ids"]
    return Load(loaded, time.process_time() - start, ids)


def in_new_process(load: Callable[[str], Load], folder: str) -> Load:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(load, [folder])


def main(argv: list[str] | None = None) -> None:
    from keras_collators.tokenizers.loading import pretrained

    parser = argparse.ArgumentParser(prog=f"python -m {__spec__.name}", description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS, help="hub names or folders")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args(argv)
    print("| Tokenizer | Loaded | First ids | In a pipeline | `AutoTokenizer` | Time over its |")
    print("|---|--:|--:|--:|--:|--:|")
    loads = (ours, functools.partial(ours, in_pipeline=True), auto_tokenizer)
    for model in arguments.models:
        folder = str(pretrained.find(model, None, None, None, None, False).parent)
        times = []
        for _ in range(arguments.rounds):
            own, mapped, peer = (in_new_process(load, folder) for load in loads)
            if not own.ids == mapped.ids == peer.ids:
                raise AssertionError(f"Our ids for {model} differ from those of transformers.")
            times.append((own.loaded, own.first_ids, mapped.first_ids, peer.first_ids))
        usual = [statistics.median(column) for column in zip(*times, strict=True)]
        ratios = ", ".join(f"{seconds / usual[-1]:.1f}x" for seconds in usual[1:3])
        cells = [model, *(f"{seconds:.2f} s" for seconds in usual), ratios]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
