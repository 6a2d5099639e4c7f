"""Each Arrow type's way into a tensor: NumPy views of its buffers, put together in the graph."""

import numbers
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

from keras_collators.data.missing import (
    OPTIONAL_MARKS,
    QUANTITIES,
    is_label,
    lacks_blank,
    missing_value,
)
from keras_collators.data.sources.arrow_nulls import is_filled, is_flag_of_message
from keras_collators.data.sources.arrow_types import LISTS
from keras_collators.features import table
from keras_collators.keys import INPUT_IDS, REWARDS

_OFFSETS = tf.TensorSpec([None], tf.int64)
_STRINGS = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())


class ArrowColumn(NamedTuple):
    """Each `Any` is a nest that mirrors the column's type."""

    buffers: Callable[[pa.Array], Any]
    signature: Any  # The specs of what `buffers` returns.
    tensor: Callable[[Any, int | None], Any]  # Also takes the row count, if it is static.


class Columns:
    """Reads batches of one plain schema. A null list is empty, and a null value is filled in."""

    def __init__(self, function: str, schema: pa.Schema, fill_values: Mapping[str, Any]) -> None:
        self._function, self._fills, self._unused_fills = function, fill_values, dict(fill_values)
        self._readers = {field.name: self._reader(field.name, field.type) for field in schema}
        self.signature = {name: reader.signature for name, reader in self._readers.items()}
        lists = [f.name for f in schema if isinstance(f.type, pa.ListType | pa.LargeListType)]
        self._per_token = [
            name
            for name in (lists if INPUT_IDS in lists else ())
            if name in table.KEYS
            and table.KEYS[name].role == "token"
            and fill_values.get(name) not in (None, [])
        ]
        if self._unused_fills:
            raise ValueError(
                f"{function}: fill_values names {list(self._unused_fills)}, but the columns are "
                f"{schema.names}. Name a value inside an object as 'column.key'."
            )

    def buffers(self, batch: pa.RecordBatch) -> dict:
        arrays = {name: batch[name] for name in self._readers}
        arrays |= {name: _as_long_as(batch[INPUT_IDS], batch[name]) for name in self._per_token}
        return {name: reader.buffers(arrays[name]) for name, reader in self._readers.items()}

    def tensors(self, buffers: dict, rows: int | None) -> dict:
        return {name: reader.tensor(buffers[name], rows) for name, reader in self._readers.items()}

    def _reader(self, path: str, kind: pa.DataType, in_list: bool = False) -> ArrowColumn:
        if self._unused_fills.get(path, 0) in (None, []):  # These ask for the type's own blank.
            del self._unused_fills[path]
        is_mark = in_list and path.partition(".")[2].rpartition(".")[2] in OPTIONAL_MARKS
        if is_mark and (pa.types.is_primitive(kind) or pa.types.is_null(kind)):
            return self._converted(path, pa.float32(), lambda array: array.cast("float32", False))
        is_whole = pa.types.is_integer(kind) or pa.types.is_boolean(kind) or pa.types.is_null(kind)
        if is_whole and self._is_filled_with_nan(path):
            return self._converted(path, pa.float64())
        if pa.types.is_null(kind):
            stand_in = self._unused_fills.get(path, -1 if table.null_is_padding(path) else "")
            return self._converted(path, pa.scalar(stand_in).type)
        if pa.types.is_primitive(kind):
            dtype = tf.as_dtype(kind.to_pandas_dtype())
            if lacks_blank(path, dtype) and self._is_filled_below_zero(path):
                return self._converted(path, pa.int64())
            return _numbers(dtype, self._filler(path, kind, dtype))
        if kind in _STRINGS:
            return _strings(self._filler(path, pa.large_binary(), tf.string))
        if pa.types.is_fixed_size_list(kind):
            return _fixed_lists(self._reader(path, kind.value_type, True), kind.list_size)
        if isinstance(kind, LISTS):
            return _lists(self._reader(path, kind.value_type, True))
        if pa.types.is_struct(kind):
            return _structs({f.name: self._field(path, f, kind, in_list) for f in kind})
        if isinstance(kind, pa.FixedShapeTensorType) and kind.permutation in (None, [0, 1]):
            items = self._reader(path, kind.value_type)
            flat = _fixed_lists(items, kind.storage_type.list_size)
            return ArrowColumn(
                lambda array: flat.buffers(array.storage),
                items.signature,
                lambda values, rows: tf.reshape(values, [rows or -1, *kind.shape]),
            )
        if isinstance(kind, pa.BaseExtensionType) and not getattr(kind, "permutation", None):
            shaped = _with_shape(kind.storage_type, getattr(kind, "shape", ()))
            return self._converted(path, shaped, lambda array: array.storage.cast(shaped))
        raise TypeError(
            f"{self._function}: column '{path}' holds {kind}, which has no tensor type. Cast it "
            "to numbers or strings, or name the columns that you need in columns=[...]."
        )

    def _field(self, path: str, field: pa.Field, owner: pa.DataType, in_list: bool) -> ArrowColumn:
        """In the objects of a list, a flag or an integer that is "not given" needs a float."""
        path, kind = f"{path}.{field.name}", field.type
        fill = self._fills.get(path, 0)
        is_blank = (fill is None or fill != fill) and not is_label(path)
        is_flag = pa.types.is_boolean(kind)
        is_whole = is_flag or pa.types.is_integer(kind)
        if in_list and ((is_whole and is_blank) or is_flag_of_message(field, owner)):
            wide = pa.float32() if is_flag or field.name in OPTIONAL_MARKS else pa.float64()
            return self._converted(path, wide)
        return self._reader(path, kind, in_list)

    def _is_filled_with_nan(self, path: str) -> bool:
        """A reward that is missing is that of an answer which can't be judged."""
        fill = self._fills.get(path, None if path == REWARDS else 0)
        return path in QUANTITIES and (fill is None or fill != fill)

    def _is_filled_below_zero(self, path: str) -> bool:
        value = self._unused_fills.get(path, -1)
        may_lack = is_filled(path, self._fills) or table.null_is_padding(path)
        return may_lack and isinstance(value, numbers.Real) and value < 0

    def _converted(
        self, path: str, kind: pa.DataType, convert: Callable | None = None
    ) -> ArrowColumn:
        plain, convert = self._reader(path, kind), convert or (lambda array: array.cast(kind))
        return plain._replace(buffers=lambda array: plain.buffers(convert(array)))

    def _filler(self, path: str, kind: pa.DataType, dtype: tf.DType) -> pa.Scalar:
        value = self._unused_fills.pop(path, missing_value(path, dtype))
        try:
            return pa.array([value]).cast(kind)[0]
        except pa.ArrowException:
            raise ValueError(
                f"{self._function}: fill_values gives {value!r} for '{path}', which holds "
                f"{dtype.name} values."
            ) from None


