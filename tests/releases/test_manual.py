"""The code in each release's README and manual still runs, and prints the same."""

import pytest

from tests import manual
from tests.releases import records

TODAY = [block for page in manual.pages() for block in manual.blocks(page)]
# What 0.2.0 printed, and what is right: only a pair's replies are scored, and an audit
# counts the targets that a cut loses.
CORRECTED = {
    "'<|im_end|>', 'Ċ']": "'<|im_end|>']",
    "Lost to cutting ": "Tokens cut      ",
    "  Targets per row  3 to 5": "  Targets          13 in, 12 out; 1 cut or dropped\n"
    "  Targets per row  3 to 5",
    "! bos_twice": "! targets_cut: 1 of 13 targets are in no row. Check max_length, `overlong`, "
    "drop_remainder and any\n  filter. If you mean to lose them, pass allow_cuts=True.\n"
    "! bos_twice",
}


def outdated_pages():
    """Each page up to its last block that tests/test_docs.py doesn't run as it stands."""
    for release in records.RELEASES[1:]:
        for name, blocks in records.read(release, "manual").items():
            if gone := [at for at, block in enumerate(blocks, 1) if block not in TODAY]:
                yield pytest.param(name, blocks[: gone[-1]], id=f"{release}-{name}")


@pytest.mark.slow
@pytest.mark.parametrize(("name", "blocks"), list(outdated_pages()))
def test_the_code_of_a_page(name, blocks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for wrong, right in CORRECTED.items():
        blocks = [(code, printed.replace(wrong, right)) for code, printed in blocks]
    manual.run(name, blocks)
