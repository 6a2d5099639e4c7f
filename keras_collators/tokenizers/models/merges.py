"""BPE's merging, for every word of a batch at once.

The definition is: merge the pair with the best rank, the leftmost of equals, and repeat. Each round
here makes all the merges that this would make whatever else happens, so a long word takes about as
many rounds as a short one.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.loading.json_object import MAX_PIECES
from keras_collators.tokenizers.text import indexing
from keras_collators.tokenizers.text.lookup import Table

_GONE = -1
_WHOLE = 2**12  # the shares of a piece's parts add up to at most this
_MAX_CASCADE = 64
_VECTOR = tf.TensorShape([None])


class Merged(NamedTuple):
    ids: tf.Tensor
    sizes: tf.Tensor  # how many symbols went into each
    splits: tf.Tensor  # between words


class Merges:
    """`rules` holds the left, right and merged id of each merge, by rank; `lengths` is by id."""

    def __init__(self, rules: np.ndarray, lengths: np.ndarray, cautious: bool = False) -> None:
        self.rules, self.lengths = rules, lengths
        left, right, merged = rules.T
        self._never = len(rules)
        self._ranks = Table(left * MAX_PIECES + right, np.arange(len(rules)), self._never)
        self._merged = np.append(merged, _GONE)
        self.longest = _longest_containing(rules, lengths)
        self._shares = lengths * _WHOLE // self.longest

        # A rule is late if a better one uses its piece. Its merge then sets off a cascade.
        first_use = np.full(len(lengths), self._never)
        np.minimum.at(first_use, rules[:, :2], np.arange(len(rules))[:, None])
        late = first_use[merged] < np.arange(len(rules))
        self._radius = 2 * _WHOLE if late.any() else _WHOLE
        self.in_turn = late if cautious else _cascades_collide(rules, late)

    def __call__(self, ids: tf.Tensor, splits: tf.Tensor) -> Merged:
        word_of = indexing.repeat(tf.range(tf.size(splits) - 1), indexing.lengths_of(splits))
        ids, _ = tf.while_loop(
            lambda ids, places: tf.size(places) > 0,
            lambda ids, places: self._round(ids, places, word_of)[:2],
            (tf.cast(ids, tf.int64), tf.range(tf.size(ids))),
            shape_invariants=(_VECTOR, _VECTOR),
            parallel_iterations=1,
        )
        return _collect(ids, splits)

    def observe(self, ids: tf.Tensor, splits: tf.Tensor) -> tuple[Merged, np.ndarray]:
        """Merges eagerly, and also tells which rules were used."""
        word_of = indexing.repeat(tf.range(tf.size(splits) - 1), indexing.lengths_of(splits))
        ids, places = tf.cast(ids, tf.int64), tf.range(tf.size(ids))
        used = np.zeros(len(self.rules), bool)
        while len(places):
            ids, places, ranks = self._round(ids, places, word_of)
            used[ranks.numpy()] = True
        return _collect(ids, splits), used

    def _round(
        self, ids: tf.Tensor, places: tf.Tensor, word_of: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """`places` are where the symbols of unfinished words stand in `ids`."""
        symbols, words = tf.gather(ids, places), tf.gather(word_of, places)
        ranks = self._ranks(symbols * MAX_PIECES + indexing.following(symbols, 0))
        ranks = tf.where(words == indexing.following(words, -1), ranks, self._never)

        due = self._due(ranks, symbols, words)
        used = tf.gather(ranks, due)
        at = tf.gather(places, tf.concat([due, due + 1], 0))
        merged = tf.gather(self._merged, used)
        updates = tf.concat([merged, tf.fill(tf.shape(due), np.int64(_GONE))], 0)
        unfinished = tf.gather(_minima(ranks, words), words) < self._never
        unfinished = indexing.put(unfinished, due + 1, tf.zeros_like(due, tf.bool))
        places = tf.gather(places, indexing.positions(unfinished))
        return indexing.put(ids, at, updates), places, used

    def _due(self, ranks: tf.Tensor, symbols: tf.Tensor, words: tf.Tensor) -> tf.Tensor:
        """The pairs that have the best rank as far around them as any piece could reach.

        No earlier merge can take their symbols. Distance is counted in shares: a symbol's length
        over that of the longest piece that it can become part of. A cascade doubles the radius.
        """
        distance = tf.cumsum(tf.gather(self._shares, symbols))
        blocks = 2 * words + tf.cast(distance // self._radius, tf.int32)
        order = ranks
        if self.in_turn.any():
            turns = tf.where(
                tf.gather(np.append(self.in_turn, False), ranks), tf.range(tf.size(ranks)), 0
            )
            order = tf.cast(ranks, tf.int64) * 2**31 + tf.cast(turns, tf.int64)
        best, worst = _minima(order, blocks), order.dtype.max
        around = tf.minimum(indexing.previous(best, worst), indexing.following(best, worst))
        safe = (ranks < self._never) & (order == tf.gather(tf.minimum(best, around), blocks))
        at = indexing.positions(safe)
        # In a run such as "aaaaa", every other pair merges, counting from the run's start.
        run_starts = indexing.positions(order != indexing.previous(order, -1))
        starts = tf.gather(run_starts, indexing.search(run_starts, at, side="right") - 1)
        return tf.gather(at, indexing.positions(tf.gather(safe, starts) & ((at - starts) % 2 == 0)))


def _collect(ids: tf.Tensor, splits: tf.Tensor) -> Merged:
    starts = indexing.positions(tf.concat([ids != _GONE, [True]], 0))
    kept = tf.cast(tf.gather(ids, starts[:-1]), tf.int32)
    return Merged(kept, indexing.lengths_of(starts), indexing.search(starts, splits))


def _minima(values: tf.Tensor, sorted_groups: tf.Tensor) -> tf.Tensor:
    return tf.math.unsorted_segment_min(values, sorted_groups, sorted_groups[-1] + 1)


def _longest_containing(rules: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each id, the length of the longest piece that merges can make of it."""
    longest = np.maximum(lengths, 1)
    by_length = rules[np.argsort(-lengths[rules[:, 2]])]
    for group in np.split(by_length, np.flatnonzero(np.diff(lengths[by_length[:, 2]])) + 1):
        for part in (0, 1):
            np.maximum.at(longest, group[:, part], longest[group[:, 2]])
    return longest


