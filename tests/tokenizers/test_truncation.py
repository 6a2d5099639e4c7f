"""Cutting and windows, against the `tokenizers` library."""

import itertools

import keras
import pytest
import tensorflow as tf
import tokenizers

import keras_collators as kc
from tests.tokenizers import parity, small

WORDS = ["the", "ball", "playing", "!", "ball", "the", "!", "playing", "the", "the", "ball"]
PAIRS = [
    (" ".join(WORDS[:first]), " ".join(WORDS[::-1][:second]))
    for first, second in itertools.product([0, 1, 2, 3, 5, 8, 11], repeat=2)
]
WINDOWS = {"max_length": 8, "stride": 1, "return_overflowing_tokens": True}


def build(**options):
    return kc.Tokenizer.from_vocabulary(small.PIECES, **options)


def rows_of(encoding):
    for window in [encoding, *encoding.overflowing]:
        texts = [-1 if text is None else text for text in window.sequence_ids]
        yield parity.features_of(window) | {"sequence_ids": texts}


def peer_of(tokenizer):
    vocabulary = {piece: index for index, piece in enumerate(small.PIECES)}
    peer = tokenizers.Tokenizer.from_str(tokenizers.BertWordPieceTokenizer(vocabulary).to_str())
    peer.enable_truncation(
        tokenizer.max_length,
        stride=tokenizer.stride,
        strategy=tokenizer.truncation,
        direction=tokenizer.truncation_side,
    )
    return peer


@pytest.mark.parametrize(
    ("truncation", "side", "stride", "is_pair"),
    [
        ("longest_first", "right", 2, False),
        ("only_first", "left", 0, False),
        ("longest_first", "right", 1, True),
        ("longest_first", "left", 0, True),
        ("only_first", "right", 2, True),
        ("only_second", "right", 3, True),
        ("only_second", "left", 1, True),
    ],
)
def test_windows(truncation, side, stride, is_pair):
    options = {"max_length": 10, "truncation": truncation, "truncation_side": side}
    ours = build(**WINDOWS | options | {"stride": stride}, **parity.EVERY_FEATURE)
    whole = {"only_first": 1, "only_second": 0}.get(truncation)
    pairs = [pair for pair in PAIRS if whole is None or len(pair[whole].split()) < 3]
    pairs = [(first, second if is_pair else None) for first, second in pairs]
    found = ours([{"text": a, "text_pair": b, "id": 7 * i} for i, (a, b) in enumerate(pairs)])

    expected = [list(rows_of(peer_of(ours).encode(*pair))) for pair in pairs]
    samples = [index for index, rows in enumerate(expected) for _ in rows]
    assert len(samples) > len(pairs)
    assert found.pop("overflow_to_sample_mapping").numpy().tolist() == samples
    assert found.pop("id").numpy().tolist() == [7 * index for index in samples]
    assert parity.rows_of(found) == [row for rows in expected for row in rows]


@pytest.mark.parametrize("truncation", ["only_first", "only_second"])
def test_one_text_is_cut_without_windows(truncation):
    ours = build(max_length=10, truncation=truncation, return_sequence_ids=True)
    pairs = [pair for pair in PAIRS if len(pair[truncation == "only_first"].split()) < 6]
    found = ours([{"text": first, "text_pair": second} for first, second in pairs])
    expected = [next(rows_of(encoding)) for encoding in peer_of(ours).encode_batch(pairs)]
    for name in ("input_ids", "sequence_ids"):
        assert found[name].to_list() == [row[name] for row in expected]


def test_features_of_every_shape_are_repeated():
    texts, answers = ["the", "the ball " * 4], {"start": [[1], [2, 3]], "text": [["a"], []]}
    found = build(**WINDOWS)({"text": texts, "answers": answers, "epoch": 3})
    assert found["answers"]["start"].to_list() == [[1], [2, 3], [2, 3]]
    assert found["epoch"] == 3
    alone = build(**WINDOWS)({"text": texts[1], "id": "q", "starts": [2, 3]})
    assert alone["input_ids"].to_list() == found["input_ids"].to_list()[1:]
    assert alone["id"].numpy().tolist() == [b"q", b"q"]
    assert alone["starts"].numpy().tolist() == [[2, 3], [2, 3]]
    assert build(**WINDOWS)([])["input_ids"].to_list() == []


def test_windows_in_a_saved_model_and_a_resumed_pipeline(tmp_path):
    ours = build(**WINDOWS, truncation="only_second")
    pair = {"text": tf.constant(["!", "!"]), "text_pair": tf.constant(["ball", "playing " * 3])}
    expected = [[2, 7, 3, 9, 3], [2, 7, 3, 5, 6, 5, 6, 3], [2, 7, 3, 6, 5, 6, 3]]
    inputs = {name: keras.Input([], dtype="string", name=name) for name in pair}
    keras.Model(inputs, ours(inputs)).save(tmp_path / "model.keras")
    assert (
        keras.saving.load_model(tmp_path / "model.keras")(pair)["input_ids"].to_list() == expected
    )

    kc.export(ours, tmp_path / "saved", dict.fromkeys(pair, tf.TensorSpec([None], tf.string)))
    loaded = tf.saved_model.load(tmp_path / "saved")
    assert loaded.serve(pair)["input_ids"].to_list() == expected
    with pytest.raises(tf.errors.InvalidArgumentError, match="leaves no room"):
        loaded.serve(pair | {"text": tf.constant(["!", "! ! ! !"])})

    batches = iter(tf.data.Dataset.from_tensors(pair).repeat(2).map(ours))
    next(batches)
    tf.train.Checkpoint(batches=batches).save(tmp_path / "state")
    assert next(batches)["input_ids"].to_list() == expected


LONG = {"text": ["!", "! ! ! ! !"], "text_pair": ["!", "the " * 9]}
ERRORS = {
    "stride=6 leaves no room": lambda: build(**WINDOWS | {"stride": 6}),
    "stride=5 leaves no room": lambda: build(**WINDOWS | {"stride": 5})(LONG),
    r"examples \[1\] .* stride=2 leaves no room": lambda: build(**WINDOWS | {"stride": 2})(LONG),
    "other text fills the row": lambda: build(max_length=8, truncation="only_second")(LONG),
    "have no second text": lambda: build(max_length=3, truncation="only_second")(["! !"]),
    "needs a `max_length`": lambda: build(return_overflowing_tokens=True),
    "must be one of 'longest_first'": lambda: build(max_length=8, truncation=True),
    "over the limit of 134217728": lambda: build(**WINDOWS)(dict.fromkeys(LONG, "! " * 50_000)),
}


@pytest.mark.parametrize("message", ERRORS)
def test_errors(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()
