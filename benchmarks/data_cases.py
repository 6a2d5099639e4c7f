"""Whole pipelines: packing, chats to packed batches, and Arrow or a text file to masked batches."""

import importlib.util
import itertools
import json
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

import datasets
import gigatoken
import numpy as np
import pyarrow as pa
import tensorflow as tf
import transformers

import keras_collators as kc
from benchmarks.chat_training import read_conversations
from benchmarks.harness import Case, Options, drain, flow

BATCH_SIZE, WIDTH = 64, 512
PACKED_WIDTH, PACKED_ROWS = 2048, 8
_LEAST_PACKED_TOKENS = 50_000_000
_LEAST_ARROW_ROWS = 16_384
_LEAST_TEXT_BYTES = 10_000_000
_CHATS, _CHAT_MODEL = 18_000, "HuggingFaceTB/SmolLM2-135M-Instruct"
_STREAMED, _PREPARED, _LARGE = "chat file to batches", "prepare chats", "prepare many chats"
_CHAT_CASES = {_STREAMED: _CHATS, _PREPARED: _CHATS, _LARGE: 10 * _CHATS}
_TEXT_MODEL, _PREPARED_TEXT_BYTES = "openai-community/gpt2", 200_000_000
_TURNS = 8  # In a chat that is made from lines of text.


def cases(options: Options) -> Iterator[Case]:
    datasets.disable_progress_bars()
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.tokenizer)
    if options.wants("pack a dataset"):
        yield from _pack(options, tokenizer)
    for name, count in _CHAT_CASES.items():
        if options.wants(name) and (count == _CHATS or options.grid):
            with tempfile.TemporaryDirectory() as folder:
                yield _from_chats(options, Path(folder, "chats.jsonl"), name, count)
    if options.wants("prepare plain text"):
        with tempfile.TemporaryDirectory() as folder:
            yield _prepared_text(options, Path(folder))
    if options.wants("Arrow to masked batch"):
        yield _from_arrow(options, tokenizer)
    if options.wants("text file to masked batch"):
        with tempfile.TemporaryDirectory() as folder:
            yield _from_text(options, tokenizer, Path(folder, "corpus.txt"))


def _pack(options: Options, tokenizer: Any) -> Iterator[Case]:
    """Both start from one `datasets.Dataset`, and plan 1,000 documents at a time.

    TensorFlow sets a pipeline up anew for each pass, which weighs on a small file, so that is
    shown apart from many copies of it.
    """
    documents = [ids for ids in tokenizer(_documents(options))["input_ids"] if ids]
    source = _as_dataset(input_ids=documents)
    spec = kc.TokenizerSpec(len(tokenizer), pad_token_id=0)
    collator = kc.PackingCollator(spec, max_length=PACKED_WIDTH)

    def pack(data: datasets.Dataset) -> Any:
        return kc.data.pack(kc.data.from_arrow(data, 1000), collator, PACKED_ROWS)

    trl = _trl()
    theirs = trl and trl.pack_dataset(source, PACKED_WIDTH, "bfd_split")
    setting = f"{len(documents):,} documents into {_checked_fills(documents, pack(source), theirs)}"

    def case(copies: int, size: str, goal: float) -> Case:
        data = datasets.Dataset(pa.concat_tables([source.data.table] * copies).combine_chunks())

        def peer() -> int:
            trl.pack_dataset(data, PACKED_WIDTH, "bfd_split")
            return copies * tokens

        ours, peers = drain(pack(data), copies * tokens), {"TRL": peer} if trl else {}
        name = "pack a dataset"
        return Case(name, f"{setting}, {size}", "token", ours, peers, at_least={"TRL": goal})

    tokens = sum(map(len, documents))
    copies = -(-_LEAST_PACKED_TOKENS // tokens)
    yield case(copies, f"{copies:,} times over", 3)
    yield case(1, "once", 1)


def _from_chats(options: Options, path: Path, name: str, count: int) -> Case:
    """Each round starts from the files alone: it loads the tokenizer, and keeps no cache or trace.

    The peer stops at packed rows, and makes no loss mask, as this template marks no replies.
    """
    reference = transformers.AutoTokenizer.from_pretrained(_CHAT_MODEL)
    distinct = _chats(options)[:_CHATS]
    expected = reference.apply_chat_template(distinct, return_dict=False)
    # We would give a longer chat overlapping parts, and TRL would not, so the rows would differ.
    distinct = [c for c, ids in zip(distinct, expected, strict=True) if len(ids) <= PACKED_WIDTH]
    expected = [ids for ids in expected if len(ids) <= PACKED_WIDTH]
    chats = itertools.islice(itertools.cycle(distinct), count)
    path.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    folder = path.parent / "tokenizer"
    reference.save_pretrained(folder)
    trl = _trl()

    def our_batches() -> tf.data.Dataset:
        tokenizer = kc.Tokenizer.from_pretrained(folder)
        if name != _STREAMED:
            target = tempfile.mkdtemp(dir=path.parent)
            store = kc.data.prepare(
                path, kc.ChatTokenizer(tokenizer), folder=target, progress=False
            )
            return store.packed(PACKED_WIDTH, PACKED_ROWS)
        examples = kc.data.collate(kc.data.from_files(path, 1000), kc.ChatTokenizer(tokenizer))
        collator = kc.PackingCollator(tokenizer, max_length=PACKED_WIDTH)
        return kc.data.pack(examples, collator, PACKED_ROWS)

    def their_rows() -> datasets.Dataset:
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)

        def tokenize(messages: list) -> dict[str, list[list[int]]]:
            return {"input_ids": tokenizer.apply_chat_template(messages, return_dict=False)}

        source = datasets.Dataset.from_json(str(path), cache_dir=tempfile.mkdtemp(dir=path.parent))
        ids = source.map(
            tokenize, input_columns="messages", batched=True, remove_columns="messages"
        )
        return trl.pack_dataset(ids, PACKED_WIDTH, "bfd_split")

    def their_pass() -> int:
        their_rows()
        return count

    documents = list(itertools.islice(itertools.cycle(expected), count))
    fills = _checked_fills(
        documents, our_batches(), their_rows() if trl and name != _LARGE else None
    )
    peer = "datasets + transformers + TRL"
    return Case(
        name,
        f"{count:,} chats into {fills}, with start-up",
        "chat",
        lambda: drain(our_batches(), count)(),
        {peer: their_pass} if trl else {},
        at_least={peer: 6 if name == _LARGE else 3} if name != _STREAMED else {},
    )


