"""Results as a Markdown table and a chart."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import OURS, Result

HEADER = (
    "| Case | Setting | Our time | Speed-up over peers | Time over floor | Start-up | Peak memory "
    "| Missed |\n|---|---|--:|---|--:|--:|--:|---|"
)


def row(result: Result) -> str:
    speedups = sorted(result.speedups.items(), key=lambda item: item[1])
    cells = [
        result.name,
        result.setting,
        f"{_duration(result.seconds[OURS])}/{result.unit}",
        ", ".join(f"{_ratio(ratio)}x {peer}" for peer, ratio in speedups),
        "" if result.over_floor is None else f"{result.over_floor:.2f}x",
        f"{result.startup_seconds:.2f} s",
        f"+{result.peak_megabytes:.0f} MB",
        ", ".join(result.misses),
    ]
    return f"| {' | '.join(cells)} |"


def chart(results: Sequence[Result], path: Path) -> None:
    """Draws each case against its fastest peer. A loss also names the fastest other library."""
    from matplotlib.figure import Figure

    counts = Counter(result.name for result in results)
    bars = sorted(
        (
            sorted((ratio, peer) for peer, ratio in result.speedups.items()),
            f"{result.name}, {result.setting}" if counts[result.name] > 1 else result.name,
        )
        for result in results
        if result.speedups
    )
    figure = Figure(figsize=(10, 1 + 0.22 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, (((ratio, peer), *slower), _) in enumerate(bars):
        others = [other for other in slower if other[1].split()[0] != peer.split()[0]]
        shown = [(ratio, peer), *others[: ratio < 1]]
        label = "; ".join(f"{_ratio(value)}× {other}" for value, other in shown)
        axes.barh(place, ratio - 1, left=1, color="#2a6f97" if ratio >= 1 else "#c44536")
        axes.text(1.04 * max(ratio, 1), place, label, size=8, va="center")
    axes.set_yticks(range(len(bars)), [name for _, name in bars], size=8)
    ratios = [1, *(peers[0][0] for peers, _ in bars)]
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Speed relative to the fastest peer")
    axes.set_xlim(min(ratios) / 1.5, 40 * max(ratios))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.01)
    figure.savefig(path, dpi=110)


def _ratio(ratio: float) -> str:
    return f"{ratio:.1f}" if ratio >= 1 else f"{ratio:.2g}"


def _duration(seconds: float) -> str:
    for scale, unit in ((1e9, "ns"), (1e6, "µs"), (1e3, "ms")):
        if seconds * scale < 10_000:
            return f"{seconds * scale:,.0f} {unit}"
    return f"{seconds:.1f} s"
