"""The pass that adds up weights' gradients a bucket at a time, while backward goes on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

import numpy as np

from ..backend import Backend, Buffers, Call, HostCall, Kernel, Problem, Spec
from ..backend.spec import aligned
from ..layers import Graph, Node, Place
from ..ops import Array, Op
from ..ops.base import require
from ..ranks.comm import Communicator
from ..schedule.compile.epilogue import buckets, flat
from ..schedule.compile.steps import GRADIENT
from .agreement import digest
from .kernels import Messages
from .sharding import START, WAIT

#: Gradients are collected until they make this many entries: few messages, but not all at the very end.
BUCKET_SIZE = 1 << 19

#: Given the ranks that hold copies of some weights and this rank's gradient of each, the sums.
Reduction = Callable[[Communicator, dict[str, Array]], Mapping[str, Array]]


@dataclass(frozen=True)
class Allreduce(Op):
    """Several weights' ``Redistribute`` from partial sums to copies, as one operation in place.

    It takes two nodes, so that other work can go between: one is its ``START``, and one its ``WAIT``.
    """

    parts: Mapping[str, Spec] = field(repr=False)
    ranks: tuple[int, ...]
    half: str = START

    differentiable = False


def bucket_gradients(graph: Graph, specs: Mapping[str, Spec], rank: int, at_once: bool) -> Graph:
    """Start each bucket's allreduce, last weights first, and wait for them all at the end.

    ``at_once`` finishes each weight before the next, for someone who steps through the layers.
    """
    homes = {graph.places[y].keys[0]: y.partition for node in graph.epilogue for y in node.outputs}
    # Every rank must cut at the same keys, so only what all of them know decides.
    groups = {
        key: [ranks for box, ranks in home.holders.items() if box is not None] for key, home in homes.items()
    }
    sizes = {key: prod(home.shape) // len(groups[key]) for key, home in homes.items()}
    lasting = [*graph.weights.values(), *graph.updates.values()]
    places, starts, waits = {x: graph.places[x] for x in lasting if x in graph.places}, [], list[Node]()
    for keys in buckets(groups, specs, 0 if at_once else BUCKET_SIZE, sizes):
        # A rank with no part in a bucket keeps its nodes, so that all ranks start the others in one order.
        place, ranks = Place(GRADIENT, keys), next((tuple(g) for g in groups[keys[0]] if rank in g), (rank,))
        op = Allreduce({key: specs[key] for key in keys}, ranks)
        terms, travelling, total = (flat(place, specs) for _ in range(3))
        places |= dict.fromkeys((terms, travelling, total), place)
        starts.append(Node(op, (terms,), (travelling,), ""))
        (starts if at_once else waits).append(Node(replace(op, half=WAIT), (travelling,), (total,), ""))
    return replace(graph, epilogue=starts + waits, places=places)


class Reducing(Kernel):
    """Either half of an ``Allreduce``. A user's own ``reduction`` does all the work in the first."""

    owner = "comm"

    def __init__(self, problem: Problem, backend: Backend, comm: Any, reduction: Reduction | None) -> None:
        super().__init__(problem, backend)
        self.comm, self.reduction, self.name = comm, reduction, self.op.half
        self.title = f"the allreduce of the gradient of {next(iter(self.op.parts))}"

    def forward(self, buffers: Buffers) -> list[Call]:
        (bucket,), in_flight, title = buffers.outputs, self.comm.endpoint.in_flight, self.title
        if len(self.op.ranks) == 1:
            return []
        if self.reduction:
            return [] if self.op.half == WAIT else [HostCall(lambda: self._replace(bucket.view("uint8")))]
        if self.op.half == WAIT:
            return [HostCall(lambda: in_flight.pop(title).wait())]
        plan = self.comm.group(self.op.ranks).plan_allreduce(bucket, name=title)

        def start() -> None:
            in_flight[title] = plan.start()
            plan.test()  # messages move only when they are looked at, so this helps earlier buckets along

        return [HostCall(start)]

    def _replace(self, memory: Array) -> None:
        arrays, offset, group = {}, 0, self.comm.group(self.op.ranks)
        for key, spec in self.op.parts.items():
            arrays[key], offset = spec.view(memory, offset), offset + aligned(spec.nbytes)
        sums = self.reduction(group, {key: self.backend.download(x) for key, x in arrays.items()})  # type: ignore[misc]
        for key, x in arrays.items():
            got = np.shape(sums[key]) if isinstance(sums, Mapping) and key in sums else None
            require(
                got == x.shape,
                f"reduce_gradients must return an array of shape {x.shape} for {key}, got {got}",
            )
            self.backend.upload(x, sums[key])
        # Copies of a weight that got different gradients would drift apart.
        found = digest(self.backend.download(memory))
        group.agree(f"for the bucket of {next(iter(arrays))}, reduce_gradients returned {found}")

    def messages(self, rank: int) -> Messages | None:
        """A rank sends each peer that peer's piece, and later its own piece of the sum."""
        if self.op.half == START:
            return None
        (spec,), count = self.outputs, len(self.op.ranks)
        pieces = {
            peer: spec.size * (i + 1) // count - spec.size * i // count
            for i, peer in enumerate(self.op.ranks)
        }
        mine, itemsize = pieces.pop(rank), spec.dtype.itemsize
        moved = {peer: itemsize * (piece + mine) for peer, piece in pieces.items()}
        sent = sum(bool(piece) + bool(mine) for piece in pieces.values())
        reduced = itemsize * mine * len(pieces)
        return Messages(self.title, moved, moved, sent, "allreduce", reduced, tuple(self.op.parts))
