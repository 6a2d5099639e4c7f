"""Trains a small Gemma 3 to answer questions about images, and again with the images blanked.

Each line of the data has an `image`, a `question` and an `answer`, as PuzzleVQA's do. With no file
it learns to name the colours of generated squares. Both models are scored on what they trained on:
where questions repeat, only the one that sees can tell their answers apart.

    python examples/images.py --data puzzles/questions.jsonl
"""

import argparse
import json
import tempfile
from pathlib import Path

import common
import keras
import numpy as np
import tensorflow as tf
from keras_hub.models import Gemma3Backbone, Gemma3VisionEncoder

import keras_collators as kc

COLOURS = {"red": (220, 30, 30), "green": (30, 180, 60), "blue": (40, 60, 220), "black": (0, 0, 0)}
MARKS = ["<start_of_turn>", "<end_of_turn>", "<start_of_image>", "<end_of_image>", "<img>"]
TEMPLATE = (
    "{% for m in messages %}<start_of_turn>{{ m.role }}\n{{ m.content }}<end_of_turn>\n{% endfor %}"
)


def write_squares(folder: Path) -> Path:
    rng, lines = np.random.default_rng(0), []
    for number, name in enumerate([*COLOURS] * 12):
        pixels, (top, left) = np.full((48, 48, 3), 255, np.uint8), rng.integers(0, 24, 2)
        pixels[top : top + 24, left : left + 24] = COLOURS[name]
        (folder / f"{number}.png").write_bytes(tf.io.encode_png(pixels).numpy())
        row = {"image": f"{number}.png", "question": "Which colour is it?", "answer": name}
        lines.append(json.dumps(row))
    (folder / "squares.jsonl").write_text("\n".join(lines), encoding="utf-8")
    return folder / "squares.jsonl"


def learn_tokenizer(path: Path, folder: Path) -> kc.Tokenizer:
    """A vocabulary of the data's words, with the tokens that Gemma 3 puts around an image."""
    texts = ["user assistant"] * 2
    for batch in kc.data.from_files(
        path, 64, columns=["question", "answer"], text_columns=["answer"]
    ):
        texts += [text.decode() for column in batch.values() for text in column.numpy()]
    pieces = common.load_tokenizer(None, texts).pipeline.pieces
    settings = {
        "do_lower_case": False,
        "additional_special_tokens": MARKS,
        "chat_template": TEMPLATE,
    }
    (folder / "vocab.txt").write_text("\n".join(pieces), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings), encoding="utf-8")
    return kc.Tokenizer.from_pretrained(folder)


def small_gemma(tokenizer: kc.Tokenizer, layers: int) -> Gemma3Backbone:
    keras.utils.set_random_seed(0)
    sizes = {"image_size": 32, "hidden_dim": 64, "intermediate_dim": 128}
    encoder = Gemma3VisionEncoder(
        **sizes, patch_size=8, num_heads=2, num_layers=1, output_dim=64, pool_size=2
    )
    # Gemma 3 starts both this norm's gain and the projection after it near 0.
    for weight in encoder.get_layer("vision_output_encoder").trainable_weights:
        weight.assign(keras.random.normal(weight.shape, stddev=0.1))
    heads = {"num_query_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    return Gemma3Backbone(
        tokenizer.spec.vocab_size, **sizes, **heads, num_layers=layers, vision_encoder=encoder
    )


def right_answers(model: keras.Model, batches: tf.data.Dataset) -> float:
    """The share of conversations in which each target is the likeliest token."""
    right = []
    for x, y, weights in batches.as_numpy_iterator():
        is_wrong = (model.predict_on_batch(x).argmax(-1) != y) & (weights > 0)
        for numbers, wrong in zip(x["document_ids"], is_wrong, strict=True):
            right += [number not in numbers[wrong] for number in range(1, numbers.max() + 1)]
    return float(np.mean(right))


def train(args: argparse.Namespace, path: Path, folder: Path) -> dict[str, float]:
    tokenizer = learn_tokenizer(path, folder)
    processor = kc.ImageProcessor.for_model(small_gemma(tokenizer, args.num_layers))
    chat = kc.ChatTokenizer(tokenizer, image_processor=processor, prepend_images=True)
    columns = {"question": "prompt", "answer": "completion"}
    store = kc.data.prepare(path, chat, columns=columns, folder=folder / "store")
    kc.show(next(iter(store.packed(args.max_length, 1))), tokenizer)
    # The images are few, so they are decoded once.
    batches = store.packed(args.max_length, args.batch_size, shuffle=False).map(processor).cache()

    def blanked(batch: dict[str, tf.Tensor]) -> dict[str, tf.Tensor]:
        return batch | {"pixel_values": tf.zeros_like(batch["pixel_values"])}

    results = {}
    for name, own in (("with images", batches), ("blanked", batches.map(blanked))):
        model = kc.PackedCausalLM(small_gemma(tokenizer, args.num_layers))
        rate = keras.optimizers.schedules.CosineDecay(args.learning_rate, args.steps)
        loss = kc.MaskedCrossentropy()
        model.compile(keras.optimizers.Adam(rate, clipnorm=1.0), loss, jit_compile=not args.no_xla)
        own = own.map(kc.FitFormat.for_model(model))
        model.fit(own.repeat(), steps_per_epoch=args.steps)
        results[name] = right_answers(model, own)
        print(f"Right answers {name}: {results[name]:.0%} of {len(store)}")
    return results


def main(argv: list[str] | None = None) -> dict[str, float]:
    parser = common.make_parser(__doc__, steps=600, max_length=128, batch_size=8)
    parser.add_argument("--data", type=Path, help="questions, with the paths of their images")
    args = parser.parse_args(argv)
    if args.tokenizer:
        parser.error("this example learns a vocabulary of its own")
    with tempfile.TemporaryDirectory() as scratch:
        return train(args, args.data or write_squares(Path(scratch)), Path(scratch))


if __name__ == "__main__":
    main()
