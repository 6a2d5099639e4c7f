"""Answers to token positions and back."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.layers.common import SPEC, lists, signature, symbolic
from tests.tokenizers import hub

WINDOWS = {
    "max_length": 24,
    "stride": 10,
    "truncation": "only_second",
    "return_overflowing_tokens": True,
    "return_offsets_mapping": True,
}
ENGLISH = (
    "The bridge,  opened in 1932, carries trains and cars across the harbour to Milsons Point."
)
CHINESE = "这座桥于1932年开放，火车和汽车经由它跨越港口，到达北岸。"
CASES = [
    *((ENGLISH, answer) for answer in ("The", "1932", " trains and cars ", "Milsons Point.", "")),
    *((CHINESE, answer) for answer in ("火车", "北岸。", *CHINESE[:3], *CHINESE[10:20])),
]
# [CLS] who [SEP] Ada wrote it [SEP]
WINDOW = {
    "input_ids": [[1, 9, 2, 5, 6, 7, 2]],
    "offset_mapping": [[[0, 0], [0, 3], [0, 0], [0, 3], [4, 9], [10, 12], [0, 0]]],
    "context": ["Ada wrote it"],
}


def examples():
    return {
        "text": ["When?"] * len(CASES),
        "text_pair": [context for context, _ in CASES],
        "answer_start": [context.index(answer) if answer else -1 for context, answer in CASES],
        "answer_text": [answer for _, answer in CASES],
    }


def positions(batch):
    return list(zip(lists(batch["start_positions"]), lists(batch["end_positions"]), strict=True))


def expected_positions(batch, row, peer):
    context, answer = CASES[batch["overflow_to_sample_mapping"][row]]
    start = context.index(answer.strip())
    end, offsets = start + len(answer.strip()), batch["offset_mapping"][row]
    inside = [column for column, text in enumerate(batch["sequence_ids"][row]) if text == 1]
    touched = [c for c in inside if offsets[c][0] < end and offsets[c][1] > start]
    needed = [a < end and b > start for a, b in peer.encode(context).offsets]
    if not answer or len(touched) < sum(needed):
        return (batch["attention_mask"][row].index(1),) * 2
    return touched[0], touched[-1]


@pytest.mark.slow
@pytest.mark.parametrize(("model", "side"), [("bert-multilingual", "right"), ("roberta", "left")])
def test_windows_spell_their_answers_and_the_way_back_finds_them(model, side):
    tokenizer = hub.ours(model, **WINDOWS)
    layer = kc.QuestionAnsweringCollator(tokenizer, padding_side=side)
    windows = tokenizer(examples())
    batch = layer(windows)
    listed = lists(batch)
    assert positions(batch) == [
        expected_positions(listed, r, hub.peer(model)) for r in range(len(positions(batch)))
    ]
    unmarked = {name: value for name, value in windows.items() if name != "sequence_ids"}
    assert positions(layer(unmarked)) == positions(batch)

    width = batch["input_ids"].shape[1]
    logits = {f"{e}_logits": tf.one_hot(batch[f"{e}_positions"], width) for e in ("start", "end")}
    found = kc.AnswerExtractor(null_score_diff_threshold=0)(batch | logits)
    assert [text.decode() for text in lists(found["answer_text"])] == [a.strip() for _, a in CASES]
    assert lists(found["answer_start"]) == [c.index(a.strip()) if a else -1 for c, a in CASES]


@pytest.mark.parametrize(
    ("answer", "options", "expected"),
    [
        ({"answer_start": [4], "answer_text": ["wrote it"]}, {}, (4, 5)),
        ({"answer_start": [5], "answer_end": [7]}, {}, (4, 4)),
        ({"answers": [{"answer_start": [10, 0], "text": ["it", "Ada"]}]}, {}, (5, 5)),
        ({"answers": [{"answer_start": [], "text": []}]}, {}, (0, 0)),
        ({"answer_start": [0], "answer_text": [""]}, {}, (0, 0)),
        ({"answer_start": [4], "answer_text": ["wrote it"]}, {"max_length": 5}, (0, 0)),
        (
            {"answer_start": [4], "answer_text": ["wrote"]},
            {"max_length": 4, "truncation_side": "left"},
            (1, 1),
        ),
        (
            {"answer_start": [-1], "answer_text": [""]},
            {"pad_to_multiple_of": 9, "padding_side": "left"},
            (2, 2),
        ),
        ({"answer_start": [0], "answer_text": ["Ada"]}, {"labelled_text": "first"}, (1, 1)),
    ],
)
def test_worked_positions(answer, options, expected):
    assert positions(kc.QuestionAnsweringCollator(SPEC, **options)(WINDOW | answer)) == [expected]


@pytest.mark.parametrize(
    ("answer", "message"),
    [
        (
            {"answer_start": [11], "answer_text": ["it"]},
            "11 to 13 lies outside its `context` of 12",
        ),
        ({"answer_start": [-4], "answer_text": ["it"]}, "outside any text"),
        ({"answer_start": [5], "answer_text": ["wrote"]}, "'wrote' doesn't match .* has 'rote '"),
        ({"context": ["Ada"]}, "reaches character 12 of a `context` of 3"),
        ({"answer_start": [4]}, "needs `answer_start` with `answer_text`"),
        ({"answer_start": [4, 4], "answer_end": [9, 9]}, "2 values for 1 windows"),
    ],
)
def test_bad_answers(answer, message):
    with pytest.raises(ValueError, match=message):
        kc.QuestionAnsweringCollator(SPEC)(WINDOW | answer)


def test_a_dataset_checks_answers_against_the_text_that_the_tokenizer_kept():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b"]
    tokenizer = kc.Tokenizer.from_vocabulary(pieces, **WINDOWS | {"truncation": "only_first"})
    rows = {"text": ["a b"] * 2, "text_pair": ["a"] * 2, "answer_text": ["b"] * 2}
    dataset = tf.data.Dataset.from_tensor_slices(rows | {"answer_start": [2, 0]})
    stages = [tokenizer, kc.QuestionAnsweringCollator(tokenizer)]
    batches = iter(kc.data.collate(dataset, stages, 1))
    assert positions(next(batches)) == [(2, 2)]
    with pytest.raises(tf.errors.InvalidArgumentError, match="match its offsets"):
        next(batches)


def test_answers_that_cannot_be_checked_are_mentioned():
    window = {name: WINDOW[name] for name in ("input_ids", "offset_mapping")}
    with pytest.warns(match="`context`"):
        kc.QuestionAnsweringCollator(SPEC)(window | {"answer_start": [0], "answer_text": ["Ada"]})


@pytest.mark.parametrize("longest", [1, 3, 7, 30])
def test_the_best_answer_is_that_of_trying_every_pair(longest):
    rng, names = np.random.default_rng(longest), ["b", "a", "b", "c", "a", "b"]
    starts, ends = rng.normal(size=(2, 6, 12)).astype("float32")
    begins = 20 * np.arange(6)[:, None] + np.arange(12)
    batch = {
        "id": names,
        "offset_mapping": np.stack([begins, begins + 1], 2),
        "attention_mask": np.ones((6, 12), int),
        "context_mask": np.tile([0, 0, *[1] * 9, 0], (6, 1)),
        "start_logits": starts,
        "end_logits": ends[..., None],
    }
    layer = kc.AnswerExtractor(max_answer_length=longest, group_by="id")
    found = lists(kc.AnswerExtractor.from_config(layer.get_config())(batch))
    assert found["id"] == [b"b", b"a", b"c"]
    for index, name in enumerate("bac"):
        own = [row for row in range(6) if names[row] == name]
        best = max(
            (starts[row, i] + ends[row, j], begins[row, i], begins[row, j] + 1)
            for row, i, j in itertools.product(own, range(2, 11), range(2, 11))
            if 0 <= j - i < longest
        )
        assert tuple(found[key][index] for key in ("score", "answer_start", "answer_end")) == best
        assert found["null_score"][index] == min(starts[own, 0] + ends[own, 0])


def test_windows_of_two_tokenizer_calls_are_not_mixed_up():
    two = {name: value * 2 for name, value in WINDOW.items()}
    two |= {"context": ["Ada wrote it", "Eve wrote it"], "overflow_to_sample_mapping": [0, 0]}
    logits = dict.fromkeys(["start_logits", "end_logits"], np.zeros((2, 7)))
    with pytest.raises(ValueError, match="group_by"):
        kc.AnswerExtractor()(kc.QuestionAnsweringCollator(SPEC)(two) | logits)


def test_squads_struct_from_a_dataset():
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b"]
    tokenizer = kc.Tokenizer.from_vocabulary(pieces, **WINDOWS)
    answers = {"answer_start": [[2, 0], []], "text": [["b", "a"], []]}
    rows = {"text": ["a"] * 2, "text_pair": ["a b"] * 2}
    rows["answers"] = {name: tf.ragged.constant(value) for name, value in answers.items()}
    stages = [tokenizer, kc.QuestionAnsweringCollator(tokenizer)]
    batch = next(iter(kc.data.collate(tf.data.Dataset.from_tensor_slices(rows), stages, 2)))
    assert positions(batch) == [(4, 4), (0, 0)]


@pytest.mark.slow
def test_the_way_back_in_a_keras_file_and_a_saved_model(tmp_path):
    batch = kc.QuestionAnsweringCollator(SPEC)(WINDOW | {"overflow_to_sample_mapping": [0]})
    batch |= {"start_logits": tf.one_hot([4], 7), "end_logits": tf.one_hot([5], 7)}
    inputs = symbolic(batch)
    keras.Model(inputs, kc.AnswerExtractor()(inputs)).save(tmp_path / "model.keras")
    model = keras.models.load_model(tmp_path / "model.keras")
    kc.export(model, tmp_path / "saved", signature(batch))
    served = tf.saved_model.load(tmp_path / "saved")
    assert lists(served.serve(batch)["answer_text"]) == [b"wrote it"]
