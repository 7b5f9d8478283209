"""Benchmark ratios as bars."""

from collections.abc import Sequence
from typing import Any

from .style import BLUE, GREY, ORANGE, figure, literal


def plot_ratios(rows: Sequence[tuple[str, float, float | None]]) -> Any:
    """One bar for each (label, ratio, target). Bars grow from 1 on a log scale, so a loss points left."""
    drawing, panel = figure(size=(7.5, 1.2 + 0.26 * len(rows)))
    for place, (_, ratio, target) in enumerate(rows):
        panel.barh(place, ratio - 1, left=1, color=BLUE if ratio >= (target or 1) else ORANGE)
        panel.annotate(f"{ratio:.2f}", (1.01, place), xycoords=("axes fraction", "data"), va="center")
        if target:
            panel.plot(target, place, "k|", markersize=12)
    panel.axvline(1, color=GREY)
    panel.set_xscale("log", base=2)
    panel.xaxis.set_major_formatter("{x:g}×")
    values = [1, *[value for row in rows for value in row[1:] if value]]
    panel.set(xlim=(min(values) / 1.2, max(values) * 1.2), ylim=(len(rows) - 0.4, -0.6))
    panel.set_yticks(range(len(rows)), [literal(label) for label, *_ in rows])
    panel.set_xlabel("peer ÷ lbref (| marks the target; orange falls short of it)")
    return drawing
