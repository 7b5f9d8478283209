"""A schedule bound to memory: lists of calls that are replayed with nothing planned or allocated."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ...backend import Buffers, Call, HostCall, Pack, Spec, View
from ...layers import Layer, Tensor
from ...ops import Array
from ..compile.checks import check_node
from ..compile.placement import Placement
from ..compile.schedule import Schedule
from ..compile.steps import (
    BACKWARD,
    FORWARD,
    GATHERED,
    GRADIENT,
    RECOMPUTE,
    UPDATE,
    WEIGHT,
    CheckIndices,
    Compute,
    Slot,
    Step,
    Task,
)
from .redirect import ArrayCall, Port, find_redirect
from .store import Block, WeightStore


class Feed(NamedTuple):
    """The samples of the input ``name``, from ``first`` on, that make a tensor."""

    name: str
    tensor: Tensor
    first: int
    slot: Slot


class Forgetful(dict[str, Any]):
    """The notes of a pass that no backward pass follows. Keeping them would only keep arrays alive."""

    def __setitem__(self, key: str, value: Any) -> None:
        pass


class Execution:
    """``arena`` is the memory for the plan, by default its own. ``blocks`` are an optimizer's, by name."""

    def __init__(
        self,
        schedule: Schedule,
        store: WeightStore,
        placement: Placement,
        arena: Array | None = None,
        blocks: Mapping[str, Block] = {},
    ) -> None:
        self.schedule, self.store, self.placement, self.blocks = schedule, store, placement, blocks
        self.backend, self.graph = store.backend, schedule.graph
        self.arena = self.backend.allocate(schedule.memory.nbytes) if arena is None else arena
        self._notes: dict[Task | None, dict[str, Any]] = {
            step.task: {} for step in schedule.steps if step.phase == BACKWARD
        }
        self._packs: list[Pack] = []
        self._packed_version = -1
        self._uploaders: dict[Slot, Callable[[Any], None]] = {}
        self._downloaders: dict[Slot, Callable[[], Array]] = {}
        #: The calls of each of the schedule's steps.
        self.calls = list(map(self._bind, schedule.steps))
        #: This rank's part of each input that is read, by micro-batch.
        self.inputs = [
            Feed(name, x, first, schedule.slots[x])
            for first, graph in schedule.micro_batches
            for name, x in graph.inputs.items()
            if self._is_used(x)
        ]
        self._graphs = [graph for _, graph in schedule.micro_batches]
        self._counters = [schedule.slots[g.counter] for g in self._graphs if self._is_used(g.counter)]
        #: Whether it has random numbers.
        self.draws = bool(self._counters)

    # Binding

    def array(self, slot: Slot | None, spec: Spec | None = None, view: View | None = None) -> Any:
        """A slot's memory. A kernel's ``spec`` may differ from the slot's in where axes of size 1 stand."""
        if slot is None:
            return None
        if view:
            return view.on(self.arena, self.schedule.memory.offsets[slot], spec)
        if not slot.place:
            return (spec or slot.spec).view(self.arena, self.schedule.memory.offsets[slot])
        name, store = slot.place.block, self.store
        block = store.values if name == WEIGHT else store.gradients if name == GRADIENT else self.blocks[name]
        offsets = block.whole_offsets if slot.place.whole else block.offsets
        return (spec or slot.spec).view(block.memory, offsets[slot.place.keys[0]])

    def _bind(self, step: Step) -> list[Call]:
        if isinstance(step, Compute):
            task, kernel = step.task, step.task.kernel
            buffers = Buffers(
                kernel.backend,
                list(map(self.array, step.inputs, kernel.inputs, task.input_views)),
                list(map(self.array, step.outputs, kernel.outputs, task.output_views)),
                {name: self.array(slot) for name, slot in step.saved.items()},
                {name: self.array(slot) for name, slot in step.scratch.items()},
                self._notes.get(task, Forgetful()),
                list(map(self.array, step.doutputs, kernel.outputs, task.output_views)),
                list(map(self.array, step.dinputs, kernel.inputs, task.input_views)),
                step.accumulate,
                {i: slot.name for i, slot in enumerate(task.inputs) if slot and slot.role == WEIGHT},
                partial(_shared_pack, self.store, self._packs),
                []
                if kernel.problem.training
                else [i for i, x in enumerate(step.inputs) if x and x.role == GATHERED],
            )
            return kernel.backward(buffers) if step.dinputs else kernel.forward(buffers)
        if isinstance(step, CheckIndices):
            node, download = step.checked.node, self.backend.download
            arrays = dict(zip(filter(None, node.inputs), map(self.array, step.reads)))
            return [HostCall(partial(check_node, node, lambda x: download(arrays[x])))]
        source = self.array(step.reads[0]) if step.reads else step.value
        return (
            []
            if step.label == "upload"
            else getattr(self.backend, step.label)(self.array(step.writes[0]), source)
        )

    def _is_used(self, tensor: Tensor) -> bool:
        return self.schedule.slots[tensor] in self.schedule.memory.homes

    def replay(self, *phases: str, repeated: bool = False) -> Call:
        chosen = [calls for step, calls in zip(self.schedule.steps, self.calls) if step.phase in phases]
        return self.backend.replay([call for calls in chosen for call in calls], repeated)

    def _on_arrays(self, wanted: Sequence[Slot]) -> ArrayCall:
        """``run`` as a function from a ``batch`` to arrays of the slots ``wanted``."""
        given = [feed.slot for feed in self.inputs]

        def port(slot: Slot, is_given: bool) -> Port:
            home, backend = self.array(slot), self.backend
            copy = backend.uploader(home) if is_given else backend.downloader(home)
            alone = [*given, *wanted].count(slot) == 1
            return Port(
                home, copy, find_redirect(self.schedule, self.calls, backend, slot, home) if alone else None
            )

        return ArrayCall(
            self.backend, [port(x, True) for x in given], self.run, [port(y, False) for y in wanted]
        )

    # Running

    def batch(self, arrays: Mapping[str, Any]) -> list[Any]:
        """This rank's part of each input that is read."""
        return [self.placement.select(x, arrays[name], first) for name, x, first, _ in self.inputs]

    def load(self, arrays: Mapping[str, Any], counter: tuple[int, int]) -> None:
        """Copy a batch into the arena."""
        for feed, part in zip(self.inputs, self.batch(arrays)):
            self.upload(feed.slot, part)
        self.prepare(counter)

    def prepare(self, counter: tuple[int, int]) -> None:
        """Set the seed and step count that dropout reads, and repack the weights if they have changed."""
        for slot in self._counters:
            self.upload(slot, np.array(counter))
        if self._packed_version != self.store.version:
            for pack in self._packs:
                pack.refresh(self.store.version)
            self._packed_version = self.store.version

    @cached_property
    def run(self) -> Call:
        """Forward, and backward from the objective if that was requested."""
        return self.replay(FORWARD, RECOMPUTE, BACKWARD, repeated=True)

    @cached_property
    def process(self) -> ArrayCall:
        """``run`` on a ``batch``. The results stay in the arena."""
        return self._on_arrays(())

    @cached_property
    def infer(self) -> ArrayCall:
        """``run`` on a ``batch``, which returns this rank's part of each result."""
        return self._on_arrays(
            [self.schedule.slots[self.graph.results[x]] for x in self.schedule.request.results]
        )

    @cached_property
    def commit(self) -> Call:
        """The steps that change the training state."""
        return self.replay(UPDATE, repeated=True)

    # Copies in and out

    def upload(self, slot: Slot, part: Any) -> None:
        if slot not in self._uploaders:
            self._uploaders[slot] = self.backend.uploader(self.array(slot))
        self._uploaders[slot](part)

    def download(self, slot: Slot) -> Array:
        if slot not in self._downloaders:
            self._downloaders[slot] = self.backend.downloader(self.array(slot))
        return self._downloaders[slot]()

    def part(self, tensor: Tensor) -> Array:
        """A NumPy copy of this rank's part of a tensor."""
        return self.download(self.schedule.slots[tensor])

    def gradient_part(self, tensor: Tensor) -> Array:
        """The same for its gradient, which is zero if backward does not reach it."""
        slot = self.schedule.gradients.get(tensor)
        return self.download(slot) if slot else np.zeros(tensor.shape, tensor.dtype)

    def term(self, tensor: Any) -> float:
        """This rank's term of the sum of a tensor's entries."""
        part = self.part(tensor)
        return float(part.sum(dtype=float) if part.ndim else part)

    def total(self, layer: Layer | None = None) -> float:
        """This rank's term of the sum of a layer's output, or of the objective."""
        return sum(
            [self.term(graph.objective if layer is None else graph.results[layer]) for graph in self._graphs]
        )

    def measure(self) -> Sequence[float]:
        """The loss, and the sums of squares of the gradients and of the next running statistics."""
        graph, placement, squares = self.graph, self.placement, [0.0, 0.0]
        for keys, square in self.schedule.squares.items():
            squares[keys[0] in graph.updates] += self.term(square) / placement.copies(keys[0])
        return placement.totals([self.total(), *squares])

    def result(self, layer: Layer) -> Array:
        """A layer's whole output, as the user is given it."""
        tensors = [graph.results[layer] for graph in self._graphs]
        first, *others = (self.placement.gather(y, self.part(y)) for y in tensors)
        return outward(layer, np.concatenate([first, *others]) if others else first)

    def whole(self, layer: Layer, part: Array) -> Array:
        """A layer's output or error signal from this rank's part, with its axes as the user has them."""
        return outward(layer, self.placement.gather(self.graph.results[layer], part))


def outward(layer: Layer, array: Array) -> Array:
    """Move the batch axis to where a layer's arrays have it outside the model."""
    return np.moveaxis(array, 0, layer.batch_axis) if layer.batch_axis else array


def _shared_pack(store: WeightStore, packs: list[Pack], key: Hashable, make: Callable[[], Pack]) -> Pack:
    packs.append(store.pack(key, make))
    return packs[-1]
