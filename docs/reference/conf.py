"""Builds the API reference from the docstrings: `sphinx-build -W docs/reference build/reference`.

With `-W`, every warning fails the build: Sphinx's own about markup, and those below.
"""

import inspect
import re
import sys
from pathlib import Path

from sphinx.util import logging

sys.path.insert(0, str(Path(__file__).parents[2]))

import keras_collators as kc
from keras_collators import compat

project, release = "keras_collators", kc.__version__
extensions = ["sphinx.ext.autodoc", "sphinx.ext.napoleon"]
default_role = "literal"
add_module_names = False
maximum_signature_line_length = 80
toc_object_entries_show_parents = "hide"
napoleon_use_ivar = True
# As plain text, since Napoleon would take all before a colon for a type.
napoleon_custom_sections = ["Returns"]
autodoc_member_order = "bysource"
# Keras's docstrings are Markdown, and describe methods that users don't call.
autodoc_inherit_docstrings = False
html_theme_options = {"page_width": "1200px", "sidebar_width": "300px"}
html_show_copyright = html_copy_source = False

logger = logging.getLogger(__name__)


def check_arguments(app, what, name, value, options, lines):
    """Each name under `Args:` must be in the signature."""
    if what not in ("class", "function", "method"):
        return
    for section in re.findall(r"^Args:\n((?:    .*\n?)+)", inspect.getdoc(value) or "", re.M):
        described = ", ".join(re.findall(r"^    (\w[\w, ]*):", section, re.M)).split(", ")
        for argument in set(described) - {"", *inspect.signature(value).parameters}:
            logger.warning(f"{name} describes `{argument}`, and has no such argument.")


def check_names(app, environment):
    """Each public name must have an entry, and a docstring of its own."""
    for module in (kc, kc.data, kc.ops, kc.testing, compat):
        for name in module.__all__:
            path, value = f"{module.__name__}.{name}", getattr(module, name)
            if path not in environment.domains["py"].objects:
                logger.warning(f"{path} is public, and is not in the reference.")
            elif callable(value) and not value.__doc__:
                logger.warning(f"{path} has no docstring.")


def setup(app):
    app.connect("autodoc-process-docstring", check_arguments)
    app.connect("env-check-consistency", check_names)
