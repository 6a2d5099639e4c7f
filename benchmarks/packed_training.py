"""Real tokens trained per second by a causal LM on packed rows, against padded ones.

Every pipeline covers the same documents. A train step is timed for each batch shape that occurs,
after its compilation, and an epoch's time is the sum over its batches.

    python benchmarks/packed_training.py --data gsm8k.jsonl --pretrained distilbert/distilgpt2
"""

import argparse
import collections
import json
import re
import time
from pathlib import Path
from pydoc_data.topics import topics

import keras
import keras_nlp
import tensorflow as tf

import keras_collators as kc


def read_documents(path: Path | None) -> list[str]:
    if path is None:
        return [text for text in "\n\n".join(topics.values()).split("\n\n") if text.strip()]
    with path.open(encoding="utf-8-sig") as file:
        lines = [line for line in file if line.strip()]
    if path.suffix != ".jsonl":
        return lines
    records = (keras.tree.flatten(json.loads(line)) for line in lines)
    return ["\n".join(value for value in record if isinstance(value, str)) for record in records]


def measure(model: keras.Model, batches: tf.data.Dataset, repeats: int) -> tuple[float, float]:
    """Returns the share of real tokens, and real tokens per second."""
    fit_format, samples, counts = kc.FitFormat.for_model(model), {}, collections.Counter()
    tokens = positions = seconds = 0
    for batch in batches.as_numpy_iterator():
        samples[batch["input_ids"].shape] = batch
        counts[batch["input_ids"].shape] += 1
        tokens += batch["attention_mask"].sum()
        positions += batch["input_ids"].size
    for shape, batch in samples.items():
        data, times = fit_format(batch), []
        for _ in range(1 + repeats):
            start = time.perf_counter()
            model.train_on_batch(*data)
            times.append(time.perf_counter() - start)
        seconds += counts[shape] * min(times[1:])
    return tokens / positions, tokens / seconds


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, help="text or JSON lines, a document each")
    parser.add_argument("--pretrained", help="a hub name (default: a small random GPT-2)")
    parser.add_argument("--lora", type=int, help="train adapters of this rank only")
    parser.add_argument("--max-length", type=int, default=512)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--documents", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--no-buckets", action="store_true", help="spare their compilations")
    args = parser.parse_args(argv)
    width, size = args.max_length, args.batch_size

    documents = read_documents(args.data)[: args.documents]
    if args.pretrained:
        tokenizer = kc.Tokenizer.from_pretrained(args.pretrained)
        padded = keras_nlp.models.CausalLM.from_preset(f"hf://{args.pretrained}", preprocessor=None)
    else:
        words = collections.Counter(re.findall(r"\w+", " ".join(documents).lower()))
        specials = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
        tokenizer = kc.Tokenizer.from_vocabulary([*specials, *dict(words.most_common(4091))])
        backbone = keras_nlp.models.GPT2Backbone(4096, 2, 4, 256, 1024, max_sequence_length=width)
        padded = keras_nlp.models.GPT2CausalLM(backbone)
    spec = kc.TokenizerSpec(tokenizer.spec.vocab_size, pad_token_id=0)
    ids = tokenizer.encode(documents)[:, :width]
    examples = tf.data.Dataset.from_tensor_slices({"input_ids": ids})

    if args.lora:
        padded.backbone.enable_lora(args.lora)
    packed = kc.PackedCausalLM(padded)
    for model in (padded, packed):
        model.compile(keras.optimizers.SGD(1e-5), kc.MaskedCrossentropy(), jit_compile=True)

    fixed = kc.CausalLMCollator(spec, padding="max_length", max_length=width)
    runs = {"padded": (padded, kc.data.collate(examples, fixed, size, drop_remainder=True))}
    if not args.no_buckets:
        step = width // 4
        runs["4 length buckets"] = (
            padded,
            kc.data.collate(
                examples,
                kc.CausalLMCollator(spec, pad_to_multiple_of=step),
                size,
                bucket_boundaries=[step, 2 * step, 3 * step],
                drop_remainder=True,
            ),
        )
    runs["packed"] = (
        packed,
        kc.data.pack(examples, kc.PackingCollator(spec, max_length=width), size),
    )

    print(f"{len(documents)} documents, {len(ids.values) / len(documents):.0f} tokens on average")
    speeds = {}
    for name, (model, batches) in runs.items():
        fill, speeds[name] = measure(model, batches, args.repeats)
        print(f"{name:18}{fill:7.1%} real{speeds[name]:10,.0f} real tokens/s", flush=True)
    for name in list(speeds)[:-1]:
        print(f"packed against {name}: {speeds['packed'] / speeds[name]:.2f}x")


if __name__ == "__main__":
    main()
