"""Losses, and the sums that end a step."""

from math import prod
from typing import Any

from lbref import ops
from lbref.backend import Buffers, Call, Problem, Spec, Unsupported
from lbref.ops.base import array_axis

from ..kernel import GpuKernel, around, optional, shared_scratch, twins
from ..loops import Loop, team_for
from ..totals import Total, summing
from .activations import EACH_CLASS, LOG_SUM_EXP

# Iteration i has one label. Each sample has `positions` of them, and `per_step` at each step of its length.
CROSS_ENTROPY = Loop(
    "cross_entropy",
    EACH_CLASS
    + LOG_SUM_EXP
    + """
    const int count = lengths ? (int)lengths[i / positions] * per_step : positions, label = labels[i];
    const bool valid = i % positions < count;
    if (member == 0) losses[i] = valid ? (log_total - (x[first + label * inner] - peak)) / count : 0;
    if (error) EACH_CLASS error[at] = valid ? (exp(x[at] - peak - log_total) - (c == label)) / count : 0;
    """,
)
CROSS_ENTROPY_BACK = Loop("cross_entropy_back", "dx[i] = error[i] * dloss[i / size];")


@twins.of(ops.SoftmaxCrossEntropy)
class SoftmaxCrossEntropy(GpuKernel):
    name = "cross_entropy"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        if self.op != type(self.op)(self.op.axis):
            raise Unsupported("it has only the plain mean over all labels")
        scores, labels = self.inputs[:2]
        axis = array_axis(self.op.axis, scores.ndim)
        self.row_major()
        if axis == 1 and scores == scores.channels_last():  # its positions are in the labels' order too
            self.inputs[0] = scores
        _, classes, inner = around(self.inputs[0], axis)
        positions, per_step = prod(labels.shape[1:]), prod(labels.shape[2:])
        self.constants = {"classes": classes, "inner": inner, "positions": positions, "per_step": per_step}
        self.constants |= team_for(classes, inner)
        self.needs_inputs, self.mean = (), Total(1, labels.shape[0], positions)
        if positions > 1:
            self.forward_scratch = {"losses": Spec(labels.shape, self.dtype), **self.mean.scratch}
        if problem.training:
            self.saved["error"] = self.inputs[0]

    def forward(self, buffers: Buffers) -> list[Call]:
        (scores, labels), (loss,), scratch = buffers.inputs[:2], buffers.outputs, buffers.scratch
        losses, error, lengths = (
            scratch.get("losses", loss),
            buffers.saved.get("error"),
            optional(buffers.inputs, 2),
        )
        arrays = {"x": scores, "labels": labels, "lengths": lengths, "losses": losses, "error": error}
        calls = CROSS_ENTROPY(self.gpu, labels.size, **arrays, **self.constants)
        return calls if losses is loss else calls + self.mean(self.gpu, loss, scratch, x=losses)

    def backward(self, buffers: Buffers) -> list[Call]:
        dx, (dloss,), error = buffers.dinputs[0], buffers.doutputs, buffers.saved["error"]
        return CROSS_ENTROPY_BACK(self.gpu, dx.size, dx=dx, error=error, dloss=dloss, size=dx.size // len(dx))


SQUARED_ERROR = summing("squared_error", "(a[at] - b[at]) * (a[at] - b[at])")
SQUARED_ERROR_BACK = Loop("squared_error_back", "da[i] = 2 * (a[i] - b[i]) * dloss[i / size] / size;")


@twins.of(ops.MeanSquaredError)
class MeanSquaredError(GpuKernel):
    name = "squared_error"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.row_major()
        batch, self.size = self.inputs[0].shape[0], prod(self.inputs[0].shape[1:])
        self.mean = Total(1, batch, self.size)
        self.forward_scratch = self.mean.scratch

    def forward(self, buffers: Buffers) -> list[Call]:
        (a, b), (loss,) = buffers.inputs, buffers.outputs
        return self.mean(self.gpu, loss, buffers.scratch, SQUARED_ERROR, divisor=self.size, a=a, b=b)

    def backward(self, buffers: Buffers) -> list[Call]:
        calls, (dloss,) = [], buffers.doutputs
        for da, a, b in zip(buffers.dinputs, buffers.inputs, buffers.inputs[::-1]):
            if da is not None:
                calls += SQUARED_ERROR_BACK(self.gpu, a.size, da=da, a=a, b=b, dloss=dloss, size=self.size)
        return calls


SQUARES = summing("squares", "x[at] * x[at]")
SQUARES_BACK = Loop("squares_back", "dx[i] = 2 * x[i] * dy[0] + (add ? dx[i] : 0);")


@twins.of(ops.SquaredNorm)
class SquaredNorm(GpuKernel):
    name = "squared_norm"
    accumulates = (0,)

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.total = Total(1, 1, self.inputs[0].size)
        self.forward_scratch = self.total.scratch

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.total(self.gpu, buffers.outputs[0], buffers.scratch, SQUARES, x=buffers.inputs[0])

    def backward(self, buffers: Buffers) -> list[Call]:
        (x,), (dy,), (dx,) = buffers.inputs, buffers.doutputs, buffers.dinputs
        return SQUARES_BACK(self.gpu, x.size, x=x, dy=dy, dx=dx, add=0 in buffers.accumulate)


OBJECTIVE_BACK = Loop("objective_back", "dterm[i] = scale * dy[0];")


@twins.of(ops.Objective)
class Objective(GpuKernel):
    name = "objective"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.needs_inputs = ()
        self.totals = [Total(1, 1, term.size) for term in self.inputs]
        self.forward_scratch = shared_scratch(self.totals)

    def forward(self, buffers: Buffers) -> list[Call]:
        calls, (y,) = [], buffers.outputs
        for k, (total, term, scale) in enumerate(zip(self.totals, buffers.inputs, self.op.scales)):
            calls += total(self.gpu, y, buffers.scratch, factor=float(scale), add=k > 0, x=term)
        return calls

    def backward(self, buffers: Buffers) -> list[Call]:
        calls, (dy,) = [], buffers.doutputs
        for dterm, scale in zip(buffers.dinputs, self.op.scales):
            if dterm is not None:
                calls += OBJECTIVE_BACK(self.gpu, dterm.size, dterm=dterm, dy=dy, scale=float(scale))
        return calls
