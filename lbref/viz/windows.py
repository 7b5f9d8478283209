"""What a sliding window reads."""

from typing import Any

import numpy as np

from .style import GREEN, GREY, ORANGE, SKY, figure, literal

COLOURS = {
    "input": SKY,
    "padding": "#E4E4E4",
    "never read": GREY,
    "read now": ORANGE,
    "this output": GREEN,
    "other outputs": "#CCEBE3",
}
INPUT, PADDING, UNREAD, NOW, THIS, OTHERS = range(len(COLOURS))


def plot_window(window: Any, output: int, title: str = "") -> Any:
    """A 2-d ``ops.window.Window``: its padded input, beside the outputs.

    ``output`` is the one that is marked. It counts row by row, and wraps round.
    """
    from matplotlib.colors import ListedColormap
    from matplotlib.patches import Patch

    index = np.unravel_index(output % np.prod(window.outputs), window.outputs)
    taps = [axis.positions() + axis.before for axis in window]
    padding = [(axis.before, axis.after) for axis in window]
    cells = np.pad(np.full(window.inputs, UNREAD), padding, constant_values=PADDING)
    read = np.ix_(*map(np.unique, taps))
    cells[read] = np.where(cells[read] == UNREAD, INPUT, PADDING)
    cells[np.ix_(*[along[i] for along, i in zip(taps, index)])] = NOW
    outputs = np.full(window.outputs, OTHERS)
    outputs[index] = THIS

    drawing, axes = figure(1, 2, (8.0, 3.7))
    palette, (height, width) = ListedColormap(list(COLOURS.values())), cells.shape
    corners = [-axis.before for axis in window], [0, 0]
    for panel, name, values, corner in zip(axes, ("input", "output"), (cells, outputs), corners):
        rows, columns = (start - 0.5 + np.arange(n + 1) for start, n in zip(corner, values.shape))
        panel.pcolormesh(columns, rows, values, cmap=palette, vmin=0, vmax=OTHERS, edgecolors="white")
        # Both panels span the padded input, so that their cells have the same size.
        panel.set(xlim=(columns[0], columns[0] + width), ylim=(rows[0] + height, rows[0]), aspect="equal")
        panel.set(yticks=range(0, int(rows[-1] + 0.5), 2), xticks=range(0, int(columns[-1] + 0.5), 2))
        panel.set_title(name, fontsize="medium", loc="left")
        panel.tick_params(length=0, labelsize="small", labeltop=True, labelbottom=False)
        panel.spines[:].set_visible(False)
    drawing.suptitle(literal(title))
    handles = [Patch(color=colour, label=name) for name, colour in COLOURS.items()]
    drawing.legend(handles=handles, loc="outside right center", frameon=False)
    return drawing
