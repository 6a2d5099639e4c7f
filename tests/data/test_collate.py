import functools
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc


def examples(rows):
    return tf.data.Dataset.from_tensor_slices(tf.ragged.constant(rows, tf.int32))


def from_dicts(rows, **specs):
    return tf.data.Dataset.from_generator(lambda: iter(rows), output_signature=specs)


def ids_spec(*shape):
    return tf.TensorSpec(shape, tf.int32)


def unchanged(batch):
    return batch


def seed_of(batch, seed):
    return seed


def epoch(dataset):
    return [tuple(seed) for seed in dataset.as_numpy_iterator()]


class KeepSeed(keras.layers.Layer):
    def __init__(self, key, seed=None):
        super().__init__()
        self.key, self.seed = key, seed

    def call(self, inputs, training=None, seed=None):
        return {**inputs, self.key: seed}


@pytest.fixture(params=[None, 0, 7], ids="global_seed={}".format)
def set_global_seed(request):
    yield lambda: tf.random.set_seed(request.param)
    tf.random.set_seed(None)


def test_varying_lengths_batch_as_ragged_and_fixed_ones_as_dense():
    rows = [{"input_ids": [1] * n, "spans": [[0, 1]] * n, "label": n} for n in (2, 0, 1)]
    dataset = from_dicts(
        rows[::2], input_ids=ids_spec(None), spans=ids_spec(None, 2), label=ids_spec()
    )
    (batch,) = kc.data.collate(dataset, unchanged, 2)
    assert batch["input_ids"].to_list() == [[1, 1], [1]]
    assert batch["spans"].to_list() == [[[0, 1], [0, 1]], [[0, 1]]]
    assert batch["label"].numpy().tolist() == [2, 1]

    blocks = tf.data.Dataset.from_tensor_slices(np.zeros((5, 3), np.int32))
    batches = kc.data.collate(blocks, unchanged, 2, drop_remainder=True)
    assert batches.element_spec == ids_spec(2, 3)
    assert len(batches) == 2


@pytest.mark.parametrize("stage", [unchanged, lambda batch, seed: batch])
def test_a_tuple_reaches_a_function_as_one_batch(stage):
    pairs = tf.data.Dataset.from_tensor_slices(([1, 2], [3, 4]))
    (batch,) = kc.data.collate(pairs, stage, 2).as_numpy_iterator()
    np.testing.assert_equal(batch, ([1, 2], [3, 4]))


def test_batches_pass_whole_without_a_batch_size():
    batches = examples([[1], [2, 3], []]).batch(2)
    assert [b.to_list() for b in kc.data.collate(batches, unchanged)] == [[[1], [2, 3]], [[]]]


@pytest.mark.parametrize("seed", [0, 1, -1, 2**40])
def test_seeds_are_new_each_epoch_and_repeat_on_a_rerun(seed, set_global_seed):
    def two_epochs():
        set_global_seed()
        dataset = kc.data.collate(tf.data.Dataset.range(200), seed_of, 1, seed=seed)
        return epoch(dataset) + epoch(dataset)

    first = two_epochs()
    assert len(set(first)) == 400
    assert two_epochs() == first


def test_repeat_draws_new_seeds_and_the_length_stays_known():
    dataset = kc.data.collate(tf.data.Dataset.range(20), seed_of, 2, seed=0)
    assert len(dataset) == 10
    assert len(set(epoch(dataset.repeat(3)))) == 30


def test_runs_differ_by_seed_and_without_one():
    runs = [
        kc.data.collate(tf.data.Dataset.range(5), seed_of, 1, seed=s) for s in (0, 1, None, None)
    ]
    assert len({seed for run in runs for seed in epoch(run)}) == 20


@pytest.mark.parametrize("seed", [None, 0])
def test_evaluation_seeds_are_the_same_in_every_epoch_and_run(seed):
    def build(seed):
        rows = tf.data.Dataset.range(20)
        return kc.data.collate(rows, seed_of, 1, seed=seed, fresh_each_epoch=False)

    dataset = build(seed)
    assert len(set(epoch(dataset))) == 20
    assert epoch(dataset) == epoch(dataset) == epoch(build(seed)) != epoch(build(1))


