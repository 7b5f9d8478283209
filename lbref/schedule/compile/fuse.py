"""Which runs of ops a backend is asked to compute with one kernel."""

from collections import ChainMap, Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ... import ops
from ...backend import Backend
from ...layers import Node, Tensor
from ...ops.formula import is_formula
from .formulas import LONGEST_RUN, closed_runs, merge
from .pooling import is_mean

#: The most ops that one kernel is offered.
LONGEST_CHAIN = 8 + LONGEST_RUN
Offer = tuple[Node, int]


def offers(nodes: Sequence[Node], backend: Backend, readers: Mapping[Tensor, int]) -> list[Offer]:
    """Each node that could stand for the first few of ``nodes``, with how many. The longest comes first."""
    found = list(_chains(nodes, backend, readers))
    start = next((i for i, node in enumerate(nodes) if is_formula(type(node.op))), 0)
    if backend.fuses((*[type(node.op) for node in nodes[:start]], ops.Composite)):
        for run in closed_runs(nodes[start:], readers):
            merged, reads = merge(run), Counter(x for node in run for x in node.inputs)
            once: Any = ChainMap({x: readers[x] - reads[x] + 1 for x in merged.inputs}, readers)  # type: ignore[arg-type]
            chains = _chains([*nodes[:start], merged, *nodes[start + len(run) :]], backend, once)
            own = [*chains, *[(merged, 1)] * (start == 0)]
            found += [(fused, count + len(run) - 1) for fused, count in own if count > start]
    return sorted(found, key=lambda offer: -offer[1])


def _chains(nodes: Sequence[Node], backend: Backend, readers: Mapping[Tensor, int]) -> Iterator[Offer]:
    types = tuple(type(node.op) for node in nodes)
    if types[:3] == (ops.Moments, ops.RunningAverage, ops.Normalize):
        moments, average, normalize = nodes[:3]
        whole = normalize.inputs[:3] == (*moments.inputs, *moments.outputs)
        whole &= all(readers[y] == 2 for y in moments.outputs)  # K-FAC reads them too
        if whole and average.op.correction != 1 and backend.fuses((ops.BatchNormalization,)):
            merged = _batch_normalization(moments, average, normalize)
            yield from ((fused, count + 2) for fused, count in offers([merged, *nodes[3:]], backend, readers))
            yield merged, 3
    if types[:3] == (ops.GroupMean, ops.GroupMoments, ops.GroupNormalize) and backend.fuses((ops.GroupNorm,)):
        mean, moments, normalize = nodes[:3]
        if normalize.inputs[:4] == (*mean.inputs, *mean.outputs, *moments.outputs):
            op = ops.GroupNorm(normalize.op.group_size, normalize.op.epsilon)
            yield replace(normalize, op=op, inputs=(*mean.inputs, *normalize.inputs[4:])), 3
    linked = 1
    while linked < len(nodes) and _follows(nodes[:linked], nodes[linked], readers):
        linked += 1
    for count in range(linked, 1, -1):
        # An op that could end this kernel or begin the next goes to the next, as a Relu does to a
        # maximum, where it has fewer entries to touch. It cannot pass through a mean.
        wanted_next = (
            count < linked and not is_mean(nodes[count]) and backend.fuses(types[count - 1 : count + 1])
        )
        if backend.fuses(types[:count]) and (not wanted_next or backend.fuses(types[: count + 1])):
            yield _chain(nodes[:count]), count


def _follows(before: Sequence[Node], node: Node, readers: Mapping[Tensor, int]) -> bool:
    """Whether ``node`` is the only reader of the run's result, and reads nothing else that it makes."""
    made = {y for earlier in before for y in earlier.outputs}
    link = before[-1].outputs[:1]
    return (
        tuple(x for x in node.inputs if x in made) == link
        and [readers[y] for y in link] == [1]
        and node.backend == before[0].backend
        and not (node.precision or before[0].precision)
        and bool(node.outputs)
    )


def _chain(nodes: Sequence[Node]) -> Node:
    links = [0, *[node.inputs.index(before.outputs[0]) for before, node in zip(nodes, nodes[1:])]]  # noqa: RUF007
    chain = ops.Chain(tuple(n.op for n in nodes), tuple(len(n.inputs) for n in nodes), tuple(links))
    outputs = (nodes[-1].outputs[0], *[y for node in nodes for y in node.outputs[1:]])
    return replace(nodes[0], op=chain, inputs=chain.join([node.inputs for node in nodes]), outputs=outputs)


def _batch_normalization(moments: Node, average: Node, normalize: Node) -> Node:
    op = ops.BatchNormalization(average.op.decay, normalize.op.epsilon)
    inputs = (*moments.inputs, *normalize.inputs[3:], *average.inputs[2:])
    return replace(normalize, op=op, inputs=inputs, outputs=(*normalize.outputs, *average.outputs))
