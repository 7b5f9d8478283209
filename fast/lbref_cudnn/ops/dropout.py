"""Dropout's masks and uniform numbers, with the same bits as the ops'."""

from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Problem
from lbref.ops.random import GOLDEN, SAMPLE

from ..kernel import GpuKernel, twins
from ..loops import Loop, offset

SCRAMBLE = """
    typedef unsigned long long Bits;
    const auto scramble = [](Bits z) {
        z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9ull;
        z = (z ^ (z >> 27)) * 0x94D049BB133111EBull;
        return z ^ (z >> 31);
    };
"""
DRAW = f"""
    const Bits step = (Bits)counter[1] % {SAMPLE}ull;
    const Bits state = scramble(scramble(scramble(counter[0]) + step) + stream);
    const Bits bits = scramble(state + (counter[1] - step + position) * {GOLDEN}ull) >> 32;
"""


@twins.of(ops.RandomUniform)
@twins.of(ops.DropoutMask)
class Draw(GpuKernel):
    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        op, masks = self.op, isinstance(self.op, ops.DropoutMask)
        self.name = "dropout_mask" if masks else "uniform"
        text, self.constants = offset("i", self.outputs[0].shape, list(map(np.uint64, op.strides)))
        origin = sum(start * stride for (start, _), stride in zip(op.ranges, op.strides))
        for name, value in ("origin", origin), ("stream", op.stream), ("threshold", masks and op.threshold):
            self.constants[name] = np.uint64(value)
        position = f"const Bits position = origin + {text};  // of entry i of the box, in the whole tensor"
        result = "bits < threshold" if masks else "((bits >> 9) + (T)0.5) / (1 << 23)"
        self.loop = Loop(self.name, f"{SCRAMBLE} {position} {DRAW} y[i] = {result};")

    def forward(self, buffers: Buffers) -> list[Call]:
        (counter,), (y,) = buffers.inputs, buffers.outputs
        return self.loop(self.gpu, y.size, counter=counter, y=y, **self.constants)
