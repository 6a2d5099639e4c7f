"""Peak memory of each streaming dataset at ten times the data, and over a million batches.

    python -m benchmarks.memory --text corpus.txt

Each run has a process of its own. Pages of mapped files do not count: the system can drop them.
"""

import argparse
import itertools
import json
import multiprocessing
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor, wait
from pathlib import Path

import datasets
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import tensorflow as tf

import keras_collators as kc
from benchmarks.harness import Options, drain

MEGABYTE = 2**20
AT_MOST = 1.3


def _masked(dataset: tf.data.Dataset, tokenizer: kc.Tokenizer, **options: int) -> tf.data.Dataset:
    collator = kc.MaskedLMCollator(tokenizer, padding="max_length", max_length=512)
    return kc.data.collate(dataset, collator, seed=0, **options)


def _mapped_dataset(path: Path, tokenizer: kc.Tokenizer) -> tf.data.Dataset:
    source = datasets.Dataset.from_file(str(path))
    return _masked(kc.data.from_arrow(source, 64, shuffle=True), tokenizer)


def _parquet(path: Path, tokenizer: kc.Tokenizer) -> tf.data.Dataset:
    return _masked(kc.data.from_arrow(path, 64, shuffle=True), tokenizer)


def _pack(path: Path, tokenizer: kc.Tokenizer) -> tf.data.Dataset:
    collator = kc.PackingCollator(tokenizer, max_length=2048)
    return kc.data.pack(kc.data.from_arrow(path, 1000), collator, 8)


def _blocks(path: Path, tokenizer: kc.Tokenizer) -> tf.data.Dataset:
    return _masked(kc.data.text_blocks(path, tokenizer, 512), tokenizer, batch_size=64)


def _json_lines(path: Path, tokenizer: kc.Tokenizer) -> tf.data.Dataset:
    return kc.data.from_files(path, 1000, shuffle=True)


def _mixed_and_packed(path: Path, tokenizer: kc.Tokenizer) -> tf.data.Dataset:
    sources = [
        kc.data.from_files(path, 1000, shuffle=True, num_shards=2, shard_index=index)
        for index in range(2)
    ]
    mixed = kc.data.mix(sources, [3, 1], by="tokens", stop="all")
    return kc.data.pack(mixed, kc.PackingCollator(tokenizer, max_length=2048), 8)


PIPELINES: dict[str, tuple[str, Callable[..., tf.data.Dataset]]] = {
    "from_arrow, mapped Dataset": ("arrow", _mapped_dataset),
    "from_arrow, Parquet": ("parquet", _parquet),
    "from_files, JSONL": ("jsonl", _json_lines),
    "mix by tokens, packed": ("parquet", _mixed_and_packed),
    "pack": ("parquet", _pack),
    "text_blocks": ("txt", _blocks),
}


def _own_megabytes() -> float:
    memory = psutil.Process().memory_info()
    return (memory.rss - getattr(memory, "shared", 0)) / MEGABYTE


def _peak(name: str, path: Path, options: Options) -> float:
    dataset = PIPELINES[name][1](path, kc.Tokenizer.from_pretrained(options.tokenizer))
    peak = 0.0
    with ThreadPoolExecutor(1) as thread:
        reading = thread.submit(drain(dataset))
        while wait([reading], timeout=0.005).not_done:
            peak = max(peak, _own_megabytes())
    assert reading.result() > 0
    return peak


def _write(path: Path, lines: list[str], ids: tf.RaggedTensor, megabytes: int) -> None:
    """Repeats the text, or its ids, until there are `megabytes` of it before compression."""
    if path.suffix == ".jsonl":
        lines = [json.dumps({"messages": [{"role": "user", "content": line}]}) for line in lines]
    if path.suffix in (".txt", ".jsonl"):
        text = "\n".join([*lines, ""]).encode()
        with path.open("wb") as file:
            file.writelines(itertools.repeat(text, -(-megabytes * MEGABYTE // len(text))))
        return
    column = pa.ListArray.from_arrays(ids.row_splits.numpy().astype("int32"), ids.values.numpy())
    table = pa.table({"input_ids": column})
    open_writer = pq.ParquetWriter if path.suffix == ".parquet" else pa.ipc.new_stream
    with open_writer(str(path), table.schema) as writer:
        for _ in range(-(-megabytes * MEGABYTE // table.nbytes)):
            writer.write_table(table)


def _long_run(ids: tf.RaggedTensor, tokenizer: kc.Tokenizer, batches: int) -> Iterator[float]:
    """Memory after each tenth of one iterator's batches, of 8 x 64."""
    rows = tf.data.Dataset.from_tensor_slices(ids).batch(8, drop_remainder=True).cache().repeat()
    collator = kc.MaskedLMCollator(tokenizer, padding="max_length", max_length=64)
    masked = kc.data.collate(rows, collator, seed=0)
    # A filter reads every batch, where `shard` or `skip` might pass over them.
    tenths = masked.enumerate(1).filter(lambda count, batch: count % (batches // 10) == 0)
    for _ in tenths.take(10):
        yield _own_megabytes()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.memory", description=__doc__)
    parser.add_argument("--text", type=Path, help="a text a line (default: Python's own help)")
    parser.add_argument("--tokenizer", default=Options.tokenizer, help="a hub name or a folder")
    parser.add_argument("--only", default="", help="parts of case names, separated by commas")
    parser.add_argument("--megabytes", type=int, default=40, help="the smaller size of the data")
    parser.add_argument("--batches", type=int, default=1_000_000, help="of the long run")
    arguments = parser.parse_args(argv)
    options = Options(text=arguments.text, tokenizer=arguments.tokenizer, only=arguments.only)
    tokenizer = kc.Tokenizer.from_pretrained(options.tokenizer)
    lines = options.lines()
    ids = tokenizer(lines)["input_ids"]

    sizes = (arguments.megabytes, 10 * arguments.megabytes)
    print(f"| Pipeline | Peak on {sizes[0]} MB | Peak on {sizes[1]} MB | Ratio | Missed |")
    print("|---|--:|--:|--:|---|")
    fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1)
    with fresh, tempfile.TemporaryDirectory() as folder:
        for name in filter(options.wants, PIPELINES):
            path, peaks = Path(folder, f"data.{PIPELINES[name][0]}"), []
            for megabytes in sizes:
                _write(path, lines, ids, megabytes)
                peaks.append(fresh.submit(_peak, name, path, options).result())
            ratio = peaks[1] / peaks[0]
            missed = f"{AT_MOST}x" if ratio > AT_MOST else ""
            print(f"| {name} | {peaks[0]:.0f} MB | {peaks[1]:.0f} MB | {ratio:.2f}x | {missed} |")
    if options.wants("long run"):
        print(f"\nMB after each tenth of {arguments.batches:,} masked batches:", end="")
        for reading in _long_run(ids, tokenizer, arguments.batches):
            print(f" {reading:.0f}", end="", flush=True)
        print()


if __name__ == "__main__":
    main()
