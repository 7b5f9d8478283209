"""The backward pass: the tasks in reverse, adding up error signals where they meet."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...layers import Graph, Tensor
from .steps import BACKWARD, ERROR_SIGNAL, GRADIENT, Compute, Slot, Step, Task, present


def requiring_gradients(graph: Graph, sources: Iterable[Tensor], seeds: Iterable[Tensor]) -> set[Tensor]:
    """The tensors on a differentiable path from a source to a seed. No other gradient is computed."""
    nodes = [node for node in graph.nodes if node.op.differentiable]
    after, before = {x for x in sources if x.dtype.kind == "f"}, set(seeds)
    for node in nodes:
        if after.intersection(node.inputs):
            after.update(y for y in node.outputs if y.dtype.kind == "f")
    before &= after
    for node in reversed(nodes):
        if before.intersection(node.outputs):
            before.update(after.intersection(node.inputs))
    return before


def backward(
    tasks: Sequence[Task], seeds: Mapping[Slot, float | None], begun: Iterable[Slot] = ()
) -> tuple[list[Step], dict[Slot, Slot]]:
    """The steps, and each slot's gradient. A seed's is that number everywhere, or with None is uploaded.

    The gradients of the slots in ``begun`` hold a sum already, which is added to.
    """
    gradients = {slot: _gradient(slot) for slot in (*seeds, *begun)}
    steps = [
        Step(BACKWARD, "", "upload" if value is None else "fill", [], [gradients[slot]], value or 0)
        for slot, value in seeds.items()
    ]
    for task in reversed(tasks):
        if task.kernel.problem.training:
            steps += _through(task, gradients)
    return steps, gradients


def _through(task: Task, gradients: dict[Slot, Slot]) -> list[Step]:
    """The first share of a gradient overwrites its slot, and the later ones are added."""
    kernel, layer = task.kernel, task.node.layer
    dinputs: list[Any] = [None] * len(task.inputs)
    accumulate, adds, fills = set(), [], []
    problem, views = kernel.problem, (*task.input_views, *task.output_views)
    for slot, view, flag in zip((*task.inputs, *task.outputs), views, problem.wanted + problem.seeded):
        if flag and view and not view.whole and slot not in gradients:  # the rest of it may get no share
            gradients[slot] = _gradient(slot)
            fills.append(Step(BACKWARD, layer, "fill", [], [gradients[slot]]))
    for i in (i for i, wanted in enumerate(kernel.problem.wanted) if wanted):
        slot, total = task.inputs[i], gradients.get(task.inputs[i])
        if total is None:
            dinputs[i] = gradients[slot] = _gradient(slot)
        elif i in kernel.accumulates and total not in dinputs:
            dinputs[i] = total
            accumulate.add(i)
        else:
            dinputs[i] = Slot(f"{slot.name} via {layer}", slot.spec, ERROR_SIGNAL)
            adds.append(Step(BACKWARD, layer, "add", [dinputs[i]], [total]))
    doutputs = [gradients[y] if flag else None for y, flag in zip(task.outputs, kernel.problem.seeded)]
    inputs, outputs = _only(task.inputs, kernel.needs_inputs), _only(task.outputs, kernel.needs_outputs)
    scratch = task.scratch(kernel.backward_scratch)
    reads = present([*doutputs, *inputs, *outputs, *task.saved.values(), *_only(dinputs, accumulate)])
    step = Compute(
        *(BACKWARD, layer, kernel.label, reads, present([*dinputs, *scratch.values()])),
        in_place=(doutputs[0], dinputs[0]) if kernel.in_place and doutputs[0] and dinputs[0] else None,
        task=task,
        inputs=inputs,
        outputs=outputs,
        saved=task.saved,
        scratch=scratch,
        doutputs=doutputs,
        dinputs=dinputs,
        accumulate=accumulate,
    )
    return [*fills, step, *adds]


def _gradient(slot: Slot) -> Slot:
    if slot.place:
        return Slot.at(slot.place._replace(block=GRADIENT), slot.spec)
    return replace(slot, role=ERROR_SIGNAL)


def _only(slots: Sequence[Any], positions: Collection[int]) -> list[Any]:
    return [slot if i in positions else None for i, slot in enumerate(slots)]
