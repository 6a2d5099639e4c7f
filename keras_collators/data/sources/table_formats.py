"""Opening table files of any format, and finding the columns that they have between them."""

import dataclasses
import math
import re
import urllib.parse
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa

from keras_collators.arguments import Arguments
from keras_collators.data.missing import OPTIONAL_COLUMNS
from keras_collators.data.sources import media_choice, storage
from keras_collators.data.sources.arrow_types import as_names, chosen, widened
from keras_collators.data.sources.block_files import BlockFile, TextFile
from keras_collators.data.sources.csv_files import CsvFile, open_csv
from keras_collators.data.sources.csv_types import settle_types
from keras_collators.data.sources.json_files import JsonFile
from keras_collators.data.sources.json_values import MixedContent, MixedImages
from keras_collators.data.sources.parquet_files import ParquetFile, require_same_classes
from keras_collators.data.sources.table_files import FileOptions, TableFile

FORMATS = ("jsonl", "json", "csv", "tsv", "parquet", "text")
_SUFFIXES = {"ndjson": "jsonl", "tab": "tsv", "pq": "parquet", **{name: name for name in FORMATS}}
_LEAST_ROW_BYTES = 128


def file_options(
    function: str,
    format: str | None = None,
    field: str | None = None,
    header: Sequence[str] | None = None,
    skip_rows: int = 0,
    delimiter: str | None = None,
    quoted: bool | None = None,
    quotechar: str | None = None,
    text_columns: Sequence[str] = (),
    number_columns: Sequence[str] = (),
    **others: Any,
) -> FileOptions:
    """Checks the arguments that say how files are written. The `others` are taken as they are."""
    check = Arguments(function)
    for name, mark in {"delimiter": delimiter, "quotechar": quotechar}.items():
        is_mark = isinstance(mark, str) and len(mark.encode()) == 1 and mark not in "\r\n"
        if mark is not None and not is_mark:
            raise ValueError(f"{function}: `{name}` takes one ASCII character, not {mark!r}.")
    if delimiter == (quotechar or '"'):
        raise ValueError(f"{function}: `delimiter` and `quotechar` are both {delimiter!r}.")
    quoted = True if quotechar and quoted is None else quoted
    check.instance("header", header, Sequence | None, "a list of the columns' names")
    return FileOptions(
        function,
        check.choice("format", format, (None, *FORMATS)),
        field=check.instance("field", field, str | None, "a key"),
        delimiter=delimiter,
        quoted=check.choice("quoted", quoted, (None, True, False)),
        quotechar=quotechar or '"',
        header=as_names(header),
        skip_rows=check.integer("skip_rows", skip_rows, low=0),
        text_columns=as_names(text_columns) or [],
        number_columns=as_names(number_columns) or [],
        **others,
    )


def open_tables(paths: Sequence[str], options: FileOptions) -> list[TableFile]:
    """The files, each with the schema that all are read in."""
    try:
        function, tables = options.function, [_open(path, options) for path in paths]
    except MixedContent:
        return open_tables(paths, dataclasses.replace(options, content_as_parts=True))
    except MixedImages as mixed:
        listed = options.images_as_lists.union(mixed.args)
        return open_tables(paths, dataclasses.replace(options, images_as_lists=listed))
    where = f"'{paths[0]}'" + (" and the other files" if len(paths) > 1 else "")
    if not any(table.first_rows[-1] for table in tables):
        raise ValueError(f"{function}: there are no rows in {where}.")
    text = [f.name for t in tables for f in t.schema if f.type in (pa.string(), pa.large_string())]
    text += options.media.columns
    csv_files = [table for table in tables if isinstance(table, CsvFile)]
    settle_types(csv_files, text)
    is_parquet = [isinstance(table, ParquetFile) for table in tables]
    for table, found in zip(tables, partitions(paths, options, is_parquet), strict=True):
        table.constants = {key: found[key] for key in found if key not in table.schema.names}
    names = _common_names(tables, options)
    json_keys = [key for t in tables if isinstance(t, JsonFile) for key in t.keys_as_text]
    for argument in ("text_columns", "number_columns", "json_columns"):
        known = set(map(str.casefold, json_keys if argument == "json_columns" else names))
        if unknown := [name for name in getattr(options, argument) if name.casefold() not in known]:
            has = "no such JSON key" if argument == "json_columns" else names
            raise ValueError(f"{function}: {argument} names {unknown}, but {where} has {has}.")
    require_same_classes([table for table in tables if isinstance(table, ParquetFile)])
    schema = pa.schema(dict.fromkeys(chosen(function, names, options.columns, where), pa.null()))
    options = _with_media(tables, options, schema.names)
    for table in tables:
        constants = [pa.field(name, value.type) for name, value in table.constants.items()]
        own = {table.spellings.get(f.name, f.name): f.type for f in [*table.schema, *constants]}
        needed = set(schema.names) - {*OPTIONAL_COLUMNS, *(n.split(".")[0] for n in options.fills)}
        if table.first_rows[-1] and (absent := sorted(needed - {*own, *options.fills})):
            raise ValueError(
                f"{function}: '{table.path}' has no column '{absent[0]}', only "
                f"{[*own, *table.unwanted]}. Say what stands in for it with "
                f"fill_values={{'{absent[0]}': ...}}, or leave it out of columns=[...]."
            )
        try:
            schema = widened(schema, pa.schema({n: own[n] for n in schema.names if n in own}))
        except pa.ArrowException as error:
            raise ValueError(
                f"{function}: a column of '{table.path}' can't be read, or not with those of the "
                f"files before it: {error}. Name the others in columns=[...]."
            ) from None
    # A CSV column whose cells are all empty is text, if nothing else says what it is.
    empty = [f.name for f in schema if f.type == pa.null() and f.name not in options.fills]
    if empty and csv_files:
        settle_types(csv_files, [*text, *empty])
        schema = widened(schema, [pa.field(name, pa.string()) for name in empty])
    for table in tables:
        table.common_schema = schema
        if isinstance(table, BlockFile):
            table.check()
    return tables


