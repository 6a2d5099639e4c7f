"""Reads the parts of a pattern that stand for one character: escapes and classes."""

import functools
import re
import string

from keras_collators.tokenizers.patterns import char_sets
from keras_collators.tokenizers.patterns.char_sets import CharSet
from keras_collators.tokenizers.patterns.tree import Malformed, Unsupported

_MAX_DEPTH = 8
_MAX_PROPERTIES = 128
_CONTROLS = {"t": 9, "n": 10, "v": 11, "f": 12, "r": 13, "a": 7, "b": 8, "e": 27}
_SHORTHANDS = {"d": "digit", "h": "xdigit", "s": "space", "w": "word"}
_POSIX = "alnum|alpha|ascii|blank|cntrl|digit|graph|lower|print|punct|space|upper|word|xdigit"
# Outside brackets, Oniguruma takes these for word characters too.
_LATIN1_NUMBERS = char_sets.of(*map(ord, "²³¹¼½¾"))
_OTHER_CASES = {"k": "\N{KELVIN SIGN}", "s": "\N{LATIN SMALL LETTER LONG S}"}


class ClassParser:
    def __init__(self, pattern: str) -> None:
        self._pattern, self._place, self._properties = pattern, 0, 0

    @property
    def at_end(self) -> bool:
        return self._place == len(self._pattern)

    def take(self, syntax: str) -> re.Match[str] | None:
        """Moves past `syntax`, if that comes next."""
        found = re.compile(syntax, re.DOTALL | re.ASCII).match(self._pattern, self._place)
        self._place = found.end() if found else self._place
        return found

    def literal(self) -> int:
        if found := self.take(r"\\(?:x\{(\w{1,8})\}|x([0-7]\w)|u(\w{4}))"):
            digits = found[1] or found[2] or found[3]
            code = int(digits, 16) if set(digits) <= set(string.hexdigits) else char_sets.EDGE
            if code >= char_sets.EDGE or 0xD800 <= code < 0xE000:
                raise Unsupported(f"the escape `{found[0]}`")
            return code
        if found := self.take(r"\\([0-9A-Za-z])"):
            if found[1] not in _CONTROLS:
                raise Unsupported(f"the escape `{found[0]}`")
            return _CONTROLS[found[1]]
        if found := self.take(r"\\(.)|([^\\])"):
            return ord(found[1] or found[2])
        raise Malformed("an end in the middle of a class or an escape")

    def shorthand(self, in_class: bool, ignore_case: bool = False) -> CharSet | None:
        r"""The class that comes next, such as \s or \p{Lu}, if one does."""
        if found := self.take(r"\\([dhswDHSW])"):
            name, negated = _SHORTHANDS[found[1].lower()], found[1].isupper()
        elif found := self.take(r"\\([pP])\{(\^?)([\w -]{1,40})\}"):
            name, negated = found[3], (found[1] == "P") != bool(found[2])
            if ignore_case:
                raise Unsupported(f"`{found[0]}` with case ignored")
        elif in_class and (found := self.take(rf"\[:(\^?)({_POSIX}):\]")):
            name, negated = found[2].replace("punct", "posixpunct"), bool(found[1])
        else:
            return None
        chars = char_sets.named(name)
        if chars is None:
            raise Unsupported(f"the property `{found[0]}`")
        self._properties += 1
        if self._properties > _MAX_PROPERTIES:
            raise Unsupported(f"more than {_MAX_PROPERTIES} named classes")
        if not in_class and chars == char_sets.named("word"):
            chars = char_sets.union([chars, _LATIN1_NUMBERS])
        return char_sets.complement(chars) if negated else chars

    def bracketed(self, ignore_case: bool, depth: int = 0) -> CharSet:
        """The class whose `[` has just been read."""
        if depth > _MAX_DEPTH:
            raise Unsupported(f"classes nested more than {_MAX_DEPTH} deep")
        negated = self.take(r"\^")
        operands = [self._members(depth, first=True)]
        while self.take("&&"):
            operands.append(self._members(depth, first=False))
        self.take(r"\]")
        chars = functools.reduce(char_sets.intersection, operands)
        chars = fold_case(chars) if ignore_case else chars
        return char_sets.complement(chars) if negated else chars

    def _members(self, depth: int, first: bool) -> CharSet:
        parts = [char_sets.of(ord("]"))] if first and self.take(r"\](?!-)") else []
        while not self.take(r"(?=\]|&&)"):
            chars = self.shorthand(in_class=True)
            if chars is None and (found := self.take(r"\[:[^\]]{0,20}:\]")):
                raise Unsupported(f"the class `{found[0]}`")
            if chars is None and self.take(r"\["):
                chars = self.bracketed(False, depth + 1)
            if chars is not None and self.take(r"-(?!\])"):
                raise Unsupported("a `-` after a class")
            parts.append(self._range() if chars is None else chars)
        if not parts:
            raise Unsupported("an empty class")
        return char_sets.union(parts)

    def _range(self) -> CharSet:
        first = last = self.literal()
        if self.take(r"-(?!\]|&&)"):
            if self.take(r"\["):
                raise Unsupported("a `-` before a class")
            last = self.literal()
        if last < first:
            raise Malformed(f"a range that runs backwards, from {chr(first)!r} to {chr(last)!r}")
        return first, last + 1


def fold_case(chars: CharSet) -> CharSet:
    """With the other cases of its ASCII letters. Other letters can fold to several characters."""
    if chars[-1:] > (128,) and char_sets.intersection(chars, _foreign_letters()):
        raise Unsupported("letters beyond ASCII with case ignored")
    codes = char_sets.members(char_sets.intersection(chars, (0, 128)) or (0, 0))
    letters = {chr(code).lower() for code in codes if chr(code).isalpha()}
    cases = "".join(letter + letter.upper() + _OTHER_CASES.get(letter, "") for letter in letters)
    return char_sets.union([chars, char_sets.of(*map(ord, cases))])


@functools.cache
def _foreign_letters() -> CharSet:
    return char_sets.intersection(char_sets.known("alpha", "m"), (128, char_sets.EDGE))
