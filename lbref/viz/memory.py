"""Pictures of a memory plan."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from .style import GREY, PALETTE, figure

Block = tuple[str, int, int, int, int]  # role, first step, last step, offset, bytes


def plot_memory(
    live: Mapping[str, Sequence[int]], blocks: Sequence[Block], passes: Sequence[tuple[bool, int | None]]
) -> Any:
    """Left: the bytes alive at each step, by role. Right: where each buffer sits in the arena, and when.

    ``passes`` says of each step whether it is in a backward pass, and of which micro-batch.
    """
    drawing, (left, right) = figure(1, 2, size=(9.5, 3.4), sharex=True, sharey=True)
    colours = dict(zip(live, PALETTE))
    live = {role: values for role, values in live.items() if any(values)} or live
    unit, scale = (
        ("MB", 1e6) if max((block[3] + block[4] for block in blocks), default=0) > 1e6 else ("kB", 1e3)
    )
    series = [[value / scale for value in values] for values in live.values()]
    left.stackplot(
        range(len(series[0])), series, labels=list(live), colors=[*map(colours.get, live)], step="mid"
    )
    for role, first, last, offset, size in blocks:
        style = {"color": colours[role], "edgecolor": "white", "linewidth": 0.3}
        right.bar((first + last) / 2, size / scale, last - first + 1, offset / scale, **style)
    left.set(xlabel="step", ylabel=unit, title="live memory")
    right.set(xlabel="step", title="place in the arena")
    start, label = -0.5, "backward"
    for (backward, number), steps in itertools.groupby(passes):
        stop = start + len(list(steps))
        if backward:
            left.axvspan(start, stop, color=GREY, alpha=0.15, linewidth=0, zorder=0, label=label)
            label = "_backward"  # which the legend leaves out
        if number is not None and stop - start > len(passes) / 40:
            name, place = f"{'FB'[backward]}{number}", left.get_xaxis_transform()
            left.text((start + stop) / 2, 0.98, name, transform=place, ha="center", va="top", size="x-small")
        start = stop
    drawing.legend(loc="outside right upper", frameon=False)
    return drawing
