"""A rank's turns in ring attention. Each pair of pieces is a plain ``Attention``, on the backend's kernel.

Forward merges those results as they come, as an online softmax does. Backward gives each pair's kernel the
merged output and statistics, with which its gradients are exactly that pair's terms of the whole. So nothing
of another rank's is kept: the keys and values go round again, and their gradients follow them home.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..backend import Backend, Buffers, Call, HostCall, Kernel, Problem, ReferenceKernel, Spec
from ..backend.spec import aligned
from ..ops import Array
from ..ranks.comm import Communicator
from .kernels import Messages

#: What an attention kernel saves, if it can serve in a ring. ``Attention.Saved`` says what they are.
STATISTICS = "largest", "total"
#: The position of the first piece among the inputs.
PIECES = 2


class Passing(HostCall):
    """A call that starts or awaits a message, among others that compute."""


class Pair(NamedTuple):
    """Which of this rank's pieces of queries meets which piece of the keys that it holds."""

    query: int
    key: int
    kernel: Kernel


class Ring(Kernel):
    communicates = True

    def __init__(
        self, problem: Problem, backend: Backend, comm: Communicator, plan: Callable[[Problem], Kernel]
    ):
        super().__init__(problem, backend)
        self.comm, self.count, self.needs_outputs = comm, len(self.outputs), range(len(self.outputs))
        self.inputs = [x and x.ordered() for x in self.inputs]
        ranks, keys = zip(*self.op.keys)
        place, (samples, _, _), self.dtype = (
            ranks.index(self.op.rank),
            self.outputs[0].shape,
            self.outputs[0].dtype,
        )
        self.previous, self.next = ranks[place - 1], ranks[(place + 1) % len(ranks)]
        held = [keys[place - turn] for turn in range(len(ranks))]
        #: For each turn: the pieces of k and then of v that this rank holds, and the pairs to compute.
        widths = self.inputs[PIECES].shape[2], self.outputs[0].shape[2]
        self.parcels = [
            [Spec((samples, b - a, w), self.dtype) for w in widths for a, b in own] for own in held
        ]
        self.turns = [list(self._pairs(own, parcel, plan)) for own, parcel in zip(held, self.parcels)]
        kernels = [pair.kernel for pairs in self.turns for pair in pairs]
        self.name = f"ring of {kernels[0].label}" if kernels else "ring"

        for i, (start, stop) in enumerate(self.op.queries):
            shape = samples, self.op.attention.num_heads, stop - start
            self.saved |= {f"{name}{i}": Spec(shape, self.dtype) for name in STATISTICS}
        parcel = Spec((max(map(entries, self.parcels)),), self.dtype)
        self.forward_scratch = dict.fromkeys(["parcel0", "parcel1"], parcel)
        self.backward_scratch = dict.fromkeys(["parcel0", "parcel1", "sums0", "sums1", "arrived"], parcel)
        for scratch, needs in (self.forward_scratch, forward_needs), (self.backward_scratch, backward_needs):
            sizes = [sum(aligned(spec.nbytes) for spec in needs(kernel).values()) for kernel in kernels]
            scratch["pair"] = Spec((max(sizes, default=0),), np.uint8)

    def _pairs(self, keys: Any, parcel: list[Spec], plan: Callable[[Problem], Kernel]) -> Iterator[Pair]:
        lengths, counter = self.inputs[:PIECES]
        for i, queries in enumerate(self.op.queries):
            for j, own in enumerate(keys):
                op, specs = (
                    self.op.attention.on_part({"t": queries, "s": own}),
                    [self.inputs[PIECES + i], *parcel[j :: self.count]],
                )
                future = op.causal and op.origin[3] >= op.origin[2] + specs[0].shape[1]
                if not future and range(*queries) and range(*own):
                    problem = Problem.of(op, [*specs, lengths, None, counter], self.problem.training)
                    kernel = plan(problem)
                    yield Pair(
                        i,
                        j,
                        kernel if set(kernel.saved) == set(STATISTICS) else Textbook(problem, self.backend),
                    )

    def forward(self, buffers: Buffers) -> list[Call]:
        calls = self._fill(0, *buffers.outputs, *[buffers.saved[f"total{i}"] for i in range(self.count)])
        calls += self._fill(-np.inf, *[buffers.saved[f"largest{i}"] for i in range(self.count)])
        for turn, parcel in self._circulate(buffers, calls):
            for pair in self.turns[turn]:
                room = carve(forward_needs(pair.kernel), buffers.scratch["pair"])
                its = {name: room[name] for name in STATISTICS}
                calls += pair.kernel.forward(self._bound(pair, buffers, parcel, room["y"], its, room))
                so_far = buffers.outputs[pair.query], *self._statistics(buffers, pair).values()
                calls.append(partial(merge, *so_far, room["y"], *its.values()))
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
                room = carve(backward_needs(pair.kernel), buffers.scratch["pair"])
                y, statistics = buffers.outputs[pair.query], self._statistics(buffers, pair)
                bound, terms = (
                    self._bound(pair, buffers, parcel, y, statistics, room),
                    [room[f"d{x}"] for x in "qkv"],
                )
                gradients = {
                    "doutputs": [buffers.doutputs[pair.query]],
                    "dinputs": [*terms, None, None, None],
                }
                calls += pair.kernel.backward(replace(bound, **gradients))  # type: ignore[arg-type]
                calls += self._add([dq[pair.query], *sums[pair.key :: self.count]], terms)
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
        inputs = [pair.kernel.inputs[:3] for pairs in self.turns for pair in pairs]
        return sum(2 * q.shape[1] * (k.size + v.size) for q, k, v in inputs)

    def _bound(
        self, pair: Pair, buffers: Buffers, parcel: list[Array], y: Array, saved: Any, room: Any
    ) -> Buffers:
        lengths, counter = buffers.inputs[:PIECES]
        inputs = [
            buffers.inputs[PIECES + pair.query],
            *parcel[pair.key :: self.count],
            lengths,
            None,
            counter,
        ]
        scratch = {name.removeprefix("own "): x for name, x in room.items() if name.startswith("own ")}
        return Buffers(self.backend, inputs, [y], saved, scratch, {})

    def _statistics(self, buffers: Buffers, pair: Pair) -> dict[str, Array]:
        return {name: buffers.saved[f"{name}{pair.query}"] for name in STATISTICS}

    def _flat(self, buffers: Buffers, name: str, turn: int) -> Array:
        return buffers.scratch[name][: entries(self.parcels[turn])]

    def _fill(self, value: float, *arrays: Any) -> list[Call]:
        return [call for x in arrays if x is not None and x.size for call in self.backend.fill(x, value)]

    def _add(self, targets: Sequence[Any], terms: Sequence[Array]) -> list[Call]:
        pairs = [(x, term) for x, term in zip(targets, terms) if x is not None and term.size]
        return [call for pair in pairs for call in self.backend.add(*pair)]


