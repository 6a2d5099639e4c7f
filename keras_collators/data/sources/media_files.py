"""The bytes of the images and clips that rows name, from the one folder that they may name."""

import base64
import functools
import os
import pathlib
import posixpath
import re
import stat
import unicodedata
import urllib.parse
import urllib.request
from collections.abc import Mapping
from typing import Any

from keras_collators.data.sources import storage

MAX_MEDIA_BYTES = 256 * 2**20
_DATA_URL = re.compile(r"data:[^,]{0,200},", re.IGNORECASE)
_ADDRESS = re.compile(r"(?:^\s*|::)[a-z][a-z0-9+.-]+://", re.IGNORECASE)
_DRIVE = re.compile(r"[a-zA-Z]:/")
_HUB_REPOSITORY = re.compile(r"(datasets|models|spaces)--.+")


class MediaFolder:
    """Reads what a row of `data_file` gives as an image or a clip.

    Data may come from a stranger, so a path can't reach past the file's folder, or past `root` if
    there is one. A relative `root` may start at that folder or at the working one. A table in
    memory has the working folder, but its `{"bytes", "path"}` values may lie anywhere: `datasets`
    writes absolute paths there, and would open them itself.

    Each fault is a `ValueError` with the cause and the fix, to which the caller adds the row.

    >>> MediaFolder(None, None).read("data:image/gif;base64,R0lG")
    (b'GIF', 'a data: URL')
    """

    def __init__(self, data_file: str | None, root: str | None) -> None:
        self._data_file, self._working = data_file, os.getcwd()
        self._root = root and os.path.expanduser(os.fspath(root).removeprefix("file://"))

    def read(self, value: Any) -> tuple[bytes, str]:
        """The encoded bytes, and a short name for errors."""
        source, name = _source(value)
        if isinstance(source, str):
            system, place = self._find(source, isinstance(value, Mapping))
            try:
                with system.open(place, "rb") if system else open(place, "rb") as file:
                    source = file.read()
            except OSError as error:
                raise ValueError(f"'{name}' can't be read: {error.strerror or error}.") from None
        _check_size(name, len(source))
        if source.startswith(b"version https://git-lfs."):
            raise ValueError(f"'{name}' is a Git LFS pointer. Fetch the file with `git lfs pull`.")
        return source, name

    def check(self, value: Any) -> None:
        """Raises what `read` would for a path, without opening it. A remote file isn't asked."""
        source, _ = _source(value)
        if isinstance(source, str):
            self._find(source, isinstance(value, Mapping), asks_server=False)

    @functools.cached_property
    def _home(self) -> tuple[Any, str]:
        """The folder, and its fsspec file system unless it is local."""
        root = self._root
        if root and "://" in root:
            return _located(root)
        system, folder = None, self._working
        if self._data_file:
            system, place = _located(self._data_file)
            folder = os.path.dirname(place if system else os.path.join(folder, place))
        if not root:
            return system, folder
        places = {os.path.realpath(os.path.join(self._working, root))}
        places |= set() if system else {os.path.realpath(os.path.join(folder, root))}
        found = sorted(filter(os.path.isdir, places))
        if len(found) > 1:
            raise ValueError(f"media_root='{root}' may be either of {found}. Give one of those.")
        if found:
            return None, found[0]
        if system and not os.path.isabs(root):
            start, mark, rest = folder.rpartition("://")
            return system, start + mark + posixpath.normpath(posixpath.join(rest, root))
        raise ValueError(
            f"media_root='{root}' is no folder. It was looked for at {sorted(places)}."
        )

    @functools.cached_property
    def _allowed(self) -> list[str]:
        """The local folders that a path may lead to, once links are followed."""
        folder = pathlib.Path(os.path.realpath(self._home[1]))
        allowed = [folder]
        # Each file of a snapshot in the hub's cache is a link to a blob, which may be shared.
        for above in folder.parents:
            if above.name == "snapshots" and _HUB_REPOSITORY.fullmatch(above.parent.name):
                allowed += [above.parent / "blobs", above.parent.parent / "blobs"]
        return [os.path.normcase(os.path.join(place, "")) for place in allowed]

    def _find(self, path: str, is_stored: bool, asks_server: bool = True) -> tuple[Any, str]:
        system, folder = self._home
        if system:
            return system, self._remote(path, asks_server)
        # Merely resolving //host/share would make Windows call that host.
        is_share = os.name == "nt" and re.match(r"\s*[/\\]{2}", path)
        place = os.path.join(folder, path) if is_share else _as_on_disk(folder, path)
        is_local = self._data_file and "://" not in self._data_file
        if is_local and path.startswith(("../", "..\\")) and not os.path.lexists(place):
            # Such a path can't start at the root, which it would leave.
            beside = os.path.dirname(os.path.join(self._working, self._data_file or ""))
            place = _as_on_disk(beside, path)
        if not (is_stored and self._data_file is None and not self._root):
            place = place if is_share else os.path.realpath(place)
            is_foreign = os.name != "nt" and _DRIVE.match(path.replace("\\", "/"))
            real = os.path.normcase(os.path.join(os.path.normpath(place), ""))
            if is_foreign or not real.startswith(tuple(self._allowed)):
                raise self._outside(path, "" if is_foreign or place == path else place)
        try:
            facts = os.stat(place)
        except (FileNotFoundError, NotADirectoryError):
            raise self._missing(path) from None
        except OSError as error:
            raise ValueError(
                f"'{_short(path)}' can't be opened as a path: {error.strerror}. If it is base64, "
                "put 'data:;base64,' ahead of it."
            ) from None
        if not stat.S_ISREG(facts.st_mode):
            kind = "a folder" if stat.S_ISDIR(facts.st_mode) else "a device, a pipe or a socket"
            raise ValueError(f"'{path}' is {kind}. Name one file.")
        _check_size(path, facts.st_size)
        return None, place

    def _remote(self, path: str, asks_server: bool) -> str:
        system, folder = self._home
        inner = posixpath.normpath(path.replace("\\", "/"))
        if inner.split("/")[0] in ("", "..") or _DRIVE.match(inner):
            raise self._outside(path, "")
        # Over HTTP a place is a whole URL, in which a name's % or ? would mean something else.
        inner = urllib.parse.quote(inner) if "://" in folder else inner
        place = posixpath.join(folder, inner)
        if asks_server:
            try:
                facts = system.info(place)
            except FileNotFoundError:
                raise self._missing(path) from None
            if facts["type"] != "file":
                raise ValueError(f"'{path}' is a folder. Name one file.")
            if facts.get("size") is not None:
                _check_size(path, facts["size"])
        return place

    def _outside(self, path: str, place: str) -> ValueError:
        return ValueError(
            f"'{_short(path)}' {f'leads to {place!r}, ' if place else 'is '}outside "
            f"'{self._home[1]}', which a path in the data may not leave. If you trust the data, "
            "give media_root= a folder that holds the files; paths without ../ then start there."
        )

    def _missing(self, path: str) -> ValueError:
        return ValueError(
            f"there is no file '{_short(path)}' in '{self._home[1]}'. If the paths start in "
            "another folder, give it as media_root=."
            + " If it is base64, put 'data:;base64,' ahead of it."
            * (len(path) > 80 and "." not in path)
        )


