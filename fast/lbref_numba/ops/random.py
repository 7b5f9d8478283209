"""Dropout's masks and uniform numbers. They come from the reference's own hash, bit for bit."""

import functools
from math import prod

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, channels_last
from lbref.ops import Array
from lbref.ops.random import GOLDEN, first_state, scramble

from ..jit.loop import helper, loop
from ..twins import twins
from .base import LoopKernel, flat

helper(scramble)
helper(first_state)
ROW = 256  # entries, at least


@loop
def draw(
    start: int, stop: int, counter: Array, settings: Array, rows: Array, columns: Array, y: Array
) -> None:
    state, threshold = first_state(counter[0], counter[1], settings[0]), settings[1]
    for row in range(start, stop):
        first = state + rows[row]
        for column in range(len(columns)):
            bits = scramble(first + columns[column]) >> np.uint64(32)
            if y.itemsize == 1:
                y[row, column] = bits < threshold
            else:
                y[row, column] = (np.float32(np.int32(bits >> np.uint64(9))) + np.float32(0.5)) * np.float32(
                    2**-23
                )


@twins.of(ops.RandomUniform)
@twins.of(ops.DropoutMask)
class Draw(LoopKernel):
    """An entry's position is a part from the outer axes plus one from the inner axes: two small tables."""

    def plan(self) -> None:
        op, ndim = self.op, self.outputs[0].ndim
        if ndim > 3:  # it goes with an image
            self.lay_out(channels_last(ndim), [])
        offsets = [
            np.arange(*op.ranges[axis], dtype=np.uint64) * np.uint64(op.strides[axis] * GOLDEN % 2**64)
            for axis in self.outputs[0].order
        ]
        cut = max((i for i in range(ndim) if prod(map(len, offsets[i:])) >= ROW), default=0)
        self.tables = [
            functools.reduce(np.add.outer, part, np.zeros(1, np.uint64)).ravel()
            for part in (offsets[:cut], offsets[cut:])
        ]

    def forward(self, buffers: Buffers) -> list[Call]:
        y = flat(buffers.outputs[0]).reshape(len(self.tables[0]), -1)
        counter = buffers.inputs[0].view(np.uint64)
        settings = np.array([self.op.stream, getattr(self.op, "threshold", 0)], np.uint64)
        return [draw.bind(len(y), counter, settings, *self.tables, y, work=4 * y.size)]
