"""JSON and text files as rows of Python values, in one pass, with each bad row set apart."""

import itertools
import json
import re
from collections.abc import Iterator
from typing import Any

from keras_collators.data.sources.block_files import NOT_UTF8, BadRecord, TextFile
from keras_collators.data.sources.json_files import JsonFile, is_message
from keras_collators.data.sources.table_files import FileOptions

# A row's line, and the row or else what is wrong with it.
RawRow = tuple[int, Any]
_NO_TEXT = re.compile("[\0\udc80-\udcff]")
_GAP = re.compile(r"[ \t\r\n\ufeff]*")
_GAP_IN_LIST = re.compile(r"[ \t\r\n]*,?[ \t\r\n]*")
_JSON_LINE = re.compile(rb'[\s\[]*+\{\s*+"[^"\n]*+"\s*+:')
_REST_OF_LINE = re.compile(r"[^\r\n]*")
# An object that is spread over indented lines, up to the bracket that closes it.
_SPREAD = re.compile(r"[\[{][ \t]*+(?:[\r\n]++[ \t][^\r\n]*+)++[\r\n]++[\]}]")


class RowFault(str):
    """In the place of a row, why there is none."""


def is_text(block: bytes) -> bool:
    try:
        return "\0" not in block.decode()
    except UnicodeDecodeError:
        return False


class RawText(TextFile):
    checks_text = False

    def blocks(self) -> Iterator[tuple[int, int, bytes]]:
        for number, (start, line, block) in enumerate(super().blocks()):
            if not (number or self.options.format) and _JSON_LINE.match(block):
                raise ValueError(
                    f"{self.function}: '{self.path}' is named like plain text, and starts like "
                    "JSON. Give format='jsonl' or format='text'."
                )
            yield start, line, block

    def rows(self, block: bytes, line: int) -> Iterator[RawRow]:
        text = block.decode(errors="surrogateescape").replace("\r\n", "\n").replace("\r", "\n")
        if self.options.documents == "file":  # Its blank lines are part of the text.
            if bad := _NO_TEXT.search(text):
                yield line + text.count("\n", 0, bad.start()), RowFault(f"it {NOT_UTF8}")
            elif text.strip():
                yield line, {"text": text}
            return
        lines = enumerate((own.removeprefix("\ufeff") for own in text.split("\n")), line)
        runs = itertools.groupby(lines, lambda own: bool(own[1].strip()))
        documents = [list(run) for has_text, run in runs if has_text]
        if self.options.documents == "line":
            documents = [[own] for document in documents for own in document]
        is_sound = is_text(block)
        for document in documents:
            if not is_sound and (spoilt := [at for at, own in document if _NO_TEXT.search(own)]):
                yield spoilt[0], RowFault(f"it {NOT_UTF8}")
            else:
                yield document[0][0], {"text": "\n".join([own for _, own in document])}


class RawJson(JsonFile):
    """Rows stay as the file holds them, since nothing needs one type for a column."""

    checks_text = False

    def __init__(self, path: str, options: FileOptions, is_lines: bool) -> None:
        super().__init__(path, options, is_lines)
        self._may_list_lines = is_lines and options.field is None

    def __reduce__(self) -> tuple:
        """Another process reads blocks with it. A decoder can't be pickled."""
        return _json_reader, ({**vars(self), "_decoder": None},)

    def blocks(self) -> Iterator[tuple[int, int, bytes]]:
        for number, (start, line, block) in enumerate(super().blocks()):
            if not number and self._is_last and not self._is_list:
                rows = [row for _, row in itertools.islice(self.rows(block, line), 2)]
                # A conversation may be a file's only object, where a list of rows is not meant.
                if len(rows) == 1 and isinstance(rows[0], dict) and not _is_one_row(rows[0]):
                    with self.located(line):
                        self._refuse_whole_table(rows[0])
            yield start, line, block

    def rows(self, block: bytes, line: int) -> Iterator[RawRow]:
        text, is_sound = block.decode(errors="surrogateescape"), is_text(block)
        gap, mark = _GAP_IN_LIST if self._is_list else _GAP, "\n" if "\n" in text else "\r"
        held: list[RawRow] = []  # The rows of one line, which is bad as a whole if its end is.
        counted = end = 0
        while (start := gap.match(text, end).end()) < len(text):  # type: ignore[union-attr]
            line, counted = line + text.count(mark, counted, start), start
            if held and (self._is_list or held[0][0] != line):
                yield from held
                held = []
            try:
                row, end = self._row(text, start)
            except (ValueError, RecursionError) as error:
                cause = getattr(error, "msg", "").removesuffix(" at") or "it can't be parsed"
                if self._is_list:
                    line += text.count(mark, start, getattr(error, "pos", start))
                    raise ValueError(
                        f"{self.function}: line {line} of '{self.path}' is not valid JSON: {cause}"
                        ". In one list of rows, that hides where the next row starts. Mend it."
                    ) from None
                rest = _SPREAD.match(text, start) or _REST_OF_LINE.match(text, start)
                row, held = RowFault(f"it is not valid JSON: {cause}"), []
                end = rest.end()  # type: ignore[union-attr]
            if not is_sound and _NO_TEXT.search(text, start, end):
                row = RowFault(f"it {NOT_UTF8}")
            held.append((line, row))
        yield from held

    def _row(self, text: str, start: int) -> tuple[Any, int]:
        try:
            return self._record(text, start)
        except json.JSONDecodeError:
            raise
        except ValueError as error:
            return RowFault(f"it {error}"), json.JSONDecoder().raw_decode(text, start)[1]

    def _named(self, row: object) -> dict:
        if not self.options.header and _is_conversation(row):
            return {"messages": row}
        return super()._named(row)

    def _object(self, pairs: list[tuple[str, Any]]) -> dict:
        record = dict(pairs)
        return record if len(record) == len(pairs) else super()._object(pairs)

    def _next_block(self, text: bytes, is_all: bool) -> tuple[int, int] | None:
        if self._is_list is None and self._may_list_lines and text.lstrip().startswith(b"["):
            # A list that ends on its line is a row if it is a conversation, or if more follows.
            first, _, rest = text.lstrip().partition(b"\n")
            try:
                if _is_conversation(json.loads(first)) or rest.strip():
                    self._is_list = False
            except (ValueError, RecursionError):
                pass
        try:
            return super()._next_block(text, is_all)
        except RecursionError:
            raise BadRecord(b"", "is nested too deeply.") from None


def _json_reader(state: dict[str, Any]) -> RawJson:
    file = object.__new__(RawJson)
    vars(file).update(state, _decoder=file.new_decoder())
    return file


def _is_conversation(row: object) -> bool:
    return isinstance(row, list) and bool(row) and isinstance(row[0], dict) and is_message(row[0])


def _is_one_row(record: dict) -> bool:
    """Whether it holds a text or a conversation, and no list of other objects."""
    lists = [v for v in record.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    has_text = any(isinstance(value, str) for value in record.values())
    return any(map(_is_conversation, lists)) or (has_text and not lists)
