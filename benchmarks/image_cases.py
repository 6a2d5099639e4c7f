"""JPEG files to normalised pixels, against Pillow and transformers on a thread for each core."""

import io
import os
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import tensorflow as tf
import transformers
from PIL import Image

import keras_collators as kc
from benchmarks.harness import Case, Options, Run

_NAME = "JPEG to pixels"
_BATCH, _STEPS = 16, 4
_CLOCKS = {"elapsed": time.perf_counter, "CPU time": time.process_time}


def cases(options: Options) -> Iterator[Case]:
    if options.wants(_NAME):
        files = [_photo(seed) for seed in range(_BATCH)]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            for side in (224, 896):
                yield from _resizing(files, side, pool)


def _photo(seed: int) -> bytes:
    """Smooth colours with grain, which compress about as well as a photograph."""
    rng, file = np.random.default_rng(seed), io.BytesIO()
    smooth = Image.fromarray(rng.integers(0, 256, (60, 80, 3), np.uint8)).resize((640, 480))
    grainy = np.asarray(smooth) + rng.normal(0, 5, (480, 640, 3))
    Image.fromarray(grainy.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=85)
    return file.getvalue()


def _resizing(files: list[bytes], side: int, pool: ThreadPoolExecutor) -> Iterator[Case]:
    processor, encoded = kc.ImageProcessor(side), tf.constant(files)
    theirs = transformers.ViTImageProcessorPil(size={"height": side, "width": side})

    def with_pillow() -> np.ndarray:
        batch = np.empty((len(files), side, side, 3), np.float32)

        def fill(file: bytes, pixels: np.ndarray) -> None:
            image = Image.open(io.BytesIO(file)).resize((side, side), Image.BILINEAR)
            np.multiply(np.asarray(image), np.float32(2 / 255), out=pixels)
            pixels -= 1

        list(pool.map(fill, files, batch))
        return batch

    def with_transformers() -> np.ndarray:
        each = pool.map(lambda file: theirs(Image.open(io.BytesIO(file))).pixel_values[0], files)
        return np.stack(list(each)).transpose(0, 2, 3, 1)

    peers = {"Pillow": with_pillow, "transformers": with_transformers}
    for peer in peers.values():
        assert np.abs(processor(encoded).numpy() - peer()).max() < 1.001 * 2 / 255
    for name, clock in _CLOCKS.items():
        ours = _timed(lambda: processor(encoded), clock)
        runs = {peer: _timed(work, clock) for peer, work in peers.items()}
        yield Case(_NAME, f"640 × 480 to {side} × {side}, {name}", "image", ours, runs)


def _timed(work: Callable[[], object], clock: Callable[[], float]) -> Run:
    def run() -> tuple[float, int]:
        start = clock()
        for _ in range(_STEPS):
            work()
        return clock() - start, _STEPS * _BATCH

    return run
