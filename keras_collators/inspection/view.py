"""Columns of tokens over their targets, for the terminal and for notebooks."""

import dataclasses
import html
import sys
import unicodedata
from collections.abc import Callable, Iterator
from typing import TextIO

_STYLES = {
    "target": "background:#f5b04166",
    "padding": "opacity:.4",
    "boundary": "font-weight:bold",
    "plain": "",
}


@dataclasses.dataclass(frozen=True)
class Cell:
    token: str
    target: str = ""
    kind: str = "plain"
    # Gives the data: URL of a picture. Only a notebook asks for it.
    picture: Callable[[], str] | None = None


@dataclasses.dataclass(frozen=True, repr=False)
class View:
    sections: list[tuple[str, list[Cell]]]
    width: int

    def __repr__(self) -> str:
        lines = []
        for title, columns in self.sections:
            lines += [title, *self._wrapped(columns)]
        return "\n".join(lines)

    def display(self, file: TextIO | None) -> None:
        ipython = sys.modules.get("IPython")
        if file is None and ipython and ipython.get_ipython():
            ipython.display.display(self)
        else:
            print(self, file=file)

    def _wrapped(self, columns: list[Cell]) -> Iterator[str]:
        blocks: list[list[tuple[Cell, int]]] = []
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
                f"{_picture(column)}{html.escape(column.token)}<br><b>{html.escape(column.target)}</b></span>"
                for column in columns
            )
            parts.append(
                f"<div>{html.escape(title)}</div>"
                f'<div style="display:flex;flex-wrap:wrap;font-family:monospace">{cells}</div>'
            )
        # Without these classes Jupyter typesets whatever lies between two dollar signs.
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}</div>'


def _picture(cell: Cell) -> str:
    url = cell.picture and cell.picture()
    return f'<img src="{url}" alt="" style="display:block">' if url else ""


def printable(text: str) -> str:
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
