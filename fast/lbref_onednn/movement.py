"""Copies between views whose entries lie in the same order, as in a slice, a concatenation or a halo."""

from math import prod

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lbref.backend import Call
from lbref.ops import Array

from .jit import loop
from .simd import LANES, load, put

PIECE = 4096  # entries of a run in one task


@loop
def copy_runs(start: int, stop: int, target: Array, source: Array, adding: bool) -> None:
    _, rows, length = target.shape
    pieces = (length + PIECE - 1) // PIECE
    block, row, first = start // pieces // rows, start // pieces % rows, start % pieces * PIECE
    for _ in range(start, stop):
        for c in range(first, min(first + PIECE, length), LANES):
            put(target, (block, row, c), load(source, (block, row, c), length - c), length - c, adding)
        first += PIECE  # counting on is cheaper than dividing again, when the runs are short
        if first >= length:
            first, row = 0, row + 1
        if row == rows:
            row, block = 0, block + 1


def copy_in_runs(target: Array, source: Array, adding: bool = False) -> Call | None:
    """The call, if both are float32 and can be seen as (blocks, rows, a run of a vector or more)."""
    if target.shape != source.shape or any(
        a.dtype != np.float32 or not a.flags.aligned for a in (target, source)
    ):
        return None
    if target.flags.c_contiguous and source.flags.c_contiguous and target.size >= LANES:
        runs = target.reshape(1, 1, -1), source.reshape(1, 1, -1)
        return copy_runs.bind(-(-target.size // PIECE), *runs, adding, work=target.size)
    axes = [(1, 4, 4)]  # each is (size, target's stride, source's stride), from the innermost
    for axis in sorted(zip(target.shape, target.strides, source.strides), key=lambda axis: axis[1]):
        size, to, of = axes[-1]
        if axis[1:] == (size * to, size * of):
            axes[-1] = size * axis[0], to, of
        elif axis[0] != 1:
            axes.append(axis)
    if len(axes) > 3 or axes[0][0] < LANES:
        return None
    shape, *strides = zip(*reversed([*axes, (1, 0, 0), (1, 0, 0)][:3]))
    views = [as_strided(array, shape, own) for array, own in zip((target, source), strides)]
    return copy_runs.bind(prod(shape[:2]) * -(-shape[2] // PIECE), *views, adding, work=target.size)