@pytest.mark.parametrize("join", [list, keras.Sequential])
def test_each_random_stage_has_its_own_seed(join):
    dataset = tf.data.Dataset.from_tensor_slices({"input_ids": [1, 2, 3]})
    collator = [join([KeepSeed("a"), KeepSeed("b")]), unchanged, functools.partial(KeepSeed("c"))]
    batches = kc.data.collate(dataset, collator, 1, seed=0).as_numpy_iterator()
    assert len({tuple(batch[key]) for batch in batches for key in "abc"}) == 9


def test_the_collators_own_seed_is_the_default():
    def run():
        dataset = tf.data.Dataset.from_tensor_slices({"input_ids": [1, 2, 3]})
        return epoch(kc.data.collate(dataset, [KeepSeed("a", seed=0), lambda b: b["a"]], 1))

    assert run() == run()


def test_a_boundary_is_the_longest_length_of_its_bucket():
    dataset = examples([[n] * n for n in (1, 3, 2, 5, 4, 9, 0)])
    batches = kc.data.collate(dataset, unchanged, 2, bucket_boundaries=[2, 4])
    assert [b.row_lengths().numpy().tolist() for b in batches] == [[1, 2], [3, 4], [5, 9], [0]]
    full = kc.data.collate(dataset, unchanged, 2, bucket_boundaries=[2, 4], drop_remainder=True)
    assert full.element_spec.shape[0] == 2
    assert len(list(full)) == 3


@pytest.mark.parametrize("options", [{}, {"bucket_boundaries": [16, 30]}, {"batch_size": 6}])
def test_tokens_per_batch_is_kept_and_used(options):
    rng = random.Random(0)
    rows = [[index] * rng.randint(1, 100) for index in range(600)] + [[600] * 700]
    dataset = kc.data.collate(examples(rows), unchanged, tokens_per_batch=512, **options)
    batches = [batch.to_list() for batch in dataset]
    assert sorted(row for batch in batches for row in batch) == rows
    sizes = [len(batch) * max(map(len, batch)) for batch in batches]
    assert [size for size in sizes if size > 512] == [700]
    assert max(map(len, batches)) <= options.get("batch_size", 512)
    assert np.median(sizes) > (300 if "batch_size" in options else 440)


@pytest.mark.parametrize(
    ("example", "rows_that_fit"),
    [
        ({"input_ids": [[1] * 8] * 4}, 3),
        ({"input_ids": [1], "labels": [1] * 16}, 6),
        ({"query_input_ids": [1] * 2, "negatives_input_ids": [[1] * 8] * 3}, 3),
        ({"first_ids": [1] * 6, "second_ids": [1] * 7}, 6),
        ({"prompt_ids": [1] * 8, "chosen_ids": [1] * 2, "rejected_ids": [1] * 8}, 3),
    ],
)
def test_tokens_per_batch_counts_what_an_example_becomes(example, rows_that_fit):
    specs = {key: ids_spec(*[None] * np.ndim(value)) for key, value in example.items()}
    batches = kc.data.collate(from_dicts([example] * 12, **specs), unchanged, tokens_per_batch=96)
    assert {tf.nest.flatten(batch)[0].shape[0] for batch in batches} == {rows_that_fit}


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"batch_size": 0}, "`batch_size` must be from 1 to .*, not 0"),
        ({"batch_size": 2.0}, "`batch_size` takes an integer"),
        ({"seed": "1"}, "`seed` takes an integer"),
        ({"tokens_per_batch": -1}, "`tokens_per_batch` must be"),
        ({"batch_size": 2, "bucket_boundaries": [8, 4]}, "rising lengths"),
        ({"batch_size": 2, "bucket_boundaries": 8}, "rising lengths"),
        ({"bucket_boundaries": [8]}, "needs batch_size or tokens_per_batch"),
        ({"drop_remainder": True}, "needs batch_size or tokens_per_batch"),
        ({"dataset": [[1]]}, "takes a tf.data.Dataset, not list"),
        ({"collator": KeepSeed}, "collator must be a layer"),
        ({"dataset": tf.data.Dataset.from_tensors("a"), "tokens_per_batch": 8}, "Tokenize"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        kc.data.collate(**{"dataset": examples([[1]]), "collator": unchanged, **arguments})
