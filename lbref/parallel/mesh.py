"""Ranks as an array with named axes."""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

from ..ops import Shape
from ..ops.base import Range
from ..ops.boxes import block
from .partition import Partition


@dataclass(frozen=True)
class Mesh:
    """``ranks``, of a world of ``size``, with ``groups[axis]`` of them along each axis, the last the nearest.

    An axis cuts into ``splits[axis]`` pieces. Of the ranks that share a piece, only the first has it.
    """

    size: int
    ranks: range
    groups: Mapping[str, int]
    splits: Mapping[str, int]

    @property
    def axes(self) -> set[str]:
        """The axes that have more than one rank."""
        return {axis for axis, count in self.groups.items() if count > 1}

    @property
    @lru_cache(maxsize=32)  # noqa: B019 (most layers have equal meshes)
    def pieces(self) -> dict[int, dict[str, int]]:
        """Each rank's piece along each axis."""
        pieces = {}
        for rank, place in zip(self.ranks, itertools.product(*map(range, self.groups.values()))):
            shared = {a: divmod(i, self.groups[a] // self.splits[a]) for a, i in zip(self.groups, place)}
            if not any(within for _, within in shared.values()):
                pieces[rank] = {axis: piece for axis, (piece, _) in shared.items()}
        return pieces

    @lru_cache(maxsize=256)  # noqa: B019
    def cut(self, shape: Shape, by: tuple[tuple[str, ...], ...], grains: Shape = ()) -> Partition:
        """Cut array axis i by the mesh axes ``by[i]`` in turn. Ranks that differ along others get copies.

        With ``grains``, each cut along axis i falls on a multiple of ``grains[i]``.
        """

        @cache  # thousands of ranks may share a few ranges
        def along(i: int, indices: tuple[int, ...]) -> Range | None:
            grain = grains[i] if grains else 1
            start, stop = 0, shape[i] // grain
            for axis, index in zip(by[i], indices):
                first, last = block(stop - start, self.splits[axis], index)
                start, stop = start + first, start + last
            return (start * grain, stop * grain) if start < stop else None

        boxes: list[Any] = [None] * self.size
        for rank, piece in self.pieces.items():
            box = [along(i, tuple(map(piece.__getitem__, axes))) for i, axes in enumerate(by)]
            boxes[rank] = None if None in box else tuple(box)
        return Partition(shape, tuple(boxes))

    def copies(self, shape: Shape) -> Partition:
        """Every entry on every rank."""
        return Partition.copies(shape, self.ranks, self.size)

    def __hash__(self) -> int:
        return hash((self.size, self.ranks, *self.groups.values(), *self.splits.values()))

    def __str__(self) -> str:
        splits = {axis: f"/{count}" * (count < self.groups[axis]) for axis, count in self.splits.items()}
        pieces = [f"{axis} {self.groups[axis]}{splits[axis]}" for axis in self.groups if axis in self.axes]
        first, last = self.ranks[0], self.ranks[-1]
        where = f" on rank {first}" if first == last else f" on ranks {first} to {last}"
        return (" x ".join(pieces) or "whole") + where * (len(self.ranks) < self.size)
