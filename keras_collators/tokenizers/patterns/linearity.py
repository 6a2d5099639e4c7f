"""Refuses a pattern whose matches take quadratic time to find.

One search is linear. But `a*b|a` reads all of "aaaa..." in the hope of a "b" before it settles for
one letter, and the next search does so again. This runs the matcher on all texts at once, and looks
for such fruitless reading that goes on for ever while that of later searches keeps joining it.
"""

import functools

import numpy as np

from keras_collators.tokenizers.patterns import tree
from keras_collators.tokenizers.patterns.tree import Char, Node, Unsupported

_MAX_STEPS = 400_000
MATCH = 0

# A matcher's state: the places that it may be at, by priority. Those below a match are dropped.
State = tuple[int, ...]
# The current search; the reading of earlier searches; the one of those that is being watched; and
# the symbols that can come next.
Situation = tuple[State, frozenset[State], State, tuple[int, ...]]


def check(
    node: Node, symbols_of: dict[Char, np.ndarray], successors: list[tuple[int, ...]]
) -> None:
    if not _is_unbounded(node):
        return
    matcher = Automaton(node, symbols_of, successors)
    start: Situation = (matcher.start, frozenset(), (), matcher.alphabet)
    edges: dict[Situation, set[Situation]] = {}
    joins, pending = set(), [start]
    while pending:
        if (situation := pending.pop()) not in edges:
            moves = matcher.moves(situation)
            edges[situation] = {after for after, _ in moves if after[2] and situation[2]}
            joins |= {(situation, after) for after, joined in moves if joined}
            pending += [after for after, _ in moves]
    for before, after in joins:
        reached, pending = {after}, [after]
        while pending:
            new = edges[pending.pop()] - reached
            matcher.spend(len(new))
            reached |= new
            pending += new
        if before in reached:
            raise Unsupported(
                "an alternative that can read on without end, and fail, at each match"
            )


def _is_unbounded(node: Node) -> bool:
    endless = isinstance(node, tree.Repeat) and node.high is None
    return endless or any(map(_is_unbounded, tree.children(node)))


class Automaton:
    """From `start` it searches a text, and from `anchored` it only tries the text's beginning."""

    def __init__(
        self, node: Node, symbols_of: dict[Char, np.ndarray], successors: list[tuple[int, ...]]
    ) -> None:
        self._symbols_of, self._steps = symbols_of, 0
        self._successors, self.alphabet = successors, tuple(range(len(successors)))
        # For each place, the symbols that it reads (None for a fork) and where it leads.
        self._places: list[tuple[list[bool] | None, list[int]]] = [([False] * len(successors), [])]
        search = self._add(None, self._build(node, MATCH))
        self.anchored = self._closure([search])
        self._places[search][1].append(self._add([True] * len(successors), search))
        self.start = self._closure([search])
        self.after = functools.cache(self._advance)

    def spend(self, steps: int) -> None:
        self._steps += steps
        if self._steps > _MAX_STEPS:
            raise Unsupported("too many states to be sure that it takes linear time")

    def moves(self, situation: Situation) -> set[tuple[Situation, bool]]:
        """What one more symbol can lead to, and whether a reading then joins the watched one."""
        search, readings, watched, symbols = situation
        self.spend(len(symbols) * (1 + len(readings)))
        moves: set[tuple[Situation, bool]] = set()
        for symbol in symbols:
            going = [self.after(reading, symbol) for reading in readings]
            if any(MATCH in reading for reading in going):
                continue  # The earlier search would have gone on to this match.
            now, seen = self.after(search, symbol), self.after(watched, symbol)
            ways = [(now, going)] if now else []
            if MATCH in now:
                ways.append((self.start, [*going, now[:-1]]))
            for state, others in ways:
                left = frozenset(others) - {()}
                then = self._successors[symbol] if left else self.alphabet
                for followed in [seen] if seen else [] if watched else [(), *left]:
                    moves.add(
                        ((state, left, followed, then), bool(seen) and others.count(seen) > 1)
                    )
        return moves

    def _add(self, symbols: list[bool] | None, *targets: int) -> int:
        self._places.append((symbols, list(targets)))
        return len(self._places) - 1

    def _build(self, node: Node, then: int) -> int:
        match node:
            case Char():
                return self._add(self._symbols_of[node].tolist(), then)
            case tree.Choice(options):
                return self._add(None, *(self._build(option, then) for option in options))
            case tree.Repeat(body, low, high, lazy):
                end = then
                for _ in range(1 if high is None else high - low):
                    fork = self._add(None)
                    ways = [self._build(body, fork if high is None else then), end]
                    self._places[fork][1].extend(ways[::-1] if lazy else ways)
                    then = fork
                node = tree.Concat((body,) * low)
        for item in reversed(tree.children(node)):
            then = self._build(item, then)
        return then

    def _advance(self, state: State, symbol: int) -> State:
        places = (self._places[place] for place in state)
        return self._closure([to[0] for symbols, to in places if symbols and symbols[symbol]])

    def _closure(self, places: list[int]) -> State:
        found: dict[int, None] = {}
        pending = places[::-1]
        while pending and MATCH not in found:
            if (place := pending.pop()) not in found:
                found[place] = None
                symbols, targets = self._places[place]
                pending += targets[::-1] if symbols is None else []
        self.spend(len(found) // 4)
        return tuple(place for place in found if self._places[place][0] is not None)
