"""What a prepared folder or a Megatron pair holds, in one form."""

import abc
import functools
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from keras_collators.data.hashing import mixed
from keras_collators.data.store import manifest, megatron
from keras_collators.data.store.arrays import HeldArray, MappedArray
from keras_collators.data.store.stored_features import StoredFeature
from keras_collators.keys import IMAGES, INPUT_IDS, PROMPT_VISION_MASK, VISION_MASK
from keras_collators.ops import checks

# The files that a store has beside its features.
HASHES, TARGETS, RUNS = "index.hashes", "index.targets", "index.runs"
BY_LENGTH, LENGTHS = "index.by_length", "index.lengths"
IMAGE_STARTS, IMAGE_ENDS = "index.image_starts", "index.image_ends"
_HASHED_TOKENS = 16


class Contents(abc.ABC):
    """The whole of a store, whichever of its examples are in use.

    Attributes:
        facts: What `prepare` recorded of the sources, the layer and its `tokenizer`.
        ids: The features that hold ids.
        aligned: The features that have a value for each of the `input_ids`.
        runs: The start and end of each run of targets in the flat ids. None for plain text.
        image_spans: Where each image's tokens start and end in the flat ids, with the two that open
            and close it. None unless there is a `vision_mask`.
        identity: Changes if the files do.
    """

    path: str
    count: int
    features: dict[str, StoredFeature]
    facts: dict[str, Any]
    ids: list[str]
    aligned: list[str]
    runs: np.ndarray | None = None
    image_spans: tuple[HeldArray, HeldArray] | None = None
    identity: int

    @property
    def has_images(self) -> bool:
        """A column that was only kept may also be named `images`."""
        masks = self.features.keys() & {VISION_MASK, PROMPT_VISION_MASK}
        return IMAGES in self.features and bool(masks)

    @property
    def offsets(self) -> HeldArray:
        return self.features[INPUT_IDS].offsets[0]

    def tokens(self, examples: slice, names: Sequence[str] = ()) -> np.ndarray:
        """How many ids each example has in these features, or in all."""
        counts = np.zeros(examples.stop - examples.start, np.int64)
        for name in names or self.ids:
            bounds = np.arange(examples.start, examples.stop + 1)
            for offsets in self.features[name].offsets:
                bounds = offsets.host[bounds]
            counts += np.diff(bounds)
        return counts

    @property
    @abc.abstractmethod
    def by_length(self) -> tuple[HeldArray, np.ndarray]:
        """The examples from the shortest to the longest, and rows of a length and its count."""

    @abc.abstractmethod
    def hashes(self, examples: slice) -> np.ndarray:
        """64 bits of each example's content."""

    @abc.abstractmethod
    def targets(self, examples: slice) -> np.ndarray:
        """How many targets each example has."""

    @abc.abstractmethod
    def verify(self) -> None: ...

    def unchanged(self) -> list[tf.Operation]:
        """In a graph, which opens the files by name at each step, checks that they are these."""
        return []


