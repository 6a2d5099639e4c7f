"""A user's own collator."""

import copy

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.layers.common import SPEC, lists, padded

X = -100
STATIC = {"padding": "max_length", "max_length": 6}


class ReplacedTokenDetection(kc.RandomCollator):
    writes = {"labels": "token"}

    def __init__(self, tokenizer, percent=15, **kwargs):
        super().__init__(tokenizer, **kwargs)
        self.rate = percent / 100

    def transform(self, batch, draws):
        ids = batch["input_ids"]
        ordinary = kc.ops.ordinary_tokens(batch, self.spec.special_token_ids)
        drawn = tf.cast(draws.integers(self.spec.vocab_size), ids.dtype)
        new = tf.where(ordinary & draws.chance(self.rate), drawn, ids)
        changed = tf.cast(new != ids, ids.dtype)
        return {**batch, "input_ids": new, "labels": kc.ops.labels_where(batch.real, changed)}


class TokenDropout(kc.RandomCollator):
    moves_tokens = True

    def __init__(self, tokenizer, rate):
        super().__init__(tokenizer, padding="max_length", max_length=40)
        self.rate = rate

    def prepare(self, batch, draws):
        return kc.ops.keep_tokens(batch.tokens, ~draws.chance(self.rate))


def test_an_objective_gets_every_mode_and_keeps_a_positional_argument():
    layer = ReplacedTokenDetection(SPEC, 100, **STATIC)
    found = lists(kc.testing.check_collator(layer, [[1, 5, 6, 2], [7]]))
    before = np.array(padded([[1, 5, 6, 2], [7]], 6))
    changed = np.where(before > 0, found["input_ids"] != before, X)
    assert found["labels"] == changed.tolist()
    assert changed[0, 0] == changed[0, 3] == 0 < changed[changed > 0].sum()
    assert type(layer).from_config(layer.get_config()).rate == 1
    assert lists(layer([[5, 6]], training=False)["labels"]) == [[0, 0, X, X, X, X]]


def test_draws_are_uniform_and_independent():
    ids = np.full((64, 512), 5)
    draws = kc.ops.Draws(tf.constant([1, 2], tf.int64), tf.constant(ids), ids > 0)
    a, b = draws.chance(0.25).numpy(), draws.chance(0.25).numpy()
    assert (a.mean(), (a & b).mean()) == pytest.approx((1 / 4, 1 / 16), abs=0.01)
    assert np.bincount(draws.integers(4).numpy().ravel()) / ids.size == pytest.approx(
        0.25, abs=0.01
    )
    assert draws.chance(0.5, per="row").shape == (64, 1)


def test_features_follow_the_tokens_that_a_hook_drops():
    ids = [list(range(10, 50)), list(range(50, 70))]
    batch = {"input_ids": ids, "word_ids": ids, "mask_positions": [list(range(20))] * 2}
    layer = TokenDropout(SPEC, 0.5)
    found = lists(kc.testing.check_collator(layer, batch))
    dense = {**batch, "input_ids": np.array(padded(ids))}
    assert lists(layer(dense, seed=[3, 4])) == found
    for index, row in enumerate(found["input_ids"]):
        assert 0 < sum(found["attention_mask"][index]) < len(ids[index])
        assert found["word_ids"][index] == [i or -1 for i in row]
        places = [row.index(i) if i in row else X for i in ids[index][:20]]
        assert found["mask_positions"][index] == places


def test_the_check_finds_a_layer_that_draws_on_its_own():
    class Noisy(kc.Collator):
        def transform(self, batch):
            return {"input_ids": tf.random.uniform(tf.shape(batch["input_ids"]), 0, 99, tf.int32)}

    with pytest.raises(AssertionError, match="Noisy fails with a second call"):
        kc.testing.check_collator(Noisy(SPEC), [[5] * 20])


def test_a_new_feature_needs_a_role():
    class Undeclared(kc.Collator):
        def transform(self, batch):
            return {"twice": batch["input_ids"] * 2}

    with pytest.raises(ValueError, match='writes = {"twice": "token"}'):
        Undeclared(SPEC)([[5]])


def test_an_array_argument_comes_back_as_an_array():
    class Renumbering(kc.Collator):
        def __init__(self, tokenizer, new_ids, **kwargs):
            super().__init__(tokenizer, **kwargs)
            self.new_ids = new_ids

        def transform(self, batch):
            return {"input_ids": tf.gather(self.new_ids, batch["input_ids"])}

    found = kc.testing.check_collator(Renumbering(SPEC, np.arange(9) * 2), [[5, 6], [7]])
    assert lists(found["input_ids"]) == [[10, 12], [14, 0]]


def test_a_copy_draws_its_own_masks():
    layer, rows = kc.MaskedLMCollator(SPEC), [[5] * 200]
    assert lists(copy.deepcopy(layer)(rows)) != lists(layer(rows))


def test_arguments_with_no_name_are_refused_when_saving():
    class Unnamed(kc.Collator):
        def __init__(self, tokenizer, *rates):
            super().__init__(tokenizer)

    with pytest.raises(ValueError, match="positional arguments that have no name"):
        keras.saving.serialize_keras_object(Unnamed(SPEC, 0.1))
