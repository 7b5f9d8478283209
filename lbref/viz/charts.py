"""Plain charts: lines, bars and small images."""

from collections.abc import Mapping, Sequence
from itertools import cycle
from typing import Any

import numpy as np

from .style import DIVERGING, GREY, SEQUENTIAL, figure, literal

Series = Mapping[str, Any]


def lines(x: Any, series: Series, xlabel: str, ylabel: str, log: str = "") -> Any:
    """One line for each series. ``log`` names the logarithmic axes: "x", "y" or "xy"."""
    drawing, panel = figure(size=(7.2, 3.1))
    # Dashes let a line show through another that lies on top of it.
    for dashes, (name, y) in zip(cycle(["-", "--", "-.", ":"]), series.items()):
        panel.plot(x, y, linestyle=dashes, marker="." if len(x) < 25 else "", label=literal(name))
    panel.set(xlabel=literal(xlabel), ylabel=literal(ylabel), **{f"{axis}scale": "log" for axis in log})
    if "x" not in log and np.asarray(x).dtype.kind == "i":
        panel.xaxis.get_major_locator().set_params(integer=True)
    elif np.asarray(x).dtype.kind == "i" and len(x) < 12:
        panel.set_xticks(x, [f"{value:,}" for value in x])
        panel.set_xticks([], minor=True)
    if len(series) > 1:
        drawing.legend(loc="outside right upper", frameon=False)
    return drawing


def bars(values: Mapping[str, float], xlabel: str) -> Any:
    drawing, panel = figure(size=(6.4, 0.8 + 0.3 * len(values)))
    drawn = panel.barh(list(map(literal, values)), list(values.values()))
    panel.bar_label(drawn, fmt="{:.3g}", padding=3)
    panel.set(xlabel=literal(xlabel), ylim=(len(values) - 0.4, -0.6), xmargin=0.12)
    return drawing


def images(matrices: Series, xlabel: str = "column", ylabel: str = "row", shared: bool = False) -> Any:
    """Matrices side by side, each on a colour scale of its own, or all on one that is ``shared``."""
    ratios = [np.clip(np.shape(m)[1] / np.shape(m)[0], 0.6, 4) for m in matrices.values()]
    size = (min(9.5, 1.7 * sum(ratios) + 0.9 * len(ratios) + 0.4), 2.3)
    drawing, axes = figure(1, len(matrices), size, squeeze=False, width_ratios=ratios)
    for panel, (name, matrix) in zip(axes[0], matrices.items()):
        scale = _entries(matrices) if shared else matrix
        heat_map(panel, name, matrix, aspect="equal", scale=scale).set(xlabel=xlabel)
    axes[0, 0].set(ylabel=ylabel)
    return drawing


def _entries(matrices: Series) -> Any:
    return np.concatenate([np.ravel(matrix) for matrix in matrices.values()])


def numbers(matrices: Series, shared: bool = False) -> Any:
    """Small matrices side by side, with every entry written out. ``shared``: on one colour scale."""
    # In cells. A panel is at least as wide as its title, and all are equally tall, so that cells match.
    widths = [max(np.shape(matrix)[1], 0.27 * len(name)) for name, matrix in matrices.items()]
    height = max(map(len, matrices.values()))
    size = (0.35 * sum(widths) + 0.3 * len(widths), 0.35 * height + 0.4)
    drawing, axes = figure(1, len(widths), size, squeeze=False, width_ratios=widths)
    for panel, width, (name, matrix) in zip(axes[0], widths, matrices.items()):
        top = 1.8 * np.abs(_entries(matrices) if shared else matrix).max(
            initial=1
        )  # pale enough for black figures
        panel.pcolormesh(matrix, cmap=DIVERGING, vmin=-top, vmax=top, edgecolors="white")
        for (row, column), value in np.ndenumerate(matrix):
            colour = "black" if value else GREY
            panel.text(
                column + 0.5, row + 0.5, f"{value:.3g}", ha="center", va="center", color=colour, size=9
            )
        spare = (width - np.shape(matrix)[1]) / 2
        panel.set(aspect="equal", anchor="N", xlim=(-spare, width - spare), ylim=(height, 0))
        panel.set_title(literal(name), fontsize="medium")
        panel.set_axis_off()
    return drawing


def heat_map(panel: Any, title: str, matrix: Any, aspect: str = "auto", scale: Any = None) -> Any:
    """With a colour bar that spans its values, or those of ``scale``. If any is negative, white is 0."""
    matrix = np.asarray(matrix, float)
    values = matrix if scale is None else np.asarray(scale, float)
    finite = values[np.isfinite(values)]
    top = np.abs(finite).max(initial=0) or 1
    colours, bottom = (DIVERGING, -top) if (finite < 0).any() else (SEQUENTIAL, 0)
    image = panel.imshow(matrix, colours, vmin=bottom, vmax=top, aspect=aspect, interpolation="nearest")
    bar = panel.figure.colorbar(image, ax=panel, ticks=[bottom, top], format="{x:.2g}", shrink=0.8, aspect=14)
    bar.ax.tick_params(labelsize="small")
    panel.set_title(literal(title), fontsize="medium")
    panel.locator_params(integer=True, nbins=4, min_n_ticks=1)
    panel.tick_params(labelsize="small")
    return panel


def thumbnails(pictures: Any, titles: Sequence[Any]) -> Any:
    """A row of grey images, such as samples with their labels."""
    drawing, axes = figure(1, len(pictures), (0.8 * len(pictures), 1.1), squeeze=False)
    for panel, picture, title in zip(axes[0], pictures, titles):
        panel.imshow(np.squeeze(picture), "Greys")
        panel.set_title(literal(str(title)), fontsize="medium")
        panel.set_axis_off()
    return drawing
