"""Each release's configs give layers that compute what that release computed."""

import pytest

import keras_collators as kc
from tests.releases import records

STORED = {release: records.read(release, "layers") for release in records.RELEASES}


@pytest.mark.parametrize(
    ("release", "stored"),
    [
        pytest.param(release, stored, id=f"{release}-{name}")
        for release, layers in STORED.items()
        for name, stored in layers.items()
    ],
)
def test_config(release, stored):
    layer = records.from_config(stored["config"])
    found = records.replay(layer, stored["calls"])
    if release == "0.2.0" and isinstance(layer, kc.ChatTokenizer):  # It gave pairs no masks.
        found = [{k: v for k, v in one.items() if "assistant_masks" not in k} for one in found]
    records.assert_same(found, stored["outputs"])
