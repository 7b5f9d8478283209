"""The passes in order: from a network, a request and the shapes of the inputs to a schedule."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf, prod
from typing import Any, NamedTuple

from ... import ops
from ...backend import Backend, Spec
from ...layers import Graph, Network, Node, Place, Tensor, lower
from ...layers.base import fill
from ...layers.strategy import Strategies
from ...ops import Shape
from .backward import backward, requiring_gradients
from .checks import ValueChecks, has_check, late_indices
from .epilogue import buckets, flat, hoisted, with_gradients, within_whole
from .formulas import broadcast_late, largest_first
from .kernels import choose_kernels
from .memory import MemoryPlan
from .micro_batches import MicroBatch, from_zero, micro_batches
from .moments import share_moments
from .placement import Placement
from .pooling import pool_first
from .recompute import recomputed, segments_of
from .request import Request, check_shapes
from .stabilize import stabilize
from .steps import FORWARD, GRADIENT, UPDATE, WEIGHT, CheckIndices, Compute, Passes, Slot, Step, Task, present

#: On a CPU, gradients are measured about this many entries at a time, while they are still in the cache.
MEASURED = 1 << 20


class MemoryOptions(NamedTuple):
    """``Model``'s keywords of these names."""

    reuse_memory: bool = True
    micro_batches: int = 1
    micro_batch_statistics: bool = False
    recompute: bool = False

    def under(self, strategy: Any) -> "MemoryOptions":
        """With those that ``choose_strategy`` chose along with ``strategy``, where these are defaults."""
        if not isinstance(strategy, Strategies):
            return self
        count = self.micro_batches if self.micro_batches > 1 else strategy.micro_batches
        return self._replace(micro_batches=count, recompute=self.recompute or strategy.recompute)


class Target(NamedTuple):
    """What a schedule is compiled for. ``specs`` are those of this rank's weights, in the order of memory."""

    network: Network
    placement: Placement
    specs: Mapping[str, Spec]
    backend_of: Callable[[Any], Backend]
    options: MemoryOptions


@dataclass(frozen=True, eq=False, repr=False)
class Schedule:
    """It holds no arrays. Each pass leaves its result here, and each can be printed:

    lowered: the ops, on whole tensors.
    graph:   this rank's ops, with those that communicate.
    tasks:   the kernels that were chosen for them.
    steps:   all that is done, in order. Printing a schedule shows these.
    memory:  where each buffer is, and when.
    """

    request: Request
    lowered: Graph
    graph: Graph
    tasks: list[Task]
    steps: list[Step]
    memory: MemoryPlan
    slots: dict[Tensor, Slot]
    #: The error signal or gradient of each tensor that has one, and all the tensors that require one.
    gradients: dict[Tensor, Slot]
    requires_gradient: set[Tensor]
    #: The sum of squares of each bucket of gradients, or of next running statistics.
    squares: dict[tuple[str, ...], Tensor]
    check: ValueChecks
    #: Each one's own part of ``graph``. A whole batch counts as one.
    micro_batches: Sequence[MicroBatch] = ()

    @property
    def trainable(self) -> tuple[str, ...]:
        """The weights whose gradients it computes."""
        return tuple(self.graph.gradients)

    def then(self, other: "Schedule") -> "Schedule":
        """For reading: with the nodes and steps of an optimizer's update after its own."""
        graph = replace(self.graph, epilogue=self.graph.epilogue + other.graph.epilogue)
        return replace(self, graph=graph, steps=self.steps + other.steps)

    def __repr__(self) -> str:
        return "\n".join(f"{i:4} {step}" for i, step in enumerate(self.steps))


def lower_request(network: Network, request: Request, shapes: Mapping[str, Shape]) -> Graph:
    check_shapes(request.inputs(network), shapes)
    return lower(network, shapes, request.results, request.loss(network), request.training, request.frozen)


def typical_shapes(network: Network, request: Request) -> dict[str, Shape]:
    """Those of 32 samples, with a size for the free axes that the network takes."""
    for free_size in (32, 240, 5040):  # the last has passed every layer's own probe
        shapes = {name: (32, *fill(x.dims, free_size)) for name, x in request.inputs(network).items()}
        with suppress(ValueError):
            lower_request(network, request, shapes)
            break
    return shapes


