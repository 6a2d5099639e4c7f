"""Table files, Arrow tables and Hugging Face datasets as ragged batches."""

import dataclasses
import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from keras_collators.arguments import Arguments
from keras_collators.data.sources.storage import Files, Path, find_files, require_pyarrow

if TYPE_CHECKING:
    import datasets
    import pyarrow as pa

    from keras_collators.data.sources.epochs import Batching
    from keras_collators.data.sources.table_files import TableFile

# A dataset, or for subset="both" two of them.
Subsets = Any
_BUFFER_BYTES = 2**24


def from_files(
    files: Files,
    batch_size: int,
    *,
    columns: Sequence[str] | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    drop_remainder: bool = False,
    num_shards: int = 1,
    shard_index: int = 0,
    buffer_size: int | None = None,
    fill_values: Mapping[str, Any] | None = None,
    format: str | None = None,
    field: str | None = None,
    header: Sequence[str] | None = None,
    skip_rows: int = 0,
    delimiter: str | None = None,
    quoted: bool | None = None,
    quotechar: str | None = None,
    text_columns: Sequence[str] = (),
    number_columns: Sequence[str] = (),
    json_columns: Sequence[str] = (),
    media_root: Path | None = None,
    image_columns: Sequence[str] | Mapping[str, str] | None = None,
    audio_columns: Sequence[str] | Mapping[str, str] | None = None,
    sampling_rate: int | None = None,
) -> Subsets:
    """Streams JSONL, JSON, CSV, TSV, Parquet or text files, compressed or not, as batches.

    All but Parquet files are read through once at this call, to find every column and its type,
    and to name any bad line. Lists become ragged axes and objects dicts, so a column of messages
    is `{"role": [batch, (turns)], "content": [batch, (turns)]}`.

    Args:
        files: A name, a folder, a pattern such as `"s3://chats/*.jsonl.zst"`, or a list of them.
        batch_size: Rows in a batch.
        columns: The columns to read; all by default.
        shuffle: Gives the rows in a new order in each epoch, well mixed even if they are sorted.
        seed: Makes every epoch's order the same on a rerun.
        validation_split: The share of rows to hold out. A row's side follows from its content in
            the columns that are read, so equal rows never straddle it, and new rows move no old.
        subset: `"training"`, `"validation"`, or `"both"` for the pair, of which only the first is
            shuffled.
        drop_remainder: Drops the last, smaller batch.
        num_shards: Divides the rows into this many runs, whose sizes differ by at most one.
        shard_index: The run to read, from 0.
        buffer_size: Rows shuffled together in memory; by default about 16 MiB of them.
        fill_values: What a null or absent value of a column, or of `"column.key"`, is read as.
            `None` stands for the type's blank. Without an entry, such a value is an error.
        format: `"jsonl"`, `"json"`, `"csv"`, `"tsv"`, `"parquet"` or `"text"`, if the names don't
            say. Text gives the column `text`, with a row for each line that is not blank.
        field: The key of the list of rows, in a JSON file that is one object.
        header: The columns' names, for CSV and TSV files that have no header line, and for JSON
            rows that are lists.
        skip_rows: The lines of a title above the header of a CSV or TSV file.
        delimiter: The character between cells; by default the one that makes the file a table.
        quoted: Whether quotation marks enclose cells, or are text. By default they enclose in CSV,
            and are text in TSV unless a cell is written as only quoting would write it.
        quotechar: The mark that encloses cells, if it is not `"`. It implies `quoted=True`.
        text_columns: CSV and JSON columns whose numbers are read as text, as they are written.
        number_columns: CSV columns that are numbers however they are written, as `4.50` or `+1`.
        json_columns: JSON keys, at any depth, whose values are read as JSON text.
        media_root: The folder in which the paths of images and clips start, and which they may not
            leave. By default it is that of each file.
        image_columns: The columns that come as `{"bytes", "path"}` of encoded images, or a dict
            from each to its key. By default they are `datasets`' `Image` columns, and `image` or
            `images` if there is a `media_root` or their rows have `<image>` or an image part. The
            paths in such parts become `data:` URLs. `[]` loads no image at all.
        audio_columns: The columns that come as float32 mono samples `[batch, (samples)]`, beside
            `sampling_rate` `[batch]`, or a dict from each to its key.
        sampling_rate: The rate to which clips are resampled. With no `audio_columns` it reads
            `datasets`' `Audio` columns, or else `audio`, or else `file_name` as `audio`.

    Returns:
        A dataset of `{column: [batch, ...]}`, of known length.

    >>> import pathlib, tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> path = pathlib.Path(folder.name, "agents.csv")
    >>> _ = path.write_text("code,label\\n007,1\\nNA,0\\n")
    >>> [(b["code"].numpy().tolist(), b["label"].numpy().tolist()) for b in from_files(path, 2)]
    [([b'007', b'NA'], [1, 0])]
    >>> folder.cleanup()
    """
    require_pyarrow("from_files")
    from keras_collators.data.sources.arrow_types import as_names
    from keras_collators.data.sources.epochs import Batching
    from keras_collators.data.sources.media_choice import media_options
    from keras_collators.data.sources.table_formats import file_options, open_tables

    order = (shuffle, seed, drop_remainder, num_shards, shard_index)
    whole = Batching("from_files", batch_size, *order, buffer_size, fill_values or {})
    batchings = whole.split(validation_split, subset)
    options = file_options(
        "from_files",
        *(format, field, header, skip_rows, delimiter, quoted, quotechar),
        *(text_columns, number_columns),
        columns=as_names(columns),
        fills=whole.fills,
        json_columns=as_names(json_columns) or [],
        media=media_options("from_files", media_root, image_columns, audio_columns, sampling_rate),
    )
    tables = open_tables(find_files("from_files", files), options)
    return one_or_both(_file_batches(tables, batchings))


