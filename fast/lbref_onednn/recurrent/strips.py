"""A matrix product that a loop can make in the middle of a scan, for any number of rows.

A step multiplies a few rows by the same weights as the last one, often in a microsecond or two, and the
number of rows falls as sequences end. A oneDNN matmul takes that long to start, and has its rows fixed.

The weights are cut into strips, each one vector of columns wide and contiguous from top to bottom. A strip's
last vector is what its sums start from, such as the bias. Each gate is padded with zeros to whole vectors.
"""

from typing import Any

import numpy as np

from lbref.backend import Call, Spec
from lbref.ops import Array, Shape

from ..jit import helper, loop
from ..simd import LANES, call_c, load, store
from ..unrolled import Floats, Int, Sum, Vector, routine, span
from .instructions import add_products, add_words, address_of

#: A tile's sums, a vector of each of its strips and one factor fill the 32 or 16 vector registers.
ROWS, COLUMNS = 6, 4 if LANES == 16 else 2
#: How many strips a tile of so many rows spans. It takes eight sums to keep the multipliers busy.
SPANS = {1: 8, 2: 4} | dict.fromkeys(range(3, ROWS + 1), COLUMNS)
#: So much of a factor stays in the cache while all the strips go by.
BLOCK_ROWS, BLOCK_DEPTH = 16 * ROWS, 512


def padded(units: int) -> int:
    return -(-units // LANES) * LANES


def strips_for(shape: Shape, dtype: Any = np.float32) -> Spec:
    """The strips of a matrix with axes (gate, unit) for its columns, then (gate, unit) for its depth."""
    gates, units, parts, depth = shape
    return Spec((gates * padded(units) // LANES, ((parts - 1) * padded(depth) + depth + 1) * LANES), dtype)


def pack(strips: Array, matrix: Array, bias: Array | None = None) -> Call:
    """The call that fills ``strips`` from such a matrix, and a bias with one entry per column."""
    start = np.zeros(matrix.shape[:2], matrix.dtype) if bias is None else bias.reshape(matrix.shape[:2])
    return _pack.bind(len(strips), strips.reshape(len(strips), -1, LANES), matrix, start, work=strips.size)


@loop
def _pack(start: int, stop: int, strips: Array, matrix: Array, bias: Array) -> None:
    gates, units, _, depth = matrix.shape
    per_gate, length = len(strips) // gates, strips.shape[1] - 1
    for top in range(0, length, 64):  # in blocks, of which both the source and the target stay in the cache
        for s in range(start, stop):
            gate, unit, strip = s // per_gate, s % per_gate * LANES, strips[s]
            store(strip, (length, 0), load(bias, (gate, unit), units - unit), LANES)
            part, k = divmod(top, -(-depth // LANES) * LANES)
            for row in range(top, min(top + 64, length)):
                count = min(units - unit, LANES) if k < depth else 0
                if matrix.strides[1] == matrix.itemsize or count == 0:
                    store(strip, (row, 0), load(matrix, (gate, unit, part, k), count), LANES)
                else:
                    for lane in range(LANES):
                        strip[row, lane] = matrix[gate, unit + lane, part, k] if lane < count else 0
                part, k = (part + 1, 0) if k + 1 >= depth and (k + 1) % LANES == 0 else (part, k + 1)


def multiplier(dtype: Any) -> int:
    """What a loop needs in order to ``multiply`` by strips of float32, or of integers packed into int32."""
    return _multiply(integers=dtype == np.int32).address


@helper
def multiply(
    by: int, out: Array, a: Array, rows: int, strips: Array, owned: range, add: bool, step: int
) -> None:
    """out[:rows] = a[:rows] @ matrix.T + bias, or += if ``add``, for the vectors ``owned`` of every gate.

    An odd ``step`` takes the strips last first: the previous step ended with those, so they are in the cache.
    """
    units, gates = out.shape[-1], len(strips) // out.shape[-1]
    if len(owned) == units:  # the gates are neighbours, so a tile can span two
        owned, gates = range(len(strips)), 1
    factors = (
        np.int64(a.ctypes.data),
        a.strides[0] // 4,
        rows,
        np.int64(strips.ctypes.data),
        strips.shape[1] - 1,
    )
    for turn in range(gates):
        first = units * (gates - 1 - turn if step % 2 else turn) + owned.start
        task = (
            np.int64(out.ctypes.data),
            out.strides[0] // 4,
            *factors,
            first,
            len(owned),
            np.int64(add),
            step % 2,
        )
        call_c(by, (address_of(task),))


def _least(a: Int, b: Int | int) -> Int:
    return a.unless(Int(a.like(b)) < a, b)


@routine
def _multiply(
    out: Floats,
    out_row: Int,
    a: Floats,
    a_row: Int,
    rows: Int,
    strips: Floats,
    depth: Int,
    first: Int,
    count: Int,
    add: Int,
    backwards: Int,
    *,
    integers: bool,
) -> None:
    def weights(strip: Int, k: Int) -> Floats:
        return strips + strip * (depth + 1) * LANES + k * LANES

    def tile(top: Int, height: int, strip: Int, ahead: Int, start: Int) -> None:
        """One block of the depth, for sums that stay in the registers. The last strip may be done twice."""
        columns = [_least(strip + c, first + count - 1) for c in range(SPANS[height])]
        biases = [Vector.zero().unless(start < 1, weights(c, depth).load()) for c in columns]
        sums = [[Sum(bias) for bias in biases] for _ in range(height)]
        targets = [out + (top + r) * out_row + c * LANES for r in range(height) for c in columns]
        factors, sources = (
            [a + (top + r) * a_row + start for r in range(height)],
            [weights(c, start) for c in columns],
        )
        for target in targets:
            target.prefetch()
        for k in span(_least(depth - start, BLOCK_DEPTH)):
            ws = [(source + k * LANES).load() for source in sources]
            if height > 2:
                (weights(ahead, start) + k * LANES).prefetch()
            for row, factor in zip(sums, factors):
                x = (factor + k).broadcast()
                for total, w in zip(row, ws):
                    total.total = add_products(total.total, x, w) if integers else total.total + x * w
        totals = [total for row in sums for total in row]
        for _ in span(_least(add + start, 1)):
            for target, total in zip(targets, totals):
                total.total = (
                    add_words(total.total, target.load()) if integers else total.total + target.load()
                )
        for target, total in zip(targets, totals):
            target.store(total.total)

    for block in span((rows + (BLOCK_ROWS - 1)) // BLOCK_ROWS):
        size = _least(rows - block * BLOCK_ROWS, BLOCK_ROWS)
        # The rows are dealt out to the tiles in turn: 7 are 4 + 3, since a tile of 1 would be slow.
        tiles = (size + (ROWS - 1)) // ROWS
        taller_than = [_least(size - _least(size, tiles * height), tiles) for height in range(ROWS + 1)]
        width = (size * 0 + COLUMNS).unless(size < 3, SPANS[2]).unless(size < 2, SPANS[1])
        groups = (count + width - 1) // width
        for part in span((depth + (BLOCK_DEPTH - 1)) // BLOCK_DEPTH):
            for group in span(groups):
                strip = first + width * (groups - 1 - group).unless(backwards < 1, group)
                following, top = (strip - width).unless(backwards < 1, strip + width), block * BLOCK_ROWS
                for height in range(ROWS, 0, -1):
                    number = taller_than[height - 1] - taller_than[height]
                    for t in span(number):
                        tile(top + t * height, height, strip, following + t % COLUMNS, part * BLOCK_DEPTH)
                    top += number * height
