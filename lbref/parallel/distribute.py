"""The distribute pass: from the whole graph to one rank's own, made of ordinary ops and exchanges.

One rule serves every op that declares its axes. The few that need more are listed in ``RULES``.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from .. import ops
from ..layers import Graph, Node, Tensor, ancestry
from ..layers.graph import blame
from .batch_norm import moments, within_groups
from .layout import Layout
from .megatron import cut_features
from .rewriter import Rewriter
from .ring import attention
from .rule import by_axes
from .vocabulary import cross_entropy, embedding
from .zero import gather_weights, read_as_shards


def distribute(graph: Graph, layout: Layout, rank: int, study: bool = False) -> Graph:
    """The graph that ``rank`` runs. Each of its tensors has a ``partition``, which says what all ranks hold.

    Its objective is that rank's term of the whole. So is the gradient of a weight that others hold too: data
    parallelism is the ``Redistribute`` from those partial sums to copies.
    """
    layout.include(ancestry(graph.results))
    own, homes = Rewriter(graph, layout, rank), layout.homes
    inputs = {name: own.source(x, layout.grids[name].activation(x.shape)) for name, x in graph.inputs.items()}
    weights = {key: own.source(w, homes[key]) for key, w in graph.weights.items()}
    shards = {key: own.shard(key, graph.weights[key]) for key in read_as_shards(graph, layout, study)}
    counter = own.source(graph.counter, layout.world.copies(graph.counter.shape))
    gradients = {key: own.source(x, homes[key].terms) for key, x in graph.gradients.items()}

    cutting = [layout.cuts_features(node.layer) for node in graph.nodes]
    own.features = cut_features(graph.nodes, cutting, graph.inputs.values())
    for node in graph.nodes:
        _rewrite(own, node)
    updates = {key: own.store(x, homes[key]) for key, x in graph.updates.items()}
    nodes = own.take_nodes()
    for key, x in graph.gradients.items():
        if key not in layout.shardings:
            own.begin(Node(None, (), (), key), layout.world)
            own.store(x, homes[key])
    places = {own.parts[x]: place for x, place in graph.places.items()}
    results = {layer: own.parts[y] for layer, y in graph.results.items()}
    objective, epilogue = graph.objective and own.parts[graph.objective], own.take_nodes()
    graph = Graph(nodes, inputs, weights, counter, results, objective, updates, gradients, epilogue, places)
    return gather_weights(graph, shards, layout, study) if layout.shardings else graph


def _rewrite(own: Rewriter, node: Node) -> None:
    own.begin(node, own.layout.grids.get(node.layer, own.layout.world))
    rule = RULES.get(type(node.op), by_axes)
    with blame(node.layer):
        parts = within_groups(own, rule) if node.layer in own.statistics else rule(own, node.op)
    own.parts.update(zip(node.outputs, parts, strict=True))


def penalty(own: Rewriter, op: ops.SquaredNorm) -> Sequence[Tensor]:
    """A weight's squares are added up shard by shard, so that it need not be gathered for this."""
    if (shard := own.shards.get(own.node.inputs[0])) is None:
        return by_axes(own, op)
    return own.compute(op, [shard], replace(shard.partition.map((), lambda _: ()), partial=True))


def objective(own: Rewriter, op: ops.Objective) -> Sequence[Tensor]:
    """It is linear, so each rank adds up the entries that it has. Of copies, one counts."""
    terms = [own.parts[x] for x in own.node.inputs]
    counted = [x.partition.partial or x.partition.counts(own.rank) for x in terms]
    op = replace(op, scales=tuple(scale * counts for scale, counts in zip(op.scales, counted)))
    return own.compute(op, terms, replace(own.layout.world.copies(()), partial=True))


RULES: dict[type, Callable[[Rewriter, Any], Sequence[Tensor]]] = {
    ops.Moments: moments,
    ops.Attention: attention,
    ops.Embedding: embedding,
    ops.SoftmaxCrossEntropy: cross_entropy,
    ops.SquaredNorm: penalty,
    ops.Objective: objective,
}
