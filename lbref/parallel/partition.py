"""Which rank holds which part of a tensor."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from ..ops import Shape
from ..ops.boxes import Box, extent, region, whole
from ..viz.partition import plot_partition


@dataclass(frozen=True)
class Partition:
    """A box of a tensor of ``shape`` for each rank, or None for a rank that has no part in it.

    Ranks with the same box hold copies, unless the partition is ``partial``: then each holds a term of a sum.
    The gradients of copies are the terms of a sum, and the reverse.
    """

    shape: Shape
    boxes: tuple[Box | None, ...]
    partial: bool = False

    @classmethod
    def copies(cls, shape: Shape, ranks: Collection[int], size: int) -> "Partition":
        """The whole tensor on each of ``ranks``, in a world of ``size``."""
        box = whole(shape)
        return cls(shape, tuple(box if rank in ranks else None for rank in range(size)))

    def __hash__(self) -> int:
        return hash((self.shape, self.boxes[0], self.boxes[-1]))  # all the boxes could be thousands

    def box(self, rank: int) -> Box:
        return self.boxes[rank] or ((0, 0),) * len(self.shape)

    def local_shape(self, rank: int) -> Shape:
        return extent(self.box(rank))

    def region(self, rank: int) -> tuple:
        """``array[partition.region(rank)]`` is the rank's part of a whole array."""
        return region(self.box(rank))

    def map(self, shape: Shape, change: Callable[[Box], Box | None]) -> "Partition":
        """The partition of another tensor, in which each rank's box follows from its box here."""
        return Partition(shape, tuple(None if box is None else change(box) for box in self.boxes))

    def only(self, keep: Callable[[int], object]) -> "Partition":
        return replace(self, boxes=tuple(box if keep(rank) else None for rank, box in enumerate(self.boxes)))

    @cached_property
    def holders(self) -> dict[Box | None, list[int]]:
        """The ranks that hold each box."""
        holders: dict[Box | None, list[int]] = {}
        for rank, box in enumerate(self.boxes):
            holders.setdefault(box, []).append(rank)
        return holders

    def supplies(self, source: int, dest: int) -> bool:
        """Whether ``dest`` turns to ``source`` for that rank's box. It needs every term, but one copy."""
        if self.partial:
            return True
        box = self.boxes[source]
        holders = self.holders[box]
        return source == (dest if self.boxes[dest] == box else holders[dest % len(holders)])

    def is_cut(self, axis: int) -> bool:
        return any(box and box[axis] != (0, self.shape[axis]) for box in self.boxes)

    def counts(self, rank: int) -> bool:
        """Whether ``rank`` has a box, and is the first with it. Over such ranks, each entry comes up once."""
        return self.boxes[rank] is not None and self.holders[self.boxes[rank]][0] == rank

    def serves(self, wanted: "Partition") -> bool:
        """Whether every rank that wants a box has just that box already."""
        pairs = () if self.boxes == wanted.boxes else zip(self.boxes, wanted.boxes)  # which may be thousands
        return not self.partial and all(want in (None, have) for have, want in pairs)

    @property
    def terms(self) -> "Partition":
        """That of its gradient: where ranks hold copies, each has a partial sum."""
        copied = any(len(ranks) > 1 for box, ranks in self.holders.items() if box is not None)
        return replace(self, partial=copied)

    @property
    def everywhere(self) -> bool:
        """Whether every rank holds the whole tensor."""
        return not self.partial and set(self.holders) == {whole(self.shape)}

    def plot(self, names: Sequence[str] | None = None) -> Any:
        """Each rank's box, in a colour of its own. ``names`` are the axes', if it is not an activation."""
        return plot_partition(self.shape, self.boxes, names=names)

    def __str__(self) -> str:
        lines = [f"{'x'.join(map(str, self.shape))}{', to be summed' if self.partial else ''}"]
        for rank, box in enumerate(self.boxes):
            ranges = "nothing" if box is None else f"[{', '.join(f'{a}:{b}' for a, b in box)}]"
            lines.append(f"  rank {rank}: {ranges}")
        return "\n".join(lines)
