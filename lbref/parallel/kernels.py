"""Kernels for a rank's own ops, written once for all backends in terms of copy, add and fill."""

import itertools
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..backend import Backend, Buffers, Call, HostCall, Kernel, Problem, ReferenceKernel, Spec
from ..backend.movement import Copy
from ..ops import Array
from ..ops.boxes import extent, intersect, region, volume
from ..ranks.comm import Communicator
from ..schedule.compile.steps import FORWARD
from .local import AddBorders, Idle, MergeMoments, StackMoments
from .redistribute import Piece, Redistribute, Route, Start, Wait
from .vocabulary import MergeSummaries, OwnRows, Summarize


def plan(problem: Problem, backend: Backend, comm: Communicator) -> Kernel | None:
    """The kernel for an op of this package, and None for any other."""
    if exchange := EXCHANGES.get(type(problem.op)):
        return exchange(problem, backend, comm)
    kernel = KERNELS.get(type(problem.op))
    return kernel and kernel(problem, backend)


class Messages(NamedTuple):
    """The bytes that a step waits for, by peer. ``name`` is the same on all ranks that take part."""

    name: Any
    sent: dict[int, int]
    received: dict[int, int]
    count: int  # type: ignore[assignment]
    #: "halo" between neighbours, "exchange" among many, "allgather", "reduce-scatter" or "allreduce".
    pattern: str
    #: The bytes that arrive to be added up.
    reduced: int = 0
    #: The weights that it is for.
    keys: tuple[str, ...] = ()


class Mail:
    """A route's pieces in one flat buffer, with those for each peer side by side as one message."""

    def __init__(self, kernel: "Exchange", route: Route, buffer: Array) -> None:
        self.exchange, self.comm, self.backend = kernel.exchange, kernel.comm, kernel.backend
        self.route, self.rank, self.free = route, kernel.exchange.rank, buffer
        self.outbox, self.packed = self._lay_out(route.sends)
        self.inbox, self.arrived = self._lay_out(route.receives)

    def _lay_out(self, pieces: list[Piece]) -> tuple[list[tuple[int, Array]], dict[Piece, Array]]:
        messages, views = [], {}
        for peer, group in itertools.groupby(pieces, lambda piece: piece.peer):
            if peer != self.rank:
                message = self.free
                for piece in group:
                    spec = _on_the_wire(Spec(extent(piece.box), message.dtype), self.exchange)
                    views[piece] = spec.view(self.free.view("uint8"))
                    self.free = self.free[spec.size :]
                messages.append((peer, message[: len(message) - len(self.free)]))
        return messages, views

    def send(self, arrays: Sequence[Any]) -> list[Call]:
        """Pack, and start both the sends and the receives."""
        if not self.outbox and not self.inbox:
            return []
        transfer = self.comm.plan_exchange(self.outbox, self.inbox, self.exchange.purpose)
        in_flight, key = self.comm.endpoint.in_flight, self.exchange
        copies = [self.backend.copy(view, piece.of(arrays)) for piece, view in self.packed.items()]
        return [*itertools.chain(*copies), HostCall(lambda: in_flight.update({key: transfer.start()}))]

    def receive(
        self, results: Sequence[Any], own: Sequence[Any] = (), accumulate: Collection[int] = ()
    ) -> list[Call]:
        """Wait, and sum the pieces into ``results``. What a rank sends to itself comes from ``own``."""
        in_flight, key = self.comm.endpoint.in_flight, self.exchange
        calls: list[Call] = [HostCall(lambda: in_flight.pop(key).wait())] if self.outbox or self.inbox else []
        kept = (piece.of(own) for piece in self.route.sends if piece.peer == self.rank)
        values = {p: next(kept) if p.peer == self.rank else self.arrived[p] for p in self.route.receives}
        for i, result in enumerate(results):
            if result is not None and result.size:
                pieces = sorted((piece for piece in values if piece.array == i), key=lambda p: -volume(p.box))
                copied = [] if i in accumulate else _tiling(pieces, result.size)
                if not copied and i not in accumulate:
                    calls += self.backend.fill(result, 0)
                for piece in copied:
                    calls += self.backend.copy(piece.of(results), values[piece])
                for piece in (piece for piece in pieces if piece not in copied):
                    calls += self.backend.add(piece.of(results), values[piece])
        return calls


def _on_the_wire(spec: Spec, exchange: Redistribute) -> Spec:
    return spec.channels_last() if exchange.channels_last else spec


def _tiling(pieces: list[Piece], size: int) -> list[Piece]:
    """Pieces that cover an array just once, and so spare it being zeroed first; none if there are no such."""
    tiles: list[Piece] = []
    for piece in pieces:
        if all(intersect(piece.box, tile.box) is None for tile in tiles):
            tiles.append(piece)
    return tiles if sum(volume(tile.box) for tile in tiles) == size else []