def _prepared_text(options: Options, folder: Path) -> Case:
    """Both load the tokenizer and read the file. Only we check the rows, and write a store."""
    path, lines = folder / "texts.jsonl", itertools.cycle(options.lines())
    with path.open("w", encoding="utf-8") as file:
        while file.tell() < (_PREPARED_TEXT_BYTES if options.text else 100_000):
            print(json.dumps({"text": "\n".join(itertools.islice(lines, _TURNS))}), file=file)
    transformers.AutoTokenizer.from_pretrained(_TEXT_MODEL).save_pretrained(folder / "tokenizer")

    def our_store() -> kc.data.TokenStore:
        shutil.rmtree(folder / "store", ignore_errors=True)
        tokenizer = kc.Tokenizer.from_pretrained(folder / "tokenizer", add_eos_token=False)
        return kc.data.prepare(path, tokenizer, folder=folder / "store", progress=False)

    def their_ids() -> np.ndarray:
        peer = gigatoken.Tokenizer(folder / "tokenizer" / "tokenizer.json")
        return np.asarray(peer.encode_files(gigatoken.JsonlFileSource([path])).layout.content.data)

    our_store()
    if not np.array_equal(np.fromfile(folder / "store" / "input_ids.bin", np.uint16), their_ids()):
        raise AssertionError("prepare and gigatoken give other ids.")
    return Case(
        "prepare plain text",
        f"{path.stat().st_size / 1e6:,.0f} MB of JSON Lines, GPT-2",
        "token",
        lambda: our_store().num_tokens,
        {"gigatoken": lambda: len(their_ids())},
        at_least={"gigatoken": round(1 / 1.5, 2)},
    )


def _trl() -> ModuleType | None:
    if importlib.util.find_spec("trl"):
        return importlib.import_module("trl.data_utils")
    print("Packing has no peer here. Add one: pip install --no-deps trl", file=sys.stderr)
    return None


def _chats(options: Options) -> list[list[dict[str, str]]]:
    if options.chats:
        return read_conversations(options.chats)
    lines, roles = options.lines(), ("user", "assistant")
    messages = [{"role": roles[at % 2], "content": line} for at, line in enumerate(lines)]
    return [messages[start : start + _TURNS] for start in range(0, len(lines), _TURNS)]


def _documents(options: Options) -> list[str]:
    """Each JSON line's texts, joined. Its `id` and `name` are no part of the document."""

    def texts(value: Any) -> list[str]:
        if isinstance(value, dict):
            value = [part for key, part in value.items() if key not in ("id", "name")]
        if isinstance(value, list):
            return [text for part in value for text in texts(part)]
        return [value] if isinstance(value, str) else []

    if options.documents is None:
        return options.lines()
    with options.documents.open(encoding="utf-8-sig") as lines:
        return ["\n".join(texts(json.loads(line))) for line in lines if line.strip()]


def _checked_fills(
    documents: list[list[int]], ours: tf.data.Dataset, theirs: datasets.Dataset | None
) -> str:
    """How full our rows and TRL's are, if both hold exactly the documents, split at the width."""
    pieces = sorted(
        ids[start : start + PACKED_WIDTH]
        for ids in documents
        for start in range(0, len(ids), PACKED_WIDTH)
    )

    def fill(rows: Iterable[tuple[Any, Any]]) -> float:
        split = [np.split(ids, np.cumsum(lengths)[:-1]) for ids, lengths in rows]
        assert sorted(piece.tolist() for row in split for piece in row) == pieces
        return sum(map(len, pieces)) / (len(split) * PACKED_WIDTH)

    our_fill = fill(
        (ids[numbers > 0], np.bincount(numbers)[1:])
        for batch in ours.as_numpy_iterator()
        for ids, numbers in zip(batch["input_ids"], batch["document_ids"], strict=True)
        if numbers.any()
    )
    shown = f"{PACKED_WIDTH:,}, {our_fill:.1%} full"
    if theirs is None:
        return shown
    rows = theirs.to_dict()
    return f"{shown} (TRL {fill(zip(rows['input_ids'], rows['seq_lengths'], strict=True)):.1%})"


