"""Clips in any format that libsndfile reads, as one channel of floats at the rate asked for.

libsndfile gives what it can of a damaged file, and of some sound ones only the start. Either would
part a clip from its transcript in silence, so most of this is about getting the whole or an error.
"""

import functools
import io
import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from keras_collators.data.sources.media_files import MediaFolder
from keras_collators.keys import SAMPLING_RATE

MAX_SAMPLES = 2**27
_BLOCK_SAMPLES = 2**20
# What libsndfile notes when a WAV, AIFF or AU file has less sound than its header says.
_SHORT = re.compile(r"^ *(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
# A program that writes to a pipe can't know the size, and gives one of about 2 or 4 GiB.
_UNKNOWN_SIZE = 0x7F000000
_SECOND_OGG = re.compile(rb"OggS\x00[\x04\x05].*?OggS\x00\x02", re.DOTALL)
_MP3_START = re.compile(rb"ID3|\xff[\xe0-\xff]")
_MP3_FRAME_BYTES = 2881  # The most that one can have.


class _Decoded(NamedTuple):
    samples: np.ndarray
    rate: int
    format: str
    stated_samples: int
    notes: str
    bytes_read: int


def require_libraries(function: str) -> None:
    try:
        import soundfile  # noqa: F401
        import soxr  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(
            f"{function} needs soundfile and soxr to read clips: pip install soundfile soxr"
        ) from error


def check_clip(value: Any, folder: MediaFolder, rate: int | None) -> None:
    """Raises what `read_clip` would for a path, without opening it."""
    if not _has_samples(value):
        folder.check(value)


def read_clip(value: Any, folder: MediaFolder, rate: int | None) -> tuple[np.ndarray, int]:
    """The samples, and their rate, which with no `rate` is the clip's own.

    `value` is what `folder` reads, or `{"array", "sampling_rate"}`.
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
    if rate and rate != own:
        _check_length(name, len(samples) * rate // own)
        samples = soxr.resample(samples, own, rate)
    return samples, rate or int(own)


def _has_samples(value: Any) -> bool:
    return isinstance(value, Mapping) and value.get("array") is not None


def _whole(content: bytes, name: str) -> tuple[np.ndarray, int]:
    found = _decoded(content, name)
    is_cut = _is_noted_as_cut(found.notes)
    is_joined = found.format == "OGG" and _SECOND_OGG.search(content)
    if found.format == "MP3" and _states_length(content):
        is_cut = len(found.samples) < found.stated_samples
        rest = content[found.bytes_read :]
        is_joined = len(rest) > 2 * _MP3_FRAME_BYTES and _MP3_START.match(rest)
    elif found.format == "MP3" and len(found.samples) == found.stated_samples:
        # libsndfile stops at a length that it guesses from the file's size and first bit rate,
        # which may be 20 times the others. Behind a large blank tag, the guess is long enough.
        size = min(20 * len(content), 2**28 - 1)
        tag = b"ID3\3\0\0" + bytes(size >> shift & 127 for shift in (21, 14, 7, 0)) + bytes(size)
        found = _decoded(tag + content, name)
    elif found.format == "FLAC":  # One that does not know its length states the largest number.
        is_cut = len(found.samples) < found.stated_samples < 2**62
    if is_cut:
        raise ValueError(
            f"{name} is cut short, after {len(found.samples) / found.rate:.2f} s. Fetch it again, "
            "or if that is all of it, encode it anew."
        )
    if is_joined:
        raise ValueError(
            f"{name} is several files joined end to end, of which only the first can be read. "
            "Encode it anew, as with: ffmpeg -i FILE NEW.flac"
        )
    return found.samples, found.rate


def _decoded(content: bytes, name: str) -> _Decoded:
    import soundfile

    stream, blocks, count = io.BytesIO(content), [np.zeros(0, np.float32)], 0
    try:
        with _forward_only()(stream) as file:
            size = min(_BLOCK_SAMPLES // file.channels, file.frames + 1)
            while len(block := file.read(size, "float32", always_2d=True)):
                _check_length(name, count := count + len(block))
                # NumPy's own mean is ten times as slow along so short an axis.
                blocks.append(functools.reduce(np.add, block.T) / np.float32(file.channels))
            facts = file.samplerate, file.format, file.frames, file.extra_info
    except soundfile.LibsndfileError as error:
        raise ValueError(
            f"{name} is damaged, cut short, or not WAV, FLAC, MP3, Vorbis or Opus (error "
            f"{error.code}). Convert AAC, M4A, WebM and others first: ffmpeg -i FILE NEW.flac"
        ) from None
    return _Decoded(np.concatenate(blocks), *facts, stream.tell())


@functools.cache
def _forward_only() -> type:
    import soundfile

    # soundfile seeks after each read. That fails in a FLAC file of unknown length, and makes an
    # MP3 decoder forget what the next frame needs.
    return type("ForwardOnly", (soundfile.SoundFile,), {"seekable": lambda self: False})


def _is_noted_as_cut(notes: str) -> bool:
    # Some writers count the header's own bytes as sound.
    sizes = [(int(stated), int(real)) for stated, real in _SHORT.findall(notes)]
    if any(real + 64 < stated < _UNKNOWN_SIZE for stated, real in sizes):
        return True
    # Browsers leave the end of an Ogg stream unmarked, but they do finish its last page.
    is_inside_page = "lacks an end-of-stream" in notes and "Junk after the last page" in notes
    return is_inside_page or "does not match value from 'ds64'" in notes


def _states_length(mp3: bytes) -> bool:
    """Whether the first frame, behind any tags, is the header in which encoders count the rest."""
    start = 0
    while mp3.startswith(b"ID3", start):
        start += 10 + functools.reduce(
            lambda size, b: size << 7 | b, mp3[start + 6 : start + 10], 0
        )
    return bool(re.search(rb"\0(Xing|Info)\0\0\0", mp3[start : start + 64]))


def _check_length(name: str, count: float) -> None:
    if count > MAX_SAMPLES:
        raise ValueError(f"{name} passes the limit of {MAX_SAMPLES:,} samples. Cut it into parts.")
