"""Every kind of source as inputs, which have a digest and are cut into pieces.

Where a piece ends follows from the content alone, so every process cuts an input alike.
"""

import abc
import dataclasses
import functools
import hashlib
import itertools
import json
import os
import sys
import tempfile
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, TypeGuard

import pyarrow as pa

from keras_collators.data.protocols import ImageEncoder, RowEncoder
from keras_collators.data.sources import raw_arrow, storage, table_formats
from keras_collators.data.sources.arrow_types import cut
from keras_collators.data.sources.csv_files import open_csv
from keras_collators.data.sources.parquet_files import ParquetFile, require_same_classes
from keras_collators.data.sources.raw_csv import RawCsv
from keras_collators.data.sources.raw_text import RawJson, RawRow, RawText, RowFault
from keras_collators.data.sources.table_files import FileOptions
from keras_collators.data.store.manifest import MANIFEST

PIECE_BYTES = 2**20
_ROWS_AT_ONCE = 1024
# An object store derives these from the content, so the object needn't be fetched to be known.
_SERVERS_DIGESTS = ("etag", "md5hash", "blob_id")


class InputPiece(NamedTuple):
    """Some rows that another process can read. `share` is how much of its input ends with it."""

    rows: Callable[[], Iterable[RawRow]]
    share: float


class Input(abc.ABC):
    """A file or a table. Its `unit` says what its rows are numbered by: "line" or "row"."""

    name: str
    size: int
    unit = "row"

    @functools.cached_property
    def digest(self) -> str:
        """Of the content, and of all else that decides this input's rows."""
        digest = hashlib.sha256()
        for data in self._content():
            digest.update(data)
        return digest.hexdigest()

    @abc.abstractmethod
    def _content(self) -> Iterator[Any]: ...

    @abc.abstractmethod
    def pieces(self, encoder: RowEncoder) -> Iterator[InputPiece]: ...


class FileInput(Input):
    def __init__(self, path: str, options: FileOptions, constants: dict[str, Any]) -> None:
        self.name, self._options, self._constants = path, options, constants
        self.format = table_formats.format_of(path, options, takes_txt=True)
        self.unit = "row" if self.format == "parquet" else "line"
        self._stamp = self._stamp_now()
        self.size = self._stamp["size"] or 0

    def _stamp_now(self) -> dict[str, Any]:
        if "://" not in self.name:
            facts = os.stat(self.name)
            return {"size": facts.st_size, "changed": facts.st_mtime_ns}
        found = storage.stored_facts(self.name)
        return {key: found[key] for key in ("size", *_SERVERS_DIGESTS) if key in found}

    def _content(self) -> Iterator[bytes]:
        yield json.dumps([self.format, self._constants]).encode()
        if any(map(self._stamp.get, _SERVERS_DIGESTS)) and not self.name.startswith("http"):
            yield json.dumps([self.name, self._stamp], default=repr).encode()
            return
        with storage.open_stored(self.name) as file:
            yield from iter(lambda: file.read(PIECE_BYTES), b"")

    def pieces(self, encoder: RowEncoder) -> Iterator[InputPiece]:
        for piece in self._table_pieces(encoder) if self.unit == "row" else self._blocks(encoder):
            if self._stamp_now() != self._stamp:
                raise ValueError(
                    f"prepare: '{self.name}' changed while it was read. Call prepare again once "
                    "nothing writes to it."
                )
            yield piece

    def parquet(self, encoder: RowEncoder) -> ParquetFile:
        file = ParquetFile(self.name, self._options)
        file.options = dataclasses.replace(file.options, columns=_read(file.schema.names, encoder))
        return file

    def _table_pieces(self, encoder: RowEncoder) -> Iterator[InputPiece]:
        file = self.parquet(encoder)
        batches = (rows for group in range(len(file.part_rows)) for rows in file.own_rows(group, 0))
        others = self._constants | dict.fromkeys(file.schema.names)
        return _arrow_pieces(batches, file.first_rows[-1], others)

    def _blocks(self, encoder: RowEncoder) -> Iterator[InputPiece]:
        if self.format in ("csv", "tsv"):
            file = open_csv(self.name, self._options, "\t" if self.format == "tsv" else ",", RawCsv)
            file.settle(encoder.keeps)
            blocks, size = file.scanned_blocks(), file.text_bytes
        else:
            is_text, is_lines = self.format == "text", self.format == "jsonl"
            given = self.name, self._options
            file = RawText(*given) if is_text else RawJson(*given, is_lines)
            blocks, size = file.blocks(), 0
        for group in _groups(blocks, lambda block: len(block[2])):
            share = group[-1][0] / size if size else file.stored_bytes_read / max(self.size, 1)
            yield InputPiece(functools.partial(_block_rows, file, group, self._constants), share)


