"""What the layers share that cut or join next-token documents."""

import tensorflow as tf

from keras_collators.features.batch import Batch
from keras_collators.features.reader import Reader
from keras_collators.features.roles import Reading
from keras_collators.ops import checks, prompts, rows
from keras_collators.ops.padding import Layout


def are_next_token(batch: Batch) -> bool:
    """Whether a token's label, given or still to be made, is predicted from the token before."""
    if batch.role("labels") != "token":
        return True
    given = batch.get("labels")
    plain = given is None or (given.dtype.is_integer and given.shape.rank == 2)
    return plain and not batch.readings["labels"].aligned


def labels_before_cut(batch: Batch, layout: Layout, bos_id: int | None) -> rows.Rows:
    """Labels without the answers that a cut on the left will leave with no prompt."""
    cuts_left = layout.max_length and layout.truncation_side == "left"
    if not (cuts_left and prompts.are_marked(batch.tokens) and are_next_token(batch)):
        return {}
    if batch.role("labels") not in (None, "token"):
        return {}
    return {"labels": prompts.labels_after_left_cut(batch.tokens, layout.max_length, bos_id)}


def spread(batch: Batch, name: str, reader: Reader) -> None:
    """Puts a feature with one value for each document on that document's tokens."""
    values, ids = reader.dense(name, batch[name]), batch["input_ids"]
    count, expected = rows.size(values, 0), rows.size(ids.row_splits, 0) - 1
    message = f"{reader.owner}: `{name}` has {{}} values for {{}} documents. Give one for each."
    with tf.control_dependencies(
        checks.require(tf.equal(count, expected), message, count, expected)
    ):
        batch.put(name, rows.spread(tf.identity(values), ids), Reading("token"))
