"""Results as a Markdown table and a chart."""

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
        ", ".join(f"{ratio:.1f}x {peer}" for peer, ratio in speedups),
        "" if result.over_floor is None else f"{result.over_floor:.2f}x",
        f"{result.startup_seconds:.2f} s",
        f"+{result.peak_megabytes:.0f} MB",
        ", ".join(result.misses),
    ]
    return f"| {' | '.join(cells)} |"


def chart(results: Sequence[Result], path: Path) -> None:
    """Draws each case's first setting against its fastest peer."""
    from matplotlib.figure import Figure

    firsts: dict[str, Result] = {}
    for result in results:
        if result.speedups:
            firsts.setdefault(result.name, result)
    bars = sorted((*min((r, p) for p, r in x.speedups.items()), name) for name, x in firsts.items())
    figure = Figure(figsize=(8, 1 + 0.28 * len(bars)), layout="constrained")
    axes = figure.subplots()
    for place, (ratio, peer, name) in enumerate(bars):
        axes.barh(name, ratio - 1, left=1, color="#2a6f97" if ratio >= 1 else "#c44536")
        axes.text(1.04 * max(ratio, 1), place, f"{ratio:.1f}× {peer}", size=8, va="center")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="Speed relative to the fastest peer")
    axes.set_xlim(
        min([0.8, *(ratio / 2 for ratio, *_ in bars)]), 20 * max([1, *(r for r, *_ in bars)])
    )
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.spines[["top", "right"]].set_visible(False)
    axes.margins(y=0.01)
    figure.savefig(path, dpi=110)


def _duration(seconds: float) -> str:
    for scale, unit in ((1e9, "ns"), (1e6, "µs"), (1e3, "ms")):
        if seconds * scale < 10_000:
            return f"{seconds * scale:,.0f} {unit}"
    return f"{seconds:.1f} s"