def from_arrow(
    source: "pa.Table | pa.RecordBatch | datasets.Dataset | datasets.IterableDataset | Files",
    batch_size: int,
    *,
    columns: Sequence[str] | None = None,
    shuffle: bool = False,
    seed: int | None = None,
    validation_split: float | None = None,
    subset: str | None = None,
    drop_remainder: bool = False,
    num_shards: int = 1,
    shard_index: int = 0,
    buffer_size: int = 8192,
    fill_values: Mapping[str, Any] | None = None,
    media_root: Path | None = None,
    image_columns: Sequence[str] | Mapping[str, str] | None = None,
    audio_columns: Sequence[str] | Mapping[str, str] | None = None,
    sampling_rate: int | None = None,
) -> Subsets:
    """Streams Arrow data as batches, straight from its buffers and in its stored types.

    Lists become ragged axes, fixed-size lists and `Array2D` dense ones, and structs dicts. The
    arguments mean what they do in `from_files`.

    `source` is a `pyarrow.Table`, a Hugging Face `Dataset` or `IterableDataset`, or Parquet files.
    A table or a `Dataset` is shuffled as a whole. A stream is shuffled only `buffer_size` rows at
    a time, and is divided among shards row by row.

    Returns:
        A dataset of `{column: [batch, ...]}`, of known length unless it is streamed.

    >>> import pyarrow as pa
    >>> table = pa.table({"input_ids": [[5, 6], [7], [8]], "label": [0, 1, 0]})
    >>> [batch["input_ids"].to_list() for batch in kc.data.from_arrow(table, batch_size=2)]
    [[[5, 6], [7]], [[8]]]
    """
    require_pyarrow("from_arrow")
    import pyarrow as pa

    from keras_collators.data.sources import arrow_types, epochs, table_files, table_formats
    from keras_collators.data.sources.media_choice import media_options
    from keras_collators.data.sources.streamed_rows import streamed_batches
    from keras_collators.data.sources.table_rows import TableRows, dataset_rows

    order = (shuffle, seed, drop_remainder, num_shards, shard_index)
    buffer_size = Arguments("from_arrow").integer("buffer_size", buffer_size, high=2**62)
    whole = epochs.Batching("from_arrow", batch_size, *order, buffer_size, fill_values or {})
    batchings, columns = whole.split(validation_split, subset), arrow_types.as_names(columns)
    media = media_options("from_arrow", media_root, image_columns, audio_columns, sampling_rate)
    hugging_face = sys.modules.get("datasets")  # Whoever has such a dataset has imported this.
    if hugging_face and isinstance(source, hugging_face.IterableDataset):
        return one_or_both([streamed_batches(source, columns, b, media) for b in batchings])
    if isinstance(source, str | os.PathLike | list | tuple):
        options = table_files.FileOptions(
            "from_arrow", "parquet", columns, whole.fills, media=media
        )
        tables = table_formats.open_tables(find_files("from_arrow", source), options)
        return one_or_both(_file_batches(tables, batchings))
    if isinstance(source, pa.Table | pa.RecordBatch):
        table = source if isinstance(source, pa.Table) else pa.table(source)
        rows = [TableRows(table, columns, None, batching, media) for batching in batchings]
    elif hugging_face and isinstance(source, hugging_face.Dataset):
        rows = [dataset_rows(source, columns, batching, media) for batching in batchings]
    else:
        raise TypeError(
            "from_arrow needs a pyarrow.Table, Parquet files, or a datasets.Dataset or "
            f"IterableDataset (one split), got {type(source).__name__}."
        )
    return one_or_both(list(map(epochs.counted_batches, rows, batchings)))


def read_documents(
    function: str, files: Files, documents: str, size: int, *order: Any
) -> list[tf.data.Dataset]:
    """For each subset, batches of about `size` bytes of whole documents, under the key "text"."""
    require_pyarrow(f"{function} with shuffle= or validation_split=")
    from keras_collators.data.sources import epochs, table_files, table_formats

    shuffle, seed, validation_split, subset = order
    batchings = epochs.Batching(function, 1, shuffle, seed).split(validation_split, subset)
    options = table_files.FileOptions(function, "text", ["text"], documents=documents)
    tables = table_formats.open_tables(find_files(function, files), options)
    if sum(table.first_rows[-1] for table in tables) == 1:
        raise ValueError(
            f"{function}: a shuffle or a split moves whole documents, and the text is one "
            f"{documents}. Say what its documents are with documents='paragraph' or 'line'."
        )
    rows = table_formats.rows_in(tables, size)
    return _file_batches(tables, [dataclasses.replace(b, batch_size=rows) for b in batchings])


def one_or_both(subsets: list[tf.data.Dataset]) -> Subsets:
    return subsets[0] if len(subsets) == 1 else tuple(subsets)


def _file_batches(tables: "list[TableFile]", batchings: "list[Batching]") -> list[tf.data.Dataset]:
    from keras_collators.data.sources import epochs, file_rows, table_formats

    for batching in batchings:
        batching.buffer_size = batching.buffer_size or table_formats.rows_in(tables, _BUFFER_BYTES)
    subsets = [file_rows.FileRows(tables, batching) for batching in batchings]
    subsets[0].check_media()
    return list(map(epochs.counted_batches, subsets, batchings))
