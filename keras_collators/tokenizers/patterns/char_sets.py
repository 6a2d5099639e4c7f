"""Sets of code points, as the ascending places where membership flips: (65, 91) is A to Z."""

import functools
import re
from collections.abc import Iterable

import numpy as np

from keras_collators.tokenizers.patterns import unicode_properties

CharSet = tuple[int, ...]

EDGE = 0x110000  # what a look-around sees beyond either end of the text
TEXT: CharSet = (0, EDGE)
ANYTHING: CharSet = (0, EDGE + 1)

_ALIASES = """
letter:l casedletter:lc uppercaseletter:lu lowercaseletter:ll titlecaseletter:lt modifierletter:lm
otherletter:lo mark:m nonspacingmark:mn spacingmark:mc enclosingmark:me number:n decimalnumber:nd
letternumber:nl othernumber:no punctuation:p symbol:s separator:z spaceseparator:zs other:c
control:cc format:cf alphabetic:alpha uppercase:upper lowercase:lower whitespace:space digit:nd
cntrl:cc punct:p
"""


def of(*codes: int) -> CharSet:
    return union((code, code + 1) for code in codes)


def contains(chars: CharSet, codes: np.ndarray) -> np.ndarray:
    return np.searchsorted(chars, codes, side="right") % 2 == 1


def union(sets: Iterable[CharSet]) -> CharSet:
    flips = np.array([flip for chars in set(sets) for flip in chars], np.int64)
    places = np.unique(flips)
    starts, ends = (np.searchsorted(np.sort(flips[i::2]), places, side="right") for i in (0, 1))
    return tuple(places[np.diff(starts > ends, prepend=False)].tolist())


def complement(chars: CharSet, within: CharSet = TEXT) -> CharSet:
    """`chars` must lie `within`."""
    return tuple(sorted(set(chars) ^ set(within)))


def intersection(first: CharSet, second: CharSet) -> CharSet:
    outside = union(complement(chars, ANYTHING) for chars in (first, second))
    return complement(outside, ANYTHING)


def named(name: str) -> CharSet | None:
    """A general category, a script or a POSIX class, as Oniguruma has it."""
    name = re.sub("[ _-]", "", name.lower())
    return _named(dict(pair.split(":") for pair in _ALIASES.split()).get(name, name))


@functools.lru_cache(128)
def _named(name: str) -> CharSet | None:
    if name not in unicode_properties.PROPERTIES:
        return None
    bounds = ([int(code, 16) for code in item.split("-")] for item in ranges(name).split())
    return union((pair[0], pair[-1] + 1) for pair in bounds)


def ranges(name: str) -> str:
    """A property of the table, written as the classes of `unicode_classes` are."""
    items = unicode_properties.PROPERTIES[name].split()
    return " ".join(ranges(item) if item.islower() else item for item in items)


def known(*names: str) -> CharSet:
    """The union of properties that the table is sure to have."""
    return union(named(name) or () for name in names)


def members(chars: CharSet) -> np.ndarray:
    return np.flatnonzero(contains(chars, np.arange(chars[-1])))