class Exchange(Kernel):
    """``Redistribute``: pack and start, then wait and unpack."""

    name, owner = "exchange", "comm"
    communicates = True

    def __init__(self, problem: Problem, backend: Backend, comm: Communicator) -> None:
        super().__init__(problem, backend)
        self.comm, self.needs_inputs, self.accumulates = comm, (), range(len(self.inputs))
        self.exchange: Redistribute = getattr(self.op, "exchange", self.op)
        self.outputs = [_on_the_wire(spec, self.exchange) for spec in self.outputs]
        if self.exchange is self.op:
            order = next((spec for spec in self.inputs if spec.size), self.outputs[0]).order
            self.outputs = [spec.ordered(order) for spec in self.outputs]
            room = Spec((self.exchange.mail_size,), self.outputs[0].dtype)
            self.forward_scratch["mail"] = self.backward_scratch["mail"] = room

    def messages(self, phase: str, name: str) -> Messages | None:
        """None for the half that only starts them. In backward, the two halves swap roles."""
        if type(self.op) is (Start if phase == FORWARD else Wait):
            return None
        wanted, sides = (
            [i for i, flag in enumerate(self.problem.wanted) if flag],
            (Counter[int](), Counter[int]()),
        )
        route = self.exchange.route if phase == FORWARD else self.exchange.route.reversed(wanted)
        for side, pieces in zip(sides, route):
            for piece in (piece for piece in pieces if piece.peer != self.exchange.rank):
                side[piece.peer] += self.outputs[0].dtype.itemsize * volume(piece.box)
        pattern = "halo" if self.exchange.halo else "exchange"
        return Messages((phase, name), dict(sides[0]), dict(sides[1]), len(sides[0]), pattern)

    def out(self, buffer: Array) -> Mail:
        return Mail(self, self.exchange.route, buffer)

    def back(self, buffer: Array) -> Mail:
        wanted = [i for i in range(len(self.exchange.sources)) if self.problem.wanted[i]]
        return Mail(self, self.exchange.route.reversed(wanted), buffer)

    def forward(self, buffers: Buffers) -> list[Call]:
        mail = self.out(buffers.scratch["mail"])
        return mail.send(buffers.inputs) + mail.receive(buffers.outputs, buffers.inputs)

    def backward(self, buffers: Buffers) -> list[Call]:
        mail = self.back(buffers.scratch["mail"])
        return mail.send(buffers.doutputs) + mail.receive(
            buffers.dinputs, buffers.doutputs, buffers.accumulate
        )


class Starting(Exchange):
    name = "start"

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.out(buffers.outputs[0]).send(buffers.inputs)

    def backward(self, buffers: Buffers) -> list[Call]:
        return self.back(buffers.doutputs[0]).receive(buffers.dinputs, accumulate=buffers.accumulate)


class Waiting(Exchange):
    name = "wait"

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.out(buffers.inputs[0]).receive(buffers.outputs)

    def backward(self, buffers: Buffers) -> list[Call]:
        return self.back(buffers.dinputs[0]).send(buffers.doutputs)


class Zeros(Kernel):
    name, owner = "idle", "split"

    def __init__(self, problem: Problem, backend: Backend) -> None:
        super().__init__(problem, backend)
        self.needs_inputs, self.accumulates = (), range(len(self.inputs))

    def forward(self, buffers: Buffers) -> list[Call]:
        return self._zero(buffers.outputs)

    def backward(self, buffers: Buffers) -> list[Call]:
        return self._zero([dx for i, dx in enumerate(buffers.dinputs) if i not in buffers.accumulate])

    def _zero(self, arrays: Sequence[Any]) -> list[Call]:
        return [call for a in arrays if a is not None and a.size for call in self.backend.fill(a, 0)]


class Borders(Kernel):
    """``AddBorders`` in place, which touches nothing but the borders."""

    name, owner = "borders", "split"
    in_place = True

    def __init__(self, problem: Problem, backend: Backend) -> None:
        super().__init__(problem, backend)
        self.needs_inputs, self.outputs[0] = (), self.inputs[0]

    def forward(self, buffers: Buffers) -> list[Call]:
        (x, *borders), (y,) = buffers.inputs, buffers.outputs
        added = [self.backend.add(y[region(box)], part) for box, part in zip(self.op.boxes, borders) if box]
        return [*self._keep(y, x), *itertools.chain(*added)]

    def backward(self, buffers: Buffers) -> list[Call]:
        (dx, *dborders), (dy,) = buffers.dinputs, buffers.doutputs
        wanted = [(box, part) for box, part in zip(self.op.boxes, dborders) if box and part is not None]
        copied = [self.backend.copy(part, dy[region(box)]) for box, part in wanted]
        return [*itertools.chain(*copied), *self._keep(dx, dy)]

    def _keep(self, target: Any, source: Array) -> list[Call]:
        moved = target is not None and target.size and not np.may_share_memory(target, source)
        return self.backend.copy(target, source) if moved else []


class Summary(ReferenceKernel):
    owner = "split"


class Stack(Copy):
    owner = "split"

    def choose_layouts(self) -> None:
        pass

    def pair(self, position: int, x: Array, y: Array) -> tuple[Array, Array]:
        return x, y[0, position]


EXCHANGES: dict[type, type[Exchange]] = {Redistribute: Exchange, Start: Starting, Wait: Waiting}
KERNELS: dict[type, Any] = {
    Idle: Zeros,
    AddBorders: Borders,
    StackMoments: Stack,
    **dict.fromkeys((MergeMoments, OwnRows, MergeSummaries), Summary),
    Summarize: ReferenceKernel,
}
