"""Each flag on a batch that has the mistake, and on one that only looks like it."""

import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from keras_collators.inspection.samples import Sample
from keras_collators.inspection.setups import SETUPS

X = -100
SPEC = kc.TokenizerSpec(
    100, 0, 3, 1, 2, special_token_ids=[4], sentinel_token_ids=range(99, 89, -1)
)
GPT2 = kc.TokenizerSpec(100, pad_token_id=2, bos_token_id=2, eos_token_id=2)
ROWS = np.random.default_rng(0).integers(5, 90, (8, 40), np.int32)


def causal(ids, labels=None, **others):
    return {"input_ids": [ids], "labels": [labels or ids], **{k: [v] for k, v in others.items()}}


def seq2seq(labels, decoder):
    return causal([5, 6, 2], labels, decoder_input_ids=decoder)


MISTAKES = [
    ("bos_twice", "add_special_tokens", SPEC, "causal_lm", causal([1, 1, 5, 2])),
    ("bos_twice", "add_special_tokens", GPT2, "causal_lm", causal([2, 2, 5, 2])),
    ("bos_twice", "twice: 1.", SPEC, "causal_lm", causal([1, 5, 2, 1, 1, 6, 2])),
    ("bos_twice", "decoder_start", SPEC, "seq2seq", seq2seq([4, 7, 2], [4, 4, 7])),
    ("eos_never_target", "add_eos_token", SPEC, "causal_lm", causal([1, 5, 6])),
    ("eos_never_target", "masked", GPT2, "causal_lm", causal([5, 6, 2, 2], [5, 6, X, X])),
    ("eos_never_target", "add_eos_token", SPEC, "seq2seq", seq2seq([7, 8], [1, 7])),
    ("padding_in_loss", "-100", SPEC, "causal_lm", causal([5, 2, 0], attention_mask=[1, 1, 0])),
    ("padding_in_loss", "-100", SPEC, "causal_lm", causal([5, 2, 0])),
    ("padding_in_loss", "-100", SPEC, "causal_lm", causal([5, 2, 0], attention_mask=[1, 1, 1])),
    ("padding_in_loss", "-100", GPT2, "causal_lm", causal([5, 6, 2, 2, 2])),
    ("padding_in_loss", "-100", SPEC, "causal_lm", causal([0, 0, 0, 5, 2])),
    ("padding_in_loss", "-100", SPEC, "seq2seq", seq2seq([7, 2, 0], [1, 7, 2])),
    ("padding_in_loss", "-100", SPEC, "token_classification", causal([5, 6, 0], [1, 0, 0])),
    ("prompt_in_loss", "`loss_mask`", SPEC, "causal_lm", causal([5, 6, 2], loss_mask=[0, 0, 1])),
    (
        "prompt_in_loss",
        "`completion_mask`",
        SPEC,
        "causal_lm",
        causal([5, 6, 2], completion_mask=[0, 0, 1]),
    ),
    ("prompt_in_loss", "`prompt`", SPEC, "causal_lm", causal([5, 6, 7, 2], prompt="a b")),
    (
        "prompt_in_loss",
        "pair",
        SPEC,
        "preference",
        {key: [[5, 6, 7, 2], [5, 6, 8, 2]] for key in ("input_ids", "labels")},
    ),
    (
        "prompt_in_loss",
        "`decoder_completion_mask`",
        SPEC,
        "seq2seq",
        causal([5, 2], [7, 8, 2], decoder_completion_mask=[0, 1, 1]),
    ),
    ("labels_shifted", "FitFormat", SPEC, "causal_lm", causal([1, 5, 6, 7], [5, 6, 7, 2])),
    ("labels_shifted", "unshifted", SPEC, "seq2seq", seq2seq([7, 8, 2], [7, 8, 2])),
    ("labels_shifted", "mask", SPEC, "masked_lm", causal([1, 5, 3, 7], [X, 6, X, X])),
    ("ids_outside_vocabulary", "1 in `labels`", SPEC, "causal_lm", causal([5, 100, 2])),
    ("ids_outside_vocabulary", "`input_ids`", SPEC, "classification", causal([5, X], 1)),
    ("ids_outside_vocabulary", "`decoder_input_ids`", SPEC, "seq2seq", seq2seq([7, 2], [X, 7])),
    ("rows_without_targets", "max_length", SPEC, "causal_lm", causal([5, 6, 2], [X, X, X])),
]


@pytest.mark.parametrize(("flag", "advice", "spec", "task", "batch"), MISTAKES)
def test_a_mistake_raises_its_flag_alone(flag, advice, spec, task, batch):
    report = kc.describe([batch], spec, task)
    assert list(report.flags) == [flag]
    assert advice in report.flags[flag]
    assert flag in str(report)
    assert flag in report._repr_html_()


