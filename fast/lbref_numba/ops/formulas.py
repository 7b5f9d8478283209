"""Every entrywise function, and every run of them, as a loop that is generated from its formula.

A task is a tile: some rows along one of the outer axes, and a piece of the contiguous axis. A target that is
summed gets float64 sums of its own from each tile. The shapes alone fix those, so any number of threads
gives the same bits.
"""

from collections.abc import Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lbref import ops
from lbref.backend import Call, Problem, Spec, Unsupported
from lbref.backend.generated import Access, GeneratedKernel
from lbref.ops import Array, Shape
from lbref.ops.tracing import Program

from ..gemm.partition import blocks
from ..jit import LANES, threads
from ..jit.functions import FUNCTIONS, evaluate
from ..jit.loop import PARALLEL_WORK
from ..jit.memory import Pointer
from ..jit.unrolled import Int, Sum, Table, Vector, program, routine, span
from ..jit.vectors import iota, total, where
from ..twins import require_float32, twins
from .base import first
from .channelwise import fold

#: The most columns in a tile, and about how many entries it has.
PIECE, TILE = 2048, 4096
#: Sums cross between cores, so they must be few. A tile adds up at least so many rows, and more if there
#: would be more tiles than this.
SUMMED_ROWS, SUMMED_TILES = 32, 32


