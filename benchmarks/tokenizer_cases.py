"""Tokenizers beside the `tokenizers` library and KerasHub, on the same lines."""

import json
import math
from collections.abc import Iterator
from pathlib import Path

import tensorflow as tf
import tokenizers
from huggingface_hub import hf_hub_download

import keras_collators as kc
from benchmarks.harness import Case, Options, Run, flow

MODELS = {
    "WordPiece, BERT": "google-bert/bert-base-uncased",
    "BPE, GPT-2": "openai-community/gpt2",
    "SentencePiece, T5": "google-t5/t5-small",
}
CURRENT_MODELS = {
    "Split and BPE, SmolLM3 (Llama 3)": "HuggingFaceTB/SmolLM3-3B",
    "Split and BPE, Granite": "ibm-granite/granite-4.0-350m",
    "BPE, Whisper": "openai/whisper-tiny",
}
GRID_MODELS = {
    "WordPiece, multilingual BERT": "google-bert/bert-base-multilingual-cased",
    "BPE, SmolLM2": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "SentencePiece, XLM-R": "FacebookAI/xlm-roberta-base",
    "SentencePiece, ALBERT": "albert/albert-base-v2",
}
# A short text is repeated, so that a parallel map's head start counts for little.
PASS_TOKENS = 1_000_000


def cases(options: Options) -> Iterator[Case]:
    lines = options.lines()
    current = CURRENT_MODELS | {
        f"folder {folder.name}": str(folder) for folder in options.tokenizer_folders
    }
    for title, name in (MODELS | current | (GRID_MODELS if options.grid else {})).items():
        throughput, growth = f"Tokenizer: {title}", f"Long line: {title}"
        if not options.wants(throughput) and not options.wants(growth):
            continue
        ours = kc.Tokenizer.from_pretrained(name, add_special_tokens=False)
        path = Path(name, "tokenizer.json")
        path = path if path.exists() else Path(hf_hub_download(name, "tokenizer.json"))
        peer = tokenizers.Tokenizer.from_file(str(path))
        if options.wants(throughput):
            sizes = (64, 8, 512) if options.grid else (64, 512) if title in current else (64,)
            for batch_size in sizes:
                case = _throughput(throughput, ours, peer, lines, batch_size)
                if title in current:
                    case.at_least["encode_batch_fast"] = 2.0
                yield case
        if options.wants(growth) and options.grid:
            yield from _growth(growth, ours, peer, " ".join(lines))


def _throughput(
    title: str, ours: kc.Tokenizer, peer: tokenizers.Tokenizer, lines: list[str], batch_size: int
) -> Case:
    batches = [lines[start : start + batch_size] for start in range(0, len(lines), batch_size)]
    expected = _checked_ids(ours, peer, lines)
    tokens = sum(map(len, expected))
    peers = _encode_batch(peer, batches, tokens)
    at_least = {}
    if title.endswith("GPT-2"):
        keras_hub = _keras_hub(peer, lines, expected, batch_size)
        peers, at_least = peers | keras_hub, dict.fromkeys(keras_hub, 8.0)
    repeats = math.ceil(PASS_TOKENS / tokens)
    run = _by_token(_mapped(lines, batch_size, ours, repeats), tokens / len(batches))
    return Case(title, f"{batch_size} lines", "token", run, peers, at_least=at_least)


def _growth(
    title: str, ours: kc.Tokenizer, peer: tokenizers.Tokenizer, text: str
) -> Iterator[Case]:
    """Time is linear if a character costs the same in a line ten times as long."""
    for kind, source in (("prose", text), ("one word", "".join(filter(str.isalpha, text)))):
        for size in (10**4, 10**5, 10**6):
            line = (source * (size // len(source) + 1))[:size]
            if kind == "one word" and isinstance(peer.model, tokenizers.models.Unigram):
                _check_spelling(ours, peer, line)
            else:
                _checked_ids(ours, peer, [line])
            run = _called(ours, line)
            peers = _encode_batch(peer, [[line]], size)
            yield Case(title, f"{kind}, {size:,} characters", "character", run, peers)


def _checked_ids(ours: kc.Tokenizer, peer: tokenizers.Tokenizer, lines: list[str]) -> list:
    expected = [row.ids for row in peer.encode_batch(lines, add_special_tokens=False)]
    if ours(lines)["input_ids"].to_list() != expected:
        raise AssertionError("Our ids differ from those of tokenizers.")
    return expected


def _check_spelling(ours: kc.Tokenizer, peer: tokenizers.Tokenizer, word: str) -> None:
    """A unigram model may cut a huge word elsewhere, where two splits score almost the same."""
    found = ours([word])["input_ids"].to_list()[0]
    expected = peer.encode(word, add_special_tokens=False).ids
    if peer.decode(found) != peer.decode(expected) or abs(len(found) / len(expected) - 1) > 0.01:
        raise AssertionError("Our pieces spell another word than those of tokenizers.")


def _by_token(batches: tf.data.Dataset, tokens_per_batch: float) -> Run:
    timed = flow(batches)

    def run() -> tuple[float, int]:
        seconds, count = timed()
        return seconds, round(count * tokens_per_batch)

    return run


def _called(ours: kc.Tokenizer, line: str) -> Run:
    def run() -> int:
        ours([line])
        return len(line)

    return run


def _mapped(
    lines: list[str], batch_size: int, tokenizer: object, repeats: int = 1
) -> tf.data.Dataset:
    batches = tf.data.Dataset.from_tensor_slices(lines).batch(batch_size).cache().repeat(repeats)
    return batches.map(tokenizer, num_parallel_calls=tf.data.AUTOTUNE)


def _encode_batch(peer: tokenizers.Tokenizer, batches: list, units: int) -> dict[str, Run]:
    """Both use every core. The fast one leaves offsets out, and neither is asked for its ids."""

    def runner(method: str) -> Run:
        def run() -> int:
            for batch in batches:
                getattr(peer, method)(batch, add_special_tokens=False)
            return units

        return run

    return {method: runner(method) for method in ("encode_batch", "encode_batch_fast")}


def _keras_hub(
    peer: tokenizers.Tokenizer, lines: list[str], expected: list, batch_size: int
) -> dict[str, Run]:
    """It remembers every word, so a text that it has seen needs no merging at all."""
    import keras_hub

    model = json.loads(peer.to_str())["model"]
    merges = [" ".join(pair) for pair in model["merges"]]

    def fresh() -> tf.data.Dataset:
        tokenizer = keras_hub.tokenizers.BytePairTokenizer(model["vocab"], merges)
        return _mapped(lines, batch_size, tokenizer)

    dataset = fresh()
    found = [row for batch in dataset for row in batch.to_list()]
    # It gets some whitespace and some characters wrong.
    if sum(map(list.__eq__, found, expected)) < 0.9 * len(lines):
        raise AssertionError("KerasHub's ids differ from those of tokenizers on over 10% of lines.")
    tokens = sum(map(len, found)) / len(dataset)
    return {
        "KerasHub (new text)": lambda: _by_token(fresh(), tokens)(),
        "KerasHub (text seen before)": _by_token(dataset, tokens),
    }
