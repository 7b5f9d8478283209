"""Tables with a row for each layer: what it is and which kernel runs it, or how long it takes."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from math import prod

from ...backend import Call
from ...layers import Part
from ...layers.base import format_dims
from ...ops import Shape
from ...viz.graph import Box
from ...viz.style import Table
from ..compile.request import Request
from ..compile.schedule import Schedule, typical_shapes
from ..compile.steps import BACKWARD, FORWARD, RECOMPUTE, UPDATE, Task
from ..runtime.engine import Engine
from ..runtime.execution import Execution


def likely_shapes(engine: Engine, request: Request) -> dict[str, Shape]:
    """The shapes of the latest batch, or of 32 samples. Kernels are chosen by shape, so some are needed."""
    inputs = request.inputs(engine.network)
    if inputs.keys() <= engine.last_shapes.keys():
        return {name: engine.last_shapes[name] for name in inputs}
    return typical_shapes(engine.network, request)


def boxes(engine: Engine, tasks: Iterable[Task] = ()) -> list[Box]:
    """What the table and the picture say of each layer, but for a layer's parts that nothing reads."""
    network, own = engine.network, defaultdict(list)
    for task in tasks:
        for name in task.layers:
            own[name].append(task)
    used = {parent for layer in network.names for parent in layer.parents} | {*network.outputs}
    return [
        Box(
            name,
            type(layer).__name__ + " (frozen)" * (name in engine.state.frozen),
            list(map(network.name, layer.parents)),
            format_dims(layer.dims),
            sum(prod(weight.shape) for weight in layer.weights.values() if weight.trainable),
            _kernels(own[name]),
            [task.layers for task in own[name][-1:]],
            engine.placement.strategy_of(name) if engine.placement.size > 1 else "",
        )
        for name, layer in network.layers.items()
        if layer in used or not isinstance(layer, Part)
    ]


def _kernels(tasks: list[Task]) -> str:
    """The kernels that compute a layer, and one word for all that a rank exchanges for it."""
    labels = [task.kernel.label for task in tasks if not task.kernel.owner] or ["idle"] * bool(tasks)
    return ", ".join(dict.fromkeys(labels + ["messages" for task in tasks if task.kernel.owner == "comm"]))


def whose(engine: Engine) -> str:
    return f" on rank {engine.placement.rank} of {engine.placement.size}" * (engine.placement.size > 1)


def describe(engine: Engine, schedule: Schedule) -> Table:
    network, rows = engine.network, []
    for name, kind, parents, dims, size, kernels, _, strategy in boxes(engine, schedule.tasks):
        split = [strategy] * (engine.placement.size > 1)
        rows.append((name, kind, ", ".join(parents), dims, size or None, kernels, *split))
    header = ("layer", "type", "parents", "dims", "parameters", "kernels", "strategy")[: len(rows[0])]
    total = sum(prod(weight.shape) for weight in network.weights.values() if weight.trainable)
    mode = "training" if schedule.request.training else "inference"
    shapes = ", ".join(f"{name} {x.shape}" for name, x in schedule.lowered.inputs.items())
    return Table(
        header,
        rows,
        f"{total:,} parameters in {network.dtype}. Kernels{whose(engine)} for {mode} on {shapes}.",
    )


def profile(engine: Engine, execution: Execution, load: Call, update: Call | None, repeats: int) -> Table:
    """The median milliseconds of each layer. ``load`` and ``update`` come before and after the steps."""
    schedule, backend = execution.schedule, execution.backend

    def milliseconds(call: Callable[[], object]) -> float:
        start = time.perf_counter()
        call()
        backend.synchronize()
        return 1e3 * (time.perf_counter() - start)

    calls = [load, *map(backend.replay, execution.calls), update or backend.synchronize]
    rounds = [[milliseconds(call) for call in calls] for _ in range(repeats)]
    loading, *times, updating = map(statistics.median, zip(*rounds))

    # A fused kernel counts towards the first of its layers.
    spent: dict[str, dict[str, float]] = defaultdict(lambda: dict.fromkeys((FORWARD, BACKWARD, UPDATE), 0.0))
    kernels: dict[str, dict[str, None]] = defaultdict(dict)
    spent["(inputs)"][FORWARD] = loading
    for step, duration in zip(schedule.steps, times):
        spent[step.layer or "objective"][BACKWARD if step.phase == RECOMPUTE else step.phase] += duration
        kernels[step.layer].update({step.label: None} if step.task and step.task.node.layer else {})
    sizes = {key: engine.target.specs[key].size for key in schedule.trainable}
    for key, size in sizes.items():
        owner = engine.network.name(engine.network.owners[key][0])
        spent[owner][UPDATE] += updating * size / max(sum(sizes.values()), 1)
    rows = [(name, ", ".join(kernels[name]), *phases.values()) for name, phases in spent.items()]
    total = loading + sum(times) + updating
    caption = f"{total:.3g} ms in all. The optimizer's one pass is shared out by the size of the weights."
    return Table(("layer", "kernels", "forward ms", "backward ms", "update ms"), rows, caption)
