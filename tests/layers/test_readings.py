"""What a layer takes a feature for, and what it says when it can't know."""

import warnings

import datasets
import keras
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.layers.common import SPEC, lists, ragged, signature, spec, symbolic

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

X = -100
TO_FIVE = {"padding": "max_length", "max_length": 5}
TWO = {"input_ids": [[5, 6], [7, 8, 9]]}
TAGS = [[1, 2], [3, 4, 5]]


def from_arrow(features, collator):
    return lists(next(iter(kc.data.collate(kc.data.from_arrow(pa.table(features), 8), collator))))


def directly(features, collator):
    for layer in collator if isinstance(collator, list) else [collator]:
        features = layer(features)
    return lists(features)


SOURCES = pytest.mark.parametrize("run", [directly, from_arrow])


@SOURCES
@pytest.mark.parametrize("layer", [kc.PaddingCollator, kc.CausalLMCollator])
@pytest.mark.parametrize(("key", "vector"), [("labels", [1.0, 0.0, 1.0]), ("label", [1, 0, 1])])
def test_a_label_vector_is_never_padded(run, layer, key, vector):
    batch = run({"input_ids": [[1, 5, 2]], key: [vector]}, layer(SPEC, **TO_FIVE))
    assert batch["labels" if layer is kc.PaddingCollator else "label"] == [vector]


def test_float_labels_of_the_ids_own_lengths_are_no_vectors():
    features = {**TWO, "labels": [[0.5, 1.5], [1.0, 2.0, 3.0]]}
    layer = kc.PaddingCollator(SPEC, padding_side="left")
    with pytest.warns(UserWarning, match='features={"labels": "token"}'):
        assert directly(features, layer)["labels"][0] == [X, 0.5, 1.5]
    with pytest.raises(tf.errors.InvalidArgumentError, match="features="):
        from_arrow(features, layer)


@pytest.mark.parametrize(
    ("name", "value", "found"),
    [
        ("extra", [[1, 0, 1]], [[1, 0, 1, 0, 0]]),
        ("extra", np.array([[1, 0, 1]]), [[1, 0, 1]]),
        ("labels", [[1, 0, 1]], [[1, 0, 1, X, X]]),
    ],
)
def test_a_guess_that_matters_is_said_once(name, value, found):
    batch, layer = {"input_ids": [[1, 5, 2]], name: value}, kc.PaddingCollator(SPEC, **TO_FIVE)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        assert [lists(layer(batch)[name]) for _ in range(2)] == [found] * 2
    assert len(said) == 1
    assert f'features={{"{name}"' in str(said[0].message)
    assert lists(kc.PaddingCollator(SPEC)(batch)[name]) == [[1, 0, 1]]


def in_a_model(features, layers):
    inputs = outputs = symbolic(ragged(features))
    for layer in layers:
        outputs = layer(outputs)
    return lists(keras.Model(inputs, outputs)(ragged(features)))


def in_two_datasets(features, layers):
    first = kc.data.collate(kc.data.from_arrow(pa.table(features), 8), layers[0])
    return lists(next(iter(kc.data.pack(first.unbatch().repeat(1), layers[1], 1))))


@SOURCES
def test_a_guess_holds_for_the_next_layer(run):
    layers = [kc.CausalLMCollator(SPEC), kc.PackingCollator(SPEC, max_length=3)]
    with pytest.warns(UserWarning, match="PackingCollator can't know what `ner_tags` is"):
        assert run({**TWO, "ner_tags": TAGS}, layers)["ner_tags"] == [[3, 4, 5], [1, 2, 0]]


@pytest.mark.parametrize("run", [directly, from_arrow, in_a_model, in_two_datasets])
def test_only_next_token_labels_lose_their_first(run):
    layers = [kc.TokenClassificationCollator(SPEC), kc.PackingCollator(SPEC, max_length=5)]
    assert run({**TWO, "labels": TAGS}, layers)["labels"] == [[3, 4, 5, 1, 2]]


