"""Clips in any format that libsndfile reads, as one channel of floats at the rate asked for."""

import functools
import io
from collections.abc import Mapping
from typing import Any

import numpy as np

from keras_collators.data.sources import audio_containers, audio_spans
from keras_collators.data.sources.media_files import MediaFolder
from keras_collators.keys import SAMPLING_RATE

MAX_SAMPLES = 2**27
_BLOCK_SAMPLES = 2**20
# An average of n unrelated channels keeps an nth of their power. Far less means that they cancel.
_CANCELLED = 0.01
_SILENT = 1e-6  # The power of a sample at -60 dB.


def require_libraries(function: str) -> None:
    try:
        import soundfile  # noqa: F401
        import soxr  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{function} needs soundfile and soxr to read clips: pip install soundfile soxr"
        ) from error


def check_clip(value: Any, folder: MediaFolder) -> None:
    """Raises what `read_clip` would for a path, without opening it."""
    if not _has_samples(value):
        folder.check(value)


def read_clip(
    value: Any, folder: MediaFolder, rate: int | None, row: Mapping[str, Any]
) -> tuple[np.ndarray, int]:
    """The samples, and their rate, which with no `rate` is the clip's own.

    `value` is what `folder` reads, or `{"array", "sampling_rate"}`. `row` has the values beside it.
    """
    import soxr

    if _has_samples(value):
        name, own = "the clip", value.get(SAMPLING_RATE)
        samples = np.array(value["array"], np.float32)
        if not isinstance(own, int | float) or not own >= 1 or own % 1:
            raise ValueError(
                f"the clip is a list of samples, and its rate is {own!r}. Give the rate in Hz in a "
                f"column '{SAMPLING_RATE}', or in that key beside 'array'."
            )
    else:
        content, path = folder.read(value)
        name = f"'{path}'"
        samples, own = _whole(content, name)
    if not len(samples):
        raise ValueError(f"{name} has no samples. Record it again, or delete its row.")
    if not np.isfinite(samples).all():
        raise ValueError(
            f"{name} has samples that are NaN or infinite. Mend it, or delete its row."
        )
    for stated in (row, value) if isinstance(value, Mapping) else (row,):
        audio_spans.refuse_part(stated, name, len(samples), int(own))
    if rate and rate != own:
        _check_length(name, len(samples) * rate // own)
        samples = soxr.resample(samples, own, rate)
    return samples, rate or int(own)


def _has_samples(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("array") is not None


def _whole(content: bytes, name: str) -> tuple[np.ndarray, int]:
    content = audio_containers.untagged(content)
    found = _decoded(content, name)
    if mended := audio_containers.mended(content, found):
        content, found = mended, _decoded(mended, name)
    if fault := audio_containers.fault(content, found):
        raise ValueError(f"{name} {fault}")
    return found.samples, found.rate


def _decoded(content: bytes, name: str) -> audio_containers.Decoded:
    import soundfile

    stream, blocks, count = io.BytesIO(content), [np.zeros(0, np.float32)], 0
    power = 0.0  # Of the average channel, as opposed to that of the channels' average.
    try:
        with _forward_only()(stream) as file:
            size = min(_BLOCK_SAMPLES // file.channels, file.frames + 1)
            while len(block := file.read(size, "float32", always_2d=True)):
                _check_length(name, count := count + len(block))
                # NumPy's own mean is ten times as slow along so short an axis.
                blocks.append(functools.reduce(np.add, block.T) / np.float32(file.channels))
                power += _power(block) / file.channels if file.channels > 1 else 0
            facts = file.samplerate, file.format, file.frames, file.extra_info
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"{name} is damaged, cut short, several files joined, or not WAV, FLAC, MP3, Vorbis or "
            f"Opus (error {error.code}). Convert AAC, M4A, WebM and others first: "
            "ffmpeg -i FILE NEW.flac"
        ) from None
    samples = np.concatenate(blocks)
    if power > count * _SILENT and _power(samples) < power * _CANCELLED:
        raise ValueError(
            f"{name} has channels in opposite phase, whose average is nearly silent. Keep one of "
            "them, as with: ffmpeg -i FILE -af 'pan=mono|c0=c0' NEW.flac"
        )
    return audio_containers.Decoded(samples, *facts, stream.read())


def _power(samples: np.ndarray) -> float:
    # np.dot would wake the threads of BLAS, which takes longer than the sum.
    return float(np.einsum("i,i", samples.ravel(), samples.ravel()))


@functools.cache
def _forward_only() -> type:
    import soundfile

    # soundfile seeks after each read. That fails in a FLAC file of unknown length, and makes an
    # MP3 decoder forget what the next frame needs.
    return type("ForwardOnly", (soundfile.SoundFile,), {"seekable": lambda self: False})


def _check_length(name: str, count: float) -> None:
    if count > MAX_SAMPLES:
        raise ValueError(f"{name} passes the limit of {MAX_SAMPLES:,} samples. Cut it into parts.")
