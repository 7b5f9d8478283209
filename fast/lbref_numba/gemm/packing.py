"""The one packed format: micro-panels, each a few columns wide and contiguous from top to bottom.

    panels[p, k, j] = matrix[k, p * width + j]

That is B in the order that the microkernel reads it. A is packed as its transpose, with a width of MR.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from lbref.ops import Array

from ..jit import LANES
from ..jit.unrolled import Floats, Int, Step, Table, Vector, routine, span
from ..memory import LINE, scatter_tables
from .partition import runs


def pack(panels: Array, matrix: Array) -> Iterator[Step]:
    """Fill ``panels`` from a matrix (*depth, columns), one of whose last two axes is contiguous."""
    (*outer, depth, columns), width = matrix.shape, panels.shape[2]
    if columns == 1 or matrix.strides[-1] == 4:
        yield from pack_rows(panels, matrix, scatter_tables(matrix, matrix.ndim - 1)[0], columns)
        return
    for (i, index), (first, count, size), (top, squares, rows) in itertools.product(
        enumerate(np.ndindex(*outer)), runs(columns, width), runs(depth, LANES)
    ):
        target = panels[first:, i * depth + top * LANES :]
        source = matrix[index][top * LANES :, first * width :]
        sizes = panels.strides[0] // 4, count, matrix.strides[-1] // 4, squares
        yield _pack_columns(target, source, *sizes, width=width, size=size, rows=rows)


def pack_rows(panels: Array, array: Array, rows: Array, columns: int, start: int = 0) -> Iterator[Step]:
    """The same for a matrix whose row k begins ``start + rows[k]`` entries into ``array``.

    Unless the width is in whole vectors, each panel needs room for a vector after its last row.
    """
    width, pitch = panels.shape[2], panels.strides[0] // 4
    for first, count, size in runs(columns, width):
        where = array, start + first * width, rows, len(rows)
        yield _pack_rows(panels[first:], pitch, count, *where, width=width, size=size)


def as_panels(matrix: Array, width: int) -> Array:
    """A view of a matrix with contiguous rows that is indexed like its panels. The last may overhang."""
    shape = -(-matrix.shape[1] // width), len(matrix), width
    return np.lib.stride_tricks.as_strided(matrix, shape, (4 * width, *matrix.strides))


def transposed(vectors: list[Vector]) -> list[Vector]:
    """Each round exchanges one bit of the vectors' numbers with the same bit of the lanes' numbers."""
    square, bit = vectors + [Vector.zero()] * (LANES - len(vectors)), LANES
    while bit := bit // 2:
        lanes = [[j & ~bit | low | LANES * (j & bit > 0) for j in range(LANES)] for low in (0, bit)]
        square = [square[i & ~bit].mix(square[i | bit], lanes[i & bit > 0]) for i in range(LANES)]
    return square


@routine
def _pack_rows(
    target: Floats,
    pitch: Int,
    panels: Int,
    source: Floats,
    start: Int,
    rows: Table,
    depth: Int,
    *,
    width: int,
    size: int,
) -> None:
    """Panel by panel, unless several of them share each cache line of the source."""
    together, apart = (panels, 1) if width < LINE else (1, panels)
    for first in span(apart):
        for k in span(depth):
            row, later = (source + start + rows[i] for i in (k, (k + 8).at_most(depth - 1)))
            for p in (first + other for other in span(together)):
                for lane in range(0, size, LANES):
                    (later + p * width + lane).prefetch()
                    (target + p * pitch + k * width + lane).store((row + p * width + lane).load(size - lane))


@routine
def _pack_columns(
    target: Floats,
    source: Floats,
    pitch: Int,
    panels: Int,
    column_step: Int,
    squares: Int,
    *,
    width: int,
    size: int,
    rows: int,
) -> None:
    for p in span(panels):
        for lane in range(0, size, LANES):
            columns = [source + (p * width + j) * column_step for j in range(lane, min(lane + LANES, size))]
            for k in span(squares):
                square = [(column + k * LANES).load(rows) for column in columns]
                for column in columns:
                    (column + k * LANES + LANES * column_step).prefetch()
                for i, row in enumerate(transposed(square)[:rows]):
                    (target + p * pitch + (k * LANES + i) * width + lane).store(row)
