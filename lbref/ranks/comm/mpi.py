"""Ranks as MPI processes. Importing this module starts MPI."""

import os
import pickle
import time
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from mpi4py import MPI

from .errors import wrong_size
from .transport import Buffer, Signature, array_module, on_device, on_host, spread

MAX_COUNT = 2**31 - 1  # Open MPI counts with a C int
MAX_SPARE = 2**28  # bytes of the largest staging buffer that is kept for reuse
OPS = {"sum": MPI.SUM, "prod": MPI.PROD, "max": MPI.MAX, "min": MPI.MIN}
# MPI's extremes drop NaNs, it has no 16-bit floats, and Open MPI's sums of short integers saturate.
EXACT = {np.dtype(code): tuple(OPS) if "i" in code else ("sum", "prod") for code in ("f4", "f8", "i4", "i8")}


@dataclass(slots=True, eq=False)
class Transfer:
    """What MPI may touch until `request` ends, and what is left to do then."""

    memory: Any
    request: Any = None  # None for a receive whose message has not come
    source: int = 0
    tag: int = 0
    then: Callable[[], object] | None = None


class MPITransport:
    """See `Transport`. Only `connect` makes a blocking call, so a rank can always be interrupted."""

    def __init__(self, comm: MPI.Intracomm, *, crowded: bool, cuda_aware: bool) -> None:
        self.rank, self.size = comm.rank, comm.size
        self.cuda_aware = cuda_aware
        # MPI moves data only while it is called, so a rank with a core of its own keeps calling.
        self.spin_seconds = 0.002 if crowded else 0.1
        # At first it does not even yield, since any other process would then keep the core for milliseconds.
        self.busy_seconds = 0 if crowded else 0.001
        # Copies, so that nothing here meets the messages of a user who also calls mpi4py.
        self.letters, self.buffers, self.parent = comm.Dup(), comm.Dup(), comm.Dup()
        self.tags = (MPI.COMM_WORLD.Get_attr(MPI.TAG_UB) or 32767) + 1
        self.status = MPI.Status()
        self.outgoing: list[MPI.Request] = []
        self.incoming: dict[int, deque[Transfer]] = defaultdict(deque)
        self.unfinished: set[Transfer] = set()  # MPI cannot cancel them, so their memory must stay
        self.spare: list[Buffer] = []

    def post(self, letter: object, peer: int) -> Transfer:
        data = np.frombuffer(pickle.dumps(letter, pickle.HIGHEST_PROTOCOL), np.uint8)
        self.outgoing.append(request := self.letters.Isend(_message(data), peer))
        return Transfer(data, request)

    def announce(self, letter: object, urgent: bool) -> None:
        data = pickle.dumps(letter, pickle.HIGHEST_PROTOCOL)
        self.outgoing += [self.letters.Isend(data, peer) for peer in range(self.size) if peer != self.rank]

    def collect(self) -> list[tuple[int, Any]]:
        if self.outgoing:
            self.outgoing = [request for request in self.outgoing if not request.Test()]
        while (message := self.letters.Improbe(status=self.status)) is not None:
            data = np.empty(self.status.Get_elements(MPI.BYTE), np.uint8)
            self.incoming[self.status.source].append(Transfer(data, message.Irecv(_message(data))))
        arrived = []
        for sender, queue in list(self.incoming.items()):
            while queue and queue[0].request.Test():
                arrived.append((sender, pickle.loads(queue.popleft().memory)))
            if not queue:
                del self.incoming[sender]
        return arrived

    def send(self, buffer: Buffer, peer: int, tag: int) -> Transfer:
        _synchronize(buffer)
        self.unfinished.add(transfer := Transfer(buffer if self.cuda_aware else on_host(buffer)))
        transfer.request = self.buffers.Issend(_message(transfer.memory), peer, tag % self.tags)
        return transfer

    def receive(self, buffer: Buffer, peer: int, tag: int) -> Transfer:
        _synchronize(buffer)
        transfer = Transfer(buffer, None, peer, tag % self.tags)
        if on_device(buffer) and not self.cuda_aware:
            transfer.memory = landing = np.empty(buffer.shape, buffer.dtype)
            transfer.then = lambda: buffer.set(landing)
        return transfer

    def _accept(self, transfer: Transfer) -> bool:
        """Receive only a message whose size is known to fit: Open MPI would write past a short buffer."""
        if (message := self.buffers.Improbe(transfer.source, transfer.tag, self.status)) is None:
            return False
        if (sent := self.status.Get_elements(MPI.BYTE)) != transfer.memory.nbytes:
            raise wrong_size(self.rank, transfer.memory.nbytes, transfer.source, sent)
        self.unfinished.add(transfer)
        transfer.request = message.Irecv(_message(transfer.memory))
        return True

    def connect(self, members: tuple[int, ...]) -> MPI.Intracomm:
        # It is never freed, or a message of an abandoned collective could reach the next to get its number.
        return self.parent.Create_group(self.parent.group.Incl(members))

    def offers(self, signature: Signature, buffer: Buffer) -> bool:
        exact = not signature.op or signature.op in EXACT.get(signature.dtype, ())
        return exact and sum(signature.counts) <= MAX_COUNT and not (self.cuda_aware and on_device(buffer))

    def collective(
        self, context: Any, signature: Signature, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
    ) -> Transfer:
        """MPI is given a staging buffer, since it may go on writing long after a run has failed."""
        for buffer in (*inputs[:1], *outputs[:1]):
            _synchronize(buffer)
        sent, received = (sum(piece.nbytes for piece in side) for side in (inputs, outputs))
        start = 0 if signature.kind == "allreduce" else sent  # which works in place
        stage = self._stage(start + received)
        send, result = (  # MPICH objects if an empty buffer has another's address
            stage[at : at + nbytes].view(signature.dtype) if nbytes else np.empty(0, signature.dtype)
            for at, nbytes in ((0, sent), (start, received))
        )
        np.concatenate([on_host(piece) for piece in inputs], out=send)

        def unstage() -> None:
            spread(result, outputs)
            if stage.size <= MAX_SPARE:
                self.spare.append(stage)

        self.unfinished.add(transfer := Transfer(stage, then=unstage))
        transfer.request = _start(context, signature, send, result)
        return transfer

    def _stage(self, nbytes: int) -> Buffer:
        """The smallest spare buffer that will do, because new pages cost more than the collective."""
        self.spare.sort(key=len)
        for i, spare in enumerate(self.spare):
            if len(spare) >= nbytes:
                return self.spare.pop(i)
        del self.spare[-1:]  # so that there are never more than were once in flight together
        return np.empty(nbytes, np.uint8)

    def done(self, handles: list[Transfer]) -> bool:
        # All are looked at, since a peer may be waiting for any of the receives.
        return sum(map(self._finish, handles)) == len(handles)

    def _finish(self, transfer: Transfer) -> bool:
        if transfer.request is None and not self._accept(transfer):
            return False
        if transfer.request and not transfer.request.Test():
            return False
        self.unfinished.discard(transfer)
        then, transfer.then = transfer.then, None
        if then:
            then()
        return True

    def abandon(self) -> None:
        deadline = time.monotonic() + 0.5
        while not MPI.Request.Testall(self.outgoing) and time.monotonic() < deadline:
            time.sleep(0.001)

    def idle(self, waited: float) -> None:
        if waited < self.busy_seconds:
            return
        if waited < self.spin_seconds:
            os.sched_yield()
        else:
            time.sleep(min(waited / 200, 0.002))