def merge(y: Array, largest: Array, total: Array, more: Array, its_largest: Array, its_total: Array) -> None:
    """Bring the result for more keys into ``y``. Each counts by its share of the sum of exponentials."""
    top = np.maximum(np.maximum(largest, its_largest), np.finfo(y.dtype).min)
    old, new = total * np.exp(largest - top), its_total * np.exp(its_largest - top)
    largest[...], total[...] = top, old + new
    y, more = (x.reshape(*y.shape[:2], total.shape[1], -1) for x in (y, more))
    for x, share in (y, old), (more, new):
        x *= (share / np.maximum(total, 1)).swapaxes(1, 2)[..., None]
    y += more


class Textbook(ReferenceKernel):
    """The op's own NumPy code, with its statistics in buffers."""

    def __init__(self, problem: Problem, backend: Backend) -> None:
        super().__init__(problem, backend)
        q = self.inputs[0]
        self.saved = dict.fromkeys(STATISTICS, Spec((q.shape[0], self.op.num_heads, q.shape[1]), q.dtype))

    def operands(self, arrays: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(x if x is None else self.operand(x) for x in arrays)

    def forward(self, buffers: Buffers) -> list[Call]:
        def run() -> None:
            _, saved = self.op.compute(*self.operands(buffers.inputs))
            for name, buffer in {**buffers.saved, "y": buffers.outputs[0]}.items():
                self.backend.upload(buffer, getattr(saved, name))

        return [HostCall(run)]

    def backward(self, buffers: Buffers) -> list[Call]:
        def restore() -> None:
            merged = self.operands([*buffers.outputs, *buffers.saved.values()])
            buffers.notes["saved"] = ops.Attention.Saved(self.operands(buffers.inputs), *merged)

        return [HostCall(restore), *super().backward(buffers)]


def forward_needs(kernel: Kernel) -> dict[str, Spec]:
    own = {f"own {name}": spec for name, spec in kernel.forward_scratch.items()}
    return own | kernel.saved | {"y": kernel.outputs[0]}


def backward_needs(kernel: Kernel) -> dict[str, Spec]:
    own = {f"own {name}": spec for name, spec in kernel.backward_scratch.items()}
    return own | dict(zip(("dq", "dk", "dv"), kernel.inputs))


def carve(specs: Mapping[str, Spec], memory: Array) -> dict[str, Array]:
    starts = np.cumsum([0, *[aligned(spec.nbytes) for spec in specs.values()]]).tolist()
    return {name: spec.view(memory, start) for (name, spec), start in zip(specs.items(), starts)}


def entries(parcel: Sequence[Spec]) -> int:
    return sum(spec.size for spec in parcel)


def pieces(parcel: Sequence[Spec], flat: Array) -> list[Array]:
    """The tensors of one message."""
    starts = np.cumsum([0, *[spec.size for spec in parcel]]).tolist()
    return [flat[start : start + spec.size].reshape(spec.shape) for spec, start in zip(parcel, starts)]
