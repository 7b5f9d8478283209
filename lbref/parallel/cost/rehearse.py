"""Timing one rank's real kernels without its peers, which need not exist."""

import time
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from ...ops import Array
from ...ranks.comm import Communicator
from ...ranks.comm.traffic import Traffic
from ...schedule import Engine, Execution, Schedule
from .record import clock, parts
from .trace import COMMUNICATE
from .workload import Workload

#: A step is timed this often, or for this many seconds.
REPEATS, DURATION = 9, 0.5


class Silence:
    """A communicator, and its plans, among peers who all send zeros at once."""

    def __init__(self, inbox: Sequence[tuple[int, Array]] = ()) -> None:
        self.inbox, self.endpoint = inbox, SimpleNamespace(in_flight={})

    def plan_exchange(self, sends: Any, receives: Any, *_: Any, **__: Any) -> "Silence":
        return Silence(receives)

    def plan_allgather(self, piece: Array, outs: Sequence[Array], **_: Any) -> "Silence":
        return Silence(list(enumerate(outs)))

    def wait(self) -> None:
        for _, buffer in self.inbox:  # it holds rubbish, which a later kernel might take for an index
            buffer.fill(0)

    def _nothing(self, *_: Any, **__: Any) -> "Silence":
        return self

    group = plan_allreduce = plan_reduce_scatter = start = test = _nothing


def rehearse(work: Workload, engine: Engine, schedule: Schedule, live: Communicator) -> list[float]:
    """The seconds that loading, each step and the update take, but for their messages.

    Whole steps are run, so that the caches are as they would be, and on all ``live`` ranks at once.
    """
    backend = engine.backend
    execution = Execution(schedule, engine.state.store, engine.placement)
    values = {
        slot: engine.placement.select(x, work.integers[name], first)
        if name in work.integers
        else np.full(x.shape, x.dtype.kind == "f", x.dtype)
        for name, x, first, slot in execution.inputs
    }

    def load() -> None:
        for slot, part in values.items():
            execution.upload(slot, part)
        execution.prepare(engine.state.counter)

    steps = parts(engine, execution, load, work.optimizer)
    run = np.errstate(all="ignore")(lambda: clock(steps, backend, Traffic([], [])))
    run()  # to warm up
    live.barrier()
    deadline, runs = time.monotonic() + DURATION, [run()]
    while len(runs) < REPEATS and all(live.share(time.monotonic() < deadline)):
        runs.append(run())
    seconds = np.zeros((len(runs), len(schedule.steps) + 2))
    for row, events in zip(seconds, runs):
        for part, event in zip(steps, events):
            if event.kind != COMMUNICATE:
                row[part.position] += event.stop - event.start
    # Most runs are held up somewhere, so the steps' medians add up to less than the median run.
    typical = np.median(seconds, axis=0)
    return (typical * np.median(seconds.sum(axis=1)) / typical.sum()).tolist()
