"""The kernels of ZeRO's collectives. A weight's shards lie side by side in it, so they travel in place."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..backend import Backend, Buffers, Call, HostCall, Kernel, Problem
from ..ops import Array
from .kernels import Messages
from .sharding import START, WAIT, Allgather

ALLGATHER, REDUCE_SCATTER = "allgather", "reduce-scatter"


class Gathering(Kernel):
    """``Allgather``, and its adjoint, ``ReduceScatter``. ``specs`` has each weight's ``Shard``."""

    communicates, owner = True, "comm"

    def __init__(self, problem: Problem, backend: Backend, comm: Any, rank: int, specs: Mapping[str, Any]):
        super().__init__(problem, backend)
        self.comm, self.rank, self.specs, self.name = comm, rank, specs, self.op.half or "exchange"
        self.needs_inputs, self.accumulates = (), range(len(self.inputs))
        self.wholes = [specs[key].whole for key in self.op.weights]
        if isinstance(self.op, Allgather) or self.op.half == START:
            self.outputs = self.wholes

    def half(self, half: str) -> "Gathering":
        problem = replace(self.problem, op=replace(self.op, half=half))
        return Gathering(problem, self.backend, self.comm, self.rank, self.specs)

    def pattern(self, backward: bool) -> str:
        return ALLGATHER if isinstance(self.op, Allgather) and not backward else REDUCE_SCATTER

    def forward(self, buffers: Buffers) -> list[Call]:
        if self.pattern(backward=False) == REDUCE_SCATTER:
            return self._collectives(REDUCE_SCATTER, buffers.inputs)
        calls: list[Call] = []
        for i, mine in self._own(buffers.outputs) if self.op.half != WAIT else ():
            if not np.may_share_memory(mine, buffers.inputs[i]):
                calls += self.backend.copy(mine, buffers.inputs[i])
        return calls + self._collectives(ALLGATHER, buffers.outputs)

    def backward(self, buffers: Buffers) -> list[Call]:
        """The sums are formed in place. Nothing else reads a whole gradient, so that is no loss."""
        calls = self._collectives(REDUCE_SCATTER, buffers.doutputs)
        if self.op.half == START:
            return calls
        sums = dict(self._own(buffers.doutputs))
        for i, dx in enumerate(buffers.dinputs):
            if i in sums:
                calls += (self.backend.add if i in buffers.accumulate else self.backend.copy)(dx, sums[i])
            elif dx.size and i not in buffers.accumulate:  # the loss does not depend on this weight
                calls += self.backend.fill(dx, 0)
        return calls

    def _pieces(self, wholes: Sequence[Any]) -> Iterator[tuple[int, dict[int, Array]]]:
        """For each weight that this rank has a part in: its position, and the shards of it by rank."""
        for i, (sharding, spec, whole) in enumerate(zip(self.op.weights.values(), self.wholes, wholes)):
            if whole is not None and spec.size:
                vector = spec.stored(whole).reshape(-1)
                yield i, {rank: vector[a:b] for rank, (a, b) in sharding.ranges(self.rank).items()}

    def _own(self, wholes: Sequence[Any]) -> list[tuple[int, Array]]:
        return [(i, pieces[self.rank]) for i, pieces in self._pieces(wholes) if pieces[self.rank].size]

    def _collectives(self, pattern: str, wholes: Sequence[Any]) -> list[Call]:
        name, in_flight = f"the {pattern} of {next(iter(self.op.weights))}", self.comm.endpoint.in_flight
        plans = []
        for _, pieces in self._pieces(wholes) if self.op.half != WAIT else ():
            group, shards = self.comm.group(pieces), list(pieces.values())
            if pattern == ALLGATHER:
                plans.append(group.plan_allgather(pieces[self.rank], shards, name=name))
            else:
                plans.append(group.plan_reduce_scatter(shards, name=name))

        def start() -> None:
            in_flight[name] = [plan.start() for plan in plans]

        def wait() -> None:
            for plan in in_flight.pop(name):
                plan.wait()

        return [HostCall(call) for call, other in ((start, WAIT), (wait, START)) if self.op.half != other]

    def messages(self, backward: bool, occasion: Any) -> Iterator[Messages]:
        """Those that it waits for: one collective for each weight."""
        pattern = self.pattern(backward)
        for (key, sharding), spec, seeded in zip(self.op.weights.items(), self.wholes, self.problem.seeded):
            if self.op.half != START and spec.size and (seeded or not backward):
                theirs = {
                    r: spec.dtype.itemsize * (b - a) for r, (a, b) in sharding.ranges(self.rank).items()
                }
                mine = dict.fromkeys(theirs.keys() - {self.rank}, theirs.pop(self.rank))
                sent, received = (mine, theirs) if pattern == ALLGATHER else (theirs, mine)
                count, reduced = sum(map(bool, sent.values())), sum(mine.values()) * (pattern != ALLGATHER)
                yield Messages((pattern, key, occasion), sent, received, count, pattern, reduced, (key,))
