"""Stores what the installed release writes and computes: `python -m tests.releases.store VERSION`.

A file that is already there is never rewritten.
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import keras_collators as kc
from tests import manual
from tests.data.programs import train
from tests.releases import cases, later_cases, newest_cases, pipelines, records

BATCHES_BEFORE_CHECKPOINT = 3


def recorded(target, calls):
    calls = [{"inputs": records.encode(inputs), "options": options} for inputs, options in calls]
    return {"calls": calls, "outputs": records.replay(target, calls)}


def store_layers(path):
    content = {}
    layers = cases.collators() | cases.training() | cases.tokenizers() | later_cases.layers()
    layers |= newest_cases.layers()
    for name, case in layers.items():
        config = json.loads(json.dumps(keras.saving.serialize_keras_object(case.target)))
        content[name] = {"config": config, **recorded(case.target, case.calls)}
    records.write(path, content)


def store_models(folder):
    for name, (case, signature) in (
        cases.models() | later_cases.models() | newest_cases.models()
    ).items():
        case.target.save(folder / f"{name}.keras")
        kc.export(case.target, folder / name, signature, training=True)
        loaded = keras.saving.load_model(folder / f"{name}.keras")
        served = tf.saved_model.load(folder / name)
        content = {
            "keras": recorded(loaded, case.calls),
            "saved_model": recorded(served.serve, [(inputs, {}) for inputs, _ in case.calls]),
        }
        (folder / f"{name}.json").write_text(json.dumps(content), encoding="utf-8")


def store_checkpoints(folder):
    for name, build in pipelines.PIPELINES.items():
        dataset = build()
        iterator = iter(dataset)
        before = pipelines.take(iterator, BATCHES_BEFORE_CHECKPOINT)
        tf.train.Checkpoint(batches=iterator).write(str(folder / name))
        content = {
            "before": before,
            "after": list(iterator),
            "next_epoch": pipelines.take(dataset, BATCHES_BEFORE_CHECKPOINT),
        }
        (folder / f"{name}.json").write_text(json.dumps(records.encode(content)), encoding="utf-8")


def store_stores(folder):
    newest_cases.prepare_stores(folder)
    for store in list(folder.iterdir()):
        store.with_suffix(".json").write_text(json.dumps(records.of_store(store)), encoding="utf-8")


def store_backup(folder):
    """That of a run which was stopped near its end, beside an unbroken run's weights."""

    def stop(step):
        if step == steps[-3]:
            raise InterruptedError

    steps, later = [], []
    with tempfile.TemporaryDirectory() as scratch:
        np.save(
            folder / "weights.npy",
            train.train(train.documents, Path(scratch, "whole"), steps.append)[0],
        )
        with contextlib.suppress(InterruptedError):
            train.train(train.documents, folder / "backup", stop)
        train.train(
            train.documents, shutil.copytree(folder / "backup", Path(scratch, "copy")), later.append
        )
    (folder / "steps.json").write_text(json.dumps(later), encoding="utf-8")


def store_manual(path):
    root = Path(kc.__file__).parents[1]
    pages = {page.name: manual.blocks(page) for page in manual.pages(root)}
    records.write(path, {name: blocks for name, blocks in pages.items() if blocks})


def zipped(fill):
    def store(path):
        with tempfile.TemporaryDirectory() as folder:
            fill(Path(folder))
            shutil.make_archive(path.with_suffix(""), "zip", folder)

    return store


FILES = {
    "manual.json.gz": store_manual,
    "layers.json.gz": store_layers,
    "checkpoints.zip": zipped(store_checkpoints),
    "stores.zip": zipped(store_stores),
    "backup.zip": zipped(store_backup),
    "models.zip": zipped(store_models),
}

if __name__ == "__main__":
    folder = records.STORED / sys.argv[1]
    folder.mkdir(exist_ok=True)
    for name, store in FILES.items():
        if not (folder / name).exists():
            store(folder / name)
            print(f"Stored {name} from {Path(kc.__file__).parent}")
