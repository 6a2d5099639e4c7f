"""Targets going in and coming out, on batches made by hand and on those of each layer."""

import itertools

import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc

X = -100
SPEC = kc.TokenizerSpec(100, 0, 3, 1, 2, sentinel_token_ids=range(99, 89, -1))
CHAT = {"input_ids": [1, 5, 6, 7, 8, 2], "completion_mask": [0, 0, 1, 1, 1, 1]}
WIDTH = 12


def fates(report):
    """In, out, and then those of the other counts that are not 0."""
    counts = {n: getattr(report, f"{n}_targets") for n in ("cut", "lost", "opening", "repeated")}
    return report.targets_in, report.targets_out, {n: count for n, count in counts.items() if count}


def parts(*labelled):
    return [{"input_ids": [ids], "labels": [labels]} for ids, labels in labelled]


FIRST = ([1, 5, 6, 7], [X, X, 6, 7])


@pytest.mark.parametrize(
    ("batches", "out", "counts"),
    [
        (parts(FIRST, ([6, 7, 8, 2], [X, X, 8, 2])), 4, {}),
        (parts(FIRST, ([8, 2], [X, X])), 2, {"lost": 2}),
        (parts(FIRST, ([8, 2], [X, 2])), 3, {"lost": 1}),
        (parts(FIRST), 2, {"cut": 2}),
        (parts(FIRST, ([6, 7, 8, 2], [X, 7, 8, 2])), 5, {"repeated": 1}),
        # The totals agree, though one target is lost and another comes twice.
        (parts(FIRST, ([6, 7, 8, 2], [X, 7, X, 2])), 4, {"lost": 1, "repeated": 1}),
        # A target after a token that is not its own context.
        (parts(FIRST, ([5, 8, 2], [X, 8, 2])), 4, {"cut": 1, "repeated": 1}),
    ],
)
def test_what_became_of_each_target(batches, out, counts):
    report = kc.describe(batches, SPEC, "causal_lm", source=[CHAT])
    assert fates(report) == (4, out, counts)
    assert {f for f in report.flags if f.startswith("targets")} == {f"targets_{n}" for n in counts}
    assert f"4 in, {out} out" in str(report)
    allowed = kc.describe(batches, SPEC, "causal_lm", source=[CHAT], allow_cuts=True)
    assert allowed.flags.keys() == report.flags.keys() - {"targets_cut"}
    assert fates(allowed) == fates(report)


def test_the_first_token_of_a_part_of_plain_text_is_counted_and_not_flagged():
    batches = parts(([1, 5, 6], [X, 5, 6]), ([7, 8, 2], [X, 8, 2]))
    report = kc.describe(batches, SPEC, "causal_lm", source=[CHAT["input_ids"]])
    assert (fates(report), report.flags) == ((5, 4, {"opening": 1}), {})


def test_every_form_of_source_counts_alike():
    ids, masks = [[1, 5, 6, 2], [1, 7, 2]], [[0, 0, 1, 1], [0, 1, 1]]
    columns = {"input_ids": ids, "completion_mask": masks}
    ragged = {name: tf.ragged.constant(rows) for name, rows in columns.items()}
    examples, batch = tf.data.Dataset.from_tensor_slices(ragged), kc.CausalLMCollator(SPEC)(columns)
    labels = [[X, X, 6, 2], [X, 7, 2]]
    for source in (
        [columns],
        examples,
        examples.batch(2),
        [batch],
        [{name: rows.to_tensor() for name, rows in ragged.items()}],
        [{"input_ids": ids, "loss_weights": masks}],
        list(zip(ids, labels, strict=True)),
        [kc.FlatteningCollator(SPEC)(columns)],
    ):
        assert fates(kc.describe(batch, SPEC, "causal_lm", source=source)) == (4, 4, {})


def test_nothing_is_claimed_of_a_source_that_is_not_the_batches_own():
    batches = parts(FIRST) * 2
    for options in ({}, {"source": itertools.cycle([CHAT])}, {"source": [CHAT], "max_batches": 1}):
        report = kc.describe(batches, SPEC, "causal_lm", **options)
        assert report.targets_in is None and "going in not known" in str(report)
    sample = tf.data.Dataset.range(5, 90).batch(5).shuffle(17, seed=0).take(3)
    collated = kc.data.collate(sample, kc.CausalLMCollator(SPEC), 3)
    assert kc.describe(collated, SPEC, "causal_lm").targets_in is None
    with pytest.raises(ValueError, match="other examples in each pass.*cache"):
        kc.describe(collated, SPEC, "causal_lm", source=sample)


@pytest.fixture(scope="module")
def chats():
    """Conversations of several turns, some longer than a row, and each one's mask."""
    rng = np.random.default_rng(0)
    turns = [rng.integers(1, 6, 2 * rng.integers(1, 4)) for _ in range(40)]
    masks = [np.repeat(np.arange(len(lengths)) % 2, lengths).tolist() for lengths in turns]
    ids = [[*rng.integers(5, 12, len(mask) - 1).tolist(), 2] for mask in masks]
    columns = {"input_ids": tf.ragged.constant(ids), "completion_mask": tf.ragged.constant(masks)}
    return tf.data.Dataset.from_tensors(columns), masks


