"""The denoisers, question answering, speech, several texts and the ways back. None has a peer."""

import itertools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

import keras_collators as kc
from benchmarks import graph_peers
from benchmarks.harness import Case, Options, flow
from benchmarks.layer_cases import Bench, denoiser, without_peer
from benchmarks.workload import Example, Shape, Workload, hugging_face_tokenizer

_BATCHES = 100
_CLASSES = 9


def prefix_lm(bench: Bench) -> dict[str, Any]:
    return denoiser(bench, kc.PrefixLMCollator)


def denoisers(bench: Bench) -> dict[str, Any]:
    options = {"mode_token_ids": {"R": 1, "S": 2, "X": 3}}
    last = bench.spec.vocab_size - 1
    return denoiser(bench, kc.MixtureOfDenoisersCollator, sentinel_start_id=last, **options)


def infilling(bench: Bench) -> dict[str, Any]:
    stop = bench.tokenizer.convert_tokens_to_ids(".")
    return denoiser(bench, kc.TextInfillingCollator, sentence_end_ids=[stop])


def _with_answers(batch: dict[str, Any]) -> dict[str, Any]:
    """Makes each token one character, and the third the answer."""
    ids = batch["input_ids"]
    places = tf.ragged.range(tf.cast(ids.row_lengths(), tf.int32)).values
    starts = tf.fill([ids.nrows()], 2)
    return {
        "input_ids": ids,
        "sequence_ids": tf.ones_like(ids),
        "offset_mapping": ids.with_values(tf.stack([places, places + 1], axis=1)),
        "answer_start": starts,
        "answer_end": starts + 1,
    }


def _changed(work: Workload, change: Any) -> Workload:
    work.dataset = work.dataset.map(change).cache()
    for _ in work.dataset:
        pass
    return work


def question_answering(bench: Bench) -> dict[str, Any]:
    work = _changed(bench.workload(cost=4), _with_answers)
    floor = graph_peers.floor(bench.shape, *["input_ids"] * 4, masks=2)
    return without_peer(work, bench.layer(kc.QuestionAnsweringCollator), floor)


def speech(bench: Bench) -> dict[str, Any]:
    def example(row: list[int], following: list[int]) -> Example:
        return {"input_values": list(map(float, following)), "labels": row}

    start, width = bench.spec.bos_token_id, bench.shape.width
    layer = bench.layer(kc.Seq2SeqCollator, decoder_start_token_id=start, max_frames=width)
    floor = graph_peers.floor(bench.shape, *["labels"] * 3, masks=2)
    return without_peer(bench.workload(example, cost=4), layer, floor)


def text_columns(bench: Bench) -> dict[str, Any]:
    work = bench.workload(lambda a, b: {"query_input_ids": a, "positive_input_ids": b}, cost=2)
    floor = graph_peers.floor(bench.shape, "query_input_ids", "positive_input_ids", masks=2)
    return without_peer(work, bench.layer(kc.TextColumnsCollator), floor)


def _repeated(batch: Any, function: Any) -> Any:
    dataset = tf.data.Dataset.from_tensors(batch).repeat(_BATCHES)
    return flow(dataset.map(function, num_parallel_calls=tf.data.AUTOTUNE).prefetch(2))


def _on_one_batch(batch: Any, layer: Any, floor: Any) -> dict[str, Any]:
    return {"ours": _repeated(batch, layer), "peers": {}, "floor": _repeated(batch, floor)}


def _windows(bench: Bench) -> dict[str, Any]:
    rows = _with_answers(next(iter(bench.workload().dataset)))
    return bench.layer(kc.QuestionAnsweringCollator)(rows)


def best_answers(bench: Bench) -> dict[str, Any]:
    """The floor is the two argmaxes that ignore every constraint."""
    batch, names = _windows(bench), ("start_logits", "end_logits")
    batch |= {name: tf.random.normal(batch["input_ids"].shape) for name in names}
    return _on_one_batch(batch, kc.AnswerExtractor(), lambda b: [tf.argmax(b[n], 1) for n in names])


def tokens_to_words(bench: Bench) -> dict[str, Any]:
    starts = _windows(bench)["offset_mapping"][..., 1] - 1
    batch = {"word_ids": starts // 2, "logits": tf.random.normal([*starts.shape, _CLASSES])}
    return _on_one_batch(
        batch, kc.TokensToWords(), lambda b: tf.argmax(tf.nn.softmax(b["logits"]), 2)
    )


def fill_in_the_middle(bench: Bench) -> dict[str, Any]:
    """The floor only tokenizes."""
    tokenizer = kc.Tokenizer.from_pretrained(bench.options.tokenizer)
    layer = kc.FillInTheMiddle(tokenizer, prefix_token_id=1, suffix_token_id=2, middle_token_id=3)
    lines = itertools.islice(itertools.cycle(bench.options.lines()), bench.shape.batch_size)
    return _on_one_batch(tf.constant(list(lines)), layer, tokenizer)


BUILDERS = {
    "Prefix LM": prefix_lm,
    "Mixture of denoisers": denoisers,
    "Text infilling": infilling,
    "Question answering": question_answering,
    "Speech": speech,
    "Text columns": text_columns,
    "Best answers": best_answers,
    "Tokens to words": tokens_to_words,
    "Fill in the middle": fill_in_the_middle,
}


def cases(options: Options) -> Iterator[Case]:
    tokenizer = hugging_face_tokenizer(options.tokenizer)
    bench = Bench(options, Shape(), tokenizer, kc.TokenizerSpec.from_tokenizer(tokenizer))
    for name, build in BUILDERS.items():
        if options.wants(name):
            yield Case(name, str(bench.shape), "batch", **build(bench))
