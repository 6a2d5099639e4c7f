"""Several texts in one example."""

import pytest
import tensorflow as tf

import keras_collators as kc
from tests.layers.common import SPEC, lists

ROWS = {
    "query_input_ids": [[5], [6, 7]],
    "query_word_ids": [[0], [0, 1]],
    "query_id": [41, 42],
    "query_title_input_ids": [[8, 8, 8], [9]],
    "query_title_start_positions": [2, 0],
    "negatives_input_ids": [[[8, 9, 10], [9]], [[5]]],
    "negatives_scores": [[0.5, 0.25], [1.0]],
    "label": [1, 0],
}


def test_each_column_has_its_own_width_and_features():
    layer = kc.TextColumnsCollator(SPEC, padding_side="left", max_lengths={"negatives": 2})
    batch = layer(ROWS)
    assert lists(batch) == {
        "query_input_ids": [[0, 5], [6, 7]],
        "query_attention_mask": [[0, 1], [1, 1]],
        "query_word_ids": [[-1, 0], [0, 1]],
        "query_id": [41, 42],
        "query_title_input_ids": [[8, 8, 8], [0, 0, 9]],
        "query_title_attention_mask": [[1, 1, 1], [0, 0, 1]],
        "query_title_start_positions": [2, 2],
        "negatives_input_ids": [[[8, 9], [0, 9]], [[0, 5], [0, 0]]],
        "negatives_attention_mask": [[[1, 1], [0, 1]], [[0, 1], [0, 0]]],
        "negatives_text_mask": [[1, 1], [1, 0]],
        "negatives_scores": [[0.5, 0.25], [1, 0]],
        "labels": [1, 0],
    }
    assert lists(layer(batch)) == lists(batch)


def test_from_strings_to_fit():
    pieces, columns = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b"], ["query", "negatives"]
    tokenizer = kc.Tokenizer.from_vocabulary(pieces, text_columns=columns)
    rows = {"query": ["a", "a b"], "negatives": tf.ragged.constant([["b", "b b b"], []])}
    keys = ["query_token_ids", "negatives_padding_mask"]
    stages = [tokenizer, kc.TextColumnsCollator(tokenizer), kc.FitFormat("retrieval", keys)]
    x, y, _ = next(iter(kc.data.collate(tf.data.Dataset.from_tensor_slices(rows), stages, 2)))
    assert lists(x["query_token_ids"]) == [[2, 4, 3, 0], [2, 4, 5, 3]]
    assert lists(tf.reduce_sum(x["negatives_padding_mask"], 2)) == [[3, 5], [0, 0]]
    assert lists(y) == [0, 1]


@pytest.mark.parametrize(
    ("options", "changes", "message"),
    [
        ({"max_lengths": {"qeury": 4}}, {}, "needs `qeury_input_ids`"),
        ({"num_texts": {"negatives": 1}}, {}, "num_texts=1 for `negatives`, and an example has 2"),
        ({}, {"query_word_ids": [[0], [0]]}, "in `query_input_ids`.*`word_ids` is not"),
    ],
)
def test_bad_input(options, changes, message):
    with pytest.raises(ValueError, match=message):
        kc.TextColumnsCollator(SPEC, **options)(ROWS | changes)
