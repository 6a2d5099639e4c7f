"""Finding files by name, pattern or URL, opening them, and telling whether they have changed."""

import bz2
import contextlib
import glob
import gzip
import io
import lzma
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, BinaryIO

Path = str | os.PathLike[str]
Files = Path | Iterable[Path]

_SAMPLE_BYTES, _SAMPLED_BYTES = 2**12, 2**24
_REQUEST_BYTES = 2**20
_MAGIC = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bz2>BZh[1-9](?:1AY&SY|\x17rE8P))|(?P<xz>\xfd7zXZ\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|[P-_]\*M\x18)|(?P<lfs>version https://git-lfs\.)"
    rb"|(?P<zip>PK\x03\x04)|(?P<archive>(?s:.{257})ustar(?:\0|  \0)|7z\xbc\xaf|Rar!\x1a)"
)
_NO_DATA = {
    "lfs": "a Git LFS pointer, which only stands for the data. Fetch that with `git lfs pull`.",
    "zip": "a zip archive or a workbook. Unpack it, or save the sheet as CSV.",
    "archive": "an archive of files. Unpack it, and name the files in it.",
}


def find_files(function: str, files: Files) -> list[str]:
    """Lists files in the order given, and those of a pattern or a folder in sorted order."""
    names = list(files) if isinstance(files, Iterable) and not isinstance(files, str) else [files]
    if not names:
        raise ValueError(f"{function}: the list of files is empty.")
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(
                f"{function} needs a file's name, a pattern such as 'corpus/*.txt', or a list of "
                f"them. Got {type(name).__name__}."
            )
    return [path for name in names for path in _matches(function, os.fspath(name))]


def open_stored(path: str) -> BinaryIO:
    if "://" not in path:
        return open(path, "rb")
    system, place = locate(path)
    return system.open(place, "rb", block_size=_REQUEST_BYTES)


def stored_size(path: str) -> int:
    system, place = locate(path)
    return system.size(place)


def stored_facts(url: str) -> dict[str, Any]:
    """What the server says of an object now, under lower-case keys."""
    system, place = locate(url)
    system.invalidate_cache()
    return {key.lower(): value for key, value in system.info(place).items()}


def compression(function: str, path: str) -> str | None:
    """By the first bytes, since a download often keeps a name that no longer fits."""

    def first_bytes_say(kind: str | None) -> str | None:
        with open_unzipped(function, path, kind) as file:
            match = _MAGIC.match(file.read(512))
        if (found := match.lastgroup if match else None) in _NO_DATA:
            raise ValueError(f"{function}: '{path}' is {_NO_DATA[found]}")
        return found

    if (kind := first_bytes_say(None)) and first_bytes_say(kind):
        raise ValueError(f"{function}: '{path}' is compressed twice. Unpack it once.")
    return kind


@contextlib.contextmanager
def open_unzipped(function: str, path: str, kind: str | None) -> Iterator[BinaryIO]:
    """Opens a file whose `compression` is `kind`."""
    with open_stored(path) as stored, unzipped(function, path, kind, stored) as file:
        yield file


@contextlib.contextmanager
def unzipped(function: str, path: str, kind: str | None, file: BinaryIO) -> Iterator[BinaryIO]:
    if kind is None:
        yield file
        return
    unzip: Any = {"gzip": gzip.open, "zstd": _zstd}.get(kind)
    try:
        yield unzip(file) if unzip else io.BufferedReader(_Streams(file, kind))
    except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
        if "too much memory" in str(error):
            raise ValueError(
                f"{function}: '{path}' has a zstd window of over 128 MiB. Compress it again: "
                "zstd -dc --long=31 FILE | zstd -o NEW"
            ) from None
        raise ValueError(f"{function}: '{path}' is a damaged {kind} file. {error}") from None


def pass_over(file: BinaryIO, kind: str | None, start: int, stop: int) -> None:
    """Moves on from the byte `start` to `stop`. A compressed file may have no `seek`."""
    if kind is None:
        file.seek(stop)
    for place in range(start, stop, _REQUEST_BYTES) if kind else ():
        file.read(min(stop - place, _REQUEST_BYTES))


