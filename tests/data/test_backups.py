"""`resumable_fit` and its backups."""

import json
import random
import shutil

import keras
import numpy as np
import pytest
import tensorflow as tf

import keras_collators as kc
from tests.data.programs import forked, train
from tests.releases import records

pytestmark = pytest.mark.slow


def test_a_killed_fit_ends_with_the_weights_of_an_unbroken_one(write):
    """Reading ahead has ended the source and the masks' seeds when the last backup is made.

    That is in the third epoch, since a new process that restores an iterator counts two by itself.
    """
    rng, steps, resumed_steps = random.Random(0), [], []
    rows = [{"input_ids": rng.choices(range(2, 50), k=rng.randint(1, 14))} for _ in range(90)]
    folder = write("\n".join(map(json.dumps, rows)), "rows.jsonl").parent
    with forked(train.wait_to_be_killed, folder, 34) as (receive, _):
        expected, losses = train.train(train.read(folder), folder / "unbroken", steps.append, 4)
        assert receive() == "waiting"
    position = json.loads((folder / "killed/latest.json").read_text())
    assert position["epoch"] == 2 and position["step"] in (4, 8)
    found, last_losses = train.train(train.read(folder), folder / "killed", resumed_steps.append, 4)
    np.testing.assert_array_equal(found, expected)
    assert last_losses == pytest.approx(losses[2:], rel=1e-6)
    assert 30 <= resumed_steps[0] <= 34 and resumed_steps == steps[resumed_steps[0] - 1 :]
    left = sorted(path.name for path in (folder / "killed").iterdir())
    assert left == ["epoch-4-step-0", "latest.json", "pass-4"]


class Recorder(keras.Model):
    """Appends each batch's number to its one weight, as a digit."""

    def __init__(self, size=()):
        super().__init__()
        self.digits = self.add_weight(
            shape=size, dtype="int64", initializer="zeros", trainable=False
        )
        self.built = True
        self.compile("sgd", jit_compile=False)

    def train_step(self, number):
        self.digits.assign(self.digits * 10 + number)
        return {"loss": 0.0}


def numbers(data_pass):
    return tf.data.Dataset.range(data_pass + 1, data_pass + 5)


@pytest.mark.parametrize(
    ("steps_per_epoch", "digits"), [(None, 1234_2345_3456), (5, 1234_2345_3456_456)]
)
def test_a_stopped_fit_goes_on_with_the_batch_that_was_due(tmp_path, steps_per_epoch, digits):
    events = []

    def fit(stop_at):
        model = Recorder()
        watch = keras.callbacks.LambdaCallback(
            on_train_begin=lambda logs: events.append("begin"),
            on_train_end=lambda logs: events.append("end"),
            on_train_batch_end=lambda batch, logs: setattr(
                model, "stop_training", model.digits > stop_at
            ),
        )
        options = {"epochs": 3, "steps_per_epoch": steps_per_epoch, "save_freq": 2, "verbose": 0}
        history = kc.data.resumable_fit(model, numbers, tmp_path, callbacks=[watch], **options)
        return int(model.digits), history.epoch

    assert fit(10**6) == (1234234, [0, 1])
    assert fit(10**18) == (digits, [1, 2])
    assert fit(10**18) == (digits, [])
    assert events == ["begin", "end"] * 2
    with pytest.raises(ValueError, match="of another model or optimizer"):
        kc.data.resumable_fit(Recorder([2]), numbers, tmp_path, steps_per_epoch=steps_per_epoch)
    with pytest.raises(TypeError, match="`dataset_fn` takes a function"):
        kc.data.resumable_fit(Recorder(), numbers(0), tmp_path)


def line(optimizer=None, **options):
    """A model of one weight, which each batch of `ones` moves down by the learning rate."""
    model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1, None, False, "zeros")])
    optimizer = optimizer or keras.optimizers.SGD(1.0)
    model.compile(optimizer, lambda wanted, found: found, run_eagerly=True, **options)
    return model


def ones(seed, count=6):
    return tf.data.Dataset.from_tensors(([[1.0]], [[0.0]])).repeat(count)


def fit(model, folder, batches=ones, stop_at=None, callbacks=(), **options):
    """Returns the weight and the logs."""

    def stop(batch, logs):
        model.stop_training = int(model.optimizer.iterations) == stop_at

    callbacks = [*callbacks, keras.callbacks.LambdaCallback(on_train_batch_end=stop)]
    options = {"save_freq": 2, "verbose": 0, "callbacks": callbacks, **options}
    history = kc.data.resumable_fit(model, batches, folder, **options)
    return model.get_weights()[0].item(), history.history


