"""Teaches a decoder by rewards, with group relative policy optimization.

In each round the model samples a group of replies to some prompts, a plain function rewards them,
and one step moves the model towards the better replies of each group. The file holds a `prompt`
and the `answer` that a reply should contain. With no arguments a small untrained model learns four
colours.

    python examples/grpo.py --data sums.jsonl --max-new-tokens 16 --batch-size 2 \\
        --pretrained HuggingFaceTB/SmolLM2-135M-Instruct --lora-rank 8 --learning-rate 5e-4
"""

import random
import re

import chat_common
import common
import keras
import numpy as np
import tensorflow as tf

import keras_collators as kc

COLOURS = {"grass": "green", "snow": "white", "coal": "black", "blood": "red"}


def reward(reply: str, answer: str) -> float:
    """1 for the answer alone, less for each further word, and 0 without it."""
    words = re.findall(r"\w+", reply.lower())
    return (answer.lower() in words) / max(len(words), 1) ** 0.5


def main(argv: list[str] | None = None) -> dict[str, tuple[float, float]]:
    parser = common.make_parser(__doc__, steps=60, max_length=64, batch_size=4)
    chat_common.add_options(parser)
    parser.add_argument(
        "--group-size", type=common.positive, default=8, help="replies a prompt (8)"
    )
    parser.add_argument("--max-new-tokens", type=common.positive, default=3, help="in a reply (3)")
    args = parser.parse_args(argv)
    keras.utils.set_random_seed(0)

    built_in = [{"prompt": f"colour {x}", "answer": y} for x, y in COLOURS.items()]
    with chat_common.data_file(args.data, built_in) as path:
        names = ["prompt", "answer"]
        rows = kc.data.from_files(path, 256, columns=names, text_columns=names)
        # An untrained model can only find an answer by chance, which takes a small vocabulary.
        words = [*common.SPECIAL_TOKENS, *COLOURS, *COLOURS.values(), "colour", "assistant"]
        is_own = args.data or args.tokenizer or args.pretrained
        small = None if is_own else kc.Tokenizer.from_vocabulary(words)
        layer = chat_common.chat_tokenizer(rows, args, small)
        tasks = [
            [tf.compat.as_str_any(row[key].numpy()) for key in names] for row in rows.unbatch()
        ]

    model = chat_common.load_model(layer.tokenizer, args)
    optimizer = keras.optimizers.Adam(args.learning_rate, global_clipnorm=1.0)
    model.compile(optimizer, loss=kc.GRPOLoss(), jit_compile=not args.no_xla)
    collator = kc.RolloutCollator(layer.tokenizer, pad_to_multiple_of=64)
    fit_format, rng, means = kc.FitFormat.for_model(model), random.Random(0), []
    for step in range(args.steps):
        prompts, answers = zip(*rng.sample(tasks, min(args.batch_size, len(tasks))), strict=True)
        groups = kc.generate(
            model,
            layer,
            list(prompts),
            max_new_tokens=args.max_new_tokens,
            temperature=1.0,
            num_return_sequences=args.group_size,
            batch_size=len(prompts) * args.group_size,
            return_dict=True,
        )
        groups["rewards"] = [
            [reward(reply, answer) for reply in replies]
            for replies, answer in zip(groups["completions"], answers, strict=True)
        ]
        model.train_on_batch(*fit_format(collator(groups)))
        means.append(float(np.mean(groups["rewards"])))
        if step % 10 == 0:
            print(f"Step {step}: reward {means[-1]:.2f}, such as {groups['completions'][0][0]!r}")

    fifth = max(len(means) // 5, 1)
    before, after = float(np.mean(means[:fifth])), float(np.mean(means[-fifth:]))
    print(f"Mean reward: {before:.2f} in the first fifth of the steps, and {after:.2f} in the last")
    chat_common.save(model, layer, args)
    return {"reward": (before, after)}


if __name__ == "__main__":
    main()
