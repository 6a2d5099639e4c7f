import json
import random

import keras_hub
import numpy as np
import pytest
import sentencepiece
import tensorflow as tf
import tokenizers

import keras_collators as kc
from tests.tokenizers import layouts, samples, small

DETOKENIZER = kc.Detokenizer(kc.Tokenizer.from_vocabulary(small.PIECES))
ROWS, TEXTS = [[5, 4, 6, 0], [-100, 4, 0, 0], [2, 8, 9, 3]], ["playing", "", "[CLS] the ball [SEP]"]


def strings(tensor):
    return [text.decode() for text in tensor.numpy()]


@pytest.mark.parametrize(
    "form",
    [list, np.array, tf.constant, tf.ragged.constant, lambda rows: {"input_ids": rows}],
)
def test_mask_padding_and_ignored_labels_are_stripped(form):
    assert strings(DETOKENIZER(form(ROWS))) == TEXTS


def test_ranks_and_empty_input():
    assert DETOKENIZER(ROWS[0]).numpy() == b"playing"
    assert DETOKENIZER([]).numpy() == b""
    assert strings(DETOKENIZER([[], []])) == ["", ""]
    assert strings(DETOKENIZER(tf.zeros([0, 3], tf.int64))) == []
    assert strings(DETOKENIZER(tf.constant([ROWS, ROWS]))[1]) == TEXTS
    assert DETOKENIZER([[[5], [8]], [[9]]]).to_list() == [[b"play", b"the"], [b"ball"]]


def test_in_a_pipeline():
    rows = tf.data.Dataset.from_tensor_slices(ROWS)
    assert [text.numpy().decode() for text in rows.map(DETOKENIZER)] == TEXTS
    assert strings(next(iter(rows.batch(3).map(DETOKENIZER)))) == TEXTS


def test_stripping_comes_before_the_look_up():
    assert DETOKENIZER({"input_ids": [[5, 99]], "attention_mask": [[1, 0]]})[0] == "play"


def test_only_the_attention_mask_marks_eos_as_padding():
    detokenizer = kc.Detokenizer(kc.Tokenizer.from_vocabulary(small.PIECES, pad_token="[SEP]"))
    assert detokenizer([5, 3, 3]) == "play [SEP] [SEP]"
    assert detokenizer({"input_ids": [5, 3, 3], "attention_mask": [1, 1, 0]}) == "play [SEP]"


@pytest.mark.parametrize("bad", [10, -1, 2**32 + 5])
def test_an_id_outside_the_vocabulary_is_an_error(bad):
    ids = tf.constant([[5, bad]], tf.int64)
    with pytest.raises(ValueError, match=f"{bad}.*outside the vocabulary of 10"):
        DETOKENIZER(ids)
    with pytest.raises(tf.errors.InvalidArgumentError, match="outside the vocabulary of 10"):
        tf.function(lambda ids: DETOKENIZER(ids))(ids)


def test_an_id_that_the_vocabulary_skips_is_an_error():
    added = [{"id": 500, "content": "<far>"}]
    detokenizer = kc.Detokenizer(kc.Tokenizer(small.definition("bpe", added_tokens=added)))
    assert detokenizer([500]) == "<far>"
    with pytest.raises(ValueError, match="499.*outside the vocabulary"):
        detokenizer([499])


def test_other_errors():
    with pytest.raises(ValueError, match="argmax"):
        DETOKENIZER(tf.zeros([2, 3]))
    with pytest.raises(ValueError, match="needs `input_ids`"):
        DETOKENIZER({"labels": [[5]]})
    with pytest.raises(TypeError, match="not TokenizerSpec"):
        kc.Detokenizer(kc.TokenizerSpec(10))


def test_any_bytes_give_valid_utf8():
    rng = random.Random(0)
    rows = [rng.choices(range(5, 261), k=rng.randrange(9)) for _ in range(500)]
    expected = small.peer("bpe").decode_batch(rows)
    assert any("\ufffd" in text for text in expected)
    assert strings(kc.Detokenizer(small.ours("bpe"))(rows)) == expected


def test_keras_hub_wordpiece():
    tokenizer = keras_hub.models.BertTokenizer(vocabulary=small.PIECES)
    assert strings(kc.Detokenizer(tokenizer)(ROWS)) == TEXTS


def test_keras_hub_byte_pairs():
    model = json.loads(small.definition("bpe"))["model"]
    merges = [" ".join(pair) for pair in model["merges"]]
    tokenizer = keras_hub.tokenizers.BytePairTokenizer(model["vocab"], merges)
    encoded = small.peer("bpe").encode_batch(samples.ODD[:15], add_special_tokens=False)
    assert strings(kc.Detokenizer(tokenizer)([row.ids for row in encoded])) == samples.ODD[:15]


def test_keras_hub_t5_with_its_sentinels():
    model = small.sentencepiece_model(pad_id=0, eos_id=1, unk_id=2, bos_id=-1)
    peer = sentencepiece.SentencePieceProcessor(model_proto=model)
    ids = [*peer.encode("the value"), len(peer) + 99, -100, 0]
    assert kc.Detokenizer(keras_hub.models.T5Tokenizer(model))(ids) == "the value<extra_id_0>"


CHAINS = {
    "Llama 2": {},
    "Gemma": {},
    "Mistral": layouts.decoders(
        layouts.kind("ByteFallback"),
        layouts.kind("WordPiece", prefix="▁", cleanup=True),
        layouts.kind("Strip", content="e", start=2, stop=0),
        layouts.kind("Fuse"),
        layouts.replace("\\1", Regex=r"\s+(?=\p{Lu})"),
    ),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_of_decoders(name):
    definition = json.dumps(json.loads(layouts.definition(name)) | CHAINS[name])
    peer, rng = tokenizers.Tokenizer.from_str(definition), random.Random(0)
    encoded = peer.encode_batch(samples.ODD[:20] + samples.dense_texts(200, 0), False, False)
    rows = [row.ids for row in encoded]
    rows += [row[rng.randrange(4) : rng.randrange(20)] for row in rows]  # with half characters
    expected = peer.decode_batch(rows, skip_special_tokens=False)
    assert any("\ufffd" in text for text in expected)
    assert strings(kc.Detokenizer(kc.Tokenizer(definition))(rows)) == expected


@pytest.mark.parametrize("family", ["Gemma", "Llama"])
def test_keras_hub_keeps_indentation_and_whole_characters(family):
    model = small.sentencepiece_model(
        model_type="bpe",
        byte_fallback=True,
        normalization_rule_name="identity",
        add_dummy_prefix=family == "Llama",
        remove_extra_whitespaces=False,
        **({"pad_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"} if family == "Gemma" else {}),
    )
    tokenizer = getattr(keras_hub.models, f"{family}Tokenizer")(model)
    peer = sentencepiece.SentencePieceProcessor(model_proto=model)
    rows = peer.encode(["  x = 1", "x", "", " ", "\tif 今天:\n    🫠\0"])
    rows += [rows[-1][:n] for n in range(20)] + [rows[-1][n:] for n in range(20)]
    found = strings(kc.Detokenizer(tokenizer)(rows))
    assert found == list(tokenizer.detokenize(rows)) and found[0] == "  x = 1"
