"""BPE's merging, for every word of a batch at once.

The definition is: merge the pair with the best rank, the leftmost of equals, and repeat. Each round
here makes all the merges that this would make whatever else happens, so a long word takes about as
many rounds as a short one.
"""

from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.loading.json_object import MAX_PIECES
from keras_collators.tokenizers.models import merge_order
from keras_collators.tokenizers.text import indexing
from keras_collators.tokenizers.text import stream as texts
from keras_collators.tokenizers.text.lookup import Table

_GONE, _GAP = -1, 0  # A symbol is its id plus one, and a gap stands before each word.
_SHARE_BITS = 12  # The shares of a piece's parts add up to at most 2**12.
_PAIR = 2 * MAX_PIECES
_VECTOR = tf.TensorShape([None])


class Merged(NamedTuple):
    ids: tf.Tensor
    sizes: tf.Tensor  # how many symbols went into each
    splits: tf.Tensor  # between words


class Merges:
    """`rules` holds the left, right and merged id of each merge, by rank; `lengths` is by id.

    `cautious` saves studying the late rules, and makes them all merge in turn from the left.
    """

    def __init__(self, rules: np.ndarray, lengths: np.ndarray, cautious: bool = False) -> None:
        self.rules, self.lengths = rules, lengths
        left, right, merged = rules.T
        self._never = len(rules)
        self._ranks = Table((left + 1) * _PAIR + right + 1, np.arange(len(rules)), self._never)
        self._growth = merged - left
        self.longest = merge_order.longest_containing(rules, lengths)
        self._shares = np.append(4 << _SHARE_BITS, (lengths << _SHARE_BITS) // self.longest)

        # A rule is late if a better one uses its piece. Its merge then sets off a cascade.
        first_use = np.full(len(lengths), self._never)
        np.minimum.at(first_use, rules[:, :2], np.arange(len(rules))[:, None])
        late = first_use[merged] < np.arange(len(rules))
        self._radius_bits = _SHARE_BITS + int(late.any())
        self.in_turn: np.ndarray = late
        self._together: np.ndarray = np.zeros_like(late)
        if not cautious:
            self.in_turn, self._together = merge_order.timing(rules, late)

    def __call__(self, ids: tf.Tensor, splits: tf.Tensor) -> Merged:
        symbols, word_of = _lay_out(ids, splits)
        symbols, _ = tf.while_loop(
            lambda symbols, places: tf.size(places) > 0,
            lambda symbols, places: self._round(symbols, places, word_of)[:2],
            (symbols, tf.range(tf.size(symbols))),
            shape_invariants=(_VECTOR, _VECTOR),
            parallel_iterations=1,
        )
        return _collect(symbols)

    def observe(self, ids: tf.Tensor, splits: tf.Tensor) -> tuple[Merged, np.ndarray]:
        """Merges eagerly, and also tells which rules were used."""
        symbols, word_of = _lay_out(ids, splits)
        places, used = tf.range(tf.size(symbols)), np.zeros(len(self.rules), bool)
        while len(places):
            symbols, places, ranks = self._round(symbols, places, word_of)
            used[ranks.numpy()] = True
        return _collect(symbols), used

    def _round(
        self, everything: tf.Tensor, places: tf.Tensor, word_of: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """`places` are where the symbols of unfinished words stand in `everything`."""
        symbols, words = tf.gather(everything, places), tf.gather(word_of, places)
        ranks = self._ranks(symbols * _PAIR + indexing.following(symbols, _GAP))
        lefts, best = self._due(ranks, symbols), _minima(ranks, words)
        if self._together.any():  # These wait until they are the best of their word.
            due = tf.gather(ranks, lefts)
            early = tf.gather(self._together, due) & (
                due > tf.gather(best, tf.gather(words, lefts))
            )
            lefts = tf.gather(lefts, indexing.positions(~early))
        rights, used = lefts + 1, tf.gather(ranks, lefts)

        at = tf.gather(places, tf.concat([lefts, rights], 0))
        changes = tf.concat([tf.gather(self._growth, used), _GONE - tf.gather(symbols, rights)], 0)
        everything += indexing.scatter(at, changes, tf.size(everything))
        unfinished = tf.cast(best < self._never, tf.int32)
        taken = indexing.scatter(rights, tf.ones_like(rights), tf.size(places))
        places = tf.gather(places, indexing.positions(tf.gather(unfinished, words) - taken))
        return everything, places, used

    def _due(self, ranks: tf.Tensor, symbols: tf.Tensor) -> tf.Tensor:
        """The pairs that have the best rank as far around them as any piece could reach.

        No earlier merge can take their symbols. Distance is counted in shares: a symbol's length
        over that of the longest piece that it can become part of. A cascade doubles the radius.
        """
        distance = tf.cumsum(tf.gather(self._shares, symbols))
        blocks = tf.bitwise.right_shift(distance, self._radius_bits)
        order, worst = ranks, self._never - 1
        if self.in_turn.any():  # Of such pairs with one rank, the leftmost is best.
            in_turn = tf.gather(np.append(self.in_turn, 0).astype(np.int64), ranks)
            turns = in_turn * tf.range(tf.size(ranks, tf.int64))
            order, worst = tf.cast(ranks, tf.int64) * 2**31 + turns, self._never * 2**31 - 1
        best = tf.pad(tf.minimum(_minima(order, blocks), worst), [[1, 1]], constant_values=worst)
        best = tf.minimum(tf.minimum(best[:-2], best[2:]), best[1:-1])
        at = indexing.positions(order == tf.gather(best, blocks))

        # In a run such as "aaaaa", every other pair merges, counting from the run's start.
        opens = tf.minimum(at - indexing.previous(at, -2) - 1, 1)
        starts = tf.gather(tf.gather(at, indexing.positions(opens)), tf.cumsum(opens) - 1)
        whole = tf.gather(ranks, starts - 1) != tf.gather(ranks, starts)
        return tf.gather(at, indexing.positions(whole & ((at - starts) % 2 == 0)))


def _lay_out(ids: tf.Tensor, splits: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """The symbols, and the word of each: ids [[5, 6], [7]] give [0, 6, 7, 0, 8]."""
    count = tf.size(splits) - 1
    word_of = indexing.repeat(tf.range(count), indexing.lengths_of(splits) + 1)
    at, _ = indexing.ranges(splits[:-1] + tf.range(1, count + 1), indexing.lengths_of(splits))
    return indexing.scatter(at, tf.cast(ids, tf.int64) + 1, tf.size(word_of)), word_of


def _collect(symbols: tf.Tensor) -> Merged:
    starts = indexing.positions(tf.pad(symbols - _GONE, [[0, 1]], constant_values=1))
    symbols = tf.cast(tf.gather(symbols, starts[:-1]), tf.int32)
    pieces, gaps = indexing.positions(symbols), texts.splits_at(symbols == _GAP)
    sizes = tf.gather(indexing.lengths_of(starts), pieces)
    return Merged(tf.gather(symbols, pieces) - 1, sizes, gaps - tf.range(tf.size(gaps)))


def _minima(values: tf.Tensor, sorted_groups: tf.Tensor) -> tf.Tensor:
    count = sorted_groups[-1] + 1
    return tf.raw_ops.UnsortedSegmentMin(data=values, segment_ids=sorted_groups, num_segments=count)
