"""Each release's configs give layers that compute what that release computed."""

import pytest

import keras_collators  # noqa: F401  (registers the classes)
from tests.releases import records

STORED = {release: records.read(release, "layers") for release in records.RELEASES}


@pytest.mark.parametrize(
    "stored",
    [
        pytest.param(stored, id=f"{release}-{name}")
        for release, layers in STORED.items()
        for name, stored in layers.items()
    ],
)
def test_config(stored):
    layer = records.from_config(stored["config"])
    records.assert_same(records.replay(layer, stored["calls"]), stored["outputs"])
