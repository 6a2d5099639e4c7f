"""A run with shuffles, masks and dropout. As a program, it waits at a step to be killed."""

import pathlib
import sys

import keras

import keras_collators as kc

SPEC = kc.TokenizerSpec(50, pad_token_id=0, mask_token_id=1)


def train(folder, backup, after_step, **options):
    """Returns the weights."""
    ids = keras.Input([16], dtype="int32")
    table = keras.layers.Embedding(50, 50, keras.initializers.RandomNormal(seed=0))
    model = keras.Model(ids, keras.layers.Dropout(0.2, seed=0)(table(ids)))
    model.compile(keras.optimizers.Adam(0.1, use_ema=True), kc.MaskedCrossentropy())

    def batches(seed):
        rows = kc.data.from_files(folder / "rows.jsonl", 10, shuffle=True, seed=seed)
        packed = kc.data.pack(rows, kc.PackingCollator(SPEC, max_length=16), 4, buffer_size=10)
        masked = kc.data.collate(packed, kc.MaskedLMCollator(SPEC), seed=seed)
        return masked.map(kc.FitFormat.for_model(model, "masked_lm", ignore_boundaries=True))

    report = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda batch, logs: after_step(int(report.model.optimizer.iterations))
    )
    options = {"epochs": 3, "save_freq": 4, "verbose": 0, **options}
    kc.data.resumable_fit(model, batches, folder / backup, callbacks=[report], **options)
    return model.get_weights()[0]


def wait_at(step):
    if step == int(sys.argv[2]):
        print("waiting", flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    train(pathlib.Path(sys.argv[1]), "killed", wait_at)
