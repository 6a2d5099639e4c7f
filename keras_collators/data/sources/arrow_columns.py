"""Each Arrow type's way into a tensor: NumPy views of its buffers, put together in the graph."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import tensorflow as tf

_OFFSETS = tf.TensorSpec([None], tf.int64)
_STRINGS = (
    *(pa.string(), pa.large_string(), pa.string_view()),
    *(pa.binary(), pa.large_binary(), pa.binary_view()),
)
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


class Reader(NamedTuple):
    buffers: Callable[[pa.Array], Any]
    signature: Any  # The specs of what `buffers` returns.
    tensor: Callable[[Any, int | None], Any]  # From the buffers, and the row count if it is static.


def reader(column: str, kind: pa.DataType) -> Reader:
    if pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_boolean(kind):
        return Reader(
            lambda array: array.to_numpy(zero_copy_only=False),
            tf.TensorSpec([None], tf.as_dtype(kind.to_pandas_dtype())),
            lambda values, rows: tf.ensure_shape(values, [rows]),
        )
    if kind in _STRINGS:
        return Reader(_string_buffers, (tf.TensorSpec([], tf.string), _OFFSETS), _strings)
    if pa.types.is_dictionary(kind):
        decoded = reader(column, kind.value_type)
        return decoded._replace(buffers=lambda array: decoded.buffers(array.dictionary_decode()))
    if pa.types.is_fixed_size_list(kind):
        return _fixed_lists(reader(column, kind.value_type), kind.list_size)
    if isinstance(kind, _LISTS):
        return _lists(reader(column, kind.value_type))
    if pa.types.is_struct(kind):
        fields = {field.name: reader(column, field.type) for field in kind}
        return Reader(
            lambda array: {name: f.buffers(array.field(name)) for name, f in fields.items()},
            {name: field.signature for name, field in fields.items()},
            lambda parts, rows: {name: f.tensor(parts[name], rows) for name, f in fields.items()},
        )
    raise TypeError(
        f"from_arrow: column '{column}' holds {kind}, which has no tensor type. Cast it to "
        "numbers or strings, or name the columns that you need in columns=[...]."
    )


def first_null(array: pa.Array) -> int | None:
    """The first row that is a null or holds one."""
    rows = [pc.index(array.is_null(), True).as_py()] if array.null_count else []
    if isinstance(array.type, _LISTS):
        if (inner := first_null(array.flatten())) is not None:
            ends = np.cumsum(array.value_lengths().fill_null(0).to_numpy())
            rows.append(int(np.searchsorted(ends, inner, side="right")))
    elif pa.types.is_struct(array.type):
        rows += [first_null(field) for field in array.flatten()]
    elif pa.types.is_dictionary(array.type) and array.dictionary.null_count:
        rows.append(first_null(array.dictionary_decode()))
    return min((row for row in rows if row is not None), default=None)


def _string_buffers(array: pa.Array) -> tuple[bytes, np.ndarray]:
    array = array.cast(pa.large_binary())
    if not len(array):
        return b"", np.zeros(1, np.int64)
    _, offsets, data = array.buffers()
    offsets = np.frombuffer(offsets, np.int64, len(array) + 1, array.offset * 8)
    # NumPy, which the bytes pass through, would trim zeros from their end.
    return data[offsets[0] : offsets[-1]].to_pybytes() + b".", offsets - offsets[0]


def _strings(buffers: tuple[tf.Tensor, tf.Tensor], rows: int | None) -> tf.Tensor:
    data, offsets = buffers
    strings = tf.strings.substr(data, offsets[:-1], offsets[1:] - offsets[:-1])
    return tf.ensure_shape(strings, [rows])


def _lists(items: Reader) -> Reader:
    def buffers(array: pa.Array) -> tuple:
        offsets = array.offsets.to_numpy().astype(np.int64) if len(array) else np.zeros(1, np.int64)
        return items.buffers(array.flatten()), offsets - offsets[0]

    def tensor(buffers: tuple, rows: int | None) -> Any:
        splits = tf.ensure_shape(buffers[1], [None if rows is None else rows + 1])
        return tf.nest.map_structure(
            lambda values: tf.RaggedTensor.from_row_splits(values, splits, validate=False),
            items.tensor(buffers[0], None),
        )

    return Reader(buffers, (items.signature, _OFFSETS), tensor)


def _fixed_lists(items: Reader, size: int) -> Reader:
    def group(values: Any) -> Any:
        if isinstance(values, tf.RaggedTensor):
            return tf.RaggedTensor.from_uniform_row_length(values, size, validate=False)
        return tf.reshape(values, [-1, size, *values.shape[1:]])

    def tensor(buffers: Any, rows: int | None) -> Any:
        return tf.nest.map_structure(group, items.tensor(buffers, rows and rows * size))

    return Reader(lambda array: items.buffers(array.flatten()), items.signature, tensor)
