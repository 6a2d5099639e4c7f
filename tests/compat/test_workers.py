"""Copies of a collator, and a data loader's workers, never hang and never repeat a mask."""

import copy
import json
import pickle
import subprocess
import sys

import keras
import pytest

import keras_collators as kc
from keras_collators import compat
from tests.layers.common import SPEC

EXAMPLES = [list(range(5, 90))] * 2


def targets(collator):
    return (collator(EXAMPLES)["labels"] != -100).tobytes()


@pytest.mark.slow
def test_torch_data_loader(pytestconfig):
    command = [sys.executable, "-m", "tests.compat.data_loader"]
    report = json.loads(subprocess.check_output(command, cwd=pytestconfig.rootpath))
    masks = report["forked"] + report["main"] + report["spawned"]
    assert len(set(masks)) == len(masks) == 4 + 1 + 2
    assert 'multiprocessing_context="spawn"' in report["error"]


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (compat.DataCollatorForLanguageModeling, {"seed": 0}),
        (compat.DataCollatorForPermutationLanguageModeling, {}),
    ],
)
def test_each_copy_draws_its_own_masks(build, options):
    keras.utils.set_random_seed(0)
    collator = build(SPEC, **options)
    pickled = pickle.dumps(collator)
    copies = [pickle.loads(pickled), pickle.loads(pickled), copy.copy(collator)]
    assert len({targets(each) for each in [collator, *copies]}) == 4


def test_a_changed_field_does_not_start_the_masks_again():
    collator = compat.DataCollatorForLanguageModeling(SPEC, seed=0)
    first = targets(collator)
    collator.mask_replace_prob = 0.7
    assert targets(collator) != first


def test_the_original_draws_the_layers_series():
    collator = compat.DataCollatorForLanguageModeling(SPEC, seed=7)
    layer = kc.MaskedLMCollator(SPEC, seed=7)
    for _ in range(2):
        assert collator(EXAMPLES)["labels"].tolist() == layer(EXAMPLES)["labels"].numpy().tolist()
