"""What the examples on conversations share: options, the data file, the tokenizer and the model."""

import argparse
import contextlib
import json
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import common
import keras
import keras_hub
import tensorflow as tf

import keras_collators as kc

# For a vocabulary learned from the data, and for any tokenizer without a template of its own.
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}"
    "{{ end_of_turn }}{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--data", type=Path, help="a JSONL, JSON, CSV, TSV or Parquet file")
    parser.add_argument("--pretrained", help="the hub name of a decoder to start from")
    parser.add_argument("--lora-rank", type=common.positive, help="train only LoRA weights")
    parser.add_argument("--chat-template", type=Path, help="a Jinja file (default: the model's)")
    parser.add_argument("--save", type=Path, help="a folder for the tuned model, as a preset")


@contextlib.contextmanager
def data_file(given: Path | None, built_in: Iterable[dict[str, Any]]) -> Iterator[Path]:
    """The user's file, or else the built-in examples in a temporary one."""
    with tempfile.TemporaryDirectory() as folder:
        path = given or Path(folder, "examples.jsonl")
        if not given:
            path.write_text("\n".join(map(json.dumps, built_in)), encoding="utf-8")
        yield path


def chat_tokenizer(
    rows: tf.data.Dataset, args: argparse.Namespace, tokenizer: kc.Tokenizer | None = None
) -> kc.ChatTokenizer:
    def texts() -> Iterator[str]:
        yield "system: user: assistant: system user assistant"
        for batch in rows.take(10):
            for column in tf.nest.flatten(batch, expand_composites=True):
                if column.dtype == tf.string:
                    yield from (text.decode() for text in column.numpy().flat)

    tokenizer = tokenizer or common.load_tokenizer(args.tokenizer or args.pretrained, texts())
    template = None if tokenizer.chat_template else TEMPLATE
    if args.chat_template:
        template = args.chat_template.read_text(encoding="utf-8-sig")
    variables = {"end_of_turn": tokenizer.eos_token}
    return kc.ChatTokenizer(tokenizer, chat_template=template, chat_template_kwargs=variables)


def split(batches: tf.data.Dataset) -> tuple[tf.data.Dataset, tf.data.Dataset]:
    """Returns endless shuffled training examples, and the first fifth (at most 200) held out."""
    examples = batches.unbatch()
    count = int(examples.take(1000).reduce(0, lambda count, _: count + 1))
    if count < 2:
        raise SystemExit(f"Training and validation need two examples; found {count}.")
    held_out = max(1, count // 5)
    return examples.skip(held_out).shuffle(10_000, seed=0).repeat(), examples.take(held_out)


def load_model(tokenizer: kc.Tokenizer, args: argparse.Namespace) -> kc.PackedCausalLM:
    if args.pretrained:
        backbone = keras_hub.models.Backbone.from_preset(f"hf://{args.pretrained}", dtype="float32")
    else:
        kind = keras_hub.models.GPT2Backbone
        backbone = common.small_generator(kind, tokenizer, args.num_layers, args.max_length)
    if args.lora_rank:
        backbone.enable_lora(args.lora_rank)
    return kc.PackedCausalLM(backbone)


def save(model: keras.Model, layer: kc.ChatTokenizer, args: argparse.Namespace) -> None:
    if args.save:
        kc.save_to_preset(model, layer, args.save)
