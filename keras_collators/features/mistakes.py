"""Batches that a layer would read otherwise than their maker meant. Each is refused."""

import re
from collections.abc import Collection

import tensorflow as tf

from keras_collators import keys
from keras_collators.features import alignment, table
from keras_collators.features.batch import Batch
from keras_collators.features.reader import Reader
from keras_collators.keys import RESPONSE_MASK
from keras_collators.ops import checks, labels, prompts, rows

# What other libraries call a feature, by our name for it. They differ too much in their details,
# such as whether a mask is shifted, for a layer to read them as ours.
_OTHER_NAMES = {
    keys.LOSS_WEIGHTS: r"(sample|token|loss|label)_weights?|loss_scales?|weights",
    keys.LABELS: "shift_labels",
    keys.DECODER_ATTENTION_MASK: "labels?_attention_mask",
    keys.DOCUMENT_IDS: r"\w+_segmentation|decoder_segment_ids|doc_ids|sequence_id",
    keys.POSITION_IDS: "input_pos",
    keys.SEQ_LENGTHS: "(packed_)?seq_lens|doc_lens",
    keys.CU_SEQ_LENS_Q: "cu_seq_?lens|seq_start_ids?",
    keys.COMPLETION_MASK: r"(\w+_)?masks?",
}
_PROMPT_LENGTHS = r"(prompt|source|prefix)_len(gth)?s?|answer_start_idx"
# Masks whose meaning is known, with any prefix. KerasHub's `response_mask` is one on the loss.
_KNOWN_MASKS = tuple(
    f"_{n}" for n in (*table.KEYS, "text_mask") if "_mask" in n and n != RESPONSE_MASK
)

SHIFTED = (
    "For labels that are shifted already, use PaddingCollator or separator_id=None, and give "
    "FitFormat the task 'token_classification', which shifts nothing."
)


def our_name(name: str) -> str | None:
    """Our name for a feature that seems meant to change the loss, and that no layer reads."""
    if name in _OTHER_NAMES or (f"_{name}".endswith(_KNOWN_MASKS) and not name.startswith("label")):
        return None
    return next(
        (own for own, other in _OTHER_NAMES.items() if re.fullmatch(other, name, re.I)), None
    )


def refuse_unread(owner: str, names: Collection[str], but: Collection[str] = ()) -> None:
    """Refuses other libraries' names, `but` those for some features of ours."""
    for name in sorted(names):
        if (own := our_name(name)) and own not in but:
            fix = f"Call it `{own}` before the collator, if that is what it is."
            if own == keys.COMPLETION_MASK:
                fix += " That has 1 at the tokens to train on, so invert a mask of the prompt."
            raise _unread(
                owner, name, f"Call it `labels`. {SHIFTED}" if own == keys.LABELS else fix
            )


def _unread(owner: str, name: str, fix: str) -> ValueError:
    return ValueError(
        f"{owner} does not read `{name}`, so it would have no effect on the loss. {fix} If your "
        f'own code uses it, give its role: features={{"{name}": "token"}}, or "example".'
    )


def check_labels(reader: Reader, batch: Batch, key: str) -> None:
    """Refuses undeclared labels that plainly aren't what their name `key` says."""
    if batch[keys.LABELS].shape.rank != 2 or batch[keys.LABELS].dtype == tf.string:
        return
    given, ids = (rows.as_ragged(batch[name]) for name in (keys.LABELS, keys.INPUT_IDS))
    if batch.role(keys.LABELS) == "token" and keys.ATTENTION_MASK in batch:
        filler = (given.values <= 0) | tf.equal(given.values, tf.cast(ids.values, given.dtype))
        checks.require(
            tf.reduce_all(filler | reader.cells(batch.tokens).values),
            f"{reader.owner} takes `{key}` for a label for each token, but it has labels under the "
            f'padding. Pass features={{"{key}": "token"}} to ignore those, "target" for a '
            'sequence of its own length, or "example" for a vector.',
        )
    elif batch.role(keys.LABELS) == "example":
        lengths, values = rows.lengths(given), tf.cast(given.values, tf.float32)
        # Vectors have one length, and don't ignore some of their own values.
        ignored = tf.equal(values, labels.IGNORED)
        are_vectors = tf.reduce_all(tf.equal(lengths, rows.largest(lengths)))
        changes = tf.not_equal(ignored, rows.previous(ignored, False)) & ~rows.firsts(given)
        are_vectors &= ~tf.reduce_any(changes)
        checks.require(
            are_vectors | ~alignment.same(lengths, rows.lengths(ids)),
            f"{reader.owner} takes `{key}` for one vector per example, but its rows are as long as "
            f'those of the ids. Pass features={{"{key}": "token"}}, or "example". Next-token '
            "labels must be integers.",
        )


