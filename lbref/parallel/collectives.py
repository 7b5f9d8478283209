"""The kernels of ZeRO's collectives. A weight's shards lie side by side in it, so they travel in place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backend import Backend, Buffers, Call, HostCall, Kernel, Problem
from ..ops import Array
from .sharding import START, WAIT, Allgather


class Gathering(Kernel):
    """``Allgather``, and its adjoint, ``ReduceScatter``. ``specs`` has each weight's ``Shard``."""

    communicates = True

    def __init__(self, problem: Problem, backend: Backend, comm: Any, rank: int, specs: Mapping[str, Any]):
        super().__init__(problem, backend)
        self.comm, self.rank, self.specs = comm, rank, specs
        self.name, self.needs_inputs, self.accumulates = (
            self.op.half or "exchange",
            (),
            range(len(self.inputs)),
        )
        self.wholes = [specs[key].whole for key in self.op.weights]
        if isinstance(self.op, Allgather) or self.op.half == START:
            self.outputs = self.wholes

    def half(self, half: str) -> "Gathering":
        problem = replace(self.problem, op=replace(self.op, half=half))
        return Gathering(problem, self.backend, self.comm, self.rank, self.specs)

    def forward(self, buffers: Buffers) -> list[Call]:
        if not isinstance(self.op, Allgather):
            return self._scatter(buffers.inputs)
        plans, copies = [], []
        for i, group, pieces in self._pieces(buffers.outputs):
            mine = pieces[group.rank]
            if self.op.half != WAIT and not np.may_share_memory(mine, buffers.inputs[i]):
                copies += self.backend.copy(mine, buffers.inputs[i]) if mine.size else []
            plans.append(lambda name, g=group, x=mine, outs=pieces: g.plan_allgather(x, outs, name=name))
        return copies + self._calls("allgather", plans)

    def backward(self, buffers: Buffers) -> list[Call]:
        calls = self._scatter(buffers.doutputs)
        if self.op.half == START:
            return calls
        for i, (dx, dy) in enumerate(zip(buffers.dinputs, buffers.doutputs)):
            if dy is None and dx.size and i not in buffers.accumulate:  # the loss does not depend on it
                calls += self.backend.fill(dx, 0)
        for i, group, pieces in self._pieces(buffers.doutputs):
            put = self.backend.add if i in buffers.accumulate else self.backend.copy
            calls += put(buffers.dinputs[i], pieces[group.rank]) if pieces[group.rank].size else []
        return calls

    def _scatter(self, gradients: Sequence[Any]) -> list[Call]:
        """Each rank's own piece becomes the sum. Nothing else reads a whole gradient, so that is no loss."""
        plans = [
            lambda name, g=group, pieces=pieces: g.plan_reduce_scatter(pieces, name=name)
            for _, group, pieces in self._pieces(gradients)
        ]
        return self._calls("reduce-scatter", plans)

    def _pieces(self, wholes: Sequence[Any]) -> Iterator[tuple[int, Any, list[Array]]]:
        """For each weight that this rank has a part in: its position, its group, and each member's shard."""
        for i, (sharding, spec, whole) in enumerate(zip(self.op.weights.values(), self.wholes, wholes)):
            if whole is not None and spec.size:
                vector, group = spec.stored(whole).reshape(-1), self.comm.group(sharding.group(self.rank))
                yield i, group, [vector[start:stop] for start, stop in sharding.ranges(self.rank)]

    def _calls(self, what: str, makers: Sequence[Callable[[str], Any]]) -> list[Call]:
        name, in_flight = f"the {what} of {next(iter(self.op.weights))}", self.comm.endpoint.in_flight
        plans = [] if self.op.half == WAIT else [make(name) for make in makers]

        def start() -> None:
            in_flight[name] = [plan.start() for plan in plans]

        def wait() -> None:
            for plan in in_flight.pop(name):
                plan.wait()

        return [HostCall(call) for call, other in ((start, WAIT), (wait, START)) if self.op.half != other]
