"""Answers that a cut parts from their prompt. Training on one teaches a model to answer nothing."""

from collections.abc import Mapping

import tensorflow as tf

from keras_collators.ops import labels, rows


def are_marked(tokens: Mapping[str, tf.RaggedTensor]) -> bool:
    return any(name in tokens for name in ("labels", *labels.COMPLETION_KEYS))


def orphans(
    tokens: Mapping[str, tf.RaggedTensor], cuts: tf.Tensor, bos_id: int | None
) -> tf.Tensor:
    """Flags the targets whose prompt lies before the last of the `cuts`, which are flat indexes.

    A prompt is the run of tokens without loss before an answer.

    target   0 0 1 | 1 0 1
    result   0 0 0 | 1 0 0
    """
    ids, total = tokens["input_ids"], rows.size(tokens["input_ids"].values, 0)
    flat = {name: feature.values for name, feature in tokens.items()}
    target = tf.not_equal(labels.causal(flat, None), labels.IGNORED)
    first = rows.firsts(ids)
    row_start, prompt = rows.latest(first), ~target
    # Nothing predicts a text's first token, so plain text often leaves it out of the loss.
    alone = first & prompt & ~tf.concat([prompt[1:], [False]], 0)
    if not any(name in tokens for name in labels.COMPLETION_KEYS):
        prompt &= tf.gather(prompt & ~alone, tf.maximum(row_start, 0))
    elif bos_id is not None:
        prompt &= ~(alone & tf.equal(ids.values, bos_id))
    needed = rows.latest(prompt)
    return target & (needed >= row_start) & (needed < rows.latest(rows.flagged(cuts, total)))


def labels_after_left_cut(
    tokens: Mapping[str, tf.RaggedTensor], limit: int, bos_id: int | None
) -> tf.RaggedTensor:
    """Next-token labels for rows that are about to lose all but their last `limit` tokens."""
    ids, splits = tokens["input_ids"], rows.splits(tokens["input_ids"])
    lost = orphans(tokens, tf.maximum(splits[:-1], splits[1:] - limit), bos_id)
    return ids.with_values(labels.only(~lost, tokens.get("labels", ids).values))
