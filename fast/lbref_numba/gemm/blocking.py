"""The three loops around the macrokernel, which keep blocks of A and B in a core's caches.

A thread takes an MC x KC block of A, and lets blocks of NC columns of B go past it. Each is packed just
before it is needed, so no copy ever travels back to memory.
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
from ..jit.vectors import load, store
from ..memory import LINE, Workspace, scatter_tables
from .macrokernel import Activation, Epilogue, lines_for, macrokernel
from .microkernel import MR, NR, tile_width
from .packing import pack, pack_rows
from .partition import blocks, deal, runs, splits, threads_for

Scattered = tuple[Array, Array, Array]  # an array, and the offsets of its rows and of its columns

#: A block of A and a few panels of B share the level-2 cache. A block with less depth may be wider.
MC, KC, NC = 48 * MR, 384, 64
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
        threads = threads_for(max(rows, 4) * depth * columns)
        if depth * columns <= SMALL and rows >= 2 * MR * threads and not a_run:
            down, deep, across = threads, 1, 1  # as in other layers, so each thread has its samples at hand
        else:
            down, deep, across = _best_split(rows, depth, columns, self.width, a_run > 0, threads)
        depths = blocks(depth, 16 * KC if self.streams else KC, LINE, deep) if depth else [range(0)]
        self.parts, kc = deal(depths, deep), len(depths[0]) or 1
        mc, nc = (MC // 3, columns) if prepacked else (MC, min(KC * NC // kc, 4 * NC) // NR * NR)
        self.shares = list(
            itertools.product(
                range(len(self.parts)),
                deal(blocks(rows, mc, MR, down), down),
                deal(blocks(columns, nc, self.width, across), across),
            )
        )
        count, a_panels = len(self.shares), a_run and MC // MR + MC // a_run + 2
        self.workspace = Workspace(
            Spec((len(self.parts), rows * (len(self.parts) > 1), columns), np.float32),
            Spec((count, a_panels, kc + LANES, MR), np.float32),
            Spec((count, nc // NR * (not prepacked), kc + 1, NR), np.float32),
        )
        self.scratch = self.workspace.spec

    def prepack(self, packed: Array, b: Array) -> list[Call]:
        """The calls that pack all of B, which is (*depth, columns)."""
        shares = blocks(b.shape[-1], b.shape[-1], self.width, threads_for(16 * b.size))
        parts = [(packed[run.start // self.width :], b[..., run.start : run.stop]) for run in shares]
        return [program([list(pack(*part)) for part in parts])] if b.size else []

    def bind(
        self, c: Array, a: Array, b: Array, bias: Any, addend: Any, activation: Activation, scratch: Array
    ) -> list[Call]:
        partial, *panels = self.workspace.split(scratch)
        (c_rows, _), (a_rows, a_columns) = (scatter_tables(array, c.ndim - 1) for array in (c, a))

        def steps(share: Any, a_panels: Array, b_panels: Array) -> Iterator[Step]:
            depths, total = self.parts[share[0]], partial[share[0]] if partial.size else c
            held = None
            for rows, depth in itertools.product(share[1], depths):
                i, k = slice(rows.start, rows.stop), slice(depth.start, depth.stop)
                first, last = depth is depths[0], depth is depths[-1]
                block = a, a_rows[i], a_columns[k]
                if self.a_run:
                    block = yield from self._pack_a(a_panels, rows.start, *block)
                for columns in share[2]:
                    if self.prepacked:
                        b_panels = b[columns.start // self.width :, k]
                    elif held != (depth, columns):
                        held = depth, columns
                        yield from pack(b_panels, b[k, columns.start : columns.stop])
                    ends = total, (None if share[0] else addend) if first else total, bias if last else None
                    yield from self._block(
                        ends, c_rows[i], columns, block, b_panels, activation if last else None
                    )

        calls = [program([list(steps(*own)) for own in zip(self.shares, *panels)])]
        return calls + add_rows(c.reshape(-1), partial.reshape(len(partial), -1)) if partial.size else calls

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
        self, ends: Any, c_rows: Array, columns: range, a: Scattered, panels: Array, activation: Activation
    ) -> Iterator[Step]:
        """``ends`` are C, the addend and the bias, whole."""
        pitch = panels.strides[0] // 4
        # Wide vectors use up a panel too fast for the CPU to fetch it unasked, so they ask for the next one.
        prefetch = 64 * LINE if self.streams else pitch if self.prepacked and LANES > 8 else 0
        for first, count, size in runs(len(columns), self.width):
            c, addend, bias = (x if x is None else x[..., columns.start + first * self.width :] for x in ends)
            yield macrokernel(
                *(c, c_rows, self.width, addend, bias),
                *(*a, 0),
                *(panels[first:], self.width, pitch, prefetch),
                *(count, len(c_rows), len(a[2]), 0, 1),
                width=size,
                epilogue=Epilogue(bias is not None, addend is not None, activation),
                depthwise=False,
                prefetches=prefetch and lines_for(len(c_rows), size),
            )


def _best_split(
    rows: int, depth: int, columns: int, width: int, split_k: bool, threads: int
) -> Sequence[int]:
    """Into how many parts to cut rows, depth and columns, so that the busiest thread is done soonest."""

    def cost(way: tuple[int, int, int]) -> float:
        m, k, n = (
            -(-size // (parts * unit)) * unit
            for size, parts, unit in zip((rows, depth, columns), way, (1, 1, width))
        )
        fetched = m * k + k * n + m * n * (3 if way[1] > 1 else 1)
        return m * k * n + 2 * LANES * fetched

    return min(splits(threads, split_k), key=cost)


def add_rows(total: Array, rows: Array) -> list[Call]:
    """The calls for ``total = rows.sum(axis=0)``, which add up a product whose depth was split."""
    return [_add_rows.bind(-(-len(total) // LANES), total, rows, work=rows.size)]


@loop
def _add_rows(start: int, stop: int, total: Array, rows: Array) -> None:
    for c in range(start * LANES, stop * LANES, LANES):
        left = len(total) - c
        value = load(rows, (0, c), left)
        for row in range(1, len(rows)):
            value += load(rows, (row, c), left)
        store(total, c, value, left)
