"""Reductions over any axes, in whatever order the input is stored, and running sums."""

from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Problem, Spec

from ..kernel import twins
from ..loops import Loop, offset, team_for
from ..totals import Total, summing
from .indexing import InOrder, stored, wide

# In these, output c is made of the entries x[{at}], one for each k.
SERIAL = """
const int c = i;
{wide} result = 0;
for (int k = 0; k < terms; k++) {{
    const {wide} term = x[{at}];
    result = k ? {combined} : term;
}}
y[i] = result;
"""
COMBINED = {
    "sum": "result + term",
    "product": "result * term",
    "max": "(term > result ? term : result)",
    "min": "(term < result ? term : result)",
}
# A minimum is the maximum of the negatives. A comparison would drop a NaN, so those are added up apart.
EXTREME = """
const int c = i;
int k = 0;
double best = sign * x[{at}], nans = 0;
for (k = member; k < terms; k += TEAM) {{
    const double term = sign * x[{at}];
    best = term > best ? term : best;
    nans += term == term ? 0 : term;
}}
best = TEAM_MAX(best) + TEAM_SUM(nans);
if (member == 0) y[i] = sign * best;
"""
SHARE = """
const int c = i;
double ties = 0;
for (int k = member; k < terms; k += TEAM) ties += x[{at}] == y[i];
const T share = dy[i] / TEAM_SUM(ties);
for (int k = member; k < terms; k += TEAM) {{
    const int at = {at};
    dx[at] = share * (x[at] == y[i]) + (add ? dx[at] : 0);
}}
"""
OTHERS = """
const int c = i;
double product = 1;
for (int k = 0; k < terms; k++) {{
    before[{at}] = product;
    product *= x[{at}];
}}
product = 1;
for (int k = terms - 1; k >= 0; k--) {{
    const int at = {at};
    dx[at] = dy[i] * (before[at] * product) + (add ? dx[at] : 0);
    product *= x[at];
}}
"""


@twins.of(ops.Reduce)
@twins.of(ops.BatchSum)
class Reduce(InOrder):
    name = "reduce"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        (x,), (y,), self.mode = self.inputs, self.outputs, self.op.mode
        self.axes, self.terms = self.op.reduced(x.ndim), x.size // y.size
        kept = [axis for axis in x.order if axis not in self.axes]
        (of_c, c), (of_k, k) = (
            offset(index, [x.shape[axis] for axis in axes], [x.strides[axis] for axis in axes])
            for index, axes in (("c", kept), ("k", [axis for axis in x.order if axis in self.axes]))
        )
        self.at, self.variables = f"{of_c} + {of_k}", c | k
        # Neighbouring threads should read neighbouring entries.
        across = any(x.strides[axis] == 1 < x.shape[axis] for axis in kept)
        self.team, self.divisor = team_for(self.terms, 1 + across), self.terms if self.mode == "mean" else 1
        self.total = Total(self.terms, y.size, 1) if across else Total(1, y.size, self.terms)
        if self.mode in ("sum", "mean"):
            self.forward_scratch = self.total.scratch
        elif self.mode == "product":
            self.needs_inputs, self.backward_scratch = range(1), {"before": Spec((x.size,), np.float64)}
        else:
            self.needs_inputs = self.needs_outputs = range(1)

    def laid_out(self, y: Spec, x: Spec) -> Spec:
        return y.reduced_from(x, self.op.reduced(x.ndim))

    def per_output(self, name: str, body: str, **variables: Any) -> list[Call]:
        text = body.format(at=self.at, wide=wide(self.inputs[0].dtype), combined=COMBINED.get(self.mode))
        return Loop(name, text)(
            self.gpu, self.outputs[0].size, **variables, **self.variables, terms=self.terms
        )

    def forward(self, buffers: Buffers) -> list[Call]:
        (x,), (y,) = buffers.inputs, buffers.outputs
        if self.mode == "product" or x.dtype.kind != "f":
            return self.per_output("reduce", SERIAL, x=x, y=y)
        if self.mode in ("max", "min"):
            sign = 1 if self.mode == "max" else -1
            return self.per_output("extreme", EXTREME, x=x, y=y, sign=sign, **self.team)
        loop = summing("reduce", f"x[{self.at}]")
        return self.total(self.gpu, y, buffers.scratch, loop, divisor=self.divisor, x=x, **self.variables)

    def backward(self, buffers: Buffers) -> list[Call]:
        (x,), (y,), (spec,) = buffers.inputs, buffers.outputs, self.inputs
        common = {"dx": buffers.dinputs[0], "dy": buffers.doutputs[0], "add": 0 in buffers.accumulate}
        if self.mode == "product":
            return self.per_output("others", OTHERS, **common, x=x, before=buffers.scratch["before"])
        if self.mode in ("max", "min"):
            return self.per_output("share", SHARE, **common, x=x, y=y, **self.team)
        kept = Spec(
            tuple(1 if axis in self.axes else n for axis, n in enumerate(spec.shape)), spec.dtype, spec.order
        )
        steps = [stride * (size > 1) for size, stride in zip(kept.shape, kept.strides)]
        at, sizes = offset("i", stored(spec, spec.shape), stored(spec, steps))
        spread = Loop("spread", f"dx[i] = dy[{at}] / divisor + (add ? dx[i] : 0);")
        return spread(self.gpu, spec.size, **common, **sizes, divisor=self.divisor)


RUNNING = """
{wide} sum = 0;
for (int k = 0; k < size; k++) {{
    const int at = (i / inner * size + (reverse ? size - 1 - k : k)) * inner + i % inner;
    y[at] = (exclusive ? sum : sum + x[at]) + (add ? y[at] : 0);
    sum += x[at];
}}
"""


@twins.of(ops.CumulativeSum)
class CumulativeSum(InOrder):
    """A thread has a whole line."""

    name = "running_sums"

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.sums(self.op, buffers.inputs[0], buffers.outputs[0], False)

    def backward(self, buffers: Buffers) -> list[Call]:
        return self.sums(self.op.adjoint, buffers.doutputs[0], buffers.dinputs[0], 0 in buffers.accumulate)

    def sums(self, op: ops.CumulativeSum, x: Any, y: Any, add: bool) -> list[Call]:
        loop, sizes = Loop(self.name, RUNNING.format(wide=wide(x.dtype))), self.sizes(self.inputs[0])
        return loop(
            self.gpu,
            x.size // sizes["size"],
            x=x,
            y=y,
            add=add,
            exclusive=op.exclusive,
            reverse=op.reverse,
            **sizes,
        )