def _cascades_collide(rules: np.ndarray, late: np.ndarray) -> np.ndarray:
    """The late rules whose occurrences must merge in turn, from the left.

    With ("aa", "a") ranked before ("a", "a"), the first merge in "aaaa" goes on to take a symbol of
    the second. Cascades collide if one can take what another starts from, takes or makes.
    """
    collide, uses = np.zeros(len(rules), bool), defaultdict(list)
    if late.any():
        # Only a piece that is late, or is made of one that is, can be in a cascade.
        involved = np.zeros(rules.max() + 1, bool)
        involved[rules[late, 2]] = True
        for _ in range(_MAX_CASCADE):
            ranks = np.flatnonzero(involved[rules[:, 0]] | involved[rules[:, 1]])
            if involved[rules[ranks, 2]].all():
                break
            involved[rules[ranks, 2]] = True
        for rank, rule in zip(ranks.tolist(), rules[ranks].tolist(), strict=True):
            for side in (0, 1):
                uses[rule[side]].append((rank, side, rule[1 - side], rule[2]))

    for rank in np.flatnonzero(late).tolist():
        *pair, piece = rules[rank].tolist()
        made, taken = [piece], (set[int](), set[int]())  # from the right, and from the left
        for piece in made:
            for better, side, other, merged in uses[piece]:
                if better > rank or len(made) >= _MAX_CASCADE:
                    break
                taken[side].add(other)
                made.append(merged)
        contested = taken[0] & {pair[0], *made, *taken[1]} or taken[1] & {pair[1], *made}
        collide[rank] = bool(contested) or len(made) >= _MAX_CASCADE
    return collide
