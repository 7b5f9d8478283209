"""Transfers that are bound to buffers once and replayed every step.

A plan sends no shapes. The n-th buffer that one rank starts towards another lands in the n-th that
the other starts receiving from it, so two ranks must start the plans that they share in the same order.
They may wait for them in any order.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from .deadlock import Need
from .endpoint import Endpoint, Request
from .transport import Buffer

Pieces = Sequence[tuple[int, Buffer]]  # (peer, buffer)

TAGS_PER_EPOCH = 16381  # a prime, so that epochs stay apart when MPI's power-of-two range of tags wraps


@dataclass(frozen=True)
class Round:
    """Messages that travel together, the local work that follows them, and any that comes `first`."""

    sends: Pieces
    receives: Pieces
    then: Callable[[], object] | None = None
    first: Callable[[], object] | None = None


class Plan(Request):
    """`start()`, compute something else, `wait()`, and again. Leave the buffers alone in between."""

    def __init__(
        self, endpoint: Endpoint, description: str, rounds: Sequence[Round], counted: bool = True
    ) -> None:
        super().__init__(endpoint, description)
        self.rounds, self.counted = rounds or [Round([], [])], counted
        self.entries = [
            (verb, peer, "planned")
            for round_ in rounds
            for verb, pieces in (("receive", round_.receives), ("send", round_.sends))
            for peer, _ in pieces
        ]

    def start(self) -> "Plan":
        endpoint = self.endpoint
        endpoint.enlist(self)
        # Later rounds take their numbers now, so that they match whichever plan gets there first.
        self.numbers = [endpoint.count(entry) for entry in self.entries]
        self.tags = iter([endpoint.epoch * TAGS_PER_EPOCH + n % TAGS_PER_EPOCH for n in self.numbers])
        self.round = 0
        self._launch()
        return self

    def _launch(self) -> None:
        transport, round_ = self.endpoint.transport, self.rounds[self.round]
        if round_.first:
            round_.first()
        self.handles = [transport.receive(buffer, peer, next(self.tags)) for peer, buffer in round_.receives]
        for peer, buffer in round_.sends:
            self.handles.append(transport.send(buffer, peer, next(self.tags)))
            if buffer.nbytes and self.counted:
                self.endpoint.traffic.record(peer, buffer.nbytes)

    def advance(self) -> bool:
        while self.endpoint.transport.done(self.handles):
            if then := self.rounds[self.round].then:
                then()
            self.round += 1
            if self.round == len(self.rounds):
                self.handles = []
                return True
            self._launch()
        return False

    def needs(self) -> list[Need]:
        return [
            Need((peer,), ("send" if verb == "receive" else "receive", self.endpoint.rank, channel), number)
            for (verb, peer, channel), number in zip(self.entries, self.numbers)
        ]


def flat(buffer: Buffer) -> Buffer:
    """The gate before any transfer: a 1-d view of a buffer, which must have no gaps."""
    if not hasattr(buffer, "flags") or buffer.dtype.hasobject:
        raise TypeError(f"a plan needs arrays of numbers, got {type(buffer).__name__}")
    if not buffer.flags.c_contiguous:
        raise ValueError(
            f"a plan needs C-contiguous buffers, got strides {buffer.strides} for {buffer.shape}"
        )
    return buffer.reshape(-1)


def writable(buffer: Buffer) -> Buffer:
    view = flat(buffer)
    if not getattr(view.flags, "writeable", True):
        raise ValueError("a plan cannot receive into a read-only array")
    return view


def exchange(me: int, sends: Pieces, receives: Pieces) -> Round:
    """Send and receive at once. What a rank addresses to itself is copied."""
    sends = [(peer, flat(buffer)) for peer, buffer in sends]
    receives = [(peer, writable(buffer)) for peer, buffer in receives]
    sources, targets = ([buffer for peer, buffer in side if peer == me] for side in (sends, receives))
    if [(b.size, b.dtype) for b in sources] != [(b.size, b.dtype) for b in targets]:
        raise ValueError(f"what rank {me} sends to itself must match what it receives from itself")

    def copy() -> None:
        for source, target in zip(sources, targets):
            target[...] = source

    sends, receives = ([piece for piece in side if piece[0] != me] for side in (sends, receives))
    return Round(sends, receives, copy if sources else None)
