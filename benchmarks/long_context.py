"""Time and peak memory of every layer with linear output, at two widths, with and without XLA.

    python -m benchmarks.long_context

Plain kernels get ragged ids, as in tf.data, and XLA dense ones, as in a compiled step. Memory is
the most that TensorFlow's allocator holds during a call, beyond the inputs. It may round a block
up to twice its size, and doesn't hold the characters of strings.
"""

import os

# The default allocator keeps no statistics, and TensorFlow reads this when it starts.
os.environ["TF_CPU_ALLOCATOR_USE_BFC"] = "true"

import argparse
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import tensorflow as tf

import keras_collators as kc
from benchmarks.harness import Options
from keras_collators.inspection import setups
from keras_collators.inspection.samples import SEED, Sample
from keras_collators.ops import compilation

# Linear growth with this much to spare, for caches and rounding. Quadratic growth needs twice this.
SLACK = 2
CHATML = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\n' + m.content + '<|im_end|>\n' }}"
    "{% endfor %}"
)
CPU = "CPU:0"

Call = Callable[[], Any]


class Cost(NamedTuple):
    seconds: float
    megabytes: float


def measure(call: Call, calls: int, clock: Callable[[], float]) -> Cost:
    """The fastest of some calls after the first, which traces and compiles."""
    call()
    tf.config.experimental.reset_memory_stats(CPU)
    before, seconds = tf.config.experimental.get_memory_info(CPU)["current"], []
    for _ in range(calls):
        start = clock()
        call()
        seconds.append(clock() - start)
    peak = tf.config.experimental.get_memory_info(CPU)["peak"]
    return Cost(min(seconds), (peak - before) / 2**20)


def on_ids(samples: list[Sample], only: str) -> Iterator[tuple[str, str, list[Call]]]:
    def call(setup: Any, sample: Sample, xla: bool) -> Call:
        batch = setup.dense_features(sample.pad_id) if xla else dict(setup.features)
        inputs = batch, tf.constant(SEED)
        with compilation.without_xla():
            traced = setup.function(xla).get_concrete_function(*inputs)
        return lambda: traced(*inputs)

    small = Sample.random(1, 16)
    for name in setups.named(only):
        if not setups.SETUPS[name](small).square:
            pairs = [(setups.SETUPS[name](sample), sample) for sample in samples]
            for mode, xla in (("plain", False), ("XLA", True)):
                yield name, mode, [call(*pair, xla) for pair in pairs]


def on_text(widths: list[int], options: Options) -> Iterator[tuple[str, str, list[Call]]]:
    """The layers on strings, which can't compile, on one text of about each width in tokens."""
    every = ("tokenizer", "detokenizer", "chat_tokenizer", "fill_in_the_middle", "answer_extractor")
    names = list(filter(options.wants, every))
    if not names:
        return
    tokenizer, prose = kc.Tokenizer.from_pretrained(options.tokenizer), " ".join(options.lines())
    per_token = 20_000 / int(tf.size(tokenizer.encode([prose[:20_000]])))
    texts = ["".join(itertools.islice(itertools.cycle(prose), int(w * per_token))) for w in widths]

    def chat(text: str) -> dict[str, Any]:
        turns = [text[start : start + 500] for start in range(0, len(text), 500)]
        roles = [("user", "assistant")[index % 2] for index in range(len(turns))]
        fields = {"role": [roles], "content": [turns]}
        return {"messages": {name: tf.ragged.constant(field) for name, field in fields.items()}}

    def scored(text: str) -> dict[str, Any]:
        ids = tokenizer.encode([text]).to_tensor()
        ends = tf.range(1, ids.shape[1] + 1)[tf.newaxis]
        logits = dict.fromkeys(("start_logits", "end_logits"), tf.cast(ids, tf.float32))
        masks = dict.fromkeys(("attention_mask", "context_mask"), tf.ones_like(ids))
        offsets = tf.stack([ends - 1, ends], axis=2)
        return {"context": tf.constant([text]), "offset_mapping": offsets, **logits, **masks}

    sentinels = {"prefix_token_id": 3, "suffix_token_id": 4, "middle_token_id": 5}
    cases: dict[str, Callable[[], tuple[Any, Callable[[str], Any]]]] = {
        "tokenizer": lambda: (tokenizer, lambda text: tf.constant([text])),
        "detokenizer": lambda: (kc.Detokenizer(tokenizer), lambda text: tokenizer.encode([text])),
        "chat_tokenizer": lambda: (kc.ChatTokenizer(tokenizer, chat_template=CHATML), chat),
        "fill_in_the_middle": lambda: (
            kc.FillInTheMiddle(tokenizer, rate=1, seed=0, **sentinels),
            lambda text: tf.constant([text]),
        ),
        "answer_extractor": lambda: (kc.AnswerExtractor(), scored),
    }
    for name in names:
        layer, make_input = cases[name]()
        function = tf.function(lambda inputs, layer=layer: layer(inputs), autograph=False)
        yield name, "plain", [functools.partial(function, make_input(text)) for text in texts]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_context", description=__doc__)
    parser.add_argument("--widths", type=int, nargs=2, default=[32_768, 131_072])
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--calls", type=int, default=7)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--only", default="", help="parts of names, separated by commas")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine")
    arguments = parser.parse_args(argv)
    narrow, wide = arguments.widths
    clock = time.process_time if arguments.cpu_time else time.perf_counter
    samples = [Sample.random(arguments.batch_size, width) for width in arguments.widths]
    options = Options(tokenizer=arguments.tokenizer, only=arguments.only)

    sizes = f"{narrow:,} | {wide:,} | Ratio"
    print(f"| Layer | Kernels | Time: {sizes} | Peak memory: {sizes} | Missed |")
    print("|---|---|" + "--:|" * 6 + "---|")
    cases = itertools.chain(on_ids(samples, arguments.only), on_text(arguments.widths, options))
    for name, mode, calls in cases:
        small, large = (measure(call, arguments.calls, clock) for call in calls)
        slower, larger = (b / a for a, b in zip(small, large, strict=True))
        ratios = {"time": slower, "memory": larger}
        missed = [what for what, ratio in ratios.items() if ratio > SLACK * wide / narrow]
        print(
            f"| {name} | {mode} | {small.seconds * 1e3:.2f} ms | {large.seconds * 1e3:.2f} ms | "
            f"{slower:.1f}x | {small.megabytes:.1f} MB | {large.megabytes:.1f} MB | "
            f"{larger:.1f}x | {', '.join(missed)} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
