"""Finds a pattern's matches in the graph.

RE2 has no look-around, and other Unicode tables than Oniguruma. So it never sees the text: each
character becomes one ASCII symbol, which tells all that the pattern asks of it and its neighbours.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.patterns import (
    char_sets,
    linearity,
    lowering,
    parser,
    tree,
    whole_matches,
)
from keras_collators.tokenizers.patterns.char_sets import ANYTHING, EDGE
from keras_collators.tokenizers.patterns.tree import Char, Node
from keras_collators.tokenizers.text import indexing
from keras_collators.tokenizers.text import stream as texts
from keras_collators.tokenizers.text.indexing import take
from keras_collators.tokenizers.text.stream import FENCE

MAX_PATTERN_LENGTH = 8192
_MAX_SYMBOLS = 128
_MAX_CONTEXTS = 64
_ENDS_PIECE, _DOUBT = _MAX_SYMBOLS, 2 * _MAX_SYMBOLS


class _Pieces(NamedTuple):
    """A text, cut where no match can go on. A piece that is in no doubt is one match."""

    symbols: tf.Tensor
    is_last: tf.Tensor  # for each character, whether its piece ends with it
    splits: tf.Tensor
    doubted: tf.Tensor  # the numbers of the pieces that must be searched


class Pattern:
    """The `pattern` of a Split or Replace step: a `String` or a `Regex`."""

    def __init__(self, step: JsonObject) -> None:
        field = step.child("pattern")
        self.string = field.get("String", str, None)
        source = field.get("Regex", str) if self.string is None else self.string
        shown = f"the pattern {source[:200]!r}, which has"
        try:
            if len(source) > MAX_PATTERN_LENGTH:
                raise tree.Unsupported(f"more than the limit of {MAX_PATTERN_LENGTH} characters")
            if self.string and len(self.string) == 1:
                return
            node = parser.parse(source if self.string is None else texts.literal(source))
            self._compile(lowering.lower(node))
        except tree.Unsupported as error:
            step.raise_unsupported(f"with {shown} {error}")
        except tree.Malformed as error:
            step.raise_invalid(f"has {shown} {error}")

    def _compile(self, node: Node) -> None:
        atoms = list(dict.fromkeys(_atoms(node)))
        self._classes, examples = _classify({s for a in atoms for s in vars(a).values()})
        symbols, accepted = _name_symbols(atoms, examples)
        self._edge = int(np.argmax(examples))
        symbols_of = dict(zip(atoms, accepted, strict=True))
        successors = _successors(symbols)
        linearity.check(node, symbols_of, successors)
        self._regex = _spell(node, symbols_of)
        apart = _boundaries(node, examples)
        apart[:, self._edge] = apart[self._edge] = True
        matcher = linearity.Automaton(node, symbols_of, successors)
        doubts = whole_matches.doubts(matcher, symbols, apart)
        # By the class before, own class and class after: the symbol, whether a piece ends, and
        # whether it may be other than one match.
        self._codes = (symbols + _ENDS_PIECE * apart + _DOUBT * doubts).astype(np.uint16)

    def find(self, chars: tf.Tensor, part_starts: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """Where the matches start and end. Each part is searched as a text of its own."""
        if self.string and len(self.string) == 1:
            starts = indexing.positions(chars == ord(self.string))
            return starts, starts + 1
        pieces = self._cut(chars, part_starts)
        starts, ends, counts = self._search(pieces)
        splice = indexing.Splice(pieces.doubted, tf.ones_like(counts), counts)
        return splice(pieces.splits[:-1], starts), splice(pieces.splits[1:], ends)

    def edges(self, chars: tf.Tensor, part_starts: tf.Tensor) -> tf.Tensor:
        """Flags where a part or a match starts or a match ends. It is cheaper than `find`."""
        if self.string and len(self.string) == 1:
            found = chars == ord(self.string)
            return part_starts | found | indexing.previous(found, False)
        pieces = self._cut(chars, part_starts)
        matches = tf.concat(self._search(pieces)[:2], 0)
        doubts = take(pieces.splits, tf.concat([pieces.doubted, pieces.doubted + 1], 0))
        # A cut has two votes. It loses one for a doubted piece on either side, and a match that
        # starts or ends at a place gives it one.
        changes = tf.concat([tf.ones_like(matches, tf.int8), -tf.ones_like(doubts, tf.int8)], 0)
        votes = indexing.scatter(tf.concat([matches, doubts], 0), changes, tf.size(chars) + 1)
        cuts = tf.cast(indexing.previous(pieces.is_last, True), tf.int8)
        return part_starts | (votes[:-1] + cuts + cuts > 0)

    def _cut(self, chars: tf.Tensor, part_starts: tf.Tensor) -> _Pieces:
        edge, count = self._edge, len(self._codes)
        classes = tf.where(chars >= EDGE, edge, texts.look_up(self._classes, chars))
        before = tf.where(part_starts, edge, indexing.previous(classes, edge))
        after = indexing.following(tf.where(part_starts, edge, classes), edge)
        codes = take(self._codes.reshape(-1), (before * count + classes) * count + after)
        low_bits = tf.cast(codes, tf.uint8)
        is_last = low_bits >= _ENDS_PIECE
        splits = indexing.positions(tf.concat([[True], is_last], 0))
        doubted = tf.unique(indexing.search(splits, indexing.positions(codes >= _DOUBT), "right")).y
        symbols = tf.bitwise.bitwise_and(low_bits, _MAX_SYMBOLS - 1)
        return _Pieces(symbols, is_last, splits, doubted - 1)

    def _search(self, pieces: _Pieces) -> tuple[tf.Tensor, tf.Tensor, tf.Tensor]:
        """Where the matches in the doubted pieces start and end, and how many each has.

        A match costs RE2 140 ns, so it only sees the distinct pieces, which are few.
        """
        starts, stops = (take(pieces.splits, pieces.doubted + end) for end in (0, 1))
        distinct, which = tf.unique(texts.pack(pieces.symbols, starts, stops))
        fenced = tf.strings.regex_replace(distinct, self._regex, FENCE + rb"\0" + FENCE)
        fenced, bounds = texts.unpack(fenced, tf.uint8)
        fences = indexing.positions(fenced == ord(FENCE))
        firsts = indexing.search(fences, bounds)
        # A match's start and end in its piece.
        origins = indexing.repeat((bounds - firsts)[:-1], indexing.lengths_of(firsts))
        matches = tf.reshape(fences - tf.range(tf.size(fences)) - origins, [-1, 2])
        counts = take(indexing.lengths_of(firsts) // 2, which)
        index, _ = indexing.ranges(take(firsts // 2, which), counts)
        offsets = indexing.repeat(starts, counts)
        return take(matches[:, 0], index) + offsets, take(matches[:, 1], index) + offsets, counts


def _atoms(node: Node) -> Iterator[Char]:
    if isinstance(node, Char):
        yield node
    for child in tree.children(node):
        yield from _atoms(child)


def _classify(sets: set[char_sets.CharSet]) -> tuple[np.ndarray, np.ndarray]:
    """Groups the code points that no set tells apart: the class of each, and a member of each."""
    ordered = [char_sets.TEXT, *sorted(sets)]
    starts = np.unique([0, *(flip for chars in ordered for flip in chars if flip <= EDGE)])
    memberships = np.packbits([char_sets.contains(chars, starts) for chars in ordered], 0).T
    _, first, classes = np.unique(memberships, return_index=True, return_inverse=True, axis=0)
    if len(first) > _MAX_SYMBOLS:
        raise tree.Unsupported(f"more than {_MAX_SYMBOLS} kinds of character")
    # The last start is EDGE, and the table's last entry stands for everything up to it.
    sizes = np.diff(starts[:-1], append=starts[-2] + 1)
    table = np.repeat(classes.reshape(-1)[:-1].astype(np.uint8), sizes)
    return table, starts[first]


def _name_symbols(atoms: list[Char], examples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The symbol for each class before, own class and class after; and which each atom accepts.

    An axis that no atom asks about has size 1.
    """
    fits, axes = [], []
    for field in ("before", "after"):
        fit = np.array([char_sets.contains(getattr(atom, field), examples) for atom in atoms])
        distinct, which = np.unique(fit, return_inverse=True, axis=1)
        asked = any(getattr(atom, field) != ANYTHING for atom in atoms)
        fits.append(distinct)
        axes.append(which.reshape(-1) if asked else np.zeros(1, int))
    before, after = fits
    if before.shape[1] * after.shape[1] > _MAX_CONTEXTS:
        raise tree.Unsupported(f"more than {_MAX_CONTEXTS} kinds of context to look around for")
    own = np.array([char_sets.contains(atom.chars, examples) & (examples < EDGE) for atom in atoms])
    truth = before[:, :, None, None] & own[:, None, :, None] & after[:, None, None, :]
    accepted, symbols = np.unique(truth.reshape(len(atoms), -1), return_inverse=True, axis=1)
    if accepted.shape[1] > _MAX_SYMBOLS:
        raise tree.Unsupported(f"more than {_MAX_SYMBOLS} kinds of character")
    symbols = symbols.reshape(truth.shape[1:]).astype(np.int32)
    return symbols[axes[0]][:, :, axes[1]], accepted


