import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")


@pytest.fixture(autouse=True)
def no_global_seed():
    """A global seed enters every seeded dataset, so one test's must not reach the next."""
    yield
    import tensorflow as tf

    tf.random.set_seed(None)
