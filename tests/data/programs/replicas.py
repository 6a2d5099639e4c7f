"""Fits on two replicas and prints what happened: two devices, or the workers of TF_CONFIG."""

import gc
import json
import os

import keras
import numpy as np
import tensorflow as tf

import keras_collators as kc

if "TF_CONFIG" in os.environ:
    strategy = tf.distribute.MultiWorkerMirroredStrategy()
else:
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])

SPEC = kc.TokenizerSpec(32, pad_token_id=0, mask_token_id=1)
ROWS = [list(range(2 + n % 5, 6 + n % 5 + n // 2)) for n in range(20)]
DOCUMENTS = tf.data.Dataset.from_tensor_slices(tf.ragged.constant(ROWS))
FLATTEN = kc.FlatteningCollator(SPEC, return_offsets=True, return_flash_attn_kwargs=True)
# Five batches each, so the last step leaves a replica idle.
BATCHES = {
    "padded": kc.data.collate(DOCUMENTS, kc.CausalLMCollator(SPEC), 4),
    "packed": kc.data.pack(DOCUMENTS, kc.PackingCollator(SPEC, max_length=18), 2).take(5),
    "static": kc.data.collate(DOCUMENTS, kc.CausalLMCollator(SPEC), 4, drop_remainder=True),
    "flattened": kc.data.collate(DOCUMENTS, FLATTEN, 4),
}


with strategy.scope():
    ids = keras.Input([None], dtype="int32")
    model = keras.Model(ids, keras.layers.Embedding(32, 32)(ids))
    model.compile(keras.optimizers.SGD(10.0), kc.MaskedCrossentropy())
TABLE = np.random.default_rng(0).normal(size=(32, 32))


def fit(batches):
    """Each step's running loss, and NumPy's loss for the two batches of the first step."""
    batches = batches.map(kc.FitFormat.for_model(model, "causal_lm", ignore_boundaries=True))
    log_probabilities = TABLE - np.log(np.exp(TABLE).sum(axis=1, keepdims=True))
    first_step = batches.take(2).as_numpy_iterator()
    plain = np.concatenate([-log_probabilities[x, y][weights > 0] for x, y, weights in first_step])
    losses = []
    record = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda _, logs: losses.append(float(logs["loss"]))
    )
    model.set_weights([TABLE])
    distributed = kc.data.distribute(strategy, lambda: batches)
    history = model.fit(distributed, epochs=2, callbacks=[record], verbose=0)
    return {"losses": losses, "plain_loss": plain.mean(), "logged": history.history["loss"]}


def local(distributed, key):
    return [
        batch[key].numpy().tolist()
        for step in distributed
        for batch in strategy.experimental_local_results(step)
    ]


def masks():
    """Labels of one and the same row, masked in the pipeline and inside the replicas."""
    row = tf.constant([list(range(2, 32)) * 4])
    outside = kc.MaskedLMCollator(SPEC)
    with strategy.scope():
        inside = kc.MaskedLMCollator(SPEC, seed=0)
    dealt = kc.data.distribute(
        strategy,
        lambda: kc.data.collate(tf.data.Dataset.from_tensors(row).repeat(2), outside, seed=0),
    )
    step = tf.function(lambda: strategy.run(inside, (row,)))
    return local(dealt, "labels") + local(dealt, "labels") + local([step(), step()], "labels")


def own_share(context):
    share = DOCUMENTS.shard(context.num_input_pipelines, context.input_pipeline_id)
    return kc.data.collate(share, FLATTEN, 5)


def packed():
    """The static row count and the tokens of five packed batches, and the first step's mean."""
    distributed = kc.data.distribute(strategy, lambda: BATCHES["packed"])
    step = next(iter(distributed))
    rows = strategy.run(lambda batch: tf.cast(batch["input_ids"], tf.float32), (step,))
    if "TF_CONFIG" in os.environ:  # Workers can't reduce a dict.
        mean = strategy.reduce("MEAN", rows, None)
    else:
        mean = strategy.reduce("MEAN", dict.fromkeys(step, rows), None)["input_ids"]
    plain = list(BATCHES["packed"])
    spec = distributed.element_spec["input_ids"]
    return {
        "has_static_rows": repr(spec).count("shape=(2, 18)") == 2,
        "tokens": int(np.sum([np.sum(mask) for mask in local(distributed, "attention_mask")])),
        "plain_tokens": int(np.sum([batch["attention_mask"] for batch in plain])),
        "is_mean": np.allclose(mean, np.mean([batch["input_ids"] for batch in plain[:2]], 0)),
    }


with strategy.scope():
    replica_ids = strategy.run(lambda: tf.distribute.get_replica_context().replica_id_in_sync_group)
flattened = kc.data.distribute(strategy, own_share)
report = {
    "fits": {name: fit(batches) for name, batches in BATCHES.items()},
    "masks": masks(),
    "packed": packed(),
    "documents": [
        ids[0][start:end]
        for ids, offsets in zip(
            local(flattened, "input_ids"), local(flattened, "offsets"), strict=True
        )
        for start, end in zip(offsets, offsets[1:], strict=False)
    ],
    "expected_documents": ROWS,
    "mean": float(strategy.reduce("MEAN", strategy.run(tf.cast, (replica_ids, tf.float32)), None)),
}
gc.collect()
print(json.dumps({**report, "is_patched": "reduce" in vars(strategy)}))
