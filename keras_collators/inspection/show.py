"""A batch as aligned tokens, for the terminal and for notebooks."""

import dataclasses
import html
import sys
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO

import numpy as np
import tensorflow as tf

_PADDING, _BOUNDARY = "·", "|"
_STYLES = {
    "target": "background:#f5b04166",
    "padding": "opacity:.4",
    "boundary": "font-weight:bold",
    "plain": "",
}


@dataclasses.dataclass(frozen=True)
class _Column:
    token: str
    target: str = ""
    kind: str = "plain"


@dataclasses.dataclass(frozen=True, repr=False)
class _View:
    sections: list[tuple[str, list[_Column]]]
    width: int

    def __repr__(self) -> str:
        lines = []
        for title, columns in self.sections:
            lines += [title, *self._wrapped(columns)]
        return "\n".join(lines)

    def _wrapped(self, columns: list[_Column]) -> Iterator[str]:
        blocks: list[list[tuple[_Column, int]]] = []
        used = self.width
        for column in columns:
            size = max(_cells(column.token), _cells(column.target))
            if used + 1 + size > self.width:
                blocks.append([])
                used = len("  target ")
            blocks[-1].append((column, size))
            used += 1 + size
        for block in blocks:
            tokens = " ".join(_fill(column.token, size) for column, size in block)
            yield f"  token   {tokens}".rstrip()
            if any(column.kind == "target" for column, _ in block):
                targets = " ".join(_fill(column.target, size) for column, size in block)
                yield f"  target  {targets}".rstrip()

    def _repr_html_(self) -> str:
        parts = []
        for title, columns in self.sections:
            cells = "".join(
                f'<span style="padding:0 3px;margin-bottom:4px;{_STYLES[column.kind]}">'
                f"{html.escape(column.token)}<br><b>{html.escape(column.target)}</b></span>"
                for column in columns
            )
            parts.append(
                f"<div>{html.escape(title)}</div>"
                f'<div style="display:flex;flex-wrap:wrap;font-family:monospace">{cells}</div>'
            )
        # Without these classes Jupyter typesets whatever lies between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def show(
    batch: Mapping[str, Any],
    tokenizer: Any = None,
    *,
    max_rows: int | None = 4,
    label_names: list[str] | None = None,
    width: int = 100,
    file: TextIO | None = None,
) -> None:
    """Prints a batch's tokens with each target under its token; in a notebook, as HTML.

    `·` is padding, and `|` lies between two documents. Labels are shown as the collator made them,
    before `FitFormat` shifts any. A decoder's labels get a section of their own.

    Args:
        batch: A collator's or a tokenizer's output.
        tokenizer: A `kc.Tokenizer`, or a Hugging Face or KerasHub one. Without it, ids are shown.
        max_rows: How many rows to show; `None` for all.
        label_names: The names of the classes, when labels are tags and not tokens.
        width: Where lines of text wrap.
        file: Write text there, in a notebook too.

    >>> kc.show({"input_ids": [[11, 12, 4, 0]], "document_ids": [[1, 1, 2, 0]],
    ...          "labels": [[-100, 12, 350, -100]]})
    row 0: 3 tokens, 2 targets, 2 documents, 1 padding
      token   11 12 | 4   ·
      target     12 | 350
    """
    if not isinstance(batch, Mapping) or "input_ids" not in batch:
        got = sorted(batch) if isinstance(batch, Mapping) else type(batch).__name__
        raise ValueError(
            f"show needs a dict with 'input_ids', and got {got}. Pass one batch from a collator, "
            "before FitFormat."
        )
    if max_rows is not None and max_rows < 1:
        raise ValueError(f"show got max_rows={max_rows}. Pass a positive number, or None for all.")
    name_token = _token_namer(tokenizer)

    def name_label(label: Any, default: Callable[[Any], str]) -> str:
        if not isinstance(label, int):
            return str(label)
        if label_names is None:
            return default(label)
        return _printable(str(dict(enumerate(label_names)).get(label, label)))

    keys = ("input_ids", "attention_mask", "document_ids", "labels", "decoder_input_ids")
    features = {key: _to_lists(batch[key]) for key in keys if key in batch}
    rows = features["input_ids"]
    if rows and not isinstance(rows[0], list):
        raise ValueError("show needs a batch, and got a single example. Batch the examples first.")

    sections: list[tuple[str, list[_Column]]] = []
    for index in range(len(rows))[:max_rows]:
        row = {key: values[index] for key, values in features.items()}
        title, labels = f"row {index}", row.get("labels")
        if len(features.get("labels", rows)) != len(rows):  # Flattened, with a label a document.
            labels = features["labels"]
            title += f", labels {' '.join(name_label(label, str) for label in labels)}"
            del row["labels"]
        elif labels is not None and not isinstance(labels, list):
            title += f", label {name_label(row.pop('labels'), str)}"
        elif labels and isinstance(labels[0], float) and len(labels) != len(row["input_ids"]):
            title += f", labels {' '.join(f'{score:g}' for score in row.pop('labels'))}"
        sections += _sections(title, row, name_token, lambda i: name_label(i, name_token))
    if max_rows is not None and len(rows) > max_rows:
        sections.append((f"... and {len(rows) - max_rows} more", []))

    view = _View(sections, width)
    ipython = sys.modules.get("IPython")
    if file is None and ipython and ipython.get_ipython():
        ipython.display.display(view)
    else:
        print(view, file=file)


