"""What is to be prepared and how, wherever the work is done."""

import concurrent.futures
import hashlib
import json
import os
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from keras_collators.arguments import Arguments
from keras_collators.data.protocols import Preparing
from keras_collators.data.sources import table_formats
from keras_collators.data.store import manifest
from keras_collators.data.store.preparing import (
    inputs,
    invalid_rows,
    part_files,
    recorded_tokenizer,
)
from keras_collators.data.store.preparing.image_inputs import ImageInput
from keras_collators.data.store.preparing.joined_parts import Joining, Parts

_FILE_OPTIONS = (
    *("format", "field", "header", "skip_rows", "delimiter", "quoted", "quotechar"),
    *("text_columns", "number_columns", "documents"),
)


class Job:
    """Checks the arguments, and finds the inputs.

    Attributes:
        settings: All that decides the ids beside the data. A store records it.
    """

    def __init__(
        self,
        source: Any,
        layer: Any,
        columns: Any,
        skip_invalid: bool,
        given: Mapping[str, Any],
        folder: str | None,
        media_root: Any,
    ) -> None:
        from keras_collators import __version__

        check = Arguments("prepare")
        fix = "Load one with kc.Tokenizer.from_pretrained(name)."
        check.instance("layer", layer, Preparing, "a kc.Tokenizer or a kc.ChatTokenizer", fix)
        self.skip_invalid = check.flag("skip_invalid", skip_invalid)
        if unknown := [name for name in given if name not in _FILE_OPTIONS]:
            raise TypeError(
                f"prepare has no `{unknown[0]}`. Files take {', '.join(_FILE_OPTIONS)}."
            )
        documents = given.get("documents")
        check.choice("documents", documents, (None, "file", "paragraph", "line"))
        reading = {**given, "documents": documents or "file"}
        options = table_formats.file_options("prepare", **reading, scratch=None)
        self.encoder = layer.row_encoder(_checked_columns(columns))
        self.inputs = self._tables = inputs.open_inputs(source, self.encoder, options, folder)
        check.instance("media_root", media_root, str | os.PathLike | None, "a folder's name")
        if inputs.reads_images(self.encoder):
            self.inputs = [ImageInput(own, self.encoder, media_root) for own in self._tables]
        elif media_root is not None:
            raise ValueError(
                "prepare got a media_root, and this layer reads no images. Give a ChatTokenizer "
                "an `image_processor`."
            )
        config = dict(self.encoder.config)
        has_text = any(getattr(own, "format", "") == "text" for own in self.inputs)
        if has_text and not documents and _cuts(config["tokenizer"]):
            raise ValueError(
                "prepare takes a text file for one document, and this Tokenizer's max_length would "
                "keep only its start. Say what a document is, with documents='line', 'paragraph' "
                "or 'file', or give no max_length."
            )
        self._tokenizer, config["tokenizer"] = recorded_tokenizer.recorded(config["tokenizer"])
        settings = {name: getattr(options, name) for name in _FILE_OPTIONS} | config
        settings |= {"version": __version__, "store_format": manifest.FORMAT_VERSION}
        self.settings = json.loads(json.dumps(settings))
        self._recipe = digest_of(self.settings)

    def named(self, *facts: Any) -> str:
        """A name that only the same settings and the same `facts` give."""
        return digest_of([self._recipe, *facts])[:32]

    def digests(self) -> list[str]:
        """Reads all of the data, once."""
        with concurrent.futures.ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
            return list(pool.map(lambda own: own.digest, self.inputs))

    def key(self) -> str:
        """Equal only for equal stores."""
        return digest_of([self._recipe, *self.digests()])

    def parts(
        self, read: Callable[[str], bytes | None], counts: list[int]
    ) -> Iterator[tuple[inputs.Input, part_files.PartFile]]:
        """All in order, from the count of each input's pieces."""
        for source, count in zip(self.inputs, counts, strict=True):
            for number in range(count):
                if not (part := part_files.sound_part(read(self.named(source.digest, number)))):
                    raise OSError(
                        f"prepare: a finished part of '{source.name}' was damaged or deleted. "
                        "Prepare again with one shard, which makes only that part anew."
                    )
                yield source, part

    def join(self, parts: Parts, folder: Path) -> None:
        """Writes the store into an empty folder."""
        inputs.check_together(self._tables, self.encoder)
        joining = Joining(parts, self.skip_invalid)
        with open(folder / recorded_tokenizer.TOKENIZER, "wb") as file:
            file.write(self._tokenizer)
            file.flush()
            os.fsync(file.fileno())
        facts = {
            "key": self.key(),
            "layer": self.settings["class"],
            "tokenizer": self.encoder.tokenizer_facts,
            "settings": self.settings,
            "sources": [{"name": own.name, "digest": own.digest} for own in self.inputs],
        }
        joining.write(folder, facts)

    def accept(self, records: Path, folder: Path | str) -> None:
        """Raises unless the finished store, whose manifest is in `records`, is this job's."""
        facts = manifest.read_manifest(records)["facts"]
        was = facts.get("settings", {})
        changed = [name for name, now in self.settings.items() if was.get(name) != now]
        if changed or facts.get("key") != self.key():
            other = "other data"
            if name := next(iter(changed), None):
                values = f" ({was.get(name)!r}, and now {self.settings[name]!r})"
                other = f"another `{name}`" + values * (len(values) < 100)
            raise ValueError(
                f"prepare: '{folder}' holds a store that was made with {other}. Delete it or give "
                "another folder. To use it as it is, open it with kc.data.TokenStore."
            )
        if facts["skipped_rows"] and not self.skip_invalid:
            faults = invalid_rows.listed(records)
            raise invalid_rows.error(faults, facts["skipped_rows"], f", of {facts['rows']:,}")


def digest_of(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _cuts(tokenizer: Mapping[str, Any]) -> bool:
    return bool(tokenizer["max_length"]) and not tokenizer["return_overflowing_tokens"]


def _checked_columns(columns: Any) -> Any:
    columns = [columns] if isinstance(columns, str) else columns
    if columns is None:
        return None
    is_dict = isinstance(columns, Mapping)
    if is_dict or isinstance(columns, list | tuple):
        targets = [name for name in columns.values() if name is not None] if is_dict else []
        if (columns or is_dict) and all(isinstance(name, str) for name in (*columns, *targets)):
            return dict(columns) or None if is_dict else list(columns)
    raise TypeError(
        "prepare: `columns` takes a list of the columns to read, or a dict from the data's names "
        f'to ours or to None, as in {{"body": "text"}}, not {columns!r}.'
    )
