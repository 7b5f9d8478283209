"""The first pass: layers to ops, for inputs of known shapes."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from .. import ops
from ..ops import Shape
from ..ops.base import as_tuple, require
from .ancestors import ancestry
from .base import Layer, Lowering, Part
from .graph import Graph, Node, Tensor, blame
from .losses import LayerTerm, Term
from .network import Network
from .sources import Input


def lower(
    network: Network,
    shapes: Mapping[str, Shape],
    results: Sequence[Layer],
    objective: bool | Sequence[Term] = False,
    training: bool = False,
    frozen: Collection[str] = (),
) -> Graph:
    """The graph that computes ``results``, and the objective if asked, from inputs of these shapes.

    ``objective`` gives its terms. True stands for the network's own.
    """
    terms = network.terms if objective is True else objective or ()
    graph = Graph()
    for key, weight in network.weights.items():
        graph.weights[key] = Tensor(key, weight.shape, network.dtype_of(network.owners[key][0]))
    batch = next(iter(shapes.values()), (1,))[0]
    outputs: dict[Any, tuple[Any, ...]] = {None: (None,)}
    for layer in ancestry([*results, *[term.layer for term in terms if isinstance(term, LayerTerm)]]):
        name = network.name(layer)
        if isinstance(layer, Input):
            graph.inputs[name] = Tensor(
                name, shapes[name], np.dtype(np.int64) if layer.integer else network.dtype
            )
            outputs[layer] = (graph.inputs[name],)
        elif isinstance(layer, Part):
            outputs[layer] = (outputs[layer.operands[0]][layer.index],)
        else:
            with blame(name):
                emit = _lowering(network, graph, layer, batch, training, name in frozen)
                outputs[layer] = as_tuple(
                    layer.lower(emit, *[outputs[parent][0] for parent in layer.operands])
                )
    graph.results = {layer: outputs[layer][0] for layer in results}
    if objective:
        graph.objective = _objective(
            network, graph, terms, {layer: y[0] for layer, y in outputs.items()}, batch
        )
    return with_precision(graph.pruned(), network.precision)


def with_precision(graph: Graph, precision: str | None) -> Graph:
    """Every real matrix product in ``precision``."""

    def lowered(node: Node) -> Node:
        factors = node.axes.factors if precision and node.axes else []
        real = factors and all(node.inputs[i].dtype.kind == "f" for i in factors)
        return replace(node, precision=precision) if real else node

    return replace(graph, nodes=list(map(lowered, graph.nodes)))


def _lowering(
    network: Network, graph: Graph, layer: Layer, batch: int, training: bool, frozen: bool
) -> Lowering:
    require(all(w in network.keys for w in layer.weights.values()), "its weights are not part of the model")
    keys = {own: network.keys[weight] for own, weight in layer.weights.items()}

    def weight(own: str) -> Tensor | None:
        # A running statistic that two layers share moves twice, so the second starts from the first's result.
        key = keys.get(own, "")
        return graph.updates.get(key) or graph.weights.get(key)

    def update(own: str, value: Tensor) -> None:
        dtype = graph.weights[keys[own]].dtype
        graph.updates[keys[own]] = value if value.dtype == dtype else emit(ops.Cast(dtype.name), value)

    emit = Lowering(
        graph, network.name(layer), batch, network.dtype_of(layer), weight, update, training, frozen
    )
    emit.backend = None if network.uniform else layer.backend
    emit.int8 = network.int8.get(emit.name)
    return emit


def _objective(
    network: Network, graph: Graph, loss: Sequence[Term], outputs: Mapping[Layer, Tensor], batch: int
) -> Tensor:
    terms = []
    for term in loss:
        if isinstance(term, LayerTerm):
            terms.append((term.scale / max(batch, 1), outputs[term.layer]))
        else:
            for key in network.penalized(term):
                (norm,) = graph.add_in(
                    network.dtype, ops.SquaredNorm(), graph.weights[key], layer="objective"
                )
                terms.append((term.scale / 2, norm))
    scales, tensors = zip(*terms)
    return graph.add_in(network.dtype, ops.Objective(tuple(map(float, scales))), *tensors, layer="objective")[
        0
    ]
