import itertools

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf

import keras_collators as kc

SPEC = kc.TokenizerSpec(100, pad_token_id=0)


def source(token, lengths):
    ids = tf.RaggedTensor.from_row_lengths(np.full(sum(lengths), token, np.int32), lengths)
    return tf.data.Dataset.from_tensor_slices(ids)


def listed(dataset):
    def plain(x):
        return x.to_list() if isinstance(x, tf.RaggedTensor) else np.asarray(x).tolist()

    return [tf.nest.map_structure(plain, example) for example in dataset]


def arrow(rows, **types):
    table = pa.Table.from_pylist(rows)
    schema = pa.schema({field.name: types.get(field.name, field.type) for field in table.schema})
    return kc.data.from_arrow(table.cast(schema), 2)


@pytest.mark.parametrize("by", ["examples", "tokens"])
def test_shares_hold_however_the_lengths_differ(by):
    rng = np.random.default_rng(0)
    lengths = [rng.integers(1, 30, 500), rng.lognormal(4, 1, 500).astype(int), [200, 0, 3]]
    sources = [source(token, own) for token, own in enumerate(lengths)]
    mixed = kc.data.mix(sources, [2, 5, 3], by=by, stop="never", seed=0)
    for _ in range(3):
        rows = next(iter(mixed.batch(3000)))
        if by == "examples":
            sizes = rows.row_lengths().numpy()
            assert abs(np.mean(sizes == 200) - 0.1) < 0.005
            assert abs(np.mean(tf.reduce_max(rows, 1) == 0) - 0.2) < 0.005
        else:
            shares = np.bincount(rows.values) / len(rows.values)
            assert abs(shares - [0.2, 0.5, 0.3]).max() < 0.02


def test_a_tiny_share_is_kept_and_none_is_left_out():
    sources = [tf.data.Dataset.from_tensors(n) for n in range(3)]
    mixed = kc.data.mix(sources, [0.999, 0, 0.001], stop="never", seed=1)
    counts = np.bincount(next(iter(mixed.batch(20_000))))
    assert counts[1] == 0 and 17 <= counts[2] <= 23


@pytest.mark.parametrize("by", ["examples", "tokens"])
def test_how_it_stops(by):
    spans = [tf.data.Dataset.range(9), tf.data.Dataset.range(100, 300)]
    sources = [span.map(lambda number: tf.fill([40], number)) for span in spans]

    def numbers(**options):
        mixed = kc.data.mix(sources, by=by, seed=0, **options).take(300)
        found = [ids[0] for ids in listed(mixed)]
        return [n for n in found if n < 100], [n for n in found if n >= 100]

    few, many = numbers()
    assert few == list(range(9)) and many == list(range(100, 100 + len(many))) and len(many) < 30
    assert numbers(stop="all") == (list(range(9)), list(range(100, 300)))
    few, many = numbers(stop="never")
    assert few == list(itertools.islice(itertools.cycle(range(9)), 300 - len(many)))


@pytest.mark.parametrize("by", ["examples", "tokens"])
def test_an_endless_mixture_outlasts_a_source_that_a_filter_empties(by):
    sources = [source(5, [2]), source(6, [2]).filter(lambda ids: False)]
    assert listed(kc.data.mix(sources, by=by, stop="never").take(300)) == [[5, 5]] * 300


def test_the_declared_role_gives_an_absent_feature_its_shape():
    for role, tags in (("token", [9, 9, 9]), ("example", [9, 9])):
        options = {"stop": "all", "fill_values": {"tags": 9}, "features": {"tags": role}}
        found = listed(kc.data.mix([source(5, [3]), TAGGED], **options))
        assert {"input_ids": [5, 5, 5], "tags": tags} in found


def test_each_epoch_is_new_and_a_seed_repeats_them():
    def epochs(seed):
        mixed = kc.data.mix([tf.data.Dataset.range(50), tf.data.Dataset.range(50, 99)], seed=seed)
        return listed(mixed), listed(mixed)

    first, second = epochs(0)
    assert first != second
    assert epochs(0) == (first, second) != epochs(1)


@pytest.mark.parametrize("by", ["examples", "tokens"])
def test_types_and_optional_features_are_reconciled(by):
    chat = {"input_ids": [5, 6], "completion_mask": [0, 1], "name": "a", "label": 1, "tags": [7, 8]}
    sources = [
        arrow([chat], input_ids=pa.list_(pa.int16())),
        tf.data.Dataset.from_tensors(tf.constant([7, 8, 9], tf.int64)),
    ]
    mixed = kc.data.mix(sources, by=by, stop="all", fill_values={"tags": -100})
    assert mixed.element_spec["input_ids"].dtype == tf.int64
    assert sorted(listed(mixed), key=lambda example: example["input_ids"]) == [
        {**chat, "name": b"a"},
        {
            "input_ids": [7, 8, 9],
            "completion_mask": [1, 1, 1],
            "name": b"",
            "label": -100,
            "tags": [-100] * 3,
        },
    ]


