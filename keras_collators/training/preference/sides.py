"""Finds the answers in a collator's batch, and makes the `y` that `channels` describes."""

import tensorflow as tf

from keras_collators.features import documents
from keras_collators.keys import (
    ADVANTAGES,
    ATTENTION_MASK,
    BRANCH_IDS,
    COMPLETION_MASK,
    INPUT_IDS,
    KL_MASK,
    LABEL,
    MARGIN,
    OLD_PER_TOKEN_LOGPS,
    REF_CHOSEN_LOGPS,
    REF_KL_LOGPS,
    REF_LOGPS,
    REF_PER_TOKEN_LOGPS,
    REF_REJECTED_LOGPS,
)
from keras_collators.ops import branches, rows
from keras_collators.ops.checks import require
from keras_collators.training.batches import Batch, Collated
from keras_collators.training.preference import channels
from keras_collators.training.targets import Target, shift_left
from keras_collators.training.tasks import OF_ANSWERS, PREFERENCE, REWARD, ROLLOUTS, UNPAIRED

# The reference's totals of a pair's first and second answer.
REFERENCE_KEYS = {
    PREFERENCE: (REF_CHOSEN_LOGPS, REF_REJECTED_LOGPS),
    UNPAIRED: (REF_LOGPS, REF_KL_LOGPS),
}
_PER_TOKEN = {OLD_PER_TOKEN_LOGPS: channels.OLD, REF_PER_TOKEN_LOGPS: channels.REFERENCE}
# What goes into `y`, and so not into `x`.
SPENT = {
    PREFERENCE: REFERENCE_KEYS[PREFERENCE],
    UNPAIRED: (*REFERENCE_KEYS[UNPAIRED], LABEL, KL_MASK),
    REWARD: (MARGIN,),
    ROLLOUTS: (ADVANTAGES, *_PER_TOKEN),
}
_MAKERS = {
    PREFERENCE: "PreferenceCollator",
    REWARD: "PreferenceCollator",
    UNPAIRED: "UnpairedPreferenceCollator",
    ROLLOUTS: "RolloutCollator",
}


def marked_task(batch: Batch) -> str | None:
    """The task that a batch's keys tell. Pairs in two rows have no key of their own."""
    marks = ((ADVANTAGES, ROLLOUTS), (KL_MASK, UNPAIRED), (BRANCH_IDS, PREFERENCE))
    return next((task for key, task in marks if key in batch), None)


def check_kind(batch: Collated, task: str) -> None:
    """Refuses another objective's batch, whose bad answers would be taught as good ones."""
    own = marked_task(batch.batch)
    if own and _MAKERS[own] != _MAKERS.get(task):
        raise ValueError(
            f"{batch.owner} with task={task!r} got a {_MAKERS[own]}'s batch. Use task={own!r}, "
            "and that task's loss. FitFormat.for_model finds the task of a compiled model."
        )
    if own is None and task in (UNPAIRED, ROLLOUTS):
        raise ValueError(
            f"{batch.owner} with task={task!r} needs a {_MAKERS[task]}'s batch, and got "
            f"{sorted(batch.batch)}."
        )
    if own is None and task in OF_ANSWERS and documents.are_marked(batch.batch):
        raise ValueError(
            f"{batch.owner} with task={task!r} got packed rows, in which a pair's answers have "
            "lost each other. To pack pairs, give PreferenceCollator share_prompt=True."
        )


def count(owner: str, height: tf.Tensor | int) -> tf.Tensor | int:
    """The pairs in a batch of `height` rows, with an answer in each."""
    require(
        height % 2 == 0,
        f"{owner} needs chosen rows and as many rejected ones, and got {{}} rows. Pass a "
        "PreferenceCollator's batch.",
        height,
    )
    return height // 2


def check_prompts(batch: Collated, task: str) -> None:
    """Refuses rows that are no pairs: the halves of a batch of pairs have the same prompts."""
    if INPUT_IDS not in batch or marked_task(batch.batch):
        return
    ids = tf.cast(batch.dense(INPUT_IDS), tf.int32)
    in_prompt = _real(batch) & (rows.count_so_far(_in_answer(batch)) == 0)
    # Left padding moves the two prompts apart, so both go to the start of their rows.
    places = tf.where(in_prompt, rows.count_so_far(in_prompt) - 1, -1)
    prompts = rows.scatter(ids + 1, places, rows.size(ids, 1))
    size = count(batch.owner, rows.size(ids, 0))
    alike = tf.reduce_all(prompts == tf.roll(prompts, size, axis=0))
    # A reward model may judge two whole texts.
    needs_none = tf.equal(size, 0) | (task == REWARD and COMPLETION_MASK in batch)
    require(
        alike & (tf.reduce_any(in_prompt) | needs_none),
        f"{batch.owner} with task={task!r} got rows that are no pairs: row i of each half must "
        "begin with the same prompt. Pass a PreferenceCollator's batch, with its rows in order. "
        "For pairs that have no prompt in common, give FitFormat check_labels=False.",
    )


def slots(batch: Collated) -> tf.Tensor:
    """The number of each cell's document in its row, from 0."""
    numbers = batch.document_ids()
    if numbers is None:
        return tf.zeros_like(batch.dense(batch.labels_key), tf.int32)
    return tf.maximum(rows.count_so_far(branches.starts(_real(batch), numbers)) - 1, 0)


