"""Dropout's mask, with the same bits as the op's, and its use: one pass each."""

from math import prod
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Kernel, Problem

from ..kernel import GpuKernel, require_indexable, twins
from ..loops import Loop, offset

SCRAMBLE = """
    typedef unsigned long long Bits;
    const auto scramble = [](Bits z) {
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
        z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
        return z ^ (z >> 31);
    };
"""

MASK = """
    const Bits key = scramble(scramble(scramble(counter[0]) + counter[1]) + stream);
    const Bits position = origin + {offset};  // of entry i of the box, in the whole tensor
    mask[i] = scramble(key + position * 0x9E3779B97F4A7C15ull) >> 32 < threshold;
"""


@twins.of(ops.DropoutMask)
class DropoutMask(Kernel):
    name = "dropout_mask"
    backend: Any

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        require_indexable(self.outputs[0])
        op = self.op
        strides = [prod(op.shape[axis + 1 :]) for axis in range(len(op.shape))]
        origin = sum(start * stride for (start, _), stride in zip(op.ranges, strides))
        text, self.constants = offset("i", self.outputs[0].shape, list(map(np.uint64, strides)))
        for name, value in ("origin", origin), ("stream", op.stream), ("threshold", op.threshold):
            self.constants[name] = np.uint64(value)
        self.loop = Loop("dropout_mask", SCRAMBLE + MASK.format(offset=text))

    def forward(self, buffers: Buffers) -> list[Call]:
        (counter,), (mask,) = buffers.inputs, buffers.outputs
        return self.loop(self.backend.gpu, mask.size, counter=counter, mask=mask, **self.constants)


DROPOUT = Loop("dropout", "y[i] = mask[i] ? x[i] / keep_prob : 0;")


@twins.of(ops.Dropout)
class Dropout(GpuKernel):
    name = "dropout"
    in_place = True

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        x, mask = self.inputs
        self.inputs[1], self.outputs[0], self.needs_inputs = mask.ordered(x.order), x, (1,)

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.apply(buffers.inputs[0], buffers.inputs[1], buffers.outputs[0])

    def backward(self, buffers: Buffers) -> list[Call]:
        return self.apply(buffers.doutputs[0], buffers.inputs[1], buffers.dinputs[0])

    def apply(self, x: Any, mask: Any, y: Any) -> list[Call]:
        return DROPOUT(self.gpu, x.size, x=x, mask=mask, y=y, keep_prob=float(self.op.keep_prob))
