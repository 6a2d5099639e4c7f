"""Refuses a row whose transcript is for only a part of its recording.

The manifests of NeMo, SpeechBrain and others name such a part by its start and its end or length.
Many tables of clips that are already cut keep the same columns, so the names alone decide nothing.
"""

from collections.abc import Mapping
from typing import Any

_DURATION = "duration"
_PAIRS = (
    *((start, _DURATION) for start in ("offset", "start")),
    *(("start", "end"), ("start", "stop"), ("start_time", "end_time"), ("begin_time", "end_time")),
)
KEYS = frozenset(key for pair in _PAIRS for key in pair)
_SLACK_SECONDS = 0.3  # Encoders pad a clip, and tables round its length.
_LEAST_SECONDS = 0.1  # No word is shorter, so a span that is has been read in the wrong unit.


def refuse_part(row: Mapping[str, Any], name: str, samples: int, rate: int) -> None:
    """`row` is a table's row, or the object that names the clip."""
    stated = {key.casefold(): value for key, value in row.items()}
    seconds = samples / rate
    for first, second in _PAIRS:
        try:
            start, end = float(stated[first]), float(stated[second])
        except (KeyError, TypeError, ValueError):
            continue
        end += start if second == _DURATION else 0
        # Times are written in seconds, milliseconds or samples.
        units = [unit for unit in (1, 1e-3, 1 / rate) if (end - start) * unit >= _LEAST_SECONDS]
        is_whole = any(abs((end - start) * unit - seconds) <= _SLACK_SECONDS for unit in units)
        if not is_whole and any(end * unit <= seconds + _SLACK_SECONDS for unit in units):
            raise ValueError(
                f"{name} lasts {seconds:.2f} s, and {first}={stated[first]} with "
                f"{second}={stated[second]} names only a part of it. Clips are read whole, so cut "
                "each part into a file of its own. If these mean something else, rename them or "
                "leave them out of columns=[...]."
            )
