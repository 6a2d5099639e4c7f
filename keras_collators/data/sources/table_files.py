"""What files of every format have in common, once they are one table among others."""

import abc
import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from keras_collators.data.sources import storage
from keras_collators.data.sources.arrow_nulls import refuse_nulls
from keras_collators.data.sources.arrow_types import conform
from keras_collators.data.sources.media_choice import MediaOptions
from keras_collators.data.sources.scratch import Scratch


@dataclasses.dataclass(frozen=True)
class FileOptions:
    """The arguments of `from_files` that say how files are written, and what to take from them."""

    function: str
    format: str | None
    columns: list[str] | None = None
    fills: Mapping[str, Any] = dataclasses.field(default_factory=dict)
    field: str | None = None
    delimiter: str | None = None
    quoted: bool | None = None
    quotechar: str = '"'
    header: list[str] | None = None
    skip_rows: int = 0
    text_columns: Sequence[str] = ()
    number_columns: Sequence[str] = ()
    json_columns: Sequence[str] = ()
    documents: str = "line"
    # The types that messages' contents have in the files so far, and whether all become lists.
    content_types: set[type] = dataclasses.field(default_factory=set)
    content_as_parts: bool = False
    media: MediaOptions = dataclasses.field(default_factory=MediaOptions)
    # The same for columns of images, in which a row may have one or a list of them.
    image_types: set[tuple[str, type]] = dataclasses.field(default_factory=set)
    images_as_lists: frozenset[str] = frozenset()
    scratch: Scratch = dataclasses.field(default_factory=Scratch)

    def wants(self, name: str) -> bool:
        return self.columns is None or name.casefold() in map(str.casefold, self.columns)


class TableFile(abc.ABC):
    schema: pa.Schema  # Its own columns, of which it may leave out the unwanted.
    first_rows: Sequence[int]  # Of each part that can be read alone, and then the count of rows.
    common_schema: pa.Schema  # The one that all files are read in.
    checksum = 0  # Of all of its bytes, if opening it has read them.
    type_fix = "Save the column in one type"

    def __init__(self, path: str, options: FileOptions) -> None:
        self.path, self.options, self.function = path, options, options.function
        self.compression = storage.compression(self.function, path)
        self.unwanted: dict[str, None] = {}
        self.constants: dict[str, pa.Scalar] = {}  # The columns that its folders' names give.
        self.spellings: dict[str, str] = {}  # The common name of a column in another letter case.

    @property
    def part_rows(self) -> list[int]:
        return list(map(int.__sub__, self.first_rows[1:], self.first_rows))

    @abc.abstractmethod
    def row_bytes(self) -> float:
        """Roughly what a row takes in memory, for a file that has some."""

    @abc.abstractmethod
    def own_rows(self, part: int, skip: int) -> Iterator[pa.RecordBatch]:
        """A part's rows after the first `skip`, in its own columns."""

    def place(self, row: int) -> str:
        return f"row {row} (from 0) of '{self.path}'"

    def read(self, part: int, skip: int) -> Iterator[pa.RecordBatch]:
        first = self.first_rows[part] + skip
        for rows in self.own_rows(part, skip):
            yield self.checked(rows, first)
            first += len(rows)

    def checked(self, rows: pa.RecordBatch, first: int) -> pa.RecordBatch:
        """Own rows from the file's `first` on, in the common schema."""
        for name, value in self.constants.items():
            rows = rows.append_column(name, pa.repeat(value, len(rows)))
        if self.spellings:
            rows = rows.rename_columns([self.spellings.get(n, n) for n in rows.schema.names])
        try:
            rows = conform(rows, self.common_schema)
        except pa.ArrowException as error:
            raise ValueError(
                f"{self.function}: a value in or after {self.place(first)} would change in the "
                f"type that other rows give its column ({error}). {self.type_fix}, or leave it "
                "out of columns=[...]."
            ) from None
        refuse_nulls(self.function, rows, self.options.fills, lambda row: self.place(first + row))
        return rows
