"""Which part of the package may import which."""

import ast
import subprocess
import sys
from pathlib import Path

import pytest

import keras_collators as kc

ROOT = Path(kc.__file__).parent
EVERYWHERE = {*sys.stdlib_module_names, "numpy", "tensorflow", "keys", "keywords"}
BASICS = {"keras", "ops", "arguments", "migrations", "features", "base_layer"}
ABOVE = {*BASICS, "tokenizers", "media", "chat", "layers", "data"}
AT_THE_TOP = {
    "keys": set(),
    "keywords": set(),
    "ops": set(),
    "arguments": set(),
    "migrations": {"keras", "ops", "features"},
    "features": {"ops"},
    "base_layer": {"keras", "ops", "features"},
    "tokenizers": BASICS,
    "media": {*BASICS, "tokenizers"},
    "chat": {*BASICS, "tokenizers", "media"},
    "layers": {*BASICS, "tokenizers", "media", "chat"},
    "data": {"keras", "ops", "arguments", "migrations", "features"},
    "training": ABOVE,
    "inspection": {*ABOVE, "training"},
    "export": {*ABOVE, "training"},
    "testing": {*ABOVE, "export"},
    "check": {"ops", "inspection"},
    "command": set(),
    "subcommands": {*ABOVE, "inspection"},
    "compat": {*BASICS, "tokenizers", "layers"},
    "__init__": {*ABOVE, "training", "inspection", "export", "testing"},
}
WHEN_FIRST_USED = {
    "tokenizers": {"tensorflow_text", "sentencepiece", "huggingface_hub", "google", "gigatoken"},
    "media": {"huggingface_hub"},
    "chat": {"jinja2"},
    "compat": {"torch"},
    "command": {"subcommands"},
    "data": {
        *("pyarrow", "datasets", "fsspec", "filelock", "tqdm", "apache_beam", "__version__"),
        *("soundfile", "soxr"),
    },
    "training": {"jax", "keras_hub", "keras_nlp", "tensorflow_text"},
}
FORBIDDEN = ("keras.src", "tensorflow.python", "py_function", "numpy_function")
# pyarrow reads in Python.
ALLOWED_IN = {"data/sources/resuming.py": "tf.numpy_function"}


def imported(tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize("part", AT_THE_TOP)
def test_a_part_imports_only_what_it_may(part):
    allowed = EVERYWHERE | AT_THE_TOP[part] | WHEN_FIRST_USED.get(part, set()) | {part}
    paths = [*ROOT.glob(f"{part}.py"), *ROOT.glob(f"{part}/**/*.py")]
    assert paths
    for path in paths:
        tree = ast.parse(path.read_text(encoding="utf-8"))
        modules = list(imported(tree))
        if path == ROOT / "data" / "__init__.py":  # It only gives this its public name.
            modules = [name for name in modules if not name.endswith(".resumable_fit")]
        tops = {module.removeprefix("keras_collators.").split(".")[0] for module in modules}
        assert not tops - allowed, path
        used = modules + [ast.unparse(n) for n in ast.walk(tree) if isinstance(n, ast.Attribute)]
        used = set(used) - {ALLOWED_IN.get(path.relative_to(ROOT).as_posix())}
        assert not [name for name in used for word in FORBIDDEN if word in name], path


def test_every_part_has_a_rule():
    assert {path.relative_to(ROOT).parts[0].removesuffix(".py") for path in ROOT.rglob("*.py")} == (
        AT_THE_TOP.keys()
    )


def test_importing_the_package_loads_no_optional_library():
    code = (
        "import sys, keras, tensorflow; before = set(sys.modules)\n"
        "import keras_collators.compat; print(*(set(sys.modules) - before))"
    )
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    loaded = {name.split(".")[0] for name in run.stdout.split()}
    assert "keras_collators" in loaded
    assert not loaded & ({"transformers"}.union(*WHEN_FIRST_USED.values()) - {"google"})
