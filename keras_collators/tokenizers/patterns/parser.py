"""Reads a pattern as Oniguruma does, in the Ruby syntax that `tokenizers` asks it for."""

import functools
import re

from keras_collators.tokenizers.patterns import char_sets, tree
from keras_collators.tokenizers.patterns.char_sets import ANYTHING, EDGE, CharSet
from keras_collators.tokenizers.patterns.class_parser import ClassParser, fold_case
from keras_collators.tokenizers.patterns.tree import Assertion, Char, Malformed, Node, Unsupported

_MAX_DEPTH = 16
_AT_EDGE, _LINE_EDGE = char_sets.of(EDGE), char_sets.of(ord("\n"), EDGE)
# Ignoring case, each of these also matches one character, such as "ß" or "ﬁ".
_LIGATURES = ("ss", "st", "ff", "fi", "fl")


def parse(pattern: str) -> Node:
    parser = _Parser(pattern)
    node = parser.alternatives("", 0)
    if not parser.at_end:
        raise Malformed("a `)` that closes nothing")
    return node


class _Parser(ClassParser):
    _last_letter = ""

    def alternatives(self, flags: str, depth: int) -> Node:
        if depth > _MAX_DEPTH:
            raise Unsupported(f"groups nested more than {_MAX_DEPTH} deep")
        options = [self._sequence(flags, depth)]
        while self.take(r"\|"):
            self._last_letter = ""
            options.append(self._sequence(flags, depth))
        return tree.choice(*options)

    def _sequence(self, flags: str, depth: int) -> Node:
        items = []
        while not self.take(r"(?=[|)]|\Z)"):
            if found := self.take(r"\(\?([im]*)(?:-([im]+))?\)"):  # holds for the rest of the group
                items.append(self.alternatives(_with_flags(flags, found), depth + 1))
            else:
                items.append(self._repeated(self._atom(flags, depth)))
        return tree.concat(*items)

    def _repeated(self, node: Node) -> Node:
        for _ in range(3):
            if found := self.take(r"([?*+])([?+]?)"):
                low, high = {"?": (0, 1), "*": (0, None), "+": (1, None)}[found[1]]
                lazy, possessive = found[2] == "?", found[2] == "+"
            elif found := self.take(r"\{(?=,?[0-9])([0-9]{0,9})(,?)([0-9]{0,9})\}"):
                low = int(found[1] or 0)
                high = int(found[3]) if found[3] else None if found[2] else low
                lazy, possessive = bool(found[2] and self.take(r"\?")), False
                if high is not None and (high < low or high == 0):
                    raise Unsupported(f"the count `{found[0]}`")
                if self._last_letter in ("s", "f"):
                    raise Unsupported(f"`{self._last_letter}{found[0]}` with case ignored")
            else:
                return node
            # Oniguruma rewrites these in ways of its own.
            nested = isinstance(node, tree.Repeat) and (lazy or node.lazy)
            if nested or tree.can_be_empty(node):
                raise Unsupported(f"`{found[0]}` after a part that is lazy or can match nothing")
            node = tree.Repeat(node, low, high, lazy, possessive)
        raise Unsupported("three repetitions in a row")

    def _atom(self, flags: str, depth: int) -> Node:
        if self.take(r"\("):
            node = self._group(flags, depth + 1)
            if not self.take(r"\)"):
                raise Malformed("a `(` that is never closed")
            return node
        if found := self.take(r"[?*+]|\{(?=,?[0-9])[0-9]*,?[0-9]*\}"):
            raise Malformed(f"`{found[0][:20]}` with nothing to repeat")
        if found := self.take(r"[$^]|\\[AzbB]"):
            return _anchor(found[0])
        before, self._last_letter = self._last_letter, ""
        if self.take(r"\."):
            return Char(char_sets.complement(() if "m" in flags else char_sets.of(ord("\n"))))
        if self.take(r"\["):
            return Char(self.bracketed("i" in flags))
        if (chars := self.shorthand(in_class=False, ignore_case="i" in flags)) is not None:
            return Char(chars)
        code = self.literal()
        if "i" not in flags:
            return Char((code, code + 1))
        self._last_letter = chr(code).lower()
        if before + self._last_letter in _LIGATURES:
            raise Unsupported(f"`{before}{self._last_letter}` with case ignored")
        return Char(fold_case((code, code + 1)))

    def _group(self, flags: str, depth: int) -> Node:
        if found := self.take(r"\?(<?)([=!])"):
            behind, source = bool(found[1]), f"({found[0]}...)"
            seen = _one_character(self.alternatives(flags, depth), behind, source)
            seen = seen if found[2] == "=" else char_sets.complement(seen, ANYTHING)
            return Assertion(source, ((seen, ANYTHING) if behind else (ANYTHING, seen),))
        if found := self.take(r"\?([im]*)(?:-([im]+))?:"):
            flags = _with_flags(flags, found)
        elif not self.take(r"\?<[A-Za-z_]\w*>") and (found := self.take(r"[?*].?")):
            raise Unsupported(f"the group `({found[0]}`")
        return self.alternatives(flags, depth)


def _with_flags(flags: str, found: re.Match[str]) -> str:
    return "".join(set(flags + found[1]) - set(found[2] or ""))


@functools.cache
def _anchor(source: str) -> Assertion:
    word = ClassParser(r"\w").shorthand(in_class=False, ignore_case=False) or ()
    other = char_sets.complement(word, ANYTHING)
    pairs = {
        "^": ((_LINE_EDGE, char_sets.TEXT),),
        "$": ((ANYTHING, _LINE_EDGE),),
        r"\A": ((_AT_EDGE, ANYTHING),),
        r"\z": ((ANYTHING, _AT_EDGE),),
        r"\b": ((word, other), (other, word)),
        r"\B": ((word, word), (other, other)),
    }
    return Assertion(source, pairs[source])


def _one_character(node: Node, behind: bool, source: str) -> CharSet:
    """What a look-around accepts as the neighbouring character."""
    match node:
        case Char(chars):
            return chars
        case tree.Choice(options):
            return char_sets.union(_one_character(option, behind, source) for option in options)
        case Assertion(_, [(before, after)]) if (after if behind else before) == ANYTHING:
            return before if behind else after
    raise Unsupported(f"a look-around `{source}` of other than one character")
