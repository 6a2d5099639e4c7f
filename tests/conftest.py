import gc
import importlib.metadata
import os

import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# The tests' programs are tiny, so optimizing their machine code takes longer than running it.
os.environ.setdefault(
    "XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes"
)

# `pytest -m "not slow"` reads only these: a cross-section that takes under three minutes, and
# that needs no more than .ci/lowest.txt installs.
QUICK = [
    "test_import_rules.py",
    "test_installation.py",
    "test_names.py",
    "test_signatures.py",
    "compat/test_calling_convention.py",
    "compat/test_roles.py",
    "compat/test_tensorflow_models.py",
    "data/test_arrow.py",
    "data/test_collate.py",
    "data/test_files.py",
    "layers/test_errors.py",
    "layers/test_padding.py",
    "layers/test_worked_examples.py",
    "releases/test_checkpoints.py",
    "releases/test_layers.py",
    "chat/test_layouts.py",
    "tokenizers/test_hub.py",
    "training/test_export.py",
    "training/test_fit_format.py",
    "training/test_worked_examples.py",
]


# transformers 5 has no TensorFlow models. The environment of .ci/lowest.txt runs their tests.
if not importlib.metadata.version("transformers").startswith("4."):
    collect_ignore = ["compat/test_tensorflow_models.py"]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """In CI every package is there, so a test that skips has gone wrong."""
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome = "failed"
    return report


def pytest_ignore_collect(collection_path, config):
    no_path_given = config.args_source == config.ArgsSource.TESTPATHS
    if no_path_given and config.option.markexpr == "not slow" and collection_path.is_file():
        return not any(collection_path.match(f"tests/{name}") for name in QUICK) or None
    return None


def pytest_collection_finish():
    """Tracing makes many small objects, and each sweep would walk all the imported libraries."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def no_global_seed():
    """A global seed enters every seeded dataset, so one test's must not reach the next."""
    yield
    import tensorflow as tf

    # Setting it also empties the cache of eager kernels, which every test would then fill again.
    if tf.compat.v1.get_seed(None)[0] is not None:
        tf.random.set_seed(None)
