"""The table of set-ups is complete, and what it lowers to is linear in the width."""

import math
import re

import pytest
import tensorflow as tf

import keras_collators as kc
from keras_collators.base_layer import TensorLayer
from keras_collators.inspection.samples import SEED, Sample, Setup
from keras_collators.inspection.setups import SETUPS

BASES = {"Collator", "RandomCollator"}
ON_STRINGS = {"Tokenizer", "Detokenizer", "ChatTokenizer", "FillInTheMiddle", "AnswerExtractor"}
ON_MEDIA = {"ImageProcessor", "AudioProcessor"}
WIDTH = 32_768
# Values for each token. A comparison of all documents with each other would have over 40.
LINEAR = 16


@pytest.fixture(scope="module")
def wide():
    return Sample.random(1, WIDTH)


def largest_tensor(setup):
    """The most elements of any tensor in the program that XLA is given."""
    lowered = setup.function(xla=True).experimental_get_compiler_ir
    program = lowered(setup.dense_features(0), tf.constant(SEED))(stage="hlo")
    shapes = set(re.findall(r"\b(?:pred|[suf]\d+)\[([\d,<=]+)\]", program))
    return max(math.prod(map(int, re.findall(r"\d+", shape))) for shape in shapes)


def test_every_public_layer_on_ids_has_a_setup():
    sample = Sample.random(2, 16)
    covered = {type(stage).__name__ for build in SETUPS.values() for stage in build(sample).stages}
    public = {name: getattr(kc, name) for name in kc.__all__}
    layers = {n for n, v in public.items() if isinstance(v, type) and issubclass(v, TensorLayer)}
    assert "MaskedLMCollator" in layers
    assert not layers - BASES - ON_STRINGS - ON_MEDIA - covered


@pytest.mark.slow
@pytest.mark.parametrize("name", SETUPS)
def test_a_tensor_is_quadratic_only_where_an_output_is(name, wide):
    if SETUPS[name](Sample.random(1, 16)).square:
        assert largest_tensor(SETUPS[name](Sample.random(1, 64))) >= 64 * 64
    else:
        assert WIDTH <= largest_tensor(SETUPS[name](wide)) <= LINEAR * WIDTH


def test_a_search_under_xla_would_be_caught(wide):
    def search(batch):
        return tf.searchsorted(batch["starts"], batch["starts"])

    starts = wide.documents.row_starts()
    assert largest_tensor(Setup([search], {"starts": starts})) > LINEAR * WIDTH
