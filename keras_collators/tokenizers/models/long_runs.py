"""Keeps a long run of one letter from taking a round of merging for each letter.

In Llama 2 and Gemma a run of blanks merges strictly from the left: 2, 3, 4 ... 16 blanks, and then
the next 16. So the run is shortened by whole pieces, which are put back after merging. That is
exact: pieces are the BPE of their text if and only if each two neighbours are the BPE of theirs.
"""

import itertools
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.models.merges import Merged, Merges
from keras_collators.tokenizers.text import indexing

_MAX_LETTERS = 16
_MAX_PERIOD = 64


class LongRuns:
    """Merges as `merges` does. `pieces` are by id."""

    def __init__(self, merges: Merges, pieces: Sequence[str], vocabulary: dict[str, int]) -> None:
        self._merges = merges
        slow = (pieces[index] for index in merges.rules[merges.in_turn, 2])
        letters = sorted({piece[0] for piece in slow if not piece.strip(piece[0])})
        self._periods, self._kept = np.zeros((2, len(pieces)), np.int32)
        self._is_repeated = np.zeros(len(pieces), bool)
        widths = {}
        for letter in letters[:_MAX_LETTERS]:
            width = max(n for n in range(_MAX_PERIOD + 1) if n < 2 or letter * n in vocabulary)
            if letter in vocabulary:
                widths[vocabulary[letter]] = width
        for letter, (piece, enough) in _find_repeated_pieces(merges, widths).items():
            self._periods[letter], self._is_repeated[piece] = len(pieces[piece]), True
            # Pieces that reach out of the run may take some of it at either end.
            self._kept[letter] = enough + 2 * merges.longest[letter]

    def __call__(self, ids: tf.Tensor, splits: tf.Tensor) -> Merged:
        if not self._periods.any():
            return self._merges(ids, splits)
        changes = tf.concat([ids != indexing.previous(ids, -1), [True]], 0)
        runs = indexing.positions(indexing.put(changes, splits, tf.ones_like(splits, tf.bool)))
        letters, sizes = tf.gather(ids, runs[:-1]), indexing.lengths_of(runs)
        periods = tf.gather(self._periods, letters)
        spare = tf.where(periods > 0, tf.maximum(sizes - tf.gather(self._kept, letters), 0), 0)
        left_out = spare // tf.maximum(periods, 1)
        index, runs = indexing.ranges(runs[:-1], sizes - left_out * periods)

        merged = self._merges(tf.gather(ids, index), indexing.search(index, splits))

        shortened = indexing.positions(left_out > 0)
        repeated = indexing.positions(tf.gather(self._is_repeated, merged.ids))
        starts = tf.gather(indexing.splits_of(merged.sizes), repeated)
        first = tf.gather(repeated, indexing.search(starts, tf.gather(runs, shortened)))
        counts = indexing.put(tf.ones_like(merged.ids), first, tf.gather(left_out, shortened) + 1)
        return Merged(
            indexing.repeat(merged.ids, counts),
            indexing.repeat(merged.sizes, counts),
            tf.gather(indexing.splits_of(counts), merged.splits),
        )


def _find_repeated_pieces(merges: Merges, widths: dict[int, int]) -> dict[int, tuple[int, int]]:
    """For each letter, a piece that follows itself, and a length from which every run holds it.

    `widths` gives the longest piece of each letter alone.
    """
    if not widths:
        return {}
    runs = [
        (x, n) for x, width in widths.items() for n in (4 * width, *range(2 * width, 3 * width))
    ]
    letters, sizes = np.array(runs, np.int32).T
    merge = tf.function(merges.__call__, [tf.TensorSpec([None], tf.int32)] * 2, autograph=False)
    merged = merge(np.repeat(letters, sizes), np.cumsum([0, *sizes], dtype=np.int32))
    rows = (row.tolist() for row in np.split(merged.ids.numpy(), merged.splits.numpy()[1:-1]))
    found = {}
    for letter, width in widths.items():
        long, *others = itertools.islice(rows, width + 1)
        piece = next((a for a, b in itertools.pairwise(long) if a == b), None)
        if (
            piece is not None
            and merges.lengths[piece] <= width
            and all(piece in row for row in others)
        ):
            found[letter] = piece, 2 * width
    return found
