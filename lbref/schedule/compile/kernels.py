"""The pass that picks a kernel for each op or run of ops, and settles the layout of every tensor."""

from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

from ... import ops
from ...backend import Backend, Kernel, Problem, Reference, ReferenceKernel, Spec, Twin, Unsupported
from ...layers import Graph, Node, Place, Tensor
from ...layers.graph import blame
from .formulas import find_runs, postpone
from .fuse import LONGEST_CHAIN, offers
from .steps import INPUT, WEIGHT, Slot, Task
from .views import Storage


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
    joins: bool = True,
) -> tuple[list[Task], list[Task], dict[Tensor, Slot]]:
    """The tasks of the nodes and of the epilogue, and the slots. A view, or what is fused away, has none.

    ``kept`` are the tensors that are read afterwards. Without ``joins``, every slot has one writer.
    """
    home, readers = backend_of(None), Counter([*[x for node in graph.nodes for x in node.inputs], *kept])
    kept = set(kept)
    slots = {x: Slot(x.name, Spec(x.shape, x.dtype), INPUT) for x in (*graph.inputs.values(), graph.counter)}
    slots |= {x: Slot.at(Place(WEIGHT, (key,)), weights[key]) for key, x in graph.weights.items()}
    for x, place in graph.places.items():
        slots[x] = Slot.at(place, weights[place.keys[0]].whole if place.whole else Spec(x.shape, x.dtype))
    # A run for study copies its batch anyway, so each input is stored as its first reader wants it.
    unread = set(graph.inputs.values() if study else ())
    storage = Storage(slots, home, requires_gradient)

    def may_be_view(node: Node) -> bool:
        """Indices are checked in slots of their own, and the reference runs every op as it is written."""
        backend, y = backend_of(node.backend), node.outputs[0]
        free = not study and y not in slots and y not in kept and y.dtype.kind == "f"
        sized = all(x and 0 not in x.shape for x in (*node.inputs, y))
        return free and sized and backend.fusion and not isinstance(backend, Reference)

    concatenations = [n for n in graph.nodes if joins and type(n.op) is ops.Concatenation and may_be_view(n)]
    storage.plan_joins(concatenations, readers)

    def add(node: Node, parts: Sequence[Node], backend: Backend) -> int:
        active = [p for p in parts if p.op.differentiable and any(y in requires_gradient for y in p.outputs)]
        wanted = tuple(x in requires_gradient and any(x in p.inputs for p in active) for x in node.inputs)
        seeded = tuple(y in requires_gradient for y in node.outputs)
        given = tuple(x and storage.spec(x) for x in node.inputs)
        made = tuple(Spec(y.shape, y.dtype) for y in node.outputs)
        kernel = plan(Problem(node.op, given, made, wanted, seeded, node.precision), backend, home)
        for x, spec in zip(node.inputs, kernel.inputs):
            if x in unread:
                unread.remove(x)
                slots[x] = replace(slots[x], spec=slots[x].spec.ordered(spec.order))
        # Readers share a copy, unless each one's part of the error signal is to be shown as it arrives.
        storage.add(node, kernel, parts, storage.read(node, kernel, not study), storage.write(node, kernel))
        return len(parts)

    def take(nodes: Sequence[Node]) -> int:
        """Make one task of as many of these nodes as the backend will have, and return how many."""
        if nodes[0].outputs and may_be_view(nodes[0]) and storage.as_view(nodes[0]):
            return 1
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
    count = len(storage.tasks)
    for node in graph.epilogue:
        try:
            add(node, [node], backend_of(node.backend))
        except Unsupported:  # a backend that has the twins of a model's layers is enough to train it
            add(node, [node], Reference())
    return storage.tasks[:count], storage.tasks[count:], slots
