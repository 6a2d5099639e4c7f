"""Where a tokenizer's files are: in a folder, or in a repository on the model hub."""

import os
import warnings
from pathlib import Path

from keras_collators.tokenizers.loading.json_object import MAX_FILE_BYTES

_WANTED = (
    "a tokenizer.json, a vocab.txt, a vocab.json with merges.txt, a tekken.json, or one "
    "SentencePiece or tiktoken .model file"
)


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def locate(self, name: str) -> Path | None:
        return self._path / name if (self._path / name).is_file() else None

    def glob(self, pattern: str) -> list[Path]:
        return sorted(path for path in self._path.glob(pattern) if path.is_file())

    def not_found(self) -> OSError:
        return FileNotFoundError(
            f"Tokenizer: {str(self._path)!r} is no folder or model hub name with {_WANTED}."
        )

    def warn_of_gaps(self) -> None:
        """A folder that lacks a file says so."""


class Repository:
    """Downloads files, or once the hub has failed, takes those in the cache."""

    def __init__(
        self,
        name: str,
        subfolder: str,
        revision: str | None,
        token: str | bool | None,
        cache_dir: str | os.PathLike[str] | None,
        local_files_only: bool,
    ) -> None:
        self._name, self._subfolder, self._token = name, subfolder.strip("/"), token
        self._revision, self._cache_dir = revision, cache_dir and os.fspath(cache_dir)
        self._offline, self._is_current = local_files_only, False
        self._failure: BaseException | None = None
        self._unsure: list[str] = []

    def locate(self, name: str) -> Path | None:
        import huggingface_hub
        from huggingface_hub import errors

        file = f"{self._subfolder}/{name}".lstrip("/")
        # The first request brings the cache up to date, and the cache remembers missing files.
        if self._is_current and self._is_known_absent(file):
            return None
        self._is_current = True
        options = {"revision": self._revision, "token": self._token, "cache_dir": self._cache_dir}
        options = {key: value for key, value in options.items() if value is not None}
        try:
            return Path(
                huggingface_hub.hf_hub_download(
                    self._name, file, local_files_only=self._offline, **options
                )
            )
        except errors.HFValidationError:
            return None
        except errors.LocalEntryNotFoundError as error:
            failure = error.__cause__
        except errors.EntryNotFoundError:
            return None
        except errors.RepositoryNotFoundError as error:
            failure = error
        self._failure = self._failure or failure
        status = getattr(getattr(failure, "response", None), "status_code", 0)
        # A mirror may answer 403 or 404 for one file that it lacks.
        if status in (403, 404) and not isinstance(failure, errors.RepositoryNotFoundError):
            return None
        self._offline = True
        if (status >= 500 or name == "tokenizer_config.json") and not self._is_known_absent(file):
            self._unsure.append(file)
        return None

    def _is_known_absent(self, file: str) -> bool:
        from huggingface_hub import errors, try_to_load_from_cache

        try:
            found = try_to_load_from_cache(self._name, file, self._cache_dir, self._revision)
        except errors.HFValidationError:
            return True
        return found is not None and not isinstance(found, str)

    def glob(self, pattern: str) -> list[Path]:
        """Only files with known names are downloaded."""
        return []

    def not_found(self) -> OSError:
        from huggingface_hub import errors

        name, failure = repr(self._name), self._failure
        access = "pass `token`, or log in with `hf auth login`"
        error: OSError
        if isinstance(failure, errors.GatedRepoError):
            error = PermissionError(
                f"Tokenizer: the repository {name} is gated. Accept its terms on the hub, then "
                f"{access}."
            )
        elif self._offline and not isinstance(failure, errors.RepositoryNotFoundError):
            reason = "local_files_only=True" if failure is None else f"the hub failed ({failure})"
            error = FileNotFoundError(
                f"Tokenizer: {name} is no folder, its files are not in the cache, and {reason}. "
                "Load it once while online, or give the `cache_dir` that holds it."
            )
        else:
            place = f" in the subfolder {self._subfolder!r}" * bool(self._subfolder)
            error = FileNotFoundError(
                f"Tokenizer: {name} is no folder or model hub name with {_WANTED}{place}. If the "
                f"repository is private or gated, {access}."
            )
        error.__cause__ = failure
        return error

    def warn_of_gaps(self) -> None:
        """A file that could not be fetched must not pass silently for one that does not exist."""
        if self._unsure:
            warnings.warn(
                f"Tokenizer: {self._name!r} was read from the cache, without {self._unsure}. If "
                "the repository has that, special tokens may differ: load it once while online.",
                stacklevel=4,
            )


Location = Folder | Repository


def read(path: Path) -> bytes:
    if path.stat().st_size > MAX_FILE_BYTES:
        raise ValueError(f"Tokenizer: {path} is over the limit of {MAX_FILE_BYTES} bytes.")
    content = path.read_bytes()
    if b"version https://git-lfs" in content[:32]:
        raise ValueError(
            f"Tokenizer: {path} is a Git LFS pointer, not the file itself. Run `git lfs pull` in "
            "its folder."
        )
    return content


def read_text(path: Path) -> str:
    try:
        return read(path).decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise ValueError(f"Tokenizer: {path} is not UTF-8 ({error}). Save it as UTF-8.") from None
