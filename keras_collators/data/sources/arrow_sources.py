"""Reading the rows of a table or of Parquet files, a buffer at a time."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from keras_collators.data.sources.arrow_columns import first_null
from keras_collators.data.sources.files import Path, find_files

Columns = Sequence[str] | None
Rng = np.random.Generator | None


def open_source(source: Any, columns: Columns) -> "TableRows | ParquetRows":
    if isinstance(source, pa.RecordBatch):
        source = pa.Table.from_batches([source])
    if isinstance(source, pa.Table):
        return TableRows(source, columns)
    datasets = sys.modules.get("datasets")  # Whoever has such a dataset has imported this.
    if datasets and isinstance(source, datasets.Dataset):
        if source.format["type"] == "custom":
            raise ValueError(
                "from_arrow reads stored columns, so it would skip this Dataset's transform. "
                "Apply the transform with map(), or remove it with with_format(None)."
            )
        # select, shuffle and filter leave the table alone and list its rows. Every public way
        # to apply that list makes a Python object for each row.
        order = None if source._indices is None else source._indices.column(0).to_numpy()
        return TableRows(source.data.table, columns, order)
    if isinstance(source, str | list | tuple) or hasattr(source, "__fspath__"):
        return ParquetRows(source, columns)
    raise TypeError(
        "from_arrow needs a pyarrow.Table, Parquet files or a datasets.Dataset (one split, not "
        f"streamed), got {type(source).__name__}."
    )


def cut(buffers: Iterable[pa.RecordBatch], size: int) -> Iterator[pa.RecordBatch]:
    """The same rows, `size` at a time."""
    held: list[pa.RecordBatch] = []
    missing = size
    for buffer in buffers:
        while len(buffer) >= missing:
            yield _join([*held, buffer.slice(0, missing)])
            buffer, held, missing = buffer.slice(missing), [], size
        if len(buffer):
            held.append(buffer)
            missing -= len(buffer)
    if held:
        yield _join(held)


class TableRows:
    """A table in memory or mapped from disk, which can be read in any order."""

    def __init__(self, table: pa.Table, columns: Columns, order: np.ndarray | None = None) -> None:
        self._table = table.select(_chosen(table.schema, columns, "the data"))
        self._order = order
        self._chunks = self._table.to_batches()
        self._chunk_starts = np.cumsum([0, *map(len, self._chunks)])
        self.schema = self._table.schema

    def __len__(self) -> int:
        return len(self._table if self._order is None else self._order)

    def read(self, shard: range, buffer_size: int, rng: Rng) -> Iterator[pa.RecordBatch]:
        positions = shard if rng is None else rng.permutation(len(shard)) + shard.start
        for start in range(0, len(shard), buffer_size):
            rows = positions[start : start + buffer_size]
            if self._order is not None:
                buffer = self._gather(self._order[np.asarray(rows)].astype(np.int64))
            elif isinstance(rows, range):
                buffer = _join(self._table.slice(rows.start, len(rows)).to_batches())
            else:
                buffer = self._gather(rows)
            yield _without_nulls(buffer, rows, "the data")

    def _gather(self, rows: np.ndarray) -> pa.RecordBatch:
        # Table.take would first join all chunks, which copies the whole table into memory.
        ranking = np.argsort(rows, kind="stable")
        rising = rows[ranking]
        bounds = np.searchsorted(rising, self._chunk_starts)
        parts = [
            self._chunks[i].take(rising[bounds[i] : bounds[i + 1]] - self._chunk_starts[i])
            for i in np.flatnonzero(np.diff(bounds))
        ]
        return _join(parts).take(np.argsort(ranking))


class ParquetRows:
    """Parquet files, which can only be read a row group at a time."""

    def __init__(self, files: Path | Sequence[Path], columns: Columns) -> None:
        self._groups: list[tuple[str, int, range, int]] = []  # Path, index, rows, rows before file.
        self._count = 0
        schemas = {}
        for path in find_files("from_arrow", files):
            with _open_parquet(path) as file:
                names = _chosen(file.schema_arrow, columns, f"'{path}'")
                schemas[path] = pa.schema([file.schema_arrow.field(name) for name in names])
                file_start = self._count
                for index in range(file.num_row_groups):
                    rows = range(self._count, self._count + file.metadata.row_group(index).num_rows)
                    self._groups.append((path, index, rows, file_start))
                    self._count = rows.stop
        first, self.schema = next(iter(schemas.items()))
        for path, schema in schemas.items():
            if _types(schema) != _types(self.schema):
                raise ValueError(
                    f"from_arrow: '{path}' has the columns {_types(schema)}, but '{first}' has "
                    f"{_types(self.schema)}. Name those that agree in columns=[...]."
                )

    def __len__(self) -> int:
        return self._count

    def read(self, shard: range, buffer_size: int, rng: Rng) -> Iterator[pa.RecordBatch]:
        order = range(len(self._groups)) if rng is None else rng.permutation(len(self._groups))
        parts = (part for i in order for part in self._read_group(i, shard, buffer_size))
        if rng is None:
            return parts
        return (buffer.take(rng.permutation(len(buffer))) for buffer in cut(parts, buffer_size))

    def _read_group(self, group: int, shard: range, size: int) -> Iterator[pa.RecordBatch]:
        path, index, rows, file_start = self._groups[group]
        if rows.stop <= shard.start or shard.stop <= rows.start:
            return
        start = rows.start
        with _open_parquet(path) as file:
            for part in file.iter_batches(size, [index], self.schema.names, use_threads=False):
                wanted = range(max(start, shard.start), min(start + len(part), shard.stop))
                if wanted:
                    kept = part.select(self.schema.names).slice(wanted.start - start, len(wanted))
                    numbers = range(wanted.start - file_start, wanted.stop - file_start)
                    yield _without_nulls(kept, numbers, f"'{path}'").cast(self.schema)
                start += len(part)
                if start >= shard.stop:
                    return


def _open_parquet(path: str) -> pq.ParquetFile:
    try:
        # Without a buffer, a row group's whole column would be read at once.
        return pq.ParquetFile(path, buffer_size=2**20, pre_buffer=False)
    except (pa.ArrowInvalid, OSError) as error:
        raise ValueError(f"from_arrow: cannot read '{path}' as Parquet. {error}") from error


def _types(schema: pa.Schema) -> dict[str, pa.DataType]:
    return dict(zip(schema.names, schema.types, strict=True))


def _join(parts: list[pa.RecordBatch]) -> pa.RecordBatch:
    return parts[0] if len(parts) == 1 else pa.concat_batches(parts)


def _chosen(schema: pa.Schema, columns: Columns, where: str) -> list[str]:
    names = [columns] if isinstance(columns, str) else schema.names if columns is None else columns
    if not names or any(schema.names.count(name) != 1 for name in names):
        raise ValueError(
            f"from_arrow: columns={list(names)} must each name one column of {where}, which has "
            f"{schema.names}."
        )
    return list(dict.fromkeys(names))


def _without_nulls(buffer: pa.RecordBatch, row_numbers: Any, where: str) -> pa.RecordBatch:
    for name in buffer.schema.names:
        if (row := first_null(buffer[name])) is not None:
            raise ValueError(
                f"from_arrow: column '{name}' has a null in row {row_numbers[row]} (from 0) of "
                f"{where}. Fill it in, filter the row out, or leave the column out of columns=."
            )
    return buffer