def check_masks(owner: str, batch: Batch) -> None:
    """Refuses masks that hold more than flags, and a prompt that only its length marks."""
    if not batch.keys() & {keys.LABELS, *table.COMPLETION_KEYS}:
        for name in sorted(batch.keys() - batch.declared.keys()):
            if re.fullmatch(_PROMPT_LENGTHS, name, re.I):
                raise _unread(owner, name, "Make a `completion_mask` of it, with 1 at the answer.")
    for name in sorted(batch.tokens.keys() & {keys.ATTENTION_MASK, *table.COMPLETION_KEYS}):
        values = getattr(batch[name], "values", batch[name])
        fix = "Give weights as `loss_weights`, and -100 in `labels`."
        if name == keys.ATTENTION_MASK:
            fix = "If it numbers the documents of a row, call it `document_ids`."
        checks.require(
            tf.reduce_all(tf.equal(values, values * values)),
            f"{owner}: `{name}` may hold only 0 and 1. {fix}",
        )


def check_padding(owner: str, batch: Batch, pad_id: int | None, is_eos: bool, side: str) -> None:
    """Refuses a run of pad ids at either end of a row that would be trained on.

    Only in a dense array with no mask is such a run taken for padding, and not if the pad id is
    EOS too. That run must be longer, since empty documents in a stream leave short ones.
    """
    ids, has_mask = batch[keys.INPUT_IDS], keys.ATTENTION_MASK in batch
    is_ragged = isinstance(ids, tf.RaggedTensor)
    if pad_id is None or batch.role(keys.LABELS) not in (None, "token"):
        return
    if has_mask and (is_eos or not is_ragged):
        return
    run = 4 if is_eos else 2
    # The cells before each row's end and after its start, as indexes into values padded by `run`.
    ends = {"right": list(range(run)), "left": list(range(run, 2 * run))}
    cells = [at for name, at in ends.items() if is_ragged or is_eos or name != side]
    index = tf.reshape(rows.as_ragged(ids).row_splits, [-1, 1, 1]) + cells

    def at_ends(feature: rows.Feature) -> tf.Tensor:
        values = rows.as_ragged(feature).values
        values = values if values.dtype == ids.dtype else tf.cast(values, tf.float32)
        return tf.gather(tf.pad(values, [[run, run]], constant_values=-1), index)

    padded = tf.equal(at_ends(ids), pad_id)
    if not (is_ragged or is_eos):  # An empty row is all padding.
        filled = tf.reduce_any(tf.not_equal(ids, pad_id), axis=1)
        padded &= tf.pad(filled, [[0, 1] if side == "right" else [1, 0]])[:, None, None]
    for name in sorted(batch.tokens.keys() & {*prompts.MARK_KEYS, keys.ATTENTION_MASK}):
        if batch[name].shape.rank == 2:
            values = at_ends(batch[name])
            padded &= tf.equal(values, pad_id) if name == keys.LABELS else tf.not_equal(values, 0)
    checks.require(
        ~tf.reduce_any(tf.reduce_all(padded, axis=2)),
        f"{owner} got a run of the pad id {pad_id} at an end of a row, and would train on it. "
        "Leave the rows unpadded, or add their `attention_mask`, with 0 at the padding. If that id "
        "is an ordinary token, give the tokenizer another pad token.",
    )
