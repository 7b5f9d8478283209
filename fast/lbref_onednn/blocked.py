"""The product of two large matrices, in blocks that stay in a core's caches.

A thread takes a block of the left factor, and lets the panels of the right one go past it. Each is cut into
the order that a tile reads just before it is needed, so no copy ever travels back to memory.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lbref.backend import Call, Spec
from lbref.ops import Array

from .multiply import LINE, PANEL, multiply, panel_for
from .panels import cut, split
from .passes import Workspace, add_rows, blocks, deal, threads_for
from .simd import LANES
from .unrolled import Step, program

TILE = 6  # rows
#: The sizes of a block. Its left factor and a few panels share the level-2 cache. Panels that are kept need
#: fewer rows to repay them, and a shallow block may be wider.
ROWS, DEPTH, COLUMNS = 48 * TILE, 384, 64


class Blocked:
    """out = relu(left @ right + bias + addend).

    With ``turned``, it is the columns of ``left`` that are contiguous, and nothing follows the product.
    With ``kept``, ``right`` has been cut into panels of ``width`` columns already: (panel, depth, column).
    """

    def __init__(self, rows: int, depth: int, columns: int, turned: bool = False, kept: bool = False) -> None:
        self.turned, self.kept, self.width = turned, kept, panel_for(rows) if kept else PANEL
        #: With few rows, the panels are best read from end to end.
        self.sweeps = kept and rows <= 4 * TILE
        down, deep, across = _shares(rows, depth, columns, self.width, turned)
        self.parts = deal(blocks(depth, 16 * DEPTH if self.sweeps else DEPTH, LINE, deep), deep)
        longest = len(self.parts[0][0])
        widest = columns if kept else min(DEPTH * COLUMNS // longest, 4 * COLUMNS) // PANEL * PANEL
        self.shares = list(
            itertools.product(
                range(len(self.parts)),
                deal(blocks(rows, ROWS // 3 if kept else ROWS, TILE, down), down),
                deal(blocks(columns, widest, self.width, across), across),
            )
        )
        count = len(self.shares)
        self.workspace = Workspace(
            Spec((len(self.parts), rows * (len(self.parts) > 1), columns), np.float32),
            Spec((count, ROWS // TILE * turned, longest + LANES, TILE), np.float32),
            Spec((count, widest // PANEL * (not kept), longest + 1, PANEL), np.float32),
        )
        self.scratch = self.workspace.spec

    def bind(
        self, out: Array, left: Array, right: Array, bias: Any, addend: Any, relu: bool, scratch: Array
    ) -> list[Call]:
        partial, *memories = self.workspace.split(scratch)

        def steps(share: Any, lefts: Array, rights: Array) -> Iterator[Step]:
            depths, total = self.parts[share[0]], partial[share[0]] if partial.size else out
            held = None
            for rows, depth in itertools.product(share[1], depths):
                i, k = slice(rows.start, rows.stop), slice(depth.start, depth.stop)
                first, last = depth is depths[0], depth is depths[-1]
                if self.turned:
                    yield from cut(lefts, left[i, k].T)
                for columns in share[2]:
                    j = slice(columns.start, columns.stop)
                    if not self.kept and held != (depth, columns):
                        held = depth, columns
                        yield from cut(rights, right[k, j])
                    base = total[i, j] if not first else None if addend is None else addend[i, j]
                    shift = bias[j] if last and bias is not None else None
                    panels = right[columns.start // self.width :, k] if self.kept else rights[:, : len(depth)]
                    factor = lefts[:, : len(depth)].swapaxes(1, 2) if self.turned else left[i, k]
                    yield from self._block(total[i, j], factor, panels, shift, base, relu and last)

        calls = [program([list(steps(*own)) for own in zip(self.shares, *memories)])]
        return calls + add_rows(out.reshape(-1), partial.reshape(len(partial), -1)) if partial.size else calls

    def _block(
        self, out: Array, left: Array, panels: Array, bias: Any, addend: Any, relu: bool
    ) -> Iterator[Step]:
        # Wide vectors use up a panel too fast for the CPU to fetch it unasked, so they ask for the next one.
        ahead = 64 * LINE if self.sweeps else panels.strides[0] // 4 if self.kept and LANES > 8 else 0
        for numbers, part, shift, base in split(out.shape[1], self.width, out, bias, addend):
            right = panels[numbers, :, : part.shape[2]]
            factor = np.broadcast_to(left, (len(part), *left.shape))
            yield from multiply(part, factor, right, shift, base, relu, edge=left.ndim, ahead=ahead)


def _shares(rows: int, depth: int, columns: int, width: int, cuts_depth: bool) -> Sequence[int]:
    """Into how many parts to cut rows, depth and columns, so that the busiest thread is done soonest."""
    threads = threads_for(max(rows, 4) * depth * columns)

    def cost(way: tuple[int, int, int]) -> float:
        m, k, n = (
            -(-size // (parts * unit)) * unit
            for size, parts, unit in zip((rows, depth, columns), way, (1, 1, width))
        )
        fetched = m * k + k * n + m * n * (3 if way[1] > 1 else 1)
        return m * k * n + 2 * LANES * fetched

    ways = [
        (down, deep, threads // (down * deep))
        for down in range(threads, 0, -1)
        for deep in range(1, threads // down + 1 if cuts_depth else 2)
    ]
    return min(ways, key=cost)
