"""Layer normalization. A row stays in the cache while it is read for its moments and again for the result."""

from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Spec, Unsupported
from lbref.ops import Array

from ..jit.loop import loop
from ..jit.vectors import LANES, iota, load, put, store, total, vector, where
from ..twins import twins
from .base import LoopKernel, both, flat, gradients
from .channelwise import fold

#: The rows are cut into at most so many chunks, each with partial sums of the weights' gradients.
CHUNKS = 16


@loop
def normalize(
    start: int, stop: int, x: Array, scale: Array, bias: Array, epsilon: float, y: Array, moments: Array
) -> None:
    width = x.shape[1]
    for row in range(start, stop):
        sums = squares = vector(0, np.float64)
        for c in range(0, width, LANES):
            sums += load(x, (row, c), width - c)
        mean = np.float32(total(sums) / width)
        for c in range(0, width, LANES):
            centred = where(iota() < width - c, load(x, (row, c), width - c) - mean, 0)
            squares += centred * centred
        gain = np.float32(1 / np.sqrt(total(squares) / width + epsilon))
        moments[row, 0], moments[row, 1] = mean, gain
        for c in range(0, width, LANES):
            factor, shift = load((scale, bias), c, width - c)
            store(y, (row, c), (load(x, (row, c), width - c) - mean) * gain * factor + shift, width - c)


@loop
def normalize_backward(
    start: int, stop: int, x: Array, scale: Array, moments: Array, dy: Array, dx: Any, adding: bool, sums: Any
) -> None:
    (rows, width), chunks = x.shape, len(sums[0])
    for chunk in range(start, stop):
        top = chunk * rows // chunks
        for row in range(top, (chunk + 1) * rows // chunks):
            mean, gain = moments[row, 0], moments[row, 1]
            plain = weighted = vector(0, np.float64)
            for c in range(0, width, LANES):
                value, gradient = load((x, dy), (row, c), width - c)
                term, factor = (value - mean) * gain * gradient, load(scale, c, width - c)
                put(sums, (chunk, c), (term, gradient), width - c, row > top)
                plain, weighted = plain + gradient * factor, weighted + term * factor
            offset, slope = np.float32(total(plain) / width), np.float32(total(weighted) / width)
            for c in range(0, width, LANES):
                value, gradient = load((x, dy), (row, c), width - c)
                # Rounded as it was in the sum, and not fused into the subtraction, so that the two cancel.
                scaled = where(iota() < width - c, gradient * load(scale, c, width - c), 0)
                result = scaled - offset - (value - mean) * gain * slope
                put(dx, (row, c), result * gain, width - c, adding)


@twins.of(ops.LayerNorm)
class LayerNorm(LoopKernel):
    def plan(self) -> None:
        if None in self.inputs:
            raise Unsupported("it needs both a scale and a bias")
        x, scale, _ = self.inputs
        outer = x.ndim - scale.ndim
        self.lay_out((*[axis for axis in x.order if axis < outer], *range(outer, x.ndim)), [0])
        self.lay_out(None, [1, 2], [])
        self.needs_inputs, self.rows = [0, 1], x.size // scale.size
        self.saved = {"moments": Spec((self.rows, 2), np.float32)}
        chunks = 1 << min(self.rows, x.size // 8192 + 1, CHUNKS).bit_length() - 1
        self.backward_scratch = {"sums": Spec((2, chunks, scale.size), np.float64)}

    def by_rows(self, tensor: Any) -> Any:
        return tensor if tensor is None else flat(tensor).reshape(self.rows, -1)

    def forward(self, buffers: Buffers) -> list[Call]:
        (x, scale, bias), (y,) = buffers.inputs, buffers.outputs
        arguments = self.by_rows(x), flat(scale), flat(bias), float(self.op.epsilon), self.by_rows(y)
        return [normalize.bind(self.rows, *arguments, buffers.saved["moments"], work=2 * x.size)]

    def backward(self, buffers: Buffers) -> list[Call]:
        (x, scale, _), sums = buffers.inputs, buffers.scratch["sums"]
        x, dy, dx = map(self.by_rows, (x, buffers.doutputs[0], buffers.dinputs[0]))
        arguments = x, flat(scale), buffers.saved["moments"], dy, dx, 0 in buffers.accumulate, tuple(sums)
        return [
            normalize_backward.bind(sums.shape[1], *arguments, work=3 * x.size),
            fold(both, sums, (), *gradients(buffers, 1, 2)),
        ]
