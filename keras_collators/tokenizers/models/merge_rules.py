"""Reads BPE's rules, and finds those that can ever apply.

Many files list every way to make a piece. Only the one that the piece's own text takes is used.
"""

import itertools
import operator
import reprlib
from typing import Any

import numpy as np

from keras_collators.tokenizers.loading.json_object import JsonObject
from keras_collators.tokenizers.models import segmentation
from keras_collators.tokenizers.models.merges import pair_keys

_CHUNK = 1024  # So many merges are read at a time, which keeps their strings in the cache.
_MAX_STEPS = 20_000  # Llama 3 takes about 900.


def read(model: JsonObject, vocabulary: dict[str, int]) -> np.ndarray:
    """The left, right and merged id of each rule, by rank."""
    merges = model.get("merges", list)
    rules = np.empty([len(merges), 3], np.int64)
    for start in range(0, len(merges), _CHUNK):
        parts = _parts(model, merges[start : start + _CHUNK])
        merged = map(operator.add, parts[::2], parts[1::2])
        try:
            ids = np.array(operator.itemgetter(*parts, *merged)(vocabulary), np.int64)
        except KeyError as error:
            segmentation.id_of(model, vocabulary, error.args[0])
        rules[start : start + _CHUNK, :2] = ids[: len(parts)].reshape(-1, 2)
        rules[start : start + _CHUNK, 2] = ids[len(parts) :]
    keys = pair_keys(rules[:, 0], rules[:, 1])
    if np.diff(np.sort(keys)).all():
        return rules
    # A repeated rule has the rank of its last mention.
    _, last = np.unique(keys[::-1], return_index=True)
    return rules[np.sort(len(rules) - 1 - last)]


def _parts(model: JsonObject, merges: list[Any]) -> list[str]:
    """The two pieces of each merge, in turn. Files write one as "a b" or as ["a", "b"]."""
    spaces = map(str.count, merges, itertools.repeat(" "))
    are_joined = set(map(type, merges)) == {str} and set(spaces) == {1}
    if are_joined and all(parts := " ".join(merges).split(" ")):
        return parts
    parts = []
    for merge in merges:
        pair = merge.split(" ") if type(merge) is str else merge
        if type(pair) is not list or list(map(type, pair)) != [str, str] or not all(pair):
            model.raise_invalid(f"needs two pieces in each merge, and has {reprlib.repr(merge)}")
        parts += pair
    return parts


class Derivations:
    """How each piece is made from its own text, worked out from the rules with no text at all.

    A rule makes its piece if the text of each part merges into that part, and no rule joins the
    two texts before both are done. So short pieces decide for longer ones. `lengths` is by id.

    Attributes:
        whole: For each id, whether its text is known to merge into it.
        useful: For each rule, whether it may ever apply.
    """

    def __init__(self, rules: np.ndarray, lengths: np.ndarray) -> None:
        self.whole, self.useful = lengths == 1, np.ones(len(rules), bool)
        keys = pair_keys(rules[:, 0], rules[:, 1])
        self._ranks = np.argsort(keys)
        self._keys, self._steps = keys[self._ranks], 0
        # The worst rank among the merges that make a piece. Of two pieces, the one with the lower
        # peak is finished first, or else the left one.
        self._peaks = np.full(len(lengths), -1)
        # For a piece on the left of a joint and for one on its right: its part at the joint, and
        # the rank before which a rule across the joint takes that part first.
        self._inner, self._limits = np.zeros([2, 2, len(lengths)], np.int64)

        sizes = lengths[rules[:, 2]].astype(np.int16)
        order = np.argsort(sizes, kind="stable")
        for ranks in np.split(order, np.flatnonzero(np.diff(sizes[order])) + 1):
            if self._steps > _MAX_STEPS:
                break
            self.useful[ranks] = False
            ranks = ranks[self.whole[rules[ranks, 0]] & self.whole[rules[ranks, 1]]]
            ranks = ranks[self._stay_apart(rules[ranks, 0], rules[ranks, 1])]
            self._record(ranks, *rules[ranks].T)

    def _stay_apart(self, left: np.ndarray, right: np.ndarray) -> np.ndarray:
        """Undoes the merges at each joint, the latest first, and looks for a rule across it.

        th|ere  ->  th|er  ->  th|e  ->  h|e      Each pair may merge before the one ahead of it.
        """
        apart, at = np.ones(len(left), bool), np.arange(len(left))
        while len(at):
            self._steps += 1
            left_peaks, right_peaks = self._peaks[left], self._peaks[right]
            going = np.flatnonzero((np.maximum(left_peaks, right_peaks) >= 0) & apart[at])
            on_left = (left_peaks > right_peaks)[going]
            at, left, right = at[going], left[going], right[going]
            limits = np.where(on_left, self._limits[0][left], self._limits[1][right])
            left = np.where(on_left, self._inner[0][left], left)
            right = np.where(on_left, right, self._inner[1][right])
            keys = pair_keys(left, right)
            found = np.searchsorted(self._keys[:-1], keys)
            apart[at] = (self._keys[found] != keys) | (self._ranks[found] >= limits)
        return apart

    def _record(
        self, ranks: np.ndarray, left: np.ndarray, right: np.ndarray, merged: np.ndarray
    ) -> None:
        self.useful[ranks] = self.whole[merged] = True
        left_peaks, right_peaks = self._peaks[left], self._peaks[right]
        self._peaks[merged] = np.maximum(ranks, np.maximum(left_peaks, right_peaks))
        self._inner[:, merged] = right, left
        # A part waits for this merge, and for the other part if that is finished later.
        waits_for_left = np.where(left_peaks > right_peaks, left_peaks, -1)
        waits_for_right = np.where(left_peaks > right_peaks, -1, right_peaks)
        self._limits[0][merged] = np.maximum(ranks, waits_for_left)
        # Among equal ranks the leftmost pair merges, and the joint is left of this piece.
        self._limits[1][merged] = np.maximum(ranks, waits_for_right) + 1
