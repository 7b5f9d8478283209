"""ReLU in one pass each way. The other activations run as array code."""

from typing import Any

from lbref import ops
from lbref.backend import Buffers, Call, Problem

from .kernel import GpuKernel, twins
from .loops import Loop

RELU = Loop("relu", "y[i] = x[i] < 0 ? 0 : x[i];")  # this way round, a NaN stays one
RELU_BACK = Loop("relu_back", "dx[i] = (y[i] > 0 ? dy[i] : 0) + (add ? dx[i] : 0);")


@twins.of(ops.Relu)
class Relu(GpuKernel):
    name = "relu"
    in_place = True
    accumulates = (0,)

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.outputs[0] = self.inputs[0]
        self.needs_inputs, self.needs_outputs = (), (0,)

    def forward(self, buffers: Buffers) -> list[Call]:
        (x,), (y,) = buffers.inputs, buffers.outputs
        return RELU(self.gpu, x.size, x=x, y=y)

    def backward(self, buffers: Buffers) -> list[Call]:
        (y,), (dy,), (dx,) = buffers.outputs, buffers.doutputs, buffers.dinputs
        return RELU_BACK(self.gpu, y.size, y=y, dy=dy, dx=dx, add=0 in buffers.accumulate)
