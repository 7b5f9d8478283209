"""The pass that picks a kernel for each op or run of ops, and settles the layout of every tensor."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ... import ops
from ...backend import Backend, Kernel, Problem, Reference, ReferenceKernel, Spec, Twin, Unsupported
from ...backend.movement import Reorder
from ...layers import Graph, Node, Place, Tensor
from ...layers.graph import blame
from .formulas import find_runs, postpone
from .fuse import LONGEST_CHAIN, offers
from .steps import ACTIVATION, INPUT, SAVED, WEIGHT, Slot, Task


def plan_kernel(problem: Problem, chosen: Backend, home: Backend) -> Kernel:
    """A kernel of a layer's ``chosen`` backend, on the model's memory, which may be on another device."""
    if chosen.device == home.device:
        return chosen.plan(problem)
    op = problem.definition
    op = op if isinstance(chosen, Reference) else Twin(op, chosen, problem.training)
    kernel = ReferenceKernel(replace(problem, op=op, precision=None), home)
    kernel.name = f"via {chosen.plan(problem).label}"
    return kernel


def choose_kernels(
    graph: Graph,
    weights: Mapping[str, Any],
    backend_of: Callable[[Any], Backend],
    plan: Callable[[Problem, Backend, Backend], Kernel],
    requires_gradient: Collection[Tensor],
    kept: Collection[Tensor],
    study: bool,
) -> tuple[list[Task], list[Task], dict[Tensor, Slot]]:
    """The tasks of the nodes and of the epilogue, and a slot for every tensor that was not fused away.

    ``kept`` are the tensors that are read afterwards.
    """
    home, readers = backend_of(None), Counter([*[x for node in graph.nodes for x in node.inputs], *kept])
    slots = {x: Slot(x.name, Spec(x.shape, x.dtype), INPUT) for x in (*graph.inputs.values(), graph.counter)}
    slots |= {x: Slot.at(Place(WEIGHT, (key,)), weights[key]) for key, x in graph.weights.items()}
    for x, place in graph.places.items():
        slots[x] = Slot.at(place, weights[place.keys[0]].whole if place.whole else Spec(x.shape, x.dtype))
    # A run for study copies its batch anyway, so each input is stored as its first reader wants it.
    unread = set(graph.inputs.values() if study else ())
    copies: dict[tuple[Slot, Spec, bool], Slot] = {}
    tasks: list[Task] = []

    def laid_out(x: Tensor, spec: Spec, wanted: bool, layer: str) -> Slot:
        """The tensor's slot, or a copy in the layout that a kernel needs."""
        if x in unread:
            unread.remove(x)
            slots[x] = replace(slots[x], spec=slots[x].spec.ordered(spec.order))
        slot = slots[x]
        if slot.spec.same_layout(spec):
            return slot
        # Readers share a copy, unless each one's part of the error signal is to be shown as it arrives.
        if study or (slot, spec, wanted) not in copies:
            problem = Problem(ops.Identity(), (slot.spec,), (spec,), (wanted,), (wanted,))
            copy = copies[slot, spec, wanted] = Slot(f"{slot.name}'", spec, ACTIVATION)
            node = Node(problem.op, (), (), layer)
            tasks.append(Task(node, Reorder(problem, home), (node,), (slot,), (copy,), {}))
        return copies[slot, spec, wanted]

    def add(node: Node, parts: Sequence[Node], backend: Backend) -> int:
        active = [p for p in parts if p.op.differentiable and any(y in requires_gradient for y in p.outputs)]
        wanted = tuple(x in requires_gradient and any(x in p.inputs for p in active) for x in node.inputs)
        seeded = tuple(y in requires_gradient for y in node.outputs)
        given = tuple(x and slots[x].spec for x in node.inputs)
        made = tuple(Spec(y.shape, y.dtype) for y in node.outputs)
        kernel = plan(Problem(node.op, given, made, wanted, seeded, node.precision), backend, home)
        needs = zip(node.inputs, kernel.inputs, wanted)
        inputs = tuple(x and laid_out(x, spec, flag, node.layer) for x, spec, flag in needs)
        outputs = tuple(
            slots.setdefault(y, Slot(y.name, spec, ACTIVATION))
            for y, spec in zip(node.outputs, kernel.outputs)
        )
        saved = {name: Slot(f"{node.layer}:{name}", spec, SAVED) for name, spec in kernel.saved.items()}
        tasks.append(Task(node, kernel, tuple(parts), inputs, outputs, saved))
        return len(parts)

    def take(nodes: Sequence[Node]) -> int:
        """Make one task of as many of these nodes as the backend will have, and return how many."""
        backend = backend_of(nodes[0].backend)
        for fused, count in offers(nodes, backend, readers) if backend.device == home.device else ():
            with suppress(Unsupported):
                return add(fused, nodes[:count], backend)
        with blame(nodes[0].layer):
            return add(nodes[0], nodes[:1], backend)

    nodes, runs, done = list(graph.nodes), find_runs(graph.nodes, kept), 0
    while done < len(nodes):
        if not (backend_of(nodes[done].backend).fuses((ops.Composite,)) and postpone(nodes, done, runs)):
            done += take(nodes[done : done + LONGEST_CHAIN])
    count = len(tasks)
    for node in graph.epilogue:
        try:
            add(node, [node], backend_of(node.backend))
        except Unsupported:  # a backend that has the twins of a model's layers is enough to train it
            add(node, [node], Reference())
    return tasks[:count], tasks[count:], slots