def _from_arrow(options: Options, tokenizer: Any) -> Case:
    lines = options.lines()
    lines *= -(-_LEAST_ARROW_ROWS // len(lines))
    encoded = tokenizer(lines, truncation=True, max_length=WIDTH, return_special_tokens_mask=True)
    rows = encoded["input_ids"]
    source = _as_dataset(input_ids=rows, special_tokens_mask=encoded["special_tokens_mask"])

    batches = kc.data.from_arrow(source, BATCH_SIZE, columns=["input_ids"], shuffle=True, seed=0)
    ours = kc.data.collate(batches, _our_collator(tokenizer), seed=0)
    theirs = source.to_tf_dataset(
        batch_size=BATCH_SIZE, shuffle=True, collate_fn=_their_collator(tokenizer)
    )
    for dataset in (ours, theirs):
        _check_masked(dataset.as_numpy_iterator(), rows, tokenizer)
    peer = "to_tf_dataset"
    setting = f"{BATCH_SIZE} x {WIDTH}, fixed, shuffled"
    return Case(
        "Arrow to masked batch",
        setting,
        "batch",
        flow(ours),
        {peer: flow(theirs)},
        at_least={peer: 10},
    )


def _from_text(options: Options, tokenizer: Any, path: Path) -> Case:
    """A line an example. The peer tokenizes 1,024 lines a call, on all cores."""
    lines = options.lines()
    lines *= -(-_LEAST_TEXT_BYTES // sum(map(len, lines)))
    path.write_text("\n".join(lines), encoding="utf-8")

    in_graph = kc.Tokenizer.from_pretrained(options.tokenizer, max_length=WIDTH)
    examples = kc.data.text_lines(path, in_graph)
    ours = kc.data.collate(examples, _our_collator(tokenizer), BATCH_SIZE, seed=0)

    rows = tokenizer(lines, truncation=True, max_length=WIDTH)["input_ids"]
    backend, collator = tokenizer.backend_tokenizer, _their_collator(tokenizer)
    backend.enable_truncation(WIDTH)

    def their_batches() -> Iterator[Any]:
        with path.open(encoding="utf-8") as file:
            texts = filter(None, map(str.strip, file))
            while encoded := backend.encode_batch_fast(list(itertools.islice(texts, 1024))):
                for start in range(0, len(encoded), BATCH_SIZE):
                    yield collator(
                        [
                            {"input_ids": row.ids, "special_tokens_mask": row.special_tokens_mask}
                            for row in encoded[start : start + BATCH_SIZE]
                        ]
                    )

    for batches in (ours.as_numpy_iterator(), their_batches()):
        _check_masked(batches, rows, tokenizer)
    peer = "tokenizers + transformers"
    return Case(
        "text file to masked batch",
        f"{BATCH_SIZE} x {WIDTH}, fixed",
        "batch",
        drain(ours),
        {peer: lambda: sum(1 for _ in their_batches())},
        at_least={peer: 2},
    )


def _as_dataset(**columns: list[list[int]]) -> datasets.Dataset:
    """With the types in which `Dataset.map` stores a tokenizer's output."""
    kinds = {name: "int32" if name == "input_ids" else "int8" for name in columns}
    features = {name: datasets.List(datasets.Value(kind)) for name, kind in kinds.items()}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def _our_collator(tokenizer: Any) -> Any:
    return kc.MaskedLMCollator(tokenizer, padding="max_length", max_length=WIDTH)


def _their_collator(tokenizer: Any) -> Any:
    return transformers.DataCollatorForLanguageModeling(
        tokenizer, pad_to_multiple_of=WIDTH, return_tensors="np"
    )


def _check_masked(batches: Iterable[Any], rows: list[list[int]], tokenizer: Any) -> None:
    """Undoing the masks gives `rows`, in any order, and 15% of their tokens were picked."""
    restored, picked = [], 0
    for batch in batches:
        assert batch["input_ids"].shape[1] == WIDTH
        is_picked = batch["labels"] != -100
        picked += is_picked.sum()
        ids = np.where(is_picked, batch["labels"], batch["input_ids"])
        restored += [
            row[mask > 0].tolist() for row, mask in zip(ids, batch["attention_mask"], strict=True)
        ]
    assert sorted(restored) == sorted(rows)
    ordinary = np.isin(np.concatenate(rows), tokenizer.all_special_ids, invert=True).sum()
    assert abs(picked / ordinary - 0.15) < 0.005
