"""The one op that communicates. It is linear, so backward is its adjoint: the same messages, reversed."""

from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from ..ops import Array, Op, Shape
from ..ops.base import require
from ..ops.boxes import Box, intersect, region, relative, volume
from ..ranks.comm import Communicator
from .partition import Partition


class Piece(NamedTuple):
    """What goes to or comes from ``peer``: a box of this rank's array number ``array``."""

    peer: int
    array: int
    box: Box
    source: int  # the input and the output that it is part of, on whichever rank
    target: int

    def of(self, arrays: Sequence[Any]) -> Array:
        return arrays[self.array][region(self.box)]


class Route(NamedTuple):
    """A rank's pieces, those for itself included. Two ranks list those between them in the same order."""

    sends: list[Piece]
    receives: list[Piece]

    def reversed(self, wanted: Collection[int]) -> "Route":
        """The way back, for the gradients of the inputs in ``wanted``."""
        return Route(*([piece for piece in side if piece.source in wanted] for side in self[::-1]))


@dataclass(frozen=True, eq=False, repr=False)
class Redistribute(Op):
    """Each entry of a box in ``targets`` is the sum of that entry in the ``sources``, or 0 if none has it.

    x: this rank's box of each source.  y: its box of each target. The boxes decide what this is:

        disjoint to disjoint: a shuffle, scatter or gather      backward: the shuffle back
        disjoint to overlapping: a halo exchange                backward: halos are added back
        disjoint to copies: an allgather or broadcast           backward: a reduce-scatter or reduce
        partial to disjoint: a reduce-scatter                   backward: an allgather
        partial to copies: an allreduce                         backward: an allreduce
        several sources: a sum, or side by side, a concatenation

    Making one and reading its ``route`` needs no communicator. To run it, see ``on``.
    """

    sources: tuple[Partition, ...]
    targets: tuple[Partition, ...]
    rank: int
    #: What it is for, to be shown in schedules and in reports of deadlock.
    purpose: str = "shuffle"
    #: Whether ranks talk only to their neighbours, and so it is no collective.
    halo: bool = False
    #: The order of a piece's entries in a message, however the two ranks lay out their tensors.
    channels_last: bool = True
    comm: Any = field(default=None, kw_only=True)

    backward_needs = ()

    def on(self, comm: Communicator) -> "Redistribute":
        """This op with a communicator, for all ranks to call ``forward`` and ``backward`` on arrays."""
        return replace(self, rank=comm.rank, comm=comm)

    def forward(self, *x: Array) -> tuple[tuple[Array, ...], None]:
        return self._move(self.route, x, self.output_shapes(*[part.shape for part in x])), None

    def backward(self, saved: None, *dy: Array) -> tuple[Array, ...]:
        return self._move(self.route.reversed(range(len(self.sources))), dy, self._shapes(self.sources))

    def _move(self, route: Route, arrays: Sequence[Array], shapes: Sequence[Shape]) -> tuple[Array, ...]:
        requests = [self.comm.isend(piece.of(arrays), piece.peer) for piece in route.sends]
        results = tuple(np.zeros(shape, arrays[0].dtype) for shape in shapes)
        for piece in route.receives:
            piece.of(results)[...] += self.comm.recv(piece.peer)
        for request in requests:
            request.wait()
        return results

    @cached_property
    def route(self) -> Route:
        me, route = self.rank, Route([], [])
        for peer in range(len(self.sources[0].boxes)):
            for t, target in enumerate(self.targets):
                for s, source in enumerate(self.sources):
                    box = intersect(source.boxes[me], target.boxes[peer])
                    if box is not None and source.supplies(me, peer):
                        route.sends.append(Piece(peer, s, relative(box, source.box(me)), s, t))
                    box = intersect(source.boxes[peer], target.boxes[me])
                    if box is not None and source.supplies(peer, me):
                        route.receives.append(Piece(peer, t, relative(box, target.box(me)), s, t))
        return route

    def messages(self, backward: bool = False) -> dict[int, int]:
        """How many entries this rank sends to each other rank. All that a peer gets is one message."""
        entries: Counter[int] = Counter()
        for piece in self.route.receives if backward else self.route.sends:
            entries[piece.peer] += volume(piece.box)
        return {peer: count for peer, count in entries.items() if peer != self.rank}

    @cached_property
    def mail_size(self) -> int:
        """The room for all that is sent and received, in entries."""
        return sum(self.messages().values()) + sum(self.messages(backward=True).values())

    def _shapes(self, partitions: Sequence[Partition]) -> tuple[Shape, ...]:
        return tuple(partition.local_shape(self.rank) for partition in partitions)

    def output_shapes(self, *shapes: Shape) -> tuple[Shape, ...]:
        expected = self._shapes(self.sources)
        require(shapes == expected, f"rank {self.rank} must bring shapes {expected}, got {shapes}")
        return self._shapes(self.targets)

    def __repr__(self) -> str:
        sends = ", ".join(f"{count} to rank {peer}" for peer, count in self.messages().items())
        return f"Redistribute({self.purpose}{': ' if sends else ''}{sends})"


@dataclass(frozen=True)
class Half(Op):
    """``exchange`` in two steps, with the mail as the tensor between them, so that other work can go there.

    It suits halos, of which no rank sends any to itself. Only a schedule can run these.
    In backward they swap roles: ``Wait`` starts, and ``Start`` waits.
    """

    exchange: Redistribute

    backward_needs = ()

    def forward(self, *x: Array) -> tuple[Any, Any]:
        raise TypeError("half an exchange cannot be called: use its .exchange.on(comm)")

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.exchange})"


class Start(Half):
    def output_shapes(self, *shapes: Shape) -> tuple[Shape]:
        return ((self.exchange.mail_size,),)


class Wait(Half):
    def output_shapes(self, mail: Shape) -> tuple[Shape, ...]:
        return tuple(target.local_shape(self.exchange.rank) for target in self.exchange.targets)