@pytest.mark.parametrize(
    ("overlong", "strategy", "kept"),
    [
        ("split", "best_fit", lambda mask: mask),
        ("split", "wrap", lambda mask: mask),
        ("truncate", "best_fit", lambda mask: mask[:WIDTH]),
        ("drop", "best_fit", lambda mask: mask * (len(mask) <= WIDTH)),
    ],
)
def test_pack_knows_its_source(chats, overlong, strategy, kept):
    source, masks = chats
    collator = kc.PackingCollator(SPEC, max_length=WIDTH, overlong=overlong, strategy=strategy)
    report = kc.describe(kc.data.pack(source, collator, 16), SPEC, "causal_lm")
    total, out = sum(map(sum, masks)), sum(sum(kept(mask)) for mask in masks)
    assert fates(report) == (total, out, {"cut": total - out} if out < total else {})
    assert list(report.flags) == ["targets_cut"] * (out < total)


def test_collate_knows_its_source_through_a_stack_but_not_through_a_function(chats):
    source, masks = chats
    cut = kc.PaddingCollator(SPEC, max_length=WIDTH)
    batches = kc.data.collate(kc.data.collate(source, cut), kc.FlatteningCollator(SPEC))
    total, out = sum(map(sum, masks)), sum(sum(mask[:WIDTH]) for mask in masks)
    assert fates(kc.describe(batches, SPEC, "causal_lm")) == (total, out, {"cut": total - out})
    own = kc.data.collate(source, [lambda batch: batch, kc.CausalLMCollator(SPEC)])
    assert kc.describe(own, SPEC, "causal_lm").targets_in is None


def test_a_source_is_followed_past_a_hundred_batches():
    batches = parts(([5, 2], [X, 2])) * 101
    report = kc.describe(batches, SPEC, "causal_lm", source=[[5, 2]] * 102)
    assert fates(report) == (102, 101, {"cut": 1})


WORDS = {"input_ids": [[1, 5, 6, 7]], "word_ids": [[-1, 0, 0, 1]], "word_labels": [[3, 0]]}
PAIR = {"prompt_ids": [[1, 5]], "chosen_ids": [[6, 7, 2]], "rejected_ids": [[2]]}
REPLIES = {"chosen_assistant_masks": [[1, 0, 1]], "rejected_assistant_masks": [[1]]}
TEXT = {"input_ids": [[1, 5, 6, 7, 8, 2]]}


@pytest.mark.parametrize(
    ("layer", "options", "task", "source", "total", "cut"),
    [
        (kc.PreferenceCollator, {}, "preference", PAIR, 4, 2),
        (kc.PreferenceCollator, {}, "preference", {**PAIR, **REPLIES}, 3, 1),
        (kc.TokenClassificationCollator, {}, "token_classification", WORDS, 2, 1),
        (
            kc.TokenClassificationCollator,
            {"label_all_tokens": True},
            "token_classification",
            WORDS,
            2,
            1,
        ),
        (
            kc.TokenClassificationCollator,
            {},
            "token_classification",
            {**TEXT, "labels": [[X, 0, 1, 1, 0, X]]},
            4,
            2,
        ),
        (
            kc.Seq2SeqCollator,
            {"decoder_start_token_id": 1},
            "seq2seq",
            {**TEXT, "labels": [[1, 5, 6, 7, 2]]},
            4,
            1,
        ),
        (
            kc.Seq2SeqCollator,
            {},
            "seq2seq",
            {"input_values": [[0.5]], "labels": [[5, 6, 7, 8, 2]]},
            5,
            2,
        ),
        (
            kc.PaddingCollator,
            {},
            "classification",
            {"input_ids": [[5], [6], [7]], "label": [0, -1, 1]},
            2,
            0,
        ),
        (
            kc.MultipleChoiceCollator,
            {},
            "classification",
            {"input_ids": [[[5], [6, 7]]], "label": [1]},
            1,
            0,
        ),
    ],
)
def test_the_targets_of_other_tasks(layer, options, task, source, total, cut):
    for max_length, lost in ((None, 0), (3, cut)):
        batch = layer(SPEC, max_length=max_length, **options)(source)
        report = kc.describe(batch, SPEC, task, source=[source])
        assert (report.targets_in, fates(report)[2]) == (total, {"cut": lost} if lost else {})


@pytest.mark.parametrize(
    ("layer", "task", "cut"),
    [
        (kc.MaskedLMCollator(SPEC, max_length=4, mlm_probability=1.0), "masked_lm", 2),
        (kc.PrefixLMCollator(SPEC, max_length=4, decoder_only=True), "causal_lm", 2),
        (kc.SpanCorruptionCollator(SPEC), "seq2seq", None),
    ],
)
def test_targets_that_are_drawn_have_no_count_going_in(layer, task, cut):
    report = kc.describe(layer(TEXT, seed=[0, 0]), SPEC, task, source=[TEXT])
    assert (report.targets_in, report.cut_tokens) == (None, cut)


@pytest.mark.parametrize(("side", "limit", "cut"), [("right", 6, 6), ("left", 8, 4)])
def test_a_shared_prompts_cut_tokens_count_once(side, limit, cut):
    pair = {"prompt_ids": [range(10, 18)], "chosen_ids": [[5, 2]], "rejected_ids": [[6, 2]]}
    pair = {name: tf.ragged.constant([list(*rows)]) for name, rows in pair.items()}
    layer = kc.PreferenceCollator(SPEC, share_prompt=True, max_length=limit, truncation_side=side)
    report = kc.describe([layer(pair)], SPEC, "preference", source=[pair])
    assert (report.tokens, report.cut_tokens) == (12 - cut, cut)
