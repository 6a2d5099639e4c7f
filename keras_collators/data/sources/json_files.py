"""JSON files: a row on each line, or one list of rows.

Python's `json` is the one parser. The patterns here only find where a block may end.
"""

import bisect
import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from keras_collators.data.sources import block_files, json_values
from keras_collators.data.sources.arrow_types import MAX_DEPTH, widened
from keras_collators.data.sources.block_files import BadRecord, BlockFile
from keras_collators.data.sources.table_files import FileOptions

MAX_KEYS = 1000
# Inside a row a comma would part these, and a string can't hold a line break.
_BETWEEN_ROWS = re.compile(rb"[\]}][ \t]*+[\r\n]\s*+(?=[\[{\xef])")
_SPACE = re.compile(r"[ \t\r\n\ufeff]*")
_SPACE_OR_COMMA = re.compile(r"[ \t\r\n]*,?[ \t\r\n]*")
_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_BRACKET = re.compile(rb'(?:[^"\[\]{}]++|%b)*+([\[\]{}])' % _STRING, re.DOTALL)
_KEY_OF_LIST = re.compile(rb"(%b)\s*:\s*\[$" % _STRING)
# A chat layer would train on the JSON text of these.
_STRING_OR_MESSAGES = ("prompt", "completion", "output", "chosen", "rejected", "system")
_UNPARSED = json.JSONDecoder(parse_float=str, parse_int=str)
_UNFIT = (pa.ArrowException, OverflowError, UnicodeEncodeError)


