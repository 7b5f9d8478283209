"""Running a rank's step with a clock between its calls."""

import itertools
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from ...backend import Backend, Call, HostCall
from ...ranks.comm.traffic import Traffic
from ...schedule import Engine, Execution, Request
from ...schedule.compile.steps import FORWARD, UPDATE
from ..ring import Passing
from .trace import COMMUNICATE, COMPUTE, PACK, Event, Trace
from .workload import arena_by_role, event_of, live_bytes, memory, splits


class Part(NamedTuple):
    """Calls of one kind. ``position`` counts the loading of inputs, the schedule's steps, and the update."""

    position: int
    event: Event
    call: Call


def parts(engine: Engine, execution: Execution, load: Call, optimizer: Any) -> list[Part]:
    schedule, live = execution.schedule, live_bytes(execution.schedule)
    found = [Part(0, Event(COMPUTE, FORWARD, "", "load", live=live[0]), load)]
    for i, (step, calls) in enumerate(zip(schedule.steps, execution.calls)):
        event = event_of(step, live[i])
        for moves, run in itertools.groupby(calls, partial(_moves_messages, event)):
            kind = COMMUNICATE if moves else event.kind
            found.append(Part(i + 1, event._replace(kind=kind), engine.backend.replay(list(run))))
    if schedule.request.seeds:
        update = partial(optimizer.rehearse, engine, execution)
        found.append(Part(len(live), Event(COMPUTE, UPDATE, "", "optimizer", live=live[-1]), update))
    return found


def _moves_messages(event: Event, call: Call) -> bool:
    """Of an exchange's calls, the backend makes the copies, and those for the host move the messages."""
    return isinstance(call, HostCall if event.kind == PACK else Passing)


def clock(parts: Sequence[Part], backend: Backend, traffic: Traffic) -> list[Event]:
    """Make each call once. The events are put together afterwards, so as not to hold the rank up."""
    marks = [(time.perf_counter(), traffic.copy())]
    for part in parts:
        part.call()
        backend.synchronize()
        marks.append((time.perf_counter(), traffic.copy()))
    events, origin = [], marks[0][0]
    for part, ((start, before), (stop, after)) in zip(parts, itertools.pairwise(marks)):
        sent = {peer: b - a for peer, (a, b) in enumerate(zip(before.bytes_to, after.bytes_to)) if b > a}
        times = {"start": start - origin, "stop": stop - origin}
        events.append(part.event._replace(bytes_to=sent, messages=after.messages - before.messages, **times))  # type: ignore[arg-type]
    return events


def record(
    original: Engine, request: Request, arrays: Mapping[str, Any], optimizer: Any, comm: Any, repeats: int
) -> Trace:
    """Of ``repeats`` steps on a copy of the weights, the one of median length. Every rank must call it."""
    engine = Engine(
        original.network,
        original.backend,
        original.placement,
        original.state.seed,
        original.target.options,
    )
    engine.state.store.copy_from(original.state.store)
    engine.state.frozen = original.state.frozen
    execution = engine.execute(request, arrays)
    share: Callable[[Any], list[Any]] = comm.share if comm else lambda value: [value]

    steps = parts(engine, execution, partial(execution.load, arrays, engine.state.counter), optimizer)
    agree = partial(engine.checked_schedule, request, arrays)
    steps.insert(0, Part(0, Event(COMMUNICATE, FORWARD, "", "agree"), agree))
    if request.seeds:
        steps.insert(-1, Part(0, Event(COMMUNICATE, UPDATE, "", "loss"), execution.measure))
        for step in engine.sharing(keys := execution.schedule.trainable).steps[:1]:
            event = event_of(step, steps[-1].event.live)._replace(kind=COMMUNICATE)
            steps.append(Part(0, event, engine.share(keys)))

    runs = []
    for _ in range(repeats + 1):  # the first one only warms up
        agree()  # the ranks leave it together, which sets their clocks alike
        runs.append(clock(steps, engine.backend, comm.traffic if comm else Traffic([], [])))
    lengths = [max(each) for each in zip(*share([events[-1].stop for events in runs]))]
    typical = runs[sorted(range(1, len(runs)), key=lengths.__getitem__)[repeats // 2]]
    own = typical, memory(engine, execution.schedule, optimizer), arena_by_role(execution.schedule)
    events, held, arenas = (dict(enumerate(each)) for each in zip(*share(own)))
    return Trace(len(events), events, held, dict(splits(execution.schedule)), arena=arenas)
