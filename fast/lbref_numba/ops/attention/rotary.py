"""Rotary positions, from a table of the op's own angles."""

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call
from lbref.ops import Array

from ...jit.loop import loop
from ...jit.vectors import LANES, load, put
from ...twins import twins
from ..base import LoopKernel


@loop
def rotate(
    start: int, stop: int, x: Array, cos: Array, sin: Array, sign: float, y: Array, adding: bool
) -> None:
    """x, y: (N T, H, 2, d/2).  cos, sin: (T, d/2)."""
    steps, half = cos.shape
    for row in range(start, stop):
        for i in range(0, half, LANES):
            c, s = load((cos, sin), (row % steps, i), half - i)
            for head in range(x.shape[1]):
                a, b = load(x, (row, head, 0, i), half - i), load(x, (row, head, 1, i), half - i)
                put(y, (row, head, 0, i), a * c - b * (sign * s), half - i, adding)
                put(y, (row, head, 1, i), a * (sign * s) + b * c, half - i, adding)


@twins.of(ops.Rotary)
class Rotary(LoopKernel):
    in_place = True

    def plan(self) -> None:
        self.lay_out(None, [0])
        angles = self.op.angles(self.inputs[0].shape)
        self.tables = np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)

    def turn(self, x: Array, sign: float, y: Array, adding: bool) -> list[Call]:
        x, y = (a.reshape(-1, self.op.num_heads, 2, self.tables[0].shape[1]) for a in (x, y))
        return [rotate.bind(len(x), x, *self.tables, sign, y, adding, work=x.size)]

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.turn(buffers.inputs[0], 1.0, buffers.outputs[0], False)

    def backward(self, buffers: Buffers) -> list[Call]:
        return self.turn(buffers.doutputs[0], -1.0, buffers.dinputs[0], 0 in buffers.accumulate)
