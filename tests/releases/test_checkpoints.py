"""Seeded pipelines give each release's batches, and go on from its iterator checkpoints."""

import json
import shutil
import zipfile

import pytest
import tensorflow as tf

from tests.releases import pipelines, records

CHECKPOINTS = [
    (release, name.removesuffix(".json"))
    for release in records.RELEASES
    for name in sorted(zipfile.ZipFile(records.STORED / release / "checkpoints.zip").namelist())
    if name.endswith(".json")
]


@pytest.mark.parametrize(("release", "name"), CHECKPOINTS)
def test_pipeline(release, name, tmp_path):
    shutil.unpack_archive(records.STORED / release / "checkpoints.zip", tmp_path)
    stored = json.loads((tmp_path / f"{name}.json").read_bytes())
    dataset = pipelines.PIPELINES[name]()

    def check(part, batches):
        records.assert_same(records.encode(batches), stored[part], part)

    iterator = iter(dataset)
    # Reading further than the checkpoint did shows that the restored state is what counts.
    check("before", pipelines.take(iterator, 2 * len(stored["before"]))[: len(stored["before"])])
    tf.train.Checkpoint(batches=iterator).read(str(tmp_path / name)).assert_consumed()
    check("after", list(iterator))
    check("next_epoch", pipelines.take(dataset, len(stored["next_epoch"])))
