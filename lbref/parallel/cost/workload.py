"""A step of a model on batches of one shape, and what can be read off one rank's schedule for it."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ...backend import Spec, get_backend
from ...backend.spec import aligned
from ...layers import Network
from ...ops import Array, Shape
from ...ops.base import require, require_count
from ...schedule import Engine, MemoryOptions, Placement, Request, Schedule, Step
from ...schedule.compile.steps import BACKWARD, GRADIENT, WEIGHT, Compute
from ...schedule.runtime.store import room
from ..collectives import Gathering
from ..gradients import Reducing
from ..kernels import Exchange, Messages
from ..layout import Layout
from ..placement import Distributed
from ..ring import Ring
from ..sharding import START
from .trace import COMPUTE, PACK, Event, InputBoxes, Memory


@dataclass(frozen=True)
class Workload:
    """It holds no weights, and of a batch only the integers, such as lengths. So it is cheap to ship."""

    network: Network
    backend: Any
    options: MemoryOptions
    request: Request
    optimizer: Any
    shapes: Mapping[str, Shape]
    integers: Mapping[str, Array]

    @classmethod
    def of(cls, engine: Engine, backend: Any, request: Request, optimizer: Any, batch: Any) -> "Workload":
        """``batch`` may be just a number of samples."""
        require(not request.taps, "only SGD's and Adam's steps can be predicted; K-FAC's can be traced")
        inputs, integers = request.inputs(engine.network), {}
        if np.isscalar(batch):
            shapes: Any = {name: (require_count("batch", batch), *x.dims) for name, x in inputs.items()}
            for name, shape in shapes.items():
                require(None not in shape, f"{name} has a free axis, so give a batch rather than its size")
        else:
            arrays = engine.read(request, batch)
            engine.check(request, arrays)
            shapes = {name: x.shape for name, x in arrays.items()}
            integers = {name: np.asarray(x) for name, x in arrays.items() if inputs[name].integer}
        return cls(engine.network, backend, engine.target.options, request, optimizer, shapes, integers)

    def compile(self, layout: Layout, rank: int, comm: Any) -> tuple[Engine, Schedule]:
        """Nothing is allocated until the schedule is run."""
        placement = Distributed(layout, rank, comm) if layout.size > 1 else Placement()
        engine = Engine(self.network, get_backend(self.backend), placement, 0, self.options)
        return engine, engine.schedule(self.request, self.shapes)


# Messages


def messages(step: Step, rank: int) -> list[Messages]:
    """Those that a step waits for."""
    kernel, found = step.task and step.task.kernel, None
    if isinstance(kernel, Gathering):
        return list(kernel.messages(is_backward(step), (step.phase, step.micro_batch)))
    if step.task and isinstance(kernel, Exchange):
        found = kernel.messages(step.phase, f"{step.task.node.outputs[0].name} of {step.micro_batch}")
    elif isinstance(kernel, Ring):
        found = kernel.messages(is_backward(step), (step.phase, step.layer, step.micro_batch))
    elif isinstance(kernel, Reducing):
        found = kernel.messages(rank)
    return [found] if found else []


def is_backward(step: Step) -> bool:
    """Of its kernel. The backward phase has forward steps too, such as ZeRO's second allgather."""
    return isinstance(step, Compute) and bool(step.dinputs)


def event_of(step: Step, live: int) -> Event:
    """A step's own work, as an event without times."""
    kind, layer, label = _work(step)
    return Event(kind, step.phase, layer, label, live=live, micro_batch=step.micro_batch)


def _work(step: Step) -> tuple[str, str, str]:
    """Its kind, layer and label. An allreduce serves many layers, and belongs to none."""
    kernel = step.task and step.task.kernel
    if isinstance(kernel, Reducing):
        return PACK, "", "allreduce"
    if step.task and isinstance(kernel, Gathering):
        label = kernel.pattern(is_backward(step)) + ", start" * (kernel.op.half == START)
        return PACK, step.task.node.layer, label
    if isinstance(kernel, Exchange):
        label = f"{kernel.exchange.purpose}{'' if kernel.messages(step.phase, '') else ', start'}"
        return PACK, step.layer, label
    return COMPUTE, step.task.node.layer if step.task else step.layer, step.label


def flops(schedule: Schedule, step: Step) -> int:
    """Those of its matrix products."""
    if step.task and isinstance(step.task.kernel, Ring):
        return step.task.kernel.flops() * (1 + is_backward(step))
    gradients = schedule.requires_gradient if step.phase == BACKWARD else None
    return sum(node.flops(gradients) for node in step.task.parts if node.outputs) if step.task else 0


# Memory and partitions


def copies(request: Request, optimizer: Any) -> tuple[int, int]:
    """How many arrays go with each weight: its gradient, and the optimizer's."""
    return (1, len(optimizer.moments())) if request.seeds else (0, 0)


def stored(spec: Spec, request: Request, optimizer: Any) -> tuple[int, int, int]:
    """The bytes that a rank holds of a weight, of its gradient and of the optimizer's state for it."""
    weight, gradient, moment = (aligned(room(spec, block).nbytes) for block in (WEIGHT, GRADIENT, ""))
    gradients, moments = copies(request, optimizer)
    return weight, gradients * gradient, moments * moment


def memory(engine: Engine, schedule: Schedule, optimizer: Any) -> Memory:
    kinds = [stored(spec, schedule.request, optimizer) for spec in engine.state.store.specs.values()]
    # The epilogue's reductions are all in flight together, and those of ZeRO's backward pass one at a time.
    terms: tuple[list[int], list[int]] = [], [0]
    for step in schedule.steps:
        terms[is_backward(step)].append(sum(each.reduced for each in messages(step, engine.placement.rank)))
    reduced = sum(terms[0]) + max(terms[1])
    weights, gradients, moments = map(sum, zip((0, 0, 0), *kinds))
    return Memory(weights, gradients, moments, schedule.memory.nbytes, reduced)


def arena_by_role(schedule: Schedule) -> dict[str, int]:
    """The arena's bytes at the step where most are in use."""
    live, peak = schedule.memory.live(), int(np.argmax(live_bytes(schedule)))
    return {role: int(sizes[peak]) for role, sizes in live.items()}


def live_bytes(schedule: Schedule) -> list[int]:
    """In the arena, at each step and after the last."""
    return np.sum(list(schedule.memory.live().values()), axis=0).tolist()


def splits(schedule: Schedule) -> Iterator[tuple[str, InputBoxes]]:
    """A layer's first node that reads its input either fetches some of it, or has all that it needs."""
    shapes = {n.layer: n.inputs[0].shape for n in reversed(schedule.lowered.nodes) if n.inputs}
    for node in schedule.graph.nodes:
        owned = node.inputs and node.inputs[0] and node.inputs[0].partition
        if owned and len(owned.shape) > 1 and owned.shape == shapes.get(node.layer):
            del shapes[node.layer]
            targets = getattr(getattr(node.op, "exchange", node.op), "targets", ())
            yield node.layer, InputBoxes(owned, tuple(t for t in targets if t.shape == owned.shape))
