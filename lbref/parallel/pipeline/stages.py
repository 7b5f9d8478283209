"""Cutting a network, parents first, into runs of layers. So data only ever goes to a later run."""

from collections.abc import Sequence
from math import inf, prod

import numpy as np

from ...layers import Layer, Network, Part, Tensor
from ...ops.base import require
from ...schedule import Request
from ...schedule.compile.schedule import lower_request, typical_shapes
from ..machine import CostModel


def runs_of_layers(network: Network, count: int, first_layers: Sequence[str]) -> dict[Layer, int]:
    """Each layer's run. All but the first begin at ``first_layers``, or else they take equally long."""
    layers = [
        layer for layer in network.names if (layer.parents or layer.weights) and not isinstance(layer, Part)
    ]
    cuts = _named(network, layers, count, first_layers) if first_layers else _balanced(network, layers, count)
    runs = {layer: int(np.searchsorted(cuts, i, side="right")) for i, layer in enumerate(layers)}
    for layer in reversed(layers):  # an input or a constant goes to its first reader
        runs |= {parent: runs[layer] for parent in layer.parents if not (parent.parents or parent.weights)}
        runs |= dict.fromkeys(layer.parts.values(), runs[layer])
    return runs


def _named(network: Network, layers: list[Layer], count: int, names: Sequence[str]) -> list[int]:
    require(
        len(names) == count - 1,
        f"pipeline_cuts must name {count - 1} layers to make {count} runs of layers, got {len(names)}",
    )
    for name in names:
        require(network.layer(name) in layers, f"a stage cannot begin at {name}, which computes nothing")
    cuts = [layers.index(network.layer(name)) for name in names]
    require(cuts == sorted(set(cuts)), f"pipeline_cuts must be in the order of model.layers, got {names}")
    return cuts


def _balanced(network: Network, layers: list[Layer], count: int) -> list[int]:
    """The cuts with the least sum of the runs' squared times, their messages included."""
    work, messages = _seconds(network, layers)
    best, choices = np.append(0, np.full(len(layers), inf)), []
    for _ in range(count):
        options = (
            best[: stop + 1] + (work[stop] - work[: stop + 1] + messages[: stop + 1] + messages[stop]) ** 2
            for stop in range(len(work))
        )
        starts, totals = zip(*[(int(each.argmin()), each.min()) for each in options])
        best = np.array(totals)
        choices.append(starts)
    cuts = [len(layers)]
    for starts in reversed(choices[1:]):
        cuts.append(starts[cuts[-1]])
    return cuts[:0:-1]


def _seconds(network: Network, layers: list[Layer]) -> tuple[np.ndarray, np.ndarray]:
    """For a cut before each layer: the time of all the layers up to there, and that of what crosses it."""
    request, costs = Request((*network.outputs, *network.loss_layers), training=True), CostModel()
    graph = lower_request(network, request, typical_shapes(network, request))
    position = {network.name(layer): i for i, layer in enumerate(layers)}
    nodes = [(position[node.layer], node) for node in graph.nodes if node.layer in position]
    work, crossing = np.zeros((2, len(layers) + 1))
    last_read: dict[Tensor, int] = {}
    for i, node in nodes:
        # Backward takes about twice as long as forward.
        work[i + 1] += 3 * costs.kernel(node.flops(), sum(_nbytes(x) for x in (*node.inputs, *node.outputs)))
        last_read |= dict.fromkeys(node.inputs, i)
    for i, node in nodes:
        for y in node.outputs:
            crossing[i + 1 : last_read.get(y, i) + 1] += 2 * costs.transfer(1, _nbytes(y))
    return work.cumsum(), crossing


def _nbytes(x: Tensor | None) -> int:
    return prod(x.shape) * x.dtype.itemsize if x else 0
