"""Tells from three characters at a time that a piece of text is one match, as most words are.

RE2 then only has to search the other pieces.
"""

import numpy as np

from keras_collators.tokenizers.patterns import linearity
from keras_collators.tokenizers.patterns.tree import Unsupported

_MAX_CLASSES = 40  # The work grows with the fourth power of their number.


def doubts(matcher: linearity.Automaton, symbols: np.ndarray, apart: np.ndarray) -> np.ndarray:
    r"""By the class before, own class and class after: whether the piece must be searched.

    `symbols` has the same axes, and `apart` says between which two classes a piece ends. A piece is
    in no doubt if the matcher's state always follows from the last two characters, and is a match
    at the end. For ` ?[a-z]+|\d{1,3}`:

        piece   _ w o r d     4 2     1 9 9 9
        doubt   0 0 0 0 0     0 0     0 1 1 0      "199" leaves another state than "99" does.
    """
    count = len(apart)
    always = np.broadcast_to(apart, [count] * 3)
    if len(symbols) > 1 or count > _MAX_CLASSES:
        return always
    try:
        moves, matches = _first_moves(matcher)
    except Unsupported:
        return always
    symbol = np.broadcast_to(symbols[0], apart.shape)
    after_one = moves[0, symbol]
    after_two = moves[after_one[:, :, None], symbol]
    states = np.where(apart[:, :, None], after_one, after_two)
    strays = (moves[states[..., None], symbol] != after_two).any(-1)
    return np.where(apart, ~matches[states], strays)


def _first_moves(matcher: linearity.Automaton) -> tuple[np.ndarray, np.ndarray]:
    """Where each symbol leads from the states up to two symbols in, and which states are a match.

    States are numbered as they are met, so the start is 0.
    """
    numbers = {matcher.anchored: 0}
    moves: list[list[int]] = []
    for _ in range(3):
        for state in list(numbers)[len(moves) :]:
            targets = (matcher.after(state, symbol) for symbol in matcher.alphabet)
            moves.append([numbers.setdefault(target, len(numbers)) for target in targets])
    return np.array(moves, np.int32), np.array([linearity.MATCH in state for state in numbers])
