"""Prints what torch's workers collate. A process of its own, as TensorFlow must not have run."""

import json

from torch.utils.data import DataLoader

import keras_collators as kc
from keras_collators import compat

SPEC = kc.TokenizerSpec(100, pad_token_id=0, mask_token_id=3)
EXAMPLES = [{"input_ids": list(range(5, 100))}] * 2


def epochs(collator, count, context, workers=2):
    """The targets of each batch. Every worker makes one batch in an epoch, of the same row."""
    loader = DataLoader(
        EXAMPLES,
        collate_fn=collator,
        num_workers=workers,
        multiprocessing_context=context,
        timeout=300,
    )
    return [str(batch["labels"].tolist()) for _ in range(count) for batch in loader]


if __name__ == "__main__":
    collator = compat.DataCollatorForLanguageModeling(SPEC, seed=0)
    report = {"forked": epochs(collator, 2, "fork")}
    report["main"] = [str(collator(EXAMPLES[:1])["labels"].tolist())]
    try:
        epochs(collator, 1, "fork")
    except RuntimeError as error:
        report["error"] = str(error)
    report["spawned"] = epochs(collator, 1, "spawn", workers=1)
    print(json.dumps(report))
