"""`Model.fit` that goes on from its last backup, with the batch that was due."""

import math
import os
import warnings
from collections.abc import Callable, Sequence

import keras

from keras_collators.arguments import Arguments
from keras_collators.data.sources.storage import Path
from keras_collators.data.transforms.replica_shards import DatasetFn, takes_place
from keras_collators.training.backup.folder import Backups
from keras_collators.training.backup.pass_feed import PassFeed
from keras_collators.training.backup.step_feed import StepFeed
from keras_collators.training.backup.team import Team
from keras_collators.training.backup.trainee import Trainee


def resumable_fit(
    model: keras.Model,
    dataset_fn: DatasetFn,
    backup_dir: Path,
    *,
    epochs: int = 1,
    steps_per_epoch: int | None = None,
    save_freq: int = 1000,
    callbacks: Sequence[keras.callbacks.Callback] = (),
    verbose: int | str = "auto",
    **options: object,
) -> keras.callbacks.History:
    """Runs `model.fit`, and after a crash goes on exactly where its last backup was made.

    A backup holds the model's variables, its random state, the optimizer, the metrics and the
    position in the data. Run the same program again to resume. A new learning rate is followed;
    other data, or batches of other settings, are an error that names the change.

    Args:
        model: A built and compiled model.
        dataset_fn: Makes the batches, in one of two ways. If it takes `start_step`, by name or as
            `**place`, it gets that, `num_shards` and `shard_index` as keywords, and `repeat=True`
            if the run is longer than one pass: hand them to a store or a blend. Such a run may
            have several workers, and resume on another number. Any other function gets the number
            of the pass over the data, 0, 1, ...: use that as the `seed` of shuffles and masks.
        backup_dir: A folder for this run alone, which all workers see. Delete it to start over.
        epochs: The epochs of the whole run.
        steps_per_epoch: Batches in an epoch, which runs on from pass to pass. By default a pass.
        save_freq: Batches between backups. There is also one after each epoch.
        callbacks: As `fit` takes them. A backup holds the progress of those that monitor a value.
        verbose: As `fit` takes it.
        **options: Further arguments of `fit`, such as `validation_data`. That may also be a
            function of `num_shards` and `shard_index`.

    Returns:
        The history of the epochs that this call ran.

    >>> import tempfile
    >>> folder = tempfile.TemporaryDirectory()
    >>> model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
    >>> model.compile("sgd", "mse")
    >>> batches = lambda seed: tf.data.Dataset.from_tensors(([[1.0]], [[2.0]])).repeat(3)
    >>> kc.data.resumable_fit(model, batches, folder.name, epochs=2, verbose=0).epoch
    [0, 1]
    >>> kc.data.resumable_fit(model, batches, folder.name, epochs=3, verbose=0).epoch
    [2]
    >>> folder.cleanup()

    With a store:

    - For a blend, give `steps_per_epoch` here in place of the blend's `steps`, so that the run can
      be made longer.
    - `packed` takes the rows of a whole step, and `examples` those of one shard. To keep the step's
      size, write `store.examples(32 // place["num_shards"], **place)`.
    - With a `seed`, `collate` draws the masks of an unbroken run on the same number of replicas,
      and new ones on another.

    If the program has changed since the backup:

    - Other data is an error. So is another argument of a store, a blend, a source, `mix`, `pack`,
      `collate` or their layers, and another shape or number of batches. What your own `map`
      computes is not compared. Between two passes over a stream, with no `steps_per_epoch`, new
      settings are followed.
    - Another class of optimizer, `gradient_accumulation_steps`, or shape or number of variables is
      an error. The optimizer's other settings are followed. A learning rate that a callback has
      moved stays, unless the program names a new one.
    - `steps_per_epoch` is followed, unless the backup is already past it.

    A stream goes straight to its place, but a compressed file is unpacked up to it, and an
    `IterableDataset` is read again from its start. A change is found by all the bytes of JSON and
    CSV files, and by the rows that an `IterableDataset` had given. For Parquet and text files it is
    found by their sizes and bytes (past 16 MiB, a sample) and for text their paths. For a table it
    is found by its length, order and values (past 64 MiB, a sample). If `dataset_fn` returns one
    dataset for all passes, the pass that resumed is read once more at its end.

    Only the first worker writes. `latest.json` names the last whole backup, and holds its
    `format_version` (2) and its settings. It is replaced in one step, after the backup has reached
    the disk. Backups of 0.2.0 resume too, with no settings to compare. A callback of your own keeps
    its own state.
    """
    check = Arguments("resumable_fit")
    wanted, fix = "a function that makes the batches", "Give one such as `lambda **place: ...`."
    check.instance("dataset_fn", dataset_fn, Callable, wanted, fix)
    epochs = check.integer("epochs", epochs)
    steps_per_epoch = check.optional("steps_per_epoch", steps_per_epoch)
    if not (model.built and model.compiled):
        raise ValueError("resumable_fit: build the model, as by calling it once, and compile it.")
    executions = math.ceil(check.integer("save_freq", save_freq) / model.steps_per_execution)

    team = Team(model)
    backups = Backups(os.fspath(backup_dir), team)
    trainee = Trainee(model, callbacks, backups)
    kind = StepFeed if takes_place(dataset_fn, "start_step") else PassFeed
    save_freq = executions * model.steps_per_execution
    feed = kind(dataset_fn, backups, trainee, team, steps_per_epoch, save_freq)
    feed.start(epochs)
    history = keras.callbacks.History()
    history.on_train_begin()  # So that it is whole if no epoch is left.
    if feed.position.epoch >= epochs or trainee.has_stopped_early():
        trainee.finish()
        return history
    if callable(validation := options.get("validation_data")):
        options["validation_data"] = team.validation_data(validation)
    run = _Run(
        [*callbacks, history, feed],
        False,
        verbose != 0,
        model,
        verbose=verbose,
        epochs=epochs,
        steps=None,
    )
    model.stop_training = False
    for epoch in range(feed.position.epoch, epochs):
        batches, steps = feed.rest_of_epoch()
        run.set_params({"verbose": verbose, "epochs": epochs, "steps": steps})
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Your input ran out of data")
            model.fit(
                batches,
                initial_epoch=epoch,
                epochs=epoch + 1,
                callbacks=run,
                shuffle=False,
                **options,
            )
        if model.stop_training or epoch + 1 == epochs:
            run.finish()
            break
        if model.optimizer.use_ema:  # `fit` has ended by putting the averages into the model.
            trainee.load_variables()
    return history


class _Run(keras.callbacks.CallbackList):
    """Shows callbacks one run, though each epoch is a `fit` of its own.

    Within one `fit`, the short epoch that resumes would set the length of all the others.
    """

    _has_begun = False
    _logs: dict | None = None

    def on_train_begin(self, logs: dict | None = None) -> None:
        if not self._has_begun:
            super().on_train_begin(logs)
        self._has_begun = True

    def on_train_end(self, logs: dict | None = None) -> None:
        self._logs = logs

    def finish(self) -> None:
        super().on_train_end(self._logs)