@pytest.mark.parametrize(
    ("spec", "task", "batch"),
    [
        # EOS doubles as BOS and as padding.
        (GPT2, "causal_lm", causal([2, 5, 2, 2, 6, 2])),
        (GPT2, "causal_lm", causal([5, 2, 2, 2], [5, 2, X, X], attention_mask=[1, 1, 0, 0])),
        # A reply ends with an end-of-turn token, and a document with the pad id.
        (SPEC, "causal_lm", causal([5, 6, 4, 7], [X, 6, 4, X], completion_mask=[0, 1, 1, 0])),
        (SPEC, "causal_lm", causal([5, 2, 6, 0], attention_mask=[1, 1, 1, 1])),
        # Weights keep the prompt out, and a repeated token equals its neighbour.
        (SPEC, "causal_lm", causal([5, 6, 2], loss_mask=[0, 0, 1], loss_weights=[0.0, 0.0, 1.0])),
        (SPEC, "causal_lm", causal([5, 6, 2], [X, X, 2], prompt_mask=[1, 1, 0])),
        (SPEC, "causal_lm", causal([5, 5, 5, 5, 2])),
        # BART's decoder starts with EOS, and then BOS.
        (SPEC, "seq2seq", seq2seq([1, 7, 2], [2, 1, 7])),
    ],
)
def test_a_right_batch_raises_none(spec, task, batch):
    assert kc.describe([batch], spec, task).flags == {}


def test_unknown_tokens():
    tokenizer = kc.Tokenizer.from_vocabulary(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a"])
    batch = {"input_ids": [[2, 4, 1, 3, 0]], "label": [1]}
    report = kc.describe(batch, tokenizer, "classification")
    assert (report.unknown_share, list(report.flags)) == (1 / 4, ["many_unknown_tokens"])
    assert kc.describe(batch, tokenizer.spec, "classification", unk_token_id=1).flags
    rare = {"input_ids": [[1] + [4] * 99], "label": [1]}
    assert not kc.describe(rare, tokenizer, "classification").flags


@pytest.mark.parametrize("opening", [["<|im_start|>", "user"], ["[INST]"], ["<|user|>"]])
def test_a_chat_template_shows_the_prompt(opening):
    class Named:
        spec = SPEC
        id_to_token = staticmethod(lambda i: dict(zip([4, 5], opening, strict=False)).get(i, "x"))

    ids = [4, 5, 6, 7, 8, 2]
    assert list(kc.describe(causal(ids), Named(), "causal_lm").flags) == ["prompt_in_loss"]
    for right in (causal(ids, [X, X, X, X, 8, 2]), causal(ids, completion_mask=[1] * 6)):
        assert not kc.describe(right, Named(), "causal_lm").flags


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layer", "task"), [(kc.MaskedLMCollator, "masked_lm"), (kc.SpanCorruptionCollator, "seq2seq")]
)
def test_the_same_masks_in_two_epochs(layer, task):
    def flags(batches, **options):
        return list(kc.describe(batches, SPEC, task, max_batches=4, **options).flags)

    rows = tf.data.Dataset.from_tensor_slices(ROWS).batch(4)
    fresh = kc.data.collate(rows, layer(SPEC), seed=0)
    assert flags(fresh) == flags(fresh.repeat()) == flags(list(fresh)) == []
    cached = fresh.cache()
    assert flags(cached) == flags(cached.repeat()) == flags([*cached, *cached]) == ["same_masks"]
    assert flags(cached.unbatch().shuffle(8, seed=0).batch(2)) == ["same_masks"]
    assert flags(cached, training=False) == []
    assert kc.describe(fresh, SPEC, task).same_mask_share < 0.2


def test_short_rows_repeat_their_masks_by_chance():
    collator = kc.MaskedLMCollator(SPEC, mlm_probability=0.4)
    batch = collator([[1, 5, 6, 7, 8, 2]] * 500, seed=[0, 0])
    assert not kc.describe(batch, SPEC, "masked_lm").flags


@pytest.mark.parametrize(
    ("name", "task", "rate"),
    [
        ("whole_words", "masked_lm", 0.15),
        ("permutation_lm", "masked_lm", 1 / 6),
        ("span_corruption", "seq2seq", 0.15),
        ("infilling", "seq2seq", 0.3),
        ("prefix_lm", "seq2seq", None),
        ("prefix_lm_decoder_only", "causal_lm", None),
        ("speech", "seq2seq", None),
        ("text_columns", "retrieval", None),
        ("preference", "preference", None),
        ("flattening", "causal_lm", None),
        ("question_answering", "question_answering", None),
    ],
)
def test_the_collators_raise_none(name, task, rate):
    sample = Sample.random(32, 64)
    setup = SETUPS[name](sample)
    batches = [setup.run(dict(setup.features), tf.constant([0, epoch])) for epoch in range(2)]
    report = kc.describe(batches, sample.spec, task)
    assert not report.flags, report
    assert report.masking_rate == (rate and pytest.approx(rate, abs=0.03))
