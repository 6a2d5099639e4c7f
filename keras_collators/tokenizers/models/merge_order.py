"""What a model's merges tell, on loading, about which of them can be made at the same time.

`rules` holds the left, right and merged id of each merge, by rank.
"""

from collections import defaultdict

import numpy as np

_MAX_CASCADE = 64


def longest_containing(rules: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """For each id, the length of the longest piece that merges can make of it."""
    longest = np.maximum(lengths, 1)
    by_length = rules[np.argsort(-lengths[rules[:, 2]])]
    for group in np.split(by_length, np.flatnonzero(np.diff(lengths[by_length[:, 2]])) + 1):
        for part in (0, 1):
            np.maximum.at(longest, group[:, part], longest[group[:, 2]])
    return longest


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