def _even_height(rows: int, most: int) -> int:
    """For a number of tiles that two, four or eight threads share as other kernels share the rows."""
    tiles = -(-rows // most)
    unit = min(1 << (tiles - 1).bit_length(), 8)
    return -(-rows // (-(-tiles // unit) * unit))


class Tiling:
    """Tiles are numbered by a digit for each axis of ``whole``, the last of which is contiguous."""

    def __init__(self, whole: Shape, targets: Sequence[Shape]) -> None:
        self.whole = whole
        summed = [any(shape[axis] < size for shape in targets) for axis, size in enumerate(whole[:-1])]
        self.rows = max(
            range(len(summed)), key=lambda axis: (summed[axis], min(whole[axis], SUMMED_ROWS), axis)
        )
        width = min(whole[-1], PIECE)
        height = max(TILE // width, 1)
        if summed[self.rows]:
            height = max(height, SUMMED_ROWS, -(-prod(whole) // (width * SUMMED_TILES)))
        height = _even_height(whole[self.rows], height)
        self.tile = (*[height if axis == self.rows else 1 for axis in range(len(summed))], width)
        self.digits = tuple(-(-size // step) for size, step in zip(whole, self.tile))

    def parts(self, shape: Shape) -> Shape:
        """Along each axis, how many tiles have a share in one entry of a target."""
        return tuple(count if own < size else 1 for own, size, count in zip(shape, self.whole, self.digits))

    def sums(self, shape: Shape) -> Spec:
        return Spec((prod(self.parts(shape)), prod(shape)), np.float64)

    def steps(self, shape: Shape, summed: bool = False) -> list[int]:
        """How far a tensor, or its sums, moves from row to row, and then for each digit."""
        strides = [stride * (size > 1) for size, stride in zip(shape, Spec(shape, np.float32).strides)]
        parts = self.parts(shape) if summed else (1,) * len(shape)
        apart = [
            stride * prod(shape) * (size > 1) for size, stride in zip(parts, Spec(parts, np.float64).strides)
        ]
        return [strides[self.rows], *[a + tile * b for a, tile, b in zip(apart, self.tile, strides)]]


class Port(NamedTuple):
    """What the code is compiled for, of one array. ``use`` is "read", "write", "add" or "sum"."""

    use: str
    dtype: str
    contiguous: bool  # or else it has one entry for a whole row


@routine
def _tiles(
    start: Int,
    count: Int,
    height: Int,
    width: Int,
    all_rows: Int,
    all_columns: Int,
    *rest: Table,
    formula: Program,
    ports: tuple[Port, ...],
    axes: int,
    rows_axis: int,
) -> None:
    """``rest`` is the tiling's digits, and then each port's address and steps."""
    (words,) = rest
    records = [words + (axes + i * (axes + 2)) for i in range(len(ports))]
    for task in span(count):
        digits, left = list[Any](), start + task
        for axis in reversed(range(axes)):
            digits, left = [left % words[axis], *digits], left // words[axis]
        corners = [
            Pointer.at(own[0].value, port.dtype)
            + sum(digit * own[2 + axis] for axis, digit in enumerate(digits))
            for port, own in zip(ports, records)
        ]
        columns, steps = (all_columns - digits[-1] * width).at_most(width), [own[1] for own in records]
        for row in span((all_rows - digits[rows_axis] * height).at_most(height)):
            places = [corner + row * step for corner, step in zip(corners, steps)]
            _row(formula, ports, places, columns, begun=[(row > 0) & (step == 0) for step in steps])


def _row(
    formula: Program, ports: Sequence[Port], places: Sequence[Pointer], columns: Int, begun: Any
) -> None:
    """``begun`` says of each port whether an earlier row has left sums in the same place."""
    reads = len(formula.variables)
    repeated = {i: places[i].broadcast() for i in range(reads) if not ports[i].contiguous}
    lanes = {i: Sum(Vector.of(0, np.float64)) for i in range(reads, len(ports)) if not ports[i].contiguous}

    def vector(at: Int, count: Any) -> None:
        sources = [repeated[i] if i in repeated else (places[i] + at).load(count) for i in range(reads)]
        for i, value in enumerate(evaluate(formula, sources), reads):
            place = places[i] + at
            if i in lanes:
                lanes[i].add(value if count is LANES else where(iota() < count, value, 0))
            elif ports[i].use == "sum":
                place.store(where(begun[i], place.load(count), 0) + value, count)
            else:
                place.store(value + place.load(count) if ports[i].use == "add" else value, count)

    for v in span(columns // LANES):
        vector(v * LANES, LANES)
    rest = columns % LANES
    for _ in span(rest.at_most(1)):
        vector(columns - rest, rest)
    for i, own in lanes.items():
        places[i].store(total(own.total) + places[i][0].unless(~begun[i], 0), 1)


@twins.of(ops.Formula)
@twins.of(ops.Formula, ops.Reduce)
class Generated(GeneratedKernel):
    name, functions = "loop", FUNCTIONS

    def __init__(self, problem: Problem, backend: Any) -> None:
        require_float32(problem)
        super().__init__(problem, backend)

    def scratch(self, targets: Sequence[Shape]) -> dict[str, Spec]:
        summed = [shape for shape in targets if shape != self.whole]
        return {f"sums {i}": Tiling(self.whole, summed).sums(shape) for i, shape in enumerate(summed)}

    def loop(
        self,
        formula: Program,
        sources: Sequence[Access],
        targets: Sequence[Access],
        scratch: Mapping[str, Array],
    ) -> list[Call]:
        whole, tiling = self.whole, Tiling(self.whole, [target.shape for target in targets])
        ports, words, folds = [], list(tiling.digits), list[Any]()
        for i, (array, shape, add) in enumerate((*sources, *targets)):
            use = "read" if i < len(sources) else "sum" if shape != whole else "add" if add else "write"
            if use == "sum":
                sums = scratch[f"sums {len(folds)}"]
                folds.append(fold(first, sums[None], (), array, add))
                array = sums
            ports.append(Port(use, array.dtype.name, shape[-1] == whole[-1]))
            words += [array, *tiling.steps(shape, use == "sum")]
        sizes = tiling.tile[tiling.rows], tiling.tile[-1], whole[tiling.rows], whole[-1]
        kind = {"formula": formula, "ports": tuple(ports), "axes": len(whole), "rows_axis": tiling.rows}
        tasks, parts = prod(tiling.digits), threads() if prod(whole) >= PARALLEL_WORK else 1
        shares = [
            [_tiles(own.start, len(own), *sizes, *words, **kind)] for own in blocks(tasks, tasks, parts=parts)
        ]
        return [program(shares), *folds]


@twins.of(ops.Reduce, priority=1)
@twins.of(ops.Pooling, priority=1)
class OverPixels(Generated):
    """A sum or mean over a large image with its channels last, as in squeeze and excitation.

    Threads share its rows, as they did when they wrote it. The other twins would share the channels, and so
    fetch most of it from other cores.
    """

    name = "loop by rows"

    def stages(self) -> Sequence[Any]:
        (x,), reduce = self.inputs, self.op
        pixels = tuple(range(2, x.ndim))
        if isinstance(self.op, ops.Pooling):
            window = self.op.window(x.shape)
            if self.op.mode == "max" or any(
                (a.kernel, a.dilation, a.before, a.outputs) != (a.inputs, 1, 0, 1) for a in window
            ):
                raise Unsupported("it is no global average")
            reduce = ops.Reduce("mean", tuple(range(1, x.ndim - 1)), keepdims=True)
        if prod(x.shape[2:]) < 2 * SUMMED_ROWS or reduce.reduced(x.ndim) != pixels:
            raise Unsupported("it is not over many pixels")
        if x.shape[1] < LANES or not x.same_layout(x.channels_last()):
            raise Unsupported("vectors would not span channels")
        return ops.Sum(), reduce
