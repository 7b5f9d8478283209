"""Losses that are a sum over each sample. A loop finds the sum of each piece, and another adds those up."""

import functools
from typing import Any, ClassVar

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Spec
from lbref.ops import Array

from ..jit import functions
from ..jit.loop import Loop, helper, loop
from ..jit.vectors import LANES, exp, iota, load, maximum, operation, put, total, vector, where
from ..twins import twins
from .activations import innermost
from .base import Formula, LoopKernel, entrywise, flat, gradients, product, same

PIECE = 4096  # entries of a sample in one task


log, log1p = operation(functions.log), operation(functions.log1p)


@loop
def add_pieces(start: int, stop: int, sums: Array, scale: float, y: Array, adding: bool) -> None:
    for sample in range(start, stop):
        result = 0.0
        for piece in range(sums.shape[1]):
            result += sums[sample, piece]
        y[sample] = scale * result + (y[sample] if adding else 0)


@functools.cache
def piece_sums(formula: Formula) -> Loop:
    @loop
    def piece_sums(start: int, stop: int, size: int, operands: Any, sums: Array) -> None:
        for task in range(start, stop):
            sample, piece = task // sums.shape[1], task % sums.shape[1]
            lanes = vector(0, np.float64)
            for i in range(piece * PIECE, min((piece + 1) * PIECE, size), LANES):
                lanes += where(iota() < size - i, formula(*load(operands, sample * size + i, size - i)), 0)
            sums[sample, piece] = total(lanes)

    return piece_sums


@functools.cache
def weighted(formula: Formula) -> Loop:
    @loop
    def weighted(
        start: int, stop: int, size: int, operands: Any, dloss: Array, scale: float, targets: Any, adding: Any
    ) -> None:
        pieces = (size + PIECE - 1) // PIECE
        for task in range(start, stop):
            sample, piece = task // pieces, task % pieces
            for i in range(piece * PIECE, min((piece + 1) * PIECE, size), LANES):
                values = formula(scale * dloss[sample], *load(operands, sample * size + i, size - i))
                put(targets, sample * size + i, values, size - i, adding)

    return weighted


