"""A 1-d convolution split between ranks, cell by cell."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from .style import GREY, PALETTE, figure, literal

PADDING, HATCH = "#EEEEEE", "////"
PITCH, DROP = 4.2, 2.3  # in cells: from one rank to the next, and from a rank's upper row to its lower
NARROWEST = 15  # cells: in a narrower picture they would grow huge


class Share(NamedTuple):
    """The ``inputs`` and ``outputs`` that a rank owns, and the inputs that it gets from each peer."""

    inputs: range
    outputs: range
    halo: dict[int, list[int]]


def plot_halos(shares: Sequence[Share], taps: Any, title: str) -> Any:
    """Forward beside backward. ``taps[i]`` are the inputs that output i reads, padding included."""
    from matplotlib.patches import Patch

    length = max(share.inputs.stop for share in shares)
    left, right = min(taps.min(), 0) - 1, max(taps.max() + 1, length, NARROWEST)
    height = PITCH * len(shares)
    drawing, axes = figure(1, 2, (10, 1.5 + 4.1 * height / (right - left)), sharex=True)
    for panel, backward in zip(axes, (False, True)):
        rows = PITCH * np.arange(len(shares))
        x_rows, y_rows = (rows + DROP, rows) if backward else (rows, rows + DROP)
        for rank, share in enumerate(shares):
            _draw_rank(panel, rank, share, taps, length, x_rows[rank], y_rows[rank])
            for peer, cells in share.halo.items():
                source, dest = (rank, peer) if backward else (peer, rank)
                _draw_message(panel, sum(cells) / len(cells), x_rows[source], x_rows[dest])
                for cell in cells if backward else ():
                    panel.text(
                        cell, x_rows[peer], "+", ha="center", va="center", color="white", weight="bold"
                    )
        x, y = (r"$\bar x$", r"$\bar y$") if backward else ("$x$", "$y$")
        labels = [f"rank {rank}: {name}" for name in (x, y) for rank in range(len(shares))]
        panel.set_yticks([*x_rows, *y_rows], labels)
        panel.set(xlim=(left, right), ylim=(height - 1, -1), aspect="equal", xlabel="position in the input")
        panel.set_xticks(range(0, length, 2))
        panel.set_title(
            "backward: halos go back, and are added" if backward else "forward: halos are copied",
            size="medium",
        )
        panel.tick_params(length=0, labelsize="small")
        panel.spines[:].set_visible(False)
    handles = [
        Patch(facecolor=GREY, label="owned"),
        Patch(facecolor="white", edgecolor=GREY, hatch=HATCH, label="halo, in its owner's colour"),
        Patch(facecolor=PADDING, label="padding"),
        *axes[0].plot([], [], "kx", label="fetched, but not read"),
        *axes[0].plot([], [], "k->", markersize=4, linewidth=1, label="message"),
    ]
    drawing.legend(handles=handles, loc="outside lower center", ncols=5, frameon=False, fontsize="small")
    drawing.suptitle(literal(title), size="medium")
    return drawing


def _draw_rank(
    panel: Any, rank: int, share: Share, taps: Any, length: int, x_row: float, y_row: float
) -> None:
    """An output is drawn at the middle of its window, with a line to each input that it reads."""
    from matplotlib.collections import LineCollection

    windows, edge = taps[share.outputs], 0.45 * np.sign(y_row - x_row)
    wires = [[(tap, x_row + edge), (window.mean(), y_row - edge)] for window in windows for tap in window]
    panel.add_collection(LineCollection(wires, colors=GREY, linewidths=0.6))
    _draw_cells(panel, share.inputs, x_row, facecolor=PALETTE[rank])
    _draw_cells(panel, windows.mean(axis=1), y_row, facecolor=PALETTE[rank])
    reach = range(windows.min(), windows.max() + 1) if share.outputs else range(0)
    _draw_cells(panel, np.setdiff1d(reach, range(length)), x_row, facecolor=PADDING)
    for peer, cells in share.halo.items():
        _draw_cells(panel, cells, x_row, facecolor="white", edgecolor=PALETTE[peer], hatch=HATCH)
        unread = np.setdiff1d(cells, windows)
        panel.plot(unread, np.full(len(unread), x_row), "kx", markeredgewidth=2)


def _draw_cells(panel: Any, positions: Any, row: float, **style: Any) -> None:
    panel.broken_barh([(position - 0.45, 0.9) for position in positions], (row - 0.45, 0.9), **style)


def _draw_message(panel: Any, position: float, start: float, stop: float) -> None:
    edge = 0.3 * np.sign(stop - start)
    position += edge / 2  # so that arrows up and down do not hide each other
    arrow = {"arrowstyle": "-|>", "color": "black", "linewidth": 1, "shrinkA": 0, "shrinkB": 0}
    panel.annotate("", (position, stop - edge), (position, start + edge), arrowprops=arrow)
