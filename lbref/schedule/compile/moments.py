"""The moments of concatenated channels are those of the pieces, concatenated.

Each batch norm in a block of a DenseNet sees all the features before it. So L layers would read each feature
up to L times for its moments, forward and backward, where once will do.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from ... import ops
from ...backend import Backend, Reference
from ...layers import Graph, Tensor
from .views import axis_of, find_pieces


def share_moments(graph: Graph, backend_of: Callable[[Any], Backend]) -> Graph:
    """With one ``Moments`` for each piece that several have in common."""

    def apart(backend: Backend) -> bool:
        """Whether it runs ``Moments`` on its own, and not within one kernel for the whole norm."""
        return backend.fusion and not (
            isinstance(backend, Reference) or backend.fuses((ops.BatchNormalization,))
        )

    joined = find_pieces([n for n in graph.nodes if type(n.op) is ops.Concatenation and axis_of(n) == 1])
    moments = [
        node for node in graph.nodes if type(node.op) is ops.Moments and apart(backend_of(node.backend))
    ]
    pieces = {node: joined.get(node.inputs[0], node.inputs) for node in moments}
    uses = Counter(x for own in pieces.values() for x in own)
    shared = replace(graph, nodes=[])
    #: A piece's mean and variance, each as a batch of one sample, since that is what can be concatenated.
    rows: dict[Tensor, list[Tensor]] = {}
    for node in graph.nodes:
        if all(uses[x] == 1 for x in pieces.get(node, ())):
            shared.nodes.append(node)
            continue
        where = {"layer": node.layer, "backend": node.backend}
        for x in pieces[node]:
            if x not in rows:
                rows[x] = [
                    shared.add(ops.Broadcast(1), y, **where)[0] for y in shared.add(node.op, x, **where)
                ]
        for y, own in zip(node.outputs, zip(*map(rows.__getitem__, pieces[node]))):
            row = shared.add(ops.Concatenation(), *own, **where)
            shared.nodes.append(replace(node, op=ops.BatchSum(), inputs=row, outputs=(y,)))
    return shared
