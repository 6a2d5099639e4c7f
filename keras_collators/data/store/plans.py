"""What the ways of packing a store share. A plan gives any of its rows without the others."""

from typing import NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from keras_collators.data.store.contents import Contents
from keras_collators.keys import INPUT_IDS
from keras_collators.ops.splitting import context_length


class RowPieces(NamedTuple):
    """The runs of tokens in some rows, in order.

    Attributes:
        row: Which of the rows that were asked for.
        source: The first token's place in the flat ids.
        context: How many tokens at the start are there only to be read.
    """

    row: tf.Tensor
    example: tf.Tensor
    source: tf.Tensor
    length: tf.Tensor
    context: tf.Tensor


class Plan(Protocol):
    """Attributes:
    num_tokens: The cells of all rows that are not padding.
    """

    num_rows: int
    num_tokens: int

    def pieces(self, rows: tf.Tensor, keys: tf.Tensor | None) -> RowPieces:
        """A plan may use each row's key, that of its epoch, to vary what shares a row."""


def kept_lengths(lengths: np.ndarray | tf.Tensor, capacity: int, overlong: str) -> np.ndarray:
    """What `overlong` leaves of each document, on the host or in a graph."""
    where = tf.where if tf.is_tensor(lengths) else np.where
    left = {"truncate": capacity, "drop": 0}.get(overlong)
    return lengths if left is None else where(lengths > capacity, np.int64(left), lengths)


class TargetRuns:
    """`ops.prompts.Prompts` for a whole store: it reads runs of targets, and never the tokens."""

    def __init__(self, contents: Contents, capacity: int) -> None:
        assert contents.runs is not None
        self._ids = contents.features[INPUT_IDS].values.host
        self._starts, self._ends = (np.append(side, len(self._ids) + 1) for side in contents.runs.T)
        self._bos_id = contents.facts["tokenizer"]["bos_token_id"]
        self._context = context_length(capacity)

    def next_target(self, places: np.ndarray) -> np.ndarray:
        """The first target from each place on, in whichever document."""
        return np.maximum(self._starts[self._ends.searchsorted(places, "right")], places)

    def after_last_target(self, places: np.ndarray) -> np.ndarray:
        """The place after the last target before each, in whichever document, or else 0."""
        run = self._starts.searchsorted(places) - 1
        return np.where(run < 0, 0, np.minimum(self._ends[run], places))

    def have_prompts(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        """Whether a token of the document is no target, other than a BOS that opens it."""
        starts = starts + (self._ids.take(starts, mode="clip") == self._bos_id)
        run = self._ends.searchsorted(starts, "right")
        return (starts < ends) & ((self._starts[run] > starts) | (self._ends[run] < ends))

    def resume(
        self, cuts: np.ndarray, starts: np.ndarray, ends: np.ndarray, prompted: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Where the part after each cut begins, and how much of it is only context."""
        first = cuts + prompted * (np.minimum(self.next_target(cuts), ends) - cuts)
        repeated = (prompted & (first < ends)) * np.minimum(first - starts, self._context)
        return first - repeated, repeated


class StoredImages:
    """`ops.image_spans.ImageSpans` for a whole store, with the rules of `ops.splitting`."""

    def __init__(self, contents: Contents, targets: TargetRuns, capacity: int) -> None:
        assert contents.image_spans is not None
        beyond = len(contents.features[INPUT_IDS].values) + 1
        self._starts, self._ends = (np.append(own.host, beyond) for own in contents.image_spans)
        self._targets, self._capacity = targets, capacity

    def count(self, starts: np.ndarray, ends: np.ndarray) -> np.ndarray:
        return self._starts.searchsorted(ends) - self._starts.searchsorted(starts)

    def before(self, cuts: np.ndarray) -> np.ndarray:
        """Each cut, or the start of the image that it would part."""
        return np.minimum(cuts, self._starts[self._ends.searchsorted(cuts, "right")])

    def after(self, cuts: np.ndarray) -> np.ndarray:
        image = self._ends.searchsorted(cuts, "right")
        return np.where(self._starts[image] < cuts, self._ends[image], cuts)

    def resume(
        self, starts: np.ndarray, contexts: np.ndarray, begins: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Moves each part's start off an image, and before those of its first target's question."""
        first = starts + contexts
        latest = self._starts[self._starts.searchsorted(first) - 1]
        latest = np.where((begins <= latest) & (latest < first), latest, first)
        since = np.maximum(self._targets.after_last_target(latest), begins)
        wanted = np.minimum(self.after(starts), self._starts[self._starts.searchsorted(since)])
        moved = np.clip(wanted, self.after(first + 1 - self._capacity), first)
        moved = np.where(contexts > 0, moved, starts)
        return moved, first - moved

    def longest_question(self, begins: np.ndarray, ends: np.ndarray) -> int:
        """In these documents, the most tokens from an image to the last target that needs it."""
        counts = self.count(begins, ends)
        firsts = self._starts.searchsorted(begins) - (np.cumsum(counts) - counts)
        starts = self._starts[np.repeat(firsts, counts) + np.arange(counts.sum())]
        targets, ends = self._targets.next_target(starts), np.repeat(ends, counts)
        later = self._starts.take(self._starts.searchsorted(targets), mode="clip")
        lasts = self._targets.after_last_target(np.minimum(later, ends))
        return int((lasts - starts)[targets < ends].max(initial=0))
