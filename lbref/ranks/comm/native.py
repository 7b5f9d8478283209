"""The transport's own collectives, made as safe as single messages.

MPI's collectives cannot be cancelled, and corrupt memory if ranks disagree about a size. So each follows an
allreduce of 16 bytes that compares the ranks' calls, and a group gets a new context after any failure.
"""

from collections.abc import Iterator, Sequence

import numpy as np
import xxhash

from .deadlock import Need
from .endpoint import Endpoint, Request
from .errors import MismatchError
from .transport import Buffer, Signature

COMPARISON = Signature("allreduce", (2,), np.dtype(np.int64), "max")


class Agreement(Request):
    """Its result is whether all `members` gave the same data."""

    def __init__(self, endpoint: Endpoint, description: str, members: tuple[int, ...], data: bytes) -> None:
        super().__init__(endpoint, description)
        self.members, self.digest = members, xxhash.xxh3_64_intdigest(data) >> 1

    def start(self) -> "Agreement":
        self.link = self.endpoint.link(self.members, f"in {self.description}")
        self.endpoint.enlist(self)
        self.number, self.steps = self.endpoint.count(self.link.entry), self._steps()
        self.endpoint.progress()
        return self

    def _steps(self) -> Iterator[bool]:
        while self.link.launched < self.number - 1:  # MPI matches collectives by their order alone
            yield False
        extremes = np.array([self.digest, -self.digest], np.int64)
        yield from self._until_done(self._launch(COMPARISON, [extremes], [extremes]))
        handles = self._follow(bool(extremes[0] == -extremes[1]))  # the largest digest is also the smallest
        self.link.launched += 1
        yield from self._until_done(handles)

    def _follow(self, agreed: bool) -> list[object]:
        self.result = agreed
        return []

    def _launch(
        self, signature: Signature, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
    ) -> list[object]:
        return [self.endpoint.transport.collective(self.link.context, signature, inputs, outputs)]

    def _until_done(self, handles: list[object]) -> Iterator[bool]:
        while not self.endpoint.transport.done(handles):
            yield False

    def advance(self) -> bool:
        return next(self.steps, True)

    def needs(self) -> list[Need]:
        return [Need(self.members, self.link.entry, self.number)]


class Collective(Agreement):
    """A plan that the transport carries out. `sent` is the (peer, bytes) that count as its traffic."""

    def __init__(
        self,
        endpoint: Endpoint,
        description: str,
        members: tuple[int, ...],
        signature: Signature,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        sent: Sequence[tuple[int, int]],
    ) -> None:
        super().__init__(endpoint, description, members, repr(signature).encode())
        self.signature, self.inputs, self.outputs, self.sent = signature, inputs, outputs, sent

    def _follow(self, agreed: bool) -> list[object]:
        if not agreed:
            kind, counts, dtype, op, _ = self.signature
            raise MismatchError(
                f"the ranks disagree about {self.description}: rank {self.endpoint.rank} started "
                f"{kind}{f'[{op}]' if op else ''} of {' + '.join(map(str, counts))} {dtype}"
            )
        handles = self._launch(self.signature, self.inputs, self.outputs)
        for peer, nbytes in self.sent:
            self.endpoint.traffic.record(peer, nbytes)
        return handles
