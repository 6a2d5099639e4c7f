"""Nulls in Arrow data: which are refused, and which are worth a warning."""

import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_collators.data.sources.arrow_columns import LISTS, is_number
from keras_collators.features import table

# Takes rows, their numbers in the source, and the source's name.
NullCheck = Callable[[pa.RecordBatch, Sequence[int] | np.ndarray, str], None]


def refuse(rows: pa.RecordBatch, numbers: Sequence[int] | np.ndarray, where: str) -> None:
    for name in rows.schema.names:
        is_allowed = _is_value if table.null_is_padding(name) else lambda kind: False
        if (row := _first_null(rows[name], is_allowed)) is not None:
            raise ValueError(
                f"from_arrow: column '{name}' has a null in row {numbers[row]} (from 0) of "
                f"{where}. Fill it in, filter the row out, or leave the column out of columns=."
            )


def warn_once(filled: Iterable[str]) -> NullCheck:
    """Says where a column, or a number inside one, is first missing, unless it is `filled`."""
    settled = {path.split(".")[0] for path in filled} | set(filled)

    def check(rows: pa.RecordBatch, numbers: Sequence[int] | np.ndarray, where: str) -> None:
        for name in rows.schema.names:
            if name in settled or table.null_is_padding(name):
                continue
            if (row := _first_null(rows[name], lambda kind: not is_number(kind))) is not None:
                settled.add(name)
                warnings.warn(
                    f"from_files: column '{name}' lacks a value in row {numbers[row]} (from 0) of "
                    f"{where}. Missing text and lists are read as empty, floats as NaN, flags as "
                    "False, and integers as -1 (labels as -100). To choose the value and silence "
                    f"this, give fill_values={{'{name}': ...}}.",
                    stacklevel=1,
                )

    return check


def _is_value(kind: pa.DataType) -> bool:
    return not pa.types.is_nested(kind)


def _first_null(
    array: pa.Array, is_allowed: Callable[[pa.DataType], bool], inside: bool = False
) -> int | None:
    """The first row that is a null, or holds one of a type that is not allowed."""
    if isinstance(array, pa.ExtensionArray):
        return _first_null(array.storage, is_allowed, inside)
    if pa.types.is_dictionary(array.type) and array.dictionary.null_count:
        return _first_null(array.dictionary_decode(), is_allowed, inside)
    rows: list[int | None] = []
    if array.null_count and not (inside and is_allowed(array.type)):
        rows.append(pc.index(array.is_null(), True).as_py())
    if isinstance(array.type, LISTS):
        if (inner := _first_null(array.flatten(), is_allowed, True)) is not None:
            ends = np.cumsum(array.value_lengths().fill_null(0).to_numpy())
            rows.append(int(np.searchsorted(ends, inner, side="right")))
    elif pa.types.is_struct(array.type):
        rows += [_first_null(field, is_allowed, True) for field in array.flatten()]
    return min((row for row in rows if row is not None), default=None)
