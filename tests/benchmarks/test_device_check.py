"""The two-step check for a machine without TensorFlow, on JAX's CPU client."""

import os
import subprocess
import sys

import numpy as np
import pytest

from benchmarks import export_stablehlo

pytestmark = pytest.mark.slow

WITHOUT_TENSORFLOW = """
import runpy, sys
sys.modules["tensorflow"] = sys.modules["keras_collators"] = None
runpy.run_path("benchmarks/run_stablehlo.py", run_name="__main__")
"""


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stablehlo")
    size = [str(folder), "--batch-size", "4", "--width", "40"]
    export_stablehlo.main([*size, "--form", "dense"])
    export_stablehlo.main([*size, "--form", "ragged", "--only", "masked_lm,flattening,choice"])
    return folder


@pytest.fixture
def run(pytestconfig):
    return lambda folder: subprocess.run(
        [sys.executable, "-c", WITHOUT_TENSORFLOW, folder, "--calls", "1"],
        cwd=pytestconfig.rootpath,
        env={**os.environ, "JAX_PLATFORMS": "cpu"},
        capture_output=True,
        text=True,
    )


def test_every_program_gives_tensorflows_outputs(exported, run):
    result = run(exported)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("| equal |") == len(list(exported.iterdir())) > 20


def test_one_wrong_label_is_found(exported, run, tmp_path):
    stored = dict(np.load(exported / "masked_lm-dense.npz"))
    stored["expected/labels"][0, 0] += 1
    np.savez(tmp_path / "changed.npz", **stored)
    result = run(tmp_path)
    assert result.returncode == 1
    assert "| changed | DIFFER: labels |" in result.stdout
