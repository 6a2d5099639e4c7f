"""Whatever the layer is given, as columns and as rows."""

import itertools
import operator
from collections.abc import Callable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from keras_collators.chat import complaints, row_images
from keras_collators.chat import spellings as names
from keras_collators.chat.chat_arguments import ChatSettings
from keras_collators.chat.conversation import ChatRow, Refusal
from keras_collators.chat.message_formats import ARGUMENTS, Rebuilt, shown
from keras_collators.chat.row_layouts import RowReader
from keras_collators.chat.spellings import Spellings
from keras_collators.features import conversion
from keras_collators.features.conversion import Feature
from keras_collators.keys import LABEL

_TEXTS = ("content", *names.PART_TEXTS)


class PythonRows(NamedTuple):
    """Rows as the user gave them. `from_table` says that Arrow has filled their gaps with nulls."""

    rows: list[Any]
    is_single: bool = False
    from_table: bool = False


def to_columns(inputs: Any, spellings: Spellings) -> Mapping[str, Any] | None:
    """Names the input, unless it is a table or a list of rows."""
    if hasattr(inputs, "column_names"):
        return None
    if isinstance(inputs, Mapping):
        return {"messages": inputs} if _is_message(inputs, spellings) else inputs
    inputs = inputs if isinstance(inputs, Feature) else _listed(inputs)
    first = inputs[0] if isinstance(inputs, list) and inputs else inputs
    if isinstance(inputs, list):  # A bad first row must not decide how the others are read.
        first = next((item for item in inputs if isinstance(item, Mapping)), first)
    if isinstance(first, Mapping) and not _is_message(first, spellings):
        return None
    return {"prompt" if isinstance(first, str | bytes | Feature) else "messages": inputs}


def holds_tensors(columns: Mapping[str, Any] | None, spellings: Spellings) -> bool:
    """Whether the texts are tensors, or a dict of fields as tensors would be."""
    named = spellings.of_row(columns or {})
    return any(_is_tensor(named[name]) for name in names.TEXT_COLUMNS if name in named)


def to_rows(inputs: Any, spellings: Spellings, kept: tuple[str, ...]) -> PythonRows:
    """`kept` are the columns to carry along beside those that the layer reads."""
    inputs = list(inputs) if isinstance(inputs, Iterator) else inputs
    columns = to_columns(inputs, spellings)
    if columns is None and not hasattr(inputs, "column_names"):
        return PythonRows(_listed(inputs))
    if columns and isinstance(request := columns.get("input"), Mapping) and _is_tensor(request):
        columns = {**columns, "input": None, **request}  # OpenAI's pairs
    given = dict.fromkeys(inputs.column_names, True) if columns is None else columns
    known = spellings.of_row(given)
    first = next((name for name in names.TEXT_COLUMNS if name in known), None)
    if first is None:
        problem = complaints.no_message(known)
        raise ValueError(f"ChatTokenizer got the columns {sorted(map(str, given))}: {problem}.")
    wanted = {
        name: _cells((inputs if columns is None else columns)[name], name, spellings)
        for name, value in given.items()
        if name in kept or spellings.of_row({name: value})
    }
    ignored = spellings.ignored(given) if spellings.reads_images else ()
    others = {n: _image_cells((inputs if columns is None else columns)[n]) for n in ignored}
    named = spellings.of_row(wanted)
    # As in the graph, a vector of prompts has one for each row.
    is_batch = first == "prompt" and _is_tensor(known[first])
    is_batch = is_batch and isinstance(named[first], list)
    if columns is not None and not is_batch and _is_single(named, first, spellings):
        return PythonRows([wanted | others], is_single=True)
    count = len(named[first])
    for name, column in wanted.items():
        if not isinstance(column, list) or len(column) != count:
            found = len(column) if isinstance(column, list) else "no list"
            raise ValueError(
                f"ChatTokenizer got {count} examples of `{first}` and {found} of `{name}`."
            )
    wanted |= {k: own for k, own in others.items() if isinstance(own, list) and len(own) == count}
    rows = [dict(zip(wanted, row, strict=True)) for row in zip(*wanted.values(), strict=True)]
    return PythonRows(rows, from_table=columns is None)


def parse(
    given: PythonRows, spellings: Spellings, settings: ChatSettings
) -> tuple[dict[int, ChatRow], dict[int, str]]:
    """The rows that can be read, and what is wrong with the others, by their numbers."""
    parsed: dict[int, ChatRow] = {}
    failures, labelled = {}, set()
    for number, row in enumerate(given.rows):
        try:
            if not isinstance(row, Mapping):
                raise Refusal(f"it is {shown(row)}, not a dict of columns")
            named = spellings.of_row(row)
            found = RowReader(named, spellings, settings, given.from_table).read()
            if spellings.reads_images:
                row_images.refuse_strays(row, spellings, bool(found.images))
            if parsed and found.is_pair != next(iter(parsed.values())).is_pair:
                raise Refusal(complaints.MIXED)
            parsed[number] = found
            if is_label(named.get(LABEL)):
                labelled.add(number)
        except Refusal as refusal:
            failures[number] = str(refusal)
        except RecursionError:
            failures[number] = "its values are nested too deeply"
    for number in parsed.keys() - labelled if labelled else ():
        del parsed[number]
        failures[number] = (
            'it has no `label`, and others do. Add it, or pass columns={"label": None}'
        )
    return parsed, failures


def is_label(value: Any) -> bool:
    """A flag or a number may judge a reply. Text under this name only describes the row."""
    if isinstance(value, Feature):
        return value.dtype != tf.string
    return isinstance(value, bool | int | float | np.bool_ | np.number) and value == value


