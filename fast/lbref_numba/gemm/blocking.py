"""The three loops around the macrokernel, which keep blocks of A and B in a core's caches.

A thread takes a KC x NC block of B, and lets all its rows of A go past it, MC at a time. The block is packed
just before it is needed, so no copy ever travels back to memory. A is read where it is, and so is a narrow B.
"""

import itertools
from collections.abc import Generator, Iterator, Sequence
from typing import Any

import numpy as np

from lbref.backend import Call, Spec
from lbref.ops import Array

from ..jit import LANES
from ..jit.loop import loop
from ..jit.unrolled import Step, program
from ..jit.vectors import load, put
from ..memory import LINE, Workspace, scatter_tables
from .macrokernel import Activation, Epilogue, lines_for, macrokernel
from .microkernel import MR, NR, tallest, tile_width
from .packing import as_panels, pack, pack_rows
from .partition import blocks, deal, runs, splits, threads_for
from .prefetch import collide, requests

Scattered = tuple[Array, Array, Array]  # an array, and the offsets of its rows and of its columns

#: A block of B and two of A share the level-2 cache, which is larger where vectors are wide.
#: A block with less depth may be wider.
MC, KC, NC = (16 * MR, 384, 256) if LANES > 8 else (8 * MR, 384, 128)
#: A matrix of so few entries stays in every core's cache from one call to the next.
SMALL = 1 << 16
#: Up to so many rows, the time goes to fetching B, which is then best read once and from end to end.
#: With wide vectors that is one tile's rows: further tiles would only compute while memory stood idle.
FEW_ROWS = MR if LANES > 8 else 4 * MR


