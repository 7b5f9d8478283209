"""The three passes by Winograd's algorithm. At each point, what is left of a pass is one matrix product:

    y[tile, f]    = sum over c of     x[tile, c] kernel[c, f]      and dx likewise, from dy
    dkernel[c, f] = sum over tile of  x[tile, c] dy[tile, f]

A thread takes a block of the result, transforms the operands that it needs, multiplies, and transforms
back, so that the values at the points never leave the cache.
"""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lbref.backend import Call, Reference, Spec
from lbref.ops import Array

from ....copies import copy
from ....gemm.blocking import add_rows
from ....gemm.macrokernel import Activation, multiply
from ....gemm.microkernel import MR, NR, TILE_ROWS
from ....gemm.partition import blocks, deal, threads_for
from ....jit import LANES
from ....jit.unrolled import Step, program
from ....memory import LINE, Workspace
from ...passes import Product, WeightGradient
from ..cost import Work
from ..geometry import Geometry
from ..implicit_gemm import direct_gradient
from . import guard, witnesses
from .recompute import recompute
from .tiling import Tiling, tile_taps
from .transforms import Tiled

#: The most that the algorithm adds to the rounding error, as a share of a tensor's largest entry.
ERROR_BOUND = 2e-5
#: The kernel gradient is transformed back after this many blocks of tiles, so that no sum gets long.
RUN = 32


