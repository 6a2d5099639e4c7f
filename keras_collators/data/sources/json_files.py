"""JSON files: an object on each line, or one list of objects."""

import io
import json
import re
import warnings
from collections.abc import Iterator

import pyarrow as pa
import pyarrow.json

from keras_collators.data.sources import block_files
from keras_collators.data.sources.block_files import BadRecord, BlockFile

# Inside an object a comma would part these, and a string can't hold a line break.
_BETWEEN_OBJECTS = re.compile(rb"\}[ \t]*+[\r\n]\s*+(?=\{)")
_SPACE = re.compile(r"[ \t\r\n]*")
_SPACE_OR_COMMA = re.compile(r"[ \t\r\n]*,?[ \t\r\n]*")
_STRING = r'"(?:[^"\\]++|\\.)*+"'
_BRACKET = re.compile(rf'(?:[^"\[\]{{}}]++|{_STRING})*+([\[\]{{}}])'.encode(), re.DOTALL)
_KEY_OF_LIST = re.compile(rf"({_STRING})\s*:\s*\[$".encode())


class JsonFile(BlockFile):
    def __init__(self, path: str, columns: list[str] | None, field: str | None) -> None:
        self._columns, self._field = columns, field
        self._is_list: bool | None = None
        self._is_over = False
        self.keys: dict[str, None] = {}  # Those that `columns` leaves out too.
        super().__init__(path)
        if sum(self.part_rows) == 1 and not self._is_list and not columns:
            self._warn_of_one_row()

    def _next_block(self, text: bytes, is_all: bool) -> tuple[int, int] | None:
        start = len(text) - len(text.lstrip())
        if self._is_over:
            if start < len(text) and self._field is None:
                raise BadRecord(start, "follows the end of the list. A file holds one list.")
            return len(text), len(text)
        if start == len(text) and not (is_all and self._is_list):
            return start, start
        if self._is_list is None:
            return self._open(text, start, is_all)
        if self._is_list:
            return self._items(text, is_all)
        if between := _BETWEEN_OBJECTS.search(text, block_files.BLOCK_BYTES):
            return start, between.end()
        return (start, len(text)) if is_all else None

    def _open(self, text: bytes, start: int, is_all: bool) -> tuple[int, int] | None:
        """Passes over what precedes the first record."""
        if self._field is None:
            self._is_list = text[start : start + 1] == b"["
            return (start + 1, start + 1) if self._is_list else self._next_block(text, is_all)
        for depth, match in _brackets(text):
            key = _KEY_OF_LIST.search(match[0][-1024:]) if depth == 2 else None
            if key and json.loads(key[1]) == self._field:
                self._is_list = True
                return match.end(), match.end()
        if is_all:
            raise BadRecord(start, f"starts no object with a list under field={self._field!r}.")
        return None

    def _items(self, text: bytes, is_all: bool) -> tuple[int, int] | None:
        """Whole items of the list, without the comma ahead of them."""
        start = len(text) - len(text.lstrip().removeprefix(b",").lstrip())
        for depth, match in _brackets(text):
            if depth < 0:
                if start < match.start(1):
                    return start, match.start(1)
                self._is_over = True
                return match.end(), match.end()
            if depth == 0 and match.end() >= block_files.BLOCK_BYTES:
                return start, match.end()
        if is_all:
            list(_records(text, True))
            raise BadRecord(len(text), "ends the file inside a list. It may have been cut short.")
        return None

    def _learn(self, block: bytes) -> int:
        try:
            table = self._read(block, None)
            self.keys.update(dict.fromkeys(table.schema.names))
            self.schema = self._widened(table.schema)
            return len(table)
        except (pa.ArrowException, RecursionError):
            records = list(_records(block, bool(self._is_list)))
        # Python's parser says where a fault is, and lets one in an unwanted column pass.
        for start, record in records:
            self.keys.update(dict.fromkeys(record))
            try:
                self.schema = self._widened(_read_lines(self._rewritten(record), None).schema)
            except (pa.ArrowException, RecursionError) as error:
                raise BadRecord(
                    start,
                    f"has a value that does not fit its column ({error}). Give a column one type "
                    "in all rows, or name the columns that you need in columns=[...].",
                ) from None
        return len(records)

    def _parse(self, block: bytes, schema: pa.Schema) -> pa.Table:
        try:
            return self._read(block, self.schema)
        except pa.ArrowException:
            records = _records(block, bool(self._is_list))
            return _read_lines(b"".join(self._rewritten(row) for _, row in records), self.schema)

    def _read(self, block: bytes, schema: pa.Schema | None) -> pa.Table:
        if not block.startswith(b"{") or b"\nnull" in block:  # Older pyarrow makes that a row.
            raise pa.ArrowInvalid("No object")
        if not self._is_list:
            return _read_lines(block, schema)
        wrapper = None if schema is None else pa.schema({"rows": pa.list_(pa.struct(schema))})
        rows = _read_lines(b'{"rows":[%b]}' % block, wrapper)["rows"].chunk(0).flatten()
        if rows.null_count:
            raise pa.ArrowInvalid("No object")
        return pa.Table.from_struct_array(rows)

    def _widened(self, schema: pa.Schema) -> pa.Schema:
        found = pa.schema({f.name: _as_written(f.type) for f in schema if self._wants(f.name)})
        return pa.unify_schemas([self.schema, found], promote_options="permissive")

    def _wants(self, name: str) -> bool:
        return self._columns is None or name in self._columns

    def _rewritten(self, record: dict) -> bytes:
        return json.dumps({k: v for k, v in record.items() if self._wants(k)}).encode() + b"\n"

    def _warn_of_one_row(self) -> None:
        if ".json" in self.path.lower() and ".jsonl" not in self.path.lower():
            warnings.warn(
                f"from_files: '{self.path}' is one JSON object, so it is read as one row. If its "
                f"rows are a list under one of {self.schema.names}, name that key as field=.",
                stacklevel=1,
            )


