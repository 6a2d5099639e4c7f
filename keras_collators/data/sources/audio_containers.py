"""Tells whether libsndfile has decoded all of a file, and helps it where it would not.

It gives what it can of a damaged file, and of some sound ones only the start. Either would part a
clip from its transcript in silence.
"""

import functools
import re
from typing import NamedTuple

import numpy as np

# What libsndfile notes when a WAV, AIFF or AU file has less sound than its header says.
_SHORT = re.compile(r"^ *(?:data|SSND|Data Size) *: (\d+) \(should be (\d+)\)", re.MULTILINE)
# A program that writes to a pipe can't know the size, and gives one of 1 to 4 GB.
_UNKNOWN_SIZE = 10**9
_LEAST_SOUND_BYTES = 1024
_TAG_OR_PADDING = re.compile(rb"\0*+(?:\Z|TAG|ID3|APETAGEX)")
_CHUNK = re.compile(rb"\0?(?!RIFF)[\w ]{4}(....)", re.DOTALL)
_SECOND_OGG = re.compile(rb"OggS\x00[\x04\x05].*?OggS\x00\x02", re.DOTALL)
_MP3_FRAME_STARTS = [bytes([0xFF, second]) for second in b"\xe2\xe3\xf2\xf3\xfa\xfb"]
_MP3_COUNT = re.compile(rb"\0(Xing|Info)\0\0\0")
_MP3_FRAME_BYTES = 2881  # The most that one can have.
_ID3V1_BYTES = 128
_ENCODE = "Encode it anew, as with: ffmpeg {}-i FILE NEW.flac"


class Decoded(NamedTuple):
    samples: np.ndarray
    rate: int
    format: str
    stated_samples: int
    notes: str
    unread: bytes


def untagged(content: bytes) -> bytes:
    """Taggers put the tags of MP3 on any file, and libsndfile takes some of them for damage."""
    while content.startswith(b"ID3") and len(content) > 10:
        size = functools.reduce(lambda size, byte: size << 7 | byte, content[6:10], 0)
        footer = 10 if content[5] & 16 else 0
        # Some taggers leave their padding out of the size.
        content = content[10 + size + footer :].lstrip(b"\0")
    is_tagged = content.startswith(b"fLaC") and content[-_ID3V1_BYTES:].startswith(b"TAG")
    return content[:-_ID3V1_BYTES] if is_tagged else content


def mended(content: bytes, found: Decoded) -> bytes | None:
    """The file in a form that libsndfile reads to its end, if it has stopped at a mere guess."""
    if (size := len(_past_wav(content))) and content[-size - 8 : -size] == b"data\0\0\0\0":
        # A recorder that can't go back to the header leaves the size 0 there.
        return content[: -size - 4] + b"\xff" * 4 + content[-size:]
    is_guess = found.format == "MP3" and not _states_length(content)
    if is_guess and len(found.samples) == found.stated_samples:
        # The guess follows from the file's size and its first bit rate, which may be 20 times the
        # others. Behind a large blank tag, it is long enough.
        size = min(20 * len(content), 2**28 - 1)
        tag = b"ID3\3\0\0" + bytes(size >> shift & 127 for shift in (21, 14, 7, 0))
        return tag + bytes(size) + content
    return None


def fault(content: bytes, found: Decoded) -> str | None:
    """What keeps the samples from being the file's whole sound, and the fix."""
    seconds = len(found.samples) / found.rate
    if _is_joined(content, found):
        return (
            "is several files joined end to end, of which only the first can be read. "
            + _ENCODE.format("")
        )
    if _is_cut(content, found):
        return (
            f"is cut short or has gaps, and only {seconds:.2f} s of it can be read. Fetch it "
            "again, or if that is all of it, encode it anew."
        )
    if rest := _past_wav(content):
        return (
            f"goes on for {len(rest):,} bytes after the {seconds:.2f} s that its header states. "
            + _ENCODE.format("-ignore_length 1 ")
        )
    if "stream has extraneous header packets" in found.notes:
        return "has sound in its header, which would be lost. " + _ENCODE.format("")
    if "Ambiguous information in 'fmt '" in found.notes:
        return "has 24-bit samples in 4 bytes each, and does not say how. Save it as 16-bit PCM."
    return None


def _is_cut(content: bytes, found: Decoded) -> bool:
    # Some writers count the header's own bytes as sound.
    sizes = [(int(stated), int(real)) for stated, real in _SHORT.findall(found.notes)]
    if any(real + 64 < stated < _UNKNOWN_SIZE for stated, real in sizes):
        return True
    # Browsers leave the end of an Ogg stream unmarked, but they do finish its last page.
    if "lacks an end-of-stream" in found.notes and "Junk after the last page" in found.notes:
        return True
    if found.format in ("FLAC", "OGG") or (found.format == "MP3" and _states_length(content)):
        # A file that does not know its length states the largest number.
        return len(found.samples) < found.stated_samples < 2**62
    return "does not match value from 'ds64'" in found.notes


def _is_joined(content: bytes, found: Decoded) -> bool:
    if found.format != "MP3":
        return found.format == "OGG" and bool(_SECOND_OGG.search(content))
    # The decoder stops at the stated length, or where the rate or the channels change.
    least = max(8, len(found.unread) // _MP3_FRAME_BYTES)
    return any(found.unread.count(start) > least for start in _MP3_FRAME_STARTS)


def _past_wav(content: bytes) -> bytes:
    """What follows the sound of a WAV file, unless that is a chunk, a tag or padding."""
    end, kind = 12, b""
    while content.startswith(b"RIFF") and kind != b"data" and end < len(content):
        kind, size = content[end : end + 4], int.from_bytes(content[end + 4 : end + 8], "little")
        end += 8 + size + (size % 2 if kind != b"data" else 0)
    rest = content[end:] if kind == b"data" else b""
    if len(rest) < _LEAST_SOUND_BYTES or _TAG_OR_PADDING.match(rest):
        return b""
    chunk = _CHUNK.match(rest)
    return b"" if chunk and int.from_bytes(chunk[1], "little") <= len(rest) else rest


def _states_length(mp3: bytes) -> bool:
    """Whether the first frame is the header in which encoders count the rest."""
    return bool(_MP3_COUNT.search(mp3, 0, 64))
