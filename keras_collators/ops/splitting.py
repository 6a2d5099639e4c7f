"""Cuts documents into parts that fit a row, so that each target is trained in exactly one."""

from collections.abc import Callable
from typing import NamedTuple

import tensorflow as tf

from keras_collators.ops import compilation, rows
from keras_collators.ops.image_spans import ImageSpans
from keras_collators.ops.prompts import Prompts

# Finding the targets takes a pass over all tokens, so it waits until a plan needs them.
FindPrompts = Callable[[], Prompts]


class Parts(NamedTuple):
    """Runs of the flat values, in order. Some are empty, and each document's last is not full.

    Attributes:
        context: How many tokens at a part's start are there only to be read.
        last: The index of each document's last part.
    """

    source: tf.Tensor
    length: tf.Tensor
    context: tf.Tensor
    last: tf.Tensor


def context_length(capacity: int) -> int:
    """A quarter of a row, and at least the one token that predicts the first target."""
    return min(max(capacity // 4, 1), capacity - 1)


def split(
    splits: tf.Tensor, capacity: int, most_tokens: rows.Size, find: FindPrompts | None
) -> Parts:
    """Plain text is cut at each multiple of `capacity`. Parts with a prompt overlap:

    target  0 0 1 1 1 0 0 0 0 0 1 1    capacity 4
    parts   0 0 1 1
                  c 1 0 0
                              c 1 1    c is context
    """

    def plain() -> Parts:
        slots, count = _slots(splits, capacity, most_tokens)
        document, part = rows.locate(slots, count)
        source = tf.gather(splits, document) + part * capacity
        end = tf.gather(tf.concat([splits[1:], [0]], 0), document)
        length = tf.clip_by_value(end - source, 0, capacity)
        return Parts(source, length, tf.zeros_like(length), slots[1:] - 1)

    if find is None:
        return plain()
    return rows.unless(
        lambda: tf.reduce_all(splits[1:] - splits[:-1] <= capacity),
        plain,
        lambda: _overlapping(splits, capacity, most_tokens, find()),
    )


def _slots(splits: tf.Tensor, stride: int, most_tokens: rows.Size) -> tuple[tf.Tensor, rows.Size]:
    """Room for each document's parts, if each full one brings `stride` new tokens."""
    slots = rows.running_total((splits[1:] - splits[:-1]) // stride + 1)
    return slots, most_tokens // stride + rows.size(splits, 0) - 1


def _overlapping(
    splits: tf.Tensor, capacity: int, most_tokens: rows.Size, prompts: Prompts
) -> Parts:
    """Takes one part off every overlong document at a time, since each begins after the last."""
    context, ends = context_length(capacity), splits[1:]
    slots, count = _slots(splits, capacity - context, most_tokens)
    documents, overlong = tf.range(rows.size(ends, 0)), ends - splits[:-1] > capacity
    around = prompts.images and _AroundImages(prompts, prompts.images, capacity)
    if prompts.images:
        # An image may shorten the part before it, and lengthen the context of the one after.
        extra = 2 * tf.gather(prompts.images.earlier, splits)
        slots, count = slots + extra, count + (most_tokens if compilation.in_xla() else extra[-1])

    def put(parts: tf.Tensor, slot: tf.Tensor, *fields: tf.Tensor) -> tf.Tensor:
        return parts + tf.math.unsorted_segment_sum(tf.stack(fields, 1), slot, count)

    def take(slot: tf.Tensor, start: tf.Tensor, repeated: tf.Tensor, parts: tf.Tensor) -> tuple:
        cut = tf.minimum(start + capacity, ends)
        full = tf.equal(cut - start, capacity)
        cut = around.cut(cut, start + repeated) if around else cut
        useless = overlong & prompts.prompted & (prompts.next_target(start + repeated) >= cut)
        parts = put(parts, tf.where(full & ~useless, slot, -1), start, cut - start, repeated)
        following = prompts.resume(cut, documents, context)
        following = around.resume(*following) if around else following
        start, repeated = (
            tf.where(full, *pair) for pair in zip(following, (start, repeated), strict=True)
        )
        return slot + 1, start, repeated, parts

    state = (slots[:-1], splits[:-1], tf.zeros_like(ends), tf.zeros([count, 3], tf.int32))
    _, start, repeated, parts = tf.while_loop(
        lambda _, start, *rest: tf.reduce_any(ends - start >= capacity),
        take,
        state,
        shape_invariants=tuple(part.shape for part in state),
    )
    last = slots[1:] - 1
    source, length, repeated = tf.unstack(put(parts, last, start, ends - start, repeated), 3, 1)
    return Parts(source, length, repeated, last)


class _AroundImages:
    """Moves cuts off the images, and trains each target in a part that has the latest images.

    Those are the last before it, and the others of the same question.

    target  0 1 0 0 0 0 0 1    capacity 6, context 1
    image       [ i i ]
    parts   0 1 [ i i ]
                c c c c c 1
    """

    def __init__(self, prompts: Prompts, images: ImageSpans, capacity: int) -> None:
        self._prompts, self._capacity = prompts, capacity
        self._before, self._after = images.cuts()
        self._following, self._preceding = images.following(), images.preceding()

    def cut(self, reach: tf.Tensor, first_new: tf.Tensor) -> tf.Tensor:
        """Where `longest_question` doesn't fit, this still makes progress, for XLA's sake."""
        cut = tf.gather(self._before, reach)
        return tf.where(cut > first_new, cut, reach)

    def resume(self, start: tf.Tensor, repeated: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        prompts, first = self._prompts, start + repeated
        latest = tf.gather(self._preceding, first)
        latest = tf.where(latest >= prompts.starts, latest, first)
        since = tf.maximum(prompts.after_last_target(latest), prompts.starts)
        own = tf.gather(self._before, tf.minimum(tf.gather(self._following, since), first))
        end = tf.gather(self._after, tf.minimum(first + 1, prompts.ends))
        earliest = tf.gather(self._after, tf.maximum(end - self._capacity, 0))
        moved = tf.clip_by_value(tf.minimum(tf.gather(self._after, start), own), earliest, first)
        moved = tf.where(repeated > 0, tf.minimum(moved, first), start)
        return moved, first - moved


def longest_question(prompts: Prompts, images: ImageSpans) -> tf.Tensor:
    """The most tokens from the start of an image to the last target for which it is a latest one."""
    index = tf.range(rows.size(images.opens, 0))
    before, after = images.cuts()
    document, _ = rows.locate(tf.concat([[0], prompts.ends], 0), rows.size(index, 0))
    end, target = tf.gather(tf.pad(prompts.ends, [[0, 1]]), document), prompts.next_target(index)
    last = prompts.after_last_target(tf.minimum(tf.gather(images.following(), target), end))
    lengths = tf.gather(after, last) - before[:-1]
    return rows.largest(tf.where(images.opens & (target < end), lengths, 0))


def question_too_long(owner: str, capacity: int) -> str:
    """The error for a `longest_question` that doesn't fit, with a hole for its length."""
    return (
        f"{owner} has max_length={capacity}, and an image with the replies to it has {{}} "
        "tokens. No split keeps them together, so an answer would be trained without its image. "
        'Raise it, or set `overlong` to "truncate" or "drop".'
    )