def rows_in(tables: Sequence[TableFile], size: int) -> int:
    """About how many rows take `size` bytes."""
    full = [table for table in tables if table.first_rows[-1]]
    row_bytes = max(table.row_bytes() for table in full[:: -(-len(full) // 8)])
    return math.ceil(size / max(row_bytes, _LEAST_ROW_BYTES))


def format_of(path: str, options: FileOptions, takes_txt: bool = False) -> str:
    name = re.sub(r"\.(gz|gzip|bz2|xz|zst|zstd)$", "", path.lower())
    if format := options.format or _SUFFIXES.get(name.rpartition(".")[2]):
        return format
    if takes_txt and name.endswith(".txt"):
        return "text"
    storage.compression(options.function, path)  # No format= would help with an archive.
    raise ValueError(
        f"{options.function}: the name of '{path}' does not say its format. Give format='text' "
        f"for plain text, another of {FORMATS}, or a pattern that matches only the data."
    )


def _with_media(tables: Sequence[TableFile], options: FileOptions, names: list[str]) -> FileOptions:
    """Tells each table which columns hold media, since a row or a whole file may lack those."""

    def rows() -> Iterator[pa.RecordBatch]:
        for table in tables:
            for part, count in enumerate(table.part_rows):
                yield from table.own_rows(part, 0) if count else ()

    schemas = [table.schema for table in tables]
    media = media_choice.settled(
        options.function, options.media, names, schemas, options.fills, rows
    )
    options = dataclasses.replace(options, media=media, fills=media.filling(options.fills))
    for table in tables:
        table.options = options
    return options


def _open(path: str, options: FileOptions) -> TableFile:
    format = format_of(path, options)
    if format == "parquet":
        return ParquetFile(path, options)
    if format in ("json", "jsonl"):
        return JsonFile(path, options, format == "jsonl").scan()
    if format in ("csv", "tsv"):
        return open_csv(path, options, "\t" if format == "tsv" else ",")
    return TextFile(path, options).scan()


def partitions(
    paths: Sequence[str], options: FileOptions, is_parquet: Sequence[bool]
) -> list[dict[str, pa.Scalar]]:
    """Hive's layout keeps a column in the names of the folders, as in label=1/part-0.parquet."""
    found = []
    for path in paths:
        folders = re.search(r"(?:[/\\][^/\\=]+=[^/\\]*)*(?=[/\\][^/\\]*$)", path)
        pairs = re.findall(r"([^/\\=]+)=([^/\\]*)", folders[0] if folders else "")
        found.append({urllib.parse.unquote(k): urllib.parse.unquote(v) for k, v in pairs})
    constants: list[dict[str, pa.Scalar]] = [{} for _ in paths]
    for key in dict.fromkeys(key for own in found for key in own):
        cells = {own.get(key) for own in found} - {None, "__HIVE_DEFAULT_PARTITION__"}
        is_integer = all(re.fullmatch(r"-?(0|[1-9]\d{0,17})", str(cell)) for cell in cells)
        for at, own in enumerate(found):
            # A folder such as runs/seed=1 is no partition of the one JSON file that lies in it.
            if key in own and (is_parquet[at] or len(cells) > 1 or options.columns):
                value = pa.scalar(own[key] if own[key] in cells else None, pa.string())
                is_text = key in options.text_columns or not is_integer
                constants[at][key] = value if is_text else value.cast(pa.int64())
                if key in options.number_columns and not is_integer:
                    try:
                        constants[at][key] = value.cast(pa.float64())
                    except pa.ArrowInvalid:
                        raise ValueError(
                            f"{options.function}: number_columns names '{key}', but the folder of "
                            f"'{paths[at]}' gives it {own[key]!r}, which is no number."
                        ) from None
    return constants


def _common_names(tables: Sequence[TableFile], options: FileOptions) -> list[str]:
    """All the files' columns. One that a file spells in another letter case is the same column."""
    spelled = {name.casefold(): name for name in options.columns or ()}
    names: dict[str, None] = {}
    for table in tables:
        own = [*table.schema.names, *table.constants]
        if len(set(own)) < len(own):
            raise ValueError(f"{options.function}: '{table.path}' has a column twice, in {own}.")
        keys = [name.casefold() for name in own]
        for name, key in zip(own, keys, strict=True):
            if spelled.setdefault(key, name) != name and keys.count(key) == 1:
                table.spellings[name] = spelled[key]
            names[table.spellings.get(name, name)] = None
        names |= table.unwanted
    return list(names)
