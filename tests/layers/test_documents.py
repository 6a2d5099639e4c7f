"""Flattening and packing."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.layers.common import BOS, EOS, SPEC, cut, lists, padded, ragged, random_rows

EVERYTHING = {"return_offsets": True, "return_seq_idx": True, "return_flash_attn_kwargs": True}


def joined(rows):
    return [token for row in rows for token in row]


def split(stream, on):
    documents = []
    for place, token in enumerate(stream):
        if not place or (token == BOS if on == "bos" else stream[place - 1] == EOS):
            documents.append([])
        documents[-1].append(token)
    return documents


@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("split_on", [None, "bos", "eos"])
def test_flattening_against_plain_python(split_on, static):
    rng = np.random.default_rng(0)
    maxima = {"max_tokens": 48, "max_documents": 24} if static else {}
    layer = kc.FlatteningCollator(
        SPEC, split_on=split_on, position_ids_start=2, **EVERYTHING, **maxima
    )
    for longest in (0, 1, 8, 8, 8):
        rows = [
            rng.choice([BOS, EOS, 0, 5, 6, 7], len(row)).tolist()
            for row in random_rows(rng, 6, longest)
        ]
        documents = split(joined(rows), split_on) if split_on else rows
        documents = documents + [[]] * (24 - len(documents) if static else 0)
        offsets, width = [0, *itertools.accumulate(map(len, documents))], 48 if static else None
        longest_document = max(map(len, documents), default=0)
        expected = {
            "input_ids": padded([joined(documents)], width),
            "labels": padded([joined([-100, *d[1:]] for d in documents if d)], width, -100),
            "position_ids": padded([joined(range(2, 2 + len(d)) for d in documents)], width),
            "seq_idx": padded([joined([n] * len(d) for n, d in enumerate(documents))], width, -1),
            "document_ids": padded(
                [joined([n + 1] * len(d) for n, d in enumerate(documents))], width
            ),
            **dict.fromkeys(("offsets", "cu_seq_lens_q", "cu_seq_lens_k"), offsets),
            **dict.fromkeys(("max_length_q", "max_length_k"), longest_document),
        }
        if static:
            expected["attention_mask"] = padded([[1] * offsets[-1]], width)
        assert lists(layer(rows)) == expected


def test_offsets_from_row_lengths():
    batch = kc.FlatteningCollator(SPEC, return_offsets=True)([[5] * 4, [6] * 8, [7] * 12])
    assert lists(batch["offsets"]) == [0, 4, 12, 24]


def test_flattened_labels():
    ids = [[5, 6], [7]]
    assert lists(kc.FlatteningCollator(SPEC)({"input_ids": ids, "labels": [1, 0]})["labels"]) == [
        1,
        0,
    ]
    tags = {"input_ids": ids, "labels": [[1, 2], [3]]}
    assert lists(kc.FlatteningCollator(SPEC, separator_id=None)(tags)["labels"]) == [[1, 2, 3]]
    assert lists(kc.FlatteningCollator(SPEC, separator_id=-1)(tags)["labels"]) == [[-1, 2, -1]]


def test_flattening_keeps_the_documents_of_packed_rows():
    packed = kc.PackingCollator(SPEC, max_length=4)([[5, 6, 7], [8, 9], [10], [11, 12]])
    batch = kc.FlatteningCollator(SPEC, return_offsets=True, pad_to_multiple_of=5)(packed)
    assert lists(batch["input_ids"]) == [[5, 6, 7, 10, 8, 9, 11, 12, 0, 0]]
    assert lists(batch["offsets"]) == [0, 3, 4, 6, 8]


def test_under_xla_overflow_is_dropped_whole():
    batch = ragged({"input_ids": [[5, 6], [7], [8, 9]]})
    few_documents = kc.FlatteningCollator(SPEC, max_tokens=5, max_documents=2, return_offsets=True)
    few_tokens = kc.FlatteningCollator(SPEC, max_tokens=4, max_documents=3, return_offsets=True)
    few_rows = kc.PackingCollator(SPEC, max_length=3, num_rows=1)
    dynamic = tf.function(lambda layer, x: layer(x), jit_compile=True, reduce_retracing=False)
    assert lists(dynamic(few_tokens, batch)["offsets"]) == [0, 2, 3, 4]
    assert lists(dynamic(few_rows, batch)["input_ids"]) == [[5, 6, 7]]
    # The number of rows is known when tracing, so that overflow is still an error.
    with pytest.raises(ValueError, match="max_documents=2"):
        dynamic(few_documents, batch)


def best_fit(documents, capacity):
    pieces = [
        d[start : start + capacity] for d in documents for start in range(0, len(d), capacity)
    ]
    rows = []
    for piece in sorted(pieces, key=len, reverse=True):
        with_room = [row for row in rows if len(joined(row)) + len(piece) <= capacity]
        if with_room:
            max(with_room, key=lambda row: len(joined(row))).append(piece)
        else:
            rows.append([piece])
    return rows


def wrap(documents, capacity):
    tokens = [(number, token) for number, document in enumerate(documents) for token in document]
    rows = (tokens[start : start + capacity] for start in range(0, len(tokens), capacity))
    return [
        [[t for _, t in run] for _, run in itertools.groupby(row, lambda pair: pair[0])]
        for row in rows
    ]


@pytest.mark.parametrize(
    ("overlong", "side"), [("split", "right"), ("truncate", "right"), ("truncate", "left")]
)
@pytest.mark.parametrize("plan", [best_fit, wrap])
def test_packing_against_plain_python(plan, overlong, side):
    rng = np.random.default_rng(0)
    layer = kc.PackingCollator(
        SPEC, max_length=10, strategy=plan.__name__, overlong=overlong, truncation_side=side
    )
    for count, longest in ((1, 0), (1, 95), (30, 4), (30, 10), (100, 25)):
        # Every other token is a prompt, so no cut leaves a target without one.
        documents = [
            [i - i % 2 + place % 2 for place, i in enumerate(row)]
            for row in random_rows(rng, count, longest)
        ]
        features = {
            "input_ids": documents,
            "completion_mask": [[i % 2 for i in d] for d in documents],
            "loss_weights": [[i / 4 for i in d] for d in documents],
        }
        rows = plan(
            [cut(d, 10, side) for d in documents] if overlong == "truncate" else documents, 10
        )

        def expected(value, fill=0, rows=rows):
            cells = [
                [value(n, p, i) for n, d in enumerate(row) for p, i in enumerate(d)] for row in rows
            ]
            return padded(cells, 10, fill)

        assert lists(layer(features)) == {
            "input_ids": expected(lambda n, p, i: i),
            "attention_mask": expected(lambda n, p, i: 1),
            "document_ids": expected(lambda n, p, i: n + 1),
            "position_ids": expected(lambda n, p, i: p),
            "completion_mask": expected(lambda n, p, i: i % 2),
            "loss_weights": expected(lambda n, p, i: i / 4),
            "labels": expected(lambda n, p, i: i if p and i % 2 else -100, -100),
        }


def test_a_named_feature_of_an_example_goes_onto_its_tokens():
    layer = kc.PackingCollator(SPEC, max_length=4, pad_values={"source": -1})
    batch = layer({"input_ids": [[5], [6, 7]], "source": [8, 9]})
    assert lists(batch["source"]) == [[9, 9, 8, -1]]


def test_masking_stacks_on_packing():
    packed = kc.PackingCollator(SPEC, max_length=6)([[BOS, 5, EOS], [6, 7]])
    batch = kc.MaskedLMCollator(SPEC, mlm_probability=1)(packed)
    assert lists(batch["labels"]) == [[-100, 5, -100, 6, 7, -100]]
    assert lists(batch["document_ids"]) == [[1, 1, 1, 2, 2, 0]]
    assert lists(batch["position_ids"]) == [[0, 1, 2, 0, 1, 0]]


def test_too_many_documents_are_refused():
    with pytest.raises(ValueError, match="at most 65536 documents"):
        kc.PackingCollator(SPEC, max_length=4)(np.full((65537, 1), 5))
