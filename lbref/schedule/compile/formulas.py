"""Making runs of entrywise ops cheap: one formula for each run, and no copy of a weight for each sample."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from ... import ops
from ...layers import Graph, Node, Tensor
from ...ops.formula import is_formula

#: The most nodes that become one formula.
LONGEST_RUN = 16


def broadcast_late(graph: Graph, kept: Collection[Tensor]) -> Graph:
    """Formulas broadcast by themselves, so of a tensor that is the same for all samples they read one."""
    single: dict[Tensor, Tensor] = {}
    nodes = []
    for node in graph.nodes:
        op = ops.Add() if type(node.op) is ops.Sum and len(node.inputs) == 2 else node.op
        inputs = tuple(single.get(x, x) for x in node.inputs)
        if type(op) is ops.Broadcast and op.batch > 1:
            op, inputs, same = ops.Broadcast(1), node.inputs, True
        elif is_formula(type(op)) and inputs != node.inputs and type(op) not in (ops.Sum, ops.Dropout):
            same = all(x in single for x in node.inputs)
            node = node if same else replace(node, op=op, inputs=inputs)
        else:
            same = False
        if same:
            (y,) = node.outputs
            single[y] = replace(y, shape=(1, *y.shape[1:]))
            nodes.append(replace(node, op=op, inputs=inputs, outputs=(single[y],)))
        nodes.append(node)
    optional, needed, left = {*single, *single.values()}, set(kept), []
    for node in reversed(nodes):
        if optional.isdisjoint(node.outputs) or needed.intersection(node.outputs):
            needed.update(node.inputs)
            left.append(node)
    return replace(graph, nodes=left[::-1])


def largest_first(graph: Graph) -> Graph:
    """Only a first input can be overwritten by the result, so in ``gate * x`` the two change places."""

    def swaps(node: Node) -> bool:
        if type(node.op) not in (ops.Add, ops.Multiply):
            return False
        (a, b), (y,) = node.inputs, node.outputs
        return a.shape != b.shape == y.shape and a.dtype == b.dtype

    return replace(graph, nodes=[replace(n, inputs=n.inputs[::-1]) if swaps(n) else n for n in graph.nodes])


def _fits(node: Node, last: Node) -> bool:
    """A smaller result stays apart, or else it would be computed again for each entry that it meets."""
    if not (is_formula(type(node.op)) and is_formula(type(last.op))):
        return False
    (y,), (z,) = node.outputs, last.outputs
    return (y.shape, y.dtype, node.backend) == (z.shape, z.dtype, last.backend)


def find_runs(nodes: Sequence[Node], kept: Collection[Tensor]) -> dict[Node, Node]:
    """For each node, the last of its run. Only a run's own nodes read what the others in it compute."""
    last: dict[Node, Node] = {}
    readers: dict[Tensor, set[Node | None]] = defaultdict(set, {x: {None} for x in kept})
    lengths: Counter[Node] = Counter()
    for node in reversed(nodes):
        end, *others = {run for y in node.outputs for run in readers[y]} or {None}
        last[node] = end if end and not others and _fits(node, end) and lengths[end] < LONGEST_RUN else node
        lengths[last[node]] += 1
        for x in node.inputs:
            readers[x].add(last[node])
    return last


def postpone(nodes: list[Node], first: int, last: Mapping[Node, Node]) -> bool:
    """If other nodes interrupt the run that starts at ``first``, move its start to where it goes on."""
    end, stop = last[nodes[first]], first
    while last[nodes[stop]] is end:
        if nodes[stop] is end:
            return False
        stop += 1
    resumes = next(i for i in range(stop, len(nodes)) if last[nodes[i]] is end)
    nodes[first:resumes] = nodes[stop:resumes] + nodes[first:stop]
    return True


def closed_runs(nodes: Sequence[Node], readers: Mapping[Tensor, int]) -> Iterator[Sequence[Node]]:
    """Each start of ``nodes`` that one formula can stand for, since only its last result is read outside."""
    reads: Counter[Tensor] = Counter()
    for count, node in enumerate(nodes):
        if not _fits(node, nodes[0]):
            return
        reads.update(node.inputs)
        if count and all(0 < reads[y] == readers[y] for earlier in nodes[:count] for y in earlier.outputs):
            yield nodes[: count + 1]


def merge(run: Sequence[Node]) -> Node:
    made = {node.outputs[0]: f"t{i}" for i, node in enumerate(run)}
    inputs = tuple(dict.fromkeys(x for node in run for x in node.inputs if x not in made))
    names = made | {x: f"x{i}" for i, x in enumerate(inputs)}
    op = ops.Composite(tuple((node.op, *map(names.get, node.inputs)) for node in run))
    return replace(run[0], op=op, inputs=inputs, outputs=run[-1].outputs)
