"""The parts of batch normalization. Each makes one pass over the tensor forward, and one backward."""

from dataclasses import replace
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Problem, Spec, Unsupported, View
from lbref.backend.generated import require_functions, tail, trace
from lbref.ops.normalization import bessel, count_per_channel
from lbref.ops.tracing import Program, Symbol

from ..jit.functions import FUNCTIONS
from ..jit.loop import helper
from ..jit.vectors import maximum, vector
from ..twins import twins
from .base import LoopKernel, entrywise, gradients
from .channelwise import by_channel, traced


@helper
def shifted_powers(x: Any, shift: Any) -> Any:
    offset = vector(x, np.float64) - shift
    return (), (offset, offset * offset)


@helper
def moments(offsets: Any, squares: Any, shift: Any, count: int) -> Any:
    mean = offsets / count
    return mean + shift, maximum(squares / count - mean * mean, 0)


@helper
def moments_slope(mean: Any, dmean: Any, dvariance: Any, count: int) -> Any:
    return mean, dmean / count, 2 * dvariance / count


@helper
def moments_backward(x: Any, mean: Any, offset: Any, slope: Any) -> Any:
    return offset + (x - mean) * slope, ()


@twins.of(ops.Moments)
class Moments(LoopKernel):
    """Sums in float64, about each channel's first value.

    That value is within sqrt(count) deviations of the mean, so one pass is as good as centring first.
    """

    def plan(self) -> None:
        (x,) = self.inputs
        self.columns, self.count = by_channel(self, [0], []), x.size // x.shape[1]
        self.needs_inputs = self.needs_outputs = [0]
        self.forward_scratch = {"shift": self.columns.constants(1), "sums": self.columns.sums(2)}
        self.backward_scratch = {"constants": self.columns.constants(3)}

    def reads_view(self, position: int, view: View) -> bool:
        return position == 0 and self.columns.takes(view)

    def forward(self, buffers: Buffers) -> list[Call]:
        shift, sums = buffers.scratch["shift"], buffers.scratch["sums"]
        return [
            self.columns.first_values(buffers.inputs[0], shift),
            self.columns.sweep(shifted_powers, buffers.inputs, shift, sums=sums),
            self.columns.fold(moments, sums, (shift[0], self.count), buffers.outputs),
        ]

    def backward(self, buffers: Buffers) -> list[Call]:
        constants, seeds = (
            buffers.scratch["constants"],
            [0.0 if dy is None else dy for dy in buffers.doutputs],
        )
        return [
            self.columns.spread(moments_slope, (buffers.outputs[0], *seeds, self.count), constants),
            self.columns.sweep(moments_backward, buffers.inputs, constants, *gradients(buffers, 0)),
        ]


@helper
def affine_constants(mean: Any, variance: Any, scale: Any, bias: Any, epsilon: float) -> Any:
    deviation = np.sqrt(variance + epsilon)
    return mean, scale / deviation, bias, deviation


@helper
def statistic_gradients(dbias: Any, dot: Any, gain: Any, deviation: Any) -> Any:
    dscale = dot / deviation
    return -dbias * gain, -dscale * gain / (2 * deviation), dscale, dbias


CONSTANTS = "mean", "gain", "bias"


