"""Documents whose targets answer a prompt. A cut must leave each target some of its context."""

from collections.abc import Mapping

import tensorflow as tf

from keras_collators.keys import ATTENTION_MASK, INPUT_IDS, LABELS, LOSS_WEIGHTS
from keras_collators.ops import image_spans, labels, rows

# The features that say which tokens are trained on.
MARK_KEYS = (LABELS, *labels.COMPLETION_KEYS, LOSS_WEIGHTS)


def are_marked(tokens: Mapping[str, tf.RaggedTensor]) -> bool:
    return any(name in tokens for name in MARK_KEYS)


def without_context(tokens: Mapping[str, tf.Tensor], context: tf.Tensor) -> dict[str, tf.Tensor]:
    """The marks among the `tokens`, with no target where `context` is set."""
    return {
        name: labels.only(~context, feature, labels.IGNORED if name == LABELS else 0)
        for name, feature in tokens.items()
        if name in MARK_KEYS
    }


class Prompts:
    """Where the targets are in a batch of documents. All indexes count through the flat values.

    Attributes:
        prompted: Flags the documents that have a prompt. The others are plain text.
        images: Their spans, if the documents have a `vision_mask`.
    """

    def __init__(
        self, tokens: Mapping[str, tf.RaggedTensor], bos_id: int | None, by_first_token: bool = True
    ) -> None:
        """With `by_first_token`, a first token that is no target and no BOS is a prompt too."""
        ids = tokens[INPUT_IDS]
        splits, total = rows.splits(ids), rows.size(ids.values, 0)
        self.starts, self.ends = splits[:-1], splits[1:]
        self.images = image_spans.ImageSpans.of(tokens)
        target = _targets(tokens)
        self._before = rows.running_total(target)
        numbers = tf.where(target, self._before[:-1], -1)
        from_end = tf.math.unsorted_segment_sum(tf.range(total) - total, numbers, total + 1)
        self._targets = from_end + total  # Each target's index, and after the last one `total`.

        second = tf.minimum(self.starts + 1, self.ends)
        later = tf.gather(self._before, self.ends) - tf.gather(self._before, second)
        self.prompted = later < self.ends - second
        if by_first_token:
            opens = ~target & tf.not_equal(ids.values, -1 if bos_id is None else bos_id)
            self.prompted |= rows.gather(opens, self.starts, self.starts < self.ends, False)

    def next_target(self, index: tf.Tensor) -> tf.Tensor:
        """The first target from `index` on, in whichever document."""
        return tf.gather(self._targets, tf.gather(self._before, index))

    def after_last_target(self, index: tf.Tensor) -> tf.Tensor:
        """The index after the last target before `index`, in whichever document, or else 0."""
        count = tf.gather(self._before, index)
        return rows.gather(self._targets, count - 1, count > 0, -1) + 1

    def resume(
        self, cut: tf.Tensor, document: tf.Tensor, context: int
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """Where the part after a `cut` in a document begins, and how much of it is only context.

        target  0 0 1 | 1 0 0 0 1    context 2
        part      0 1   1 0 0 0 1
        """
        start, end = tf.gather(self.starts, document), tf.gather(self.ends, document)
        prompted = tf.gather(self.prompted, document)
        first = tf.where(prompted, tf.minimum(self.next_target(cut), end), cut)
        repeated = tf.where(prompted & (first < end), tf.minimum(first - start, context), 0)
        return first - repeated, repeated


def labels_after_left_cut(
    tokens: Mapping[str, tf.RaggedTensor], limit: int, bos_id: int | None
) -> tf.RaggedTensor:
    """Next-token labels for rows that are about to lose all but their last `limit` tokens.

    An answer that keeps no token of its prompt has no targets, since it would teach a model to
    answer nothing. Nor has one that loses an image of the last question that has any.

    target   0 0 1 | 1 0 1
    result   0 0 1 | 0 0 1
    """
    ids, splits = tokens[INPUT_IDS], rows.splits(tokens[INPUT_IDS])
    prompt = ~_targets(tokens)
    kept = image_spans.limits(tokens, limit, "left")
    first_kept = rows.spread(tf.maximum(splits[:-1], splits[1:] - kept), ids).values
    row_start = rows.spread(splits[:-1], ids).values
    needed = rows.latest(prompt)
    lost = (needed >= row_start) & (needed < first_kept)
    # Nothing predicts a text's first token, so plain text's labels often leave it out. Taking that
    # for a prompt would cost the text all its targets here.
    has_mask = any(name in tokens for name in labels.COMPLETION_KEYS)
    lost &= rows.spread(Prompts(tokens, bos_id, has_mask).prompted, ids).values
    if images := image_spans.ImageSpans.of(tokens):
        latest = images.preceding()[:-1]
        since = Prompts(tokens, bos_id).after_last_target(tf.maximum(latest, 0))
        earliest = tf.gather(images.following(), tf.maximum(since, row_start))
        lost |= (latest >= row_start) & (earliest < first_kept)
    return ids.with_values(labels.only(~lost, tokens.get(LABELS, ids).values))


def _targets(tokens: Mapping[str, tf.RaggedTensor]) -> tf.Tensor:
    flat = {name: feature.values for name, feature in tokens.items()}
    target = labels.causal(flat, None) >= 0
    for name in (LOSS_WEIGHTS, ATTENTION_MASK):
        if name in flat and flat[name].shape.rank == 1:
            target &= tf.cast(flat[name], tf.bool)
    return target