def _sections(
    title: str,
    row: dict[str, Any],
    name_token: Callable[[int], str],
    name_label: Callable[[Any], str],
) -> Iterator[tuple[str, list[_Column]]]:
    ids = row["input_ids"]
    if ids and isinstance(ids[0], list):
        for index in range(len(ids)):
            choice = {key: values[index] for key, values in row.items() if key != "labels"}
            yield from _sections(f"{title}, choice {index}", choice, name_token, name_label)
        return

    labels = row.get("labels", [-100] * len(ids))
    for_decoder = "decoder_input_ids" in row or len(labels) != len(ids)
    documents = row.get("document_ids", [1] * len(ids))
    real = row.get("attention_mask", documents)
    columns = []
    for index, token in enumerate(ids):
        if index and documents[index] and documents[index - 1] not in (0, documents[index]):
            columns.append(_Column(_BOUNDARY, _BOUNDARY, "boundary"))
        if not for_decoder and _is_target(labels[index]):
            columns.append(_Column(name_token(token), name_label(labels[index]), "target"))
        elif real[index]:
            columns.append(_Column(name_token(token)))
        else:
            columns.append(_Column(_PADDING, kind="padding"))

    tokens = sum(map(bool, real))
    counts = [_counted(tokens, "token")]
    if "labels" in row:
        counts.append(_counted(sum(map(_is_target, labels)), "target"))
    if "document_ids" in row:
        counts.append(_counted(len(set(documents) - {0}), "document"))
    if tokens < len(ids):
        counts.append(f"{len(ids) - tokens} padding")
    yield f"{title}: {', '.join(counts)}", columns

    if for_decoder and "labels" in row:
        inputs = row.get("decoder_input_ids", [None] * len(labels))
        yield (
            f"{title}, decoder",
            [
                _Column(_PADDING, kind="padding")
                if not _is_target(label)
                else _Column(
                    "" if token is None else name_token(token), name_label(label), "target"
                )
                for token, label in zip(inputs, labels, strict=True)
            ],
        )


def _is_target(label: Any) -> bool:
    return label >= 0 if isinstance(label, int) else label != -100


def _to_lists(feature: Any) -> list[Any]:
    if isinstance(feature, tf.RaggedTensor):
        return feature.to_list()
    return feature if isinstance(feature, list) else np.asarray(feature).tolist()


def _token_namer(tokenizer: Any) -> Callable[[int], str]:
    look_up = getattr(tokenizer, "id_to_token", None) or getattr(
        tokenizer, "convert_ids_to_tokens", str
    )

    def name(token_id: int) -> str:
        try:
            return _printable(look_up(token_id) or str(token_id))
        except (ValueError, IndexError, OverflowError):  # A stray id is what a reader looks for.
            return str(token_id)

    return name


def _printable(text: str) -> str:
    """Spells out line breaks and control characters, which would move the cursor."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


def _cells(text: str) -> int:
    """The text's width in a terminal."""
    return sum(
        2 if unicodedata.east_asian_width(char) in "WF" else 1
        for char in text
        if unicodedata.category(char) not in ("Mn", "Me")
    )


def _fill(text: str, size: int) -> str:
    return text + " " * (size - _cells(text))


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
