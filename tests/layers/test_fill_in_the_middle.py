"""Prefix, middle and suffix always rejoin."""

import collections
import functools

import keras
import numpy as np
import pytest
import tensorflow as tf
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers

import keras_collators as kc
from tests.layers.common import lists

PAD, EOS, PRE, SUF, MID = range(5)
SPECIAL = ["<pad>", "</s>", "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
TEXTS = ["def f(x):\n    return x + 1\n", "  naïve 火车 🙂 ", "", "a", "s = '<|fim_middle|>'"] * 40


@functools.cache
def pair(family):
    """The `tokenizers` library's tokenizer, and ours."""
    if family == "bytes":
        pieces = [*SPECIAL, *sorted(pre_tokenizers.ByteLevel.alphabet()), "re"]
    else:
        pieces = [*SPECIAL, *sorted({*"".join(TEXTS), "▁"}), "re"]
    peer = tokenizers.Tokenizer(models.BPE({p: i for i, p in enumerate(pieces)}, [("r", "e")]))
    if family == "bytes":
        peer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        peer.decoder = decoders.ByteLevel()
    else:
        steps = [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        peer.normalizer = normalizers.Sequence(steps)
        steps = [decoders.Replace("▁", " "), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
        peer.decoder = decoders.Sequence(steps)
    peer.add_special_tokens(SPECIAL)
    return peer, kc.Tokenizer(peer.to_str(), add_eos_token=True)


@functools.cache
def layer_of(family="bytes", **options):
    return kc.FillInTheMiddle(pair(family)[1], **options)


def parts(row):
    """Prefix, middle and suffix. In SPM the first is empty, and the second has both."""
    assert row[-1] == EOS
    if PRE not in row:
        return row[:-1], [], []
    assert [i for i in row if i in (PRE, SUF, MID)] == [PRE, SUF, MID] and row[0] == PRE
    suffix, middle = row.index(SUF), row.index(MID)
    return row[1:suffix], row[middle + 1 : -1], row[suffix + 1 : middle]


@pytest.mark.parametrize("family", ["bytes", "sentencepiece"])
def test_the_parts_rejoin(family):
    peer = pair(family)[0]
    for text, row in zip(
        TEXTS, lists(layer_of(family)(TEXTS, seed=[0, 1]))["input_ids"], strict=True
    ):
        assert peer.decode(sum(parts(row), [])) == text
        assert not any("\ufffd" in peer.decode(part) for part in parts(row))


def test_rates_and_cuts_are_the_papers():
    """Both cuts are uniform, so each part has a third of the characters on average."""
    rows = lists(layer_of()(["x" * 300] * 4000, seed=[0, 0]))["input_ids"]
    kinds = collections.Counter((row[0] == PRE, row[1] == SUF) for row in rows)
    shares = [kinds[kind] / 4000 for kind in [(False, False), (True, False), (True, True)]]
    np.testing.assert_allclose(shares, [0.5, 0.25, 0.25], atol=0.025)
    psm = [list(map(len, parts(row))) for row in rows if row[0] == PRE and row[1] != SUF]
    np.testing.assert_allclose(np.mean(psm, 0), 100, atol=8)


def test_spm_has_the_suffix_first_and_then_the_text_up_to_it():
    peer, text = pair("bytes")[0], "abcdefgh"
    for row in lists(layer_of(rate=1, spm_rate=1)([text] * 20, seed=[0, 0]))["input_ids"]:
        prefix, rest, suffix = map(peer.decode, parts(row))
        assert (prefix, rest + suffix) == ("", text)


def test_inference_only_tokenizes_and_other_features_pass():
    batch = layer_of()({"text": TEXTS[:4], "id": [1, 2, 3, 4]}, training=False)
    assert lists(batch) == {"id": [1, 2, 3, 4], **lists(pair("bytes")[1](TEXTS[:4]))}
    assert lists(layer_of()("a", training=False)) == lists(pair("bytes")[1]("a"))


@pytest.mark.slow
def test_packed_documents_rejoin():
    peer, tokenizer = pair("bytes")
    rows = kc.data.collate(tf.data.Dataset.from_tensor_slices(TEXTS), layer_of(), 50, seed=0)
    found = []
    for batch in kc.data.pack(rows, kc.PackingCollator(tokenizer, max_length=64), batch_size=4):
        for ids, numbers in zip(
            batch["input_ids"].numpy(), batch["document_ids"].numpy(), strict=True
        ):
            documents = [ids[numbers == number].tolist() for number in set(numbers) - {0}]
            found += [peer.decode(sum(parts(document), [])) for document in documents]
    assert sorted(found) == sorted(TEXTS)


@pytest.mark.slow
def test_a_seed_gives_the_same_in_every_mode(tmp_path):
    layer, texts = layer_of("sentencepiece"), tf.constant(TEXTS[:10])
    expected = lists(layer(texts, seed=[3, 4]))
    assert expected != lists(layer(texts, seed=[3, 5]))
    mapped = tf.data.Dataset.from_tensors(texts).map(lambda text: layer(text, seed=[3, 4]))
    assert lists(next(iter(mapped))) == expected
    inputs = keras.Input([], dtype="string")
    keras.Model(inputs, layer(inputs, seed=[3, 4])).save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    assert lists(model(texts)) == expected
    kc.export(model, tmp_path / "saved", tf.TensorSpec([None], tf.string), training=True)
    assert lists(tf.saved_model.load(tmp_path / "saved").serve(texts)) == expected


def test_bad_arguments():
    plain = kc.Tokenizer.from_vocabulary(["[UNK]", "[CLS]", "[SEP]", "a"])
    with pytest.raises(ValueError, match="needs three sentinels.*`prefix_token_id`"):
        kc.FillInTheMiddle(plain)
    with pytest.raises(ValueError, match="must differ"):
        layer_of(prefix_token_id=MID)
    with pytest.raises(TypeError, match="FillInTheMiddle: `tokenizer` takes a kc.Tokenizer"):
        kc.FillInTheMiddle(plain.spec)
    with pytest.raises(ValueError, match="one string for each example"):
        layer_of()([["a"], ["b"]])
