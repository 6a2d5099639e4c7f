"""Writes examples into a folder, as the files of a store."""

import collections
import contextlib
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

from keras_collators import keys
from keras_collators.data.store import contents, manifest, megatron
from keras_collators.data.store.arrays import MappedArray, bounds_of, chunks
from keras_collators.data.store.stored_features import FlatFeature
from keras_collators.features import table

# The features of some examples, and a uint64 hash of the row that each came from.
Chunk = tuple[Mapping[str, FlatFeature], np.ndarray]

_PAIR_IDS = (keys.PROMPT_IDS, keys.CHOSEN_IDS, keys.REJECTED_IDS)
_PAIR_MASKS = (keys.CHOSEN_ASSISTANT_MASKS, keys.REJECTED_ASSISTANT_MASKS)
_FLAGS = (
    *(keys.COMPLETION_MASK, *_PAIR_MASKS, keys.SPECIAL_TOKENS_MASK),
    *(keys.VISION_MASK, keys.PROMPT_VISION_MASK),
)


def write_store(folder: Path, examples: Iterable[Chunk], facts: Mapping[str, Any]) -> None:
    """Overwrites what an unfinished attempt left. The files don't depend on where chunks end.

    Args:
        examples: At least one chunk. All have the same features, types and numbers of axes.
        facts: JSON values for the manifest. Readers look at `tokenizer`, with its `vocab_size`,
            `pad_token_id`, `bos_token_id`, `eos_token_id` and a hash as `vocabulary`, and at
            `layer`, `sources` (each with a `name`) and `skipped_rows`.
    """
    with contextlib.ExitStack() as stack:
        writer = _Writer(folder, stack, facts["tokenizer"]["vocab_size"])
        for features, hashes in examples:
            writer.add(features, hashes)
    files = writer.files
    for name in writer.ids:
        own = writer.features[name]
        if len(own["offsets"]) == 1:
            index = Path(folder, own["values"]).with_suffix(".idx")
            with open(index, "wb") as file:
                megatron.write_index(file, writer.read(own["offsets"][0]), files[own["values"]][0])
            files[index.name] = "uint8", [index.stat().st_size]
    if writer.aligned:
        offsets = writer.read(writer.features[keys.INPUT_IDS]["offsets"][0])
        files |= _write_by_length(folder, offsets)
    listed = {"features": writer.features, "ids": writer.ids, "aligned": writer.aligned}
    count = files[contents.HASHES][1][0]
    manifest.write_manifest(folder, {"examples": count, "facts": facts, **listed, "files": files})


class _Writer:
    def __init__(self, folder: Path, stack: contextlib.ExitStack, vocab_size: int) -> None:
        self._folder, self._stack = folder, stack
        self._id_type = "uint16" if vocab_size <= 2**16 else "int32"
        self._open: dict[str, BinaryIO] = {}
        self._ends: dict[str, int] = collections.Counter()
        self.files: dict[str, tuple[str, list[int]]] = {}
        self.features: dict[str, dict[str, Any]] = {}
        self.ids: list[str] = []
        self.aligned: list[str] = []

    def add(self, features: Mapping[str, FlatFeature], hashes: np.ndarray) -> None:
        if not self.features:
            self._begin(features)
        self._append(contents.HASHES, hashes.astype(np.uint64))
        self._append(contents.TARGETS, _count_targets(features, len(hashes)).astype(np.int32))
        self.aligned = [name for name in self.aligned if _lines_up(features, name)]
        if keys.COMPLETION_MASK in self.aligned:
            first = self._ends[self.features[keys.INPUT_IDS]["offsets"][0]]
            self._add_runs(features, first)
        for name, own in self.features.items():
            values, lengths, _ = features[name]
            stored = self._id_type if name in self.ids else values.dtype
            self._append(own["values"], values.astype("uint8" if name in _FLAGS else stored))
            for file, counts in zip(own["offsets"], lengths, strict=True):
                bounds = bounds_of(counts) + self._ends[file]
                self._append(file, bounds[file in self.files :])
                self._ends[file] = int(bounds[-1])

    def read(self, name: str) -> np.ndarray:
        dtype, shape = self.files[name]
        return MappedArray(str(self._folder / name), dtype, tuple(shape)).host

    def _add_runs(self, features: Mapping[str, FlatFeature], first: int) -> None:
        lengths = features[keys.INPUT_IDS].lengths[0]
        self._append(contents.RUNS, _runs(_is_target(features), lengths) + first)
        if keys.VISION_MASK in self.aligned and keys.IMAGES in features:
            starts, ends = _runs(features[keys.VISION_MASK].values != 0, lengths).T
            # PaliGemma's image opens its example, with no token before it.
            starts = starts - ~np.isin(starts, bounds_of(lengths))
            self._append(contents.IMAGE_STARTS, starts + first)
            self._append(contents.IMAGE_ENDS, ends + 1 + first)

    def _begin(self, features: Mapping[str, FlatFeature]) -> None:
        for number, (name, feature) in enumerate(sorted(features.items())):
            # A column's name is the user's text, and may be no name for a file.
            stem = (
                name
                if name in table.KEYS and re.fullmatch("[a-z_]+", name)
                else f"feature-{number}"
            )
            offsets = [f"{stem}.offsets{axis}" for axis in range(len(feature.lengths))]
            own = {"dtype": feature.dtype, "values": f"{stem}.bin", "offsets": offsets}
            self.features[name] = own
            if name.endswith(keys.INPUT_IDS) or name in _PAIR_IDS:
                self.ids.append(name)
        self.aligned = list(self.features) if keys.INPUT_IDS in features else []

    def _append(self, name: str, values: np.ndarray) -> None:
        if name not in self._open:
            self._open[name] = self._stack.enter_context((self._folder / name).open("wb"))
            self.files[name] = values.dtype.name, [0, *values.shape[1:]]
        dtype, shape = self.files[name]
        if (dtype, shape[1:]) != (values.dtype.name, list(values.shape[1:])):
            raise TypeError(f"'{name}' holds {dtype} {shape}, not {values.dtype} {values.shape}.")
        self._open[name].write(values.tobytes())
        shape[0] += len(values)


