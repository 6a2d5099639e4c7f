"""A streamed Hugging Face dataset, which has no length and can only be read from its start."""

import itertools
import zlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa
import tensorflow as tf

from keras_collators.data.sources.arrow_columns import Columns, checksum
from keras_collators.data.sources.arrow_nulls import refuse_nulls
from keras_collators.data.sources.arrow_types import Names, chosen, conform, cut, widened
from keras_collators.data.sources.epochs import Batching
from keras_collators.data.sources.media_choice import MediaOptions, settled
from keras_collators.data.sources.media_columns import MediaColumns, origin_in_memory
from keras_collators.data.sources.resuming import ENDLESS, PythonReads, changed_data
from keras_collators.data.transforms.streams import no_autograph

if TYPE_CHECKING:
    import datasets

_ROWS_AT_ONCE = 1000


def streamed_batches(
    source: "datasets.IterableDataset", wanted: Names, batching: Batching, options: MediaOptions
) -> tf.data.Dataset:
    stored = source.features.arrow_schema if source.features else _first_schema(source)
    names = chosen("from_arrow", stored.names, wanted, "the stream")
    schema = widened(pa.schema([]), map(stored.field, names))

    def first_rows() -> Iterator[pa.RecordBatch]:
        return (
            rows
            for _, rows in itertools.takewhile(lambda own: own[0] < _ROWS_AT_ONCE, _read(source))
        )

    options = settled("from_arrow", options, names, [stored], batching.fills, first_rows)
    media = MediaColumns("from_arrow", options, schema, batching.fills, origin_in_memory)
    columns, fills = (
        Columns("from_arrow", media.schema, media.fills),
        options.filling(batching.fills),
    )
    nothing = columns.buffers(pa.RecordBatch.from_pylist([], media.schema))

    def own_rows(start: int, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Every nth row. The stream's own `shard` would change what its `skip` and `take` give."""
        try:
            # Without `features`, the first rows gave the columns and their types.
            fields = [field for field in rows.schema if wanted is None or field.name in names]
            if rows.schema != stored and (wider := widened(schema, fields)) != schema:
                raise pa.ArrowInvalid(f"They need {[f for f in wider if f not in list(schema)]}")
            rows = conform(rows, schema)
        except pa.ArrowException as error:
            raise ValueError(
                f"from_arrow: the stream's rows from {start} on don't fit its first ones. {error}. "
                "Declare the columns with the stream's cast(features), or name some in columns=."
            ) from None
        refuse_nulls("from_arrow", rows, fills, lambda row: f"row {start + row} (from 0)")
        numbers = np.arange(start, start + len(rows))
        own = numbers % batching.num_shards == batching.shard_index
        own &= batching.side.holds(rows) if batching.side else True
        rows = media.numbered(rows, numbers)
        return rows if own.all() else rows.filter(own)

    def epoch(draw: int) -> Iterator[pa.RecordBatch]:
        buffers: Iterator[pa.RecordBatch] = itertools.starmap(own_rows, _read(source))
        if rng := batching.rng(draw):
            buffers = (b.take(rng.permutation(len(b))) for b in cut(buffers, batching.buffer_size))
        for number, batch in enumerate(cut(buffers, batching.batch_size)):
            if len(batch) == batching.batch_size or not batching.drop_remainder:
                yield media.loaded(batch)
            elif not number:
                batching.require_batch(len(batch))

    def open_at(draw: int, stamp: int, number: int, expected: int) -> Iterator[tuple[int, tuple]]:
        batches, found = map(columns.buffers, epoch(draw)), 0
        for _ in range(number):
            found, _ = checksum(next(batches, nothing), found)
        if found != expected:
            raise ValueError(changed_data("from_arrow"))
        for batch in batches:
            found, _ = checksum(batch, found)
            yield found, (True, batch)
        yield found, (False, nothing)

    def buffers(key: tuple[tf.Tensor, tf.Tensor]) -> tf.data.Dataset:
        full = reads.dataset(key).take_while(no_autograph(lambda has_rows, batch: has_rows))
        return full.map(no_autograph(lambda has_rows, batch: batch))

    reads = PythonReads(open_at, (tf.TensorSpec([], tf.bool), columns.signature), ENDLESS)
    stamp = batching.fingerprint(zlib.crc32(repr(names).encode()))
    return batching.noted(batching.epoch(buffers, columns, [stamp]), None, **media.settings)


def _first_schema(source: "datasets.IterableDataset") -> pa.Schema:
    for _, rows in _read(source):
        return rows.schema
    raise ValueError("from_arrow: the stream has no rows and no features to take columns from.")


def _read(source: "datasets.IterableDataset") -> Iterator[tuple[int, pa.RecordBatch]]:
    """Some rows at a time, and the number of the first."""
    if source.features:
        tables = source.with_format("arrow").iter(_ROWS_AT_ONCE)
        batches = (rows for table in tables for rows in table.to_batches())
    else:
        # `datasets` would find each row's types apart, and refuse an empty list beside a full one.
        examples = iter(source.with_format(None))
        groups = iter(lambda: list(itertools.islice(examples, _ROWS_AT_ONCE)), [])
        batches = (pa.RecordBatch.from_struct_array(pa.array(group)) for group in groups)
    start = 0
    for rows in batches:
        yield start, rows
        start += len(rows)
