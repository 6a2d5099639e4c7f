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
from keras_collators.tokenizers.text.indexing import take
from keras_collators.tokenizers.text.lookup import KeyTable

_GONE = -1
_SHARE_BITS = 12  # The shares of a piece's letters add up to at most 2**12.
_LOOK = 2  # joints on either side that can rule a threat out; more saves no rounds on prose
_VECTOR = tf.TensorShape([None])
NO_PAIR = MAX_PIECES**2
_MAX_CASCADE = 64


class Merged(NamedTuple):
    ids: tf.Tensor
    sizes: tf.Tensor  # how many symbols went into each
    splits: tf.Tensor  # between words


class _Layout(NamedTuple):
    """The block and the word of each letter."""

    blocks: tf.Tensor
    words: tf.Tensor


class Merges:
    """`rules` holds the left, right and merged id of each merge, by rank; `lengths` is by id."""

    def __init__(self, rules: np.ndarray, lengths: np.ndarray) -> None:
        self.rules, self.lengths = rules, lengths
        left, right, merged = rules.T
        self._never = len(rules)
        self._ranks = KeyTable(pair_keys(left, right), np.arange(len(rules)), self._never)
        self._growth = merged - left
        self.longest = longest_containing(rules, lengths)
        self._shares = (lengths << _SHARE_BITS) // self.longest

        # A rule is late if a better one uses its piece. Its merge then sets off a cascade.
        first_use = np.full(len(lengths), self._never)
        np.minimum.at(first_use, rules[:, :2], np.arange(len(rules))[:, None])
        self._late = first_use[merged] < np.arange(len(rules))
        self._block_bits = _SHARE_BITS + int(self._late.any())
        self.in_turn, self._together = timing(rules, self._late)
        self._threats = threats(rules)

    def __call__(self, ids: tf.Tensor, splits: tf.Tensor) -> Merged:
        layout = self._lay_out(ids, splits)
        symbols, _ = tf.while_loop(
            lambda symbols, places: tf.size(places) > 0,
            lambda symbols, places: self._round(symbols, places, layout),
            (tf.cast(ids, tf.int64), tf.range(tf.size(ids))),
            shape_invariants=(_VECTOR, _VECTOR),
            parallel_iterations=1,
        )
        return _collect(symbols, splits)

    def _lay_out(self, ids: tf.Tensor, splits: tf.Tensor) -> _Layout:
        """Cuts words into blocks so long that a piece lies in two at most. A cascade doubles that.

        Length is counted in shares: a letter's is one over the length of the longest piece that it
        can become part of. An empty block stands between words.
        """
        words = indexing.repeat(tf.range(tf.size(splits) - 1), indexing.lengths_of(splits))
        distance = tf.cumsum(take(self._shares, ids), exclusive=True)
        blocks = tf.cast(tf.bitwise.right_shift(distance, self._block_bits), tf.int32)
        return _Layout(blocks + 2 * words, words)

    def _round(
        self, everything: tf.Tensor, places: tf.Tensor, layout: _Layout
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """`places` are where the symbols that may yet merge stand in `everything`.

        A pair has the index of its right symbol.
        """
        symbols, blocks = take(everything, places), take(layout.blocks, places)
        keys = pair_keys(indexing.previous(symbols, 0), symbols)
        keys = tf.where(blocks - indexing.previous(blocks, -2) < 2, keys, NO_PAIR)
        ranks = self._ranks(keys)
        due, unfinished = self._best_nearby(ranks, blocks)
        if self._threats is not None:
            due |= self._safe(ranks, keys, self._threats)
        rights = _every_other(due, ranks)
        if self._together.any():  # These wait until they are the best of their word.
            words, asked = take(layout.words, places), take(ranks, rights)
            best = take(_minima(ranks, words), take(words, rights))
            rights = take(
                rights, indexing.positions(~take(self._together, asked) | (asked == best))
            )
        used = take(ranks, rights)

        at = take(places, tf.concat([rights - 1, rights], 0))
        changes = tf.concat([take(self._growth, used), _GONE - take(symbols, rights)], 0)
        everything += indexing.scatter(at, changes, tf.size(everything))
        kept = unfinished & ~indexing.flags(rights, tf.size(places))
        return everything, tf.gather_nd(places, tf.where(kept))

    def _best_nearby(self, ranks: tf.Tensor, blocks: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Which pairs are the best of their block and the two beside it, and where any is left.

        No earlier merge can take the symbols of such a pair, as no piece reaches further.
        """
        order, never = ranks, self._never
        if self.in_turn.any():  # Of such pairs with one rank, the leftmost is best.
            in_turn = take(np.append(self.in_turn, 0).astype(np.int64), ranks)
            turns = in_turn * tf.range(tf.size(ranks, tf.int64))
            order, never = tf.cast(ranks, tf.int64) * 2**31 + turns, never * 2**31
        best = tf.pad(_minima(order, blocks), [[1, 1]], constant_values=never)
        best = take(tf.minimum(tf.minimum(best[:-2], best[2:]), best[1:-1]), blocks)
        unfinished = best < never
        return (order == best) & unfinished, unfinished

    def _safe(self, ranks: tf.Tensor, keys: tf.Tensor, threats: np.ndarray) -> tf.Tensor:
        """Which pairs rank before every merge that could take one of their symbols from outside.

        Merging one now changes nothing else, unless its rule is late.
        """
        threat = take(threats, keys % len(threats))
        threat = tf.where(keys == NO_PAIR, self._never, threat)
        padding = [[_LOOK + 1, _LOOK + 1]]
        threat, actual = (tf.pad(x, padding, constant_values=self._never) for x in (threat, ranks))
        # Unless the neighbours themselves merge, the outer one must grow first, by another threat.
        from_left = from_right = threat
        for step in range(1, _LOOK + 1):
            from_left = tf.minimum(actual[step:], tf.maximum(threat[step:], from_left[:-1]))
            from_right = tf.minimum(actual[:-step], tf.maximum(threat[:-step], from_right[1:]))
        safe = ranks < tf.minimum(from_left[: -_LOOK - 2], from_right[_LOOK + 2 :])
        return safe & take(np.append(~self._late, False), ranks) if self._late.any() else safe


def _every_other(due: tf.Tensor, ranks: tf.Tensor) -> tf.Tensor:
    """Where to merge. In a run such as "aaaaa" that is every other pair, from the run's start.

    ranks   9  4  4  4  4  9  4  4
    due     0  1  1  1  1  0  0  1
    result     1     3                 The last pair waits for the one before it.
    """
    repeats = ranks == indexing.previous(ranks, -1)
    goes_on = due & repeats & indexing.previous(due, False)
    starts = indexing.positions(due & ~goes_on)
    lasts = indexing.positions(due & ~indexing.following(goes_on, False))
    limits = tf.where(take(repeats, starts), starts, lasts + 1)
    return tf.raw_ops.RaggedRange(starts=starts, limits=limits, deltas=2).rt_dense_values


def _collect(symbols: tf.Tensor, splits: tf.Tensor) -> Merged:
    starts = indexing.splits_at(symbols != _GONE)
    ids = tf.cast(take(symbols, starts[:-1]), tf.int32)
    return Merged(ids, indexing.lengths_of(starts), indexing.search(starts, splits))


def _minima(values: tf.Tensor, sorted_groups: tf.Tensor) -> tf.Tensor:
    count = sorted_groups[-1] + 1
    return tf.raw_ops.UnsortedSegmentMin(data=values, segment_ids=sorted_groups, num_segments=count)


def pair_keys(left: np.ndarray | tf.Tensor, right: np.ndarray | tf.Tensor) -> tf.Tensor:
    """One number below `NO_PAIR` for each pair of int64 ids."""
    return left * MAX_PIECES + right


def longest_containing(rules: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each id, the length of the longest piece that merges can make of it."""
    longest = np.maximum(lengths, 1)
    by_length = rules[np.argsort(-lengths[rules[:, 2]])]
    for group in np.split(by_length, np.flatnonzero(np.diff(lengths[by_length[:, 2]])) + 1):
        for part in (0, 1):
            np.maximum.at(longest, group[:, part], longest[group[:, 2]])
    return longest


def threats(rules: np.ndarray) -> np.ndarray | None:
    """For two neighbours, a rank before which neither merges with a piece that holds the other.

    The rule ("th", "e") threatens the neighbours ("th", "e") and ("h", "e"). The table is read at
    a pair's key modulo its size: pairs that share a place get the earlier rank, which is still
    true. There is none if a piece can be made in two ways.
    """
    if np.bincount(rules[:, 2]).max(initial=0) > 1:
        return None
    table = np.full(3 * len(rules) | 1, len(rules), np.int32)
    maker = np.full(rules.max(initial=0) + 1, -1)
    maker[rules[:, 2]] = np.arange(len(rules))
    for side in (0, 1):
        ranks, pairs = np.arange(len(rules), dtype=np.int32), rules[:, :2].copy()
        while len(ranks):
            np.minimum.at(table, pair_keys(*pairs.T) % len(table), ranks)
            made = maker[pairs[:, side]] >= 0
            ranks, pairs = ranks[made], pairs[made]
            pairs[:, side] = rules[maker[pairs[:, side]], 1 - side]
    return table


def timing(rules: np.ndarray, late: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The late rules whose occurrences must merge in turn from the left, and all together.

    With ("aa", "a") ranked before ("a", "a"), the first merge in "aaaa" goes on to take a symbol of
    the second. They go in turn whenever one cascade can take what another starts from, takes or
    makes. But if it can only take from an occurrence to its left, that one must just not lag.
    """
    in_turn, together = np.zeros([2, len(rules)], bool)
    uses = defaultdict(list)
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
        contested = taken[0] & {pair[0], *made, *taken[1]} or taken[1] & {*made}
        in_turn[rank] = bool(contested) or len(made) >= _MAX_CASCADE
        together[rank] = pair[1] in taken[1]
    return in_turn, together
