"""Micro-batches: a graph for each run of samples. Their objectives, and so their gradients, add up.

Each op is cut along the batch axis that it declares, just as it would be between ranks. So dropout draws the
whole batch's masks, and the objective keeps its 1 / N however unequal the runs are.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from ... import ops
from ...layers import Graph, Node, Tensor
from ...layers.graph import blame
from ...ops.base import Range, require
from ...ops.boxes import block
from ...ops.normalization import bessel, count_per_channel
from .steps import FORWARD, GRADIENT, Compute, Slot, Step
from .trial import require_true_axes


class MicroBatch(NamedTuple):
    first: int  # of the batch's samples
    graph: Graph


def micro_batches(graph: Graph, count: int, own_statistics: bool) -> list[MicroBatch]:
    """As many as there are samples, if those are fewer than ``count``.

    With ``own_statistics``, each has a term of the running statistics' next values.
    """
    total = next((x.shape[0] for x in graph.inputs.values()), 1)
    if count == 1 or total == 0:
        return [MicroBatch(0, graph)]
    for node in graph.nodes:
        require(
            own_statistics or not isinstance(node.op, ops.Moments),
            f"{node.layer}: its statistics need the whole batch, so micro-batches would change the result. "
            "Give micro_batch_statistics=True to normalize each by its own, or freeze the layer",
        )
    if total == 1:
        return [MicroBatch(0, graph)]
    runs = [block(total, min(count, total), i) for i in range(min(count, total))]
    return [MicroBatch(rows[0], _on_rows(graph, rows, total)) for rows in runs]


def _on_rows(graph: Graph, rows: Range, total: int) -> Graph:
    def cut(x: Tensor) -> Tensor:
        batched.add(x)
        return replace(x, shape=(rows[1] - rows[0], *x.shape[1:]))

    batched: set[Tensor] = set()
    parts = {x: cut(x) for x in graph.inputs.values()} | {graph.counter: replace(graph.counter)}
    nodes, counts = [], {}
    for node in graph.nodes:
        op, inputs, letter = node.op, node.inputs, ""
        if isinstance(op, ops.Objective):  # the last micro-batch takes the penalties on weights
            wanted = [x in batched or rows[1] == total for x in inputs]
            terms = [pair for pair, flag in zip(zip(op.scales, inputs), wanted) if flag]
            scales, inputs = zip(*terms or [(0.0, inputs[0])])
            op = replace(op, scales=scales)
        elif isinstance(op, ops.Moments):
            counts[node.layer] = count_per_channel(parts.get(inputs[0], inputs[0]).shape)
        else:
            with blame(node.layer):
                letter = _batch_letter(node, batched, total)
                require_true_axes(node, letter if rows[0] == 0 else "")
            op = op.on_part({letter: rows}) if letter else op
        if node.layer in counts:
            op = _from_values(op, counts[node.layer])
        parts |= {y: cut(y) if letter else replace(y) for y in node.outputs}
        inputs, outputs = (tuple(parts.get(x, x) for x in side) for side in (inputs, node.outputs))
        nodes.append(replace(node, op=op, inputs=inputs, outputs=outputs))

    own = replace(
        graph,
        nodes=nodes,
        inputs={name: parts[x] for name, x in graph.inputs.items()},
        counter=parts[graph.counter],
        results={layer: parts[y] for layer, y in graph.results.items()},
        objective=graph.objective and parts[graph.objective],
        updates={},
    )
    makers = {y: node for node in graph.nodes for y in node.outputs}
    for key, y in graph.updates.items():
        (own.updates[key],) = own.add(ops.Scale((rows[1] - rows[0]) / total), parts[y], layer=makers[y].layer)
    return own.pruned()


def _batch_letter(node: Node, batched: set[Tensor], total: int) -> str:
    """The letter of an op's samples, or "" if it has no samples, as an op on weights has not."""
    axes = node.axes
    require(axes, "micro-batches need its op's declare_axes to say that it treats each sample apart")
    assert axes
    read = [operand for x, operand in zip(node.inputs, axes.inputs) if x in batched]
    letter, y = "".join(axes.outputs[0].along[:1]), axes.outputs[0]
    if not read and (letter in axes.read or y.shape[:1] != (total,)):
        return ""
    with_samples = [*read, *axes.outputs]
    apart = letter in axes.splittable and letter not in axes.signature.halo
    apart &= all(x.along[:1] == (letter,) and x.shape[0] == total for x in with_samples)
    require(apart, "its samples interact, so micro-batches would change the result")
    return letter


def _from_values(op: ops.Op, count: int) -> ops.Op:
    """An op of a batch norm whose moments come from ``count`` values. One says nothing about a variance."""
    if isinstance(op, ops.RunningAverage) and count == 1:
        return replace(op, decay=1.0)
    return replace(op, correction=bessel(count)) if getattr(op, "correction", 1) != 1 else op  # type: ignore[type-var]


def from_zero(sums: Sequence[Slot], steps: Sequence[Step]) -> list[Step]:
    """Start ``sums`` at zero. Where a kernel is the first to add to a whole one, it overwrites instead."""
    unbegun, touched, result = {slot.place or slot: slot for slot in sums}, set[str](), []
    for step in steps:
        if isinstance(step, Compute) and not step.task.kernel.communicates:  # its wait may be what writes
            first = {
                i: step.dinputs[i]
                for i in step.accumulate
                if (place := step.dinputs[i].place) and place in unbegun
                if touched.isdisjoint(place.keys) and not step.task.input_views[i]
            }
            if first:
                reads = [slot for slot in step.reads if slot not in first.values()]
                step = replace(step, reads=reads, accumulate=set(step.accumulate) - first.keys())
            for slot in first.values():
                del unbegun[slot.place]
        places = [slot.place for slot in (*step.reads, *step.writes) if slot.role == GRADIENT]
        touched.update(key for place in places if place for key in place.keys)
        result.append(step)
    return [Step(FORWARD, "", "fill", [], [slot]) for slot in unbegun.values()] + result
