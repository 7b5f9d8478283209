"""The rules for batch normalization, whose statistics come from the whole batch however that is split."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from .. import ops
from ..layers import Tensor
from ..ops.base import require
from ..ops.boxes import Box
from ..ops.normalization import bessel, count_per_channel
from .grid import FEATURES, grid_axes
from .local import MergeMoments, StackMoments
from .partition import Partition
from .rewriter import Rewriter


def moments(own: Rewriter, op: ops.Moments) -> Sequence[Tensor]:
    """Each rank's moments are a row of a table. A group of ranks shares its rows, and each merges them."""
    shape = own.node.inputs[0].shape
    grid = own.grid.keeping(grid_axes(len(shape)))
    owned = grid.activation(shape)
    width = prod(grid.groups[axis] for axis in FEATURES)  # this many ranks fill one row, side by side
    height, channels = len(grid.ranks) // width, owned.shape[1]
    group = getattr(own.layout.network.layers.get(own.node.layer), "statistics_group_size", None)
    group = min(group or len(grid.ranks), len(grid.ranks))
    require(group % width == 0, f"statistics_group_size={group} must be a multiple of {width} channel groups")

    filled: list[Box | None] = [None] * grid.size
    shared: list[Box | None] = [None] * grid.size
    counts = [0] * height
    for i, rank in enumerate(grid.ranks):
        row, first = i // width, i // group * group // width
        shared[rank] = (first, min(first + group // width, height)), (0, 2), (0, channels)
        if box := owned.boxes[rank]:
            filled[rank] = (row, row + 1), (0, 2), box[1]
            counts[row] = count_per_channel(owned.local_shape(rank))
    rows, table = (Partition((height, 2, channels), tuple(boxes)) for boxes in (filled, shared))
    merge = MergeMoments(tuple(counts[table.region(own.rank)[0]]))
    if group < len(grid.ranks):
        count, members = sum(merge.counts), len(merge.counts) * width
        own.statistics[own.node.layer] = count, count / max(sum(counts) * members, 1)

    part, vector = owned.map((channels,), lambda box: box[1:2]), grid.copies((channels,))
    if group == 1 and all(counts):  # there is nothing to merge, so a backend can still fuse the whole layer
        return own.compute(op, [own.input(0, owned)], vector, vector)
    (mine,) = own.compute(StackMoments(), own.compute(op, [own.input(0, owned)], part, part), rows)
    return own.compute(merge, [own.fetch(mine, table, "moments")], vector, vector)


def within_groups(own: Rewriter, rule: Callable[[Rewriter, Any], Sequence[Tensor]]) -> Sequence[Tensor]:
    """The rest of a batch norm whose groups of ranks have moments of their own.

    Each corrects its variance by its own count, and the running statistics are the mean of the groups'.
    """
    op, (count, share) = own.node.op, own.statistics[own.node.layer]
    parts = rule(own, replace(op, correction=bessel(count)) if getattr(op, "correction", 1) != 1 else op)
    if isinstance(op, ops.RunningAverage):
        own.shares.update(dict.fromkeys(parts, share))
    return parts