def _read_lines(text: bytes, schema: pa.Schema | None) -> pa.Table:
    unexpected = "infer" if schema is None else "ignore"
    return pyarrow.json.read_json(
        io.BytesIO(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(
            schema, newlines_in_values=True, unexpected_field_behavior=unexpected
        ),
    )


def _brackets(text: bytes) -> Iterator[tuple[int, re.Match[bytes]]]:
    """Each bracket outside strings, with the depth after it."""
    depth = place = 0
    while match := _BRACKET.match(text, place):
        depth, place = depth + (1 if match[1] in b"[{" else -1), match.end()
        yield depth, match


def _as_written(kind: pa.DataType) -> pa.DataType:
    """pyarrow takes text that looks like a date for one."""
    if pa.types.is_list(kind):
        return pa.list_(_as_written(kind.value_type))
    if pa.types.is_struct(kind):
        return pa.struct({field.name: _as_written(field.type) for field in kind})
    return pa.string() if pa.types.is_timestamp(kind) else kind


def _records(block: bytes, is_list: bool) -> Iterator[tuple[int, dict]]:
    """Each object and its first byte. NaN, which Python writes for a missing float, is a null."""
    text, gap = block.decode(errors="replace"), _SPACE_OR_COMMA if is_list else _SPACE
    decoder = json.JSONDecoder(object_pairs_hook=_without_repeats, parse_constant=_constant)
    start = done = offset = 0
    while (start := gap.match(text, start).end()) < len(text):  # type: ignore[union-attr]
        offset, done = offset + len(text[done:start].encode()), start
        try:
            record, start = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            # A line that is cut short fails at the start of the next.
            place = len(text[done : error.pos].rstrip().encode())
            raise BadRecord(offset + place, f"is not valid JSON: {error.msg}.") from None
        except (ValueError, RecursionError) as error:
            raise BadRecord(offset, f"can't be read: {error}.") from None
        if not isinstance(record, dict):
            raise BadRecord(offset, 'holds no object. Write each row as {"column": value}.')
        yield offset, record


def _constant(name: str) -> None:
    if name != "NaN":
        raise ValueError(f"JSON has no {name}")


def _without_repeats(pairs: list[tuple[str, object]]) -> dict:
    if len(record := dict(pairs)) < len(pairs):
        raise ValueError(f"an object has a key twice, among {list(record)}")
    return record
