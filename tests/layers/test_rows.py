"""The row ops that have a fast route of their own, against NumPy and plain Python."""

import numpy as np
import pytest
import tensorflow as tf

from keras_collators.ops import compaction, compilation, rows, selection

both_routes = pytest.mark.parametrize("xla", [False, True])


@both_routes
@pytest.mark.parametrize("width", [0, 1, 31, 32, 33, 100])
def test_count_so_far(width, xla):
    flags = np.random.default_rng(width).random((3, width)) < [[0], [0.5], [1]]
    counts = tf.function(rows.count_so_far, jit_compile=xla)(tf.constant(flags))
    np.testing.assert_array_equal(counts, flags.cumsum(axis=1))


@both_routes
@pytest.mark.parametrize("total", [0, 3, 5, 7])
def test_locate_with_empty_rows_and_more_or_fewer_values(total, xla):
    row, place = tf.function(rows.locate, jit_compile=xla)(tf.constant([0, 0, 2, 2, 5]), total)
    assert row.numpy().tolist() == [1, 1, 3, 3, 3, 4, 4][:total]
    assert place.numpy().tolist() == [0, 1, 0, 1, 2, 0, 1][:total]


@both_routes
def test_within_ranges_that_touch_overhang_or_are_absent(xla):
    starts, stops = tf.constant([[0, 2, 5], [-1, 1, 9]]), tf.constant([[2, 3, 8], [-1, 2, 12]])
    inside = tf.function(rows.within, jit_compile=xla)(starts, stops, 6)
    assert inside.numpy().astype(int).tolist() == [[1, 1, 1, 0, 0, 1], [0, 1, 0, 0, 0, 0]]


@both_routes
def test_ranges(xla):
    starts, counts = tf.constant([7, 0, 3, 4]), tf.constant([2, 0, 3, 1])
    numbers = tf.function(rows.ranges, jit_compile=xla)(starts, counts, 8)
    assert numbers.numpy().tolist()[:6] == [7, 8, 3, 4, 5, 4]


@both_routes
def test_lowest_draws_with_ties_and_the_highest_value(xla):
    rng = np.random.default_rng(0)
    bits = rng.integers(0, 2**32, (60, 40), np.uint32)
    bits[:30] = rng.choice([0, 1, 2**31, 2**32 - 2, 2**32 - 1], (30, 40))
    eligible, counts = rng.random(bits.shape) < rng.random((60, 1)), rng.integers(-1, 30, 60)
    lowest = tf.function(selection.lowest, jit_compile=xla, autograph=False)
    marks = lowest(bits, eligible, counts.astype(np.int32)[:, None]).numpy()
    for row, allowed, count, marked in zip(bits, eligible, counts, marks, strict=True):
        wanted = np.sort(row[allowed])[: max(count, 0)]
        np.testing.assert_array_equal(marked, allowed & np.isin(row, wanted))


@both_routes
def test_partition(xla):
    flags = np.random.default_rng(0).random((3, 40)) < [[0], [0.5], [1]]
    columns = tf.function(compaction.partition, jit_compile=xla)(tf.constant(flags))
    np.testing.assert_array_equal(columns, np.argsort(~flags, kind="stable"))


def test_once_reaches_xla_as_a_barrier():
    stored = tf.function(compilation.once, jit_compile=True)
    assert stored(tf.constant([1, 2])).numpy().tolist() == [1, 2]
    assert "opt-barrier" in stored.experimental_get_compiler_ir(tf.constant([1, 2]))()
