"""One prediction for each word."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.layers.common import lists

# Word 1 of the first row has no token.
WORD_IDS = [[-1, 0, 0, 0, 2, 2, 3, -1], [-1, -1, -1, -1, -1, 0, 1, 1], [-1] * 8]
LOGITS = np.random.default_rng(0).normal(size=(3, 8, 4)).astype("float32")
POOLS = {
    "first": lambda pieces: pieces[0],
    "average": lambda pieces: pieces.mean(0),
    "max": lambda pieces: pieces[pieces.max(1).argmax()],
}


@pytest.mark.parametrize("strategy", POOLS)
def test_strategies_directly_and_under_xla(strategy):
    probabilities = np.exp(LOGITS) / np.exp(LOGITS).sum(2, keepdims=True)
    pooled = [
        [POOLS[strategy](row[np.equal(ids, w)]) if w in ids else None for w in range(max(ids) + 1)]
        for row, ids in zip(probabilities, WORD_IDS, strict=True)
    ]
    expected = [[-100 if word is None else word.argmax() for word in row] for row in pooled]
    batch = {"word_ids": tf.constant(WORD_IDS), "logits": tf.constant(LOGITS)}
    found = kc.TokensToWords(aggregation_strategy=strategy)(batch)
    assert lists(found["predictions"]) == expected
    scores = [0 if word is None else word.max() for row in pooled for word in row]
    np.testing.assert_allclose(found["scores"].values, scores, rtol=1e-5)
    static = kc.TokensToWords(aggregation_strategy=strategy, max_words=5)
    compiled = tf.function(static, jit_compile=True, autograph=False)(batch)
    assert lists(compiled["predictions"]) == [(row + [-100] * 5)[:5] for row in expected]


def test_the_question_of_a_pair_is_not_tagged():
    batch = {"word_ids": [[-1, 0, -1, 0, 1]], "logits": np.eye(5)[None]}
    assert lists(kc.TokensToWords()(batch)["predictions"]) == [[3, 4]]
    assert lists(kc.TokensToWords(labelled_text="first")(batch)["predictions"]) == [[1]]


@pytest.mark.parametrize(
    ("layer", "extra", "message"),
    [
        (kc.TokensToWords(["O"]), {}, "1 `tags`, and the logits have 4"),
        (kc.TokensToWords(max_words=3), {}, "max_words=3, and a row has 4"),
        (kc.TokensToWords(), {"logits": LOGITS[:, :5]}, "the batch that the model got"),
        (kc.TokensToWords(), {"words": [["a"], ["b"], []]}, "`words` has"),
    ],
)
def test_bad_input(layer, extra, message):
    with pytest.raises(ValueError, match=message):
        layer({"word_ids": WORD_IDS, "logits": LOGITS} | extra)


class Tagger(keras.Model):
    """Tags a word with its first piece."""

    def __init__(self, pieces, **options):
        super().__init__()
        self.tokenizer = kc.Tokenizer.from_vocabulary(pieces, return_word_ids=True, **options)
        self.collator = kc.PaddingCollator(self.tokenizer, padding_side="left")
        self.to_words = kc.TokensToWords(pieces)

    def call(self, words):
        batch = self.collator(self.tokenizer({"text": words}))
        logits = tf.one_hot(batch["input_ids"], self.tokenizer.spec.vocab_size)
        if not self.tokenizer.return_overflowing_tokens:
            batch["words"] = words
        return self.to_words(batch | {"logits": logits})["tags"]


PIECES = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "play", "##ing", "cat"]
WORDS = [["playing", "\u200b", "cat", "cat", "play"], [], ["cat"]]


def test_words_that_were_cut_keep_their_place():
    tags = lists(Tagger(PIECES, max_length=5)(tf.ragged.constant(WORDS)))
    assert tags == [[b"play", b"", b"cat", b"", b""], [], [b"cat"]]


@pytest.mark.slow
def test_an_exported_tagger_takes_words_and_returns_tags_across_windows(tmp_path):
    tagger = Tagger(PIECES, max_length=5, stride=2, return_overflowing_tokens=True)
    kc.export(tagger, tmp_path, tf.RaggedTensorSpec([None, None], tf.string))
    tags = lists(tf.saved_model.load(tmp_path).serve(tf.ragged.constant(WORDS)))
    assert tags == [[b"play", b"", b"cat", b"cat", b"play"], [], [b"cat"]]


def test_in_a_keras_file(tmp_path):
    inputs = {
        "word_ids": keras.Input([8], dtype="int32", name="word_ids"),
        "logits": keras.Input([8, 4], name="logits"),
    }
    layer = kc.TokensToWords(list("abcd"), aggregation_strategy="max")
    keras.Model(inputs, layer(inputs)).save(tmp_path / "model.keras")
    batch = {"word_ids": tf.constant(WORD_IDS), "logits": tf.constant(LOGITS)}
    assert lists(keras.models.load_model(tmp_path / "model.keras")(batch)) == lists(layer(batch))
