"""Losses and metrics. A loop finds a value for each position or piece of a sample; ``mean`` adds them up."""

import functools
from typing import Any, ClassVar

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Spec, Unsupported
from lbref.ops import Array
from lbref.ops.base import array_axis

from ..jit.loop import Loop, helper, loop
from ..jit.vectors import LANES, exp, iota, load, put, total, vector, where
from ..twins import twins
from .activations import innermost, row_statistics
from .base import Formula, LoopKernel, entrywise, flat, gradients, product, same

PIECE = 4096  # entries of a sample in one task


@helper
def valid_count(lengths: Any, stride: int, sample: int, positions: int) -> Any:
    """A sample's valid positions come first, ``stride`` of them for each step of its length."""
    if lengths is None:
        return positions
    return max(min(np.int64(lengths[sample]) * stride, positions), 0)


@loop
def mean(
    start: int, stop: int, values: Array, lengths: Any, stride: int, scale: float, y: Array, adding: bool
) -> None:
    for sample in range(start, stop):
        count, result = valid_count(lengths, stride, sample, values.shape[1]), 0.0
        for position in range(count):
            result += values[sample, position]
        y[sample] = scale * result / max(count, 1) + (y[sample] if adding else 0)


@helper
def first_highest(x: Array, row: int) -> int:
    best, top = 0, x[row, 0]
    for c in range(1, x.shape[1]):
        if top == top and not x[row, c] <= top:  # as in NumPy, the first NaN is highest
            best, top = c, x[row, c]
    return best


@loop
def arg_max(start: int, stop: int, x: Array, y: Array) -> None:
    for row in range(start, stop):
        y[row] = first_highest(x, row)


@loop
def hits(start: int, stop: int, scores: Array, labels: Array, right: Array) -> None:
    for row in range(start, stop):
        right[row] = first_highest(scores, row) == np.int64(labels[row])


@loop
def cross_entropy(
    start: int, stop: int, scores: Array, labels: Array, loss: Array, statistics: Array
) -> None:
    for row in range(start, stop):
        top, norm = row_statistics(scores, row, None)
        statistics[row, 0], statistics[row, 1] = top, norm
        label = np.int64(labels[row])  # padding may hold any label, and ``mean`` will not read its loss
        loss[row] = np.log(norm) + (top - scores[row, label]) if 0 <= label < scores.shape[1] else np.nan


