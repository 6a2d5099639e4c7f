"""What the layers share that cut or join next-token documents."""

import tensorflow as tf

from keras_collators.features import mistakes
from keras_collators.features.batch import Batch
from keras_collators.features.reader import Reader
from keras_collators.keys import INPUT_IDS, LABELS, VISION_MASK
from keras_collators.layers.padder import Padder
from keras_collators.migrations.iterator_checkpoints import keep_map_sequential
from keras_collators.ops import checks, dropping, prompts, rows, splitting
from keras_collators.ops.image_spans import ImageSpans
from keras_collators.ops.padding import Layout
from keras_collators.ops.splitting import FindPrompts

OVERLONG = ("split", "truncate", "drop", "error")


def are_next_token(batch: Batch) -> bool:
    """Whether a token's label, given or still to be made, is predicted from the token before."""
    if batch.role(LABELS) != "token":
        return True
    given = batch.get(LABELS)
    plain = given is None or (given.dtype.is_integer and given.shape.rank == 2)
    return plain and batch.next_token_labels is not False


def labels_before_cut(batch: Batch, layout: Layout, bos_id: int | None) -> rows.Rows:
    """Labels without the answers that a cut on the left will leave with no prompt."""
    per_token = batch.role(LABELS) in (None, "token")
    if not (layout.max_length and layout.cuts_left):
        return {}
    if not (per_token and prompts.are_marked(batch.tokens) and are_next_token(batch)):
        return {}
    return {LABELS: prompts.labels_after_left_cut(batch.tokens, layout.max_length, bos_id)}


def limited(
    ragged: rows.Rows,
    padder: Padder,
    overlong: str,
    shifted: bool,
    bos_id: int | None,
    max_images: int | None = None,
) -> rows.Rows:
    """The token features, once `overlong` has dealt with the long rows that it doesn't split."""
    layout, limit = padder.layout, padder.layout.max_length
    if limit is None:
        return ragged
    lengths = rows.lengths(ragged[INPUT_IDS])
    if overlong == "drop":
        fits = lengths <= limit
        if max_images and (images := ImageSpans.of(ragged)):
            fits &= images.counts() <= max_images
        return dropping.keep(ragged, rows.spread(fits, ragged[INPUT_IDS]).values)
    padder.refuse_cuts(lengths)
    padder.refuse_cut_answers(ragged, lengths)
    if overlong == "error":
        message = (
            f"{padder.reader.owner} has max_length={limit}, and a document has {{}} tokens. Raise "
            'it, or set `overlong` to "split", "truncate" or "drop".'
        )
        checks.require(rows.largest(lengths) <= limit, message, rows.largest(lengths))
    if overlong == "split" and shifted and (images := ImageSpans.of(ragged)):
        needed = splitting.longest_question(prompts.Prompts(ragged, bos_id), images)
        checks.require(
            needed <= limit, splitting.question_too_long(padder.reader.owner, limit), needed
        )
    if overlong != "truncate":
        return ragged
    if shifted and layout.cuts_left and prompts.are_marked(ragged):
        ragged = {**ragged, LABELS: prompts.labels_after_left_cut(ragged, limit, bos_id)}
    return padder.cut(padder.recounted(ragged), limit)


def prompt_finder(tokens: rows.Rows, shifted: bool, bos_id: int | None) -> FindPrompts | None:
    """None if no document can have a prompt."""
    marked = shifted and (prompts.are_marked(tokens) or VISION_MASK in tokens)
    return (lambda: prompts.Prompts(tokens, bos_id)) if marked else None


def require_next_token(owner: str, batch: Batch, cuts: bool | tf.Tensor) -> None:
    """Refuses labels that no layer has vouched for and that are not the ids, if it would matter.

    It does if a document's first token has a label, or if the layer `cuts` a document.
    """
    if batch.role(LABELS) != "token" or batch.next_token_labels is not None:
        return
    keep_map_sequential()
    given, ids = batch[LABELS], batch[INPUT_IDS]
    matters = tf.reduce_any(rows.take(given, tf.zeros([1, 1], tf.int32), -1) >= 0) | cuts
    used = tf.range(rows.size(ids.values, 0)) < rows.splits(ids)[-1]
    are_ids = tf.reduce_all((given.values < 0) | tf.equal(given.values, ids.values) | ~used)
    checks.require(
        are_ids | ~matters,
        f"{owner} takes `labels` for next-token labels, which lose each document's first, but "
        "these are not the ids. If they are tags or masked tokens, pass separator_id=None. "
        + mistakes.SHIFTED,
    )


def spread(batch: Batch, name: str, reader: Reader) -> None:
    """Puts a feature with one value for each document on that document's tokens."""
    values, ids = reader.dense(name, batch[name]), batch[INPUT_IDS]
    count, expected = rows.size(values, 0), rows.size(ids.row_splits, 0) - 1
    message = f"{reader.owner}: `{name}` has {{}} values for {{}} documents. Give one for each."
    with tf.control_dependencies(
        checks.require(tf.equal(count, expected), message, count, expected)
    ):
        batch.put(name, rows.spread(tf.identity(values), ids), "token")
