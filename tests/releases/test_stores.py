"""Each release's token stores open whole, and a seed gives the same batches from them."""

import json
import shutil

import pytest

from tests.releases import records

ARCHIVES = sorted(records.STORED.glob("*/stores.zip"))


@pytest.mark.parametrize("name", ["texts", "chats", "pairs"])
@pytest.mark.parametrize("archive", ARCHIVES, ids=lambda archive: archive.parent.name)
def test_store(archive, name, tmp_path):
    shutil.unpack_archive(archive, tmp_path)
    stored = json.loads((tmp_path / f"{name}.json").read_bytes())
    records.assert_same(records.of_store(tmp_path / name), stored)