def checksum(buffers: dict, start: int) -> tuple[int, int]:
    """Continues the checksum `start` over what `Columns.buffers` gave, and counts its bytes."""
    parts = tf.nest.flatten(buffers)
    for part in parts:
        start = zlib.crc32(part, start)
    return start, sum(memoryview(part).nbytes for part in parts)


def _with_shape(kind: pa.DataType, shape: tuple[int | None, ...]) -> pa.DataType:
    """`datasets` stores an Array2D as lists of any length, and keeps its shape beside them."""
    if not shape:
        return kind
    return pa.list_(_with_shape(kind.value_type, shape[1:]), -1 if shape[0] is None else shape[0])


def _as_long_as(ids: pa.Array, lists: pa.Array) -> pa.Array:
    """Each null list becomes a null for each id of its row, which is then filled in."""
    if not lists.null_count:
        return lists
    lengths = pc.coalesce(lists.value_lengths(), ids.value_lengths()).fill_null(0).to_numpy()
    is_own = np.repeat(lists.is_valid().to_numpy(zero_copy_only=False), lengths)
    items = lists.flatten().take(pa.array(np.cumsum(is_own) - 1, mask=~is_own))
    return pa.LargeListArray.from_arrays(np.append(0, np.cumsum(lengths)), items)


def _filled(array: pa.Array, filler: pa.Scalar) -> pa.Array:
    return array.fill_null(filler) if array.null_count else array


