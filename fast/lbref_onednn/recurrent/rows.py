"""A batch of sequences as one matrix, with a row for each step that exists and none for padding.

The samples are ranked longest first, so those still running at any step are the first few. With lengths 2, 3
and 1 the rows are  b0 a0 c0 | b1 a1 | b2,  or in reverse  b2 a1 c0 | b1 a0 | b0.  A scan that walks these
rows from first to last need know nothing of lengths or directions.
"""

import ctypes
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from lbref.backend import Call, Spec
from lbref.ops import Array

from .. import native
from ..jit import loop
from ..simd import LANES, load, store, vector
from .panels import ROWS, WIDTH, multiply

#: So many rows of a factor stay in the cache while all the panels go by.
BLOCK = 16 * ROWS


class Rows:
    """The calls that work on such matrices. How many rows are in use is known only when they run."""

    def __init__(self, arrays: Mapping[str, Array]) -> None:
        #: The sample of each rank, and how many rows the ranks before it have in all.
        self.samples, self.work = arrays["samples"], arrays["work"]
        #: The first row of each step, and each row's place in a flattened (N, T) array.
        self.starts, self.places = arrays["starts"], arrays["places"]
        self.count = self.starts[-1:]

    @staticmethod
    def specs(batch: int, steps: int) -> dict[str, Spec]:
        sizes = {"samples": batch, "work": batch + 1, "starts": steps + 1, "places": batch * steps}
        return {name: Spec((size,), np.int64) for name, size in sizes.items()}

    def arrange(self, lengths: Array | None, reverse: bool) -> Call:
        if lengths is None:
            lengths = np.full(len(self.samples), len(self.starts) - 1)
        return _arrange.bind(1, lengths, reverse, self.samples, self.work, self.starts, self.places)

    def gather(self, rows: Array, tensor: Array) -> Call:
        """Copy a sequence (N, T, C) into rows, or a state (N, C) into the order of the ranks."""
        return self._move(rows, tensor, False, False)

    def scatter(self, tensor: Array, rows: Array, add: bool = False) -> Call:
        """The inverse of ``gather``. It leaves padding alone."""
        return self._move(rows, tensor, True, add)

    def _move(self, rows: Array, tensor: Array, outwards: bool, add: bool) -> Call:
        flat = tensor.reshape(-1, tensor.shape[-1])
        index, count = (
            (self.places, self.count) if tensor.ndim == 3 else (self.samples, np.array([len(flat)]))
        )
        return _move.bind(len(flat), rows, flat, index, count, outwards, add, work=tensor.size)

    def product(self, out: Array, a: Array, panels: Array, gates: int = 1) -> Call:
        """out = a @ matrix.T + bias."""
        tasks = -(-len(out) // BLOCK) * -(-out.shape[1] // gates // WIDTH)
        work = (len(out) + ROWS) * panels.size // 32
        return _product.bind(tasks, out, a, panels, gates, self.count, work=work)

    def outer(self, out: Array, a: Array, b: Array, add: bool) -> Call:
        """out = a.T @ b, the gradient of a matrix, by oneDNN's sgemm: it takes its sizes call by call."""
        count = ctypes.c_int64.from_buffer(self.count)
        operands = [x for m in (a, b) for x in (m.ctypes, m.strides[0] // m.itemsize)]
        arguments = b"T", b"N", *out.shape, count, 1.0, *operands, 1.0, out.ctypes, out.shape[1]
        overwrite = (*arguments[:-3], 0.0, *arguments[-2:])

        def run() -> None:
            if count.value:
                native.library().dnnl_sgemm(*(arguments if add else overwrite))
            elif not add:
                out.fill(0)

        return run

    def total(self, out: Array, a: Array) -> Call:
        """out = the sums of the columns of ``a``, the gradient of a bias."""
        return _total.bind(-(-len(out) // LANES), out, a, self.count, work=len(a) * len(out))


@loop
def _arrange(
    _: int, __: int, lengths: Array, reverse: bool, samples: Array, work: Array, starts: Array, places: Array
) -> None:
    steps = len(starts) - 1
    for t in range(steps + 1):
        starts[t] = 0
    for n in range(len(samples)):
        for t in range(min(np.int64(lengths[n]), steps)):
            starts[t] += 1
    # A counting sort: starts[t] samples are longer than t, so that is the first rank for length t.
    for n in range(len(samples)):
        length = min(max(np.int64(lengths[n]), 0), steps)
        samples[starts[length]], work[starts[length] + 1] = n, length
        starts[length] += 1
    # Now starts[t + 1] samples are longer than t.
    starts[0] = work[0] = 0
    for t in range(steps):
        starts[t + 1] += starts[t]
    for rank in range(len(samples)):
        length = work[rank + 1]
        work[rank + 1] += work[rank]
        for t in range(length):
            places[starts[t] + rank] = samples[rank] * steps + (length - 1 - t if reverse else t)


@loop
def _move(
    start: int, stop: int, rows: Array, flat: Array, index: Array, count: Array, outwards: bool, add: bool
) -> None:
    for row in range(start * count[0] // len(flat), stop * count[0] // len(flat)):
        for c in range(0, flat.shape[1], LANES):
            here, there, left = (row, c), (index[row], c), flat.shape[1] - c
            if outwards:
                store(flat, there, load(rows, here, left) + load(flat, there, left if add else 0), left)
            else:
                store(rows, here, load(flat, there, left), left)


@loop
def _product(start: int, stop: int, out: Array, a: Array, panels: Array, gates: int, count: Array) -> None:
    units, rows = out.shape[1] // gates, count[0]
    across = -(-units // WIDTH)
    planned, actual = -(-len(out) // BLOCK), -(-rows // BLOCK)
    task, last = start * actual // planned, stop * actual // planned
    while task < last:  # the tasks are the blocks of the product, row by row
        top, left = task // across * BLOCK, task % across
        right = min(across, left + last - task)
        owned = left * WIDTH, min(right * WIDTH, units)
        multiply(out[top : min(top + BLOCK, rows)], a[top:], panels, gates, owned, False, task // across)
        task += right - left


@loop
def _total(start: int, stop: int, out: Array, a: Array, count: Array) -> None:
    for top in range(0, max(count[0], 1), LANES):  # short partial sums round less, and keep to the cache
        for c in range(start * LANES, stop * LANES, LANES):
            left = len(out) - c
            partial = vector(0, np.float32)
            for row in range(top, min(top + LANES, count[0])):
                partial += load(a, (row, c), left)
            store(out, c, partial + load(out, c, left if top else 0), left)
