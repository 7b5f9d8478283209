"""What a model runs on: its training state, its recent schedules, and the one arena that they share."""

from collections import deque
from collections.abc import Callable, Mapping
from functools import cache
from math import inf
from typing import Any

from ...backend import Backend, Call, Recent, Spec, get_backend
from ...layers import Input, Network
from ...ops import Array, Shape
from ..compile.checks import ValueChecks
from ..compile.placement import Placement
from ..compile.request import Request, read_batch, sample_count
from ..compile.schedule import MemoryOptions, Schedule, Target, compile_request, compile_update, lower_request
from .execution import Execution
from .state import TrainingState
from .store import WeightStore

#: How many combinations of request and shapes stay compiled.
CACHED_SCHEDULES = 64


@cache
def _host_memory() -> int:
    import psutil

    return psutil.virtual_memory().total


class Engine:
    """``state`` is what a checkpoint holds. All else here is fixed, or a cache of compiled things."""

    def __init__(
        self, network: Network, backend: Backend, placement: Placement, seed: int, options: MemoryOptions
    ) -> None:
        self.network, self.backend, self.placement = network, backend, placement
        backend_of = cache(lambda choice: backend if choice is None else get_backend(choice))
        self.target = Target(network, placement, _specs(network, placement, backend_of), backend_of, options)
        self.state = TrainingState(WeightStore(self.target.specs, backend), seed)
        #: The shapes of the inputs in the latest run, for ``describe()``.
        self.last_shapes: dict[str, Shape] = {}
        #: Executions that a finished ``Run`` has handed back, each with memory of its own.
        self.spares: deque[Execution] = deque(maxlen=2)
        #: The latest run, if it was a prediction that the next one may repeat without its look-ups.
        self.shortcut: Any = None
        #: An iterator of batches whose pass an error has cut short, and what had been read ahead from it.
        self.unfinished: tuple[Any, Any] = None, None
        #: How often the arena has been taken.
        self.uses = 0
        self._inputs, self._checks, self._schedules, self._executions = map(Recent, [CACHED_SCHEDULES] * 4)
        self._sharings = Recent(CACHED_SCHEDULES)
        self._arena: Array = backend.allocate(0)

    @property
    def step_count(self) -> int:
        return self.state.step_count

    def inputs(self, request: Request) -> dict[str, Input]:
        with self.state.lock:
            return self._inputs.find(request, lambda: request.inputs(self.network))

    def read(self, request: Request, data: Any) -> dict[str, Any]:
        return read_batch(self.network, self.inputs(request), data)

    def value_checks(self, request: Request, arrays: Mapping[str, Any]) -> ValueChecks:
        """The checks on a whole data set's labels and indices. Making them checks its shapes."""
        shapes = {name: x.shape for name, x in arrays.items()}
        with self.state.lock:
            return self._checks.find(
                (request, *shapes.values()), lambda: ValueChecks(lower_request(self.network, request, shapes))
            )

    def check(self, request: Request, arrays: Mapping[str, Any]) -> None:
        """Refuse a whole data set now, if any batch of it would be refused."""
        self.value_checks(request, arrays)(arrays, self.backend)

    def schedule(self, request: Request, shapes: Mapping[str, Shape], room: float = inf) -> Schedule:
        return self._schedules.find(
            (request, *shapes.values()), lambda: compile_request(self.target, request, shapes, room)
        )

    def checked_schedule(
        self, request: Request, arrays: Mapping[str, Any], optimizer: Any = None
    ) -> Schedule:
        """The schedule for a batch, once the ranks agree on it and its values have been checked."""
        shapes = {name: x.shape for name, x in arrays.items()}
        self.placement.agree(request, arrays, self.state, optimizer)
        schedule = self.schedule(request, shapes, _host_memory() if self.backend.device == "cpu" else inf)
        schedule.check(arrays, self.backend)
        self.last_shapes, self.shortcut = shapes, None
        return schedule

    def prepared(self, request: Request, arrays: Mapping[str, Any], optimizer: Any = None) -> Execution:
        """What runs a batch in the shared arena. Hold the state's lock until the results have been read."""
        schedule = self.checked_schedule(request, arrays, optimizer)
        execution = self._executions.find(schedule, lambda: self._bind(schedule))
        self.prepare(execution, arrays)
        self.uses += 1
        return execution

    def prepare(self, execution: Execution, arrays: Mapping[str, Any]) -> None:
        """In inference, random layers give each sample new numbers."""
        fresh = execution.draws and not execution.schedule.request.training
        execution.prepare(self.state.inference_counter(sample_count(arrays)) if fresh else self.state.counter)

    def execute(self, request: Request, arrays: Mapping[str, Any]) -> Execution:
        """Run it, and leave the results in the arena."""
        execution = self.prepared(request, arrays)
        execution.process(execution.batch(arrays))
        return execution

    def sharing(self, keys: tuple[str, ...]) -> Schedule:
        """What follows an update of these weights, where a rank stores more of them than it updates."""
        return compile_update(self.target, self.placement.share_update(keys))

    def share(self, keys: tuple[str, ...]) -> Call:
        """The call that runs ``sharing``."""
        return self._sharings.find(
            keys, lambda: Execution(self.sharing(keys), self.state.store, self.placement).commit
        )

    def _bind(self, schedule: Schedule) -> Execution:
        needed, size = schedule.memory.nbytes, self._arena.size
        if needed > size:
            self._executions.clear()
            self._arena = self.backend.allocate(0)  # let go of the old one first
            # Inputs that grow a little at a time would otherwise have every schedule bound again and again.
            self._arena = self.backend.allocate(max(needed, size * 5 // 4))
        return Execution(schedule, self.state.store, self.placement, self._arena)

    def borrow(self, schedule: Schedule, weights: WeightStore) -> Execution:
        """An execution with memory of its own, and a copy of ``weights``."""
        execution = next((spare for spare in list(self.spares) if spare.schedule is schedule), None)
        if execution is not None and execution in self.spares:
            self.spares.remove(execution)
        else:
            execution = Execution(schedule, WeightStore(weights.specs, self.backend), self.placement)
        execution.store.copy_from(weights)
        return execution


def _specs(network: Network, placement: Placement, backend_of: Callable[[Any], Backend]) -> dict[str, Spec]:
    """Running statistics go last, so that the weights which an optimizer updates are neighbours."""
    specs = {}
    for key in sorted(network.weights, key=lambda key: not network.weights[key].trainable):
        layer, own = network.owners[key]
        shape = placement.weight_shape(key, network.weights[key].shape)
        weight, backend = layer.sketch.weights[own], backend_of(network.backend_of(key))
        reader = next((node for node in layer.sketch.nodes if weight in node.inputs), None)
        order = backend.weight_order(reader.op, reader.inputs.index(weight), shape) if reader else None
        specs[key] = placement.stored(key, Spec(shape, network.dtype_of(layer), order))
    return specs
