"""K-FAC's factors."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from .style import DIVERGING, figure, literal


def plot_factors(factors: Mapping[str, Sequence[Any]]) -> Any:
    """A row for each block: A and G as correlations, group by group, and their eigenvalues."""
    drawing, axes = figure(len(factors), 3, size=(8.4, 2.3 * len(factors) + 0.3), squeeze=False)
    for (*panels, spectrum), (key, pair) in zip(axes, factors.items()):
        for panel, name, factor in zip(panels, "AG", pair):
            image = panel.imshow(_correlations(factor), cmap=DIVERGING, vmin=-1, vmax=1)
            panel.set_title(f"{literal(key)}: {name}", fontsize="medium")
            panel.locator_params(integer=True, nbins=4)
            eigenvalues = np.sort(np.linalg.eigvalsh(factor), axis=None)[::-1]
            eigenvalues = eigenvalues[eigenvalues > 1e-7 * eigenvalues[0]]  # the rest is rounding
            spectrum.plot(range(1, len(eigenvalues) + 1), eigenvalues, marker=".", markersize=3, label=name)
        spectrum.set(xlabel="number, largest first", ylabel="eigenvalue", xscale="log", yscale="log")
        spectrum.legend(frameon=False, loc="lower left")
    drawing.colorbar(image, ax=axes[:, :2], location="bottom", label="correlation", shrink=0.5, aspect=30)
    return drawing


def _correlations(factor: Any) -> Any:
    """Scaled to ones on the diagonal, so that small units show as well as large ones. NaN between groups."""
    groups, size, _ = factor.shape
    whole = np.full((groups * size, groups * size), np.nan)
    for start, block in zip(range(0, len(whole), size), factor):
        scale = np.sqrt(np.maximum(block.diagonal(), 1e-100))
        whole[start : start + size, start : start + size] = block / np.outer(scale, scale)
    return whole
