"""Every kernel of a compiled model against the reference.

Rounding grows from layer to layer, and a ReLU that it tips over changes a gradient by far more than any
bound. So each kernel is judged alone, on the inputs that the reference gives it. How far the two models end
up apart is shown, and not judged.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ...backend import Backend, Reference, Unsupported, get_backend
from ...model import Model
from ...ops import Array
from ...ops.base import require
from ...schedule import Request, Schedule, Task
from ..gradients.model import backward, error_signals, in_float64, read
from ..report.checks import Report
from .conformance import DTYPES, Contender, about, is_reference
from .expected import Expected, generator, is_real
from .tolerance import ErrorModel, largest
from .trials import Trial, crashed, fallback


def compare_model(
    model: Model,
    batch: Any,
    backend: str | Backend | None,
    dtype: str | None,
    training: bool,
    seed: int,
    explained: bool,
    **options: Any,
) -> Report:
    require(dtype in (None, *DTYPES), f"dtype must be one of {DTYPES}, got {dtype!r}")
    own = None if isinstance(model.backend, Reference) or options else model.backend
    chosen = get_backend(backend or own or (model.backend.name if options else "auto"), **options)
    # A model in float64 is often one that was built for study, and fast kernels mostly come in float32.
    native = dtype or (model.dtype.name if chosen.device != "cpu" or is_reference(backend) else "float32")
    tested = model.copy(backend=chosen, dtype=native)
    serial = tested if tested.comm is None else tested.copy(comm=None)
    report = Report("compare model", kernel=chosen.name, about=about(chosen))
    report.method = f"{native}, each kernel on the reference's inputs"
    try:
        schedules = [_training_schedule(serial, batch)] if training else []
        schedules += [serial.schedule(batch, training=False)]
    except Unsupported as reason:
        report.checks = [crashed("kernel", reason)]
        return report
    for schedule in schedules:
        seen: Counter[str] = Counter()
        for task, expected in _problems(serial, schedule, batch, seed):
            part = _judge(task, expected, is_reference(backend))
            if part.failures and explained and not report.reproducer:
                Contender(task.kernel.backend).explain(part, expected)
                report.inputs, report.reproducer = part.inputs, part.reproducer
            seen[layers := "+".join(task.layers)] += 1
            where = layers + f" #{seen[layers]}" * (seen[layers] > 1)
            mode = "" if schedule.request.training else " [inference]"
            report.checks += [
                replace(c, name=f"{where}: {c.name}{mode}", kernel=task.kernel.label) for c in part
            ]
            report.keep_closest_call()
    if not any(check.note.startswith("raised") for check in report.failures):
        report.drift = _drift(tested, in_float64(model, comm=None), batch, training, seed)
    return report


def _training_schedule(model: Model, batch: Any) -> Schedule:
    """What ``train_step`` replays or, with no loss, backward from the outputs."""
    if model.network.terms:
        return model.schedule(batch, training=True)
    request = Request(model.network.outputs, False, True, model.network.outputs, model.frozen, study=True)
    return model.engine.checked_schedule(request, model.engine.read(request, batch))


def _problems(model: Model, schedule: Schedule, batch: Any, seed: int) -> Iterator[tuple[Task, Expected]]:
    """Each task in turn, with inputs that the reference computed from those of the tasks before it."""
    graph, inputs = schedule.graph, read(model, schedule.request, batch)
    schedule.check(inputs, model.backend)
    known = {graph.inputs[name]: x for name, x in inputs.items()}
    known |= {graph.weights[key]: x for key, x in model.weights.items()}
    known[graph.counter] = np.array(model.engine.state.counter)
    for task in schedule.tasks:
        node = task.node
        if node.outputs:  # the others only change a tensor's layout
            given = [x and np.asarray(known[x], x.dtype) for x in node.inputs]
            expected = Expected(node.definition, given, task.kernel.problem.training, seed)
            known |= zip(node.outputs, expected.outputs)
            if task.outputs:  # a view has no kernel to check
                yield task, expected


def _judge(task: Task, expected: Expected, reference_wanted: bool) -> Report:
    try:
        checks = Trial(task.kernel, expected).checks()
    except Exception as error:
        return Report("", [crashed("kernel", error)])
    if (arithmetic := expected.model(task.kernel)) != ErrorModel(expected.dtype.name):
        checks[0].note = str(arithmetic)
    on_purpose = reference_wanted or task.node.backend is not None or task.kernel.name == "empty"
    return Report("", checks + ([] if on_purpose else fallback(task.kernel)))


def _drift(tested: Model, exact: Model, batch: Any, training: bool, seed: int) -> dict[str, float]:
    def results(model: Model) -> dict[str, Array]:
        found = {f"{name} [inference]": y for name, y in model.predict(batch).items()}
        if training:
            run = model.forward(batch)
            found |= run.outputs | ({} if run.loss is None else {"objective": np.array(run.loss)})
            gradients = backward(run, error_signals(run, generator(seed)))
            found |= {f"d({name})": gradient for name, gradient in gradients.items()}
        return {name: x for name, x in found.items() if is_real(x)}

    got, expected = results(tested), results(exact)
    # A gradient that is 0 but for rounding, like that of a bias before a batch norm, has no size of its own.
    overall = max(map(largest, expected.values()), default=0) or 1.0
    sizes = {
        name: size if (size := largest(x)) > 1e-12 * overall else overall for name, x in expected.items()
    }
    return {name: float(np.abs(got[name] - x).max(initial=0)) / sizes[name] for name, x in expected.items()}