def _successors(symbols: np.ndarray) -> list[tuple[int, ...]]:
    """For each symbol, those that a text can have next."""
    count = symbols.shape[1]
    before, own, after = np.indices([count] * 3, sparse=True)
    first, second = np.zeros([2, count, count, symbols.max() + 1], np.float32)
    first[own, after, symbols] = second[before, own, symbols] = 1
    return [
        tuple(np.flatnonzero(row).tolist()) for row in np.tensordot(first, second, ([0, 1], [0, 1]))
    ]


def _spell(node: Node, symbols_of: dict[Char, np.ndarray]) -> str:
    """The pattern in RE2's syntax, over symbols."""
    parts = [_spell(child, symbols_of) for child in tree.children(node)]
    match node:
        case Char():
            listed = "".join(f"\\x{symbol:02X}" for symbol in np.flatnonzero(symbols_of[node]))
            return f"[{listed}]" if listed else r"\x{80}"
        case tree.Choice():
            return f"(?:{'|'.join(parts)})"
        case tree.Repeat(_, low, high, lazy):
            return f"(?:{parts[0]}){{{low},{high or ''}}}" + "?" * lazy
    return "".join(parts)


class _Reach(NamedTuple):
    """The classes that a match can start with, end with, and hold side by side."""

    first: np.ndarray
    last: np.ndarray
    pairs: np.ndarray


def _boundaries(node: Node, examples: np.ndarray) -> np.ndarray:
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
