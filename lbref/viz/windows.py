"""What a sliding window reads."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from .style import GREEN, GREY, ORANGE, SKY, figure, literal

COLOURS = {"input": SKY, "padding": "#EEEEEE", "never read": GREY, "read now": ORANGE, "output": GREEN}


def plot_windows(windows: Mapping[str, Any], output: int) -> Any:
    """For each 2-d ``ops.window.Window``: its padded input above, and below the output that reads it.

    ``output`` counts row by row, and wraps round.
    """
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    padded = np.max([[a.before + a.inputs + a.after for a in window] for window in windows.values()], axis=0)
    heights, widest = (padded[0], max(window.outputs[0] for window in windows.values())), padded[1]
    size = (max(2.2 * len(windows), 5.6), 1.1 + 1.8 * sum(heights) / widest)
    drawing, axes = figure(2, len(windows), size, squeeze=False, height_ratios=heights)
    palette = ListedColormap([*COLOURS.values(), "#CCEBE3"])
    for (above, below), (title, window) in zip(axes.T, windows.items()):
        index = np.unravel_index(output % np.prod(window.outputs), window.outputs)
        taps = [axis.positions() + axis.before for axis in window]
        cells = np.full(window.inputs, 2)
        cells = np.pad(cells, [(axis.before, axis.after) for axis in window], constant_values=1)
        read = np.ix_(*map(np.unique, taps))
        cells[read] %= 2  # an input that some window reads becomes 0, and padding stays 1
        cells[np.ix_(*[along[i] for along, i in zip(taps, index)])] = 3
        outputs = np.full(window.outputs, 5)
        outputs[index] = 4
        corner = [-axis.before for axis in window]
        for panel, values, starts, tallest in (
            (above, cells, corner, heights[0]),
            (below, outputs, [0, 0], heights[1]),
        ):
            rows, columns = (start - 0.5 + np.arange(n + 1) for start, n in zip(starts, values.shape))
            panel.pcolormesh(columns, rows, values, cmap=palette, vmin=-0.5, vmax=5.5, edgecolors="white")
            # Every cell is drawn at the same size, so that sizes can be compared.
            middle = columns.mean()
            panel.set(xlim=(middle - widest / 2, middle + widest / 2), ylim=(rows[0] + tallest, rows[0]))
            for ticks, edges in (panel.set_yticks, rows), (panel.set_xticks, columns):
                ticks(range(0, int(edges[-1] + 0.5), 2))
            panel.set_aspect("equal")
            panel.tick_params(length=0, labelsize="small", labeltop=True, labelbottom=False)
            panel.spines[:].set_visible(False)
        above.set_title(literal(title), fontsize="medium")
    axes[0, 0].set_ylabel("input row")
    axes[1, 0].set_ylabel("output row")
    handles = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    drawing.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False, fontsize="small")
    return drawing
