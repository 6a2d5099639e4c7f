"""The parts of a parsed pattern."""

import dataclasses

from keras_collators.tokenizers.patterns.char_sets import ANYTHING, CharSet


class Unsupported(Exception):
    """Names a construct that has no exact translation."""


class Malformed(Exception):
    """Says what is wrong with a pattern."""


@dataclasses.dataclass(frozen=True)
class Char:
    """One of `chars`, which must stand between one of `before` and one of `after`."""

    chars: CharSet
    before: CharSet = ANYTHING
    after: CharSet = ANYTHING


@dataclasses.dataclass(frozen=True)
class Assertion:
    """Holds where the characters before and after it fit any of its pairs of sets."""

    source: str
    pairs: tuple[tuple[CharSet, CharSet], ...]


@dataclasses.dataclass(frozen=True)
class Concat:
    items: tuple["Node", ...]


@dataclasses.dataclass(frozen=True)
class Choice:
    options: tuple["Node", ...]


@dataclasses.dataclass(frozen=True)
class Repeat:
    body: "Node"
    low: int
    high: int | None
    lazy: bool = False
    possessive: bool = False


Node = Char | Assertion | Concat | Choice | Repeat


def concat(*nodes: Node) -> Node:
    items = [item for n in nodes for item in (n.items if isinstance(n, Concat) else (n,))]
    return items[0] if len(items) == 1 else Concat(tuple(items))


def choice(*nodes: Node) -> Node:
    return nodes[0] if len(nodes) == 1 else Choice(nodes)


def children(node: Node) -> tuple[Node, ...]:
    match node:
        case Concat(parts) | Choice(parts):
            return parts
        case Repeat(body):
            return (body,)
    return ()


def can_be_empty(node: Node, asserting: bool = True) -> bool:
    """Whether it can match no characters; without `asserting`, whether it can do so anywhere."""
    match node:
        case Concat(items):
            return all(can_be_empty(item, asserting) for item in items)
        case Choice(options):
            return any(can_be_empty(option, asserting) for option in options)
        case Repeat(body, low):
            return low == 0 or can_be_empty(body, asserting)
    return asserting and isinstance(node, Assertion)


def size(node: Node) -> int:
    """How many characters and assertions it has with its counted repetitions written out."""
    copies = (node.high or node.low + 1) if isinstance(node, Repeat) else 1
    return copies * sum(map(size, children(node))) or 1
