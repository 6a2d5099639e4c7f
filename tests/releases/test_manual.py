"""The code in each release's README and manual still runs, and prints the same."""

import pytest

from tests import manual
from tests.releases import records

# Its one block subclasses a class that was internal, which nothing promised to keep.
INTERNAL = ("0.1.0", "architecture.md")
TODAY = {page.name: manual.blocks(page) for page in manual.pages()}


def outdated_pages():
    """Each page up to its last block that tests/test_docs.py doesn't run as it stands."""
    for release in records.RELEASES:
        for name, blocks in records.read(release, "manual").items():
            gone = [at for at, block in enumerate(blocks, 1) if block not in TODAY.get(name, [])]
            if gone and (release, name) != INTERNAL:
                yield pytest.param(name, blocks[: gone[-1]], id=f"{release}-{name}")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "blocks"), list(outdated_pages()))
def test_the_code_of_a_page(name, blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    manual.run(name, blocks)
