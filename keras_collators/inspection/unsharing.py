"""Each answer alone after its prompt, which is how the audit reads rows that answers share."""

from collections.abc import Iterator

import numpy as np
import tensorflow as tf

from keras_collators import keys
from keras_collators.features import table
from keras_collators.training.batches import Collated

Example = dict[str, np.ndarray]
# Marks the tokens of a prompt that an earlier answer has come with.
PROMPT_AGAIN = "prompt_again"
_PER_TOKEN = (
    *(keys.INPUT_IDS, keys.LABELS, keys.ATTENTION_MASK, keys.LOSS_WEIGHTS),
    *(*table.COMPLETION_KEYS, keys.ADVANTAGES),
)


def answers_of(row: Example) -> Iterator[Example]:
    """Without padding, and without KTO's mismatched answers, which are not trained."""
    ids = row[keys.INPUT_IDS]
    zeros = np.zeros_like(ids)
    real = row.get(keys.ATTENTION_MASK, zeros + 1) != 0
    numbers, branches = row.get(keys.DOCUMENT_IDS, zeros), row.get(keys.BRANCH_IDS, zeros)
    features = {k: np.broadcast_to(v, ids.shape) for k, v in row.items() if k in _PER_TOKEN}
    for number in np.unique(numbers[real]):
        document = real & (numbers == number)
        answers = np.unique(branches[document & (branches > 0)]).tolist() or [0]
        for branch in answers:
            cells = document & np.isin(branches, [0, branch])
            if not row.get(keys.KL_MASK, zeros)[cells].any():
                again = {PROMPT_AGAIN: (branches[cells] == 0) & (branch != answers[0])}
                yield {key: value[cells] for key, value in features.items()} | again


def unshared(batch: Collated) -> Collated:
    """A row for each answer that has a target."""
    height = len(batch.dense(keys.INPUT_IDS))
    read = (*_PER_TOKEN, keys.DOCUMENT_IDS, keys.BRANCH_IDS, keys.KL_MASK)
    # A weight for each example comes again for the second half of the rows.
    arrays = {key: np.asarray(batch.dense(key)) for key in read if key in batch}
    arrays = {key: np.resize(value, (height, *value.shape[1:])) for key, value in arrays.items()}
    answers = [
        answer
        for at in range(height)
        for answer in answers_of({key: value[at] for key, value in arrays.items()})
        if (answer[keys.LABELS] >= 0).any()
    ]
    lengths = [len(answer[keys.INPUT_IDS]) for answer in answers]
    real = np.arange(max(lengths, default=1)) < np.array(lengths, int)[:, None]
    padded = {keys.ATTENTION_MASK: real.astype(np.int32)}
    for key in (arrays.keys() & _PER_TOKEN) - {keys.ATTENTION_MASK}:
        padded[key] = np.full(real.shape, table.KEYS[key].pad or 0, arrays[key].dtype)
        padded[key][real] = np.concatenate([padded[key][:0, 0], *(each[key] for each in answers)])
    return Collated(batch.owner, {key: tf.constant(value) for key, value in padded.items()})
