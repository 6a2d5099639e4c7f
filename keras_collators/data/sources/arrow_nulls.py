"""Nulls in Arrow data, which are refused unless it is clear what they stand for."""

from collections.abc import Callable, Collection, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from keras_collators.data.missing import OPTIONAL_COLUMNS, OPTIONAL_MARKS, is_label
from keras_collators.data.sources.arrow_types import LISTS
from keras_collators.features import table
from keras_collators.keys import REWARDS


def refuse_nulls(
    function: str, rows: pa.RecordBatch, filled: Collection[str], place: Callable[[int], str]
) -> None:
    """`place` says where a row is, as in "line 3 of 'a.csv'"."""
    if found := [(path, row) for path, row in gaps(rows) if not is_filled(path, filled)]:
        (path, row), fills = found[0], ", ".join(f"'{path}': ..." for path in dict(found))
        raise ValueError(
            f"{function}: {place(row)} has no value for '{path}'. Say what stands in for it "
            f"with fill_values={{{fills}}}, or leave the column out of columns=[...]."
        )


def is_filled(path: str, filled: Collection[str]) -> bool:
    return any(f"{path}.".startswith(f"{name}.") for name in filled)


def is_flag_of_message(field: pa.Field, owner: pa.StructType) -> bool:
    """Under any name, only some messages may have it, and False would not mean "not given"."""
    is_message = any(other.name.casefold() in ("role", "from") for other in owner)
    return is_message and pa.types.is_boolean(field.type) and not is_label(field.name)


def gaps(rows: pa.RecordBatch) -> Iterator[tuple[str, int]]:
    """The path and the first row of each kind of null that needs a value."""
    for name in rows.schema.names:
        yield from _gaps(rows[name], name, False, False)


def _gaps(array: pa.Array, path: str, in_list: bool, is_item: bool) -> Iterator[tuple[str, int]]:
    if isinstance(array, pa.ExtensionArray):
        array = array.storage
    if pa.types.is_floating(array.type):
        # NaN says that a number is missing, but as a label it would only spoil the loss.
        if is_label(path) and (is_nan := np.isnan(array.to_numpy(zero_copy_only=False))).any():
            yield path, int(is_nan.argmax())
    elif array.null_count and not _may_lack(array.type, path, in_list, is_item):
        yield path, pc.index(array.is_null(), True).as_py()
    if isinstance(array.type, LISTS):
        for inner, item in _gaps(array.flatten(), path, True, True):
            ends = np.cumsum(array.value_lengths().fill_null(0).to_numpy())
            yield inner, int(np.searchsorted(ends, item, side="right"))
    elif pa.types.is_struct(array.type):
        for field, part in zip(array.type, array.flatten(), strict=True):
            if not (in_list and is_flag_of_message(field, array.type)):
                yield from _gaps(part, f"{path}.{field.name}", in_list, False)


def _may_lack(kind: pa.DataType, path: str, in_list: bool, is_item: bool) -> bool:
    if is_item:
        return (table.null_is_padding(path) or path == REWARDS) and not pa.types.is_nested(kind)
    if pa.types.is_primitive(kind):
        # Only a message's image parts have an `index`.
        is_optional = path.rpartition(".")[2] in OPTIONAL_MARKS or path.endswith(".content.index")
        return in_list and is_optional
    # The objects of a list, such as messages, differ in their keys. Another is judged by its own.
    return in_list or path in OPTIONAL_COLUMNS or pa.types.is_struct(kind)
