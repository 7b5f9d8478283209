"""ZeRO: the ranks that would hold copies of a weight each look after one shard of it.

    stage   stored whole       forward     backward                    after backward   after the update
    1       weight, gradient                                           reduce-scatter   allgather
    2       weight                         reduce-scatter                               allgather
    3                          allgather   allgather, reduce-scatter

Each of these is a ``Redistribute`` between shards and copies. A shard is a range of the weight's entries in
the order of memory, so any shape divides evenly, and nothing is packed to be sent.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

from ..backend.spec import Shard, Spec
from ..ops import Op
from ..ops.boxes import Box, Range, block, volume
from ..schedule.compile.steps import GRADIENT, WEIGHT
from .partition import Partition

START, WAIT = "start", "wait"


@dataclass(frozen=True)
class Sharding:
    """How a weight is sharded. ``home`` is the partition in which its op reads it."""

    stage: int
    home: Partition

    def ranges(self, rank: int) -> dict[int, Range]:
        """For each rank that shares this one's box of the weight, its shard: a range of the box's entries."""
        box = self.home.boxes[rank]
        group = [rank] if box is None else self.home.holders[box]
        return {member: block(volume(box), len(group), i) for i, member in enumerate(group)}

    @cached_property
    def shards(self) -> Partition:
        """Those of all ranks, in a vector that has the boxes of ``home`` end to end."""
        boxes: dict[int, Box] = {}
        offset = 0
        for box, ranks in self.home.holders.items():
            ranges = self.ranges(ranks[0]).items()
            boxes |= {rank: ((offset + a, offset + b),) for rank, (a, b) in ranges if a < b}
            offset += volume(box)
        return Partition((prod(self.home.shape),), tuple(map(boxes.get, range(len(self.home.boxes)))))

    def stored(self, rank: int, whole: Spec) -> Shard:
        start, stop = self.ranges(rank)[rank]
        return Shard((stop - start,), whole.dtype, (0,), whole, start, (WEIGHT, GRADIENT)[: 3 - self.stage])


@dataclass(frozen=True, eq=False, repr=False)
class Collective(Op):
    """One operation on several ``weights``, by key. Only a schedule can run it.

    It may be done in two halves, ``START`` and ``WAIT``, so that other work can go between them.
    """

    weights: Mapping[str, Sharding]
    half: str | None = None

    backward_needs = ()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.half or ''})"


@dataclass(frozen=True, eq=False, repr=False)
class Allgather(Collective):
    """x: this rank's shard of each weight.  y: the weights. Backward reduce-scatters their gradients."""

    #: Whether it is to stay where it is, in one piece, for someone who steps through the layers.
    at_once: bool = field(default=False, kw_only=True)


class ReduceScatter(Collective):
    """x: this rank's term of each gradient.  y: its shard of their sums, which lies within x."""

    differentiable = False
