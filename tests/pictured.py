"""A tiny vocabulary with Gemma's tokens, small images, and conversations that show them."""

import base64
import functools
import io
import tempfile

import numpy as np
import tokenizers
import transformers
from PIL import Image

import keras_collators as kc
from tests.chat import parity

_TURNS = ["<start_of_turn>", "<end_of_turn>", "<|turn>", "<turn|>"]
_EDGES = ["<start_of_image>", "<end_of_image>", "<|image>", "<image|>"]
# As in Gemma 3, the placeholders lie beyond the model's embeddings.
PLACEHOLDERS = {"gemma3": "<image_soft_token>", "gemma4": "<|image|>", "paligemma": "<image>"}
VOCABULARY = 304
PROCESSORS = {
    "gemma3": {"size": 8, "image_seq_length": 4},
    "gemma4": {"patch_size": 2, "pooling_kernel_size": 2, "max_soft_tokens": 6},
    "paligemma": {"size": 8, "image_seq_length": 4},
}


@functools.cache
def peer(family):
    model = tokenizers.ByteLevelBPETokenizer()
    texts = ["user\n\n\nWhat is this and that", "model\n\nA cat or a dog, a red one", "\n\n\n"] * 9
    model.train_from_iterator(
        texts, VOCABULARY, 1, False, ["<pad>", "<eos>", "<bos>", *_TURNS, *_EDGES]
    )
    model.add_tokens([f"<unused{at}>" for at in range(model.get_vocab_size(), VOCABULARY)])
    model.add_special_tokens([PLACEHOLDERS[family]])
    start, end = _EDGES[2:] if family == "gemma4" else _EDGES[:2]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(model.to_str()),
        **{f"{role}_token": f"<{role}>" for role in ("pad", "eos", "bos")},
        extra_special_tokens={
            "image_token": PLACEHOLDERS[family],
            "boi_token": start,
            "eoi_token": end,
        },
        chat_template=parity.templates().get(family),
    )


@functools.cache
def tokenizer(family):
    with tempfile.TemporaryDirectory() as folder:
        peer(family).save_pretrained(folder)
        return kc.Tokenizer.from_pretrained(folder)


@functools.cache
def processor(family):
    return kc.ImageProcessor(family=family, **PROCESSORS[family])


@functools.cache
def chat(family, **options):
    return kc.ChatTokenizer(tokenizer(family), image_processor=processor(family), **options)


def png(seed, height=8, width=8):
    pixels = np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()


def url(file):
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def said(*contents):
    roles = ("user", "assistant")
    return [{"role": roles[at % 2], "content": content} for at, content in enumerate(contents)]


WIDE, TALL, SQUARE = png(1, 8, 12), png(2, 20, 6), png(3)
ROWS = [
    {"messages": said("<image>\nWhat is this", "A cat"), "images": [WIDE]},
    {"messages": said("What is that", "A dog"), "images": []},
    {
        "messages": said("this<image> and <image>", "red", "and\n<image>", "one"),
        "images": [TALL, SQUARE, WIDE],
    },
]
PAIRS = [
    {"prompt": "<image>What is this", "chosen": "A cat", "rejected": "a red dog", "images": [image]}
    for image in (WIDE, TALL)
]
