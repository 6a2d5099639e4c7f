"""The type of a CSV column: text, unless all of it is plainly numbers."""

import pyarrow as pa
import pyarrow.compute as pc

# The keys under which the tokenizers take text.
TEXT_KEYS = ("text", "text_pair", "prompt", "completion", "chosen", "rejected", "answer_text")
# Leading zeros, a plus sign or more digits than fit mark a code.
_INTEGER = r"^ *-?(0|[1-9]\d{0,17}) *$"
_FLOAT = r"^ *-?((0|[1-9]\d{0,14})(\.\d+)?|\.\d+)([eE][-+]\d+)? *$"


class ColumnCounts:
    """What the cells of a column that are not empty have held so far."""

    def __init__(self) -> None:
        self._cells = self._integers = self._floats = 0
        self.first_text: str | None = None

    def add(self, cells: pa.ChunkedArray) -> None:
        cells = cells.filter(pc.not_equal(pc.utf8_trim(cells, " "), ""))
        is_float = pc.match_substring_regex(cells, _FLOAT)
        self._cells += len(cells)
        self._floats += pc.sum(is_float, min_count=0).as_py()
        self._integers += pc.sum(pc.match_substring_regex(cells, _INTEGER), min_count=0).as_py()
        if self.first_text is None and self._floats < self._cells:
            self.first_text = cells[pc.index(is_float, False).as_py()].as_py()

    @property
    def type(self) -> pa.DataType:
        if self._integers == self._cells:
            return pa.int64() if self._cells else pa.null()
        return pa.float64() if self._floats == self._cells else pa.string()

    @property
    def is_nearly_numbers(self) -> bool:
        return self.type == pa.string() and self._floats >= 0.9 * self._cells


def converted(cells: pa.ChunkedArray, kind: pa.DataType) -> pa.ChunkedArray:
    if kind == pa.string():
        return cells
    if kind == pa.null():
        return pa.nulls(len(cells))
    cells = pc.utf8_trim(cells, " ")
    return pc.if_else(pc.equal(cells, ""), None, cells).cast(kind)