@loop
def cross_entropy_backward(
    start: int, stop: int, rows: Any, lengths: Any, stride: int, dloss: Array, dscores: Array, adding: bool
) -> None:
    scores, labels, statistics = rows
    classes, positions = scores.shape[1], len(scores) // len(dloss)
    for sample in range(start // positions, (stop + positions - 1) // positions):
        count, first = valid_count(lengths, stride, sample, positions), sample * positions
        weight = dloss[sample] / np.float32(max(count, 1))
        for row in range(max(first, start), min(first + positions, stop)):
            top, share = statistics[row, 0], np.float32(1) / statistics[row, 1]
            for c in range(0, classes, LANES):
                error = vector(0, np.float32)
                if row - first < count:
                    one_hot = where(iota() == np.int64(labels[row]) - c, 1, 0)
                    error = (exp(load(scores, (row, c), classes - c) - top) * share - one_hot) * weight
                # Zeros spill into this thread's later rows, which spares a masked store for each row.
                room = (stop - row) * classes - c
                put(dscores, (row, c), where(iota() < classes - c, error, 0), room, adding)


@twins.of(ops.ArgMax)
class ArgMax(LoopKernel):
    def plan(self) -> None:
        (x,) = self.inputs
        self.lay_out(innermost((array_axis(self.op.axis, x.ndim),), x.ordered()), [0], [])

    def forward(self, buffers: Buffers) -> list[Call]:
        x, y = flat((*buffers.inputs, *buffers.outputs))
        return [arg_max.bind(len(y), x.reshape(len(y), -1), y, work=4 * x.size)]


class Labelled(LoopKernel):
    """The scores are a matrix with a row for each label."""

    def plan(self) -> None:
        if self.op != type(self.op)(self.op.axis):
            raise Unsupported("it has only the plain mean over all labels")
        scores, labels = self.inputs[:2]
        self.lay_out(innermost((array_axis(self.op.axis, scores.ndim),), scores.ordered()), [0], [])
        self.lay_out(None, [1], [])
        self.stride = labels.ordered().strides[1] if labels.ndim > 1 else 1
        self.forward_scratch = {"values": Spec((labels.size,), np.float64)}

    def rows(self, buffers: Buffers) -> tuple[Array, Array, Array | None]:
        scores, labels, lengths = flat([*buffers.inputs, None][:3])
        return scores.reshape(len(labels), -1), labels, lengths

    def mean(self, buffers: Buffers) -> Call:
        (y,), values, lengths = buffers.outputs, buffers.scratch["values"], self.rows(buffers)[2]
        arguments = values.reshape(len(y), -1), lengths, self.stride, np.float64(1), y, False
        return mean.bind(len(y), *arguments, work=values.size)


@twins.of(ops.CategoricalAccuracy)
class CategoricalAccuracy(Labelled):
    def forward(self, buffers: Buffers) -> list[Call]:
        scores, labels, _ = self.rows(buffers)
        compare = hits.bind(len(labels), scores, labels, buffers.scratch["values"], work=4 * scores.size)
        return [compare, self.mean(buffers)]


@twins.of(ops.SoftmaxCrossEntropy)
class SoftmaxCrossEntropy(Labelled):
    """Saves two numbers a row, from which backward finds the probabilities again."""

    def plan(self) -> None:
        super().plan()
        self.needs_inputs = range(len(self.inputs))
        self.saved = {"statistics": Spec((self.inputs[1].size, 2), np.float32)}
        self.work = 2 * self.inputs[0].size + 128 * self.inputs[1].size

    def forward(self, buffers: Buffers) -> list[Call]:
        scores, labels, _ = self.rows(buffers)
        arguments = scores, labels, buffers.scratch["values"], buffers.saved["statistics"]
        return [cross_entropy.bind(len(labels), *arguments, work=self.work), self.mean(buffers)]

    def backward(self, buffers: Buffers) -> list[Call]:
        scores, labels, lengths = self.rows(buffers)
        rows, dscores = (
            (scores, labels, buffers.saved["statistics"]),
            flat(buffers.dinputs[0]).reshape(scores.shape),
        )
        arguments = rows, lengths, self.stride, buffers.doutputs[0], dscores, 0 in buffers.accumulate
        return [cross_entropy_backward.bind(len(labels), *arguments, work=self.work)]


@functools.cache
def piece_sums(formula: Formula) -> Loop:
    """``formula`` must be 0 where its operands are, as they are in the lanes past the end."""

    @loop
    def piece_sums(start: int, stop: int, size: int, operands: Any, sums: Array) -> None:
        for task in range(start, stop):
            sample, piece = task // sums.shape[1], task % sums.shape[1]
            lanes = vector(0, np.float64)
            for i in range(piece * PIECE, min((piece + 1) * PIECE, size), LANES):
                lanes += formula(*load(operands, sample * size + i, size - i))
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
        mean.bind(len(y), sums, None, 1, np.float64(scale * pieces(size)), y, adding, work=sums.size),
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


@twins.of(ops.CrossEntropy)
class CrossEntropy(Reduction):
    @helper
    def formula(prediction: Any, truth: Any) -> Any:
        return -truth * np.log(where(truth != 0, prediction, 1))

    @helper
    def derivative(dloss: Any, prediction: Any, truth: Any) -> Any:
        safe = where((truth != 0) | (prediction != 0), prediction, 1)
        return -dloss * truth / safe, -dloss * np.log(safe)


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