def test_other_labels_that_keep_their_first():
    tags = {**TWO, "labels": TAGS}
    flat = directly(tags, [kc.TokenClassificationCollator(SPEC), kc.FlatteningCollator(SPEC)])
    assert flat["labels"] == [[1, 2, 3, 4, 5]]
    told = kc.PackingCollator(SPEC, max_length=5, separator_id=None)
    assert directly(tags, told)["labels"] == [[3, 4, 5, 1, 2]]
    with pytest.warns(UserWarning, match="If they are tags, pass separator_id=None"):
        assert directly(tags, kc.PackingCollator(SPEC, max_length=5))["labels"] == [[X, 4, 5, X, 2]]
    masking = kc.MaskedLMCollator(SPEC, mlm_probability=1)
    masked = directly(TWO, [masking, kc.PackingCollator(SPEC, max_length=5)])
    assert masked["labels"] == [[7, 8, 9, 5, 6]]


def test_answers_follow_their_tokens_also_under_xla():
    layer = kc.PaddingCollator(SPEC, **TO_FIVE, padding_side="left", truncation_side="left")
    batch = {"input_ids": [[1, 8, 2], list(range(5, 12))] * 2, "start_positions": [1, 1, X, 6]}
    assert lists(kc.testing.check_collator(layer, batch)["start_positions"]) == [3, X, X, 4]


@pytest.mark.parametrize(
    ("word_ids", "marks", "first", "last"),
    [
        ([-1, 0, -1, 0, 1, -1], {}, [X, 3, X, X, X, X], [X, X, X, 3, 4, X]),
        ([0, 1, 0, 0, 1, 1], {}, [3, 4, X, X, X, X], [X, X, 3, X, 4, X]),
        ([0] * 6, {"token_type_ids": [[0, 0, 0, 1, 1, 1]]}, [3, *[X] * 5], [X, X, X, 3, X, X]),
        ([-1, 0, -1, 1, 1, -1], {}, [X, 3, X, 4, X, X], [X, 3, X, 4, X, X]),
    ],
)
def test_word_labels_go_to_one_text_of_a_pair(word_ids, marks, first, last):
    batch = {"input_ids": [[5] * 6], "word_ids": [word_ids], "word_labels": [[3, 4]], **marks}
    assert directly(batch, kc.TokenClassificationCollator(SPEC))["labels"] == [last]
    layer = kc.TokenClassificationCollator(SPEC, labelled_text="first")
    assert directly(batch, layer)["labels"] == [first]


def test_an_examples_weight_passes_or_goes_onto_its_tokens():
    batch = {**TWO, "loss_weights": [0.5, 2.0]}
    assert directly({**batch, "label": [0, 1]}, kc.PaddingCollator(SPEC))["loss_weights"] == [
        0.5,
        2,
    ]
    packed = directly(batch, kc.PackingCollator(SPEC, max_length=6))
    assert packed["loss_weights"] == [[2, 2, 2, 0.5, 0.5, 0]]
    assert directly(batch, kc.FlatteningCollator(SPEC))["loss_weights"] == [[0.5, 0.5, 2, 2, 2]]


@pytest.mark.parametrize(
    "marks",
    [
        {"seq_lengths": [[3, 2]]},
        {"document_ids": [[1, 1, 1, 2, 2]]},
        {"seq_idx": [[0, 0, 0, 1, 1]]},
        {"position_ids": [[0, 1, 2, 0, 1]]},
        {"cu_seq_lens_q": np.array([0, 3, 5])},
        {"offsets": np.array([0, 3, 5])},
    ],
    ids=lambda marks: next(iter(marks)),
)
def test_boundaries_count_however_they_are_marked(marks):
    batch = {"input_ids": [[5, 6, 2, 7, 8]], **marks}
    _, _, weights = kc.FitFormat("causal_lm")(kc.CausalLMCollator(SPEC)(batch))
    assert lists(weights) == [[1, 1, 0, 1, 0]]
    flat = directly(batch, kc.FlatteningCollator(SPEC, return_offsets=True))
    assert (flat["offsets"], flat["labels"]) == ([0, 3, 5], [[X, 6, 2, X, 8]])
    with pytest.raises(ValueError, match="packed already"):
        kc.PackingCollator(SPEC, max_length=8)(batch)


@pytest.mark.parametrize("name", ["loss_mask", "assistant_mask", "response_mask"])
@pytest.mark.parametrize("layer", [kc.CausalLMCollator, kc.FlatteningCollator, kc.PackingCollator])
def test_a_mask_of_another_name_is_pointed_out(name, layer):
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        layer(SPEC, max_length=4)({"input_ids": [[5, 6, 7]], name: [[0, 1, 1]]})
    assert any("`completion_mask`" in str(w.message) and name in str(w.message) for w in said)


