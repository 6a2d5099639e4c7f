"""The type of a CSV column: text, unless all of it is numbers that lose nothing as such."""

import re
from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING

import pyarrow as pa
import pyarrow.compute as pc

from keras_collators.data.missing import QUANTITIES
from keras_collators.keys import (
    ANSWER_TEXT,
    LABEL,
    LABELS,
)

if TYPE_CHECKING:
    from keras_collators.data.sources.csv_files import CsvFile
    from keras_collators.data.sources.table_files import FileOptions

# The keys under which the tokenizers take text.
_TEXT_KEYS = ("text", "text_pair", "prompt", "completion", "chosen", "rejected", ANSWER_TEXT)
# In these a zero at the end, as in 4.50, is only a way to write the number.
_NUMBER_KEYS = (LABEL, LABELS, "score", *map(str.casefold, QUANTITIES))
NUMBER = r"^ *[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)? *$"
# In a column that is declared to be numbers, these say that one is missing.
_MISSING = pa.array(["", "NA", "N/A", "n/a", "NaN", "nan", "NULL", "null", "None"])
# Where this much of a column is numbers, its other cells are mistakes.
LEAST_NUMBER_SHARE = 0.9
# A text that fills this much of a column is a class, such as a topic.
_LEAST_CLASS_SHARE = 0.01
# Leading zeros, a plus sign or more digits than fit mark a code.
_FORMS = {
    "integer": r"^ *-?(0|[1-9]\d{0,17}) *$",
    "float": r"^ *-?((0|[1-9]\d{0,14})(\.\d{1,24})?|\.\d{1,24})([eE][-+]\d+)? *$",
    "padded": r"\.\d+0 *$",
}


class ColumnCounts:
    """What the cells of a column that are not empty have held so far."""

    def __init__(self) -> None:
        self.cells, self.numbers, self.forms = 0, 0, dict.fromkeys(_FORMS, 0)
        self.like_name = 0
        self.first_text: tuple[int, str] | None = None  # The row and the cell.

    def add(self, name: str, cells: pa.Array, first_row: int, is_declared: bool) -> None:
        self.like_name += pc.equal(cells, name).true_count
        blanks = _MISSING if is_declared else _MISSING[:1]
        is_full = pc.invert(pc.is_in(pc.utf8_trim(cells, " "), blanks))
        is_number = pc.match_substring_regex(cells, NUMBER)
        self.cells += is_full.true_count
        self.numbers += len(numbers := cells.filter(is_number))
        for form, pattern in _FORMS.items() if len(numbers) else ():
            self.forms[form] += pc.match_substring_regex(numbers, pattern).true_count
        if self.first_text is None and self.numbers < self.cells:
            row = pc.index(pc.and_not(is_full, is_number), True).as_py()
            self.first_text = first_row + row, cells[row].as_py()


def settle_types(files: Sequence["CsvFile"], text: Collection[str]) -> None:
    """Gives each file its schema, in which a column has one type for all. Some are `text`."""
    columns: dict[str, list] = {}
    for file in files:
        for name, counts in file.counts.items():
            if not name.startswith("\0") and file.options.wants(name):
                columns.setdefault(name.casefold(), []).append((file, name, counts))
            elif not name.startswith("\0"):
                file.unwanted[name] = None
    kinds = {key: _type(key, parts, text) for key, parts in columns.items()}
    for file in files:
        file.schema = pa.schema(
            {n: kinds[n.casefold()] for n in file.counts if n.casefold() in kinds}
        )
        if file.repeated_header and not any(0 < c.numbers == c.cells for c in file.counts.values()):
            raise ValueError(
                f"{file.function}: line {file.repeated_header} of '{file.path}' equals the header. "
                "If files were joined there, delete it. If it is a row, give skip_rows=1 and the "
                "names as header=[...]."
            )
        _refuse_row_as_header(file)


def _refuse_row_as_header(file: "CsvFile") -> None:
    """A name that could be one of its column's cells shows that the first line is a row."""
    names = [name for name in file.counts if name != "index" and not name.startswith("\0")]
    known = {*_TEXT_KEYS, *_NUMBER_KEYS, *map(str.casefold, file.options.columns or ())}
    is_numbered = names == list(map(str, range(len(names))))  # As pandas names them by default.
    if file.options.header or is_numbered or known & set(map(str.casefold, names)):
        return
    for name, own in file.counts.items():
        is_number = re.match(NUMBER, name) and own.numbers == own.cells
        if name == "index":  # An empty first cell is no index of pandas' if decimals follow it.
            is_number = own.cells == own.numbers > own.forms["integer"]
        if own.cells and (is_number or own.like_name >= _LEAST_CLASS_SHARE * own.cells):
            raise ValueError(
                f"{file.function}: the first line of '{file.path}' seems to be a row, since "
                f"{name!r:.40} is like the cells below it. Give the columns' names as "
                "header=[...], and also skip_rows=1 if that line is a header."
            )


def _type(key: str, parts: list, text: Collection[str]) -> pa.DataType:
    options, counts = parts[0][0].options, [part[2] for part in parts]
    cells, numbers = sum(c.cells for c in counts), sum(c.numbers for c in counts)
    integers, floats, padded = (sum(c.forms[form] for c in counts) for form in _FORMS)
    is_declared = key in map(str.casefold, options.number_columns)
    if not is_declared and key in map(str.casefold, (*_TEXT_KEYS, *options.text_columns, *text)):
        return pa.string()
    if numbers < cells:
        file, name, own = next(part for part in parts if part[2].first_text)
        row, cell = own.first_text
        is_header = row == 0 and own.numbers == own.cells - 1 > 1  # Under a title.
        if is_declared or is_header or numbers >= LEAST_NUMBER_SHARE * cells:
            raise ValueError(
                f"{file.function}: {file.place(row)} has {cell!r:.40} in column '{name}', whose "
                "other cells are numbers. Correct it, or name the column in text_columns=[...], "
                "or in number_columns=[...] if NA or NaN means a missing number. If there is a "
                "title above the header, give skip_rows=."
            )
    if integers == cells:
        return pa.int64() if cells else pa.null()
    is_exact = floats == cells and (not padded or key in _NUMBER_KEYS)
    return pa.float64() if is_declared or is_exact else pa.string()


def has_gap(cells: pa.Array) -> bool:
    return pc.is_in(pc.utf8_trim(cells, " "), _MISSING).true_count > 0


def converted(cells: pa.Array, column: pa.Field, options: "FileOptions") -> pa.Array:
    kind, key = column.type, column.name.casefold()
    if kind == pa.string() and key == LABEL and key not in map(str.casefold, options.text_columns):
        return pc.if_else(pc.equal(cells, ""), None, cells)  # It would be a class of its own.
    if kind in (pa.string(), pa.null()):
        return cells if kind == pa.string() else pa.nulls(len(cells))
    return unless_missing(cells).cast(kind)


def unless_missing(cells: pa.Array) -> pa.Array:
    cells = pc.utf8_trim(cells, " ")
    return pc.if_else(pc.is_in(cells, _MISSING), None, cells)
