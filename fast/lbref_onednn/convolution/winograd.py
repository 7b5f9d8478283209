"""The three passes by Winograd's algorithm. At each point, what is left of a pass is one matrix product:

    y[tile, f]    = sum over c of     x[tile, c] kernel[c, f]      and dx likewise, from dy
    dkernel[c, f] = sum over tile of  x[tile, c] dy[tile, f]

A thread takes a block of the result, spreads the operands that it needs, multiplies, and collects, so that
the values at the points never leave the cache.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lbref.backend import Call, Spec
from lbref.ops import Array

from ..multiply import LINE, PANEL, multiply
from ..passes import Epilogue, Product, WeightGradient, Workspace, add_rows, blocks, deal, threads_for
from ..primitive import copy
from ..simd import LANES
from ..unrolled import Step, program
from .cost import Work
from .geometry import Geometry
from .tiles import Cut
from .transforms import Tiled

#: The most that the algorithm adds to the rounding error, as a share of a tensor's largest entry.
ERROR_BOUND = 2e-5
CACHED = 1 << 18  # about how many floats a thread should work on at a time
WIDEST = 256  # columns in a block: the left operand is spread again for each block of them
#: The kernel gradient is collected after this many blocks of tiles, so that no sum gets long.
RUN = 32


class Values:
    """Room for ``copies`` blocks [point, item, channel]. No stride is a large power of 2, which would crowd
    a few of the cache's sets."""

    def __init__(self, copies: int, points: int, items: Sequence[range], channels: Sequence[range]) -> None:
        self.items, width = max(map(len, items)), max(map(len, channels))
        lines = -(-width // LINE)
        self.width = LINE * (lines + (lines % 4 == 0 and width > PANEL)) if width > LANES else LANES
        self.spec = Spec((copies, points, LINE * (-(-self.items * self.width // LINE) | 1)), np.float32)

    def view(self, memory: Array, items: range, channels: range) -> Array:
        matrices = memory[:, : self.items * self.width].reshape(len(memory), self.items, self.width)
        return matrices[:, : len(items), : -(-len(channels) // LANES) * LANES]


def _name(cuts: Sequence[Cut]) -> str:
    return "winograd " + "x".join(str(cut.target.positions.shape[1]) for cut in cuts)


class WinogradProduct(Product):
    """Forward; or with ``adjoint``, from y's side to x's."""

    accumulates, error_bound = True, ERROR_BOUND

    def __init__(
        self, shape: Geometry, cuts: Sequence[Cut], work: Work, epilogue: Epilogue, adjoint: bool
    ) -> None:
        self.name, self.cuts, self.relu, self.adjoint = _name(cuts), cuts, epilogue.relu, adjoint
        self.keeps, self.streams = work.keeps_kernel, work.keeps_kernel and work.rows <= 96
        down, _, across = work.split(threads_for(shape.multiplications))
        if not self.keeps:  # the kernel is spread again for each block of rows
            rows, depth, columns = 256, 64, WIDEST
        elif work.rows <= 24:  # the kernel is read once, so it had best lie in the order that it is read in
            rows, depth, columns = 24, work.depth, PANEL
        else:
            depth, columns = min(work.depth, 256), min(work.columns, WIDEST)
            rows = int(np.clip(CACHED // (work.points * (depth + columns)), 24, 96))
        self.rows = blocks(work.rows, rows, 6, down)
        self.depths = blocks(work.depth, depth, LINE)
        self.columns = blocks(work.columns, columns, PANEL, across)
        self.shares = list(itertools.product(deal(self.rows, down), deal(self.columns, across)))

        count = len(self.shares)
        self.left = Values(count, work.points, self.rows, self.depths)
        self.sums = Values(count, work.points, self.rows, self.columns)
        copies = len(self.depths) * len(self.columns) if self.keeps else count
        self.right = Values(copies, work.points, self.depths, self.columns)
        sinks = Spec((count, work.columns + 2 * LINE), np.float32)
        self.workspace = Workspace(
            self.left.spec, self.sums.spec, sinks, *[self.right.spec] * (not self.keeps)
        )
        # A vector spans the target's channels, so the adjoint first needs the kernel with those adjacent.
        turned = shape.kernel.ordered((*range(2, shape.kernel.ndim), 0, 1))
        self.package = Workspace(*[self.right.spec] * self.keeps, *[turned] * adjoint)
        self.scratch, self.packed = self.workspace.spec, self.package.spec if self.package.parts else None
        self.key = (
            adjoint,
            *[cut.kernel.factors for cut in cuts],
            *[cut.kernel.positions.tobytes() for cut in cuts],
            *self.depths,
            *self.columns,
        )

    def _kernel(self, weights: Array) -> Tiled:
        return Tiled(weights if self.adjoint else weights.swapaxes(0, 1), [cut.kernel for cut in self.cuts])

    def _kept(self, packed: Array) -> dict[tuple[range, range], Array]:
        pairs = [(depth, columns) for columns in self.columns for depth in self.depths]
        memories = self.package.split(packed)[0]
        return {pair: self.right.view(memory, *pair) for pair, memory in zip(pairs, memories)}

    def pack(self, packed: Array, weights: Array) -> list[Call]:
        calls = []
        if self.adjoint:
            turned = self.package.split(packed)[-1]
            calls, weights = [copy(turned, weights)], turned
        if self.keeps:
            kernel, threads = self._kernel(weights), len(self.shares)
            shares: list[list[Step]] = [[] for _ in range(threads)]
            for (depth, columns), values in self._kept(packed).items():
                for share, run in zip(shares, blocks(len(depth), len(depth), parts=threads)):
                    share += kernel.spread(values[:, run.start :], depth[run.start : run.stop], columns)
            calls.append(program(shares))
        return calls

    def bind(
        self, source: Array, weights: Array, target: Array, bias: Any, addend: Any, scratch: Array
    ) -> list[Call]:
        sources = Tiled(source, [cut.source for cut in self.cuts])
        targets = Tiled(target, [cut.target for cut in self.cuts])
        if self.keeps:
            kept = self._kept(weights)
        else:
            kernel = self._kernel(self.package.split(weights)[-1] if self.adjoint else weights)

        ahead = self.right.spec.shape[-1] * self.streams  # the next point's matrix

        def steps(share: Any, lefts: Array, totals: Array, sink: Array, rights: Any = None) -> Iterator[Step]:
            held = None
            for rows, columns in itertools.product(*share):
                sums = self.sums.view(totals, rows, columns)
                for depth in self.depths:
                    left = self.left.view(lefts, rows, depth)
                    if held != (rows, depth):
                        held = rows, depth
                        yield from sources.spread(left, rows, depth)
                    if self.keeps:
                        right = kept[depth, columns]
                    else:
                        right = self.right.view(rights, depth, columns)
                        yield from kernel.spread(right, depth, columns)
                    yield from multiply(sums, left, right, addend=sums if depth.start else None, ahead=ahead)
                yield from targets.collect(sums, rows, columns, sink, bias, addend, self.relu)

        return [program([list(steps(*own)) for own in zip(self.shares, *self.workspace.split(scratch))])]


class WinogradGradient(WeightGradient):
    """Threads that share out the tiles each get a partial sum of the whole kernel."""

    error_bound = ERROR_BOUND

    def __init__(self, shape: Geometry, cuts: Sequence[Cut], work: Work) -> None:
        self.name, self.cuts, self.kernel = _name(cuts), cuts, shape.kernel
        down, parts, across = work.split(threads_for(shape.multiplications))
        rows = blocks(work.rows, 128, LINE, down)
        columns = blocks(work.columns, WIDEST, PANEL, across)
        depths = blocks(work.depth, 96, 1, parts)
        self.parts = deal(depths, parts)
        self.shares = list(itertools.product(range(len(self.parts)), deal(rows, down), deal(columns, across)))

        count = len(self.shares)
        self.left = Values(count, work.points, depths, rows)
        self.right = Values(count, work.points, depths, columns)
        self.sums = Values(count, work.points, rows, columns)
        partial = Spec((len(self.parts), self.kernel.size * (len(self.parts) > 1)), np.float32)
        self.workspace = Workspace(partial, self.left.spec, self.right.spec, self.sums.spec)
        self.scratch = self.workspace.spec

    def bind(self, x: Array, dy: Array, dweights: Array, dbias: Array | None, scratch: Array) -> list[Call]:
        inputs = Tiled(x, [cut.source for cut in self.cuts])
        gradients = Tiled(dy, [cut.target for cut in self.cuts])
        partial, *memories = self.workspace.split(scratch)
        kernels = [self.kernel.view(row.view(np.uint8)) for row in partial] if partial.size else [dweights]
        results = [Tiled(kernel.swapaxes(0, 1), [cut.kernel for cut in self.cuts]) for kernel in kernels]

        def steps(share: Any, lefts: Array, rights: Array, totals: Array) -> Iterator[Step]:
            depths, result = self.parts[share[0]], results[share[0]]
            for rows, columns, run in itertools.product(*share[1:], blocks(len(depths), RUN)):
                sums = self.sums.view(totals, rows, columns)
                for i, tiles in enumerate(depths[run.start : run.stop]):
                    left, right = self.left.view(lefts, tiles, rows), self.right.view(rights, tiles, columns)
                    yield from inputs.spread(left, tiles, rows)
                    yield from gradients.spread(right, tiles, columns)
                    transposed = left[..., : len(rows)].swapaxes(1, 2)
                    yield from multiply(sums, transposed, right, addend=sums if i else None)
                yield from result.collect(sums, rows, columns, addend=result.array if run.start else None)

        calls = [program([list(steps(*own)) for own in zip(self.shares, *memories)])]
        return calls + add_rows(dweights.ravel("K"), partial) if partial.size else calls
