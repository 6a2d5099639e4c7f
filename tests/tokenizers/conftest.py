import pytest
import tensorflow as tf

from keras_collators.tokenizers import trace_cache
from keras_collators.tokenizers.trace_cache import TraceCache

_RUN_TRACED = TraceCache.run


@pytest.fixture(autouse=True)
def untraced(monkeypatch):
    """Runs the ops of an eager call one by one, for a tenth of the cost of tracing them.

    Pipelines, models and the tests that ask for `traced` cover every kind of step in a graph.
    """

    def run(cache, key, function, vectors):
        if tf.executing_eagerly() and key not in cache._traced:
            return function(*vectors)
        return _RUN_TRACED(cache, key, function, vectors)

    monkeypatch.setattr(TraceCache, "run", run)


@pytest.fixture
def traced(untraced, monkeypatch):
    monkeypatch.setattr(TraceCache, "run", _RUN_TRACED)
    monkeypatch.setattr(trace_cache, "_UNTRACED_BYTES", -1)
