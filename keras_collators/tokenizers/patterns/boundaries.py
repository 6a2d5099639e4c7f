"""Where a text can be cut without changing a pattern's matches."""

from typing import NamedTuple

import numpy as np

from keras_collators.tokenizers.patterns import char_sets, tree
from keras_collators.tokenizers.patterns.tree import Char, Node


class _Reach(NamedTuple):
    """The classes that a match can start with, end with, and hold side by side."""

    first: np.ndarray
    last: np.ndarray
    pairs: np.ndarray


def between(node: Node, examples: np.ndarray) -> np.ndarray:
    """For each two classes, whether one match can end and the next start there, and none go on.

    `examples` holds a character of each class. For ` ?[a-z]+`, that is a letter and then a space.
    """
    first, last, pairs = _reach(node, examples)
    return np.outer(last, first) & ~pairs


def _reach(node: Node, examples: np.ndarray) -> _Reach:
    if isinstance(node, Char):
        own = char_sets.contains(node.chars, examples)
        return _Reach(own, own, np.zeros([len(own)] * 2, bool))
    first, last = np.zeros([2, len(examples)], bool)
    pairs, at_start = np.outer(last, first), True
    for child in tree.children(node):
        part, in_sequence = _reach(child, examples), isinstance(node, tree.Concat)
        optional = not in_sequence or tree.can_be_empty(child)
        pairs |= part.pairs | np.outer(last, part.first) & in_sequence
        first = first | part.first & at_start
        last = part.last | last & optional
        at_start &= optional
    if isinstance(node, tree.Repeat) and node.high != 1:
        pairs |= np.outer(last, first)
    return _Reach(first, last, pairs)