def test_conversations_whose_messages_have_other_keys():
    plain = {"messages": [{"role": b"user"}, {"role": b"assistant"}]}
    rich = {"messages": [{"role": b"tool", "name": b"f", "calls": [b"x"]}], "tools": [b"t"]}
    found = listed(kc.data.mix([arrow([plain]), arrow([rich])], stop="all"))
    assert sorted(found, key=lambda example: len(example["tools"])) == [
        {
            "messages": {"role": [b"user", b"assistant"], "name": [b"", b""], "calls": [[], []]},
            "tools": [],
        },
        {"messages": {"role": [b"tool"], "name": [b"f"], "calls": [[b"x"]]}, "tools": [b"t"]},
    ]


def test_pairs_of_ids_and_a_label_get_their_names():
    pairs = [tf.data.Dataset.from_tensors(pair) for pair in (([5], 0), ([6, 7], 1))]
    found = sorted(listed(kc.data.mix(pairs, stop="all")), key=lambda example: example["labels"])
    assert found == [{"input_ids": [5], "labels": 0}, {"input_ids": [6, 7], "labels": 1}]


@pytest.mark.slow
def test_it_feeds_collate_and_pack():
    padded = {"input_ids": [7, 7, 0], "attention_mask": [1, 1, 0]}
    sources = [source(5, [1, 2, 3] * 5), tf.data.Dataset.from_tensors(padded).repeat(4)]
    mixed = kc.data.mix(sources, by="tokens", stop="all")
    for batches in (
        kc.data.collate(mixed, kc.PaddingCollator(SPEC), 4),
        kc.data.pack(mixed, kc.PackingCollator(SPEC, max_length=8), 2),
    ):
        real = [batch["input_ids"][batch["attention_mask"] > 0] for batch in batches]
        assert sorted(np.concatenate(real)) == [5] * 30 + [7] * 8


IDS = source(5, [2])
TEXT = tf.data.Dataset.from_tensors({"text": "a"})
LABELLED = tf.data.Dataset.from_tensors({"input_ids": [5, 6], "labels": [1, 2]})
CLASSED = tf.data.Dataset.from_tensors({"input_ids": [5, 6], "label": 1})
TAGGED = tf.data.Dataset.from_tensors({"input_ids": [7, 8], "tags": [1, 2]})


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"datasets": IDS}, "`datasets` takes a list"),
        ({"datasets": []}, "each of the 0 datasets"),
        ({"weights": [1]}, "each of the 2 datasets"),
        ({"weights": [1, -1]}, "`weights` must be from 0"),
        ({"weights": [0, 0]}, "one above 0"),
        ({"stop": "last"}, "`stop` must be one of"),
        ({"datasets": [IDS, IDS.take(0)]}, r"datasets\[1\] is empty"),
        ({"datasets": [TEXT, TEXT], "by": "tokens"}, "Tokenize before mixing"),
        ({"datasets": [IDS, TEXT]}, "only some of the datasets have 'input_ids'"),
        ({"datasets": [IDS, LABELLED]}, "only some of the datasets have 'labels'.*fill_values"),
        ({"datasets": [IDS, tf.data.Dataset.range(2)]}, "differs in form"),
        ({"datasets": [tf.data.Dataset.from_tensors({"a": ["b"]})]}, "batched=True"),
        ({"datasets": [LABELLED, CLASSED]}, r"call their labels \['labels', 'label'\]"),
        ({"datasets": [IDS, TAGGED]}, "have 'tags'.*features="),
        ({"fill_values": {"tags": 0}}, r"fill_values names \['tags'\]"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kc.data.mix(**{"datasets": [IDS, IDS], **arguments})


@pytest.mark.parametrize("dtype", [tf.uint8, tf.bool, tf.float32])
def test_an_example_without_a_label_is_ignored_whatever_the_type(dtype):
    labelled = tf.data.Dataset.from_tensors({"input_ids": [5], "label": tf.ones([], dtype)})
    mixed = kc.data.mix([labelled, tf.data.Dataset.from_tensors({"input_ids": [6]})], stop="all")
    assert {int(e["input_ids"][0]): int(e["label"]) for e in mixed} == {5: 1, 6: -100}


@pytest.mark.parametrize("extra", [{"seq_lengths": [1, 1]}, {"ref_chosen_logps": -3.0}])
def test_what_no_value_could_stand_in_for_is_refused(extra):
    parts = [tf.data.Dataset.from_tensors({"input_ids": [5, 6], **own}) for own in (extra, {})]
    with pytest.raises(ValueError, match="no one value could stand in"):
        kc.data.mix(parts)


@pytest.mark.parametrize(("name", "neutral"), [("margin", 0), ("loss_weights", 1)])
def test_a_pair_without_a_number_that_others_have_gets_the_neutral_one(name, neutral):
    pair = {key: tf.ragged.constant([[5]]) for key in ("prompt_ids", "chosen_ids", "rejected_ids")}
    sources = [tf.data.Dataset.from_tensor_slices(own) for own in (pair, pair | {name: [3]})]
    assert sorted(row[name] for row in listed(kc.data.mix(sources, stop="all"))) == [neutral, 3]
