"""Local response normalization, in any layout, with a thread for each entry."""

from typing import Any

from lbref import ops
from lbref.backend import Buffers, Call, Problem

from ..kernel import GpuKernel, around, twins
from ..loops import Loop

WINDOW = """
    const int c = i / inner % channels;
    #define WINDOW(before, after) \\
        for (int j = c < before ? -c : -before, at; at = i + j * inner, j <= after && c + j < channels; j++)
    T sum = 0;
"""
RESPONSE_NORM = Loop(
    "response_norm",
    WINDOW
    + """
    WINDOW((size / 2), (size - 1) / 2) sum += x[at] * x[at];
    const T base = k + alpha / size * sum;
    y[i] = x[i] * pow(base, -beta);
    if (bases) bases[i] = base;
    """,
)
RESPONSE_NORM_BACK = Loop(
    "response_norm_back",
    WINDOW
    + """
    WINDOW(((size - 1) / 2), size / 2) sum += dy[at] * y[at] / bases[at];
    dx[i] = dy[i] * pow(bases[i], -beta) - 2 * alpha * beta / size * x[i] * sum;
    """,
)


@twins.of(ops.LocalResponseNormalization)
class LocalResponseNormalization(GpuKernel):
    name = "response_norm"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        (x,), op = self.inputs, self.op
        self.outputs[0], self.needs_outputs, self.saved = x, (0,), {"bases": x} if problem.training else {}
        self.settings = dict(zip(("channels", "inner"), around(x, 1)[1:]), size=int(op.size))
        self.numbers = {"alpha": float(op.alpha), "beta": float(op.beta), "k": float(op.k)}

    def bind(self, loop: Loop, buffers: Buffers, **more: Any) -> list[Call]:
        arrays = {"x": buffers.inputs[0], "y": buffers.outputs[0], "bases": buffers.saved.get("bases")}
        return loop(self.gpu, self.inputs[0].size, **arrays, **more, **self.settings, **self.numbers)

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.bind(RESPONSE_NORM, buffers)

    def backward(self, buffers: Buffers) -> list[Call]:
        return self.bind(RESPONSE_NORM_BACK, buffers, dy=buffers.doutputs[0], dx=buffers.dinputs[0])
