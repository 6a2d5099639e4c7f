"""The JSON files of transformers' processors, from a folder or the hub."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any


def settings_reader(
    owner: str, source: Any, subfolder: str, hub: dict[str, Any]
) -> Callable[[str], dict[str, Any]]:
    """Gives a function from a file's name to its JSON object, which is empty for no file."""
    folder = Path(source).expanduser()
    if folder.is_file():
        raise ValueError(f"{owner}: {str(source)!r} is a file. Give the folder that holds it.")
    is_local = folder.is_dir() or not isinstance(source, str)

    def read(file: str) -> dict[str, Any]:
        path: Path | None = folder / subfolder / file
        if not is_local:
            path = _download(owner, source, file, subfolder, hub)
        if path is None or not path.is_file():
            return {}
        try:
            return dict(json.loads(path.read_bytes()))
        except (ValueError, TypeError) as error:
            raise ValueError(f"{owner}: {path} holds no JSON object ({error}).") from None

    return read


def _download(owner: str, name: str, file: str, subfolder: str, hub: dict[str, Any]) -> Path | None:
    from huggingface_hub import errors, hf_hub_download

    try:
        return Path(hf_hub_download(name.removeprefix("hf://"), file, subfolder=subfolder, **hub))
    except errors.EntryNotFoundError as error:
        # Offline, the cache can't always tell a file that is absent from one never fetched.
        if not isinstance(error, errors.LocalEntryNotFoundError) or file == "processor_config.json":
            return None
        failure: Exception = error
    except Exception as error:  # Its releases use HTTP libraries whose errors share no class.
        failure = error
    raise FileNotFoundError(
        f"{owner}: {name!r} is no folder, and neither the hub nor its cache gave its {file} "
        f"({type(failure).__name__}). If the repository is private or gated, pass `token`."
    ) from failure
