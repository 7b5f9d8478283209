"""The layer graph, and one moment of a run through it."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from .charts import heat_map
from .errors import tiles
from .style import BLUE, GREEN, GREY, ORANGE, figure, literal

#: A picture has a row for each layer, and beyond this it is too tall to read or to draw.
MOST_LAYERS = 300
ROW, LETTER = 0.37, 0.078  # in inches


class Box(NamedTuple):
    name: str
    kind: str
    parents: Sequence[str]
    dims: str
    parameters: int
    kernels: str
    #: Neighbours with the same group are run by one fused kernel.
    group: Any
    strategy: str = ""


def plot_graph(boxes: Sequence[Box], whose: str = "") -> Any:
    """Data flows down. Layers with weights are blue, and a bar joins those that share a kernel."""
    columns = {
        "type": [box.kind for box in boxes],
        "output dims": [box.dims for box in boxes],
        "parameters": [f"{box.parameters:,}" if box.parameters else "" for box in boxes],
        **({"strategy": [box.strategy for box in boxes]} if whose else {}),
        (last := f"kernels{whose}"): [box.kernels for box in boxes],
    }
    widths = [LETTER * max(map(len, [title, *cells])) + 0.25 for title, cells in columns.items()]
    *starts, right = 0.3 + np.cumsum([0, *widths])
    drawing, panel = figure(size=(_width(boxes) + right, ROW * (len(boxes) + 1)))
    _draw(panel, boxes)
    panel.set(xlim=(-_width(boxes), right), ylim=(len(boxes) - 0.5, -1.3))
    for x, (title, cells) in zip(starts, columns.items()):
        _write(panel, x, -0.9, title, weight="bold")
        for row, cell in enumerate(cells if title != last else ()):
            _write(panel, x, row, cell)
    computed = [row for row, box in enumerate(boxes) if box.group]  # a constant does not break a fused run
    for _, run in groupby(computed, lambda row: boxes[row].group):
        rows = list(run)
        if kernels := max((boxes[row].kernels for row in rows), key=len):
            panel.plot([starts[-1] - 0.1] * 2, [rows[0] - 0.25, rows[-1] + 0.25], color=GREEN, linewidth=2.5)
            _write(panel, starts[-1], np.mean(rows), kernels)
    return drawing


def plot_frame(boxes: Sequence[Box], layer: str, phase: str, tensors: Mapping[str, Any]) -> Any:
    """The graph with ``layer`` marked, beside the tensors that it has just read and written."""
    size = (_width(boxes) + 6.2, max(ROW * len(boxes), 4.2))
    drawing, (panel, rest) = figure(1, 2, size, width_ratios=(_width(boxes), 6.2))
    _draw(panel, boxes, layer, upwards=phase == "backward")
    panel.set(xlim=(-_width(boxes), 0.05), ylim=(len(boxes) - 0.5, -0.5))
    grid = rest.get_subplotspec().subgridspec(max((len(tensors) + 1) // 2, 2), 2)
    rest.remove()
    for place, (name, x) in zip(grid, tensors.items()):
        x = np.asarray(x, float)
        if not x.ndim:
            _number(drawing.add_subplot(place), name, float(x))
            continue
        picture = tiles(x[None] if x.ndim == 3 else x) if x.ndim > 2 else np.atleast_2d(x)
        aspect = "equal" if max(picture.shape) <= 12 * min(picture.shape) else "auto"
        heat_map(drawing.add_subplot(place), name, picture, aspect).set_axis_off()
    drawing.suptitle(literal(f"{layer}, {phase}"), weight="bold")
    return drawing


def _number(panel: Any, title: str, value: float) -> None:
    panel.text(0.5, 0.5, f"{value:.4g}", ha="center", va="center", size="xx-large")
    panel.set_title(literal(title), fontsize="medium")
    panel.set_axis_off()


def _box_width(boxes: Sequence[Box]) -> float:
    return LETTER * max(len(box.name) for box in boxes) + 0.4


def _width(boxes: Sequence[Box]) -> float:
    """Of the boxes, and of the arcs to their left."""
    return _box_width(boxes) + 0.75


def _draw(panel: Any, boxes: Sequence[Box], marked: str | None = None, upwards: bool = False) -> None:
    """In units of inches across and rows down, with the boxes' right edges at 0."""
    from matplotlib.patches import FancyArrowPatch, Rectangle
    from matplotlib.path import Path

    if len(boxes) > MOST_LAYERS:
        raise ValueError(f"a picture holds {MOST_LAYERS} layers, not {len(boxes)}: use describe()")
    panel.set_axis_off()
    width, rows = _box_width(boxes), {box.name: row for row, box in enumerate(boxes)}
    for row, box in enumerate(boxes):
        colour = ORANGE if box.name == marked else BLUE if box.parameters else GREY
        fill = (colour, 0.9 if box.name == marked else 0.25 if box.parents else 0)
        panel.add_patch(Rectangle((-width, row - 0.3), width, 0.6, facecolor=fill, edgecolor=colour))
        _write(panel, -width / 2, row, box.name, ha="center")
        for above in map(rows.__getitem__, box.parents):
            if above == row - 1:
                path = Path([(-width / 2, above + 0.3), (-width / 2, row - 0.3)])
            else:
                reach = -width - 0.95 + 1.1 / (row - above)  # longer arcs lie further out
                points = [(-width, above), (reach, above), (reach, row), (-width, row)]
                path = Path(points, [Path.MOVETO, *[Path.CURVE4] * 3])
            style = "<|-" if upwards else "-|>"
            panel.add_patch(FancyArrowPatch(path=path, arrowstyle=style, mutation_scale=9, color="#444"))


def _write(panel: Any, x: float, y: Any, text: str, **style: Any) -> None:
    panel.text(x, y, literal(text), va="center", fontsize=9.5, in_layout=False, **style)
