"""A pipeline schedule on a clock: each piece of work starts once its stage is free and its input is ready."""

import itertools
from collections import Counter, deque
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

from ...ops.base import require, require_count
from ...schedule.compile.steps import BACKWARD, FORWARD
from ...viz.pipeline import plot_timetable
from ...viz.style import png
from .schedules import SCHEDULES, PipelineSchedule


class Work(NamedTuple):
    """One pass of one micro-batch through one of all the pipeline's runs of layers."""

    phase: str
    micro_batch: int
    run: int


class Timetable:
    """What ``schedule`` does if each pass through a chunk takes ``forward`` or ``backward``, and messages 0.

    A schedule that leaves work out, repeats it or would deadlock is refused, with the reason.
    """

    def __init__(
        self,
        schedule: str | PipelineSchedule,
        stages: int,
        micro_batches: int,
        forward: float = 1,
        backward: float = 2,
    ) -> None:
        known = callable(schedule) or schedule in list(SCHEDULES)
        require(known, f"a pipeline schedule is a function or one of {list(SCHEDULES)}, got {schedule!r}")
        require(forward > 0 and backward > 0, f"passes must take some time, got {forward} and {backward}")
        function = SCHEDULES[schedule] if isinstance(schedule, str) else schedule
        self.stages = require_count("stages", stages)
        self.micro_batches = require_count("micro_batches", micro_batches)
        self.durations = {FORWARD: forward, BACKWARD: backward}
        #: Each stage's work, in order.
        self.orders = [self._read(stage, function(stage, stages, micro_batches)) for stage in range(stages)]
        #: How many runs of layers each stage has.
        self.chunks = 1 + max((work.run // stages for order in self.orders for work in order), default=0)
        for stage in range(stages):
            self._require_complete(stage)
        self.starts = self._play()

    def stop(self, work: Work) -> float:
        return self.starts[work] + self.durations[work.phase]

    @property
    def length(self) -> float:
        """That of a whole step."""
        return max(self.stop(order[-1]) for order in self.orders)

    @property
    def bubble(self) -> float:
        """A stage's idle time over its busy time."""
        return self.length / (self.micro_batches * self.chunks * sum(self.durations.values())) - 1

    @cached_property
    def live(self) -> list[int]:
        """For each stage, the most forward passes whose backward is still to come."""
        changes = ([1 if work.phase == FORWARD else -1 for work in order] for order in self.orders)
        return [max(itertools.accumulate(own)) for own in changes]

    def plot(self) -> Any:
        rows = [
            [(w.phase, w.micro_batch, w.run // self.stages, self.starts[w], self.stop(w)) for w in order]
            for order in self.orders
        ]
        return plot_timetable(rows, repr(self).strip("<>"))

    def __repr__(self) -> str:
        return f"<a step takes {self.length:g}, the bubble is {self.bubble:.0%}, and {self.live} are live>"

    def _repr_png_(self) -> bytes:
        return png(self.plot())

    def _read(self, stage: int, order: Any) -> list[Work]:
        form = 'a list of ("forward" or "backward", micro-batch) or of (phase, micro-batch, chunk)'
        require(hasattr(order, "__iter__"), f"a pipeline schedule must return {form}, got {order!r}")
        found = []
        for item in order:
            entries: Any = item if isinstance(item, tuple | list) and item else [None]
            phase, *numbers = entries
            valid = len(numbers) in (1, 2) and all(isinstance(x, Integral) and int(x) >= 0 for x in numbers)
            require(
                valid and phase in self.durations, f"a pipeline schedule must return {form}, not {item!r}"
            )
            i, chunk, *_ = *map(int, numbers), 0
            require(
                i < self.micro_batches, f"stage {stage} has {item!r}, of {self.micro_batches} micro-batches"
            )
            found.append(Work(str(phase), i, chunk * self.stages + stage))
        return found

    def _require_complete(self, stage: int) -> None:
        counts, runs = Counter(self.orders[stage]), range(stage, self.chunks * self.stages, self.stages)
        for run, phase, i in itertools.product(runs, self.durations, range(self.micro_batches)):
            if (count := counts[work := Work(phase, i, run)]) != 1:
                raise ValueError(f"the pipeline schedule has {self._name(work)} {count} times, not once")

    def _needs(self, work: Work) -> Work | None:
        """Activations go up the runs, and error signals come down."""
        if work.phase == FORWARD:
            return work._replace(run=work.run - 1) if work.run else None
        last = work.run == self.chunks * self.stages - 1
        return work._replace(phase=FORWARD) if last else work._replace(run=work.run + 1)

    def _play(self) -> dict[Work, float]:
        starts: dict[Work, float] = {}
        stops: dict[Work | None, float] = {None: 0}
        queues, free = list(map(deque, self.orders)), [0.0] * self.stages
        while any(queues):
            ready = [s for s, queue in enumerate(queues) if queue and self._needs(queue[0]) in stops]
            if not ready:
                stuck = [(queue[0], self._needs(queue[0])) for queue in queues if queue]
                reasons = [f"\n  {self._name(work)} waits for {self._name(other)}" for work, other in stuck]
                raise ValueError("the pipeline schedule would deadlock:" + "".join(reasons))
            for stage in ready:
                work = queues[stage].popleft()
                starts[work] = max(free[stage], stops[self._needs(work)])
                stops[work] = free[stage] = starts[work] + self.durations[work.phase]
        return starts

    def _name(self, work: Any) -> str:
        chunk, stage = divmod(work.run, self.stages)
        return f"{work.phase} {work.micro_batch} on stage {stage}" + f", chunk {chunk}" * (self.chunks > 1)
