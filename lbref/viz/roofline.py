"""Measured kernels under the two limits of a machine."""

from collections.abc import Mapping
from itertools import cycle
from typing import Any

import numpy as np

from .style import figure, literal


def plot_roofline(peak: float, bandwidth: float, kernels: Mapping[str, tuple[float, float]]) -> Any:
    """``peak`` in flop/s and ``bandwidth`` in byte/s. Each kernel is (flop per byte, flop/s)."""
    drawing, panel = figure(size=(8.6, 3.6))
    ridge = peak / bandwidth
    intensities = [ridge, *[intensity for intensity, _ in kernels.values()]]
    x = np.array([min(intensities) / 2, ridge, max(intensities) * 2])
    roof = f"roof: {bandwidth / 1e9:.3g} GB/s, {peak / 1e9:.3g} Gflop/s"
    panel.loglog(x, np.minimum(bandwidth * x, peak) / 1e9, color="black", label=roof)
    for marker, (name, (intensity, rate)) in zip(cycle("os^Dv"), kernels.items()):
        panel.plot(intensity, rate / 1e9, marker, markersize=7, label=literal(name))
    panel.set(xlabel="arithmetic intensity (flop per byte)", ylabel="Gflop/s")
    drawing.legend(loc="outside right upper", frameon=False)
    return drawing
