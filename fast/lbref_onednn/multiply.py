"""The matrix product under the convolution algorithms: a tile of sums that stays in the vector registers.

    out[i, :] = sum over k of left[i, k] * right[k, :]

For each k, a tile loads a few vectors of ``right``, and multiplies them by one entry from each of its rows of
``left``. Entry (i, k) lies at ``rows[i] + depth[k]``, two tables of offsets. So ``left`` can be a matrix, its
transpose, or the unfolded input of a convolution, which is never copied out.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from lbref.ops import Array

from .passes import BARE, Epilogue
from .simd import LANES, MASKS
from .unrolled import Floats, Int, Step, Sum, Table, Vector, routine, span

#: For each width of a tile in vectors, its rows. The sums, the vectors and one factor fill the registers.
TILE_ROWS = {1: 8, 2: 8, 3: 8, 4: 6} if MASKS else {1: 8, 2: 6}
PANEL = max(TILE_ROWS) * LANES


class Matrices(NamedTuple):
    """Entry (b, i, j) is ``start[b * step + rows[i] + columns[j]]``, counted in memory from ``start``."""

    start: Array
    rows: Array
    columns: Array
    step: int = 0

    @classmethod
    def of(cls, array: Any) -> "Matrices":
        """From a 3-d array."""
        if isinstance(array, Matrices):
            return array
        step, down, across = (stride // array.itemsize for stride in array.strides)
        return cls(array, _multiples(down, array.shape[1]), _multiples(across, array.shape[2]), step)


@functools.lru_cache(1024)
def _multiples(step: int, count: int) -> Array:
    return step * np.arange(count, dtype=np.int64)


def multiply(
    out: Array | Matrices,
    left: Array | Matrices,
    right: Array,
    bias: Array | None = None,
    addend: Array | None = None,
    relu: bool = False,
) -> list[Step]:
    """The steps for ``out[b] = relu(left[b] @ right[b] + bias + addend[b])``, for each b in turn.

    The columns of ``out`` and ``right`` are adjacent in memory. ``addend`` lies like ``out``, and may be it.
    ``bias`` lies like a row of ``out``.
    """
    out, left = Matrices.of(out), Matrices.of(left)
    batches, depth, columns = right.shape
    epilogue = Epilogue(bias is not None, addend is not None, relu)
    whole, rest = divmod(columns, PANEL)
    return [
        _multiply(
            *(out.start, out.rows, out.step, addend, bias),
            *(left.start, left.rows, left.columns, left.step),
            *(right, right.strides[1] // 4, right.strides[0] // 4),
            *(batches, len(left.rows), depth, first, panels),
            width=width,
            epilogue=epilogue,
        )
        for first, panels, width in [(0, whole, PANEL), (whole * PANEL, 1, rest)]
        if panels and width
    ]


@routine
def _multiply(
    out: Floats,
    out_rows: Table,
    out_step: Int,
    addend: Floats,
    bias: Floats,
    left: Floats,
    left_rows: Table,
    left_depth: Table,
    left_step: Int,
    right: Floats,
    right_row: Int,
    right_step: Int,
    batches: Int,
    rows: Int,
    depth: Int,
    first: Int,
    panels: Int,
    *,
    width: int,
    epilogue: Epilogue = BARE,
) -> None:
    vectors = [(lane, width - lane) for lane in range(0, width, LANES)]

    def tile(b: Int, top: Int, height: int, column: Int) -> None:
        start = [
            (bias + (b * out_step + column) + lane).load(n) if epilogue.bias else Vector.zero()
            for lane, n in vectors
        ]
        sums = [[Sum(value) for value in start] for _ in range(height)]
        factors = [left + (b * left_step + left_rows[top + i]) for i in range(height)]
        panel = right + (b * right_step + column)
        for k in span(depth):
            weights = [(panel + k * right_row + lane).load(n) for lane, n in vectors]
            offset = left_depth[k]
            for row, factor in zip(sums, factors):
                value = (factor + offset).broadcast()
                for total, weight in zip(row, weights):
                    total.add(value * weight)
        for i, row in enumerate(sums):
            place = b * out_step + out_rows[top + i] + column
            for total, (lane, n) in zip(row, vectors):
                value = total.total + (addend + place + lane).load(n) if epilogue.add else total.total
                (out + place + lane).store(value.relu() if epilogue.relu else value, n)

    tallest = TILE_ROWS[len(vectors)]
    for b in span(batches):
        for panel in span(panels):
            done = rows * 0
            for height in (tallest, *[h for h in (4, 2, 1) if h < tallest]):
                tiles = (rows - done) // height
                for t in span(tiles):
                    tile(b, done + t * height, height, first + panel * width)
                done += tiles * height
