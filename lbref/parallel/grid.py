"""LBANN's process grid: the mesh that a ``ParallelStrategy`` describes, and which axis of an op each cuts."""

from collections.abc import Collection
from dataclasses import replace
from math import prod

from ..layers import Node
from ..layers.strategy import AXES, ParallelStrategy
from ..ops import Shape
from ..ops.axes import Operand
from ..ops.base import require
from .megatron import Features, splittable
from .mesh import Mesh
from .partition import Partition

#: LBANN's axes and two more, from the one whose ranks lie furthest apart to the nearest.
GRID_AXES = (AXES[0], "sequence", *AXES[1:], "tensor")
#: The axis of an activation that each axis of a grid cuts. That of "tensor" is ``position_axis``.
ARRAY_AXIS = {"sample": 0, "sequence": 1, "depth": -3, "height": -2, "width": -1, "channel": 1, "filter": 1}
#: Between layers the two are one: an activation's channels are cut by both.
FEATURES = ("channel", "filter")


def position_axis(ndim: int) -> int:
    """What "tensor" cuts where it cuts no features: the time of (N, T, D), and otherwise the samples."""
    return int(ndim == 3)


def grid_axes(ndim: int, whole: Collection[int] = ()) -> set[str]:
    """The grid axes that can cut an array (N, C, *spatial) whose axes in ``whole`` must stay whole."""
    there = {name: at % ndim for name, at in ARRAY_AXIS.items() if 0 <= at < ndim or 2 - ndim <= at < 0}
    usable = {name for name, at in there.items() if at not in whole} - {"sequence"}
    return usable | {name for name, least in (("tensor", 1), ("sequence", 3)) if ndim >= least}


def letters_cut(node: Node, x: Operand | None, features: Features | None = None) -> dict[str, str]:
    """The letter of an op that each grid axis can cut. ``x`` is its first input that has a batch axis.

    A matrix product reads channels and writes filters. In any other op the two are the same.
    """
    if (axes := node.axes) is None:
        return {}
    y = axes.outputs[0]
    x = x or y
    # A reduction is cut as its input is, whether or not it keeps the reduced axes with size 1.
    sums = not axes.splittable.isdisjoint(x.letters - y.letters)
    main = y if axes.products or len(y.shape) >= len(x.shape) + sums else x
    letters = {name: main.along[ARRAY_AXIS[name]] for name in grid_axes(len(main.shape)) - {"tensor"}}
    if axes.products:
        letters["channel"] = "".join(x.along[1:2])
    if letters.get("sample") in axes.signature.halo:
        del letters["sample"]
    time = letters.pop("sequence", None)
    letters = {name: letter for name, letter in letters.items() if letter in axes.splittable}
    if time in splittable(node) and not axes.signature.window:
        letters["sequence"] = time
    position = letters.get("sequence") if position_axis(len(main.shape)) else None
    letters["tensor"] = features.letter if features else position or letters.get("sample", "")
    return {name: letters[name] for name in GRID_AXES if letters.get(name)}


class Grid(Mesh):
    """A mesh with the axes sample, sequence, depth, height, width, channel, filter and tensor."""

    @classmethod
    def of(cls, strategy: ParallelStrategy, size: int, ranks: range | None = None) -> "Grid":
        """The ranks that ``strategy`` leaves over split the samples, or with ``replications`` the filters."""
        ranks = ranks or range(size)
        strategy = strategy if len(ranks) > 1 else ParallelStrategy()
        groups, splits = (
            {axis: count(axis) for axis in GRID_AXES} for count in (strategy.groups, strategy.splits)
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

    def keeping(self, axes: Collection[str]) -> "Grid":
        """The ranks of all other axes split the samples, or if that is not one of ``axes``, have no part."""
        dropped = self.axes - {"sample", *axes}
        freed = prod(self.groups[axis] for axis in dropped)
        groups, splits = (
            {**counts, **dict.fromkeys(dropped, 1), "sample": counts["sample"] * freed}
            for counts in (self.groups, self.splits)
        )
        return replace(self, groups=groups, splits=splits if "sample" in axes else splits | {"sample": 1})

    def activation(self, shape: Shape) -> Partition:
        """Every entry on one rank."""
        cutting = [axis for axis in GRID_AXES if axis in self.axes]
        at = ARRAY_AXIS | {"tensor": position_axis(len(shape))}
        by = [tuple(axis for axis in cutting if at[axis] % len(shape) == i) for i in range(len(shape))]
        return self.cut(shape, tuple(by))