def _start(context: MPI.Intracomm, signature: Signature, send: Buffer, result: Buffer) -> MPI.Request:
    """The most specific of MPI's collectives that does the job."""
    kind, counts, _, op, root = signature
    even, owners = len(set(counts)) == 1, [rank for rank, count in enumerate(counts) if count]
    if kind == "allreduce":
        return context.Iallreduce(MPI.IN_PLACE, result, OPS[op])
    if kind == "reduce_scatter":
        if len(owners) == 1:
            return context.Ireduce(send, result if result.size else None, OPS[op], owners[0])
        if even:
            return context.Ireduce_scatter_block(send, result, OPS[op])
        return context.Ireduce_scatter(send, result, counts, OPS[op])
    if kind == "gather":
        return context.Igatherv(send, [result, list(counts)] if context.rank == root else None, root)
    if len(owners) == 1:
        result[: send.size] = send
        return context.Ibcast(result, owners[0])
    return context.Iallgather(send, result) if even else context.Iallgatherv(send, [result, list(counts)])


def _message(buffer: Buffer) -> list[Any]:
    """A flat buffer as bytes, or as one item of a type of its own if they are too many to count."""
    data = buffer.view(np.uint8)
    if data.size <= MAX_COUNT:
        return [data, MPI.BYTE]
    blocks, rest = divmod(data.size, MAX_COUNT)
    types = [MPI.BYTE.Create_contiguous(MAX_COUNT), MPI.BYTE]
    return [data, 1, MPI.Datatype.Create_struct([blocks, rest], [0, data.size - rest], types).Commit()]


def _synchronize(buffer: Buffer) -> None:
    """MPI knows nothing of streams: the kernels that use a buffer must end before it is handed over."""
    if on_device(buffer):
        array_module(buffer).cuda.get_current_stream().synchronize()
