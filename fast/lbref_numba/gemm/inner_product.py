"""The macrokernel for a product with too few columns to fill a vector, whose vectors run along k instead.

Each entry of a tile gets a vector of partial sums, whose lanes are added up at the end.
"""

import functools

from lbref.ops import Array

from ..jit import LANES, REGISTERS
from ..jit.unrolled import Floats, Int, Step, Sum, Table, Vector, routine, span
from ..memory import scatter_tables
from .macrokernel import Activation, Epilogue
from .microkernel import LEAST_SUMS, microkernel
from .partition import blocks

#: The most columns of a tile.
COLUMNS = REGISTERS // 5


def inner_products(
    c: Array, a: Array, b: Array, bias: Array | None, addend: Array | None, activation: Activation
) -> list[Step]:
    """The steps for ``multiply``, but with a transposed B, and the last axis of the depth contiguous in A.

    c: (batch, *rows, columns).  a: (batch, *rows, *depth).  b: (batch, columns, depth).
    """
    (c_rows, _), (a_rows, a_runs) = (scatter_tables(array[0], c.ndim - 2) for array in (c, a[..., 0]))
    return [
        _inner_products(
            *(c, c_rows, c.strides[0] // 4, addend, bias),
            *(a, a_rows, a_runs, a.strides[0] // 4),
            *(b, b.strides[1] // 4, b.strides[0] // 4),
            *(len(c), len(c_rows), len(a_runs), a.shape[-1] // LANES, columns.start),
            width=len(columns),
            rest=a.shape[-1] % LANES,
            epilogue=Epilogue(bias is not None, addend is not None, activation),
        )
        for columns in blocks(c.shape[-1], COLUMNS)
    ]


def _lane_sums(vectors: list[Vector]) -> Vector:
    """Lane j is the sum of vector j. Each round adds pairs of lanes, and interleaves pairs of vectors."""
    for bit in (1 << level for level in range(LANES.bit_length() - 1)):
        own, other = ([(j ^ flip) + LANES * (j & bit > 0) for j in range(LANES)] for flip in (0, bit))
        pairs = [(vectors[i], vectors[min(i + 1, len(vectors) - 1)]) for i in range(0, len(vectors), 2)]
        vectors = [even.mix(odd, own) + even.mix(odd, other) for even, odd in pairs]
    return vectors[0]


@routine
def _inner_products(
    c: Floats,
    c_rows: Table,
    c_batch_stride: Int,
    addend: Floats,
    bias: Floats,
    a: Floats,
    a_rows: Table,
    a_runs: Table,
    a_batch_stride: Int,
    b: Floats,
    b_row_stride: Int,
    b_batch_stride: Int,
    batch: Int,
    rows: Int,
    runs: Int,
    vectors: Int,
    first_column: Int,
    *,
    width: int,
    rest: int,
    epilogue: Epilogue,
) -> None:
    """The depth is ``runs`` contiguous runs, each of so many whole ``vectors`` and a rest."""
    run, tallest = vectors * LANES + rest, min((REGISTERS - 1) // width - 1, LEAST_SUMS)

    def tile(n: Int, top: Int, height: int) -> None:
        sums = [[Sum(Vector.zero()) for _ in range(width)] for _ in range(height)]
        lines = [a + (n * a_batch_stride + a_rows[top + i]) for i in range(height)]
        columns = [b + (n * b_batch_stride + (first_column + j) * b_row_stride) for j in range(width)]

        def add(start: Int, count: int) -> None:
            entry_of_a = functools.cache(lambda i, k: (lines[i] + (a_runs[k] + start)).load(count))
            microkernel(
                sums,
                runs,
                lambda i, _, k: entry_of_a(i, k),
                lambda k: [(column + (k * run + start)).load(count) for column in columns],
            )

        for v in span(vectors):
            add(v * LANES, LANES)
        if rest:
            add(vectors * LANES, rest)
        corner = n * c_batch_stride + first_column
        for i, row in enumerate(sums):
            place, value = corner + c_rows[top + i], _lane_sums([total.total for total in row])
            if epilogue.bias:
                value += (bias + corner).load(width)
            if epilogue.add:
                value += (addend + place).load(width)
            (c + place).store(epilogue.activated(value), width)

    for n in span(batch):
        for t in span(rows // tallest):
            tile(n, t * tallest, tallest)
        for t in span(rows % tallest):
            tile(n, rows - 1 - t, 1)
