r"""Rewrites what RE2 lacks into conditions on single characters.

An assertion moves into the character beside it: `\s+(?!\S)` becomes `\s*` and then "a \s that no \S
follows". Every rewrite keeps the order in which a backtracking matcher tries things.
"""

import dataclasses

from keras_collators.tokenizers.patterns import char_sets, tree
from keras_collators.tokenizers.patterns.char_sets import ANYTHING, CharSet, intersection
from keras_collators.tokenizers.patterns.tree import (
    Assertion,
    Char,
    Choice,
    Concat,
    Node,
    Repeat,
    Unsupported,
)

MAX_SIZE = 1000  # RE2's limit on counts


def lower(node: Node) -> Node:
    """The same pattern with no assertion and no possessive repetition."""
    if tree.can_be_empty(node):
        raise Unsupported("a way to match the empty string")
    return _bounded(_lower(_bounded(node), Concat(())))


def _bounded(node: Node) -> Node:
    if tree.size(node) > MAX_SIZE:
        raise Unsupported(f"more than {MAX_SIZE} parts once its counts are written out")
    return node


def _lower(node: Node, rest: Node) -> Node:
    """`rest` is what must match after it."""
    match node:
        case Choice(options):
            return Choice(tuple(_lower(option, rest) for option in options))
        case Concat(items):
            return _lower_items(items, rest)
        case Repeat(possessive=True):
            return _possessive(node, rest)
        case Repeat(body, _, high):
            rest = rest if high == 1 else Char(ANYTHING)  # another turn may follow
            return dataclasses.replace(node, body=_lower(body, rest))
        case Assertion(source):
            raise Unsupported(f"`{source}` with no character beside it")
    return node


def _lower_items(items: tuple[Node, ...], rest: Node) -> Node:
    done: list[Node] = []
    for place, item in enumerate(items):
        if not isinstance(item, Assertion):
            done.append(_lower(item, tree.concat(*items[place + 1 :], rest)))
        elif done and (joined := _attach_last(done[-1], item)):
            done[-1] = _bounded(joined)
        else:
            done.append(item)
    tail: Node = Concat(())
    for item in reversed(done):
        if not isinstance(item, Assertion):
            tail = tree.concat(item, tail)
        elif joined := _attach_first(tail, item):
            tail = _bounded(joined)
        else:
            raise Unsupported(f"`{item.source}` between parts that are optional or repeated groups")
    return tail


def _attach_last(node: Node, assertion: Assertion) -> Node | None:
    """`node` and then `assertion`, if that can be said of its last character."""
    match node:
        case Char(chars, before, after):
            pairs = assertion.pairs
            return tree.choice(
                *(Char(intersection(chars, a), before, intersection(after, b)) for a, b in pairs)
            )
        case Choice(options):
            return _all([_attach_last(option, assertion) for option in options])
        case Concat([*items, last]) if joined := _attach_last(last, assertion):
            return tree.concat(*items, joined)
        case Repeat(Char() as body, low) if low and (joined := _attach_last(body, assertion)):
            return tree.concat(_one_fewer(node), joined)
    return None


def _attach_first(node: Node, assertion: Assertion) -> Node | None:
    """`assertion` and then `node`, if that can be said of its first character."""
    match node:
        case Char(chars, before, after):
            pairs = assertion.pairs
            return tree.choice(
                *(Char(intersection(chars, b), intersection(before, a), after) for a, b in pairs)
            )
        case Choice(options):
            return _all([_attach_first(option, assertion) for option in options])
        case Concat([Repeat(low=0) as first, *items]) if len(items) < 32:
            taken = tree.concat(dataclasses.replace(first, low=1), *items)
            ways = (taken, tree.concat(*items))[:: -1 if first.lazy else 1]
            return _attach_first(Choice(ways), assertion)
        case Concat([first, *items]) if joined := _attach_first(first, assertion):
            return tree.concat(joined, *items)
        case Repeat(body, low) if low and (joined := _attach_first(body, assertion)):
            return tree.concat(joined, _one_fewer(node))
    return None


def _all(options: list[Node | None]) -> Node | None:
    return None if None in options else Choice(tuple(filter(None, options)))


def _one_fewer(node: Repeat) -> Node:
    if node.high == 1:
        return Concat(())
    return dataclasses.replace(node, low=node.low - 1, high=node.high and node.high - 1)


def _possessive(node: Repeat, rest: Node) -> Node:
    """It is greedy if giving characters back could never help the rest to match."""
    if isinstance(node.body, Char):
        chars, greedy = node.body.chars, dataclasses.replace(node, possessive=False)
        if tree.can_be_empty(rest, asserting=False) or not intersection(chars, _starts(rest)):
            return greedy
        no_more = Assertion("++", ((ANYTHING, char_sets.complement(chars, ANYTHING)),))
        if joined := _attach_last(greedy, no_more):
            return joined
    raise Unsupported("a possessive `?+`, `*+` or `++` that changes what matches")


def _starts(node: Node) -> CharSet:
    """At least the characters that can stand where a match of `node` starts."""
    match node:
        case Char(chars):
            return chars
        case Choice(options):
            return char_sets.union(map(_starts, options))
        case Concat([Repeat(body, 0), *items]) if len(items) < 32:
            return char_sets.union([_starts(body), _starts(Concat(tuple(items)))])
        case Concat([first, *_]) | Repeat(first) if not tree.can_be_empty(node):
            return _starts(first)
    return ANYTHING
