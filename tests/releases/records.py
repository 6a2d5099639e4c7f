"""Where each release's files lie, and tensors as JSON."""

import gzip
import json
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_collators as kc

STORED = Path(__file__).with_name("stored")
RELEASES = sorted(folder.name for folder in STORED.iterdir())


def read(release, name):
    return json.loads(gzip.decompress((STORED / release / f"{name}.json.gz").read_bytes()))


def write(path, content):
    path.write_bytes(gzip.compress(json.dumps(content).encode(), mtime=0))


def encode(tensors):
    """A structure of tensors as plain values, with their types and raggedness."""

    def as_text(values):
        return tf.nest.map_structure(
            lambda v: v.decode(errors="surrogateescape") if isinstance(v, bytes) else v, values
        )

    if isinstance(tensors, dict):
        return {name: encode(value) for name, value in tensors.items()}
    if isinstance(tensors, list | tuple):
        return [encode(value) for value in tensors]
    ragged_rank = getattr(tensors, "ragged_rank", 0)
    values = tensors.to_list() if ragged_rank else np.asarray(tensors).tolist()
    return {"dtype": tensors.dtype.name, "ragged_rank": ragged_rank, "values": as_text(values)}


def decode(record):
    if isinstance(record, list):
        return [decode(value) for value in record]
    if "dtype" not in record:
        return {name: decode(value) for name, value in record.items()}
    if record["ragged_rank"]:
        return tf.ragged.constant(record["values"], record["dtype"], record["ragged_rank"])
    return tf.constant(record["values"], record["dtype"])


def replay(function, calls):
    """What each call gives, in order: a layer's own series of seeds moves on between them."""
    return [encode(function(*decode(call["inputs"]), **call["options"])) for call in calls]


def of_store(folder):
    """A store's examples, one side of a split, and the first steps of a shuffled run."""
    store = kc.data.TokenStore(folder)
    store.verify()
    batches = {"examples": list(store.examples(99))}
    if "input_ids" in store.features:
        batches["packed"] = list(store.packed(32, 2, seed=1, repeat=True, start_step=3).take(3))
        batches["held_out"] = list(store.split(0.5)[1].examples(99))
    return encode(batches)


def from_config(config):
    return keras.saving.deserialize_keras_object(config)


def assert_same(found, stored, where="output"):
    """Everything exactly, but floats to rounding, which differs between processors."""
    if isinstance(stored, list):
        assert len(found) == len(stored), where
        for index, pair in enumerate(zip(found, stored, strict=True)):
            assert_same(*pair, f"{where}[{index}]")
    elif "dtype" not in stored:
        assert found.keys() == stored.keys(), where
        for name in stored:
            assert_same(found[name], stored[name], f"{where}[{name!r}]")
    elif stored["dtype"].startswith("float") and not stored["ragged_rank"]:
        assert found["dtype"] == stored["dtype"], where
        np.testing.assert_allclose(
            found["values"], stored["values"], 1e-5, 1e-5, err_msg=where, strict=True
        )
    else:
        assert found == stored, where
