"""Runs the code in the manual's reference pages and in the docstrings."""

import doctest
import importlib
import pkgutil
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests import manual

PAGES = manual.pages()
LINKING = [*sorted(manual.ROOT.glob("*.md")), *manual.RECIPES, *PAGES, manual.NOTEBOOK]


def text_of(page):
    if page == manual.NOTEBOOK:
        return "\n".join(manual.cells("markdown"))
    return page.read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize("page", list(filter(manual.blocks, PAGES)), ids=lambda page: page.name)
def test_the_code_of_a_page(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.run(page.name, manual.blocks(page))


@pytest.mark.parametrize("page", LINKING, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", text_of(page), flags=re.DOTALL)
    for target, heading in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        path = page.parent / target if target else page
        assert path.exists(), target
        if heading:
            titles = re.findall(r"^#+ (.*)", text_of(path), re.MULTILINE)
            assert heading in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.mark.slow
def test_docstrings(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {"kc": kc, "keras": keras, "np": np, "tf": tf}
    results = [
        doctest.testmod(importlib.import_module(module.name), extraglobs=names)
        for module in pkgutil.walk_packages(kc.__path__, "keras_collators.")
    ]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
