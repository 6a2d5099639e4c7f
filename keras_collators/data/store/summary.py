"""The report that a store prints."""

import collections
from collections.abc import Mapping, Sequence

import numpy as np

from keras_collators.data.store.views import StoreView
from keras_collators.keys import IMAGES, PROMPT_IDS

_SOURCES_SHOWN = 3


def report(view: StoreView, features: Sequence[str], tokens: int, targets: int) -> str:
    facts = view.contents.facts
    lines = {
        "Store": view.contents.path,
        "Examples": f"{view.in_order.count:,}" + f" of {view.contents.count:,}" * bool(view.splits),
        "Tokens": f"{tokens:,}",
        "Targets": f"{targets:,} ({targets / max(tokens, 1):.0%})",
        "Lengths": _lengths(view) + "; an example's texts together" * (len(view.contents.ids) > 1),
        "Features": ", ".join(features),
    }
    if view.contents.has_images:
        bounds = view.contents.features[IMAGES].offsets[0].host
        counts = view.each(lambda part: np.diff(bounds[part.start : part.stop + 1]))
        lines["Images"] = f"{sum(int(own.sum()) for own in counts):,}"
    if facts:
        names = [source["name"] for source in facts["sources"]]
        more = len(names) - _SOURCES_SHOWN
        lines["Sources"] = ", ".join(names[:_SOURCES_SHOWN]) + f" and {more:,} more" * (more > 0)
        lines["Layer"] = f"{facts['layer']}, {facts['tokenizer']['vocab_size']:,} pieces"
        lines["Skipped"] = f"{facts['skipped_rows']:,} invalid rows"
        if limit := facts.get("settings", {}).get("max_length"):
            lines["Cut"] = f"{_reaching(view, limit):,} examples reach max_length={limit}"
    return aligned(lines)


def aligned(lines: Mapping[str, str]) -> str:
    return "\n".join(f"{name:<9} {text}" for name, text in lines.items())


def _reaching(view: StoreView, limit: int) -> int:
    """A chat's limit is for the whole of it, and a pair's for the prompt with either answer."""
    contents = view.contents
    prompt = [name for name in contents.ids if name == PROMPT_IDS]
    sides = [[*prompt, name] for name in contents.ids if name != PROMPT_IDS]
    longest = view.each(lambda part: np.max([contents.tokens(part, own) for own in sides], 0))
    return sum(int((own >= limit).sum()) for own in longest)


def _lengths(view: StoreView) -> str:
    totals: collections.Counter[int] = collections.Counter()
    for own in view.each(view.contents.tokens):
        found = np.unique(own, return_counts=True)
        totals.update(dict(zip(found[0].tolist(), found[1].tolist(), strict=True)))
    if not totals:
        return "none"
    lengths, counts = np.array(sorted(totals.items())).T
    ends = np.cumsum(counts)
    median, high = lengths[ends.searchsorted(np.array([0.5, 0.99]) * ends[-1])]
    return f"{lengths[0]:,} to {lengths[-1]:,}; median {median:,}; 99% up to {high:,}"
