"""A rank's turns in ring attention. In each it holds one rank's parcel of keys and values.

Nothing of another rank's is kept for backward: the parcels go round again, and their gradients follow them.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...backend import Backend, Buffers, Call, HostCall, Kernel, Problem, Spec
from ...ops import Array
from ...ranks.comm import Communicator
from ..kernels import Messages
from .pairs import STATISTICS, Pair, nbytes
from .rule import Pieces

#: The position of the first piece among the inputs.
PIECES = 2


class Passing(HostCall):
    """A call that starts or awaits a message, among others that compute."""


class Ring(Kernel):
    owner = "comm"
    communicates = True

    def __init__(
        self, problem: Problem, backend: Backend, comm: Communicator, plan: Callable[[Problem], Kernel]
    ) -> None:
        super().__init__(problem, backend)
        self.comm, self.count, self.needs_outputs = comm, len(self.outputs), range(len(self.outputs))
        self.inputs, self.dtype = [x and x.ordered() for x in self.inputs], self.outputs[0].dtype
        ranks, keys = zip(*self.op.keys)
        place = ranks.index(self.op.rank)
        self.previous, self.next = ranks[place - 1], ranks[(place + 1) % len(ranks)]
        held = [keys[place - turn] for turn in range(len(ranks))]
        samples, widths = self.outputs[0].shape[0], (self.inputs[PIECES].shape[2], self.outputs[0].shape[2])
        #: For each turn: the pieces of k and then of v that this rank holds, and the pairs to compute.
        self.parcels = [
            [Spec((samples, b - a, w), self.dtype) for w in widths for a, b in own] for own in held
        ]
        self.turns = [list(self._pairs(own, parcel, plan)) for own, parcel in zip(held, self.parcels)]
        pairs = [pair for turn in self.turns for pair in turn]
        self.name = f"ring of {pairs[0].kernel.label}" if pairs else "ring"

        for i, (start, stop) in enumerate(self.op.queries):
            shape = samples, self.op.attention.num_heads, stop - start
            self.saved |= {f"{name}{i}": Spec(shape, self.dtype) for name in STATISTICS}
        parcel = Spec((max(map(entries, self.parcels)),), self.dtype)
        self.forward_scratch = dict.fromkeys(["parcel0", "parcel1"], parcel)
        self.backward_scratch = dict.fromkeys(["parcel0", "parcel1", "sums0", "sums1", "arrived"], parcel)
        self.forward_scratch["pair"] = Spec((max([0, *[nbytes(p.forward_needs) for p in pairs]]),), np.uint8)
        self.backward_scratch["pair"] = Spec(
            (max([0, *[nbytes(p.backward_needs) for p in pairs]]),), np.uint8
        )

    def _pairs(self, keys: Pieces, parcel: list[Spec], plan: Callable[[Problem], Kernel]) -> Iterator[Pair]:
        """Those in which some query may see some key."""
        for i, queries in enumerate(self.op.queries):
            for j, own in enumerate(keys):
                op = self.op.attention.on_part({"t": queries, "s": own})
                future = op.causal and op.origin[3] >= op.origin[2] + len(range(*queries))
                if not future and range(*queries) and range(*own):
                    specs = self._inputs(self.inputs, parcel, i, j)
                    yield Pair(i, j, plan(Problem.of(op, specs, self.problem.training)), self.backend)

    def forward(self, buffers: Buffers) -> list[Call]:
        calls: list[Call] = []
        for i, y in enumerate(buffers.outputs):
            largest, total = self._statistics(buffers, i)
            calls += self._fill(0, y, total) + self._fill(-np.inf, largest)
        for turn, parcel in self._circulate(buffers, calls):
            for pair in self.turns[turn]:
                calls += pair.forward(*self._operands(buffers, parcel, pair), buffers.scratch["pair"])
        return calls

    def backward(self, buffers: Buffers) -> list[Call]:
        dq, dkv = buffers.dinputs[PIECES:][: self.count], buffers.dinputs[PIECES + self.count :]
        calls, wait = self._fill(0, *dq, *dkv), list[Call]()
        for turn, parcel in self._circulate(buffers, calls):
            # A rank's own terms stay at home. The others are added to those of the ranks before it.
            flat, arrived = (self._flat(buffers, name, turn) for name in (f"sums{turn % 2}", "arrived"))
            sums = pieces(self.parcels[turn], flat) if turn else dkv
            calls += self._fill(0, flat) if turn else []
            for pair in self.turns[turn]:
                dy, memory = buffers.doutputs[pair.query], buffers.scratch["pair"]
                own, terms = pair.backward(*self._operands(buffers, parcel, pair), dy, memory)
                calls += own + self._add([dq[pair.query], *sums[pair.key :: self.count]], terms)
            if turn:
                calls += wait + (self._add([flat], [arrived]) if turn > 1 else [])
                start, wait = self._pass(flat, self._flat(buffers, "arrived", (turn + 1) % len(self.turns)))
                calls += start
        home = pieces(self.parcels[0], buffers.scratch["arrived"])
        return calls + (wait + self._add(dkv, home) if len(self.turns) > 1 else [])

    def _circulate(self, buffers: Buffers, calls: list[Call]) -> Iterator[tuple[int, list[Array]]]:
        """Each turn's keys and values. What the caller adds to ``calls`` runs as the next ones travel."""
        flat = [self._flat(buffers, f"parcel{turn % 2}", turn) for turn in range(len(self.turns))]
        for piece, x in zip(pieces(self.parcels[0], flat[0]), buffers.inputs[PIECES + self.count :]):
            calls += self.backend.copy(piece, x) if piece.size else []
        for turn, parcel in enumerate(self.parcels):
            start, wait = self._pass(flat[turn], flat[turn + 1]) if turn + 1 < len(flat) else ([], [])
            calls += start
            yield turn, pieces(parcel, flat[turn])
            calls += wait

    def _pass(self, out: Array, into: Array) -> tuple[list[Call], list[Call]]:
        """The calls that start a message to the next rank and one from the previous, and that wait."""
        sends, receives = (
            [(rank, x)] if x.size else [] for rank, x in ((self.next, out), (self.previous, into))
        )
        plan, in_flight = self.comm.plan_exchange(sends, receives, self.op.purpose), list[Any]()
        return [Passing(lambda: in_flight.append(plan.start()))], [Passing(lambda: in_flight.pop().wait())]

    def messages(self, backward: bool, name: Any) -> Messages:
        """All that a pass sends and receives: a rank passes on every parcel but the last that it gets."""
        sizes = [entries(parcel) * self.dtype.itemsize for parcel in self.parcels]
        sent, received = sizes[:-1], sizes[1:]
        if backward and len(sizes) > 1:
            sent, received = sent + sizes[1:], received + sizes[2:] + sizes[:1]
        to, of = +Counter({self.next: sum(sent)}), +Counter({self.previous: sum(received)})
        return Messages(name, dict(to), dict(of), sum(map(bool, sent)), "halo")

    def flops(self) -> int:
        """Those of forward's matrix products."""
        inputs = [pair.kernel.inputs[:3] for turn in self.turns for pair in turn]
        return sum(2 * q.shape[1] * (k.size + v.size) for q, k, v in inputs)

    def _inputs(self, own: Sequence[Any], parcel: Sequence[Any], query: int, key: int) -> list[Any]:
        """A pair's inputs, as specs or as arrays."""
        lengths, counter = own[:PIECES]
        return [own[PIECES + query], *parcel[key :: self.count], lengths, None, counter]

    def _operands(
        self, buffers: Buffers, parcel: list[Array], pair: Pair
    ) -> tuple[list[Any], Array, list[Array]]:
        inputs = self._inputs(buffers.inputs, parcel, pair.query, pair.key)
        return inputs, buffers.outputs[pair.query], self._statistics(buffers, pair.query)

    def _statistics(self, buffers: Buffers, query: int) -> list[Array]:
        return [buffers.saved[f"{name}{query}"] for name in STATISTICS]

    def _flat(self, buffers: Buffers, name: str, turn: int) -> Array:
        return buffers.scratch[name][: entries(self.parcels[turn])]

    def _fill(self, value: float, *arrays: Any) -> list[Call]:
        return [call for x in arrays if x is not None and x.size for call in self.backend.fill(x, value)]

    def _add(self, targets: Sequence[Any], terms: Sequence[Array]) -> list[Call]:
        pairs = [(x, term) for x, term in zip(targets, terms) if x is not None and term.size]
        return [call for pair in pairs for call in self.backend.add(*pair)]


def entries(parcel: Sequence[Spec]) -> int:
    return sum(spec.size for spec in parcel)


def pieces(parcel: Sequence[Spec], flat: Array) -> list[Array]:
    """The tensors of one message."""
    starts = np.cumsum([0, *[spec.size for spec in parcel]]).tolist()
    return [flat[start : start + spec.size].reshape(spec.shape) for spec, start in zip(parcel, starts)]
