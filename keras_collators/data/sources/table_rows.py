"""The rows of a table, in memory or mapped from disk, which can be read in any order."""

import zlib
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from keras_collators.data.sources.arrow_columns import Columns, checksum
from keras_collators.data.sources.arrow_nulls import refuse_nulls
from keras_collators.data.sources.arrow_types import Names, chosen, conform, join, widened
from keras_collators.data.sources.epochs import Batching
from keras_collators.data.sources.media_choice import MediaOptions, settled
from keras_collators.data.sources.media_columns import MediaColumns, origin_in_memory

if TYPE_CHECKING:
    import datasets

_SAMPLES = 64
_SAMPLED_BYTES = 2**26


class TableRows:
    def __init__(
        self, table: pa.Table, columns: Names, order: Any, batching: Batching, media: MediaOptions
    ) -> None:
        table = table.select(chosen("from_arrow", table.column_names, columns, "the data"))
        self.schema, fills = widened(pa.schema([]), table.schema), batching.fills
        media = settled(
            "from_arrow", media, table.column_names, [table.schema], fills, table.to_batches
        )
        self.media = MediaColumns("from_arrow", media, self.schema, fills, origin_in_memory)
        self._fills = media.filling(fills)
        for index, field in enumerate(self.schema):
            if "_view" in str(table.schema.types[index]):  # Arrow can't take rows from a view.
                table = table.set_column(index, field, table[index].cast(field.type))
        self._table, self._order, self._chunks = table, order, table.to_batches()
        self._kept: np.ndarray | None = None  # For a split, each row's number in the whole.
        self._chunk_starts = np.cumsum([0, *map(len, self._chunks)])
        if batching.side and len(self):
            size = batching.buffer_size
            buffers = (
                self._buffer(range(len(self))[at : at + size]) for at in range(0, len(self), size)
            )
            kept = np.flatnonzero(np.concatenate([batching.side.holds(rows) for rows in buffers]))
            self._order = kept if order is None else order[kept]
            self._kept = kept

    def __len__(self) -> int:
        return len(self._table if self._order is None else self._order)

    def readers(self, stamp: int, batching: Batching) -> dict[int, Callable]:
        return {stamp: self._read}

    def fingerprint(self) -> int:
        """Covers every value, or past 64 MiB evenly spread runs of rows, however it is chunked."""
        total, columns = len(self._table), Columns("from_arrow", self.schema, self._fills)
        found = zlib.crc32(repr((total, self.schema.names)).encode())
        if self._order is not None:
            found = zlib.crc32(np.ascontiguousarray(self._order).data, found)
        for sample in range(_SAMPLES):
            start, stop = (total * bound // _SAMPLES for bound in (sample, sample + 1))
            taken, step = 0, 16
            while start < stop and taken < _SAMPLED_BYTES // _SAMPLES:
                buffers = columns.buffers(self._slice(start, min(step, stop - start)))
                found, size = checksum(buffers, found)
                start, step, taken = start + step, step * 2, taken + size
        return found

    def _read(self, shard: range, size: int, rng: Any, skip: int) -> Iterator[pa.RecordBatch]:
        positions = shard if rng is None else rng.permutation(len(shard)) + shard.start
        for start in range(skip, len(shard), size):
            rows = positions[start : start + size]
            numbers = rows if self._kept is None else self._kept[rows]
            yield self.media.numbered(self._buffer(rows), numbers)

    def _buffer(self, rows: Any) -> pa.RecordBatch:
        if self._order is not None:
            buffer = self._gather(self._order[np.asarray(rows)].astype(np.int64))
        elif isinstance(rows, range):
            buffer = self._slice(rows.start, len(rows))
        else:
            buffer = self._gather(rows)
        refuse_nulls("from_arrow", buffer, self._fills, lambda row: f"row {rows[row]} (from 0)")
        return buffer

    def _slice(self, start: int, count: int) -> pa.RecordBatch:
        return join([conform(p, self.schema) for p in self._table.slice(start, count).to_batches()])

    def _gather(self, rows: np.ndarray) -> pa.RecordBatch:
        # Table.take would first join all chunks, which copies the whole table into memory.
        ranking = np.argsort(rows, kind="stable")
        rising = rows[ranking]
        bounds = np.searchsorted(rising, self._chunk_starts)
        parts = [
            self._chunks[i].take(rising[bounds[i] : bounds[i + 1]] - self._chunk_starts[i])
            for i in np.flatnonzero(np.diff(bounds))
        ]
        return join([conform(part, self.schema) for part in parts]).take(np.argsort(ranking))


def dataset_rows(
    dataset: "datasets.Dataset", columns: Names, batching: Batching, media: MediaOptions
) -> TableRows:
    if dataset.format["type"] == "custom":
        raise ValueError(
            "from_arrow reads stored columns, so it would skip this Dataset's transform. "
            "Apply the transform with map(), or remove it with with_format(None)."
        )
    if columns is None and not dataset.format["output_all_columns"]:
        columns = [name for name in dataset.column_names if name in dataset.format["columns"]]
    # The rows that `select`, `shuffle` or `filter` have listed. The list is private, but every
    # public way to apply it makes a Python object for each row.
    order = None if dataset._indices is None else dataset._indices.column(0).to_numpy()
    table = dataset.data.table.replace_schema_metadata(dataset.features.arrow_schema.metadata)
    return TableRows(table, columns, order, batching, media)
