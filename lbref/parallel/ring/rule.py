"""The rule for attention under ``sequence_groups``.

Under a causal mask late queries see more keys than early ones. So each rank first swaps the second half of
its steps with the rank at the other end of the sequence, which leaves all with the same work at every turn:

    steps     0 1 | 2 3 | 4 5 | 6 7            zigzag     0 7 | 2 5 | 4 3 | 6 1
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from ... import ops
from ...layers import Tensor
from ...ops import Array, Op
from ...ops.base import Range, require_range
from ...ops.boxes import block
from ..partition import Partition
from ..rewriter import Rewriter
from ..rule import by_axes, split_of

Pieces = tuple[Range, ...]


@dataclass(frozen=True, repr=False)
class RingAttention(Op):
    """One rank's part of ``attention``. It holds some pieces of the queries, and as many of keys and values.

    x: the pieces of q, then of k, then of v.  y: a piece for each of q's. Where a piece has no steps,
    its input is not read.
    """

    attention: ops.Attention
    rank: int
    queries: Pieces
    #: The ranks of the ring in order, each with the keys that it starts with.
    keys: tuple[tuple[int, Pieces], ...]
    #: What it is for, to be shown in reports of deadlock.
    purpose: str

    def forward(self, lengths: Array | None, counter: Array | None, *x: Array) -> tuple[Any, Any]:
        raise TypeError("only a schedule can run one rank's part of a ring")

    def check_values(self, lengths: Array | None, *others: Any) -> None:
        require_range("lengths", lengths, 0, max(stop for _, pieces in self.keys for _, stop in pieces))

    def __repr__(self) -> str:
        return f"RingAttention(queries {self.queries}, ranks {[rank for rank, _ in self.keys]})"


def attention(own: Rewriter, op: ops.Attention) -> Sequence[Tensor]:
    """Samples and heads split as in the one rule, which is also left with a bias and with bfloat16."""
    axes: Any = own.node.axes
    split, (q, k, v, lengths, bias, counter), (y,) = split_of(own, axes), axes.inputs, axes.outputs
    if own.grid.splits["sequence"] == 1 or "t" not in split.letters or bias or own.node.precision:
        return by_axes(own, op)

    ranges = {rank: split.ranges(rank) for rank, box in enumerate(split.space.boxes) if box}
    rings: dict[Any, list[int]] = {}
    for rank in sorted(ranges, key=lambda rank: ranges[rank]["t"]):
        rings.setdefault((ranges[rank].get("n"), ranges[rank].get("h")), []).append(rank)
    queries, keys = dict[Any, Any](), dict[Any, Any]()
    for ring in rings.values():
        steps = [ranges[rank]["t"] for rank in ring]
        others = [block(axes.sizes["s"], len(ring), i) for i in range(len(ring))]
        queries |= zip(ring, dealt(steps, op.causal))
        keys |= zip(ring, dealt(steps if axes.sizes["s"] == axes.sizes["t"] else others, op.causal))

    def partitions(x: Any, letter: str, pieces: dict[int, Pieces]) -> list[Partition]:
        def box(rank: int, i: int) -> Any:
            start, stop = pieces[rank][i] if rank in pieces else (0, 0)
            return x.box(ranges[rank] | {letter: (start, stop)}) if start < stop else None

        everyone = range(own.grid.size)
        return [Partition(x.shape, tuple(box(rank, i) for rank in everyone)) for i in range(1 + op.causal)]

    inputs = [x and own.input(i, split.partition(x)) for i, x in ((3, lengths), (5, counter))]
    for i, wanted in enumerate([partitions(q, "t", queries), *[partitions(x, "s", keys) for x in (k, v)]]):
        inputs += [
            own.input(i, partition, "zigzag" if op.causal else "shuffle", op.causal) for partition in wanted
        ]
    ring = next((ring for ring in rings.values() if own.rank in ring), [])
    part = RingAttention(
        op.on_part({letter: cut for letter, cut in split.ranges(own.rank).items() if letter != "t"}),
        own.rank,
        queries.get(own.rank, ()),
        tuple((rank, keys[rank]) for rank in ring),
        f"ring for {own.node.layer}",
    )
    makes = partitions(y, "t", queries)
    parts = own.compute(part, inputs, *makes)
    return [own.exchange(parts, makes, split.partition(y), "zigzag", halo=True)] if op.causal else parts


def dealt(blocks: Sequence[Range], zigzag: bool) -> list[Pieces]:
    """Each rank's block, or the first half of that and the second half of the block that mirrors it."""
    if not zigzag:
        return [(own,) for own in blocks]
    halves = [((start, middle := (start + stop + 1) // 2), (middle, stop)) for start, stop in blocks]
    return [(first, second) for (first, _), (_, second) in zip(halves, reversed(halves))]