def pieces(size: int) -> int:
    return -(-size // PIECE)


def sample_sums(
    formula: Formula, operands: Any, scale: float, scratch: Array, y: Array, adding: bool
) -> list[Call]:
    """y[n] = scale * the sum of ``formula`` over sample n."""
    y, size = flat(y), operands[0].size // y.size
    sums = scratch[: len(y) * pieces(size)].reshape(len(y), -1)
    return [
        piece_sums(formula).bind(sums.size, size, flat(operands), sums, work=operands[0].size),
        add_pieces.bind(len(y), sums, np.float64(scale), y, adding, work=sums.size),
    ]


class Reduction(LoopKernel):
    """The sum of ``formula`` over each sample, or over everything if the output is a scalar."""

    formula: ClassVar[Formula]
    derivative: ClassVar[Formula]  # of (the sample's gradient, *inputs)
    averages = False

    def plan(self) -> None:
        x, y = self.inputs[0], self.outputs[0]
        self.needs_inputs = range(len(self.inputs))
        self.lay_out(innermost(tuple(range(y.ndim, x.ndim)), x), self.needs_inputs, [])
        self.size = x.size // y.size
        self.scale = 1 / self.size if self.averages else 1.0
        self.forward_scratch = {"sums": Spec((y.size * pieces(self.size),), np.float64)}

    def forward(self, buffers: Buffers) -> list[Call]:
        sums, (y,) = buffers.scratch["sums"], buffers.outputs
        return sample_sums(type(self).formula, buffers.inputs, self.scale, sums, y, False)

    def backward(self, buffers: Buffers) -> list[Call]:
        dloss, targets = flat(buffers.doutputs[0]), flat(gradients(buffers, *self.needs_inputs))
        arguments = self.size, flat(buffers.inputs), dloss, self.scale, *targets
        tasks = len(dloss) * pieces(self.size)
        return [weighted(type(self).derivative).bind(tasks, *arguments, work=self.inputs[0].size)]


@twins.of(ops.MeanSquaredError)
class MeanSquaredError(Reduction):
    averages = True

    @helper
    def formula(prediction: Any, truth: Any) -> Any:
        return (prediction - truth) * (prediction - truth)

    @helper
    def derivative(dloss: Any, prediction: Any, truth: Any) -> Any:
        dprediction = 2 * (prediction - truth) * dloss
        return dprediction, -dprediction


@twins.of(ops.MeanAbsoluteError)
class MeanAbsoluteError(Reduction):
    averages = True

    @helper
    def formula(prediction: Any, truth: Any) -> Any:
        return abs(prediction - truth)

    @helper
    def derivative(dloss: Any, prediction: Any, truth: Any) -> Any:
        error = prediction - truth
        dprediction = where(error > 0, 1, where(error < 0, -1, error)) * dloss
        return dprediction, -dprediction


@twins.of(ops.SigmoidBinaryCrossEntropy)
class SigmoidBinaryCrossEntropy(Reduction):
    averages = True

    @helper
    def formula(z: Any, truth: Any) -> Any:
        return where(z > 0, 1 - truth, -truth) * z + log1p(exp(-abs(z)))

    @helper
    def derivative(dloss: Any, z: Any, truth: Any) -> Any:
        small = exp(-abs(z))
        tail = small / (1 + small)
        return where(z > 0, 1 - truth - tail, tail - truth) * dloss, -z * dloss


@twins.of(ops.BinaryCrossEntropy)
class BinaryCrossEntropy(Reduction):
    averages = True

    @helper
    def formula(p: Any, truth: Any) -> Any:
        return (truth - 1) * maximum(log1p(-p), -100) - truth * maximum(log(p), -100)

    @helper
    def derivative(dloss: Any, p: Any, truth: Any) -> Any:
        dtruth = maximum(log1p(-p), -100) - maximum(log(p), -100)
        return (p - truth) / maximum(p * (1 - p), 1e-12) * dloss, dtruth * dloss


@twins.of(ops.CrossEntropy)
class CrossEntropy(Reduction):
    @helper
    def formula(prediction: Any, truth: Any) -> Any:
        return -truth * log(where(truth != 0, prediction, 1))

    @helper
    def derivative(dloss: Any, prediction: Any, truth: Any) -> Any:
        safe = where((truth != 0) | (prediction != 0), prediction, 1)
        return -dloss * truth / safe, -dloss * log(safe)


@twins.of(ops.NegativeLogLikelihood)
class NegativeLogLikelihood(Reduction):
    @helper
    def formula(prediction: Any, truth: Any) -> Any:
        return -truth * where(truth != 0, prediction, 0)

    @helper
    def derivative(dloss: Any, prediction: Any, truth: Any) -> Any:
        return -dloss * truth, -dloss * where((truth != 0) | (prediction != -np.inf), prediction, 0)


@twins.of(ops.SquaredNorm)
class SquaredNorm(Reduction):
    @helper
    def formula(x: Any) -> Any:
        return x * x

    @helper
    def derivative(dy: Any, x: Any) -> Any:
        return 2 * x * dy


@twins.of(ops.Objective)
class Objective(LoopKernel):
    def plan(self) -> None:
        self.forward_scratch = {"sums": Spec((max(pieces(term.size) for term in self.inputs),), np.float64)}

    def forward(self, buffers: Buffers) -> list[Call]:
        sums, (y,) = buffers.scratch["sums"], buffers.outputs
        terms = enumerate(zip(self.op.scales, buffers.inputs))
        return [
            call for i, (scale, term) in terms for call in sample_sums(same, [term], scale, sums, y, i > 0)
        ]

    def backward(self, buffers: Buffers) -> list[Call]:
        return [
            entrywise(product, dterm.size, (buffers.doutputs[0], float(scale)), *gradients(buffers, i))
            for i, (scale, dterm) in enumerate(zip(self.op.scales, buffers.dinputs))
            if dterm is not None
        ]
