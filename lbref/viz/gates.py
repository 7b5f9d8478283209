"""A recurrent layer's gates as it reads a text."""

from collections.abc import Mapping
from typing import Any

from .charts import heat_map
from .style import figure, literal


def plot_gates(text: str, gates: Mapping[str, Any]) -> Any:
    """A heat map for each gate, which is (T, H): a column for each character, and a row for each unit."""
    size = (1.6 + 0.115 * len(text), 0.5 + 1.3 * len(gates))
    drawing, axes = figure(len(gates), 1, size, squeeze=False)
    characters = list(map(literal, text.replace("\n", "↵")))
    for panel, (name, values) in zip(axes[:, 0], gates.items()):
        heat_map(panel, name, values.T).set(ylabel="unit")
        panel.yaxis.set_visible(values.shape[1] > 1)
        panel.tick_params("x", length=0, pad=11)
        panel.set_xticks(range(len(text)), characters, family="monospace", size=10, va="baseline")
    axes[-1, 0].set_xlabel("the character just read")
    return drawing