def _numbers(dtype: tf.DType, filler: pa.Scalar) -> ArrowColumn:
    fills_nan = dtype.is_floating and not np.isnan(filler.as_py())

    def buffers(array: pa.Array) -> np.ndarray:
        values = _filled(array, filler).to_numpy(zero_copy_only=False)
        return (
            np.where(np.isnan(values), values.dtype.type(filler.as_py()), values)
            if fills_nan
            else values
        )

    spec = tf.TensorSpec([None], dtype)
    return ArrowColumn(buffers, spec, lambda values, rows: tf.ensure_shape(values, [rows]))


def _strings(filler: pa.Scalar) -> ArrowColumn:
    def buffers(array: pa.Array) -> tuple[bytes, np.ndarray]:
        if not len(array):
            return b"", np.zeros(1, np.int64)
        array = _filled(array.cast(pa.large_binary()), filler)
        _, offsets, data = array.buffers()
        offsets = np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8)
        # NumPy, which the bytes pass through, would trim zeros from their end.
        return data[offsets[0] : offsets[-1]].to_pybytes() + b".", offsets - offsets[0]

    def tensor(buffers: tuple[tf.Tensor, tf.Tensor], rows: int | None) -> tf.Tensor:
        data, offsets = buffers
        strings = tf.strings.substr(data, offsets[:-1], offsets[1:] - offsets[:-1])
        return tf.ensure_shape(strings, [rows])

    return ArrowColumn(buffers, (tf.TensorSpec([], tf.string), _OFFSETS), tensor)


def _structs(fields: dict[str, ArrowColumn]) -> ArrowColumn:
    def buffers(array: pa.Array) -> dict:
        parts = zip(fields.items(), array.flatten(), strict=True)
        return {name: field.buffers(part) for (name, field), part in parts}

    return ArrowColumn(
        buffers,
        {name: field.signature for name, field in fields.items()},
        lambda parts, rows: {name: f.tensor(parts[name], rows) for name, f in fields.items()},
    )


def _lists(items: ArrowColumn) -> ArrowColumn:
    def buffers(array: pa.Array) -> tuple:
        if array.null_count or not len(array):
            offsets = np.cumsum(np.append(0, array.value_lengths().fill_null(0)), dtype=np.int64)
        else:
            offsets = array.offsets.to_numpy().astype(np.int64)
        return items.buffers(array.flatten()), offsets - offsets[0]

    def tensor(buffers: tuple, rows: int | None) -> Any:
        splits = tf.ensure_shape(buffers[1], [None if rows is None else rows + 1])
        return tf.nest.map_structure(
            lambda values: tf.RaggedTensor.from_row_splits(values, splits, validate=False),
            items.tensor(buffers[0], None),
        )

    return ArrowColumn(buffers, (items.signature, _OFFSETS), tensor)


def _fixed_lists(items: ArrowColumn, size: int) -> ArrowColumn:
    def buffers(array: pa.Array) -> Any:
        if array.null_count:
            array = array.fill_null(pa.scalar([None] * size, array.type))
        return items.buffers(array.flatten())

    def group(values: tf.Tensor | tf.RaggedTensor) -> tf.Tensor | tf.RaggedTensor:
        if isinstance(values, tf.RaggedTensor):
            return tf.RaggedTensor.from_uniform_row_length(values, size, validate=False)
        return tf.reshape(values, [-1, size, *values.shape[1:]])

    def tensor(buffers: Any, rows: int | None) -> Any:
        return tf.nest.map_structure(group, items.tensor(buffers, rows and rows * size))

    return ArrowColumn(buffers, items.signature, tensor)