class Gemm:
    """c = activation(a @ b + bias + addend), where the rows and the depth may each be several axes.

    prepacked: whether ``bind`` is given B as ``prepack`` leaves it.
    a_run: if not 0, A is transposed, with runs of so many rows contiguous. The epilogue may then only add.
    """

    def __init__(self, rows: int, depth: int, columns: int, prepacked: bool = False, a_run: int = 0) -> None:
        self.prepacked, self.a_run, self.width = prepacked, a_run, tile_width(rows) if prepacked else NR
        self.streams = prepacked and rows <= FEW_ROWS
        self.packed = Spec((-(-columns // self.width), depth, self.width), np.float32)
        down, deep, across = self._split(rows, depth, columns)
        depths = blocks(depth, 16 * KC if self.streams else KC, LINE, deep) if depth else [range(0)]
        self.parts, kc = deal(depths, deep), len(depths[0]) or 1
        nc = columns if self.streams else KC * NC // kc // NR * NR
        self.shares = list(
            itertools.product(
                range(len(self.parts)),
                deal(blocks(rows, MC, MR, down), down),
                deal(blocks(columns, nc, self.width, across), across),
            )
        )
        count, a_panels = len(self.shares), a_run and MC // MR + MC // a_run + 2
        self.workspace = Workspace(
            Spec((len(self.parts), rows * (len(self.parts) > 1), columns), np.float32),
            Spec((count, a_panels, kc + LANES, MR), np.float32),
            Spec((count, 0 if prepacked else -(-min(nc, columns) // NR), kc + 1, NR), np.float32),
        )
        self.scratch = self.workspace.spec

    def _split(self, rows: int, depth: int, columns: int) -> Sequence[int]:
        """Into how many parts to cut rows, depth and columns, so that the busiest thread is done soonest."""
        threads = threads_for(max(rows, 4) * depth * columns)
        # Small weights: share out the samples, as other layers do, so that each thread has its own at hand.
        if self.a_run and rows * columns <= SMALL and depth >= 64 * threads:
            return 1, threads, 1
        if not self.a_run and depth * columns <= SMALL and rows >= 2 * MR * threads:
            return threads, 1, 1
        # Rows of A and C come while others are multiplied, but everything waits for B to be packed.
        hidden = 1 if self.prepacked else 0.25

        def cost(way: tuple[int, int, int]) -> float:
            m, k, n = (
                -(-size // (parts * unit)) * unit
                for size, parts, unit in zip((rows, depth, columns), way, (1, 1, self.width))
            )
            stored = m * n * (3 if way[1] > 1 else hidden) * (1.1 if way[2] > 1 else 1)  # best in whole rows
            return m * k * n + 2 * LANES * (k * n + m * k * hidden + stored)

        return min(splits(threads, self.a_run > 0), key=cost)

    def prepack(self, packed: Array, b: Array) -> list[Call]:
        """The calls that pack all of B, which is (*depth, columns)."""
        shares = blocks(b.shape[-1], b.shape[-1], self.width, threads_for(16 * b.size))
        parts = [(packed[run.start // self.width :], b[..., run.start : run.stop]) for run in shares]
        return [program([list(pack(*part)) for part in parts])] if b.size else []

    def bind(
        self, c: Array, a: Array, b: Array, bias: Any, addend: Any, activation: Activation, scratch: Array
    ) -> list[Call]:
        partial, *panels = self.workspace.split(scratch)
        # Where partial products are summed, that pass adds to C at no cost, since it fetches C anyway.
        adding = bool(partial.size) and addend is c
        addend = None if adding else addend
        (c_rows, _), (a_rows, a_columns) = (scatter_tables(array, c.ndim - 1) for array in (c, a))

        def a_block(i: range, k: range) -> Scattered:
            return a, a_rows[_cut(i)], a_columns[_cut(k)]

        def steps(share: Any, a_panels: Array, b_panels: Array) -> Iterator[Step]:
            depths, total = self.parts[share[0]], partial[share[0]] if partial.size else c
            turns = list(itertools.product(depths, share[2], share[1]))
            held = None
            for (k, j, i), (next_k, _, next_i) in itertools.pairwise([*turns, turns[-1]]):
                if self.prepacked:
                    b_panels = b[j.start // self.width :, _cut(k)]
                elif _serves_unpacked(b):
                    b_panels = as_panels(b[_cut(k), _cut(j)], NR)
                elif i is share[1][0]:
                    yield from pack(b_panels, b[_cut(k), _cut(j)])
                if held != (i, k):
                    held, block = (i, k), a_block(i, k)
                    # A transposed A takes a new cache line at every step of k, which only wide tiles hide.
                    if self.a_run and (LANES <= 8 or collide(block[2])):
                        block = yield from self._pack_a(a_panels, i.start, *block)
                first, last = k is depths[0], k is depths[-1]
                ends = total, (None if share[0] else addend) if first else total, bias if last else None
                ahead = None if (next_i, next_k) == held else a_block(next_i, next_k)
                yield from self._block(
                    ends, c_rows[_cut(i)], j, block, b_panels, activation if last else None, ahead
                )

        calls = [program([list(steps(*own)) for own in zip(self.shares, *panels)])]
        if partial.size:
            calls += add_rows(c.reshape(-1), partial.reshape(len(partial), -1), adding)
        return calls

    def _pack_a(
        self, panels: Array, top: int, a: Array, rows: Array, columns: Array
    ) -> Generator[Step, None, Scattered]:
        """Pack the block that starts at row ``top``. Each contiguous run of rows begins a new panel."""
        edges = [0, *range(self.a_run - top % self.a_run, len(rows), self.a_run), len(rows)]
        places: list[int] = []
        for start, stop in itertools.pairwise(edges):
            panel = places[-1] // MR + 1 if places else 0
            yield from pack_rows(panels[panel:], a, columns, stop - start, int(rows[start]))
            places += range(panel * MR, panel * MR + stop - start)
        rows, columns = scatter_tables(panels[:, : len(columns)].swapaxes(1, 2), 2)
        return panels, rows[places], columns

    def _block(
        self,
        ends: Any,
        c_rows: Array,
        columns: range,
        a: Scattered,
        panels: Array,
        activation: Activation,
        ahead: Any,
    ) -> Iterator[Step]:
        """``ends`` are C, the addend and the bias, whole. ``ahead`` is a block of A to prefetch, or None."""
        pitch = panels.strides[0] // 4
        # Wide vectors use up a panel too fast for the CPU to fetch it unasked, so they ask for the next one.
        prefetch = 64 * LINE if self.streams else pitch if self.prepacked and LANES > 8 else 0
        for first, count, size in runs(len(columns), self.width):
            c, addend, bias = (x if x is None else x[..., columns.start + first * self.width :] for x in ends)
            steps = count * (len(c_rows) // tallest(-(-size // LANES))) * len(a[2])
            words = requests(ahead, steps) if ahead and steps and not first else []
            yield macrokernel(
                *(c, c_rows, self.width, addend, bias),
                *(*a, 0),
                *(panels[first:], panels.strides[1] // 4, pitch, prefetch),
                *(count, len(c_rows), len(a[2]), 0, 1),
                *words,
                width=size,
                epilogue=Epilogue(bias is not None, addend is not None, activation),
                depthwise=False,
                looks_ahead=bool(words),
                prefetches=prefetch and lines_for(len(c_rows), size),
            )


def _serves_unpacked(b: Array) -> bool:
    """Wide tiles read B from the level-2 cache anyway, so it need only have aligned rows that are near."""
    aligned = b.strides[1] == 4 and b.strides[0] % (4 * LANES) == 0
    return LANES > 8 and aligned and b.strides[0] // 4 <= max(NC, SMALL // max(len(b), 1))


def _cut(run: range) -> slice:
    return slice(run.start, run.stop)


def add_rows(total: Array, rows: Array, adding: bool = False) -> list[Call]:
    """The calls for ``total = rows.sum(axis=0)``, which add up a product whose depth was split."""
    return [_add_rows.bind(-(-len(total) // LANES), total, rows, adding, work=rows.size)]


@loop
def _add_rows(start: int, stop: int, total: Array, rows: Array, adding: bool) -> None:
    for c in range(start * LANES, stop * LANES, LANES):
        left = len(total) - c
        value = load(rows, (0, c), left)
        for row in range(1, len(rows)):
            value += load(rows, (row, c), left)
        put(total, c, value, left, adding)
