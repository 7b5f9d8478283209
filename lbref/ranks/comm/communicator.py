"""What a rank function is given: messages, collectives and plans among a group of ranks."""

import importlib
import math
import operator
import pickle
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np

from . import algorithms, plans
from .endpoint import Endpoint, Receive, Request, Send
from .errors import MismatchError, name_ranks, ranks_by_text
from .native import Agreement, Collective
from .plans import Pieces, Plan, Round, flat, writable
from .transport import REDUCTIONS, Buffer, Signature, array_module

T = TypeVar("T")


class Communicator:
    """One rank's view of a group of ranks, numbered 0 to `size - 1`.

    Arrays may have any layout, are never written to, and arrive as new C-ordered arrays. Every rank
    must call the same collectives in the same order; if they do not, all raise before data moves.

    rank, size:  this rank's number, and how many there are.
    members:     the number that each rank of this group has in the world.
    algorithm:   how its collectives are carried out: see `using`.
    traffic:     the bytes and messages that this rank has sent in this run, through any group.
    state:       a dict that lasts from one run on a cluster to the next.
    """

    def __init__(
        self, endpoint: Endpoint, members: tuple[int, ...] | None = None, algorithm: str = "auto"
    ) -> None:
        self.endpoint, self.members, self.algorithm = endpoint, members or endpoint.everyone, algorithm
        self.rank, self.size = self.members.index(endpoint.rank), len(self.members)
        self.traffic, self.state = endpoint.traffic, endpoint.state
        # Between two ranks every algorithm is one swap, and ours needs no staging buffer.
        self._native = algorithm != "direct" and self.size > (1 if algorithm == "native" else 2)
        endpoint.groups[self.members, algorithm] = self

    def __repr__(self) -> str:
        return f"<Communicator: rank {self.rank} of {self.size}>"

    def __reduce__(self) -> Any:
        raise TypeError(
            "a communicator cannot leave its rank, and neither can a model that uses one: "
            "keep it in comm.state, and return arrays"
        )

    def group(self, ranks: Iterable[int]) -> "Communicator":
        """The communicator of these ranks, in the order given. Only they call it; it sends nothing."""
        ranks = list(ranks)
        members = tuple(self._peer(rank, "a group's rank") for rank in ranks)
        if len(set(members)) < len(members) or self.rank not in ranks:
            raise ValueError(f"a group must list this rank ({self.rank}) and no rank twice, got {ranks}")
        return self._view(members, self.algorithm)

    def using(self, algorithm: str) -> "Communicator":
        """The same ranks with another algorithm, which its groups and the models built on it inherit.

        "native" is MPI's own collectives, or shared memory in a simulation. "direct" sends every peer
        a message. "auto" is "direct" for two ranks and "native" for more, and "ring", "tree" and
        "doubling" are "auto" with that algorithm for the allreduce.
        """
        if algorithm not in algorithms.ALGORITHMS:
            raise ValueError(f"algorithm must be one of {algorithms.ALGORITHMS}, got {algorithm!r}")
        return self._view(self.members, algorithm)

    def _view(self, members: tuple[int, ...], algorithm: str) -> "Communicator":
        known = self.endpoint.groups.get((members, algorithm))
        return known or Communicator(self.endpoint, members, algorithm)

    # Between two ranks

    def send(self, array: Buffer, dest: int, tag: int = 0) -> None:
        """Send, and wait until `dest` has received: at every size, so small arrays deadlock too."""
        self._send("send", array, dest, tag).wait()

    def recv(self, source: int, tag: int = 0) -> Buffer:
        """The next array that `source` sends with this tag."""
        return self._receive("recv", source, tag).wait()

    def isend(self, array: Buffer, dest: int, tag: int = 0) -> Request:
        """Start sending a copy of `array`; finish with `.wait()`."""
        return self._send("isend", array, dest, tag)

    def irecv(self, source: int, tag: int = 0) -> Request:
        """Start receiving; `.wait()` returns the array."""
        return self._receive("irecv", source, tag)

    def sendrecv(self, array: Buffer, dest: int, source: int | None = None, tag: int = 0) -> Buffer:
        """Send to `dest` while receiving from `source` (by default `dest`), which is safe around a ring."""
        source = dest if source is None else source
        self._peer(source, "source")
        requests = [self._send("sendrecv", array, dest, tag), self._receive("sendrecv", source, tag)]
        self.endpoint.wait(requests, f"in sendrecv(dest={dest}, source={source}, tag={tag})")
        return requests[1].result

    def _send(self, name: str, array: Buffer, dest: int, tag: int) -> Request:
        peer, array, channel = self._peer(dest, "dest"), _copy(array), (self.members, operator.index(tag))
        request = Send(self.endpoint, f"{name}(dest={dest}, tag={tag})", array, peer, channel, True)
        if dest != self.rank:
            self.traffic.record(peer, array.nbytes)
        return request

    def _receive(self, name: str, source: int, tag: int) -> Request:
        peer, channel = self._peer(source, "source"), (self.members, operator.index(tag))
        return Receive(self.endpoint, f"{name}(source={source}, tag={tag})", peer, channel)

    # Among all ranks

    def barrier(self) -> None:
        """Wait until every rank is here."""
        self.agree("barrier()")

    def agree(self, description: str) -> None:
        """Raise MismatchError on every rank unless all give the same text."""
        self._meet(description, None)

    def share(self, value: T) -> list[T]:
        """Every rank's `value`: any small picklable object, such as a shape or a metric. Not traffic."""
        return self._meet("share()", value)

    def bcast(self, array: Buffer = None, root: int = 0) -> Buffer:
        """The root's array, on every rank. What the others pass is ignored."""
        mine = self._begin("bcast", root, lambda: [_copy(array)] if self.rank == root else [])
        return self._gather("bcast", mine[0] if mine else np.empty(0))[root]

    def scatter(self, pieces: Sequence[Buffer] | None = None, root: int = 0) -> Buffer:
        """Piece i of the root's `pieces`, on rank i. Their shapes may differ."""
        copies = self._begin("scatter", root, lambda: self._copy_each(pieces) if self.rank == root else [])
        return self._deal("scatter", dict(enumerate(copies)), [root])[0]

    def gather(self, array: Buffer, root: int = 0) -> list[Buffer] | None:
        """The list of all ranks' arrays on the root, and None elsewhere. Their shapes may differ."""
        (array,) = self._begin("gather", root, lambda: [_copy(array)], _dtypes)
        return self._gather("gather", array, root) or None

    def allgather(self, array: Buffer) -> list[Buffer]:
        """The list of all ranks' arrays, on every rank. Their shapes may differ."""
        (array,) = self._begin("allgather", None, lambda: [_copy(array)], _dtypes)
        return self._gather("allgather", array)

    def alltoall(self, pieces: Sequence[Buffer]) -> list[Buffer]:
        """Send piece i to rank i, and return the piece from each rank. Their shapes may differ."""
        copies = self._begin("alltoall", None, lambda: self._copy_each(pieces), _dtypes)
        return self._deal("alltoall", dict(enumerate(copies)), range(self.size))

    def allreduce(self, array: Buffer, op: str = "sum") -> Buffer:
        """The entrywise "sum", "prod", "max" or "min" of all ranks' arrays: the same bits on every rank."""
        (total,) = self._begin(f"allreduce[{op}]", None, lambda: [_numbers(array, op)], _shapes)
        self.plan_allreduce(total, op).start().wait()
        return total[()]

    def reduce(self, array: Buffer, root: int = 0, op: str = "sum") -> Buffer | None:
        """As `allreduce`, but on the root only, and None elsewhere."""
        (array,) = self._begin(f"reduce[{op}]", root, lambda: [_numbers(array, op)], _shapes)
        pieces = [array if rank == root else array.reshape(-1)[:0] for rank in range(self.size)]
        self.plan_reduce_scatter(pieces, op=op).start().wait()
        return array[()] if self.rank == root else None

    def reduce_scatter(self, pieces: Buffer | Sequence[Buffer], op: str = "sum") -> Buffer:
        """On rank i, piece i reduced over all ranks.

        Give a list with a piece for each rank, or one array, to be cut as by `numpy.array_split`.
        """

        def cut() -> list[Buffer]:
            if isinstance(pieces, list | tuple):
                return [_numbers(piece, op) for piece in self._copy_each(pieces)]
            return array_module(pieces).array_split(_numbers(pieces, op), self.size)

        copies = self._begin(f"reduce_scatter[{op}]", None, cut, _shapes)
        self.plan_reduce_scatter(copies, op=op).start().wait()
        return copies[self.rank]

    def _meet(self, call: str, value: Any) -> list[Any]:
        """Check that all ranks make the same call, and return the value that each brought."""
        letter = call, value
        if not self._native:
            others = [peer for peer in self.members if peer != self.endpoint.rank]
            letters = self.endpoint.swap(dict.fromkeys(others, letter), others, self.members, f"in {call}")
            letters.insert(self.rank, letter)
        else:
            data = pickle.dumps(letter, pickle.HIGHEST_PROTOCOL)
            if Agreement(self.endpoint, call, self.members, data).start().wait():
                return [value if rank == self.rank else pickle.loads(data)[1] for rank in range(self.size)]
            lengths: Buffer = np.full((self.size, 1), len(data))
            self.plan_allgather(lengths[self.rank], lengths, call, counted=False).start().wait()
            texts: list[Buffer] = [np.empty(length, np.uint8) for length in lengths[:, 0]]
            self.plan_allgather(np.frombuffer(data, np.uint8), texts, call, counted=False).start().wait()
            letters = [letter if rank == self.rank else pickle.loads(x) for rank, x in enumerate(texts)]
        if any(other != call for other, _ in letters):
            raise self._disagreement("the ranks disagree", dict(enumerate(other for other, _ in letters)))
        return [value for _, value in letters]

    def _begin(
        self,
        name: str,
        root: int | None,
        prepare: Callable[[], list[Buffer]],
        describe: Callable[[list[Buffer]], str] | None = None,
    ) -> list[Buffer]:
        """Prepare a collective's arrays. One rank's bad argument becomes an error on all."""
        details = [] if root is None else [f"root={root}"]
        arrays, problem = [], None
        try:
            if root is not None:
                self._peer(root, "root")
            arrays = prepare()
            details[:0] = [describe(arrays)] if describe else []
        except (TypeError, ValueError) as error:
            problem = str(error)
        call = f"{name}({', '.join(details)})" + (f": {problem}" if problem and describe else "")
        if problems := {rank: text for rank, text in enumerate(self._meet(call, problem)) if text}:
            raise self._disagreement(f"{name} was given a bad argument", problems)
        return arrays

    def _disagreement(self, title: str, texts: dict[int, str]) -> MismatchError:
        groups = ranks_by_text({self.members[rank]: text for rank, text in texts.items()})
        return MismatchError(
            "\n".join([title, *(f"  {name_ranks(r)}: {text}" for text, r in groups.items())])
        )

    def _gather(self, name: str, array: Buffer, root: int | None = None) -> list[Buffer]:
        """All ranks' arrays, whatever their shapes: on every rank, or just on the root."""
        specs = self._meet(name, (array_module(array).__name__, array.shape, array.dtype))
        counts = tuple(math.prod(shape) * dtype.itemsize for _, shape, dtype in specs)
        wanted = specs if root in (None, self.rank) else []
        outs = [importlib.import_module(xp).empty(shape, dtype) for xp, shape, dtype in wanted]
        self._plan_gather(name, array, outs, counts, root).start().wait()
        return outs

    def _deal(self, name: str, pieces: dict[int, Buffer], sources: Sequence[int]) -> list[Buffer]:
        """Send each piece to its rank, and return one from each of `sources`."""
        outgoing = {self.members[rank]: piece for rank, piece in pieces.items() if rank != self.rank}
        for peer, piece in outgoing.items():
            self.traffic.record(peer, piece.nbytes)
        peers = [self.members[rank] for rank in sources if rank != self.rank]
        arrived = iter(self.endpoint.swap(outgoing, peers, (self.members, "deal"), f"in {name}"))
        return [pieces[rank] if rank == self.rank else next(arrived) for rank in sources]

    # Planned: making a plan is local, and `start()` and `wait()` move nothing but the data. Buffers are
    # C-contiguous NumPy or CuPy arrays; only their sizes must match. See plans.py for the order of starts.

    def plan_exchange(
        self, sends: Pieces, receives: Pieces, name: str = "exchange", counted: bool = True
    ) -> Plan:
        """Send and receive lists of (rank, buffer). Only the ranks named take part.

        Several buffers between two ranks match in list order. `name` shows in a deadlock report.
        Bookkeeping, which is not `counted`, stays out of `traffic`.
        """
        sends, receives = ([(self._peer(r, "peer"), b) for r, b in side] for side in (sends, receives))
        return Plan(self.endpoint, name, [plans.exchange(self.endpoint.rank, sends, receives)], counted)

    def plan_allreduce(self, buffer: Buffer, op: str = "sum", name: str = "allreduce") -> Plan | Collective:
        """Reduce `buffer` over all ranks, in place."""
        x, own = writable(buffer), algorithms.ALLREDUCES.get(self.algorithm)
        rounds = (own or algorithms.direct)(self.members, self.rank, x, _combine(x, op))
        if own:
            return Plan(self.endpoint, name, rounds)
        return self._plan(name, rounds, Signature("allreduce", (x.size,), x.dtype, op), [x], [x])

    def plan_reduce_scatter(
        self,
        pieces: Sequence[Buffer],
        out: Buffer | None = None,
        op: str = "sum",
        name: str = "reduce_scatter",
    ) -> Plan | Collective:
        """Reduce all ranks' `pieces[i]` into rank i's `out`, by default its own `pieces[i]`."""
        pieces = [flat(piece) for piece in self._one_each(pieces)]
        mine = pieces[self.rank]
        total = writable(mine if out is None else out)
        if total.size != mine.size or any(piece.dtype != total.dtype for piece in pieces):
            dtypes = _dtypes(pieces)
            raise ValueError(
                f"the result needs room for {mine.size} {dtypes}, got {total.size} {total.dtype}"
            )
        total, addressed = mine if out is None else total, list(zip(self.members, pieces))
        round_ = algorithms.reduce_scatter(self.endpoint.rank, addressed, total, _combine(mine, op))
        signature = Signature("reduce_scatter", tuple(piece.size for piece in pieces), mine.dtype, op)
        return self._plan(name, [round_], signature, pieces, [total])

    def plan_allgather(
        self, piece: Buffer, outs: Sequence[Buffer], name: str = "allgather", counted: bool = True
    ) -> Plan | Collective:
        """Fill every rank's `outs[i]` with rank i's `piece`."""
        counts = tuple(flat(out).nbytes for out in self._one_each(outs))
        return self._plan_gather(name, piece, outs, counts, None, counted)

    def _plan_gather(
        self,
        name: str,
        piece: Buffer,
        outs: Sequence[Buffer],
        counts: tuple[int, ...],
        root: int | None,
        counted: bool = True,
    ) -> Plan | Collective:
        piece, outs = flat(piece), [writable(out) for out in outs]
        sends = [(peer, piece) for peer in (self.members if root is None else [self.members[root]])]
        round_ = plans.exchange(self.endpoint.rank, sends, list(zip(self.members, outs)))
        signature = Signature(
            "allgather" if root is None else "gather", counts, np.dtype("u1"), "", root or 0
        )
        return self._plan(
            name, [round_], signature, [piece.view("u1")], [x.view("u1") for x in outs], counted
        )

    def _plan(
        self,
        name: str,
        rounds: list[Round],
        signature: Signature,
        inputs: list[Buffer],
        outputs: list[Buffer],
        counted: bool = True,
    ) -> Plan | Collective:
        """The direct `rounds`, or else a native collective, whose traffic is counted as theirs would be."""
        if not (self._native and self.endpoint.transport.offers(signature, inputs[0])):
            return Plan(self.endpoint, name, rounds, counted)
        sent = [(peer, x.nbytes) for round_ in rounds for peer, x in round_.sends if x.nbytes and counted]
        return Collective(self.endpoint, name, self.members, signature, inputs, outputs, sent)

    def plan_alltoall(self, pieces: Sequence[Buffer], outs: Sequence[Buffer], name: str = "alltoall") -> Plan:
        """Fill rank j's `outs[i]` with rank i's `pieces[j]`."""
        sends, receives = (list(enumerate(self._one_each(side))) for side in (pieces, outs))
        return self.plan_exchange(sends, receives, name)

    def _peer(self, rank: int, role: str) -> int:
        if not isinstance(rank, int | np.integer) or not 0 <= rank < self.size:
            raise ValueError(f"{role}={rank!r} must be a rank from 0 to {self.size - 1}")
        return self.members[rank]

    def _one_each(self, pieces: Sequence[Buffer] | None) -> Sequence[Buffer]:
        if pieces is None or len(pieces) != self.size:
            got = None if pieces is None else len(pieces)
            raise ValueError(f"expected one piece for each of the {self.size} ranks, got {got}")
        return pieces

    def _copy_each(self, pieces: Sequence[Buffer] | None) -> list[Buffer]:
        return [_copy(piece) for piece in self._one_each(pieces)]


def _combine(array: Buffer, op: str) -> algorithms.Combine:
    if op not in REDUCTIONS:
        raise ValueError(f"op must be one of {', '.join(map(repr, REDUCTIONS))}, got {op!r}")
    return getattr(array_module(array), REDUCTIONS[op])


def _copy(array: Buffer) -> Buffer:
    copy = array_module(array).array(array, order="C")
    if copy.dtype.hasobject:
        raise TypeError(f"expected an array of numbers, got {type(array).__name__}")
    return copy


def _numbers(array: Buffer, op: str) -> Buffer:
    copy = _copy(array)
    if copy.dtype.kind in "SU":
        raise TypeError(f"expected an array of numbers, got {copy.dtype}")
    return copy.astype(np.int64) if copy.dtype == bool and op == "sum" else copy


def _dtypes(arrays: list[Buffer]) -> str:
    return ", ".join(sorted({str(array.dtype) for array in arrays}))


def _shapes(arrays: list[Buffer]) -> str:
    return ", ".join(f"{array.dtype} {array.shape}" for array in arrays)
