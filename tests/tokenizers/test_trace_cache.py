import pytest
import tensorflow as tf

from keras_collators.tokenizers.trace_cache import TraceCache


@pytest.fixture
def untraced():
    """These tests need the cache as users have it."""


@pytest.mark.parametrize(("size", "untraced_calls"), [(5, 2), (2**15, 0)])
def test_only_the_first_small_calls_go_without_a_trace(size, untraced_calls):
    cache, were_eager = TraceCache(untraced_calls=2), []

    def lengths(strings):
        were_eager.append(tf.executing_eagerly())
        return tf.strings.length(strings)

    for _ in range(5):
        assert cache.run("lengths", lengths, [tf.constant(["a" * size])]).numpy() == [size]
    assert were_eager == [True] * untraced_calls + [False]