def _lines_up(features: Mapping[str, FlatFeature], name: str) -> bool:
    own, ids = features[name].lengths, features[keys.INPUT_IDS].lengths
    return len(own) == len(ids) == 1 and np.array_equal(own[0], ids[0])


def _is_target(features: Mapping[str, FlatFeature]) -> np.ndarray:
    flags = features[keys.COMPLETION_MASK].values != 0
    if keys.LOSS_WEIGHTS in features and _lines_up(features, keys.LOSS_WEIGHTS):
        flags &= features[keys.LOSS_WEIGHTS].values != 0
    return flags


def _count_targets(features: Mapping[str, FlatFeature], count: int) -> np.ndarray:
    """Nothing predicts an example's first token, so that is no target."""

    def flagged(flags: np.ndarray, lengths: np.ndarray, skip: int) -> np.ndarray:
        before, bounds = bounds_of(flags), bounds_of(lengths)
        return before[bounds[1:]] - before[np.minimum(bounds[:-1] + skip, bounds[1:])]

    if keys.COMPLETION_MASK in features:
        return flagged(_is_target(features), features[keys.INPUT_IDS].lengths[0], 1)
    if keys.INPUT_IDS in features:
        return np.maximum(features[keys.INPUT_IDS].lengths[0] - 1, 0)
    masks = [features[name] for name in _PAIR_MASKS if name in features]
    return sum((flagged(m.values != 0, m.lengths[0], 0) for m in masks), np.zeros(count, int))


def _runs(flags: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The start and end of each run of flags. None goes past the end of its example."""
    continues = np.zeros(len(flags) + 1, bool)
    continues[1:-1] = flags[1:] & flags[:-1]
    continues[bounds_of(lengths)] = False
    starts, lasts = (np.flatnonzero(flags & ~side) for side in (continues[:-1], continues[1:]))
    return np.stack([starts, lasts + 1], 1)


def _write_by_length(folder: Path, offsets: np.ndarray) -> dict[str, tuple[str, list[int]]]:
    """A counting sort into a file, so that memory doesn't grow with the examples."""
    count = len(offsets) - 1
    totals: collections.Counter[int] = collections.Counter()
    for part in chunks(count):
        found = np.unique(np.diff(offsets[part.start : part.stop + 1]), return_counts=True)
        totals.update(dict(zip(found[0].tolist(), found[1].tolist(), strict=True)))
    lengths = np.array(sorted(totals.items()), np.int64).reshape(-1, 2)
    (folder / contents.LENGTHS).write_bytes(lengths.tobytes())
    places = dict(zip(lengths[:, 0].tolist(), bounds_of(lengths[:, 1]).tolist(), strict=False))
    with open(folder / contents.BY_LENGTH, "wb") as file:
        for part in chunks(count):
            order, own = contents.sorted_by_length(np.diff(offsets[part.start : part.stop + 1]))
            runs = np.split(order.astype(np.int64) + part.start, np.cumsum(own[:-1, 1]))
            for length, run in zip(own[:, 0].tolist(), runs, strict=True):
                file.seek(8 * places[length])
                file.write(run.data)
                places[length] += len(run)
    return {contents.LENGTHS: ("int64", [*lengths.shape]), contents.BY_LENGTH: ("int64", [count])}
