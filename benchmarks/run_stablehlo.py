"""Step two of the device check: runs, compares and times what export_stablehlo.py wrote.

Needs only JAX and NumPy, and uses JAX's default device through PJRT.
"""

import argparse
import statistics
import sys
import time
from pathlib import Path

import jax
import jax.extend
import numpy as np


def same(found: np.ndarray, wanted: np.ndarray) -> bool:
    """Integers must be equal. Floats may differ in the digits that a device's softmax rounds."""
    if (found.dtype, found.shape) != (wanted.dtype, wanted.shape):
        return False
    is_float = wanted.dtype.kind == "f"
    return np.allclose(found, wanted, 1e-4, 0) if is_float else np.array_equal(found, wanted)


def check(path: Path, calls: int) -> tuple[list[str], float, float]:
    """The outputs that differ, the seconds to compile, and the median seconds of a call."""
    device, stored = jax.devices()[0], dict(np.load(path))
    inputs = [jax.device_put(stored[name], device) for name in stored if name.startswith("arr_")]
    expected = {name: stored[name] for name in stored if name.startswith("expected/")}
    options = jax.extend.backend.get_compile_options(num_replicas=1, num_partitions=1)
    start = time.perf_counter()
    program = device.client.compile_and_load(stored["module"].tobytes(), [device], options)
    compile_seconds = time.perf_counter() - start

    outputs = map(np.asarray, program.execute(inputs))
    different = [
        name.removeprefix("expected/")
        for (name, wanted), output in zip(expected.items(), outputs, strict=True)
        if not same(output, wanted)
    ]
    seconds = []
    for _ in range(calls):
        start = time.perf_counter()
        jax.block_until_ready(program.execute(inputs))
        seconds.append(time.perf_counter() - start)
    return different, compile_seconds, statistics.median(seconds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--calls", type=int, default=200)
    arguments = parser.parse_args()
    paths = sorted(arguments.folder.glob("*.npz"))
    if not paths:
        parser.error(f"{arguments.folder} has no .npz file. Run export_stablehlo.py first.")
    jax.config.update("jax_enable_x64", True)  # Row splits and seeds have 64 bits.
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}\n")
    print("| Program | Outputs | Compile | A call |\n|---|---|--:|--:|")
    failed = False
    for path in paths:
        different, compile_seconds, seconds = check(path, arguments.calls)
        verdict = f"DIFFER: {', '.join(different)}" if different else "equal"
        print(f"| {path.stem} | {verdict} | {compile_seconds:.1f} s | {seconds * 1e6:,.0f} µs |")
        failed |= bool(different)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
