"""The right-hand factor of a product, cut into strips: one vector of columns wide, contiguous top to bottom.

A strip's last vector is what its sums start from, such as the bias. Each gate is padded to whole vectors.
"""

from typing import Any

import numpy as np

from lbref.backend import Call, Spec
from lbref.ops import Array, Shape

from ..jit import helper, loop
from ..simd import LANES, call_c, load, store
from .instructions import address_of
from .product import product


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


def multiplier(dtype: Any, transposed: bool = False) -> int:
    """What a loop needs in order to multiply by strips of float32, or of integers packed into int32."""
    return product(integers=dtype == np.int32, transposed=transposed).address


@helper
def located(array: Array) -> tuple[int, int]:
    """An array's address, and its stride from row to row in words of 4 bytes."""
    return np.int64(array.ctypes.data), array.strides[0] // 4  # type: ignore[return-value]


@helper
def apply(by: int, out: Array, a: Array, strips: Array, first: int, count: int, add: bool, flip: int) -> None:
    """``product`` for all rows of ``out`` and the whole depth of the strips, whose entries are vectors."""
    factors = *located(out), *located(a), len(out), located(strips)[0], strips.shape[1], strips.shape[1] - 1
    call_c(by, (address_of((*factors, first, count, np.int64(add), flip)),))
