"""The two loops around the microkernel, for operands that are in the cache, and what follows each tile."""

import itertools
from math import ceil
from typing import NamedTuple

from lbref.ops import Array
from lbref.ops.tracing import Program

from ..jit import LANES
from ..jit.functions import evaluate
from ..jit.unrolled import Floats, Int, Step, Sum, Table, Vector, routine, span
from ..memory import LINE, scatter_tables
from .microkernel import microkernel, row_tiles, tallest, tile_width
from .partition import runs
from .prefetch import Prefetcher

#: Any formula of one input, traced.
Activation = Program | None


class Epilogue(NamedTuple):
    """Which steps of ``activation(product + bias + addend)`` to take while the product is in registers."""

    bias: bool = False
    add: bool = False
    activation: Activation = None

    def activated(self, value: Vector) -> Vector:
        if self.activation is None:
            return value
        return evaluate(self.activation, [value] * len(self.activation.variables))[0]


NO_EPILOGUE = Epilogue()


def multiply(
    c: Array,
    a: Array,
    b: Array,
    bias: Array | None = None,
    addend: Array | None = None,
    activation: Activation = None,
    depthwise: bool = False,
    prefetch: int = 0,
) -> list[Step]:
    """The steps for ``c[n] = activation(a[n] @ b[n] + bias[n] + addend[n])`` for each n, with nothing packed.

    c: (batch, *rows, columns).  a: (batch, *rows, *depth).  b: (batch, depth, columns).
    Columns are contiguous. ``addend`` has the strides of ``c``, and ``bias`` those of its first row.
    With ``depthwise``, each column has its own A: that of column j starts j entries further on.
    ``prefetch`` is the distance from each row of B to one that will be needed later.
    """
    batch, depth, columns = b.shape
    (c_rows, _), (a_rows, a_columns) = (scatter_tables(array[0], c.ndim - 2) for array in (c, a))
    width = tile_width(len(c_rows))
    return [
        macrokernel(
            *(c, c_rows, c.strides[0] // 4, addend, bias),
            *(a, a_rows, a_columns, a.strides[0] // 4),
            *(b, b.strides[1] // 4, b.strides[0] // 4, prefetch),
            *(batch, len(c_rows), depth, first * width, panels),
            width=size,
            epilogue=Epilogue(bias is not None, addend is not None, activation),
            depthwise=depthwise,
            prefetches=prefetch and lines_for(len(c_rows), size),
        )
        for first, panels, size in runs(columns, width)
    ]


def lines_for(rows: int, width: int) -> int:
    """How many cache lines of each row of B a tile prefetches, so that between them the tiles ask for all."""
    return ceil(ceil(width / LINE) / max(rows // tallest(ceil(width / LANES)), 1))


@routine
def macrokernel(
    c: Floats,
    c_rows: Table,
    c_batch_stride: Int,
    addend: Floats,
    bias: Floats,
    a: Floats,
    a_rows: Table,
    a_columns: Table,
    a_batch_stride: Int,
    b: Floats,
    b_row_stride: Int,
    b_batch_stride: Int,
    prefetch: Int,
    batch: Int,
    rows: Int,
    depth: Int,
    first_column: Int,
    panels: Int,
    *ahead: Table,
    width: int,
    epilogue: Epilogue,
    depthwise: bool,
    prefetches: int,
    looks_ahead: bool = False,
) -> None:
    """``multiply``, for ``panels`` runs of ``width`` columns. Each stays in the cache as A goes by.

    If it ``looks_ahead``, the whole tiles make the ``requests`` in ``ahead`` as they go.
    """
    vectors = [(lane, width - lane) for lane in range(0, width, LANES)]

    prefetcher = Prefetcher(*ahead) if looks_ahead else None

    def load(start: Floats) -> list[Vector]:
        return [(start + lane).load(count) for lane, count in vectors]

    def tile(n: Int, top: Int, height: int, column: Int) -> None:
        corner, panel = n * c_batch_stride + column, b + (n * b_batch_stride + column)
        lines = [a + (n * a_batch_stride + a_rows[top + i] + column * int(depthwise)) for i in range(height)]
        places = [corner + c_rows[top + i] for i in range(height)]
        for place, lane in itertools.product(places, range(0, width, LINE)):
            (c + place + lane).prefetch()
            if epilogue.add:
                (addend + place + lane).prefetch()
        first_line = top // tallest(len(vectors)) * prefetches
        prefetched = [(first_line + i) % -(-width // LINE) * LINE for i in range(prefetches)]

        def entry_of_a(i: int, j: int, k: Int) -> Vector:
            entry, (lane, count) = lines[i] + a_columns[k], vectors[j]
            return (entry + lane).load(count) if depthwise else entry.broadcast()

        def row_of_b(k: Int) -> list[Vector]:
            if prefetcher and height == tallest(len(vectors)):
                prefetcher.step()
            for lane in prefetched:
                (panel + k * b_row_stride + prefetch + lane).prefetch()
            return load(panel + k * b_row_stride)

        start = load(bias + corner) if epilogue.bias else [Vector.zero()] * len(vectors)
        sums = [[Sum(value) for value in start] for _ in range(height)]
        microkernel(sums, depth, entry_of_a, row_of_b)
        # All loads come first. A CPU holds a load back behind a store that is a multiple of 4 KiB away.
        results = [
            (place + lane, count, total)
            for place, row in zip(places, sums)
            for (lane, count), total in zip(vectors, row)
        ]
        for entry, count, total in results if epilogue.add else ():
            total.add((addend + entry).load(count))
        for entry, count, total in results:
            (c + entry).store(epilogue.activated(total.total), count)

    for n in span(batch):
        for panel in span(panels):
            for top, height in row_tiles(rows, len(vectors)):
                tile(n, top, height, first_column + panel * width)