@pytest.mark.parametrize("convert", [list, np.array])
def test_a_masked_token_among_real_ones_stays(convert):
    batch = {"input_ids": convert([[5, 6, 7]]), "attention_mask": convert([[1, 0, 1]])}
    for layer in (
        kc.CausalLMCollator(SPEC, pad_to_multiple_of=4),
        kc.PackingCollator(SPEC, max_length=4),
        kc.FlatteningCollator(SPEC, max_tokens=4),
    ):
        found = directly(batch, layer)
        assert (found["input_ids"], found["attention_mask"]) == ([[5, 6, 7, 0]], [[1, 0, 1, 0]])
        assert found["labels"][0][1:] == [X, 7, X]
    pair = {"first_ids": batch["input_ids"], "first_attention_mask": batch["attention_mask"]}
    found = kc.SentenceOrderCollator(SPEC, swap_probability=0)({**pair, "second_ids": [[8]]})
    assert lists(found["attention_mask"]) == [[1, 1, 0, 1, 1, 1, 1]]


@SOURCES
@pytest.mark.parametrize(
    ("side", "given", "labels", "inputs"),
    [
        ("right", [7, 2, 0, 0], [7, 2, X, X], [1, 7, 2, 0]),
        ("left", [0, 0, 7, 2], [X, X, 7, 2], [0, 0, 1, 7]),
    ],
)
def test_padding_in_listed_labels_leaves_the_loss(run, side, given, labels, inputs):
    layer = kc.Seq2SeqCollator(spec(padding_side=side), decoder_start_token_id=1)
    found = run({"input_ids": [[5]], "labels": [given]}, layer)
    assert (found["labels"], found["decoder_input_ids"]) == ([labels], [inputs])


def test_other_forms_of_rows():
    rows, layer = TWO["input_ids"], kc.PaddingCollator(SPEC)
    dataset = datasets.Dataset.from_dict({"ids": rows})
    for form in (
        dataset["ids"],
        dataset.rename_column("ids", "input_ids"),
        {"input_ids": dataset["ids"]},
        dataset.to_pandas()["ids"],
        pa.array(rows),
        tf.ragged.constant(rows).to_sparse(),
    ):
        assert lists(layer(form)["input_ids"]) == [[5, 6, 0], [7, 8, 9]]


@SOURCES
def test_a_struct_is_a_feature_of_its_role(run):
    batch = {**TWO, "meta": [{"id": 4, "tags": TAGS[0]}, {"id": 5, "tags": TAGS[1]}]}
    layer = kc.PaddingCollator(SPEC, padding_side="left", features={"meta.tags": "token"})
    assert run(batch, layer)["meta"] == {"id": [4, 5], "tags": [[0, 1, 2], [3, 4, 5]]}


def test_a_left_cut_leaves_both_answers_one_prompt():
    batch = {
        "prompt_ids": [[5, 6, 7, 8]],
        "chosen_ids": [[9, 2]],
        "rejected_ids": [[10, 11, 12, 2]],
    }
    for limit, rows in (
        (6, [[7, 8, 9, 2, 0, 0], [7, 8, 10, 11, 12, 2]]),
        (3, [[8, 9, 2], [8, 10, 11]]),
    ):
        layer = kc.PreferenceCollator(SPEC, max_length=limit, truncation_side="left")
        assert directly(batch, layer)["input_ids"] == rows


ANSWER = [[5, 6, 7, 8, 9, 10, 2]]
PROMPTS = [
    {"completion_mask": [[0, 0, 0, 0, 1, 1, 1]]},
    {"assistant_masks": [[0, 0, 0, 0, 1, 1, 1]]},
    {"labels": [[X, X, X, X, 9, 10, 2]]},
]


