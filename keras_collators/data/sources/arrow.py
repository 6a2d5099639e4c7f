"""Arrow tables, Parquet files and Hugging Face datasets as ragged batches."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_collators.data.arguments import check_count, check_seed
from keras_collators.data.transforms.streams import no_autograph


def from_arrow(
    source: Any,
    batch_size: int,
    *,
    columns: Sequence[str] | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    drop_remainder: bool = False,
    num_shards: int = 1,
    shard_index: int = 0,
    buffer_size: int = 8192,
) -> tf.data.Dataset:
    """Streams Arrow data as batches, straight from its buffers and in its stored types.

    Lists become ragged axes, fixed-size lists dense ones, and structs dicts. A null is an error.
    The data is read by this Python process: see `docs/distribution.md` for remote workers.

    Args:
        source: A `pyarrow.Table`, a Hugging Face `Dataset`, or Parquet files: a name, a pattern
            or a list of them.
        batch_size: Rows in a batch.
        columns: The columns to read; all by default.
        shuffle: Gives the rows in a new order in each epoch. A table or a `Dataset` is shuffled as
            a whole; Parquet files by row group, and then `buffer_size` rows at a time.
        seed: Makes every epoch's order the same on a rerun.
        drop_remainder: Drops the last, smaller batch.
        num_shards: Divides the rows into this many runs, whose sizes differ by at most one.
        shard_index: The run to read, from 0.
        buffer_size: Rows held in memory at a time.

    Returns:
        A dataset of `{column: [batch, ...]}`, of known length.

    >>> import pyarrow as pa
    >>> table = pa.table({"input_ids": [[5, 6], [7], [8]], "label": [0, 1, 0]})
    >>> [batch["input_ids"].to_list() for batch in kc.data.from_arrow(table, batch_size=2)]
    [[[5, 6], [7]], [[8]]]
    """
    try:
        from keras_collators.data.sources import arrow_columns, arrow_sources
    except ModuleNotFoundError as error:
        raise ModuleNotFoundError("from_arrow needs pyarrow: pip install pyarrow") from error

    check_count("from_arrow", "batch_size", batch_size)
    check_count("from_arrow", "buffer_size", buffer_size)
    check_count("from_arrow", "num_shards", num_shards)
    check_count("from_arrow", "shard_index", shard_index, minimum=0)
    check_seed("from_arrow", seed)
    if shard_index >= num_shards:
        raise ValueError(
            f"from_arrow: shard_index must be below num_shards={num_shards}, got {shard_index}."
        )
    rows = arrow_sources.open_source(source, columns)
    readers = {field.name: arrow_columns.reader(field.name, field.type) for field in rows.schema}
    shard = range(
        len(rows) * shard_index // num_shards, len(rows) * (shard_index + 1) // num_shards
    )

    def read_epoch(draw: int) -> Iterator[dict]:
        rng = np.random.default_rng([draw, shard_index]) if shuffle else None
        for batch in arrow_sources.cut(rows.read(shard, buffer_size, rng), batch_size):
            if len(batch) == batch_size or not drop_remainder:
                yield {name: reader.buffers(batch[name]) for name, reader in readers.items()}

    @no_autograph
    def epoch(draw: tf.Tensor) -> tf.data.Dataset:
        signature = {name: reader.signature for name, reader in readers.items()}
        return tf.data.Dataset.from_generator(read_epoch, args=[draw], output_signature=signature)

    @no_autograph
    def assemble(buffers: dict) -> dict:
        size = batch_size if drop_remainder else None
        return {name: reader.tensor(buffers[name], size) for name, reader in readers.items()}

    draw = tf.data.Dataset.random(seed, rerandomize_each_iteration=True).take(1)
    count = len(shard) // batch_size if drop_remainder else -(-len(shard) // batch_size)
    return draw.flat_map(epoch).map(assemble).apply(tf.data.experimental.assert_cardinality(count))