def compile_request(
    target: Target, request: Request, shapes: Mapping[str, Shape], room: float = inf
) -> Schedule:
    """A tensor of more bytes than ``room`` is refused at once. Planning for it could take minutes."""
    lowered = lower_request(target.network, request, shapes)
    options = target.options if request.seeds and not request.study else MemoryOptions()
    pieces = micro_batches(stabilize(lowered), options.micro_batches, options.micro_batch_statistics)
    parts = [_compile_part(target, request, piece.graph, room, len(pieces) > 1) for piece in pieces]
    passes = [part.passes for part in parts]
    if options.recompute:
        segments = segments_of(pieces[0].graph, target.placement)
        passes = [recomputed(own, segments) for own in passes]
    passes = list(map(target.placement.finish, passes))
    last = parts[-1]
    steps = (
        [*passes[0].forward, *passes[0].backward] if len(parts) == 1 else _accumulated(target, passes, last)
    )
    steps = hoisted(steps, map(Compute.forward, last.epilogue))
    steps += _commit(last.graph, target.specs)
    return Schedule(
        request,
        lowered,
        replace(last.graph, nodes=[node for part in parts for node in part.graph.nodes]),
        [task for part in parts for task in part.tasks],
        steps,
        MemoryPlan(steps, [slot for part in parts for slot in part.lasting], target.options.reuse_memory),
        {x: slot for part in parts for x, slot in part.slots.items()},
        {x: slot for part in parts for x, slot in part.gradients.items()},
        {x for part in parts for x in part.required},
        last.squares,
        ValueChecks(lowered),
        [piece._replace(graph=part.graph) for piece, part in zip(pieces, parts)],
    )


def compile_update(target: Target, graph: Graph) -> Schedule:
    """For a graph that is all epilogue, and this rank's already."""
    _, tasks, slots = choose_kernels(
        graph, target.specs, target.backend_of, target.placement.plan, (), (), False
    )
    steps: list[Step] = [Compute.forward(task, UPDATE) for task in tasks]
    memory = MemoryPlan(steps, ())
    return Schedule(Request(()), graph, graph, tasks, steps, memory, slots, {}, set(), {}, ValueChecks(graph))


class _Compiled(NamedTuple):
    """One micro-batch on this rank. ``lasting`` are the slots that are read after the last step."""

    graph: Graph
    tasks: list[Task]
    epilogue: list[Task]
    passes: Passes
    slots: dict[Tensor, Slot]
    gradients: dict[Tensor, Slot]
    required: set[Tensor]
    squares: dict[tuple[str, ...], Tensor]
    lasting: list[Slot]


def _compile_part(target: Target, request: Request, graph: Graph, room: float, adds: bool) -> _Compiled:
    """One that ``adds`` has only a term of each gradient, and of each running statistic's next value."""
    graph = with_gradients(graph, target.network.trainable(request.frozen) if request.seeds else ())
    graph = target.placement.distribute(graph, target.specs, request)
    _require_room(graph, room)
    graph, squares = (graph, {}) if request.study else _with_squares(graph, target)
    terms = {y: graph.places.pop(y) for y in graph.updates.values()} if adds else {}

    seeds = {
        graph.objective if layer is None else graph.results[layer]: 1.0 if layer is None else None
        for layer in request.seeds
    }
    weights, inputs = [graph.weights[key] for key in graph.gradients], list(graph.inputs.values())
    tapped = [node for node in graph.nodes if isinstance(node.op, request.taps)]
    kept = [*graph.goals(), *squares.values(), *[x for n in tapped for x in (*n.inputs, *n.outputs) if x]]
    watched = [y for node in tapped for y in node.outputs]
    if request.study:
        kept += [*inputs, graph.counter]  # forward may be run again
        watched += [*graph.results.values(), *inputs]
    graph = graph if request.study else pool_first(graph, kept, target.backend_of)
    graph = broadcast_late(graph if request.study else share_moments(graph, target.backend_of), kept)
    graph = graph if request.study else largest_first(graph)
    required = requiring_gradients(graph, weights + inputs * request.study, filter(None, seeds))

    joins = not (request.seeds and target.options.recompute)  # which repeats the one step that made a slot
    tasks, epilogue, slots = choose_kernels(
        graph, target.specs, target.backend_of, target.placement.plan, required, kept, request.study, joins
    )
    starts = {slots[x]: value for x, value in seeds.items() if x and x in required}
    # A weight that the seeds do not depend on has a gradient of zero.
    starts |= {slots[x]: 0.0 for x in weights if x not in required and not adds}
    back, by_slot = backward(tasks, starts, begun=[slots[x] for x in weights] if adds else ())
    forward = _forward(tasks, graph, {slots[y]: place for y, place in terms.items()})
    gradients = {x: by_slot[slot] for x, slot in slots.items() if slot in by_slot}
    lasting = [*[slots[x] for x in kept], *present(map(gradients.get, watched))]
    passes = Passes(list(forward), back)
    return _Compiled(graph, tasks, epilogue, passes, slots, gradients, required, squares, lasting)


