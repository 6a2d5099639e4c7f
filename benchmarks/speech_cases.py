"""`AudioProcessor` beside both of transformers' paths, from clips in memory to log-mel features."""

from collections.abc import Callable, Iterator
from unittest import mock

import numpy as np
import tensorflow as tf
import transformers
from transformers.models.whisper import feature_extraction_whisper

import keras_collators as kc
from benchmarks.harness import Case, Options, Run

_RATE, _BATCH_SIZE = 16000, 8
_SECONDS = {"1 to 15 s": (1, 15), "30 s": (30, 30)}


def cases(options: Options) -> Iterator[Case]:
    if not options.wants("AudioProcessor"):
        return
    rng = np.random.default_rng(0)
    for setting, (shortest, longest) in _SECONDS.items():
        lengths = rng.integers(shortest * _RATE, longest * _RATE + 1, _BATCH_SIZE)
        yield _case(setting, [rng.normal(0, 0.1, n).astype(np.float32) for n in lengths])


def _case(setting: str, clips: list[np.ndarray]) -> Case:
    layer, extractor = kc.AudioProcessor(), transformers.WhisperFeatureExtractor()
    batch = tf.RaggedTensor.from_row_lengths(np.concatenate(clips), list(map(len, clips)))
    traced = tf.function(layer, input_signature=[tf.RaggedTensorSpec([None, None], tf.float32)])

    def ours() -> np.ndarray:
        return np.asarray(traced(batch)["input_features"])

    def with_torch() -> np.ndarray:
        return extractor(clips, sampling_rate=_RATE, return_tensors="np").input_features

    def with_numpy() -> np.ndarray:
        # The extractor has no argument for this, and takes torch wherever that is installed.
        with mock.patch.object(feature_extraction_whisper, "is_torch_available", lambda: False):
            return with_torch()

    def counted(work: Callable[[], np.ndarray]) -> Run:
        return lambda: len(work())

    peers = {"transformers (NumPy)": with_numpy}
    if transformers.is_torch_available():
        peers["transformers (torch)"] = with_torch
    expected = np.asarray(layer(batch)["input_features"])
    for peer in peers.values():
        np.testing.assert_allclose(peer(), expected, rtol=0, atol=1e-4)
    runs = {name: counted(peer) for name, peer in peers.items()}
    return Case("AudioProcessor", f"{len(clips)} clips of {setting}", "clip", counted(ours), runs)
