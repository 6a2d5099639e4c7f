"""Other tokenizers, each by its fastest route on every core, checked against the same ids."""

import json
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import gigatoken
import sentencepiece
import tensorflow as tf
import tiktoken
import tiktoken_ext.openai_public
import tokenizers

from benchmarks.harness import Run, flow
from keras_collators.tokenizers.text.byte_letters import bytes_of

THREADS = os.cpu_count() or 1


class Batches:
    """Texts in batches, the ids that they must give, and how many units of work they are."""

    def __init__(self, texts: list[str], size: int, ids: list[list[int]], units: int) -> None:
        self.texts, self.size, self.ids, self.units = texts, size, ids, units
        self.lists = [texts[start : start + size] for start in range(0, len(texts), size)]

    def check(self, name: str, ids: list[list[int]]) -> None:
        if ids != self.ids:
            raise AssertionError(f"The ids of {name} differ from those of the reference.")

    def looped(self, encode: Callable[[list[str]], object]) -> Run:
        def run() -> int:
            for batch in self.lists:
                encode(batch)
            return self.units

        return run

    def mapped(self, tokenizer: object, repeats: int = 1) -> Run:
        batches = tf.data.Dataset.from_tensor_slices(self.texts).batch(self.size).cache()
        timed = flow(batches.repeat(repeats).map(tokenizer, num_parallel_calls=tf.data.AUTOTUNE))

        def run() -> tuple[float, int]:
            seconds, count = timed()
            return seconds, round(count * self.units / len(self.lists))

        return run


def hugging_face(peer: tokenizers.Tokenizer, batches: Batches) -> dict[str, Run]:
    """The quicker of its two methods, which leaves offsets out. It isn't asked for its ids."""
    run = batches.looped(lambda batch: peer.encode_batch_fast(batch, add_special_tokens=False))
    return {"encode_batch_fast": run}


def sentence_piece(peer: sentencepiece.SentencePieceProcessor, batches: Batches) -> dict[str, Run]:
    return {"sentencepiece": batches.looped(lambda batch: peer.encode(batch, num_threads=THREADS))}


def tik_token(peer: tokenizers.Tokenizer, batches: Batches) -> dict[str, Run]:
    """Its own batch method makes a task of each text. A share for each thread is twice as fast."""
    definition = json.loads(peer.to_str())
    split = definition["pre_tokenizer"].get("pretokenizers")
    encoding = tiktoken.Encoding(
        "peer",
        pat_str=split[0]["pattern"]["Regex"] if split else tiktoken_ext.openai_public.r50k_pat_str,
        mergeable_ranks={bytes_of(piece): i for piece, i in definition["model"]["vocab"].items()},
        special_tokens={},
    )
    pool = ThreadPoolExecutor(THREADS)

    def encode(texts: list[str]) -> list[list[int]]:
        return [encoding.encode_ordinary(text) for text in texts]

    def shared(batch: list[str]) -> object:
        return list(pool.map(encode, [batch[thread::THREADS] for thread in range(THREADS)]))

    batches.check("tiktoken", encode(batches.texts))
    if batches.size == 1:
        return {"tiktoken": batches.looped(encode)}
    own = batches.looped(lambda batch: encoding.encode_ordinary_batch(batch, num_threads=THREADS))
    return {"tiktoken": batches.looped(shared), "tiktoken (its batch method)": own}


def giga_token(path: Path, batches: Batches) -> dict[str, Run]:
    """It remembers words. For new text it is loaded anew and given one batch, neither timed."""
    load = gigatoken.Tokenizer if path.suffix == ".json" else gigatoken.Tokenizer.from_sentencepiece
    seen = load(path)
    batches.check("gigatoken", seen.encode_batch_list(batches.texts))

    def new_text() -> tuple[float, int]:
        peer = load(path)
        peer.encode_batch(["Ready? " * 100] * batches.size)
        start = time.perf_counter()
        units = batches.looped(peer.encode_batch)()
        return time.perf_counter() - start, units

    return {"gigatoken (seen text)": batches.looped(seen.encode_batch), "gigatoken": new_text}


def keras_hub(peer: tokenizers.Tokenizer, batches: Batches) -> dict[str, Run]:
    """It remembers words, so a text that it has seen needs no merging at all."""
    from keras_hub.tokenizers import BytePairTokenizer

    model = json.loads(peer.to_str())["model"]
    merges = [" ".join(pair) for pair in model["merges"]]
    seen = BytePairTokenizer(model["vocab"], merges)
    # Through a map, as it is timed: an eager call takes another route.
    found = tf.data.Dataset.from_tensors(batches.texts).map(seen).get_single_element().to_list()
    # It gets some whitespace and some characters wrong.
    if sum(map(list.__eq__, found, batches.ids)) < 0.9 * len(found):
        raise AssertionError("KerasHub's ids differ from the reference's on over 10% of lines.")
    return {
        "KerasHub (seen text)": batches.mapped(seen),
        "KerasHub": lambda: batches.mapped(BytePairTokenizer(model["vocab"], merges))(),
    }