@pytest.mark.parametrize("prompt", PROMPTS, ids=lambda prompt: next(iter(prompt)))
def test_an_answer_cut_off_from_its_prompt_has_no_targets(prompt):
    left = {"max_length": 3, "truncation_side": "left"}
    for layer in (
        kc.PackingCollator(SPEC, max_length=4),
        kc.PackingCollator(SPEC, max_length=4, strategy="wrap"),
        kc.PackingCollator(SPEC, overlong="truncate", **left),
        kc.CausalLMCollator(SPEC, **left),
        kc.FlatteningCollator(SPEC, **left),
    ):
        assert np.all(layer({"input_ids": ANSWER, **prompt})["labels"] == X)


def test_a_later_turn_and_plain_text_keep_their_targets():
    layer = kc.PackingCollator(SPEC, max_length=4, strategy="wrap", num_rows=2)
    batch = {
        "input_ids": [[5, 6, 7, 8, 9, 10, 11, 2]],
        "completion_mask": [[0, 0, 1, 1, 1, 1, 0, 1]],
    }
    assert lists(kc.testing.check_collator(layer, batch)["labels"]) == [[X, X, 7, 8], [X, X, X, 2]]
    plain = {"input_ids": ANSWER, "labels": [[X, *ANSWER[0][1:]]]}
    assert directly(plain, layer)["labels"] == [[X, 6, 7, 8], [X, 10, 2, X]]


def test_what_a_cut_makes_stale_is_counted_again():
    cutting = kc.PaddingCollator(SPEC, max_length=4, truncation_side="left")
    packed = directly(TWO, [kc.PackingCollator(SPEC, max_length=5), cutting])
    assert packed["position_ids"] == [[0, 1, 0, 1]]
    listed = directly({"input_ids": [[5, 6, 2, 7, 8]], "seq_lengths": [[3, 2]]}, cutting)
    assert listed["seq_lengths"] == [[2, 2]]


@pytest.mark.parametrize(
    ("first", "extra", "stale"),
    [
        (kc.FlatteningCollator(SPEC, return_offsets=True), {}, "offsets"),
        (kc.FlatteningCollator(SPEC, return_flash_attn_kwargs=True), {}, "cu_seq_lens_q"),
        (kc.PermutationLMCollator(SPEC), {}, "perm_mask"),
        (kc.PaddingCollator(SPEC), {"chinese_ref": [[1], [2]]}, "chinese_ref"),
    ],
)
def test_or_else_refused(first, extra, stale):
    batch = first({**TWO, **extra})
    with pytest.raises(ValueError, match=f"`{stale}`"):
        kc.PaddingCollator(SPEC, max_length=2, truncation_side="left")(batch)
    assert stale in kc.PaddingCollator(SPEC, max_length=8)(batch)


@pytest.mark.parametrize(
    ("layer", "batch"),
    [
        (kc.PaddingCollator(SPEC), {**TWO, "extra": [[1], [2]]}),
        (kc.PaddingCollator(SPEC, features={"n": "token"}), {**TWO, "n": [1, 2]}),
        (kc.PaddingCollator(SPEC), {**TWO, "start_positions": [0.5, 1.0]}),
        (kc.PackingCollator(SPEC, max_length=4), {**TWO, "start_positions": [0, 1]}),
        (kc.CausalLMCollator(SPEC, features={"labels": "target"}), {**TWO, "labels": [[1], [2]]}),
    ],
)
def test_what_cannot_be_right_names_the_argument(layer, batch):
    with pytest.raises((ValueError, TypeError), match="features="):
        layer(batch)


def test_a_wrong_role_is_refused():
    with pytest.raises(ValueError, match="`features` maps names to one of 'token'"):
        kc.PaddingCollator(SPEC, features={"tags": "tokens"})


def test_only_a_static_width_asks_for_xla():
    assert not kc.CausalLMCollator(SPEC).supports_jit
    assert not kc.MultipleChoiceCollator(SPEC, **TO_FIVE).supports_jit
    assert kc.CausalLMCollator(SPEC, **TO_FIVE).supports_jit
    for is_ragged in (False, True):
        layer = kc.CausalLMCollator(SPEC)
        layer(keras.Input([None], dtype="int32", ragged=is_ragged))
        assert layer.supports_jit != is_ragged


def test_a_graph_warns_when_it_is_traced():
    batch = ragged({**TWO, "extra": TAGS})
    with pytest.warns(UserWarning, match="`extra`"):
        tf.function(kc.PaddingCollator(SPEC, **TO_FIVE)).get_concrete_function(signature(batch))
