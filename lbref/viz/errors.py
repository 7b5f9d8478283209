"""Where a tensor is wrong, and how finite differences fare at each step size."""

from collections.abc import Sequence
from math import ceil, prod, sqrt
from typing import Any

import numpy as np

from .style import GREY, RED, figure, literal

#: A map has at most this many pixels a side. Beyond that, a pixel shows the worst of several entries.
PIXELS = 256


def error_figure(
    name: str, got: Any, expected: Any, bound: float, sweep: Sequence[tuple[float, float]] = ()
) -> Any:
    """The error map of ``got``, the sweep of (step, error), or both side by side."""
    panels = (expected is not None) + bool(sweep)
    drawing, axes = figure(1, panels, (2.0 + 3.8 * panels, 3.2), squeeze=False)
    if expected is not None:
        error_map(axes[0, 0], name, got, expected, bound)
    if sweep:
        step_sweep(axes[0, -1], name, sweep, bound)
    return drawing


def error_map(axes: Any, name: str, got: np.ndarray, expected: np.ndarray, bound: float) -> None:
    """Each entry's error over the bound: blue passes, red fails, and NaN is as red as can be."""
    from matplotlib import colormaps
    from matplotlib.colors import LogNorm
    from matplotlib.ticker import MaxNLocator

    with np.errstate(all="ignore"):
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        share = np.where(same, 0, np.abs(np.subtract(got, expected, dtype=np.float64)) / bound)
    share = np.nan_to_num(share, nan=np.inf).clip(1e-3, 1e3)
    tiled = share.ndim > 3
    image = tiles(share) if tiled else share.reshape(-1, share.shape[-1] if share.ndim else 1)
    shown = axes.imshow(
        _reduced(image),
        cmap=colormaps["coolwarm"].with_extremes(bad="white"),
        norm=LogNorm(1e-3, 1e3),
        aspect="auto",
        interpolation="nearest",
        extent=(-0.5, image.shape[1] - 0.5, image.shape[0] - 0.5, -0.5),
    )
    axes.figure.colorbar(shown, ax=axes, label="error / bound", extend="both", ticks=[1e-3, 1, 1e3])
    axes.set_title(literal(f"{name} {got.shape}"), fontsize="medium")
    if tiled:
        axes.set(xticks=[], yticks=[], xlabel="one tile for each index of the leading axes")
        axes.spines[:].set_visible(False)
        return
    axes.set(xlabel="last axis", ylabel=["", "", "first axis", "first two axes"][share.ndim])
    for axis in axes.xaxis, axes.yaxis:
        axis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))


def tiles(values: np.ndarray) -> np.ndarray:
    """The last two axes as small images, in a grid with gaps between them."""
    count = prod(values.shape[:-2])
    columns = count // len(values) if 1 < len(values) <= 8 and count <= 64 else ceil(sqrt(count))
    rows = ceil(count / columns)
    gaps = (0, rows * columns - count), (0, 1), (0, 1)
    tiles = np.pad(values.reshape(count, *values.shape[-2:]), gaps, constant_values=np.nan)
    return np.block([list(row) for row in np.split(tiles, rows)])[:-1, :-1]


def _reduced(image: np.ndarray) -> np.ndarray:
    """Plain resampling would drop a lone wrong entry, so keep the worst of each block."""
    for axis, size in enumerate(image.shape):
        image = np.fmax.reduceat(image, np.arange(0, size, ceil(size / PIXELS)), axis)
    return image


def step_sweep(axes: Any, name: str, sweep: Sequence[tuple[float, float]], bound: float) -> None:
    """A right gradient dips below the bound, between truncation and rounding. A wrong one stays flat."""
    steps, errors = np.array(sweep).T
    axes.loglog(steps, np.maximum(errors, 1e-17), "o-", color=RED, label="|backward − differences|")
    if bound > 0:
        axes.axhline(bound, color=GREY, linestyle="--", label="bound")
    axes.set(xlabel="step size", ylabel="error")
    axes.set_title(literal(f"{name} at its worst entry"), fontsize="medium")
    axes.legend(frameon=False, fontsize="small")
