"""Mixed precision on any CPU: round the factors, then run the op's own kernel on them.

A product of two bfloat16 numbers is exact in float32, so this gives what bfloat16 instructions would give.
"""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Kernel, Problem, Spec
from lbref.ops import Array

from ..jit.loop import helper, loop
from ..jit.vectors import LANES, load, reinterpret, store, where
from ..twins import require_float32, twins


@helper
def rounded(x: Any) -> Any:
    """Drop the low 16 bits, rounding to nearest and ties to even."""
    bits = reinterpret(x, np.int32)
    return where(x == x, reinterpret((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16, np.float32), x)


@loop
def _round(start: int, stop: int, target: Array, source: Array) -> None:
    for i in range(start * LANES, stop * LANES, LANES):
        store(target, i, rounded(load(source, i, len(source) - i)), len(source) - i)


def rounding(spec: Spec, target: Array, source: Array) -> list[Call]:
    flat = [spec.stored(array).reshape(-1) for array in (target, source)]
    return [_round.bind(-(-spec.size // LANES), *flat, work=spec.size)]


class RoundedFactors(Kernel):
    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        require_float32(problem)
        inner = self.inner = next(twins.matching((type(self.op),)))(problem, backend)
        self.name = f"{inner.name}, factors rounded to bfloat16"
        self.inputs, self.outputs, self.accumulates = inner.inputs, inner.outputs, inner.accumulates
        self.factors = problem.factors
        self.needs_inputs, self.needs_outputs = (
            set(inner.needs_inputs) - set(self.factors),
            inner.needs_outputs,
        )
        self.saved, self.forward_scratch = dict(inner.saved), dict(inner.forward_scratch)
        for i in self.factors:
            lasting = problem.training and i in inner.needs_inputs
            (self.saved if lasting else self.forward_scratch)[f"rounded {i}"] = self.inputs[i]
        self.backward_scratch = inner.backward_scratch | {"rounded dy": self.outputs[0]}

    def forward(self, buffers: Buffers) -> list[Call]:
        arrays, inputs, calls = {**buffers.saved, **buffers.scratch}, list(buffers.inputs), []
        for i in self.factors:
            spec = self.inputs[i]
            fill = partial(rounding, spec, source=inputs[i])
            if i in buffers.weights and not self.problem.training:
                inputs[i], more = buffers.pack("bfloat16", spec, fill, [i])
            else:
                inputs[i] = arrays[f"rounded {i}"]
                more = fill(inputs[i])
            calls += more
        # What the inner kernel packs from a rounded weight must not be taken for a pack of the weight itself.
        weights = {i: f"{key} in bfloat16" for i, key in buffers.weights.items()}
        return calls + self.inner.forward(replace(buffers, inputs=inputs, weights=weights))

    def backward(self, buffers: Buffers) -> list[Call]:
        inputs = [buffers.saved.get(f"rounded {i}", x) for i, x in enumerate(buffers.inputs)]
        (dy, *dfinal), calls = buffers.doutputs, []
        if dy is not None:
            calls, dy = (
                rounding(self.outputs[0], buffers.scratch["rounded dy"], dy),
                buffers.scratch["rounded dy"],
            )
        return calls + self.inner.backward(replace(buffers, inputs=inputs, doutputs=[dy, *dfinal]))


LINEAR = ops.Convolution, ops.Deconvolution, ops.FullyConnected, ops.ChannelwiseFullyConnected, ops.MatMul
for kind in (*LINEAR, ops.Attention, ops.RNN, ops.GRU, ops.LSTM):
    twins.of(kind, precision="bfloat16")(RoundedFactors)
