"""With gigatoken installed, `prepare` stores the ids that `tokenizers` gives."""

import random

import pytest

import keras_collators as kc
from keras_collators.tokenizers.native import NativeEncoder
from tests.tokenizers import hub

BITS = [
    *("a", "The", "'s", "'LL", "'ſ", " ", "  ", "\n", "\r\n", "\t", "1", "1234", "!", "é", "中"),
    *("\u00a0", "\u0085", "\x1c", "<|endoftext|>", "<|end_of_text|>", "<|"),
]
# Letters and digits of Unicode 17, which only gigatoken knows.
NEWEST = "a\U00011dc01\U00011de0\U00011de1\U00011de2!\U00016ff2'"


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ("gpt2", {"split_special_tokens": True}),
        ("smollm3", {}),
        ("granite", {"add_bos_token": True}),
    ],
)
def test_the_ids_are_those_of_tokenizers(model, options, tmp_path):
    rng, layer, peer = random.Random(0), hub.ours(model, **options), hub.fresh_peer(model)
    assert NativeEncoder.of(layer, b"")
    peer.encode_special_tokens = layer.split_special_tokens
    codes = [chr(code) for code in range(1, 0x32400, 37) if not 0xD800 <= code < 0xE000]
    texts = ["".join(rng.choices(BITS, k=12)) for _ in range(60)]
    texts += [NEWEST, *("".join(f"a{c}1{c} {c}" for c in codes[at::20]) for at in range(20))]
    store = kc.data.prepare([{"text": text} for text in texts], layer, folder=tmp_path)
    first = [layer.spec.bos_token_id] * ("add_bos_token" in options)
    for example, text in zip(store, texts, strict=True):
        ids = peer.encode(text, add_special_tokens=False).ids
        assert example["input_ids"].tolist() == [*first, *ids, layer.spec.eos_token_id]


def test_other_families_stay_in_the_graph():
    assert not any(
        NativeEncoder.of(hub.ours(name), b"") for name in ("smollm2", "bert-cased", "roberta")
    )
