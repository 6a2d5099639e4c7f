"""A damaged file or config gets a clear error, or makes a layer that still works.

FUZZ_ROUNDS sets the number of tries for each kind.
"""

import base64
import json
import os
import random
import shutil

import keras
import pytest

import keras_collators as kc
from tests.tokenizers import small

ROUNDS = int(os.environ.get("FUZZ_ROUNDS", "40"))
JUNK = [None, True, -1, 0, 1, 2**31, 2**70, 0.5, float("nan"), float("inf"), [], [[1]], ["x"], {}]
JUNK += ["", " ", "{0}", "\0", "\ud800", "(", "a" * 2000, {"type": "Sequence"}, {"content": 1}]
JUNK += ["__import__('os').abort()", {"class_name": "function", "module": "os", "config": "abort"}]
BPE = {"model_type": "bpe", "normalization_rule_name": "identity", "user_defined_symbols": "<u>"}
FORMATS = [
    "vocab.txt",
    "vocab.json",
    "spm.model",
    "bpe.model",
    "a.tiktoken",
    "tekken.json",
    "tokenizer.json",
]
TEXTS = ["The value  of [MASK]: é 今 🫠 ``aaaa", ""]


def damage_value(value, rng):
    """Replaces, drops or doubles one node, at any depth."""
    if not isinstance(value, dict | list) or not value or rng.random() < 0.1:
        return rng.choice(JUNK)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    action = rng.random()
    if action < 0.1:
        del value[key]
    elif action < 0.2 and isinstance(value, list):
        value.append(value[key])
    else:
        value[key] = damage_value(value[key], rng)
    return value


def damage_bytes(content, rng):
    # A SentencePiece model has its pieces and settings ahead of a long table.
    at = rng.randrange(min(len(content), rng.choice([10_000, len(content)])))
    rest = rng.choice([b"", content[at:], content[at + 1 :], content[at + 1 :], content[at + 50 :]])
    return content[:at] + rng.randbytes(rng.choice([0, 1, 1, 4])) + rest


def damage(content, rng):
    return (damage_bytes if isinstance(content, bytes) else damage_value)(content, rng)


def use(tokenizer):
    found = tokenizer(TEXTS)["input_ids"]
    assert all(0 <= index < tokenizer.spec.vocab_size for row in found.to_list() for index in row)
    assert kc.Detokenizer(tokenizer)(found).shape == [len(TEXTS)]


def count_refusals(attempt, seed, rounds=ROUNDS):
    refused = 0
    for number in range(rounds):
        try:
            attempt(random.Random(f"{seed} {number}"))
        except (ValueError, TypeError) as error:
            assert "okenizer" in str(error) and len(str(error)) < 2500, number
            refused += 1
    return refused


def files_of(kind):
    if kind in small.FAMILIES:
        return {"tokenizer.json": json.loads(small.definition(kind))}
    settings = {
        "do_lower_case": True,
        "pad_token": {"content": "[PAD]"},
        "mask_token": "[MASK]",
        "add_bos_token": False,
        "add_prefix_space": False,
        "chat_template": [{"name": "default", "template": "a"}],
        "additional_special_tokens": ["<x>"],
        "added_tokens_decoder": {"600": {"content": "<y>", "special": True, "lstrip": True}},
    }
    bpe = json.loads(small.definition("bpe"))["model"]
    merges = "\n".join(map(" ".join, bpe["merges"])).encode()
    files = {
        "vocab.txt": {
            "vocab.txt": "\n".join(small.PIECES).encode(),
            "added_tokens.json": {"z": 20},
        },
        "vocab.json": {"vocab.json": bpe["vocab"], "merges.txt": merges},
        "spm.model": {"spm.model": small.sentencepiece_model()},
        "bpe.model": {"bpe.model": small.sentencepiece_model(**BPE)},
        "a.tiktoken": {"a.tiktoken": small.tiktoken_file()},
        "tekken.json": {"tekken.json": small.tekken_file()},
        "tokenizer.json": {"tokenizer.json": json.loads(small.definition("bpe"))},
    }
    if kind == "a.tiktoken":
        settings["pattern"] = small.PATTERN
    if kind == "bpe.model":
        settings |= {"tokenizer_class": "NllbTokenizer", "src_lang": "<x>"}
    return files[kind] | {"tokenizer_config.json": settings}


@pytest.mark.slow
@pytest.mark.parametrize("kind", [*small.FAMILIES, *FORMATS])
def test_files(kind, tmp_path):
    files = files_of(kind)
    kc.Tokenizer.from_pretrained(small.write(tmp_path, files))
    # Tracing takes far longer than loading, so the quick run traces only the first survivors.
    uses = iter(range(ROUNDS // 20))

    def attempt(rng):
        shutil.rmtree(tmp_path)
        name = rng.choice(list(files))
        content = damage(files[name], rng)
        content = content if isinstance(content, bytes) else json.dumps(content)
        tokenizer = kc.Tokenizer.from_pretrained(small.write(tmp_path, files | {name: content}))
        if next(uses, None) is not None:
            use(tokenizer)

    assert count_refusals(attempt, kind) > ROUNDS // 5


@pytest.mark.parametrize("kind", ["Precompiled", "SentencePiece"])
def test_a_precompiled_table(kind):
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(small.sentencepiece_model())

    def attempt(rng):
        table = proto.normalizer_spec.precompiled_charsmap
        encoded = base64.b64encode(damage_bytes(table, rng)).decode()
        normalizer = {"type": kind, "precompiled_charsmap": encoded, "prefix": "always"}
        normalizer |= {"remove_extra_whitespaces": True, "trim_offsets": True}
        kc.Tokenizer(small.definition("unigram", normalizer=normalizer))

    assert count_refusals(attempt, "table", ROUNDS // 2) > 0


def test_tokenizer_configs():
    config = kc.Tokenizer.from_vocabulary(small.PIECES).get_config()
    own = [key for key in config if key not in ("name", "trainable", "dtype")]

    def attempt(rng):
        kc.Tokenizer.from_config(config | {rng.choice(own): rng.choice(JUNK)})

    assert count_refusals(attempt, "config", 5 * ROUNDS) > 4 * ROUNDS


@pytest.mark.parametrize("family", small.FAMILIES)
def test_detokenizer_configs(family):
    config = kc.Detokenizer(small.ours(family)).get_config()

    def attempt(rng):
        described = json.dumps(damage_value(json.loads(config["tokenizer"]), rng))
        assert kc.Detokenizer.from_config(config | {"tokenizer": described})([[5, 6]]).shape == [1]

    assert count_refusals(attempt, family) > ROUNDS // 5


@pytest.mark.parametrize("key", ["definition", "pad_token"])
def test_a_config_cannot_name_code_to_run(key):
    stored = keras.saving.serialize_keras_object(kc.Tokenizer.from_vocabulary(small.PIECES))
    stored["config"][key] = JUNK[-1]
    with pytest.raises((TypeError, ValueError), match=key):
        keras.saving.deserialize_keras_object(stored)
