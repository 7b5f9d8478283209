"""A strategy laid out on ranks."""

import itertools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, lru_cache
from math import prod
from typing import Any

from ..layers.strategy import AXES, ParallelStrategy
from ..ops import Shape
from ..ops.base import require
from .partition import Partition, Range, block

#: The axis of an activation that each axis of a grid cuts.
ARRAY_AXIS = {"sample": 0, "depth": -3, "height": -2, "width": -1, "channel": 1, "filter": 1}
#: Between layers the two are one: an activation's channels are cut by both.
FEATURES = ("channel", "filter")


def axes_of(ndim: int, whole: Collection[int] = ()) -> set[str]:
    """The grid axes that can cut an array (N, C, *spatial) whose axes in ``whole`` must stay whole."""
    there = {name: at % ndim for name, at in ARRAY_AXIS.items() if 0 <= at < ndim or 2 - ndim <= at < 0}
    return {name for name, at in there.items() if at not in whole}


@dataclass(frozen=True)
class Grid:
    """``ranks``, of a world of ``size``, as an array with ``groups[axis]`` ranks along each of ``AXES``."""

    size: int
    ranks: range
    groups: Mapping[str, int]
    splits: Mapping[str, int]

    @classmethod
    def of(cls, strategy: ParallelStrategy, size: int, ranks: range | None = None) -> "Grid":
        """The ranks that ``strategy`` leaves over split the samples, or with ``replications`` the filters."""
        ranks = ranks or range(size)
        strategy = strategy if len(ranks) > 1 else ParallelStrategy()
        groups, splits = (
            {axis: count(axis) for axis in AXES} for count in (strategy.groups, strategy.splits)
        )
        if strategy.replications and not strategy.sample_groups:
            groups["sample"] = splits["sample"] = strategy.replications
        if groups["channel"] == groups["filter"] and len(ranks) % prod(groups.values()):
            groups["filter"] = splits["filter"] = 1  # LBANN counts once the ranks that cut both x and y
        spare, unfit = divmod(len(ranks), prod(groups.values()))
        require(
            not unfit, f"{strategy!r} needs a multiple of {prod(groups.values())} ranks, not {len(ranks)}"
        )
        for counts in (groups, splits):
            counts["filter" if strategy.replications else "sample"] *= spare
        return cls(size, ranks, groups, splits)

    @property
    def axes(self) -> set[str]:
        """The axes that have more than one rank."""
        return {axis for axis in AXES if self.groups[axis] > 1}

    def keeping(self, axes: Collection[str]) -> "Grid":
        """With the ranks of all other axes turned to splitting samples."""
        dropped = self.axes - {"sample", *axes}
        freed = prod(self.groups[axis] for axis in dropped)
        groups, splits = (
            {**counts, **dict.fromkeys(dropped, 1), "sample": counts["sample"] * freed}
            for counts in (self.groups, self.splits)
        )
        return replace(self, groups=groups, splits=splits) if dropped else self

    @property
    @lru_cache(maxsize=32)  # noqa: B019 (most layers have equal grids)
    def pieces(self) -> dict[int, dict[str, int]]:
        """Each rank's piece along each axis. Of the ranks that share a piece, only the first is here."""
        pieces = {}
        for rank, place in zip(self.ranks, itertools.product(*[range(self.groups[axis]) for axis in AXES])):
            shared = {axis: divmod(i, self.groups[axis] // self.splits[axis]) for axis, i in zip(AXES, place)}
            if not any(within for _, within in shared.values()):
                pieces[rank] = {axis: piece for axis, (piece, _) in shared.items()}
        return pieces

    def cut(self, shape: Shape, by: Mapping[int, Sequence[str]], units: Mapping[int, int] = {}) -> Partition:
        """Cut array axis i by the grid axes ``by[i]`` in turn, into multiples of ``units[i]`` entries.

        Ranks that differ only along other grid axes get copies.
        """

        @cache  # thousands of ranks may share a few ranges
        def along(i: int, indices: tuple[int, ...]) -> Range | None:
            unit = units.get(i, 1)
            start, stop = 0, shape[i] // unit
            for axis, index in zip(by.get(i, ()), indices):
                first, last = block(stop - start, self.splits[axis], index)
                start, stop = start + first, start + last
            return (start * unit, stop * unit) if start < stop else None

        boxes: list[Any] = [None] * self.size
        cuts = [by.get(i, ()) for i in range(len(shape))]
        for rank, piece in self.pieces.items():
            box = [along(i, tuple(map(piece.get, axes))) for i, axes in enumerate(cuts)]
            boxes[rank] = None if None in box else tuple(box)
        return Partition(shape, tuple(boxes))

    def cuts(self, ndim: int) -> dict[int, list[str]]:
        """The grid axes that cut each axis of an activation."""
        return {i: [a for a in AXES if a in self.axes and ARRAY_AXIS[a] % ndim == i] for i in range(ndim)}

    @lru_cache(maxsize=256)  # noqa: B019 (most layers have equal grids, and they are small)
    def activation(self, shape: Shape) -> Partition:
        """Every entry on one rank."""
        return self.cut(shape, self.cuts(len(shape)))

    def copies(self, shape: Shape) -> Partition:
        """Every entry on every rank."""
        return Partition.copies(shape, self.ranks, self.size)

    def __hash__(self) -> int:
        return hash((self.size, self.ranks, *self.groups.values(), *self.splits.values()))

    def __str__(self) -> str:
        splits = {axis: f"/{count}" * (count < self.groups[axis]) for axis, count in self.splits.items()}
        pieces = [f"{axis} {self.groups[axis]}{splits[axis]}" for axis in AXES if axis in self.axes]
        where = f" on ranks {self.ranks.start}:{self.ranks.stop}" if len(self.ranks) < self.size else ""
        return (" x ".join(pieces) or "whole") + where