class Values:
    """Room for ``copies`` blocks [point, item, channel].

    No stride is a large power of 2, which would crowd a few of the cache's sets.
    """

    def __init__(self, copies: int, points: int, items: Sequence[range], channels: Sequence[range]) -> None:
        self.items, width = max(map(len, items)), max(map(len, channels))
        lines = -(-width // LINE)
        self.width = LINE * (lines + (lines % 4 == 0 and width > NR)) if width > LANES else LANES
        self.spec = Spec((copies, points, LINE * (-(-self.items * self.width // LINE) | 1)), np.float32)

    def view(self, memory: Array, items: range, channels: range) -> Array:
        matrices = memory[:, : self.items * self.width].reshape(len(memory), self.items, self.width)
        return matrices[:, : len(items), : -(-len(channels) // LANES) * LANES]


class Winograd:
    """What the passes share: how the product is cut into blocks, and the blocks dealt out to threads."""

    error_bound = ERROR_BOUND

    def __init__(self, shape: Geometry, axes: Sequence[Tiling], work: Work) -> None:
        self.shape, self.axes, self.work = shape, axes, work
        self.name = "winograd " + "x".join(str(axis.target.positions.shape[1]) for axis in axes)
        down, deep, across = work.split(threads_for(shape.multiplications))
        rows, depth, columns = work.block()
        height = TILE_ROWS.get(-(-columns // LANES), MR)
        self.rows = blocks(work.rows, rows, LINE if work.gradient else height, down)
        self.depths = blocks(work.depth, depth, 1 if work.gradient else LINE, deep)
        of_a_group = blocks(work.columns, columns, NR, -(-across // work.groups))
        self.columns = [_shifted(run, g * work.columns) for g in range(work.groups) for run in of_a_group]
        self.parts = deal(self.depths, deep)
        self.shares = list(
            itertools.product(range(len(self.parts)), deal(self.rows, down), deal(self.columns, across))
        )
        self.sums = Values(len(self.shares), work.points, self.rows, self.columns)

    def group(self, columns: range) -> int:
        return columns.start // self.work.columns

    def in_group(self, channels: range, columns: range) -> range:
        """Where some of a group's channels are in the source, for the group that ``columns`` belong to."""
        per_group = self.work.rows if self.work.gradient else self.work.depth
        return _shifted(channels, self.group(columns) * per_group)

    def tiled(self, operand: str, array: Array, watched: Any = None) -> Tiled:
        return Tiled(array, [getattr(axis, operand) for axis in self.axes], watched and watched(self.axes))


def _shifted(run: range, by: int) -> range:
    return range(run.start + by, run.stop + by)


class WinogradProduct(Winograd, Product):
    """Forward; or with ``adjoint``, from y's side to x's."""

    accumulates = False  # the guard may need the addend again

    def __init__(
        self, shape: Geometry, axes: Sequence[Tiling], work: Work, adjoint: bool, activation: Activation
    ) -> None:
        super().__init__(shape, axes, work)
        self.activation, self.adjoint, self.keeps = activation, adjoint, work.keeps_kernel
        count = len(self.shares)
        self.left = Values(count, work.points, self.rows, self.depths)
        copies = len(self.depths) * len(self.columns) if self.keeps else count
        self.right = Values(copies, work.points, self.depths, self.columns)
        sinks = Spec((count, work.columns + 2 * LINE), np.float32)
        own = [] if self.keeps else [self.right.spec]
        ranges = guard.ranges_spec(work.groups, len(self.depths), work.rows)
        self.workspace = Workspace(ranges, self.left.spec, self.sums.spec, sinks, *own)
        self.scratch = self.workspace.spec

        # A vector spans the target's channels, so the adjoint needs a transposed kernel to have those
        # contiguous. The guard needs the kernel as it is, beside one that is kept at the points.
        kernel = shape.kernel
        self.plain = Spec(
            (work.groups * work.columns, work.depth, *kernel.shape[2:]), np.float32, kernel.order
        )
        self.package = Workspace(*[self.right.spec] * self.keeps, *[self.plain] * (adjoint or self.keeps))
        self.packed = self.package.spec if self.package.parts else None
        taps = tuple((axis.kernel.factors, *axis.kernel.positions[0]) for axis in axes)
        self.key = taps, *self.depths, *self.columns

    def _kept(self, packed: Array) -> dict[tuple[range, range], Array]:
        pairs = [(depth, columns) for columns in self.columns for depth in self.depths]
        memories = self.package.split(packed)[0]
        return {pair: self.right.view(memory, *pair) for pair, memory in zip(pairs, memories)}

    def pack(self, packed: Array, weights: Array) -> list[Call]:
        plain = self.package.split(packed)[-1]
        target, source = (a.reshape(self.work.groups, -1, *a.shape[1:]) for a in (plain, weights))
        calls = [copy(target, source.swapaxes(1, 2) if self.adjoint else source)]
        if self.keeps:
            kernel = self.tiled("kernel", plain.swapaxes(0, 1))
            shares: list[list[Step]] = [[] for _ in self.shares]
            for (depth, columns), values in self._kept(packed).items():
                for share, run in zip(shares, blocks(len(depth), len(depth), parts=len(shares))):
                    share.append(
                        kernel.input_transform(values[:, run.start :], _shifted(run, depth.start), columns)
                    )
            calls.append(program(shares))
        return calls

    def bind(
        self, source: Array, weights: Array, target: Array, bias: Any, addend: Any, scratch: Array
    ) -> list[Call]:
        sources, targets = self.tiled("source", source, witnesses.of_outputs), self.tiled("target", target)
        kept = self._kept(weights) if self.keeps else {}
        weights = self.package.split(weights)[-1] if self.packed else weights
        kernel = self.tiled("kernel", weights.swapaxes(0, 1))
        (ranges, *memories), alarm = self.workspace.split(scratch), np.zeros(1, np.float32)
        ahead = self.right.spec.shape[-1] if self.work.streams_kernel else 0  # to the next point

        def steps(share: Any, lefts: Array, totals: Array, sink: Array, rights: Any = None) -> Iterator[Step]:
            held = None
            for rows, columns in itertools.product(*share[1:]):
                sums = self.sums.view(totals, rows, columns)
                for i, depth in enumerate(self.depths):
                    left, channels = self.left.view(lefts, rows, depth), self.in_group(depth, columns)
                    if held != (rows, channels):
                        held = rows, channels
                        yield sources.input_transform(
                            left, rows, channels, ranges[self.group(columns), i], alarm
                        )
                    if self.keeps:
                        right = kept[depth, columns]
                    else:
                        right = self.right.view(rights, depth, columns)
                        yield kernel.input_transform(right, depth, columns)
                    yield from multiply(
                        sums, left, right, addend=sums if depth.start else None, prefetch=ahead
                    )
                yield targets.output_transform(sums, rows, columns, sink, bias, addend, self.activation)

        matrices = self.plain.stored(weights).reshape(-1, *self.plain.shape[1::-1])
        calls = [program([list(steps(*own)) for own in zip(self.shares, *memories)])]
        operands = ranges, sources, targets, tile_taps(self.axes), matrices, bias, addend, self.activation
        return [*calls, guard.on_alarm(alarm, lambda: recompute(*operands))]


class WinogradGradient(Winograd, WeightGradient):
    """Threads that share out the tiles each get a partial sum of the whole kernel."""

    def __init__(self, shape: Geometry, axes: Sequence[Tiling], work: Work) -> None:
        super().__init__(shape, axes, work)
        self.left = Values(len(self.shares), work.points, self.depths, self.rows)
        self.right = Values(len(self.shares), work.points, self.depths, self.columns)
        partial = Spec((len(self.parts), shape.kernel.size * (len(self.parts) > 1)), np.float32)
        ranges = [
            guard.ranges_spec(work.groups, n, work.depth)
            for n in (len(self.rows), len(self.columns) // work.groups)
        ]
        self.workspace = Workspace(partial, *ranges, self.left.spec, self.right.spec, self.sums.spec)
        self.scratch = self.workspace.spec

    def bind(self, x: Array, dy: Array, dweights: Array, scratch: Array) -> list[Call]:
        inputs = self.tiled("source", x, witnesses.of_taps)
        gradients = self.tiled("target", dy, witnesses.of_halves)
        partial, x_ranges, dy_ranges, *memories = self.workspace.split(scratch)
        kernels = (
            [self.shape.kernel.view(row.view(np.uint8)) for row in partial] if partial.size else [dweights]
        )
        results = [self.tiled("kernel", kernel.swapaxes(0, 1)) for kernel in kernels]

        def steps(share: Any, lefts: Array, rights: Array, totals: Array) -> Iterator[Step]:
            depths, result = self.parts[share[0]], results[share[0]]
            for rows, columns, run in itertools.product(*share[1:], blocks(len(depths), RUN)):
                sums = self.sums.view(totals, rows, columns)
                x_range = x_ranges[self.group(columns), self.rows.index(rows)]
                dy_range = dy_ranges[divmod(self.columns.index(columns), dy_ranges.shape[1])]
                for i, tiles in enumerate(depths[run.start : run.stop]):
                    left, right = self.left.view(lefts, tiles, rows), self.right.view(rights, tiles, columns)
                    yield inputs.input_transform(left, tiles, self.in_group(rows, columns), x_range)
                    yield gradients.input_transform(right, tiles, columns, dy_range)
                    transposed = left[..., : len(rows)].swapaxes(1, 2)
                    yield from multiply(sums, transposed, right, addend=sums if i else None)
                yield result.output_transform(sums, rows, columns, addend=result.array if run.start else None)

        def direct() -> list[Call]:
            plan = direct_gradient(self.shape)
            return plan.bind(x, dy, dweights, Reference().empty(plan.scratch))

        calls = [program([list(steps(*own)) for own in zip(self.shares, *memories)])]
        calls += add_rows(dweights.ravel("K"), partial) if partial.size else []
        padded, whole = (inputs.offsets < 0).any(axis=1), (gradients.offsets >= 0).all(axis=1)
        return calls + guard.check_gradient(x_ranges, dy_ranges, padded, whole, direct)
