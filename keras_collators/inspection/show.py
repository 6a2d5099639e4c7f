"""A batch as aligned tokens."""

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TextIO

from keras_collators.arguments import Arguments
from keras_collators.features.table import Role, checked_roles
from keras_collators.inspection import thumbnails
from keras_collators.inspection.shown_rows import ShownRow, ShownText, read_rows
from keras_collators.inspection.texts import token_name
from keras_collators.inspection.view import Cell, View, printable
from keras_collators.ops.labels import IGNORED
from keras_collators.training.batches import Batch

_PADDING = Cell("·", kind="padding")
_BOUNDARY, _PREFIX_END = Cell("|", "|", "boundary"), Cell("»", "»", "boundary")

Namer = Callable[[Any], str]
Section = tuple[str, list[Cell]]


def show(
    batch: Batch,
    tokenizer: object = None,
    *,
    max_rows: int | None = 4,
    label_names: list[str] | None = None,
    features: Mapping[str, Role] | None = None,
    width: int = 100,
    file: TextIO | None = None,
) -> None:
    """Prints a batch's tokens with each target under its token; in a notebook, as HTML.

    `·` is padding, `|` lies between two documents, and `»` ends a prefix LM's prefix. Labels are
    shown as the collator made them, before `FitFormat` shifts any. A decoder's labels, and each of
    an example's several texts, get a section of their own. An answer's span is marked by `^`.
    Brackets open an answer that shares its prompt, or that has a label or an advantage. They
    also stand for all the placeholders of an image, which a notebook draws.

    Args:
        batch: A collator's or a tokenizer's output.
        tokenizer: A `kc.Tokenizer`, or a Hugging Face or KerasHub one. Without it, ids are shown.
        max_rows: How many rows to show; `None` for all.
        label_names: The names of the classes, when labels are tags and not tokens.
        features: The role of the labels, as a collator takes it.
        width: Where lines of text wrap.
        file: Write text there, in a notebook too.

    >>> kc.show({"input_ids": [[11, 12, 4, 0]], "document_ids": [[1, 1, 2, 0]],
    ...          "labels": [[-100, 12, 350, -100]]})
    row 0: 3 tokens, 2 targets, 2 documents, 1 padding
      token   11 12 | 4   ·
      target     12 | 350
    """
    max_rows = Arguments("show").optional("max_rows", max_rows)
    rows, height = read_rows(batch, checked_roles("show", features), max_rows)

    def name_token(token_id: int) -> str:
        return printable(token_name(tokenizer, token_id))

    def name_label(label: Any, default: Namer = name_token) -> str:
        if not isinstance(label, int):
            return f"{label:g}" if isinstance(label, float) else printable(str(label))
        if label_names is None:
            return default(label)
        return printable(str(dict(enumerate(label_names)).get(label, label)))

    sections: list[Section] = []
    for index, row in enumerate(rows):
        title = f"row {index}"
        if row.classes:
            noun = "label" if len(row.classes) == 1 else "labels"
            title += f", {noun} {' '.join(name_label(label, str) for label in row.classes)}"
        picture = functools.partial(thumbnails.data_url, batch, index)
        sections += _sections(title, row, name_token, name_label, picture)
    if height > len(rows):
        sections.append((f"... and {height - len(rows)} more", []))
    View(sections, width).display(file)


def _sections(
    title: str, row: ShownRow, name_token: Namer, name_label: Namer, picture: Callable[[int], str]
) -> Iterator[Section]:
    for key, shape in row.signals.items():
        yield f"{title}: {key} of shape {shape}", []
    for name, text in row.texts.items():
        columns = list(_columns(text, name_token, name_label, picture))
        counts = _counts(text, row.decoder_labels if text.labels is None else text.labels)
        yield f"{title}{name and ', '}{printable(name)}: {', '.join(counts)}", columns
    if row.decoder_labels is not None:
        real = row.decoder_mask or [0] * len(row.decoder_labels)
        tokens = list(map(name_token, row.decoder_ids or ())) or [""] * len(real)
        columns = []
        for shown, label, is_real in zip(tokens, row.decoder_labels, real, strict=True):
            if _is_target(label):
                columns.append(Cell(shown, name_label(label), "target"))
            else:
                columns.append(Cell(shown) if is_real else _PADDING)
        yield f"{title}, decoder", columns


def _columns(
    text: ShownText, name_token: Namer, name_label: Namer, picture: Callable[[int], str]
) -> Iterator[Cell]:
    documents, prefix = text.documents, text.prefix
    slots = {start: slot for slot, start in enumerate(text.images)}
    hidden = {start + at for start, size in text.images.items() for at in range(size)}
    for index, token in enumerate(text.ids):
        neighbours = set(documents[index - 1 : index + 1]) if index and documents else set()
        if len(neighbours - {0}) == 2:
            yield _BOUNDARY
        elif index and prefix and prefix[index - 1] and not prefix[index]:
            yield _PREFIX_END
        if index in text.answers:
            yield Cell(f"[{text.answers[index]}]", kind="boundary")
        if index in slots:
            name = f"[image: {_counted(text.images[index], 'token')}]"
            yield Cell(name, picture=functools.partial(picture, slots[index]))
        if text.labels is not None and _is_target(text.labels[index]):
            yield Cell(name_token(token), name_label(text.labels[index]), "target")
        elif index in hidden:
            continue
        elif text.span and 0 <= text.span[0] <= index <= text.span[1]:
            yield Cell(name_token(token), "^", "target")
        else:
            yield Cell(name_token(token)) if text.real[index] else _PADDING


def _counts(text: ShownText, labels: list[Any] | None) -> Iterator[str]:
    tokens = sum(map(bool, text.real))
    yield _counted(tokens, "token")
    if labels is not None:
        yield _counted(sum(map(_is_target, labels)), "target")
    if text.span:
        start, end = ("a cut token" if place < 0 else place for place in text.span)
        yield f"answer from {start} to {end}"
    if text.documents:
        yield _counted(len(set(text.documents) - {0}), "document")
    if text.images:
        yield _counted(len(text.images), "image")
    if tokens < len(text.ids):
        yield f"{len(text.ids) - tokens} padding"


def _is_target(label: Any) -> bool:
    return label >= 0 if isinstance(label, int) else label != IGNORED


def _counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