def with_answers(batch: Collated, task: str, target: Target) -> Target:
    """Turns the target of next tokens into that of whole answers."""
    values = _of_rollouts(batch) if task == ROLLOUTS else _of_pairs(batch, task)
    if task != REWARD:  # A reward is read at its token, and a log-probability one before.
        values = {name: _beside_target(value) for name, value in values.items()}
    return Target(channels.stacked(task, {channels.TOKEN: target.labels, **values}), target.weights)


def _beside_target(values: tf.Tensor) -> tf.Tensor:
    """The last column has no target, and keeps its value so that a row's own fills the row."""
    return tf.where(rows.columns(values) + 1 < rows.size(values, 1), shift_left(values), values)


def _of_rollouts(batch: Collated) -> dict[str, tf.Tensor]:
    cells, in_answer = slots(batch), _in_answer(batch)
    numbers = batch.aligned(BRANCH_IDS, cells) if BRANCH_IDS in batch else cells
    slot = rows.count_so_far(branches.starts(in_answer, cells, numbers)) - 1
    scores = {name: batch.aligned(key, cells) for key, name in _PER_TOKEN.items() if key in batch}
    for key in _PER_TOKEN.keys() & batch.batch.keys():
        _check_log_probs(batch, key, batch.dense(batch.labels_key) >= 0)
    advantages = batch.aligned(ADVANTAGES, cells)
    return {channels.SLOT: tf.where(in_answer, slot, -1), channels.ADVANTAGE: advantages, **scores}


def _check_log_probs(batch: Collated, key: str, counted: tf.Tensor) -> None:
    values = tf.cast(batch.dense(key), tf.float32)
    require(
        tf.reduce_all((tf.math.is_finite(values) & (values < 1e-3)) | ~counted),
        f"{batch.owner} got {key!r} that are positive or not finite. Give each sampled token's "
        "natural log-probability, and a `tool_mask` of 0 to the tokens that have none.",
    )


def _of_pairs(batch: Collated, task: str) -> dict[str, tf.Tensor]:
    cells, is_shared = slots(batch), BRANCH_IDS in batch
    height = rows.size(cells, 0)
    size = height if is_shared else count(batch.owner, height)

    def of_pair(key: str) -> tf.Tensor:
        """A pair's value, which packing has put on its tokens, in each of its cells."""
        if batch.dense(key).dtype == tf.string:
            raise TypeError(f"{batch.owner} got {key!r} as text. Convert it to numbers.")
        if is_shared and documents.are_marked(batch.batch):
            return tf.cast(batch.aligned(key, cells, "token"), tf.float32)
        values = tf.cast(batch.aligned(key, tf.zeros([size]), "pair"), tf.float32)
        values = values if is_shared else tf.tile(values, [2])
        return tf.broadcast_to(values[:, tf.newaxis], tf.shape(cells))

    numbers = batch.aligned(BRANCH_IDS, cells) if is_shared else cells
    if is_shared:
        message = f"{batch.owner} with task={task!r} takes two answers for each prompt, not {{}}."
        require(rows.largest(numbers) <= 2, message, rows.largest(numbers))
        values = {channels.IS_FIRST: numbers == 1, channels.SLOT: cells}
    else:
        values = {channels.IS_FIRST: cells + tf.range(height)[:, tf.newaxis] < size}
    keys = REFERENCE_KEYS.get(task, ())
    if any(key in batch for key in keys):
        values[channels.REFERENCE] = tf.where(values[channels.IS_FIRST], *map(of_pair, keys))
        require(
            tf.reduce_all(tf.math.is_finite(values[channels.REFERENCE])),
            f"{batch.owner} got {keys} that are missing or not finite in some rows. Give them for "
            "all, or let kc.add_reference_log_probs compute them.",
        )
    if task == UNPAIRED:
        values[channels.IS_GOOD] = of_pair(LABEL) > 0
    if task == REWARD:
        in_answer = _in_answer(batch) & _real(batch)
        backwards = (each[:, ::-1] for each in (in_answer, cells, numbers))
        values[channels.IS_LAST] = branches.starts(*backwards)[:, ::-1]
        margins = of_pair(MARGIN) if MARGIN in batch else tf.zeros_like(cells, tf.float32)
        require(
            ~tf.reduce_any(tf.math.is_inf(margins)),
            f"{batch.owner} got an infinite 'margin'. Give a number, or 0 for none.",
        )
        # A file's readers give NaN to a row that has no margin.
        values[channels.LEAST_MARGIN] = tf.where(tf.math.is_nan(margins), 0.0, margins)
    return values


def _real(batch: Collated) -> tf.Tensor:
    marks = batch.dense(ATTENTION_MASK) if ATTENTION_MASK in batch else batch.document_ids()
    labels = batch.dense(batch.labels_key)
    return tf.ones_like(labels, tf.bool) if marks is None else tf.cast(marks, tf.bool)


def _in_answer(batch: Collated) -> tf.Tensor:
    return tf.cast(batch.batch.get(COMPLETION_MASK, batch.dense(batch.labels_key) >= 0), tf.bool)
