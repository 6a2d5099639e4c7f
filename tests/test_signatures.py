"""Every public name shows its real arguments to `inspect`, to `help` and to a type checker."""

import inspect
import pydoc
import re
import subprocess
import sys

import keras
import pytest

import keras_collators as kc
from keras_collators import compat
from keras_collators.data.store.preparing import job
from keras_collators.layers import options
from keras_collators.tokenizers.loading import pretrained

MODULES = {"kc": kc, "kc.data": kc.data, "kc.ops": kc.ops, "kc.testing": kc.testing}
PUBLIC = {
    f"{prefix}.{name}": getattr(module, name)
    for prefix, module in {**MODULES, "compat": compat}.items()
    for name in module.__all__
    if callable(getattr(module, name))
}
CLASSES = {name: value for name, value in PUBLIC.items() if inspect.isclass(value)}
PUBLIC |= {
    f"{owner}.{name}": getattr(cls, name)
    for owner, cls in CLASSES.items()
    for name, member in vars(cls).items()
    if isinstance(member, classmethod) and name != "from_config" and not name.startswith("_")
}
# The first takes a message's values, and the second whatever Keras's `fit` does.
OPEN_ENDED = {"kc.ops.require", "kc.data.resumable_fit"}
# These have one value that works, which is the default.
FIXED = dict.fromkeys((kc.PackingCollator, kc.FlatteningCollator), {"padding", "padding_side"})


def arguments(function):
    return inspect.signature(function).parameters


@pytest.mark.parametrize("name", sorted(PUBLIC.keys() - OPEN_ENDED))
def test_every_argument_has_a_name(name):
    """Annotate `**kwargs` as `Unpack[...]`, and give a function `keywords.spelled_out`."""
    assert not [p for p in arguments(PUBLIC[name]).values() if str(p).startswith("*")]


@pytest.mark.parametrize("name", CLASSES)
def test_a_class_shows_all_that_its_constructors_take(name):
    cls = CLASSES[name]
    _, *own = arguments(cls.__init__).values()
    wanted = {p.name for p in own if p.kind is not p.VAR_KEYWORD}
    if issubclass(cls, kc.Collator):
        wanted |= set(options.names(cls)) - FIXED.get(cls, set())
    if issubclass(cls, keras.Layer):
        wanted |= {"name", "dtype", "trainable"}
    assert set(arguments(cls)) == wanted

    heading = pydoc.render_doc(cls, renderer=pydoc.plaintext).split("\n |  \n")[0]
    assert not [word for word in wanted if not re.search(rf"\b{word}\b", heading)]


def test_an_inherited_argument_shows_its_default():
    shown = arguments(kc.MaskedLMCollator)
    assert (shown["padding"].default, shown["seed"].default) == ("longest", None)
    assert arguments(kc.PackingCollator)["return_position_ids"].default is True


def test_a_function_shows_all_that_it_hands_on():
    tokenizer = arguments(kc.Tokenizer).keys() - {"definition"}
    assert arguments(kc.Tokenizer.from_keras_hub).keys() - {"tokenizer"} == tokenizer
    assert arguments(kc.Tokenizer.from_pretrained).keys() >= tokenizer | pretrained._SETTINGS.keys()
    assert arguments(kc.FitFormat.for_model).keys() ^ arguments(kc.FitFormat) == {"model", "keys"}
    assert arguments(kc.data.prepare).keys() >= set(job._FILE_OPTIONS)
    for processor in (kc.ImageProcessor, kc.AudioProcessor):
        for loader in (processor.from_pretrained, processor.for_model):
            assert arguments(loader).keys() >= arguments(processor).keys()


def test_a_layer_and_a_subclass_keep_their_own_signatures():
    class Own(kc.Collator):
        def __init__(self, tokenizer, rate=0.1, **kwargs):
            super().__init__(tokenizer, **kwargs)

    assert str(inspect.signature(Own)) == "(tokenizer, rate=0.1, **kwargs)"
    assert next(iter(arguments(Own(kc.TokenizerSpec(9, 0))))) == "inputs"


@pytest.mark.slow
def test_mypy_takes_each_argument_and_rejects_a_misspelt_one(tmp_path, pytestconfig):
    lines = ["from typing import Any", "import keras_collators as kc"]
    lines += ["from keras_collators import compat", "value: Any = None"]
    wanted = []
    for name in sorted(PUBLIC.keys() - OPEN_ENDED):
        given = [f"{argument}=value" for argument in arguments(PUBLIC[name])]
        lines += [f"{name}({', '.join(each)})" for each in (given, [*given, "max_lenght=8"])]
        wanted.append(lines[-1])
    (program := tmp_path / "program.py").write_text("\n".join(lines), encoding="utf-8")
    command = [sys.executable, "-m", "mypy", program]
    output = subprocess.run(command, cwd=pytestconfig.rootpath, capture_output=True, text=True)
    errors = re.findall(r"program.py:(\d+): error: (.*)", output.stdout)
    assert [lines[int(number) - 1] for number, _ in errors] == wanted, output
    assert all('Unexpected keyword argument "max_lenght"' in message for _, message in errors)
