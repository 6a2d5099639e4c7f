"""Tunes a decoder on packed conversations, with the loss on the assistant's replies only.

The file holds `messages`, ShareGPT's `conversations`, or `prompt` and `completion`. With no
arguments a small untrained model learns generated conversations about colours.

    python examples/chat_tuning.py --data chats.jsonl --max-length 1024 --batch-size 1 \\
        --pretrained HuggingFaceTB/SmolLM2-135M-Instruct --lora-rank 8 --learning-rate 1e-3
"""

import random
from collections.abc import Iterator
from typing import Any

import chat_common
import common
import keras

import keras_collators as kc

COLOURS = {"grass": "green", "snow": "white", "coal": "black", "blood": "red", "gold": "yellow"}


def generated_conversations() -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for number in range(1000):
        messages = []
        for thing in rng.sample(list(COLOURS), rng.randint(1, 3)):
            messages.append({"role": "user", "content": f"Name the colour of {thing}."})
            messages.append({"role": "assistant", "content": f"{COLOURS[thing]}."})
        yield {"id": number, "messages": messages}


def main(argv: list[str] | None = None) -> dict[str, tuple[float, float]]:
    parser = common.make_parser(__doc__, steps=200, max_length=128, batch_size=8)
    chat_common.add_options(parser)
    args = parser.parse_args(argv)
    keras.utils.set_random_seed(0)

    with chat_common.data_file(args.data, generated_conversations()) as path:
        rows = kc.data.from_files(path, 256)
        layer = chat_common.chat_tokenizer(rows, args)
        collator = kc.PackingCollator(layer.tokenizer, max_length=args.max_length)
        training, validation = (
            kc.data.pack(examples, collator, args.batch_size)
            for examples in chat_common.split(rows.map(layer))
        )
        kc.show(next(iter(validation)), layer.tokenizer, max_rows=1)

        model = chat_common.load_model(layer.tokenizer, args)
        fit_format = kc.FitFormat.for_model(model)
        results = common.train(model, fit_format, training, validation, args)
    chat_common.save(model, layer, args)
    return results


if __name__ == "__main__":
    main()