class PreparedFolder(Contents):
    def __init__(self, folder: Path) -> None:
        self.path, self._manifest = str(folder), manifest.read_manifest(folder)
        manifest.check_files(folder, self._manifest)
        self.count, self.facts, self.ids, self.aligned, self.identity = (
            self._manifest[key] for key in ("examples", "facts", "ids", "aligned", "identity")
        )
        self._files = files = {
            name: MappedArray(str(folder / name), dtype, tuple(shape))
            for name, (dtype, shape) in self._manifest["files"].items()
        }
        self.features = {
            name: StoredFeature(
                files[own["values"]], [files[n] for n in own["offsets"]], own["dtype"]
            )
            for name, own in self._manifest["features"].items()
        }
        if self.has_images:
            self.features[IMAGES] = self.features[IMAGES]._replace(is_text=False)
        if IMAGE_STARTS in files:
            self.image_spans = files[IMAGE_STARTS], files[IMAGE_ENDS]
        self.runs = files[RUNS].host if RUNS in files else None
        path = folder / manifest.CHECKSUMS
        self._checksums = MappedArray(str(path), "uint32", (path.stat().st_size // 4,))

    @property
    def by_length(self) -> tuple[HeldArray, np.ndarray]:
        return self._files[BY_LENGTH], self._files[LENGTHS].host

    def hashes(self, examples: slice) -> np.ndarray:
        return self._files[HASHES].host[examples]

    def targets(self, examples: slice) -> np.ndarray:
        return self._files[TARGETS].host[examples]

    def verify(self) -> None:
        manifest.check_files(Path(self.path), self._manifest, whole=True)

    def unchanged(self) -> list[tf.Operation]:
        found = self._checksums.take(len(self._checksums) - 1)
        message = "TokenStore: another store has replaced the one that was opened at {}."
        return checks.require(tf.equal(found, np.uint32(self.identity)), message, self.path)


class MegatronPair(Contents):
    def __init__(self, prefix: str) -> None:
        self._ids, self._offsets = megatron.read_pair(prefix)
        self.path, self.count = prefix, len(self._offsets) - 1
        self.features = {INPUT_IDS: StoredFeature(self._ids, [HeldArray(self._offsets)], "int32")}
        self.facts, self.ids, self.aligned = {}, [INPUT_IDS], [INPUT_IDS]
        arrays = self._ids.host, self._offsets
        samples = (array[:: len(array) // 256 + 1].tobytes() for array in arrays)
        self.identity = zlib.crc32(b"".join(samples), len(self._ids) % 2**32)

    @functools.cached_property
    def by_length(self) -> tuple[HeldArray, np.ndarray]:
        order, lengths = sorted_by_length(np.diff(self._offsets))
        return HeldArray(order), lengths

    def hashes(self, examples: slice) -> np.ndarray:
        """Of the length and a few ids, since equal documents have those in common too."""
        starts, lengths = self._offsets[examples], self.tokens(examples)
        hashes = lengths.astype(np.uint64)
        for sample in range(_HASHED_TOKENS if len(self._ids) else 0):
            ids = self._ids.host.take(starts + lengths * sample // _HASHED_TOKENS, mode="clip")
            hashes = mixed(hashes + np.where(lengths > 0, ids, 0).astype(np.uint64))
        return hashes

    def targets(self, examples: slice) -> np.ndarray:
        return np.maximum(self.tokens(examples) - 1, 0)

    def verify(self) -> None:
        megatron.read_pair(self.path)  # The format has no checksums.


def open_contents(path: str) -> Contents:
    if "://" in path:
        raise ValueError(
            f"TokenStore maps its files into memory, and '{path}' is a URL. Copy the store to a "
            "disk, or mount its bucket."
        )
    path = os.path.abspath(os.path.expanduser(path))
    if os.path.isfile(os.path.join(path, manifest.MANIFEST)):
        return PreparedFolder(Path(path))
    for prefix in (path, path.removesuffix(".bin"), path.removesuffix(".idx")):
        if os.path.isfile(f"{prefix}.idx") and os.path.isfile(f"{prefix}.bin"):
            folder = Path(prefix).parent
            if (folder / manifest.MANIFEST).is_file():
                raise ValueError(
                    f"TokenStore: '{prefix}' is one feature of a store, without the masks and the "
                    f"checks that go with it. Open the folder '{folder}'."
                )
            return MegatronPair(prefix)
    if os.path.isdir(path):
        pairs = [str(index.with_suffix("")) for index in sorted(Path(path).glob("*.idx"))]
        raise ValueError(
            f"TokenStore: '{path}' has no {manifest.MANIFEST}, so it is no finished store. If "
            "kc.data.prepare was stopped, or some of its shards have not run, run it again."
            + f" To open a Megatron pair, give its prefix, such as {pairs[:1]}."
            * bool(pairs)
        )
    raise FileNotFoundError(
        f"TokenStore: '{path}' is neither a prepared folder, nor the prefix of a .bin and an .idx."
    )


def sorted_by_length(lengths: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """As `Contents.by_length`. It overwrites the int64 `lengths`."""
    # Sorting one number that holds both is several times as fast as `argsort`.
    keys = np.left_shift(lengths, 32, out=lengths)
    keys += np.arange(len(keys), dtype=np.uint32)
    keys.sort()
    order = keys.astype(np.uint32)
    keys >>= 32
    firsts = np.flatnonzero(np.append(len(keys) > 0, keys[1:] != keys[:-1]))
    return order, np.stack([keys[firsts], np.diff(firsts, append=len(keys))], 1)
