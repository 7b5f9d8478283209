"""A matrix product that a loop can make in the middle of a scan, for any number of rows.

A step multiplies a few rows by the same weights as the last one, often in a microsecond or two, and the
number of rows falls as sequences end. A oneDNN matmul takes that long to start, and has its rows fixed.

The weights are cut into strips, each one vector of columns wide and contiguous from top to bottom. A strip's
last vector is what its sums start from, such as the bias. Each gate is padded with zeros to whole vectors.
"""

from typing import Any

import numpy as np
from numba.extending import register_jitable

from lbref.backend import Call, Spec
from lbref.ops import Array, Shape

from ..jit import helper, loop
from ..simd import LANES, load, store
from .instructions import COLUMNS, ROWS, SPANS, tile

#: So much of a factor stays in the cache while all the strips go by.
BLOCK_TILES, BLOCK_DEPTH = 16, 512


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
    gates, units, parts, depth = matrix.shape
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


@helper
def multiply(out: Array, a: Array, rows: int, strips: Array, owned: Any, add: bool, step: int = 0) -> None:
    """out[:rows] = a[:rows] @ matrix.T + bias, or += if ``add``, for the vectors ``owned`` of every gate.

    An odd ``step`` takes the strips last first: those that the previous step ended with are still in the cache.
    """
    target, source = (np.int64(out.ctypes.data), out.strides[0]), (np.int64(a.ctypes.data), a.strides[0])
    units, gates = out.shape[-1], len(strips) // out.shape[-1]
    if len(owned) == units:
        _multiply(target, source, rows, strips, 0, len(strips), add, step % 2 == 1)
    else:
        for turn in range(gates):
            first = units * (gates - 1 - turn if step % 2 else turn)
            _multiply(
                target, source, rows, strips, first + owned.start, first + owned.stop, add, step % 2 == 1
            )


@register_jitable(error_model="numpy", _nrt=False)
def _multiply(
    out: Any, a: Any, rows: int, strips: Array, first: int, last: int, add: bool, flip: bool
) -> None:
    depth, width = strips.shape[1] - 1, SPANS[max(min(rows, ROWS), 1)]
    tiles, groups = (rows + ROWS - 1) // ROWS, (last - first + width - 1) // width
    height, taller = divmod(rows, max(tiles, 1))  # 7 rows are 4 + 3, since a tile of 1 would be slow
    for block in range(0, tiles, BLOCK_TILES):
        for k in range(0, depth, BLOCK_DEPTH):
            for group in range(groups):
                strip = first + width * (groups - 1 - group if flip else group)
                for t in range(block, min(block + BLOCK_TILES, tiles)):
                    row, size = t * height + min(t, taller), height + (t < taller)
                    ahead = strip + (-width if flip else width) + t % COLUMNS
                    here = (out[0] + row * out[1], out[1]), (a[0] + row * a[1], a[1])
                    depths = k, min(k + BLOCK_DEPTH, depth)
                    tile(size, here[0], here[1], strips, (strip, last - 1, ahead), depths, add or k > 0)
