"""Tunes a chat model with LoRA: held-out loss before and after, and packed against padded rows.

The file is JSON lines of `messages`, or of `turns` with a `speaker` and a `text`, in which the
first speaker is the user. Both pipelines have the same shape of batch. The speed of each is its
mean number of real tokens in a batch, over all training conversations, divided by the median time
of its train steps after the first, which compiles.

    python benchmarks/chat_training.py chats.jsonl
"""

import argparse
import json
import statistics
import time
from pathlib import Path
from typing import Any

import keras
import keras_hub
import tensorflow as tf

import keras_collators as kc


def read_conversations(path: Path) -> list[list[dict[str, str]]]:
    def messages(record: dict[str, Any]) -> list[dict[str, str]]:
        if "messages" in record:
            return record["messages"]
        user = record["turns"][0]["speaker"]
        return [
            {"role": "user" if turn["speaker"] == user else "assistant", "content": turn["text"]}
            for turn in record["turns"]
        ]

    with path.open(encoding="utf-8-sig") as file:
        return [messages(json.loads(line)) for line in file if line.strip()]


def train(model: keras.Model, batches: tf.data.Dataset, steps: int) -> tuple[float, float]:
    """Returns the share of real tokens, and real tokens per second."""
    masks = [batch["attention_mask"] for batch in batches.as_numpy_iterator()]
    times = []
    for data in batches.take(steps).map(kc.FitFormat.for_model(model)):
        start = time.perf_counter()
        model.train_on_batch(*data)
        times.append(time.perf_counter() - start)
    tokens = statistics.mean(int(mask.sum()) for mask in masks)
    return tokens / masks[0].size, tokens / statistics.median(times[1:])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--pretrained", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--max-length", type=int, default=768)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--held-out", type=int, default=12, help="conversations")
    parser.add_argument("--steps", type=int, default=20, help="on packed rows")
    parser.add_argument("--padded-steps", type=int, default=3)
    parser.add_argument("--lora-rank", type=int, default=8)
    parser.add_argument("--learning-rate", type=float, default=2e-3)
    parser.add_argument("--jit-compile", action="store_true")
    args = parser.parse_args(argv)
    if min(args.steps, args.padded_steps) < 2:
        parser.error("timing needs two steps or more")
    width, size = args.max_length, args.batch_size
    keras.utils.set_random_seed(0)

    tokenizer = kc.Tokenizer.from_pretrained(args.pretrained)
    features = kc.ChatTokenizer(tokenizer, max_length=width)(read_conversations(args.data))
    lengths = features["input_ids"].row_lengths().numpy()
    print(f"{len(lengths)} conversations of {lengths.mean():.0f} tokens on average, ", end="")
    print(f"of which {(lengths == width).sum()} reach the width of {width}")
    examples = tf.data.Dataset.from_tensor_slices(features)
    held_out, training = examples.take(args.held_out), examples.skip(args.held_out)

    backbone = keras_hub.models.Backbone.from_preset(f"hf://{args.pretrained}", dtype="float32")
    backbone.enable_lora(args.lora_rank)
    model = kc.PackedCausalLM(backbone)
    optimizer = keras.optimizers.Adam(args.learning_rate)
    model.compile(optimizer, kc.MaskedCrossentropy(), jit_compile=args.jit_compile)
    packer = kc.PackingCollator(tokenizer, max_length=width)
    validation = list(kc.data.pack(held_out, packer, size).map(kc.FitFormat.for_model(model)))

    def held_out_loss() -> float:
        """The mean over all targets, not over batches."""
        counts = [float(tf.reduce_sum(weights)) for _, _, weights in validation]
        losses = []
        for data in validation:
            model.reset_metrics()
            losses.append(float(model.test_on_batch(*data)))
        return statistics.fmean(losses, counts)

    before = held_out_loss()
    packed = kc.data.pack(training, packer, size, drop_remainder=True)
    packed = packed.shuffle(10_000, seed=0)  # Best fit gives the longest conversations first.
    speeds = {"packed": train(model, packed, args.steps)}
    print(f"Held-out loss: {before:.3f} before, {held_out_loss():.3f} after {args.steps} steps")

    padder = kc.CausalLMCollator(tokenizer, padding="max_length", max_length=width)
    padded = kc.data.collate(training, padder, size, drop_remainder=True)
    speeds["padded"] = train(model, padded, args.padded_steps)
    for name, (fill, speed) in speeds.items():
        print(f"{name}: {fill:.1%} real, {speed:,.0f} real tokens/s")
    print(f"packed against padded: {speeds['packed'][1] / speeds['padded'][1]:.2f}x")


if __name__ == "__main__":
    main()
