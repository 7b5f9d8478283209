"""Softmax in one pass each way. The entrywise nonlinearities are generated, in ``formulas.py``."""

from typing import Any

from lbref import ops
from lbref.backend import Buffers, Call, Problem

from ..kernel import GpuKernel, around, twins
from ..loops import Loop, team_for

# The memory is (outer, classes, inner), and iteration i has the classes at one (outer, inner).
EACH_CLASS = """
    const int first = i / inner * classes * inner + i % inner;
    #define EACH_CLASS for (int c = member, at; at = first + c * inner, c < classes; c += TEAM)
"""

# After this, log softmax(x) is x[at] - peak - log_total.
LOG_SUM_EXP = """
    T peak = x[first];
    EACH_CLASS if (x[at] > peak) peak = x[at];
    peak = TEAM_MAX(peak);
    double total = 0;
    EACH_CLASS total += exp(x[at] - peak);
    const T log_total = log(TEAM_SUM(total));
"""

SOFTMAX = Loop(
    "softmax",
    EACH_CLASS
    + LOG_SUM_EXP
    + "EACH_CLASS y[at] = logarithm ? x[at] - peak - log_total : exp(x[at] - peak - log_total);",
)

SOFTMAX_BACK = Loop(
    "softmax_back",
    EACH_CLASS
    + """
    double sum = 0;
    EACH_CLASS sum += logarithm ? dy[at] : y[at] * dy[at];
    const T total = TEAM_SUM(sum);
    EACH_CLASS dx[at] = logarithm ? dy[at] - exp(y[at]) * total : y[at] * (dy[at] - total);
    """,
)


@twins.of(ops.Softmax)
@twins.of(ops.LogSoftmax)
class Softmax(GpuKernel):
    name = "softmax"
    in_place = True

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.needs_inputs, self.needs_outputs = (), (0,)
        x, axes = self.inputs[0], self.op.axes(self.inputs[0].ndim)
        if len(axes) == 1:
            _, classes, inner = around(x, axes[0])
        else:
            x, classes, inner = x.ordered(), x.size // x.shape[0], 1
        self.inputs[0] = self.outputs[0] = x
        self.rows, logarithm = x.size // classes, isinstance(self.op, ops.LogSoftmax)
        self.constants = {"classes": classes, "inner": inner, "logarithm": logarithm} | team_for(
            classes, inner
        )

    def forward(self, buffers: Buffers) -> list[Call]:
        return SOFTMAX(self.gpu, self.rows, x=buffers.inputs[0], y=buffers.outputs[0], **self.constants)

    def backward(self, buffers: Buffers) -> list[Call]:
        (y,), (dy,), (dx,) = buffers.outputs, buffers.doutputs, buffers.dinputs
        return SOFTMAX_BACK(self.gpu, self.rows, y=y, dy=dy, dx=dx, **self.constants)