def _as_on_disk(folder: str, path: str) -> str:
    """The file of exactly that name, or else the one that another system would mean by it."""
    # Windows writes a backslash for a slash, and macOS writes an accent apart from its letter.
    tidy = path.strip().replace("\\", "/")
    spellings = [path, tidy, unicodedata.normalize("NFC", tidy), unicodedata.normalize("NFD", tidy)]
    places = [os.path.join(folder, spelling) for spelling in dict.fromkeys(spellings)]
    return places[0] if len(places) == 1 else next(filter(os.path.lexists, places), places[1])


def _source(value: Any) -> tuple[bytes | str, str]:
    """A value's own bytes or else its path, and its name."""
    if isinstance(value, Mapping):
        content, path = value.get("bytes"), value.get("path")
        if content and isinstance(content, bytes | bytearray | memoryview):
            return bytes(content), _short(str(path or "its bytes"))
        if content:
            raise ValueError(
                f"`bytes` holds {type(content).__name__}. In JSON, write the file as a string: "
                "its path, or 'data:;base64,' and its base64."
            )
        value = path or value
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value), "its bytes"
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(value, str) or not value or "\0" in value:
        raise ValueError(
            f"{value!r:.60} names no file. Give a path, a data: URL, or the bytes of the file."
        )
    if header := _DATA_URL.match(value):
        return _inline(header[0], value[header.end() :]), "a data: URL"
    if value[:5].lower() == "file:":
        host, _, path = re.sub(r"^//", "", value[5:]).partition("/")
        # Many write file://images/a.png for a relative path, so no host is ever called.
        start = "/" if host.lower() in ("", "localhost") else f"{host}/"
        value = urllib.request.url2pathname((start + path).rstrip("/") or "/")
    elif _ADDRESS.search(value):
        raise ValueError(
            f"'{_short(value)}' is a web address, and one in the data is never fetched. Download "
            "the files, and give their paths."
        )
    return value, _short(value)


def _inline(header: str, text: str) -> bytes:
    content = urllib.parse.unquote_to_bytes(text)
    if not header.lower().endswith(";base64,"):
        return content
    content = b"".join(content.split()).rstrip(b"=")
    try:
        return base64.b64decode(content + b"=" * (-len(content) % 4), b"-_", validate=True)
    except ValueError as error:
        raise ValueError(f"a data: URL is not valid base64 ({error}). Encode it again.") from None


def _located(name: str) -> tuple[Any, str]:
    if "://" not in name:
        return None, name
    system, place = storage.locate(name)
    return None if "file" in system.protocol else system, place


def _check_size(name: str, size: int) -> None:
    if not size:
        raise ValueError(f"'{name}' is empty. Fetch it again, or delete its row.")
    if size > MAX_MEDIA_BYTES:
        raise ValueError(
            f"'{name}' has {size:,} bytes, over the limit of {MAX_MEDIA_BYTES // 2**20} MiB for "
            "an image or a clip. Shrink it, or cut it into parts."
        )


def _short(name: str) -> str:
    return name if len(name) <= 200 else f"{name[:60]}...{name[-60:]}"
