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
from lbref.backend import Call, Problem, Spec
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
#: The least rows that a tile adds up, so that there are far fewer sums than terms.
SUMMED_ROWS = 32


class Tiling:
    """Tiles are numbered by a digit for each axis of ``whole``, the last of which is contiguous."""

    def __init__(self, whole: Shape, targets: Sequence[Shape]) -> None:
        self.whole = whole
        summed = [any(shape[axis] < size for shape in targets) for axis, size in enumerate(whole[:-1])]
        self.rows = max(
            range(len(summed)), key=lambda axis: (summed[axis], min(whole[axis], SUMMED_ROWS), axis)
        )
        width = min(whole[-1], PIECE)
        height = max(TILE // width, SUMMED_ROWS if summed[self.rows] else 1)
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
        digits, left = [], start + task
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
        ports, words, folds = [], list(tiling.digits), []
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
