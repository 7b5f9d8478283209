"""Losses, and the sums that end a step."""

import re
from math import prod
from typing import Any

from lbref import ops
from lbref.backend import Buffers, Call, Problem, Spec
from lbref.ops.base import array_axis

from ..kernel import GpuKernel, around, optional, shared_scratch, twins
from ..loops import Loop, team_for
from ..totals import Total, summing
from .activations import EACH_CLASS, LOG_SUM_EXP

# Label i is valid unless it is ignored or past its sample's length. A step has `per_step` of its `positions`.
WITHIN = "(!lengths || {0} % positions < lengths[{0} / positions] * per_step)"
VALID = f"(!(ignores && labels[{{0}}] == ignored) && {WITHIN})"
COUNT = summing("valid_labels", VALID.format("at"))
CROSS_ENTROPY = Loop(
    "cross_entropy",
    EACH_CLASS
    + LOG_SUM_EXP
    + f"""
    const bool valid = {VALID.format("i")};
    const int label = valid ? labels[i] : 0;
    const T divisor = counts ? counts[i / positions] : averages ? positions : 1;
    double gaps = 0;
    if (smooths) {{
        EACH_CLASS gaps += peak - x[at];
        gaps = smoothing * TEAM_SUM(gaps) / classes;
    }}
    const T loss = log_total + (1 - smoothing) * (peak - x[first + label * inner]) + gaps;
    if (member == 0) losses[i] = valid ? loss / divisor : 0;
    #define TARGET ((c == label) * (1 - smoothing) + smoothing / classes)
    if (error) EACH_CLASS error[at] = valid ? (exp(x[at] - peak - log_total) - TARGET) / divisor : 0;
    """,
)
CROSS_ENTROPY_BACK = Loop("cross_entropy_back", "dx[i] = error[i] * dloss[i / size];")


@twins.of(ops.SoftmaxCrossEntropy)
class SoftmaxCrossEntropy(GpuKernel):
    name = "cross_entropy"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        (scores, labels), op = self.inputs[:2], self.op
        axis = array_axis(op.axis, scores.ndim)
        self.row_major()
        if axis == 1 and scores == scores.channels_last():  # its positions are in the labels' order too
            self.inputs[0] = scores
        _, classes, inner = around(self.inputs[0], axis)
        positions, ignores, averages = (
            prod(labels.shape[1:]),
            op.ignore_index is not None,
            op.reduction == "mean",
        )
        self.validity = {"positions": positions, "per_step": prod(labels.shape[2:])}
        self.validity |= {"ignores": ignores, "ignored": int(op.ignore_index or 0)}
        self.constants = {
            "classes": classes,
            "inner": inner,
            "averages": averages,
            **team_for(classes, inner),
        }
        self.constants |= {"smoothing": float(op.label_smoothing), "smooths": bool(op.label_smoothing)}
        self.needs_inputs, self.total = (), Total(1, labels.shape[0], positions)
        if positions > 1:
            self.forward_scratch = {"losses": Spec(labels.shape, self.dtype), **self.total.scratch}
            if averages and (ignores or optional(self.inputs, 2)):
                self.forward_scratch["counts"] = self.outputs[0]
        if problem.training:
            self.saved["error"] = self.inputs[0]

    def forward(self, buffers: Buffers) -> list[Call]:
        (scores, labels), (loss,), scratch = buffers.inputs[:2], buffers.outputs, buffers.scratch
        losses, counts = scratch.get("losses", loss), scratch.get("counts")
        validity = {"labels": labels, "lengths": optional(buffers.inputs, 2), **self.validity}
        arrays = {"x": scores, "losses": losses, "counts": counts, "error": buffers.saved.get("error")}
        calls = [] if counts is None else self.total(self.gpu, counts, scratch, COUNT, **validity)
        calls += CROSS_ENTROPY(self.gpu, labels.size, **arrays, **validity, **self.constants)
        return calls if losses is loss else calls + self.total(self.gpu, loss, scratch, x=losses)

    def backward(self, buffers: Buffers) -> list[Call]:
        dx, (dloss,), error = buffers.dinputs[0], buffers.doutputs, buffers.saved["error"]
        return CROSS_ENTROPY_BACK(self.gpu, dx.size, dx=dx, error=error, dloss=dloss, size=dx.size // len(dx))


def mean_loops(name: str, term: str, dprediction: str, dtruth: str) -> tuple[str, Loop, Loop]:
    """From CUDA C for a term of the mean and for its two derivatives, at a prediction P and a truth Y."""
    back = f"""
    const int at = i;
    const T weight = dloss[i / size] / size;
    if (dprediction) dprediction[i] = ({dprediction}) * weight;
    if (dtruth) dtruth[i] = ({dtruth}) * weight;
    """
    term, back = (re.sub(r"\bY\b", "truth[at]", re.sub(r"\bP\b", "prediction[at]", x)) for x in (term, back))
    return name, summing(name, term), Loop(f"{name}_back", back)


SIGN, TAIL = "(P > Y ? 1 : P < Y ? -1 : P - Y)", "1 / (1 + exp(fabs(P)))"
LOG_YES, LOG_NO = (f"({x} < -100 ? -100 : {x})" for x in ("log(P)", "log1p(-P)"))
MEANS = {
    ops.MeanSquaredError: mean_loops("squared_error", "(P - Y) * (P - Y)", "2 * (P - Y)", "2 * (Y - P)"),
    ops.MeanAbsoluteError: mean_loops("absolute_error", "fabs(P - Y)", SIGN, f"-{SIGN}"),
    ops.SigmoidBinaryCrossEntropy: mean_loops(
        "sigmoid_cross_entropy",
        "(P > 0 ? 1 - Y : -Y) * P + log1p(exp(-fabs(P)))",
        f"P > 0 ? 1 - Y - {TAIL} : {TAIL} - Y",
        "-P",
    ),
    ops.BinaryCrossEntropy: mean_loops(
        "binary_cross_entropy",
        f"(Y - 1) * {LOG_NO} - Y * {LOG_YES}",
        "(P - Y) / (P * (1 - P) < (T)1e-12 ? (T)1e-12 : P * (1 - P))",
        f"{LOG_NO} - {LOG_YES}",
    ),
}


class Mean(GpuKernel):
    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.row_major()
        self.name, self.terms, self.back = MEANS[type(self.op)]
        batch, self.size = self.inputs[0].shape[0], prod(self.inputs[0].shape[1:])
        self.mean = Total(1, batch, self.size)
        self.forward_scratch = self.mean.scratch

    def forward(self, buffers: Buffers) -> list[Call]:
        pair, (loss,) = dict(zip(("prediction", "truth"), buffers.inputs)), buffers.outputs
        return self.mean(self.gpu, loss, buffers.scratch, self.terms, divisor=self.size, **pair)

    def backward(self, buffers: Buffers) -> list[Call]:
        names = "prediction", "truth", "dprediction", "dtruth", "dloss"
        arrays = dict(zip(names, (*buffers.inputs, *buffers.dinputs, *buffers.doutputs)))
        return self.back(self.gpu, self.inputs[0].size, **arrays, size=self.size)


for kind in MEANS:
    twins.of(kind)(Mean)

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
