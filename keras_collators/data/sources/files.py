"""Turning a name, a pattern or a list of them into files."""

import glob
import os
from collections.abc import Iterable
from typing import Any

import tensorflow as tf

Path = str | os.PathLike[str]
Files = Path | Iterable[Path]


def find_files(function: str, files: Files) -> list[str]:
    """Lists files in the order given, and the matches of a pattern in sorted order."""
    several = isinstance(files, Iterable) and not isinstance(files, str)
    names: list[Any] = list(files) if several else [files]  # type: ignore[arg-type]
    if not names:
        raise ValueError(f"{function}: the list of files is empty.")
    for name in names:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(
                f"{function} needs a file's name, a pattern such as 'corpus/*.txt', or a list of "
                f"them. Got {type(name).__name__}."
            )
    return [path for name in names for path in _matches(function, os.fspath(name))]


def _matches(function: str, name: str) -> list[str]:
    if os.path.isfile(name):
        return [os.path.abspath(name)]  # A tf.data worker has a working folder of its own.
    if os.path.exists(name):
        raise ValueError(
            f"{function}: '{name}' is not a regular file. For the files in a folder, give a "
            f"pattern such as '{os.path.join(name, '*')}'."
        )
    # Brackets are more often part of a name than a set of characters, so that is tried first.
    for pattern in (name.replace("[", "[[]"), name):
        if paths := _glob(pattern):
            return sorted(paths)
    raise FileNotFoundError(f"{function}: no file is named, or matches, '{name}'.")


def _glob(pattern: str) -> list[str]:
    if "://" in pattern:
        return [path for path in tf.io.gfile.glob(pattern) if not tf.io.gfile.isdir(path)]
    paths = glob.glob(os.path.expanduser(pattern), recursive=True)
    return [os.path.abspath(path) for path in paths if os.path.isfile(path)]
