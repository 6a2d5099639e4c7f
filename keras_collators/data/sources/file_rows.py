"""The rows of files that are read a part at a time: a row group, or a block of lines."""

import bisect
import functools
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from keras_collators.data.sources import storage
from keras_collators.data.sources.arrow_types import cut
from keras_collators.data.sources.block_files import BlockFile
from keras_collators.data.sources.epochs import Batching
from keras_collators.data.sources.media_columns import MediaColumns
from keras_collators.data.sources.scratch import Scratch
from keras_collators.data.sources.table_files import TableFile

# A shuffle buffer mixes well if it is filled from at least this many places in the data.
_PLACES = 32
_MOST_BUFFERS_ASIDE = 256
Batches = Iterator[pa.RecordBatch]


class FileRows:
    def __init__(self, tables: Sequence[TableFile], batching: Batching) -> None:
        self.schema, self._tables = tables[0].common_schema, tables
        self._first_parts = np.cumsum([0, *(len(table.part_rows) for table in tables)])
        counts = np.concatenate([[0], *(table.part_rows for table in tables)]).astype(np.int64)
        self._kept: dict[int, np.ndarray] = {}  # For a split, a bit for each row of each part.
        self._first_numbers = np.cumsum(counts)  # Of each part, among the rows of all files.
        self._file_starts = self._first_numbers[self._first_parts].tolist()
        media, fills = tables[0].options.media, batching.fills
        self.media = MediaColumns(batching.function, media, self.schema, fills, self._origin)
        if side := batching.side:
            for part in np.flatnonzero(counts[1:]).tolist():
                kept = np.concatenate([side.holds(rows) for rows in self._stored(part, 0)])
                self._kept[part], counts[part + 1] = np.packbits(kept), kept.sum()
        self._bounds = np.cumsum(counts)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def check_media(self) -> None:
        """Finds a bad path before training starts, in the formats that are read at the call."""
        for table, number in zip(self._tables, self._file_starts, strict=False):
            for part, count in enumerate(table.part_rows):
                is_due = count and self.media and isinstance(table, BlockFile)
                for rows in table.read(part, 0) if is_due else ():
                    self.media.check(self.media.numbered(rows, number + np.arange(len(rows))))
                    number += len(rows)

    def _origin(self, number: int) -> tuple[str, Callable[[], str]]:
        index = bisect.bisect(self._file_starts, number) - 1
        table = self._tables[index]
        return table.path, functools.partial(table.place, number - self._file_starts[index])

    def fingerprint(self) -> int:
        facts = repr((self.schema.names, [table.checksum for table in self._tables])).encode()
        return zlib.crc32(facts, storage.fingerprint([table.path for table in self._tables]))

    def readers(self, stamp: int, batching: Batching) -> Mapping[int, Callable[..., Batches]]:
        """The ways to read an epoch, each under the stamp that a checkpoint stores for it."""
        by_parts, size = (
            {stamp: functools.partial(self._read, self._in_order)},
            batching.buffer_size,
        )
        largest = np.diff(self._bounds).max(initial=0)
        if not batching.shuffle or len(self) <= size or largest * _PLACES <= size:
            return by_parts
        # An epoch that a checkpoint began by parts must end by parts.
        return {stamp + 2**32: functools.partial(self._read, self._in_pieces), **by_parts}

    def _read(self, fill: Callable, shard: range, size: int, rng: Any, skip: int) -> Batches:
        parts = len(self._bounds) - 1
        order = np.arange(parts) if rng is None else rng.permutation(parts)
        bounds = np.clip(self._bounds, shard.start, shard.stop)
        runs = np.stack([order, bounds[order], bounds[order + 1]], 1)  # Part, start and stop.
        if rng is None:
            yield from self._in_order(runs, skip)
            return
        whole_buffers, rest = divmod(skip, size)
        for _ in range(whole_buffers):
            rng.permutation(size)  # As the buffers that are passed over drew.
        for buffer in cut(fill(runs, skip - rest, size, rng), size):
            yield buffer.take(rng.permutation(len(buffer))[rest:])
            rest = 0

    def _in_order(self, runs: np.ndarray, skip: int, *unused: object) -> Batches:
        # With skip 5:  starts  8  1  4  ->  12  2  4
        #               stops  12  4  8
        parts, starts, stops = runs.T
        counts = stops - starts
        starts = starts + np.clip(skip - (np.cumsum(counts) - counts), 0, counts)
        for place in np.flatnonzero(starts < stops):
            yield from self._run(parts[place], starts[place], stops[place])

    def _in_pieces(self, runs: np.ndarray, skip: int, size: int, rng: Any) -> Batches:
        """Parts too large to mix in a buffer are set aside as small pieces, a group at a time."""
        counts = runs[:, 2] - runs[:, 1]
        total = max(int(counts.sum()), 1)
        groups = max(total // (_PLACES * counts.max()), -(-total // (_MOST_BUFFERS_ASIDE * size)))
        numbers = (np.cumsum(counts) - counts) * groups // total
        split_runs = np.split(runs, np.flatnonzero(np.diff(numbers)) + 1)
        # A spawned generator does not depend on what its parent has drawn, or a resumed one not.
        for group, own_rng in zip(split_runs, rng.spawn(len(split_runs)), strict=True):
            if skip >= (count := (group[:, 2] - group[:, 1]).sum()):
                skip -= count
                continue
            scratch, pieces = Scratch(), cut(self._in_order(group, 0), -(-size // (2 * _PLACES)))
            for start, length, rows in own_rng.permutation(
                [(*scratch.put(piece), len(piece)) for piece in pieces]
            ):
                if skip < rows:
                    yield scratch.get(start, length).slice(skip)
                skip = max(skip - rows, 0)

    def _run(self, part: int, start: int, stop: int) -> Batches:
        skip, kept = start - self._bounds[part], None
        if part in self._kept:
            kept = np.unpackbits(self._kept[part]).view(bool)
            skip = np.flatnonzero(kept)[skip]
        for rows in self._stored(part, int(skip)):
            own, skip = np.arange(skip, skip + len(rows)), skip + len(rows)
            rows = self.media.numbered(rows, self._first_numbers[part] + own)
            rows = rows if kept is None else rows.filter(kept[own])
            yield rows.slice(0, stop - start)
            if (start := start + len(rows)) >= stop:
                return

    def _stored(self, part: int, skip: int) -> Batches:
        index = int(np.searchsorted(self._first_parts, part, side="right")) - 1
        return self._tables[index].read(int(part - self._first_parts[index]), skip)