def test_steps_per_epoch_may_change_only_where_the_backup_still_fits(tmp_path):
    fit(line(), tmp_path, stop_at=4, steps_per_epoch=6)
    stored = (tmp_path / "latest.json").read_text()
    for steps, message in ((3, "at step 4.*allow 3"), (4, "allow 4"), (None, "was 6 and is None")):
        with pytest.raises(ValueError, match=message):
            fit(line(), tmp_path, steps_per_epoch=steps)
    assert (tmp_path / "latest.json").read_text() == stored
    assert fit(line(), tmp_path, steps_per_epoch=9)[0] == -9


def test_the_optimizer_is_the_programs_or_its_change_is_named(tmp_path):
    optimizers = keras.optimizers
    fit(line(), tmp_path, stop_at=4)
    for other, change in (
        (optimizers.SGD(1.0, momentum=0.5), "momentum was 0.0 and is 0.5"),
        (optimizers.Adam(1.0), "name was SGD and is Adam"),
    ):
        with pytest.raises(ValueError, match=change):
            fit(model := line(other), tmp_path)
        assert model.get_weights()[0] == 0
    assert fit(line(optimizers.SGD(0.5, clipvalue=0.5)), tmp_path)[0] == -4 - 2 * 0.5 * 0.5


def test_callbacks_and_metrics_go_on_as_in_an_unbroken_run(tmp_path):
    def run(name, stop_at=None):
        """The loss falls, which these callbacks take for no progress."""
        callbacks = [
            keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=2, mode="max"),
            keras.callbacks.EarlyStopping(
                "loss", patience=4, mode="max", restore_best_weights=True
            ),
        ]
        model = line(metrics=["mae"])
        return fit(model, tmp_path / name, stop_at=stop_at, callbacks=callbacks, epochs=9)

    weight, logs = run("unbroken")
    assert (weight, logs["learning_rate"]) == (-6, [1, 1, 1, 0.5, 0.5])
    run("broken", stop_at=14)
    run("broken", stop_at=22)
    assert run("broken") == (weight, {name: values[3:] for name, values in logs.items()})
    assert run("broken") == (weight, {})


def test_a_finished_run_gives_its_averaged_weights_again(tmp_path):
    weights = [
        fit(line(keras.optimizers.SGD(1.0, use_ema=True, ema_momentum=0.5)), tmp_path)[0]
        for _ in range(2)
    ]
    assert -6 < weights[0] == weights[1]


@pytest.mark.parametrize("stop_at", [2, None], ids=["within an epoch", "at its end"])
def test_changed_data_or_settings_are_named(write, tmp_path, stop_at):
    def run(batch_size=1, max_length=2, **options):
        """The file is one batch, so reading ahead has ended it before the first step."""
        rows = kc.data.from_files(tmp_path / "rows.jsonl", 100)
        collator = kc.PaddingCollator(train.SPEC, max_length=max_length)
        batches = kc.data.collate(rows.unbatch(), collator, batch_size)
        batches = batches.map(lambda batch: ([[1.0]], [[0.0]]))
        return fit(line(), tmp_path / "backup", lambda seed: batches, **options)[0]

    path = write('{"input_ids": [5, 6]}\n' * 4, "rows.jsonl")
    run(stop_at=stop_at)
    if stop_at:
        message = "`batch_size` of collate was 1 and is 2; `max_length` of PaddingCollator was 2"
        with pytest.raises(ValueError, match=message):
            run(2, 3)
    else:  # The next epoch has not begun, so it is as the program says.
        assert run(2, 3, epochs=2) == -4 - 2
    path.write_text(path.read_text().replace("5", "7", 1))
    with pytest.raises(ValueError, match="other data: `data` of from_files has changed"):
        run(epochs=3)


def test_a_crash_while_writing_leaves_the_last_backup(tmp_path, monkeypatch):
    fit(line(), tmp_path, stop_at=2)

    def full_disk(*arguments):
        raise OSError("No space left")

    for module, name in ((np, "save"), (json, "dump")):
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(module, name, full_disk)
            fit(line(), tmp_path)
    assert fit(line(), tmp_path) == (-6, {"loss": [-2.5]})


@pytest.mark.parametrize(
    ("text", "message"), [('{"format_version": 3}', "format 3.*later"), ('{"epo', "damaged")]
)
def test_a_backup_that_cannot_be_read(write, text, message):
    with pytest.raises(ValueError, match=message):
        fit(line(), write(text, "latest.json").parent)


@pytest.mark.parametrize("release", records.RELEASES[1:])
def test_a_release_s_backup_resumes(release, tmp_path):
    """The release was stopped in the last epoch, and stored an unbroken run's weights as well."""
    shutil.unpack_archive(records.STORED / release / "backup.zip", tmp_path)
    steps = []
    weights, _ = train.train(train.documents, tmp_path / "backup", steps.append)
    np.testing.assert_allclose(weights, np.load(tmp_path / "weights.npy"), atol=1e-4)
    assert steps == json.loads((tmp_path / "steps.json").read_text())
