"""CSV and TSV files: their delimiter, quoting, header and rows."""

import csv
import io
import re
import warnings
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from keras_collators.data.sources.block_files import BadRecord, BlockFile
from keras_collators.data.sources.csv_types import TEXT_KEYS, ColumnCounts, converted

_QUOTED = rb'"(?:[^"]++|"")*+"'
_END = rb"(?:\r\n?+|\n)"


class CsvFile(BlockFile):
    def __init__(
        self,
        path: str,
        delimiter: str | None,
        usual_delimiter: str,
        quoted: bool | None,
        header: list[str] | None,
        text_columns: Collection[str],
    ) -> None:
        self._delimiter, self._usual_delimiter = delimiter, usual_delimiter
        self._header, self._asked_quoted = header, quoted
        self._names: list[str] = []
        self._counts: list[ColumnCounts] = []
        try:
            super().__init__(path)
        except _LooksQuoted:
            self._names, self._asked_quoted = [], True
            self._scan()
        self.keep_as_text({*TEXT_KEYS, *text_columns})
        for name, counts in zip(self._names, self._counts, strict=True):
            if counts.is_nearly_numbers and name not in (*TEXT_KEYS, *text_columns):
                warnings.warn(
                    f"from_files: column '{name}' of '{path}' is nearly all numbers, but is read "
                    f"as text because of {counts.first_text!r:.40}. Correct or empty such cells, "
                    "or name the column in text_columns=.",
                    stacklevel=1,
                )

    def keep_as_text(self, names: Collection[str]) -> None:
        kinds = {f.name: pa.string() if f.name in names else f.type for f in self.schema}
        self.schema = pa.schema(kinds)

    def _next_block(self, text: bytes, is_all: bool) -> tuple[int, int] | None:
        if not text:
            return None
        lines = text + b"\n" if is_all else text.removesuffix(b"\r")
        if not self._names:
            return self._read_header(lines, is_all)
        end = self._records.match(lines).end()  # type: ignore[union-attr]
        if end:
            return 0, min(end, len(text))
        if record := self._record.match(lines):
            self._suspect_quotes(re.search(rb'(^|\t)"', record[0]))
            raise BadRecord(
                0,
                f"has {len(self._cells(record[0]))} cells, but the columns are {self._names}. "
                "Quote a cell that holds the delimiter, remove any title above the header, or "
                "give delimiter=, header= or quoted=.",
            )
        if is_all:
            raise BadRecord(0, _BAD_QUOTES)
        return None

    def _read_header(self, lines: bytes, is_all: bool) -> tuple[int, int] | None:
        start = re.match(rb"(?:[ \t,;]*+%b)*+" % _END, lines).end()  # type: ignore[union-attr]
        if start:
            return (min(start, len(lines) - is_all),) * 2
        first = re.match(rb"([^\r\n]*+)[\r\n]", lines)
        if not first:
            return None
        self._delimiter = self._delimiter or self._find_delimiter(first[1])
        # Published TSV files leave quotation marks unescaped; spreadsheets and pandas quote cells.
        self._may_be_quoted = self._asked_quoted is None and self._delimiter == "\t"
        self._quoted = self._asked_quoted is not False and not self._may_be_quoted
        delimiter = re.escape(self._delimiter.encode())
        cell = rb"[^%b\r\n]*+" % delimiter
        if self._quoted:
            cell = rb'(?>%b|(?!")%b)' % (_QUOTED, cell)
        self._record = re.compile(rb"%b(?:%b%b)*+%b" % (cell, delimiter, cell, _END))
        if not (record := self._record.match(lines)):
            if is_all:
                raise BadRecord(0, _BAD_QUOTES)
            return None
        if self._header is None:
            self._suspect_quotes(re.match(rb"%b[\t\r\n]" % _QUOTED, lines))
        self._written_names = self._header or self._cells(record[0])
        self._names = _column_names(self._written_names)
        self._counts = [ColumnCounts() for _ in self._names]
        self.schema = pa.schema({name: pa.null() for name in self._names if name})
        full = rb"%b(?:%b%b){%d}" % (cell, delimiter, cell, len(self._names) - 1)
        self._records = re.compile(rb"(?:(?:%b%b)|[ \t%b]*+%b)*+" % (full, _END, delimiter, _END))
        if self._header is None:
            return (min(record.end(), len(lines) - is_all),) * 2
        return self._next_block(lines[: len(lines) - is_all], is_all)

    def _find_delimiter(self, line: bytes) -> str:
        """The usual one, unless the first line lacks it and has another."""
        usual, bare = self._usual_delimiter, re.sub(_QUOTED, b"", line).decode(errors="replace")
        if self._header and len(self._header) == 1:
            return usual
        return next((mark for mark in usual + "\t;,|" if mark in bare), usual)

    def _suspect_quotes(self, evidence: object) -> None:
        if evidence and self._may_be_quoted:
            raise _LooksQuoted

    def _cells(self, record: bytes) -> list[str]:
        delimiter, quote = self._delimiter or self._usual_delimiter, '"' if self._quoted else None
        try:
            text = io.StringIO(record.decode(errors="replace"), newline="")
            return next(csv.reader(text, delimiter=delimiter, quotechar=quote))
        except csv.Error as error:
            raise BadRecord(0, f"has other cells than expected: {error}.") from None

    def _learn(self, block: bytes) -> int:
        if self._may_be_quoted and b'""' in block:
            whole_cell = rb'(?<![^\t\r\n])"[^"\t\r\n]*+""(?:[^"\t\r\n]++|"")*+"(?![^\t\r\n])'
            self._suspect_quotes(re.search(whole_cell, block))
        cells = self._texts(block)
        for index, (name, counts) in enumerate(zip(self._names, self._counts, strict=True)):
            counts.add(cells[index])
            if not name and counts.type != pa.null():
                raise BadRecord(
                    0,
                    f"starts rows with values in column {index + 1}, which has no name in "
                    f"{self._written_names}. Remove any title above the header, or name it.",
                )
        kinds = zip(self._names, self._counts, strict=True)
        self.schema = pa.schema({name: counts.type for name, counts in kinds if name})
        return len(cells)

    def _parse(self, block: bytes, schema: pa.Schema) -> pa.Table:
        cells = self._texts(block)
        columns = {
            name: converted(self._unspaced(cells[index], index), self.schema.field(name).type)
            for index, name in enumerate(self._names)
            if name in schema.names
        }
        return pa.table(columns) if columns else cells.select([])

    def _unspaced(self, cells: pa.ChunkedArray, index: int) -> pa.ChunkedArray:
        """Where the header has a space after the delimiter, that space is no part of a cell."""
        if not self._written_names[index].startswith(" "):
            return cells
        pattern, kept = (r'(?s)^ (?:"([^"]*)"$)?', r"\1") if self._quoted else ("^ ", "")
        return pc.replace_substring_regex(cells, pattern, kept, max_replacements=1)

    def _texts(self, block: bytes) -> pa.Table:
        """The cells of a block, without blank rows or the header that joined files repeat."""
        places = [str(place) for place in range(len(self._written_names))]
        cells = pyarrow.csv.read_csv(
            io.BytesIO(block + b"\n"),
            pyarrow.csv.ReadOptions(
                use_threads=False, block_size=len(block) + 2, column_names=places
            ),
            pyarrow.csv.ParseOptions(
                delimiter=self._delimiter,
                quote_char='"' if self._quoted else False,
                newlines_in_values=self._quoted,
                invalid_row_handler=lambda row: "skip",  # Only blank ones are left.
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(places, pa.string())),
        )
        is_blank, is_header = True, len(places) > 1
        for column, name in zip(cells.columns, self._written_names, strict=True):
            is_blank = pc.and_(is_blank, pc.match_substring_regex(column, r"^[ \t]*$"))
            is_header = pc.and_(is_header, pc.equal(pc.utf8_ltrim(column, "\ufeff"), name))
        return cells.filter(pc.invert(pc.or_(is_blank, is_header)))


class _LooksQuoted(Exception):
    """A TSV file has a cell as only a writer that quotes would leave it."""


_BAD_QUOTES = (
    "has a quoted cell that does not end at a delimiter. Double each quotation mark inside a "
    "quoted cell, or give quoted=False if the marks are part of the text."
)


def _column_names(header: list[str]) -> list[str]:
    names = [name.strip() for name in header]
    if any("\ufffd" in name for name in names):
        raise BadRecord(0, "is not UTF-8. Save the file as UTF-8 text.")
    if not names[0] and "index" not in names:
        names[0] = "index"  # pandas leaves this one unnamed.
    for name in filter(None, names):
        if names.count(name) > 1:
            raise BadRecord(0, f"names two columns {name!r}. If it is no header, give header=.")
    return names