def _is_single(columns: Mapping[str, Any], first: str, spellings: Spellings) -> bool:
    column = columns[first]
    if not isinstance(column, list):
        return True
    if first == "input" or not column or not isinstance(column[0], Mapping):
        return False
    if "messages" in column[0]:  # Fireworks' pairs
        return False
    # A list of messages is one conversation, unless they are questions, each with its own answer.
    answers = [columns[name] for name in names.ANSWERS if name in columns]
    return not (
        first == "prompt"
        and len(column) > 1
        and all(isinstance(answer, list) and len(answer) == len(column) for answer in answers)
        and all(_role_of(message, spellings) == "user" for message in column)
    )


def _role_of(message: Any, spellings: Spellings) -> str:
    role = spellings.of_message(message).get("role") if isinstance(message, Mapping) else ""
    return spellings.role(str(role))


def _is_message(value: Mapping[Any, Any], spellings: Spellings) -> bool:
    is_row = any(name in names.TEXT_COLUMNS for name in spellings.of_row(value))
    return not is_row and "role" in spellings.of_message(value)


def _is_tensor(column: Any) -> bool:
    if isinstance(column, Mapping):
        return any(map(_is_tensor, column.values()))
    return isinstance(column, Feature)


def _cells(column: Any, name: str, spellings: Spellings) -> Any:
    if spellings.is_image_column(name):
        return _image_cells(column)
    return _unzipped(_listed(column), name, spellings)


def _image_cells(column: Any) -> Any:
    """An array of pixels is one image, and the bytes of a file are no text."""
    if isinstance(column, Mapping):
        return _zipped({key: _listed(values) for key, values in column.items()})
    if isinstance(column, np.ndarray) and column.dtype == np.uint8:
        return list(column) if column.ndim > 3 else column
    return _listed(column)


def _zipped(fields: dict[str, Any]) -> Any:
    lists = {key: values for key, values in fields.items() if isinstance(values, list)}
    rows = zip(*lists.values(), strict=False)
    return [_zipped(dict(zip(lists, row, strict=True))) for row in rows] if lists else fields


def _unzipped(column: Any, name: str, spellings: Spellings) -> Any:
    """Objects that were given as a dict of their fields, as tensors hold them."""
    if not isinstance(column, Mapping):
        return column
    if not (
        _is_tensor(column) or isinstance(_listed(spellings.of_message(column).get("role")), list)
    ):
        return column
    named = spellings.of_row({name: column})
    if named.keys() & {*names.VARIABLES, *spellings.variables}:
        raise ValueError(f"ChatTokenizer: the input {complaints.rebuilt(f'`{name}`')}.")
    fields = _each_leaf(_listed, next(iter(named.values()), column))
    return _objects(fields, keeps_gaps=named.keys().isdisjoint(names.DIALOGUES))


def _objects(fields: Any, keeps_gaps: bool = False) -> Any:
    """A dict of nothing but lists is a list of dicts. Each is rid of its gaps, or None if blank."""
    if not isinstance(fields, Mapping):
        return fields.decode(errors="replace") if isinstance(fields, bytes) else fields
    lengths = {len(leaf) if isinstance(leaf, list) else None for leaf in _leaves(fields)}
    if None in lengths or not lengths:
        # Arguments that are tensors get refused, even where they look blank.
        lossy = [k for k in ARGUMENTS if isinstance(fields.get(k), Mapping) and fields.get("name")]
        found = {key: _objects(value) for key, value in fields.items()}
        own = {key: value for key, value in found.items() if not _is_gap(value)}
        own |= dict.fromkeys(lossy, Rebuilt())
        # A message or a part may have an empty text.
        texts = _TEXTS if {*map(str.lower, own)} & {"role", "from", "type"} else ()
        return Rebuilt({k: own.get(k, "") for k in found if k in own or k.lower() in texts}) or None
    if len(lengths) > 1:
        raise ValueError(f"ChatTokenizer: the fields {list(fields)} must be lists of one length.")
    count = lengths.pop() or 0
    items = [_objects(_each_leaf(operator.itemgetter(at), fields)) for at in range(count)]
    return [item for item in items if keeps_gaps or item is not None]


def _is_gap(value: Any) -> bool:
    return len(value) == 0 if isinstance(value, Sized) else value is None or value != value


def _each_leaf(change: Callable[[Any], Any], value: Any) -> Any:
    """Unlike `tf.nest`, it takes a list for a leaf."""
    if isinstance(value, Mapping):
        return {key: _each_leaf(change, inner) for key, inner in value.items()}
    return change(value)


def _leaves(value: Any) -> list[Any]:
    if isinstance(value, Mapping):
        return [leaf for inner in value.values() for leaf in _leaves(inner)]
    return [value]


def _listed(value: Any) -> Any:
    if isinstance(value, Feature) and tf.is_symbolic_tensor(getattr(value, "flat_values", value)):
        raise TypeError(
            "ChatTokenizer.render runs outside the graph, and takes no symbolic tensors. Give its "
            "result to tf.data.Dataset.from_tensor_slices."
        )
    if isinstance(value, tf.RaggedTensor):
        # `to_list` runs ops for each row of a nested tensor, which takes milliseconds a row.
        items = value.flat_values.numpy().tolist()
        for splits in reversed(value.nested_row_splits):
            items = [items[start:end] for start, end in itertools.pairwise(splits.numpy().tolist())]
        return items
    if isinstance(value, tf.Tensor):
        value = value.numpy()
    value = conversion.as_list(value)
    if isinstance(value, np.ndarray):
        return value.tolist() if value.ndim > 1 else list(value) if value.ndim else value[()]
    return list(value) if isinstance(value, tuple) else value
