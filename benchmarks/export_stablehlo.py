"""Step one of the device check: writes each layer's StableHLO, inputs and expected outputs.

The expected outputs come from plain TensorFlow kernels, with no XLA. Step two is run_stablehlo.py.
"""

import argparse
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from keras_collators.inspection import setups
from keras_collators.inspection.samples import SEED, Sample, Setup
from keras_collators.ops import compilation
from keras_collators.ops.rows import Feature


def export(setup: Setup, batch: Mapping[str, Feature], path: Path) -> None:
    arguments = batch, tf.constant(SEED)
    module = setup.function(xla=True).experimental_get_compiler_ir(*arguments)(stage="stablehlo")
    inputs = tf.nest.flatten(arguments, expand_composites=True)
    with compilation.without_xla():
        outputs = setup.run(*arguments)
    expected = {f"expected/{name}": value for name, value in sorted(outputs.items())}
    np.savez_compressed(path, *inputs, module=np.frombuffer(module.encode(), np.uint8), **expected)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--batch-size", type=int, default=64)
    parser.add_argument("--width", type=int, default=512)
    parser.add_argument("--only", default="", help="parts of names, separated by commas")
    parser.add_argument("--form", choices=["dense", "ragged"], help="of the ids (default: both)")
    arguments = parser.parse_args(argv)
    sample = Sample.random(arguments.batch_size, arguments.width)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for name in setups.named(arguments.only):
        setup = setups.SETUPS[name](sample)
        forms = {"ragged": dict(setup.features), "dense": setup.dense_features(sample.pad_id)}
        for form, batch in forms.items():
            if setup.static and arguments.form in (None, form):
                export(setup, batch, arguments.folder / f"{name}-{form}.npz")


if __name__ == "__main__":
    main()