def _accumulated(target: Target, passes: Sequence[Passes], last: _Compiled) -> list[Step]:
    """Several micro-batches add to their gradients, so they may run in any order."""
    numbered = [
        Passes(*[[replace(step, micro_batch=i) for step in steps] for steps in own])
        for i, own in enumerate(passes)
    ]
    sums = [last.gradients[last.graph.weights[key]] for key in last.graph.gradients]
    sums += [Slot.at(Place(GRADIENT, (key,)), target.specs[key]) for key in last.graph.updates]
    return from_zero(sums, target.placement.interleave(numbered))


def _with_squares(graph: Graph, target: Target) -> tuple[Graph, dict[tuple[str, ...], Tensor]]:
    """With the sums of squares that show a NaN or an infinity, and that clipping needs."""
    network, places, nodes, squares = target.network, dict(graph.places), [], {}
    kinds = {
        key: key
        if within_whole(target.specs[key], GRADIENT)
        else (key in graph.updates, target.placement.copies(key), network.backend_of(key))
        for key in (*graph.gradients, *graph.updates)
        if target.placement.copies(key)
    }
    limit = MEASURED if target.backend_of(None).device == "cpu" else inf
    for keys in buckets(kinds, target.specs, limit):
        place = Place(GRADIENT, keys)
        places[x := flat(place, target.specs)] = place
        y = squares[keys] = Tensor(f"|{x.name}|^2", (), x.dtype)
        nodes.append(Node(ops.SquaredNorm(), (x,), (y,), "", network.backend_of(keys[0])))
    return replace(graph, epilogue=graph.epilogue + nodes, places=places), squares


def _forward(tasks: Sequence[Task], graph: Graph, terms: Mapping[Slot, Place]) -> Iterator[Step]:
    """Each of ``terms`` is added to a place in the training state."""
    late = late_indices(graph)
    for task in tasks:
        if has_check(task.node.op) and late.intersection(task.node.inputs):
            yield CheckIndices(FORWARD, task.node.layer, "check", present(task.inputs), [], checked=task)
        yield Compute.forward(task)
        for y in filter(terms.__contains__, task.outputs):
            yield Step(FORWARD, task.node.layer, "add", [y], [Slot.at(terms[y], y.spec)])


def _commit(graph: Graph, specs: Mapping[str, Spec]) -> Iterator[Step]:
    """The running statistics take their next values."""
    for keys in buckets(dict.fromkeys(graph.updates), specs):
        x = flat(Place(WEIGHT, keys), specs)
        source, target = (Slot.at(Place(block, keys), Spec(x.shape, x.dtype)) for block in (GRADIENT, WEIGHT))
        yield Step(UPDATE, "", "copy", [source], [target])


def _require_room(graph: Graph, room: float) -> None:
    for tensor in (y for node in graph.nodes for y in (*node.inputs, *node.outputs) if y):
        if (size := prod(tensor.shape) * tensor.dtype.itemsize) > room:
            raise MemoryError(
                f"{tensor} alone needs {size / 1e9:,.0f} GB, and this machine has {room / 1e9:,.0f} GB: "
                "use a smaller batch"
            )
