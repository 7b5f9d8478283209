"""Layer and RMS norm. A row stays in the cache while it is read for its moments and again for the result."""

from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Spec
from lbref.ops import Array

from ..jit.loop import helper, loop
from ..jit.vectors import LANES, iota, load, put, store, total, vector, where
from ..twins import twins
from .base import LoopKernel, both, flat, gradients
from .channelwise import fold

#: The rows are cut into at most so many chunks, each with partial sums of the weights' gradients.
CHUNKS = 16
#: A pass goes over so many rows at a time, whose sums and roots then overlap in the processor.
ROWS = 8


@helper
def measure(x: Array, row: int, centred: bool, epsilon: float) -> tuple[Any, Any]:
    """The mean and 1 / deviation. In float64 and about the first entry, one pass does not cancel."""
    width, first = x.shape[1], x[row, 0] if centred else np.float32(0)
    sums = squares = vector(0, np.float64)
    for c in range(0, width, LANES):
        shifted = vector(where(iota() < width - c, load(x, (row, c), width - c) - first, 0), np.float64)
        sums, squares = sums + shifted, squares + shifted * shifted
    offset = total(sums) / width if centred else 0.0
    return first + offset, 1 / np.sqrt(total(squares) / width - offset * offset + epsilon)


@loop
def normalize(
    start: int, stop: int, x: Array, weights: Any, centred: bool, epsilon: float, y: Array, moments: Array
) -> None:
    width = x.shape[1]
    for top in range(start, stop, ROWS):
        for row in range(top, min(top + ROWS, stop)):
            moments[row, 0], moments[row, 1] = measure(x, row, centred, epsilon)
        for row in range(top, min(top + ROWS, stop)):
            mean, gain = moments[row, 0], moments[row, 1]
            for c in range(0, width, LANES):
                factor, shift = load(weights, c, width - c)
                store(y, (row, c), (load(x, (row, c), width - c) - mean) * gain * factor + shift, width - c)


@helper
def row_backward(
    row: int, x: Array, scale: Any, moments: Array, centred: bool, dy: Array, dx: Any, adding: bool
) -> None:
    width, mean, gain = x.shape[1], moments[row, 0], moments[row, 1]
    plain = weighted = vector(0, np.float64)
    for c in range(0, width, LANES):
        value, gradient = load((x, dy), (row, c), width - c)
        scaled = gradient * load(scale, c, width - c)
        plain, weighted = plain + scaled, weighted + scaled * ((value - mean) * gain)
    offset, slope = np.float32(total(plain) / width if centred else 0), np.float32(total(weighted) / width)
    for c in range(0, width, LANES):
        value, gradient = load((x, dy), (row, c), width - c)
        # Rounded as it was in the sum, and not fused into the subtraction, so that the two cancel.
        scaled = where(iota() < width - c, gradient * load(scale, c, width - c), 0)
        put(dx, (row, c), (scaled - offset - (value - mean) * gain * slope) * gain, width - c, adding)


@loop
def normalize_backward(
    start: int, stop: int, x: Array, scale: Any, moments: Array, centred: bool, dy: Array, targets: Any
) -> None:
    (rows, width), (dx, adding, sums, chunks) = x.shape, targets
    for chunk in range(start, stop):
        first, last = chunk * rows // chunks, (chunk + 1) * rows // chunks
        for top in range(first, last, ROWS):
            for row in range(top, min(top + ROWS, last)):
                row_backward(row, x, scale, moments, centred, dy, dx, adding)
            for c in range(0, width, LANES):
                dscale = dbias = vector(0, np.float32)
                for row in range(top, min(top + ROWS, last)):
                    value, gradient = load((x, dy), (row, c), width - c)
                    dscale, dbias = (
                        dscale + (value - moments[row, 0]) * moments[row, 1] * gradient,
                        dbias + gradient,
                    )
                put(sums, (chunk, c), (dscale, dbias), width - c, top > first)


@twins.of(ops.LayerNorm)
@twins.of(ops.RMSNorm)
class LayerNorm(LoopKernel):
    def plan(self) -> None:
        x = self.inputs[0]
        outer = len(self.op.shared_axes(x.ndim))
        self.lay_out((*[axis for axis in x.order if axis < outer], *range(outer, x.ndim)), [0])
        self.lay_out(None, [1, 2], [])
        self.needs_inputs, self.rows = [0, 1], int(np.prod(x.shape[:outer]))
        self.saved = {"moments": Spec((self.rows, 2), np.float32)}
        chunks = 1 << min(self.rows, x.size // 8192 + 1, CHUNKS).bit_length() - 1
        self.backward_scratch = {"sums": Spec((2, chunks, x.size // self.rows), np.float64)}

    def by_rows(self, tensor: Any) -> Any:
        return tensor if tensor is None else flat(tensor).reshape(self.rows, -1)

    def forward(self, buffers: Buffers) -> list[Call]:
        (x, scale, bias), (y,) = buffers.inputs, buffers.outputs
        weights = 1.0 if scale is None else flat(scale), 0.0 if bias is None else flat(bias)
        arguments = self.by_rows(x), weights, self.op.centred, float(self.op.epsilon), self.by_rows(y)
        return [normalize.bind(self.rows, *arguments, buffers.saved["moments"], work=2 * x.size)]

    def backward(self, buffers: Buffers) -> list[Call]:
        (x, scale, _), sums = buffers.inputs, buffers.scratch["sums"]
        x, dy, dx = map(self.by_rows, (x, buffers.doutputs[0], buffers.dinputs[0]))
        arguments = x, 1.0 if scale is None else flat(scale), buffers.saved["moments"], self.op.centred, dy
        targets = dx, 0 in buffers.accumulate, tuple(sums), sums.shape[1]
        return [
            normalize_backward.bind(sums.shape[1], *arguments, targets, work=3 * x.size),
            fold(both, sums, (), *gradients(buffers, 1, 2)),
        ]
