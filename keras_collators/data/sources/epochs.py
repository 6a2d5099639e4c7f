"""The batches of an epoch over rows that can be read from any position."""

import dataclasses
import zlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.data import quick
from keras_collators.data.epoch_seeds import epoch_draws
from keras_collators.data.provenance import Noted
from keras_collators.data.sources.arrow_columns import Columns
from keras_collators.data.sources.arrow_types import cut
from keras_collators.data.sources.resuming import PythonReads, changed_data
from keras_collators.data.sources.validation import Side
from keras_collators.ops.checks import require

if TYPE_CHECKING:
    from keras_collators.data.sources.file_rows import FileRows
    from keras_collators.data.sources.table_rows import TableRows


@dataclasses.dataclass
class Batching:
    """The arguments that `from_arrow` and `from_files` share."""

    function: str
    batch_size: int
    shuffle: bool
    seed: int | None
    drop_remainder: bool = False
    num_shards: int = 1
    shard_index: int = 0
    buffer_size: Any = None
    fills: Mapping = dataclasses.field(default_factory=dict)
    side: Side | None = None

    def __post_init__(self) -> None:
        check = Arguments(self.function)
        self.batch_size = check.integer("batch_size", self.batch_size)
        self.shuffle, self.seed = check.flag("shuffle", self.shuffle), check.seed(self.seed)
        check.flag("drop_remainder", self.drop_remainder)
        self.num_shards = check.integer("num_shards", self.num_shards)
        self.shard_index = check.integer("shard_index", self.shard_index, 0, self.num_shards - 1)
        self.buffer_size = check.optional("buffer_size", self.buffer_size, high=2**62)
        self.fills = check.instance("fill_values", self.fills or {}, Mapping, "a dict")

    def split(self, share: float | None, subset: str | None) -> list["Batching"]:
        """One for each subset that the arguments ask for."""
        if share is None and subset is None:
            return [self]
        check = Arguments(self.function)
        check.choice("subset", subset, ("training", "validation", "both"))
        share = check.number("validation_split", share)
        training = dataclasses.replace(self, side=Side(share, "training"))
        validation = dataclasses.replace(self, side=Side(share, "validation"))
        if subset == "both":
            return [training, dataclasses.replace(validation, shuffle=False)]
        return [training if subset == "training" else validation]

    def rng(self, draw: int) -> np.random.Generator | None:
        return np.random.default_rng([draw, self.shard_index]) if self.shuffle else None

    def fingerprint(self, data: int) -> int:
        """Adds to the fingerprint of the `data` what else decides which rows a batch has."""
        order = self.buffer_size if self.shuffle else 0
        settings = (self.batch_size, self.num_shards, self.shard_index, order, *(self.side or ()))
        return zlib.crc32(repr(settings).encode(), data)

    def noted(self, dataset: tf.data.Dataset, data: int | None, **others: Any) -> tf.data.Dataset:
        names = ("batch_size", "shuffle", "drop_remainder", "num_shards", "shard_index")
        settings = {name: getattr(self, name) for name in names} | others
        settings |= zip(("validation_split", "subset"), self.side or (None, None), strict=True)
        buffer_size = self.buffer_size if self.shuffle else None
        return Noted(dataset, self.function, data=data, buffer_size=buffer_size, **settings)

    def require_batch(self, rows: int) -> None:
        if self.drop_remainder and 0 < rows < self.batch_size:
            raise ValueError(
                f"{self.function}: drop_remainder=True leaves no batch, since there are {rows} "
                f"rows and batch_size is {self.batch_size}. Lower it, or keep the remainder."
            )

    def epoch(self, buffers: Callable, columns: Columns, stamps: list[int]) -> tf.data.Dataset:
        """`buffers` gets the epoch's draw and its stamp: the first, or any from a checkpoint."""
        size = self.batch_size if self.drop_remainder else None

        # A checkpoint stores the argument, and restoring it calls the function again.
        def batches(stored: tuple[tf.Tensor, tf.Tensor]) -> tf.data.Dataset:
            is_known = tf.reduce_any(stored[1] == tf.constant(stamps, tf.int64))
            require(is_known, changed_data(self.function))
            # Outside the epoch, tf.data would make this map read ahead, which ends `draws` early,
            # and a checkpoint made then would lose the seeds of the epochs to come.
            return quick.map(buffers(stored), lambda batch: columns.tensors(batch, size))

        def once(value: int) -> tf.data.Dataset:
            return tf.data.Dataset.from_tensors(tf.constant(value, tf.int64))

        draws = epoch_draws(self.function, self.seed) if self.shuffle else once(0)
        return quick.flat_map(tf.data.Dataset.zip(draws, once(stamps[0])), batches)


def counted_batches(rows: "FileRows | TableRows", batching: Batching) -> tf.data.Dataset:
    size, index, shards = batching.batch_size, batching.shard_index, batching.num_shards
    shard = range(len(rows) * index // shards, len(rows) * (index + 1) // shards)
    count = len(shard) // size if batching.drop_remainder else -(-len(shard) // size)
    batching.require_batch(len(shard))
    if batching.side and not len(rows):
        raise ValueError(
            f"{batching.function}: no row falls in subset={batching.side.subset!r}, since there "
            f"are too few distinct ones for validation_split={batching.side.share}."
        )
    columns = Columns(batching.function, rows.media.schema, rows.media.fills)
    data = rows.fingerprint()
    readers = rows.readers(batching.fingerprint(data), batching)

    def open_at(draw: int, stamp: int, number: int, checksum: int) -> Iterator[tuple[int, dict]]:
        buffers = readers[stamp](shard, batching.buffer_size, batching.rng(draw), number * size)
        batches = map(rows.media.loaded, cut(buffers, size))
        return ((checksum, columns.buffers(batch)) for batch in batches)

    reads = PythonReads(open_at, columns.signature, count)
    epoch = batching.epoch(reads.dataset, columns, list(readers))
    epoch = epoch.apply(tf.data.experimental.assert_cardinality(count))
    return batching.noted(epoch, data, **rows.media.settings)
