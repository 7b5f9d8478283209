"""Strong and weak scaling."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .style import GREY, PALETTE, figure, literal

#: The time of a step, by the number of ranks.
Seconds = Mapping[int, float]


def speed_up(seconds: Seconds, weak: bool = False) -> dict[int, float]:
    """The rate of work, in units of one rank's. ``weak``: P ranks had P times the work."""
    if 1 not in seconds or min(seconds.values()) <= 0:
        raise ValueError(f"a speed-up needs positive times, one of them for 1 rank, got {dict(seconds)}")
    return {ranks: seconds[1] / seconds[ranks] * (ranks if weak else 1) for ranks in sorted(seconds)}


def plot_scaling(
    measured: Mapping[str, Seconds] = {},
    predicted: Mapping[str, Seconds] = {},
    weak: bool = False,
    cores: int | None = None,
) -> Any:
    """Speed-up and efficiency. Predictions are dashed and say so. Ranks beyond the ``cores`` are shaded."""
    if not (measured or predicted):
        raise ValueError("there are no times to plot")
    drawing, (left, right) = figure(1, 2, (9.8, 3.2), sharex=True)
    colours = dict(zip({**measured, **predicted}, PALETTE * (len(measured) + len(predicted))))
    most = max(max(seconds) for seconds in [*measured.values(), *predicted.values()])
    left.plot([1, most], [1, most], ":", color=GREY, label="ideal")
    right.axhline(1, linestyle=":", color=GREY)
    for kind, style, times in ("measured", "o-", measured), ("predicted", "--", predicted):
        for name, seconds in times.items():
            ranks, gains = np.transpose(list(speed_up(seconds, weak).items()))
            left.plot(ranks, gains, style, color=colours[name], label=f"{literal(name)}, {kind}")
            right.plot(ranks, gains / ranks, style, color=colours[name])
    if cores is not None and cores < most:
        right.axvspan(cores, most, color="#EEEEEE", zorder=0)
        left.axvspan(cores, most, color="#EEEEEE", zorder=0, label="more ranks than cores")
    if most > 8:
        left.loglog(base=2)
        left.yaxis.set_major_formatter("{x:g}")
        left.set_xticks(4 ** np.arange(int(np.log2(most)) // 2 + 1))
    else:
        left.set_xticks(range(1, most + 1))
    left.xaxis.set_major_formatter("{x:g}")
    left.set(xlabel="ranks", ylabel="scaled speed-up" if weak else "speed-up")
    right.set(xlabel="ranks", ylabel="efficiency", ylim=(0, max(1.05, right.get_ylim()[1])))
    left.set_title(f"{'weak' if weak else 'strong'} scaling", size="medium", loc="left")
    drawing.legend(loc="outside right upper", frameon=False, fontsize="small")
    return drawing
