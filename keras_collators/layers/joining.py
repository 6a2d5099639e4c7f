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
    if not layout.max_length or layout.truncation_side != "left":
        return {}
    per_token = batch.role("labels") in (None, "token")
    if not (per_token and prompts.are_marked(batch.tokens) and are_next_token(batch)):
        return {}
    return {"labels": prompts.labels_after_left_cut(batch.tokens, layout.max_length, bos_id)}


def warn_of_tags(owner: str, batch: Batch) -> None:
    """Labels that no layer has vouched for are taken for next tokens, which tags plainly aren't."""
    if batch.role("labels") == "token" and are_next_token(batch):
        place = tf.zeros([1, 1], tf.int32)
        first, ids = (rows.take(batch[name], place, -1) for name in ("labels", "input_ids"))
        checks.warn(
            tf.reduce_any((first >= 0) & tf.not_equal(first, ids)),
            f"{owner} drops each document's first label, as next-token labels need, but these "
            "`labels` are not the ids. If they are tags, pass separator_id=None.",
        )


def spread(batch: Batch, name: str, reader: Reader) -> None:
    """Puts a feature with one value for each document on that document's tokens."""
    values, ids = reader.dense(name, batch[name]), batch["input_ids"]
    count, expected = rows.size(values, 0), rows.size(ids.row_splits, 0) - 1
    message = f"{reader.owner}: `{name}` has {{}} values for {{}} documents. Give one for each."
    with tf.control_dependencies(
        checks.require(tf.equal(count, expected), message, count, expected)
    ):
        batch.put(name, rows.spread(tf.identity(values), ids), Reading("token"))
