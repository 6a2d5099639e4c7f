"""Joins parts into a store, in the order of the data."""

import collections
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from keras_collators import keys
from keras_collators.data.store import writing
from keras_collators.data.store.preparing import invalid_rows, kept_values
from keras_collators.data.store.preparing.inputs import Input
from keras_collators.data.store.preparing.kept_values import Form
from keras_collators.data.store.preparing.part_files import KEPT, MADE, PartFile
from keras_collators.data.store.stored_features import FlatFeature

Parts = Callable[[], Iterator[tuple[Input, PartFile]]]


class Joining:
    """Reads the parts' headers at once. The form that most rows have is that of the store."""

    def __init__(self, parts: Parts, skip_invalid: bool) -> None:
        self._parts, self.rows = parts, 0
        counts: collections.Counter[Form] = collections.Counter()
        types: dict[Any, set[Any]] = collections.defaultdict(set)
        for _, part in parts():
            self.rows += part.rows
            for form, group in part.groups.items():
                counts[form] += group["rows"]
                types[form] |= {(o, n, own[0]) for o in (MADE, KEPT) for n, own in group[o].items()}
        if not self.rows:
            raise ValueError("prepare: the data has no rows.")
        self._forms, totals = kept_values.settled(counts), collections.Counter[Form]()
        for form, count in counts.items():
            totals[self._forms[form]] += count
        [(self._form, good)] = totals.most_common(1) or [(Form("", ()), 0)]
        self.skipped = self.rows - good
        if not good or (self.skipped and not skip_invalid):
            which = f", of {self.rows:,}" if good else ", and no other is left"
            raise invalid_rows.error(self._faults(), self.skipped, which, can_skip=bool(good))
        found = {own for form in counts if self._fits(form) for own in types[form]}
        made = {name for origin, name, _ in found if origin == MADE}
        self._is_weighted = keys.LOSS_WEIGHTS in made
        self._dtypes = {
            name: kept_values.common_dtype({d for o, n, d in found if (o, n) == (KEPT, name)})
            for name, _ in self._form.shapes
        }
        if taken := sorted(made & self._dtypes.keys() - {keys.LOSS_WEIGHTS}):
            raise ValueError(f"prepare: the layer makes {taken} itself. Don't keep such a column.")

    def write(self, folder: Path, facts: Mapping[str, Any]) -> None:
        if self.skipped:
            with open(folder / invalid_rows.INVALID, "w", encoding="utf-8", newline="\n") as file:
                file.writelines(f"{json.dumps(fault)}\n" for fault in self._faults())
        counts = {"rows": self.rows, "skipped_rows": self.skipped}
        writing.write_store(folder, self._chunks(), {**facts, **counts})

    def _fits(self, form: Form) -> bool:
        return self._forms[form] == self._form

    def _faults(self) -> Iterator[invalid_rows.Fault]:
        for source, part in self._parts():
            causes = dict(part.faults)
            for form in (form for form in part.groups if not self._fits(form)):
                cause = f"it has {form}, where most rows have {self._form}. Make them alike"
                if form.layout == self._form.layout:
                    if lacked := sorted(dict(self._form.shapes).keys() - dict(form.shapes).keys()):
                        cause = f"it has no `{lacked[0]}`, and most rows do. Give it one"
                    cause += ", or leave the column out with `columns`"
                causes |= dict.fromkeys(part.sources(form)[0].tolist(), cause)
            places: Any = part.places() if causes else []
            yield from (invalid_rows.fault(source, places[n], causes[n]) for n in sorted(causes))

    def _chunks(self) -> Iterator[writing.Chunk]:
        first, shapes = 0, dict(self._form.shapes)
        for _, part in self._parts():
            for form in filter(self._fits, part.groups):
                (rows, hashes), made = part.sources(form), part.features(form, MADE)
                kept = {
                    name: kept_values.conformed(feature, shapes[name], self._dtypes[name])
                    for name, feature in part.features(form, KEPT).items()
                }
                if keys.OVERFLOW_TO_SAMPLE_MAPPING in made:
                    made[keys.OVERFLOW_TO_SAMPLE_MAPPING] = FlatFeature(rows + first, (), "int64")
                if self._is_weighted:
                    made[keys.LOSS_WEIGHTS] = _weights(made, kept.get(keys.LOSS_WEIGHTS))
                yield kept | made, hashes
            first += part.rows


def _weights(made: Mapping[str, FlatFeature], of_rows: FlatFeature | None) -> FlatFeature:
    """Once any message has a weight, every token has one. A row's own weight multiplies them."""
    values, lengths, _ = made.get(keys.LOSS_WEIGHTS) or made[keys.COMPLETION_MASK]
    factors = np.repeat(of_rows.values, lengths[0]).astype(np.float32) if of_rows else 1
    return FlatFeature(values.astype(np.float32) * factors, lengths, "float32")
