"""A matrix product that a loop can make in the middle of a scan, for any number of rows.

A step multiplies a few rows by the same weights as the last one, often in a microsecond or two, and the
number of rows falls as sequences end. A oneDNN matmul takes that long to start, and has its rows fixed.

The weights are cut into panels of four vectors of columns, so that the product reads them in one sweep. The
vectors go gate by gate through the first ``LANES`` units, then through the next: a thread that owns some
units owns a run of panels. A panel's last row is what each sum starts from, such as the bias.
"""

from typing import Any

import numpy as np

from lbref.backend import Call, Spec
from lbref.ops import Array

from ..jit import helper, loop
from ..simd import LANES, MASKS, load, store
from .instructions import multiply_add, prefetch, subroutine

WIDTH = 4 * LANES
#: The rows of a tile: its sums, a row of the panel and one factor must fit in the vector registers.
ROWS = 6 if MASKS else 3


def panels_for(matrix: Spec | Array, gates: int = 1) -> Spec:
    """The panels of a matrix of shape (gates * units, depth)."""
    columns, depth = matrix.shape
    vectors = gates * -(-columns // gates // LANES)
    return Spec((-(-vectors // 4), depth + 1, WIDTH), matrix.dtype)


def pack(panels: Array, matrix: Array, bias: Array | None = None, gates: int = 1) -> Call:
    """The call that makes ``multiply`` compute a @ matrix.T + bias."""
    start = np.zeros(len(matrix), matrix.dtype) if bias is None else bias
    return _pack.bind(4 * len(panels), panels, matrix, start, gates, work=panels.size)


@helper
def _column(vector: int, gates: int, units: int) -> tuple[int, int]:
    """Where a vector of a panel lies in a row of the product, and how many of its lanes exist."""
    unit = vector // gates * LANES
    return vector % gates * units + unit, min(max(units - unit, 0), LANES)


@loop
def _pack(start: int, stop: int, panels: Array, matrix: Array, bias: Array, gates: int) -> None:
    depth = matrix.shape[1]
    for vector in range(start, stop):
        column, count = _column(vector, gates, len(matrix) // gates)
        panel, lane = panels[vector // 4], vector % 4 * LANES
        store(panel, (depth, lane), load(bias, column, count), LANES)
        if matrix.strides[0] == matrix.itemsize:
            for k in range(depth):
                store(panel, (k, lane), load(matrix, (column, k), count), LANES)
            continue
        for first in range(0, depth, LANES):  # a transposition, in squares that stay in the cache
            last = min(first + LANES, depth)
            for i in range(LANES):
                for k in range(first, last):
                    panel[np.uint64(k), lane + i] = matrix[column + i, np.uint64(k)] if i < count else 0


@helper
def _row(panel: Array, k: int) -> Any:
    return (
        load(panel, (k, 0), LANES),
        load(panel, (k, LANES), LANES),
        load(panel, (k, 2 * LANES), LANES),
        load(panel, (k, 3 * LANES), LANES),
    )


@helper
def _grow(sums: Any, factor: Any, w: Any) -> Any:
    return (
        multiply_add(factor, w[0], sums[0]),
        multiply_add(factor, w[1], sums[1]),
        multiply_add(factor, w[2], sums[2]),
        multiply_add(factor, w[3], sums[3]),
    )


@helper
def _put(out: Array, row: int, sums: Any, columns: Any, add: bool) -> None:
    for v in range(4):
        column, count = columns[v]
        store(out, (row, column), load(out, (row, column), count if add else 0) + sums[v], count)


@helper
def _tile(
    rows: int, out: Array, a: Array, i: int, panel: Array, columns: Any, add: bool, ahead: Array
) -> None:
    """``rows`` is a constant wherever this is inlined, so the tests on it cost nothing."""
    depth = len(panel) - 1
    a0, a1, a2, a3, a4, a5 = a[i], a[i + 1], a[i + 2], a[i + 3], a[i + 4], a[i + 5]
    s0 = s1 = s2 = s3 = s4 = s5 = _row(panel, depth)
    line = i // ROWS % 4 * LANES  # four tiles between them fetch the whole of the next panel
    for k in range(depth):
        w = _row(panel, k)
        if rows > 2:
            prefetch(ahead, (k, line))
        s0 = _grow(s0, a0[k], w)
        s1 = _grow(s1, a1[k], w) if rows > 1 else s1
        s2 = _grow(s2, a2[k], w) if rows > 2 else s2
        s3 = _grow(s3, a3[k], w) if rows > 3 else s3
        s4 = _grow(s4, a4[k], w) if rows > 4 else s4
        s5 = _grow(s5, a5[k], w) if rows > 5 else s5
    sums = s0, s1, s2, s3, s4, s5
    for row in range(rows):
        _put(out, i + row, sums[row], columns, add)


@subroutine
def multiply(out: Array, a: Array, panels: Array, gates: int, owned: Any, add: bool, step: int) -> None:
    """out = a @ matrix.T + bias, or += if ``add``, in the columns of the ``owned`` units of every gate.

    ``owned`` is (start, stop), cut at multiples of WIDTH. ``a`` may be wider than the matrix. An odd ``step``
    takes the panels last first: those that the previous step ended with are the ones still in the cache.
    """
    units, rows, flip = out.shape[1] // gates, len(out), step % 2 == 1
    first, last = owned[0] // WIDTH * gates, (-(-owned[1] // LANES) * gates + 3) // 4
    for turn in range(first, last if owned[0] < owned[1] else first):
        p = first + last - 1 - turn if flip else turn
        panel, ahead = panels[p], panels[max(p - 1, first) if flip else min(p + 1, last - 1)]
        columns = (
            _column(4 * p, gates, units),
            _column(4 * p + 1, gates, units),
            _column(4 * p + 2, gates, units),
            _column(4 * p + 3, gates, units),
        )
        i = 0
        while rows - i >= ROWS:
            _tile(ROWS, out, a, i, panel, columns, add, ahead)
            i += ROWS
        if ROWS > 4 and rows - i >= 4:
            _tile(4, out, a, i, panel, columns, add, ahead)
            i += 4
        if rows - i >= 2:
            _tile(2, out, a, i, panel, columns, add, ahead)
            i += 2
        if rows > i:
            _tile(1, out, a, i, panel, columns, add, ahead)
