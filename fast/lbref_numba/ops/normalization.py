"""The parts of batch normalization. Each makes one pass over the tensor forward, and one backward."""

import functools
from dataclasses import replace
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Problem, Spec, View
from lbref.ops.normalization import bessel, count_per_channel

from ..jit.loop import helper
from ..jit.vectors import maximum, vector, where
from ..twins import twins
from .base import Formula, LoopKernel, add_up, entrywise, gradients
from .channelwise import by_channel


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


@functools.cache
def normalize_formulas(relu: bool, keeps_output: bool) -> tuple[Formula, Formula]:
    @helper
    def forward(x: Any, addends: Any, mean: Any, gain: Any, bias: Any) -> Any:
        y = add_up((x - mean) * gain + bias, *addends)
        return maximum(y, 0) if relu else y, ()

    @helper
    def backward(dy: Any, x: Any, y: Any, mean: Any, gain: Any, bias: Any) -> Any:
        centred = x - mean
        if keeps_output:
            dy = where(y > 0, dy, 0)
        elif relu:  # cheaper to compute again than to read
            dy = where(centred * gain + bias > 0, dy, 0)
        return (dy * gain, dy), (dy, dy * centred)

    return forward, backward


@twins.of(ops.Normalize)
@twins.of(ops.Normalize, ops.Relu)
@twins.of(ops.Normalize, ops.Sum)
@twins.of(ops.Normalize, ops.Sum, ops.Relu)
class Normalize(LoopKernel):
    """Inputs: x, mean, variance, scale and bias, then the other terms of a fused sum."""

    in_place = True

    def plan(self) -> None:
        stages = self.stages
        self.epsilon, self.addends = float(stages[0].epsilon), range(5, len(self.inputs))
        relu = isinstance(stages[-1], ops.Relu)
        self.needs_inputs, self.needs_outputs = [0], [0] if relu and self.addends else []
        self.formula, self.derivative = normalize_formulas(relu, bool(self.needs_outputs))
        self.columns = by_channel(self, [0, *self.addends])
        self.saved = {"constants": self.columns.constants(4)}
        self.backward_scratch = {"sums": self.columns.sums(2)}

    def reads_view(self, position: int, view: View) -> bool:
        return position == 0 and self.columns.takes(view)

    writes_view = reads_view

    def forward(self, buffers: Buffers) -> list[Call]:
        inputs, constants = buffers.inputs, buffers.saved["constants"]
        return [
            self.columns.spread(affine_constants, (*inputs[1:5], self.epsilon), constants),
            self.columns.sweep(self.formula, (inputs[0], inputs[5:]), constants[:3], buffers.outputs),
        ]

    def backward(self, buffers: Buffers) -> list[Call]:
        constants, sums = buffers.saved["constants"], buffers.scratch["sums"]
        operands = buffers.doutputs[0], buffers.inputs[0], buffers.outputs[0]
        targets = gradients(buffers, 0, self.addends)
        return [
            self.columns.sweep(self.derivative, operands, constants[:3], *targets, sums),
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
