"""Loads the images and clips of a batch of Arrow rows.

That is the last step before tensors, so a shuffle holds only paths, and neither a split nor a
resumed epoch opens the files that it passes over. Until then each row carries its number, by which
an error finds its file and line.
"""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from keras_collators.data.sources import audio_files, audio_spans, media_rows
from keras_collators.data.sources.arrow_types import LISTS
from keras_collators.data.sources.media_choice import MediaOptions
from keras_collators.data.sources.media_files import MediaFolder
from keras_collators.keys import SAMPLING_RATE

# From a row's number to its data file, if it has one, and to a function that says where it is.
Origins = Callable[[int], tuple[str | None, Callable[[], str]]]
_NUMBER = "\0number"
_IMAGE = pa.struct({"bytes": pa.large_binary(), "path": pa.large_string()})
_FILES = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary(), pa.null())


class MediaColumns:
    """`options` are settled, and `schema` is that of the rows as they are stored."""

    def __init__(
        self,
        function: str,
        options: MediaOptions,
        schema: pa.Schema,
        fills: Mapping[str, Any],
        origins: Origins,
    ) -> None:
        self._function, self._options, self._origins = function, options, origins
        self._images, self._clips = dict(options.images or {}), dict(options.clips or {})
        self._folder = functools.cache(lambda file: MediaFolder(file, options.root))
        self._folder(None)  # The working folder is the one at the call.
        self._may_be_empty = {name for name in self._clips if name in fills}
        self._stand_ins = {
            name: fills[name]
            for name in options.columns
            if not media_rows.is_blank(fills.get(name))
        }
        self.fills = {k: v for k, v in fills.items() if k.split(".")[0] not in options.columns}
        self._types = {name: self._image_type(schema.field(name)) for name in self._images}
        self._types |= {name: self._clip_type(schema.field(name)) for name in self._clips}
        for field in schema if options.reads_parts else ():
            if field.name not in self._types and (kind := _with_urls(field.type)) is not None:
                self._types[field.name] = kind
        about_clips = {SAMPLING_RATE, *audio_spans.KEYS} if self._clips else set()
        self._beside = [
            n for n in schema.names if n.casefold() in about_clips and n not in self._types
        ]
        self._keys = {name: name for name in schema.names} | self._images | self._clips
        types = {self._keys[f.name]: self._types.get(f.name, f.type) for f in schema}
        self.schema = pa.schema(types | ({SAMPLING_RATE: pa.int32()} if self._clips else {}))
        if self._clips:
            self.fills.pop(SAMPLING_RATE, None)
            audio_files.require_libraries(function)

    def __bool__(self) -> bool:
        return bool(self._types)

    @property
    def settings(self) -> dict[str, object]:
        return {SAMPLING_RATE: self._options.sampling_rate} if self._clips else {}

    def numbered(self, rows: pa.RecordBatch, numbers: Any) -> pa.RecordBatch:
        return rows.append_column(_NUMBER, pa.array(np.asarray(numbers))) if self else rows

    def check(self, rows: pa.RecordBatch) -> None:
        """Finds the bad paths of numbered rows, without opening a file."""

        def check_row(row: dict, folder: MediaFolder) -> None:
            for name in self._clips:
                self._clip(row, name, lambda value: audio_files.check_clip(value, folder))
            media_rows.check_images(row, folder, self._images)

        for _ in self._each(rows, check_row):
            pass

    def loaded(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """Numbered rows in `self.schema`."""
        if not self:
            return rows
        found = list(self._each(rows, self._load_row))
        arrays = {key: rows[name] for name, key in self._keys.items()}
        for name, kind in self._types.items():
            values = [row[name] for row in found]
            if name in self._clips:
                offsets = np.cumsum([0, *map(len, values)], dtype=np.int64)
                samples = np.concatenate([np.zeros(0, np.float32), *values])
                arrays[self._keys[name]] = pa.LargeListArray.from_arrays(offsets, samples)
                arrays[SAMPLING_RATE] = pa.array([row[SAMPLING_RATE] for row in found], pa.int32())
            elif name in self._images:
                arrays[self._keys[name]] = pa.array(values, kind)
            else:
                arrays[name] = _with_texts(rows[name], values, kind)
        return pa.record_batch([arrays[name] for name in self.schema.names], schema=self.schema)

    def _each(self, rows: pa.RecordBatch, work: Callable[[dict, MediaFolder], Any]) -> Iterator:
        own = rows.select([*self._types, *self._beside]).to_pylist()
        for number, row in zip(rows[_NUMBER].to_pylist(), own, strict=True):
            file, place = self._origins(number)
            row |= {k: value for k, value in self._stand_ins.items() if media_rows.is_blank(row[k])}
            try:
                yield work(row, self._folder(file))
            except ValueError as error:
                # Nobody may have asked for these images, so the way to do without them is named.
                is_clip = str(error).startswith(tuple(f"in column '{n}'," for n in self._clips))
                way_out = "" if is_clip else " To load no images, give image_columns=[]."
                raise ValueError(f"{self._function}: {place()}: {error}{way_out}") from None

    def _load_row(self, row: dict, folder: MediaFolder) -> dict:
        def read(value: Any) -> tuple[np.ndarray, int]:
            return audio_files.read_clip(value, folder, self._options.sampling_rate, row)

        clips = {name: self._clip(row, name, read) for name in self._clips}
        for name in self._images:
            if self._types[name] != _IMAGE and not isinstance(row[name], list):
                row[name] = [] if row[name] is None else [row[name]]
        row = media_rows.with_images(row, folder, self._images)
        for name, clip in clips.items():
            nothing = np.zeros(0, np.float32), self._options.sampling_rate or 0
            row[name], row[SAMPLING_RATE] = clip or nothing
        return row

    def _clip(self, row: dict, name: str, work: Callable[[Any], Any]) -> Any:
        """Takes the clip out of the row. Gives None if there is none, and that is allowed."""
        value = row.pop(name)
        try:
            if not media_rows.is_blank(value):
                if isinstance(value, list):
                    value = {"array": value, SAMPLING_RATE: row.get(SAMPLING_RATE)}
                return work(value)
            if name in self._may_be_empty:
                return None
            raise ValueError(
                f"there is no clip. Delete the row, or give fill_values={{'{name}': None}} to read "
                "it as one of no samples."
            )
        except ValueError as error:
            raise ValueError(f"in column '{name}', {error}") from None

    def _image_type(self, field: pa.Field) -> pa.DataType:
        is_list = isinstance(field.type, LISTS)
        if not _is_file(field.type.value_type if is_list else field.type):
            raise TypeError(
                f"{self._function}: column '{field.name}' holds {field.type}, and an image is a "
                "path, a data: URL or the bytes of a file. Name others in image_columns=[...]."
            )
        return pa.large_list(_IMAGE) if is_list else _IMAGE

    def _clip_type(self, field: pa.Field) -> pa.DataType:
        kind = field.type
        if pa.types.is_struct(kind) and kind.get_field_index("array") >= 0:
            kind = kind.field("array").type
        is_samples = isinstance(kind, LISTS) and pa.types.is_floating(kind.value_type)
        if not (is_samples or _is_file(kind)):
            raise TypeError(
                f"{self._function}: column '{field.name}' holds {field.type}, and a row's clip is "
                "one path, data: URL, file's bytes or list of float samples. Convert the column, "
                "or name another in audio_columns=[...]."
            )
        return pa.large_list(pa.float32())


def origin_in_memory(number: int) -> tuple[None, Callable[[], str]]:
    return None, lambda: f"row {number} (from 0)"


def _is_file(kind: pa.DataType) -> bool:
    is_stored = pa.types.is_struct(kind) and {"bytes", "path"} & {field.name for field in kind}
    return bool(is_stored) or kind in _FILES


def _with_urls(kind: pa.DataType, is_part: bool = False) -> pa.DataType | None:
    """The type once its image parts hold `data:` URLs, or None if no part can name an image."""
    if isinstance(kind, LISTS):
        items = _with_urls(kind.value_type, is_part)
        return None if items is None else pa.large_list(items)
    if not pa.types.is_struct(kind):
        return None
    types = {field.name: field.type for field in kind}
    if is_part:
        keys = types.keys() & set(media_rows.PART_KEYS)
        changed = {k: pa.large_string() if _is_file(types[k]) else types[k] for k in keys}
    else:
        is_message = bool(types.keys() & {"role", "from"})
        keys = types.keys() & {"content", "value", "parts"} if is_message else set(types)
        changed = {k: own for k in keys if (own := _with_urls(types[k], is_message)) is not None}
    return pa.struct(types | changed) if changed else None


def _with_texts(array: pa.Array, values: list, kind: pa.DataType) -> pa.Array:
    """The array with the texts of `values`. Not every other type can be made anew from Python."""
    mask = array.is_null() if array.null_count else None
    if pa.types.is_large_list(kind):
        offsets = np.cumsum([0, *(len(value or ()) for value in values)], dtype=np.int64)
        items = [item for value in values for item in value or ()]
        inner = _with_texts(array.flatten(), items, kind.value_type)
        return pa.LargeListArray.from_arrays(offsets, inner, kind, mask=mask)
    if pa.types.is_struct(kind) and kind.num_fields:
        parts = [
            _with_texts(part, [value and value[field.name] for value in values], field.type)
            for field, part in zip(kind, array.flatten(), strict=True)
        ]
        return pa.StructArray.from_arrays(parts, fields=list(kind), mask=mask)
    if kind not in (pa.string(), pa.large_string()):
        return array
    # A part that is no image keeps its path. In Arrow it may have a stored image of nulls.
    return pa.array([v.get("path") if isinstance(v, dict) else v for v in values], kind)
