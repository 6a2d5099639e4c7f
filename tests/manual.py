"""Finds and runs the code blocks of the README and the manual."""

import contextlib
import io
import json
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
RECIPES = [ROOT / f"docs/{name}.md" for name in ("recipes", "alignment", "images")]
NOTEBOOK = ROOT / "examples/chat_tuning.ipynb"
# A `text` block straight after a `python` block is what that one prints.
_BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n```text\n(.*?)^```$)?", re.DOTALL | re.MULTILINE)


def pages(root=ROOT):
    """The reference pages, whose blocks need no file of the reader's."""
    names = [page.name for page in RECIPES]
    return [page for page in sorted(root.glob("docs/*.md")) if page.name not in names]


def blocks(page):
    return blocks_in(page.read_text(encoding="utf-8"))


def blocks_in(text):
    """`[code, printed]` for each block."""
    return [list(block) for block in _BLOCK.findall(text)]


def cells(kind):
    """The texts of the notebook's "code" or "markdown" cells."""
    notebook = json.loads(NOTEBOOK.read_text(encoding="utf-8"))
    return ["".join(cell["source"]) for cell in notebook["cells"] if cell["cell_type"] == kind]


def run(name, blocks):
    """Runs a page's blocks as one program, and checks what they print."""
    namespace = {"__name__": "__main__"}
    for code, printed in blocks:
        with contextlib.redirect_stdout(io.StringIO()) as output:
            exec(compile(code, name, "exec"), namespace)
        if printed:
            assert output.getvalue().split() == printed.split(), f"{code}\n{output.getvalue()}"
