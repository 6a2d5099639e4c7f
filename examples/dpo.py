"""Tunes a decoder to prefer one answer to another, by direct preference optimization.

The file holds `prompt`, `chosen` and `rejected`, as strings or messages. The reference is the model
before tuning, whose log-probabilities are computed first. With no arguments a small untrained
model learns to prefer polite answers.

    python examples/dpo.py --data pairs.jsonl --max-length 512 --batch-size 2 \\
        --pretrained HuggingFaceTB/SmolLM2-135M-Instruct --lora-rank 8 --learning-rate 2e-4
    python examples/dpo.py --data judged.json --columns input output_1 output_2 --better label
"""

import argparse
import random
from collections.abc import Iterator
from typing import Any

import chat_common
import common
import keras
import tensorflow as tf

import keras_collators as kc

NAMES = ("prompt", "chosen", "rejected")


def generated_pairs() -> Iterator[dict[str, str]]:
    rng = random.Random(0)
    for _ in range(500):
        thing = rng.choice(["salt", "map", "key", "pen", "book", "rope", "lamp", "cup"])
        polite = rng.choice(["Of course, here is the", "Gladly, take the", "Yes, have the"])
        rude = rng.choice(["No, get your own", "Go and find the", "Stop asking for the"])
        answers = {"chosen": f"{polite} {thing}.", "rejected": f"{rude} {thing}."}
        yield {"prompt": f"Pass me the {thing}.", **answers}


def as_pairs(rows: tf.data.Dataset, args: argparse.Namespace) -> tf.data.Dataset:
    """Gives the columns their usual names, and puts the better answer first."""
    wanted = [*(args.columns or ()), *filter(None, [args.better])]
    if missing := [name for name in wanted if name not in rows.element_spec]:
        raise SystemExit(f"The data has the columns {list(rows.element_spec)}, and no {missing}.")

    def rename(batch: dict[str, Any]) -> dict[str, Any]:
        if args.columns:
            batch = batch | {
                name: batch[column] for name, column in zip(NAMES, args.columns, strict=True)
            }
        if not args.better:
            return batch
        better, first, second = batch[args.better], batch["chosen"], batch["rejected"]
        tf.debugging.assert_equal((better == 1) | (better == 2), True, "--better must be 1 or 2")
        answers = tf.where(better == 1, first, second), tf.where(better == 1, second, first)
        return batch | dict(zip(NAMES[1:], answers, strict=True))

    return rows.map(tf.autograph.experimental.do_not_convert(rename))


def main(argv: list[str] | None = None) -> dict[str, tuple[float, float]]:
    parser = common.make_parser(__doc__, steps=100, max_length=128, batch_size=8)
    chat_common.add_options(parser)
    parser.add_argument("--columns", nargs=3, metavar=NAMES, help="if they have other names")
    parser.add_argument(
        "--better", help="a column whose 1 or 2 says which of two strings is better"
    )
    parser.add_argument("--beta", type=float, default=0.1, help="holds to the reference (0.1)")
    args = parser.parse_args(argv)
    keras.utils.set_random_seed(0)

    with chat_common.data_file(args.data, generated_pairs()) as path:
        rows = as_pairs(kc.data.from_files(path, 256), args)
        layer = chat_common.chat_tokenizer(rows, args)
        model = chat_common.load_model(layer.tokenizer, args)
        collator = kc.PreferenceCollator(
            layer.tokenizer, padding="max_length", max_length=args.max_length
        )
        training, validation = chat_common.split(rows.map(layer))
        training, validation = (
            kc.add_reference_log_probs(kc.data.collate(pairs, collator, args.batch_size), model)
            for pairs in (training.take(args.steps * args.batch_size), validation)
        )

    loss, accuracy = kc.DPOLoss(beta=args.beta), kc.RewardAccuracy()
    optimizer = keras.optimizers.Adam(args.learning_rate)
    model.compile(optimizer, loss=loss, weighted_metrics=[accuracy], jit_compile=not args.no_xla)
    fit_format = kc.FitFormat.for_model(model, "preference")
    results = common.fit_and_compare(model, fit_format, training, validation, args.steps)
    chat_common.save(model, layer, args)
    return results


if __name__ == "__main__":
    main()
