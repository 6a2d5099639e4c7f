"""What a model's merges tell, on loading, about which of them can be made at the same time.

`rules` holds the left, right and merged id of each merge, by rank.
"""

from collections import defaultdict

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.loading.json_object import MAX_PIECES

NO_PAIR = MAX_PIECES**2
_MAX_CASCADE = 64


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
    if len(np.unique(rules[:, 2])) < len(rules):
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