class TableInput(Input):
    """An Arrow table or a `datasets.Dataset`, of which only the columns that matter are read."""

    def __init__(self, table: Any, encoder: RowEncoder) -> None:
        self._names, self.size = table.column_names, len(table)
        if isinstance(table, pa.Table):
            self.name, self._table = "the table", table.select(_read(self._names, encoder))
            return
        if table.format["type"] == "custom":
            raise ValueError(
                "prepare reads stored columns, so it would skip this Dataset's transform. Apply "
                "the transform with map(), or remove it with with_format(None)."
            )
        if not table.format["output_all_columns"]:
            self._names = [name for name in self._names if name in table.format["columns"]]
        self.name = "the dataset"
        self._table = table.select_columns(_read(self._names, encoder)).with_format("arrow")

    def _batches(self) -> Iterator[pa.RecordBatch]:
        is_table = isinstance(self._table, pa.Table)
        tables = [self._table] if is_table else self._table.iter(_ROWS_AT_ONCE)
        return (rows for table in tables for rows in table.to_batches(_ROWS_AT_ONCE))

    def _content(self) -> Iterator[Any]:
        for rows in cut(map(raw_arrow.plain_batch, self._batches()), _ROWS_AT_ONCE):
            yield repr((len(rows), rows.schema.names, rows.schema.types)).encode()
            for column in rows:
                yield from raw_arrow.content_of(column)

    def pieces(self, encoder: RowEncoder) -> Iterator[InputPiece]:
        return _arrow_pieces(self._batches(), self.size, dict.fromkeys(self._names))


class RowsInput(Input):
    """Python rows. A stream may give others on a second pass, so they are set aside as JSON."""

    name = "the rows"

    def __init__(self, rows: Iterable[Any], encoder: RowEncoder) -> None:
        self._file = tempfile.SpooledTemporaryFile(16 * PIECE_BYTES)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        reads = functools.lru_cache(1024)(encoder.reads)
        inlined = encoder.inlined if reads_images(encoder) else None
        for row in rows:
            self._file.write(_as_json(row, reads, inlined).encode() + b"\n")
        self.size = self._file.tell()

    def _content(self) -> Iterator[bytes]:
        self._file.seek(0)
        return iter(lambda: self._file.read(PIECE_BYTES), b"")

    def pieces(self, encoder: RowEncoder) -> Iterator[InputPiece]:
        self._file.seek(0)
        for lines in _groups(enumerate(self._file), lambda line: len(line[1])):
            yield InputPiece(functools.partial(_json_rows, lines), self._file.tell() / self.size)


def open_inputs(
    source: Any, encoder: RowEncoder, options: FileOptions, folder: str | None
) -> list[Input]:
    """`folder` is the store's own, which may lie among the files."""
    hugging_face = sys.modules.get("datasets")  # Whoever has such a dataset has imported this.
    if hugging_face and isinstance(source, hugging_face.Dataset):
        return [TableInput(source, encoder)]
    if hugging_face and isinstance(source, hugging_face.IterableDataset):
        if reads_images(encoder) and source.features:  # So that an image stays its own file.
            source = source.decode(False)
        return [RowsInput(map(raw_arrow.without_nulls, source), encoder)]
    if hasattr(source, "__arrow_c_stream__"):
        try:
            return [TableInput(pa.table(source), encoder)]
        except pa.ArrowException:
            if not hasattr(source, "to_dict"):
                raise
            source = source.to_dict("records")  # A DataFrame may hold what has no Arrow type.
    if isinstance(source, Mapping) or not isinstance(source, os.PathLike | Iterable):
        raise TypeError(
            "prepare takes files, a table, a list of rows, or one split of a Hugging Face dataset, "
            f"as in dataset['train'], not a {type(source).__name__}."
        )
    if not isinstance(source, str | os.PathLike):
        items = iter(source)
        first = list(itertools.islice(items, 1))
        source = itertools.chain(first, items)
        if first and not isinstance(first[0], str | os.PathLike):
            return [RowsInput(source, encoder)]
    try:
        paths = storage.find_files("prepare", source)
    except FileNotFoundError as error:
        hint = ' A string names a file. Texts go in as rows, such as [{"text": "Hi"}].'
        raise FileNotFoundError(f"{error}{hint}") from None
    if folder and os.path.isfile(os.path.join(folder, MANIFEST)):
        paths = [p for p in paths if os.path.dirname(os.path.abspath(p)) != folder] or paths
    is_parquet = [table_formats.format_of(p, options, takes_txt=True) == "parquet" for p in paths]
    return [
        FileInput(path, options, {k: v.as_py() for k, v in constants.items() if encoder.reads(k)})
        for path, constants in zip(
            paths, table_formats.partitions(paths, options, is_parquet), strict=True
        )
    ]


