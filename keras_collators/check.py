"""Runs every layer on ids on a GPU or TPU, compares its outputs with the CPU's, and times it.

    python -m keras_collators.check

The exit status is 1 if a layer fails or differs.
"""

import argparse
import statistics
import sys
import time
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_collators.inspection import setups
from keras_collators.inspection.samples import SEED, Sample, Setup
from keras_collators.ops import compilation

_CPU = "/CPU:0"
_NO_DEVICE = (
    "TensorFlow sees no GPU or TPU here, so none is checked. This compares XLA with plain kernels, "
    "both on the CPU."
)


class Result(NamedTuple):
    """The outputs that differ, the seconds of the first call, and the median of later ones."""

    different: list[str]
    first_call: float
    call: float


def find_device() -> str | None:
    """This machine's first TPU or GPU, ready for use."""
    if tf.config.list_physical_devices("TPU"):
        resolver = tf.distribute.cluster_resolver.TPUClusterResolver("local")
        tf.tpu.experimental.initialize_tpu_system(resolver)
        return "/TPU:0"
    return "/GPU:0" if tf.config.list_physical_devices("GPU") else None


def compare(setup: Setup, pad_id: int, device: str, calls: int) -> Result:
    """Runs a set-up with XLA on `device`, against plain kernels on the CPU."""
    with tf.device(_CPU), compilation.without_xla():
        inputs = setup.dense_features(pad_id), tf.constant(SEED)
        expected = setup.run(*inputs)
    compiled, seconds = setup.function(xla=True), []
    with tf.device(device):
        inputs = tf.nest.map_structure(tf.identity, inputs)
        for _ in range(1 + calls):
            start = time.perf_counter()
            found = compiled(*inputs)
            tf.test.experimental.sync_devices()  # A call returns before the device has finished.
            seconds.append(time.perf_counter() - start)
    different = [name for name, wanted in expected.items() if not _same(found[name], wanted)]
    return Result(different, seconds[0], statistics.median(seconds[1:]))


def _same(found: tf.Tensor, wanted: tf.Tensor) -> bool:
    """Integers must be equal. Floats may differ in the digits that a device's softmax rounds."""
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return False
    is_float = wanted.dtype.is_floating
    return np.allclose(found, wanted, 1e-4, 0) if is_float else np.array_equal(found, wanted)


def _arguments(argv: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m keras_collators.check", description=__doc__.splitlines()[0]
    )
    parser.add_argument("--batch-size", type=int, default=16, help="rows in a batch (16)")
    parser.add_argument("--width", type=int, default=512, help="tokens in a row (512)")
    parser.add_argument("--calls", type=int, default=20, help="timed calls of each layer (20)")
    parser.add_argument("--only", default="", help="parts of names, separated by commas")
    arguments = parser.parse_args(argv)
    if min(arguments.batch_size, arguments.calls) < 1 or arguments.width < 16:
        parser.error("--batch-size and --calls must be at least 1, and --width at least 16")
    if not setups.named(arguments.only):
        parser.error(f"--only {arguments.only!r} is in none of: {', '.join(setups.SETUPS)}")
    return arguments


def main(argv: list[str] | None = None) -> int:
    arguments, device = _arguments(argv), find_device()
    place = _describe(device) if device else "the CPU"
    print(f"Comparing XLA on {place} with plain kernels on the CPU." if device else _NO_DEVICE)
    print(f"TensorFlow {tf.__version__}, batches of {arguments.batch_size} x {arguments.width}\n")
    print(f"{'Set-up':28}{'First call':>12}{'A call':>14}  Outputs")
    with tf.device(_CPU):
        sample = Sample.random(arguments.batch_size, arguments.width)
    names, wrong, start = setups.named(arguments.only), [], time.perf_counter()
    for name in names:
        try:
            with tf.device(_CPU):
                setup = setups.SETUPS[name](sample)
            result = compare(setup, sample.pad_id, device or _CPU, arguments.calls)
        except (tf.errors.OpError, ValueError) as error:  # The other layers may yet run.
            print(f"{name:54}  FAILED\n{error}\n", flush=True)
            wrong.append(name)
            continue
        verdict = f"DIFFER: {', '.join(result.different)}" if result.different else "equal"
        times = f"{result.first_call:10.1f} s{result.call * 1e6:11,.0f} us"
        print(f"{name:28}{times}  {verdict}", flush=True)
        wrong += [name] * bool(result.different)
    took = time.perf_counter() - start
    print(
        f"\n{len(names) - len(wrong)} of {len(names)} set-ups are equal on {place} ({took:.0f} s)."
    )
    if wrong:
        print(f"Collate these in tf.data, and not in a compiled step: {', '.join(wrong)}.")
    if not device:
        print("This says nothing about a GPU or TPU.")
    return int(bool(wrong))


def _describe(device: str) -> str:
    kind = tf.DeviceSpec.from_string(device).device_type
    details = tf.config.experimental.get_device_details(tf.config.list_physical_devices(kind)[0])
    return f"{kind}:0 ({details['device_name']})" if "device_name" in details else f"{kind}:0"


if __name__ == "__main__":
    sys.exit(main())
