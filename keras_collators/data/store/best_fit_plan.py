"""Best fit decreasing over a whole store, in time that doesn't grow with its examples.

Parts of one length can stand in for each other. So the plan is made from the count of each length,
and says only which lengths a row holds. Which part takes which place is drawn anew in each epoch.
With images, parts stand in for each other if they also have equally many, and the plan has to read
each example's count.
"""

import bisect
from collections.abc import Iterator
from typing import NamedTuple, Optional

import numpy as np
import tensorflow as tf

from keras_collators.data.store import shuffling
from keras_collators.data.store.arrays import HeldArray, bounds_of, owners, run_of, spans
from keras_collators.data.store.plans import RowPieces, StoredImages, TargetRuns, kept_lengths
from keras_collators.data.store.views import StoreView
from keras_collators.ops.splitting import question_too_long


class _Placed(NamedTuple):
    """Each of some rows takes `each` parts of one length: row r those from `base + r * each`."""

    earlier: Optional["_Placed"]
    size: int  # The number of the length.
    each: int
    base: int


# The first of some rows that hold the same lengths, the row after them, and what they hold.
_Rows = tuple[int, int, _Placed | None]


class BestFitPlan:
    def __init__(
        self, view: StoreView, capacity: int, overlong: str, max_images: int | None
    ) -> None:
        self._view, self._capacity = view, capacity
        groups = np.concatenate(list(_groups(view, capacity, overlong)))
        groups = groups[(groups[:, 0] > 0) & (groups[:, 1] > 0)]
        kinds = groups[:, 0] << 32 | groups[:, 6]
        order = np.argsort(kinds, kind="stable")
        groups, firsts = groups[order], np.unique(kinds[order], return_index=True)[1]
        before = bounds_of(groups[:, 1])
        lengths, images = groups[firsts, 0], groups[firsts, 6]
        bounds = np.append(before[firsts], before[-1])
        counts = np.diff(bounds)
        if max_images and images.max(initial=0) > max_images:
            raise ValueError(
                f"packed has max_images={max_images}, and a document has {images.max()} images in "
                "one row. Raise it."
            )
        sizes = np.stack([lengths, images * bool(max_images), counts], 1).tolist()
        patterns = sorted(_best_fit(sizes, capacity, max_images or 0))
        held = [list(_unwound(placed))[::-1] for _, _, placed in patterns]
        size, each, base = np.array([p for own in held for p in own], np.int64).reshape(-1, 3).T

        self.num_rows = patterns[-1][1] if patterns else 0
        self.num_tokens = int(lengths @ counts)
        self.most_images = max(
            (sum(int(images[p[0]]) * p[1] for p in own) for own in held), default=0
        )
        self._first_rows = HeldArray(np.array([first for first, _, _ in patterns], np.int64))
        self._held_bounds = HeldArray(bounds_of(np.array(list(map(len, held)), np.int64)))
        self._held = HeldArray(np.stack([each, base, bounds[size], counts[size]], 1))
        self._before = HeldArray(before[:-1])
        self._groups = HeldArray(np.column_stack([before[:-1], groups[:, 0], groups[:, 2:6]]))

    def pieces(self, rows: tf.Tensor, keys: tf.Tensor | None) -> RowPieces:
        pattern = run_of(self._first_rows.tensor(), rows)
        held = spans(self._held_bounds.take(pattern), self._held_bounds.take(pattern + 1))
        row = owners(held)
        each, base, first_part, count = tf.unstack(self._held.take(held.values), 4, 1)
        start = base + tf.gather(rows, row) * each
        places = spans(start, start + each)
        row, first_part, count = tf.unstack(
            tf.gather(tf.stack([row, first_part, count]), owners(places), axis=1), 3
        )
        place = places.values
        if keys is not None:
            own_keys = shuffling.subkeys(tf.gather(keys, row), first_part + 1)
            place = shuffling.permuted(place, count, own_keys)
        part = first_part + place
        group = self._groups.take(run_of(self._before.tensor(), part))
        before, length, rank, parts, offset, context = tf.unstack(group, 6, 1)
        within = part - before
        example = self._view.ranked_in_graph(rank + within // parts)
        source = self._view.contents.offsets.take(example) + offset
        return RowPieces(row, example, source + within % parts * self._capacity, length, context)


def _table(*columns: np.ndarray | int) -> np.ndarray:
    return np.stack(np.broadcast_arrays(*columns), 1).astype(np.int64)


def _groups(view: StoreView, capacity: int, overlong: str) -> Iterator[np.ndarray]:
    """Rows for the parts that are cut alike from documents of one length.

    The columns are the parts' length and count, the first document's rank by length, the parts of
    each document, the first one's offset in it, its context, and its images.
    """
    if view.contents.image_spans:
        yield from _groups_with_images(view, capacity, overlong)
        return
    lengths, counts = kept_lengths(view.lengths[:, 0], capacity, overlong), view.lengths[:, 1]
    ranks = bounds_of(counts)
    plain = len(lengths)
    if view.contents.runs is not None and overlong == "split":
        plain = int(lengths.searchsorted(capacity, "right"))
        targets = TargetRuns(view.contents, capacity)
        yield from _overlapping(view, np.arange(ranks[plain], ranks[-1]), capacity, targets, None)
    (whole, rest), counts, ranks = (
        np.divmod(lengths[:plain], capacity),
        counts[:plain],
        ranks[:plain],
    )
    yield _table(capacity, counts * whole, ranks, whole, 0, 0, 0)
    yield _table(rest, counts, ranks, 1, whole * capacity, 0, 0)


def _groups_with_images(view: StoreView, capacity: int, overlong: str) -> Iterator[np.ndarray]:
    targets = TargetRuns(view.contents, capacity)
    images = StoredImages(view.contents, targets, capacity)
    ranks = np.arange(view.in_order.count)
    begin, end = _bounds(view, ranks)
    is_long = end - begin > capacity
    if overlong == "split":
        if (longest := images.longest_question(begin[is_long], end[is_long])) > capacity:
            raise ValueError(question_too_long("packed", capacity).format(longest))
        yield from _overlapping(view, ranks[is_long], capacity, targets, images)
    cut = np.minimum(begin + capacity * (overlong == "truncate"), end)
    end = np.where(is_long, images.before(cut), end)
    lengths, counts = end - begin, images.count(begin, end)
    firsts = np.flatnonzero(np.diff(lengths, prepend=-1) | np.diff(counts, prepend=-1))
    yield _table(
        lengths[firsts], np.diff(firsts, append=len(ranks)), firsts, 1, 0, 0, counts[firsts]
    )


def _bounds(view: StoreView, ranks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    examples = view.ranked_on_host(ranks)
    return view.contents.offsets.host[examples], view.contents.offsets.host[examples + 1]


def _overlapping(
    view: StoreView,
    rank: np.ndarray,
    capacity: int,
    targets: TargetRuns,
    images: StoredImages | None,
) -> Iterator[np.ndarray]:
    """These parts follow the targets, so each is a group of its own."""
    begin, end = _bounds(view, rank)
    start, context, prompted = begin, begin * 0, targets.have_prompts(begin, end)
    while len(rank):
        cut = np.minimum(start + capacity, end)
        cut = images.before(cut) if images else cut
        useful = ~prompted | (targets.next_target(start + context) < cut)
        count = images.count(start, cut) if images else 0
        yield _table(cut - start, 1, rank, 1, start - begin, context, count)[useful]
        start, context = targets.resume(cut, begin, end, prompted)
        start, context = images.resume(start, context, begin) if images else (start, context)
        state = rank, begin, end, start, context, prompted
        rank, begin, end, start, context, prompted = (own[start < end] for own in state)


def _best_fit(sizes: list[list[int]], capacity: int, slots: int) -> Iterator[_Rows]:
    """Puts each part, longest first, into the fullest row with room, many rows at a time.

    `sizes` has a length, the slots for images that it needs, and its count.
    """
    # By the number of free slots, the amounts of room that some rows have.
    rooms: dict[int, list[int]] = {}
    with_room: dict[tuple[int, int], list[_Rows]] = {}
    num_rows = 0

    def keep(room: int, free: int, rows: _Rows) -> None:
        if (room, free) not in with_room:
            bisect.insort(rooms.setdefault(free, []), room)
        with_room.setdefault((room, free), []).append(rows)

    def fitting(length: int, need: int) -> Iterator[tuple[int, int, int]]:
        for free, own in rooms.items():
            if free >= need and (at := bisect.bisect_left(own, length)) < len(own):
                yield own[at], free, at

    for size in reversed(range(len(sizes))):
        length, need, count = sizes[size]
        left = count
        while left:
            room, free, at = min(fitting(length, need), default=(capacity, slots, -1))
            # A row stays the fullest one with room until no more of these parts fit.
            each = min(room // length, free // need if need else left, left)
            if at >= 0:
                first, stop, earlier = with_room[room, free].pop()
                if not with_room[room, free]:
                    del with_room[room, free], rooms[free][at]
            else:
                first, stop, earlier = num_rows, num_rows + left // each, None
                num_rows = stop
            end = min(stop, first + left // each)
            placed = _Placed(earlier, size, each, count - left - first * each)
            keep(room - each * length, free - each * need, (first, end, placed))
            if end < stop:
                keep(room, free, (end, stop, earlier))
            left -= (end - first) * each
    return (rows for own in with_room.values() for rows in own)


def _unwound(placed: _Placed | None) -> Iterator[tuple[int, int, int]]:
    while placed:
        yield placed[1:]
        placed = placed.earlier
