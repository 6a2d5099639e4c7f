"""Clips in any format that libsndfile reads, as one channel of floats at the rate asked for."""

import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_collators.data.sources.media_files import MediaFolder
from keras_collators.keys import SAMPLING_RATE


def require_libraries(function: str) -> None:
    try:
        import soundfile  # noqa: F401
        import soxr  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{function} needs soundfile and soxr to read clips: pip install soundfile soxr"
        ) from error


def check_clip(value: Any, folder: MediaFolder, rate: int | None) -> None:
    if not _has_samples(value):
        folder.check(value)


def read_clip(value: Any, folder: MediaFolder, rate: int | None) -> tuple[np.ndarray, int]:
    """The samples, and their rate, which with no `rate` is the clip's own."""
    import soundfile
    import soxr

    samples, own = soundfile.read(
        io.BytesIO(folder.read(value)[0]), dtype="float32", always_2d=True
    )
    samples = samples.mean(1)
    return (soxr.resample(samples, own, rate) if rate and rate != own else samples), rate or own


def _has_samples(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("array") is not None and SAMPLING_RATE in value
