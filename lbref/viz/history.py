"""Learning curves."""

from collections.abc import Mapping, Sequence
from typing import Any

from .style import figure, literal


def plot_history(series: Mapping[str, Sequence[float]]) -> Any:
    """One panel for each quantity, with its "validation_" twin beside it."""
    names = [name for name in series if not name.startswith("validation_")]
    drawing, axes = figure(1, len(names), size=(3.6 * len(names), 2.8), squeeze=False)
    for panel, name in zip(axes[0], names):
        for label, key in (("training", name), ("validation", f"validation_{name}")):
            if key in series:
                panel.plot(range(1, len(series[key]) + 1), series[key], marker=".", label=label)
        panel.set(xlabel="epoch", ylabel=literal(name))
        panel.xaxis.get_major_locator().set_params(integer=True)
        panel.legend(frameon=False)
    return drawing
