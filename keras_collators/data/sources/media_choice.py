"""Which columns of a table hold images, and which hold clips."""

import dataclasses
import json
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from keras_collators.arguments import Arguments
from keras_collators.data.sources.media_rows import IMAGE_COLUMNS, is_blank, shows_image
from keras_collators.keys import AUDIO, IMAGE, IMAGES, SAMPLING_RATE

MAX_RATE = 768_000
_ROWS_LOOKED_AT = 1000
# The metadata of an `imagefolder` or an `audiofolder` has its paths under this name.
_FILE_NAME = "file_name"


@dataclasses.dataclass(frozen=True)
class MediaOptions:
    """`images` and `clips` give the key under which each column comes out. None leaves it open."""

    root: str | None = None
    images: Mapping[str, str] | None = None
    clips: Mapping[str, str] | None = None
    sampling_rate: int | None = None
    reads_parts: bool = False

    @property
    def columns(self) -> list[str]:
        return [*(self.images or ()), *(self.clips or ())]

    def filling(self, fills: Mapping[str, Any]) -> dict[str, Any]:
        """A null in a column of media is judged when it is loaded, and not as other nulls are."""
        return {**dict.fromkeys(self.columns), **fills}


def media_options(
    function: str, root: Any, image_columns: Any, audio_columns: Any, sampling_rate: Any
) -> MediaOptions:
    check = Arguments(function)
    check.instance("media_root", root, str | os.PathLike | None, "a folder")
    images = _keys(check, "image_columns", image_columns, {_FILE_NAME: IMAGE, "file_names": IMAGES})
    return MediaOptions(
        root and os.fspath(root),
        images,
        _keys(check, "audio_columns", audio_columns, {_FILE_NAME: AUDIO}),
        check.optional(SAMPLING_RATE, sampling_rate, 1000, MAX_RATE),
        reads_parts=images != {},
    )


def settled(
    function: str,
    options: MediaOptions,
    names: list[str],
    schemas: Iterable[pa.Schema],
    fills: Mapping[str, Any],
    rows: Callable[[], Iterable[pa.RecordBatch]],
) -> MediaOptions:
    """The options with nothing left open, for a table of which the columns `names` are read.

    A column's name alone is no reason to load it, since a table of texts may have an `image` of ids
    or addresses that nobody uses.
    """
    features = {
        name: feature
        for schema in schemas
        for name, feature in _features(schema).items()
        if name in names
    }
    images = _spelled(function, "image_columns", options.images, names)
    clips = _spelled(function, "audio_columns", options.clips, names)
    rate, others = options.sampling_rate, [n for n in names if n not in {*images, *clips}]
    if options.clips is None and rate:
        clips = {n: n for n in others if features.get(n, {}).get("_type") == "Audio"}
        clips = clips or {n: AUDIO for n in others if n.casefold() == AUDIO}
        clips = clips or {n: AUDIO for n in others if n.casefold() == _FILE_NAME}
    if rate and not clips:
        raise ValueError(
            f"{function}: sampling_rate={rate} is for clips, and the columns are {names}. Name the "
            "one that holds them, as in audio_columns={'path': 'audio'}."
        )
    if not rate and len(clips) > 1:
        raise ValueError(f"{function}: the columns {list(clips)} need one sampling_rate=. Give it.")
    rate = rate or next((features.get(name, {}).get(SAMPLING_RATE) for name in clips), None)
    for name in others if options.images is None else ():
        # Whoever fills in an image's bytes opens its path themselves.
        is_image = features.get(name, {}).get("_type") == "Image"
        if is_image and f"{name}.bytes" in fills:
            continue
        is_usual = name.casefold() in IMAGE_COLUMNS
        if is_image or (is_usual and (options.root or _is_shown(name, rows()))):
            images[name] = name
    found = dataclasses.replace(options, images=images, clips=clips, sampling_rate=rate)
    keys = [*images.values(), *clips.values(), *(n for n in names if n not in found.columns)]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise ValueError(
            f"{function}: two columns would come out as '{twice[0]}'. Leave one out of "
            "columns=[...], or give image_columns= or audio_columns= as {column: key}."
        )
    return found


def _keys(check: Arguments, argument: str, given: Any, usual: dict[str, str]) -> dict | None:
    wanted = "a list of columns, or a dict from each to its key"
    check.instance(argument, given, Sequence | Mapping | None, wanted)
    if given is None:
        return None
    names = [given] if isinstance(given, str) else list(given)
    for name in [*names, *(given.values() if isinstance(given, Mapping) else ())]:
        check.instance(argument, name, str, wanted)
    return dict(given) if isinstance(given, Mapping) else {n: usual.get(n, n) for n in names}


def _spelled(
    function: str, argument: str, given: Mapping[str, str] | None, names: list[str]
) -> dict[str, str]:
    spellings = {name.casefold(): name for name in names} | {name: name for name in names}
    found = {}
    for name, key in (given or {}).items():
        if (own := spellings.get(name, spellings.get(name.casefold()))) is None:
            raise ValueError(
                f"{function}: {argument} names '{name}', but the columns that are read are {names}."
            )
        found[own] = key
    return found


def _features(schema: pa.Schema) -> dict[str, dict]:
    """What `datasets` says that each column holds, or for a list that its items do."""
    info = json.loads((schema.metadata or {}).get(b"huggingface", "{}")).get("info") or {}
    found = {}
    for name, feature in (info.get("features") or {}).items():
        item = feature[0] if isinstance(feature, list) else feature
        is_list = item.get("_type") in ("List", "LargeList", "Sequence")
        found[name] = item["feature"] if is_list and isinstance(item["feature"], dict) else item
    return found


def _is_shown(name: str, batches: Iterable[pa.RecordBatch]) -> bool:
    """Whether one of the first rows with a value in the column has a place for an image."""
    left = _ROWS_LOOKED_AT
    for rows in batches:
        own = next((n for n in rows.schema.names if n.casefold() == name.casefold()), None)
        if own is None or rows[own].null_count == len(rows):
            continue
        nested_or_text = [f.name for f in rows.schema if not pa.types.is_primitive(f.type)]
        if own not in nested_or_text:
            return False
        for start in range(0, len(rows), 64):
            for row in rows.select(nested_or_text).slice(start, 64).to_pylist():
                if not is_blank(row.pop(own)):
                    if shows_image(list(row.values())):
                        return True
                    if not (left := left - 1):
                        return False
    return False
