"""CSV and TSV files, whose cells stay text unless a whole column is plainly numbers."""

import csv
import io
import re
from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from keras_collators.data.sources.block_files import BadRecord, BlockFile

# The keys under which the tokenizers take text.
_TEXT_KEYS = ("text", "text_pair", "prompt", "completion", "chosen", "rejected", "answer_text")
# From narrow to wide. Leading zeros, a plus sign or more digits than fit mark a code.
_NUMBERS = {
    pa.null(): r"^$",
    pa.int64(): r"^ *(-?(0|[1-9]\d{0,17}))? *$",
    pa.float64(): r"^ *(-?((0|[1-9]\d{0,14})(\.\d+)?|\.\d+)([eE][-+]\d+)?)? *$",
}
_TYPES = [*_NUMBERS, pa.string()]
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
    ) -> None:
        self._delimiter, self._usual_delimiter = delimiter, usual_delimiter
        self._header, self._names = header, None
        is_tsv = (delimiter or usual_delimiter) == "\t"
        # Published TSV files leave quotation marks unescaped; spreadsheets and pandas quote cells.
        self._quoted = not is_tsv if quoted is None else quoted
        self._may_be_quoted = is_tsv and quoted is None
        try:
            super().__init__(path)
        except _LooksQuoted:
            self._names, self._quoted, self._may_be_quoted = None, True, False
            self._scan()
        self.keep_as_text(_TEXT_KEYS)

    def keep_as_text(self, names: Collection[str]) -> None:
        kinds = {f.name: pa.string() if f.name in names else f.type for f in self.schema}
        self.schema = pa.schema(kinds)

    def _next_block(self, text: bytes, is_all: bool) -> tuple[int, int] | None:
        if not text:
            return None
        lines = text + b"\n" if is_all else text.removesuffix(b"\r")
        if self._names is None:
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
        self.schema = pa.schema({name: pa.null() for name in self._names if name})
        full = rb"%b(?:%b%b){%d}" % (cell, delimiter, cell, len(self._names) - 1)
        self._records = re.compile(rb"(?:(?:%b%b)|[ \t%b]*+%b)*+" % (full, _END, delimiter, _END))
        if self._header is None:
            return (min(record.end(), len(lines) - is_all),) * 2
        return self._next_block(lines[: len(lines) - is_all], is_all)

    def _find_delimiter(self, line: bytes) -> str:
        """The usual one, unless the first line lacks it and has another."""
        bare = re.sub(_QUOTED, b"", line).decode(errors="replace")
        return next((mark for mark in self._usual_delimiter + "\t;,|" if mark in bare), ",")

    def _suspect_quotes(self, evidence: object) -> None:
        if evidence and self._may_be_quoted:
            raise _LooksQuoted

    def _cells(self, record: bytes) -> list[str]:
        quoting = csv.QUOTE_MINIMAL if self._quoted else csv.QUOTE_NONE
        try:
            text = io.StringIO(record.decode(errors="replace"), newline="")
            return next(csv.reader(text, delimiter=self._delimiter, quoting=quoting))
        except csv.Error as error:
            raise BadRecord(0, f"has other cells than expected: {error}.") from None

    def _learn(self, block: bytes) -> int:
        if self._may_be_quoted and b'""' in block:
            whole_cell = rb'(?<![^\t\r\n])"[^"\t\r\n]*+""(?:[^"\t\r\n]++|"")*+"(?![^\t\r\n])'
            self._suspect_quotes(re.search(whole_cell, block))
        cells = self._texts(block)
        kinds = {}
        for index, name in enumerate(self._names or ()):
            kind = _widened(self.schema.field(name).type if name else pa.null(), cells[index])
            if name:
                kinds[name] = kind
            elif kind != pa.null():
                raise BadRecord(
                    0,
                    f"starts rows with values in column {index + 1}, which has no name in "
                    f"{self._written_names}. Remove any title above the header, or name it.",
                )
        self.schema = pa.schema(kinds)
        return len(cells)

    def _parse(self, block: bytes, schema: pa.Schema) -> pa.Table:
        cells = self._texts(block)
        columns = {
            name: _converted(cells[index], self.schema.field(name).type)
            for index, name in enumerate(self._names or ())
            if name in schema.names
        }
        return pa.table(columns) if columns else cells.select([])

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


def _widened(kind: pa.DataType, cells: pa.ChunkedArray) -> pa.DataType:
    for wider in _TYPES[_TYPES.index(kind) : -1]:
        if pc.all(pc.match_substring_regex(cells, _NUMBERS[wider]), min_count=0).as_py():
            return wider
    return pa.string()


def _converted(cells: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if kind == pa.string():
        return cells
    if kind == pa.null():
        return pa.nulls(len(cells))
    cells = pc.utf8_trim(cells, " ")
    return pc.if_else(pc.equal(cells, ""), None, cells).cast(kind)