def reads_images(encoder: RowEncoder) -> TypeGuard[ImageEncoder]:
    return isinstance(encoder, ImageEncoder) and encoder.reads_images


def check_together(inputs: list[Input], encoder: RowEncoder) -> None:
    files = (own for own in inputs if isinstance(own, FileInput) and own.format == "parquet")
    require_same_classes(file.parquet(encoder) for file in files)


def _read(names: list[str], encoder: RowEncoder) -> list[str]:
    """With no column, there would be no rows to say what is missing."""
    if twice := [name for name in names if encoder.reads(name) and names.count(name) > 1]:
        raise ValueError(f"prepare: the data has two columns named {twice[0]!r}. Drop one.")
    return list(filter(encoder.reads, names)) or names[:1]


def _groups(items: Iterable[Any], size_of: Callable[[Any], int]) -> Iterator[list[Any]]:
    group, size = [], 0
    for item in items:
        group.append(item)
        if (size := size + size_of(item)) >= PIECE_BYTES:
            yield group
            group, size = [], 0
    if group:
        yield group


def _arrow_pieces(
    batches: Iterable[pa.RecordBatch], count: int, others: dict
) -> Iterator[InputPiece]:
    first = 0
    for rows in raw_arrow.cut_by_size(map(raw_arrow.plain_batch, batches), PIECE_BYTES):
        # A slice would be pickled with all of the buffers that it lies in.
        read = functools.partial(_arrow_rows, pa.concat_batches([rows]), first, others)
        first += len(rows)
        yield InputPiece(read, first / count)


def _arrow_rows(rows: pa.RecordBatch, first: int, others: dict) -> Iterator[RawRow]:
    return _with(others, enumerate(raw_arrow.python_rows(rows), first))


def _block_rows(file: Any, blocks: list[tuple[int, int, bytes]], others: dict) -> Iterator[RawRow]:
    return _with(others, (row for _, line, block in blocks for row in file.rows(block, line)))


def _with(others: dict, rows: Iterable[RawRow]) -> Iterator[RawRow]:
    return ((at, others | row if others and isinstance(row, dict) else row) for at, row in rows)


def _json_rows(lines: list[tuple[int, bytes]]) -> Iterator[RawRow]:
    for number, line in lines:
        yield number, row if isinstance(row := json.loads(line), dict) else RowFault(row)


def _as_json(row: Any, reads: Callable[[str], bool], inlined: Callable[[Any], Any] | None) -> str:
    """An object for a row, and a string for what is wrong with it."""
    if isinstance(row, list) and row and all(isinstance(item, Mapping) for item in row):
        row = {"messages": row}
    if not isinstance(row, Mapping):
        return json.dumps(f"it is a {type(row).__name__}, not a dict of columns")
    try:
        row = inlined(row) if inlined else row
        wanted = {str(name): row[name] if reads(str(name)) else None for name in row}
        return json.dumps(wanted, default=_plain)
    except (TypeError, ValueError, RecursionError) as error:
        return json.dumps(f"it has a value that can't be read ({error})")


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode()
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist") or hasattr(value, "isoformat"):
        return value.tolist() if hasattr(value, "tolist") else value.isoformat()
    raise TypeError(f"a {type(value).__name__} is no string, number, list or dict")