class JsonFile(BlockFile):
    type_fix = "Save the column in one type, read it as JSON text with json_columns=[...]"

    def __init__(self, path: str, options: FileOptions, is_lines: bool) -> None:
        super().__init__(path, options)
        self._may_wrap_rows = not (is_lines or options.columns or options.field)
        self._may_be_chats = is_lines and not (options.header or options.field)
        # With a header, a bracket at the start of a file of lines begins its first row.
        self._is_list = False if is_lines and options.header and not options.field else None
        self._depth, self._is_inside, self._first_block, self._is_last = 0, False, True, False
        self._text_keys = frozenset(options.json_columns)
        self._read_apart = self._text_keys.union(json_values.KEYS)
        self._text_columns = frozenset(map(str.casefold, options.text_columns))
        self._text_columns -= frozenset(map(str.casefold, self._text_keys))
        self._needs_fitting = False
        self.keys_as_text: set[str] = set()
        self._decoder = self.new_decoder()

    def new_decoder(self) -> json.JSONDecoder:
        return json.JSONDecoder(object_pairs_hook=self._object, parse_constant=_constant)

    def objects(self, block: bytes) -> Iterator[tuple[int, dict]]:
        """Each row of a block as Python reads it, and the character at which it starts."""
        text, end = block.decode(), 0
        gap = _SPACE_OR_COMMA if self._is_list else _SPACE
        while (start := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            try:
                record, end = self._record(text, start)
                if self._needs_fitting:
                    self._needs_fitting = False
                    json_values.fit(record, self.options)
            except json.JSONDecodeError as error:
                # A line that is cut short fails at the start of the next.
                before = text[: max(len(text[: error.pos].rstrip()), start)].encode()
                raise BadRecord(before, f"is not valid JSON: {error.msg}.") from None
            except RecursionError:
                fault = f"is nested deeper than the limit of {MAX_DEPTH} levels."
                raise BadRecord(text[:start].encode(), fault) from None
            except ValueError as error:
                raise BadRecord(text[:start].encode(), str(error)) from None
            yield start, record

    def _record(self, text: str, start: int) -> tuple[dict, int]:
        value, end = self._decoder.raw_decode(text, start)
        record = value if isinstance(value, dict) else self._named(value)
        texts = (
            [k for k in record if k.casefold() in self._text_columns] if self._text_columns else []
        )
        if numbers := [key for key in texts if json_values.has_number(record[key])]:
            # A second reading keeps each number as it is written, so 3.10 does not become "3.1".
            value, _ = _UNPARSED.raw_decode(text, start)
            written = value if isinstance(value, dict) else self._named(value)
            record |= {key: json_values.as_written(record[key], written[key]) for key in numbers}
        return record, end

    def _named(self, row: object) -> dict:
        # A list of objects, such as messages, is one value.
        is_one = not isinstance(row, list) or all(isinstance(item, dict) for item in row)
        if is_one and len(self.options.header or []) == 1:
            row = [row]
        if not isinstance(row, list):
            raise ValueError(
                'holds no object. Write each row as {"column": value}. If each row is one value, '
                "name it with header=['text']. If each line is a list of values, give their names "
                "as header=[...], with format='jsonl'."
            )
        if len(row) != len(header := self.options.header or []) or not row:
            fix = f"header= names {len(header)}" if header else "their names need header=[...]"
            raise ValueError(
                f"has a row that is a list of {len(row)} values, but {fix}. A list of messages "
                "needs header=['messages'], and each as an object with a role and a content."
            )
        return self._object(list(zip(header, row, strict=True)))

    def _object(self, pairs: list[tuple[str, Any]]) -> dict:
        if len(record := dict(pairs)) < len(pairs):
            raise ValueError(f"has an object with a key twice, among {list(record)[:20]}.")
        if not self._read_apart.isdisjoint(record):
            self._needs_fitting = True
            self.keys_as_text |= self._text_keys & record.keys()
        return record

    def _next_block(self, text: bytes, is_all: bool) -> tuple[int, int] | None:
        start = len(text) - len(text.lstrip())
        if start == len(text) and not (is_all and (self._depth or self._is_inside)):
            return start, start
        if self._is_list is None and self.options.field is None:
            self._is_list = self._is_inside = text[start : start + 1] == b"["
            if self._is_list:
                return start + 1, start + 1
        if self._is_list is False:
            if between := _BETWEEN_ROWS.search(text, block_files.BLOCK_BYTES):
                return start, between.end()
            self._is_last = is_all
            return (start, len(text)) if is_all else None
        bounds = self._items(text) if self._is_inside else self._pass_to_list(text, start)
        if bounds is None and is_all:
            if self._is_inside:
                list(self.objects(block_files.decoded(text).encode()))
            raise BadRecord(text, "ends the file inside a list or an object. It may be cut short.")
        return bounds

    def _items(self, text: bytes) -> tuple[int, int] | None:
        """Whole items of the list, without the comma ahead of them."""
        start, depth = len(text) - len(text.lstrip().removeprefix(b",").lstrip()), 0
        for change, match in _brackets(text):
            if (depth := depth + change) < 0:
                if start < match.start(1):
                    return start, match.start(1)
                self._is_inside = False
                return match.end(), match.end()
            if depth == 0 and match.end() >= block_files.BLOCK_BYTES:
                return start, match.end()
        return None

    def _pass_to_list(self, text: bytes, start: int) -> tuple[int, int] | None:
        """Passes over what surrounds the list in the object that holds it under `field`."""
        if self._is_list and not self._depth:
            fault = "follows the end of the list of rows, or of the object that holds it."
            fix = (
                "If each line is a row that is a list of messages, give header=['messages'], with "
                "format='jsonl'. If these are lists of rows, save each in a file of its own."
            )
            raise BadRecord(text[:start], f"{fault} {fix}")
        end = 0
        for change, match in _brackets(text):
            key = _KEY_OF_LIST.search(match[0][-1024:]) if self._depth == 1 else None
            if key and not self._is_list and json.loads(key[1]) == self.options.field:
                self._is_list = self._is_inside = True
                return match.end(), match.end()
            self._depth, end = self._depth + change, match.end()
            if self._depth <= 0:
                if not self._is_list:
                    fault = f"ends no object with a list under field={self.options.field!r}."
                    raise BadRecord(text[:end], fault)
                break
        return (end, end) if end else None

    def _learn(self, block: bytes, line: int) -> pa.RecordBatch:
        records = [record for _, record in self.objects(block)]
        if len(records) == 1 and self._first_block and not self._is_list and self._is_last:
            self._refuse_whole_table(records[0])
        is_first_list = self._first_block and self._is_list and self._may_be_chats
        if is_first_list and records and is_message(records[0]):
            raise BadRecord(
                b"",
                "is a list of messages. If each line is a conversation, give header=['messages']. "
                "If each message is a row, give format='json'.",
            )
        self._first_block = False
        try:
            rows = self._as_arrow(records)
            self.schema = widened(self.schema, rows.schema)
        except _UNFIT:
            raise self._first_unfit(block, records) from None
        return rows

    def _parse(self, block: bytes) -> pa.RecordBatch:
        return self._as_arrow([record for _, record in self.objects(block)])

    def _before(self, block: bytes, row: int) -> bytes:
        start, _ = next(itertools.islice(self.objects(block), row, None))
        return block.decode()[:start].encode()

    def _as_arrow(self, records: list[dict]) -> pa.RecordBatch:
        json_values.fit_images(records, self.options)
        if self.options.columns is not None:
            keys = dict.fromkeys(itertools.chain.from_iterable(records))
            wanted = [key for key in keys if self.options.wants(key)]
            self.unwanted |= {key: None for key in keys if key not in wanted}
            records = [{key: row[key] for key in wanted if key in row} for row in records]
        kind = pa.infer_type(records) if records else pa.struct([])
        # Every row gets room for every key, so this is checked before anything is built.
        if _keys(pa.struct(widened(self.schema, kind))) > MAX_KEYS:
            raise pa.ArrowInvalid(f"its keys pass the limit of {MAX_KEYS:,} for all rows together")
        if _has_flag_for_float(records, kind):
            raise pa.ArrowInvalid("it has true or false among numbers")
        return pa.RecordBatch.from_struct_array(pa.array(records, kind))

    def _first_unfit(self, block: bytes, records: list[dict]) -> BadRecord:
        def fault(some: list[dict]) -> Exception | None:
            try:
                self._as_arrow(some)
            except _UNFIT as error:
                return error
            return None

        row = bisect.bisect(range(len(records)), 0, key=lambda n: bool(fault(records[: n + 1])))
        error, before = fault(records[: row + 1]), self._before(block, row)
        if isinstance(error, UnicodeEncodeError):
            half = ascii(error.object[error.start])
            return BadRecord(before, f"has {half}, which is half of a character. Mend the text.")
        alone = (k for k in records[row] if fault([{k: r.get(k)} for r in records[: row + 1]]))
        cause = "an integer needs more than 64 bits" if isinstance(error, OverflowError) else error
        fix = "read its key as JSON text with json_columns=[...]"
        if (name := next(alone, "")) in _STRING_OR_MESSAGES:
            fix = "give a chat layer the rows as Python objects"
        return BadRecord(
            before,
            f"has a value that does not fit its column {name!r}: {cause}. Give a column one type "
            f"in all rows, {fix}, or leave it out of columns=[...].",
        )

    def _refuse_whole_table(self, record: dict) -> None:
        columns = [value for value in record.values() if isinstance(value, dict) and value]
        if columns and len(columns) == len(record) and not self._text_keys:  # noqa: SIM102
            if all(map(str.isdigit, record)) or all(map(str.isdigit, columns[0])):
                fix = "Save it with to_json(path, orient='records', lines=True)."
                raise BadRecord(b"", f"starts a whole table as one object, as pandas writes. {fix}")
        if self._may_wrap_rows:
            raise BadRecord(
                b"",
                f"starts the file's only object. If the rows are a list under one of "
                f"{list(record)[:20]}, name it as field=. If it is one row, give format='jsonl'.",
            )


def is_message(record: dict) -> bool:
    keys = set(map(str.lower, record))
    return bool(keys & {"role", "from"} and keys & {"content", "value", "parts"})


def _brackets(text: bytes) -> Iterator[tuple[int, re.Match[bytes]]]:
    """Each bracket outside strings, with what it adds to the depth."""
    place = 0
    while match := _BRACKET.match(text, place):
        place = match.end()
        yield 1 if match[1] in b"[{" else -1, match


def _constant(name: str) -> float | None:
    """Python and pandas write NaN for any missing value. Among floats, a null is NaN again."""
    return None if name == "NaN" else float(name)


def _keys(kind: pa.DataType) -> int:
    return sum(_keys(kind.field(index).type) for index in range(kind.num_fields)) or 1


def _has_flag_for_float(values: list, kind: pa.DataType) -> bool:
    """pyarrow refuses every other mix of types, but would read `true` as 1.0."""
    if kind == pa.float64():
        return bool in set(map(type, values))
    if "double" not in str(kind):
        return False
    values = list(filter(None, values))
    if pa.types.is_list(kind):
        return _has_flag_for_float(list(itertools.chain.from_iterable(values)), kind.value_type)
    return any(_has_flag_for_float([v.get(f.name) for v in values], f.type) for f in kind)