@twins.of(ops.Normalize)
@twins.of(ops.Normalize, ops.Formula, ...)
class Normalize(LoopKernel):
    """Inputs: x, mean, variance, scale and bias, then the other inputs of the formulas that follow."""

    in_place = True

    def plan(self) -> None:
        self.epsilon, others = float(self.stages[0].epsilon), range(5, len(self.inputs))
        if any(self.inputs[i].shape != self.inputs[0].shape for i in others):
            raise Unsupported("a formula that broadcasts is not fused")
        x, mean, gain, bias = (Symbol.variable(label, np.float32) for label in (0, *CONSTANTS))
        inputs = [(x - mean) * gain + bias, *[Symbol.variable(i, self.inputs[i].dtype) for i in others]]
        y, (dz, *shares) = trace(tail(self.op) if self.stages[1:] else ops.Sum(), inputs)
        self.wanted = [i for i in others if self.problem.wanted[i]]
        results = dz * gain, *[shares[i - 5] for i in self.wanted], dz, dz * (x - mean)
        # From x alone, y is cheaper to compute again than to read.
        self.value, self.derivative = Program.of([y]), Program.of(results, () if others else ["y"])
        require_functions(FUNCTIONS, self.value, self.derivative)
        self.needs_inputs = [i for i in (0, *others) if i in self.derivative.variables]
        self.needs_outputs = [0] * ("y" in self.derivative.variables)
        self.columns = by_channel(self, [0, *others])
        self.saved = {"constants": self.columns.constants(4)}
        self.backward_scratch = {"sums": self.columns.sums(2)}

    def reads_view(self, position: int, view: View) -> bool:
        return position == 0 and self.columns.takes(view)

    writes_view = reads_view

    def forward(self, buffers: Buffers) -> list[Call]:
        inputs, constants = buffers.inputs, buffers.saved["constants"]
        return [
            self.columns.spread(affine_constants, (*inputs[1:5], self.epsilon), constants),
            self.sweep(self.value, dict(enumerate(inputs)), constants, buffers.outputs),
        ]

    def sweep(self, program: Program, arrays: Any, constants: Any, targets: Any, *more: Any) -> Call:
        read = [label for label in program.variables if label not in CONSTANTS]
        formula = traced(program, (*read, *CONSTANTS), len(targets))
        return self.columns.sweep(formula, [arrays[label] for label in read], constants[:3], targets, *more)

    def backward(self, buffers: Buffers) -> list[Call]:
        constants, sums = buffers.saved["constants"], buffers.scratch["sums"]
        arrays: Any = dict(enumerate(buffers.inputs))
        arrays |= {"y": buffers.outputs[0], "dy": buffers.doutputs[0]}
        targets, adding = gradients(buffers, 0, *self.wanted)
        return [
            self.sweep(self.derivative, arrays, constants, targets, adding, sums),
            self.columns.fold(
                statistic_gradients, sums, tuple(constants[1::2]), *gradients(buffers, 1, 2, 3, 4)
            ),
        ]


@helper
def running_average(mean: Any, variance: Any, old_mean: Any, old_variance: Any, weights: Any) -> Any:
    decay, mean_weight, variance_weight = weights
    return decay * old_mean + mean_weight * mean, decay * old_variance + variance_weight * variance


@twins.of(ops.RunningAverage)
class RunningAverage(LoopKernel):
    def forward(self, buffers: Buffers) -> list[Call]:
        decay = float(self.op.decay)
        weights = decay, 1 - decay, (1 - decay) * float(self.op.correction)
        return [entrywise(running_average, self.inputs[0].size, (*buffers.inputs, weights), buffers.outputs)]


@twins.of(ops.BatchNormalization)
class BatchNormalization(LoopKernel):
    """The three kernels above, in turn. A model keeps them apart, so that Normalize can fuse."""

    def plan(self) -> None:
        x, scale, _, running, _ = self.inputs

        def part(kernel: type[LoopKernel], op: ops.Op, *inputs: Spec) -> LoopKernel:
            return kernel(Problem.of(op, inputs), self.backend)

        average = ops.RunningAverage(self.op.decay, bessel(count_per_channel(x.shape)))
        self.moments = part(Moments, ops.Moments(), x)
        self.average = running and part(RunningAverage, average, *[scale] * 4)
        self.normalize = part(Normalize, ops.Normalize(self.op.epsilon), x, *[scale] * 4)
        self.lay_out(self.normalize.inputs[0].order, [0])
        self.name, self.needs_inputs, self.accumulates = self.normalize.name, [0], [0]
        pair = Spec((2, scale.size), np.float32)
        self.saved = self.normalize.saved | {"moments": pair}
        self.forward_scratch = self.moments.forward_scratch
        self.backward_scratch = (
            self.moments.backward_scratch | self.normalize.backward_scratch | {"dmoments": pair}
        )

    def forward(self, buffers: Buffers) -> list[Call]:
        (x, scale, bias, *running), (y, *averages) = buffers.inputs, buffers.outputs
        moments = list(buffers.saved["moments"])
        calls = self.moments.forward(replace(buffers, inputs=[x], outputs=moments))
        if self.average:
            calls += self.average.forward(replace(buffers, inputs=moments + running, outputs=averages))
        return calls + self.normalize.forward(
            replace(buffers, inputs=[x, *moments, scale, bias], outputs=[y])
        )

    def backward(self, buffers: Buffers) -> list[Call]:
        (dx, dscale, dbias, *_), dmoments = buffers.dinputs, list(buffers.scratch["dmoments"])
        calls = self.normalize.backward(replace(buffers, dinputs=[dx, *dmoments, dscale, dbias]))
        if dx is None:
            return calls
        x, moments = buffers.inputs[:1], list(buffers.saved["moments"])
        buffers = replace(buffers, inputs=x, outputs=moments, doutputs=dmoments, accumulate=[0])
        return calls + self.moments.backward(buffers)