def fingerprint(paths: Sequence[str]) -> int:
    """A checksum of the files' sizes and bytes. Past 16 MiB in all, it samples them evenly."""
    checksum, samples = 0, max(_SAMPLED_BYTES // _SAMPLE_BYTES // len(paths), 2)
    for path in paths:
        size = stored_size(path)
        checksum = zlib.crc32(b"%d" % size, checksum)
        with open_stored(path) as file:
            if size <= samples * _SAMPLE_BYTES:
                checksum = zlib.crc32(file.read(), checksum)
                continue
            count = 2 if "://" in path else samples  # A remote read takes a request.
            for sample in range(count):
                file.seek((size - _SAMPLE_BYTES) * sample // (count - 1))
                checksum = zlib.crc32(file.read(_SAMPLE_BYTES), checksum)
    return checksum


def require_pyarrow(needer: str) -> None:
    try:
        import pyarrow  # noqa: F401
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError(f"{needer} needs pyarrow: pip install pyarrow") from error


class _Streams(io.RawIOBase):
    """All streams of a bz2 or xz file. `bz2.open` and `lzma.open` end silently at a damaged one."""

    def __init__(self, file: BinaryIO, kind: str) -> None:
        self._new: Any = bz2.BZ2Decompressor if kind == "bz2" else lzma.LZMADecompressor
        self._file, self._stream = file, self._new()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        text = b""
        while not text:
            stored = b""
            if self._stream.eof:
                stored = self._stream.unused_data
                while not (stored := stored.lstrip(b"\0")):  # Zeros may pad a stream.
                    if not (stored := self._file.read(_SAMPLE_BYTES)):
                        return 0
                self._stream = self._new()
            elif self._stream.needs_input and not (stored := self._file.read(_SAMPLE_BYTES)):
                raise EOFError("It is cut short.")
            text = self._stream.decompress(stored, len(buffer))
        buffer[: len(text)] = text
        return len(text)


def _zstd(file: BinaryIO) -> BinaryIO:
    require_pyarrow("Reading zstd")
    import pyarrow as pa

    return pa.CompressedInputStream(file, "zstd")


def locate(url: str) -> tuple[Any, str]:
    import fsspec

    from keras_collators.data.sources.ram_files import RamFiles

    if url.startswith("ram://"):
        return RamFiles(), url.removeprefix("ram://")
    return fsspec.url_to_fs(url) if "://" in url else (fsspec.filesystem("file"), url)


def _matches(function: str, name: str) -> list[str]:
    name = os.path.expanduser(name.removeprefix("file://"))
    system, place = locate(name)
    system.invalidate_cache()
    if system.isfile(place):
        # A tf.data worker has a working folder of its own.
        return [name if "://" in name else os.path.abspath(name)]
    if system.isdir(place):
        paths = _glob(name, system, glob.escape(place).rstrip("/") + "/**")
        # Spark and Hive keep their own notes under names such as _SUCCESS and _temporary.
        own = os.path.join(name if "://" in name else os.path.abspath(name), "").count("/_")
        paths = [path for path in paths if path.replace(os.sep, "/").count("/_") <= own]
    else:
        # Brackets are more often part of a name than a set of characters, so that is tried first.
        paths = _glob(name, system, place.replace("[", "[[]")) or _glob(name, system, place)
    if not paths:
        raise FileNotFoundError(f"{function}: no file is named, or matches, '{name}'.")
    return sorted(set(paths))


def _glob(name: str, system: Any, pattern: str) -> list[str]:
    if "://" not in name:  # fsspec would pass over the files in a linked folder.
        return [os.path.abspath(p) for p in glob.glob(pattern, recursive=True) if os.path.isfile(p)]
    return [
        system.unstrip_protocol(path)
        for path, facts in system.glob(pattern, detail=True).items()
        if facts["type"] == "file" and path.count("/.") <= pattern.count("/.")  # Not hidden.
    ]
