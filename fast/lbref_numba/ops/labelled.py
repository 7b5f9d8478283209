"""Class scores against labels. A loop finds each position's value, and ``reduce`` adds up the valid ones."""

from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Spec
from lbref.ops import Array
from lbref.ops.base import array_axis

from ..jit.loop import helper, loop
from ..jit.vectors import LANES, exp, highest, iota, load, put, total, vector, where
from ..twins import twins
from .activations import innermost
from .base import LoopKernel, flat

#: The terms of a sum of exponentials that are added in float32, before they go into a float64.
RUN = 16 * LANES
#: So many rows' maxima are found before any is used, so that short rows overlap in the processor.
ROWS = 8


@loop
def reduce(
    start: int, stop: int, values: Array, labels: Array, lengths: Any, settings: Any, y: Array, shares: Any
) -> None:
    """``shares`` gets what each position counts. A step of a sample's length is ``stride`` positions."""
    stride, ignores, ignored, averages = settings
    for sample in range(start, stop):
        within = values.shape[1]
        if lengths is not None:
            within = min(np.int64(lengths[sample]) * stride, within)
        count, result = 0, 0.0
        for position in range(within):
            if not (ignores and np.int64(labels[sample, position]) == ignored):
                count, result = count + 1, result + values[sample, position]
        divisor = max(count, 1) if averages else 1
        y[sample] = result / divisor
        if shares is not None:
            for position in range(values.shape[1]):
                valid = position < within and not (ignores and np.int64(labels[sample, position]) == ignored)
                shares[sample, position] = 1 / divisor if valid else 0


@loop
def arg_max(start: int, stop: int, x: Array, y: Array) -> None:
    for row in range(start, stop):
        best, top = 0, x[row, 0]
        for c in range(1, x.shape[1]):
            if top == top and not x[row, c] <= top:  # as in NumPy, the first NaN is highest
                best, top = c, x[row, c]
        y[row] = best


@helper
def class_of(labels: Any, row: int, classes: int) -> int:
    """Padding may hold any label."""
    label: Any = np.int64(labels[row])
    return min(max(label, 0), classes - 1)


@loop
def hits(start: int, stop: int, scores: Array, labels: Array, top_k: int, right: Array) -> None:
    classes = scores.shape[1]
    for row in range(start, stop):
        label = class_of(labels, row, classes)
        own, ahead = scores[row, label], vector(0, np.int32)
        own = own if own == own else np.float32(np.inf)
        for c in range(0, classes, LANES):
            score = load(scores, (row, c), classes - c)
            score = where(score == score, score, np.inf)
            beats = (score > own) | ((score == own) & (iota() < label - c))
            ahead += vector(beats & (iota() < classes - c), np.int32)
        right[row] = total(ahead) < top_k


@helper
def row_maximum(x: Array, row: int) -> Any:
    """It passes over a NaN, which the sum of the exponentials will have."""
    classes = x.shape[1]
    tops = others = vector(-np.inf, np.float32)
    for c in range(0, classes, LANES):
        value = load(x, (row, c), classes - c)
        tops, others = others, where((value > tops) & (iota() < classes - c), value, tops)
    return highest(where(others > tops, others, tops))


@loop
def cross_entropy(
    start: int, stop: int, scores: Array, labels: Array, smoothing: float, loss: Array, statistics: Array
) -> None:
    classes = scores.shape[1]
    together = max(min(ROWS, 4096 // classes), 1)
    for first in range(start, stop, together):
        for row in range(first, min(first + together, stop)):
            statistics[row, 0] = row_maximum(scores, row)
        for row in range(first, min(first + together, stop)):
            top, sums = statistics[row, 0], vector(0, np.float64)
            for left in range(0, classes, RUN):
                run = vector(0, np.float32)
                for c in range(left, min(left + RUN, classes), LANES):
                    run += where(iota() < classes - c, exp(load(scores, (row, c), classes - c) - top), 0)
                sums += run
            statistics[row, 1] = total(sums)
        for row in range(first, min(first + together, stop)):
            top, label = statistics[row, 0], class_of(labels, row, classes)
            gap = np.float64(top - scores[row, label])
            if smoothing:
                gaps = vector(0, np.float64)
                for c in range(0, classes, LANES):
                    gaps += where(iota() < classes - c, top - load(scores, (row, c), classes - c), 0)
                gap = (1 - smoothing) * gap + smoothing * total(gaps) / classes
            loss[row] = np.log(statistics[row, 1]) + gap


@loop
def cross_entropy_backward(
    start: int, stop: int, rows: Any, smoothing: float, dloss: Array, dscores: Array, adding: bool
) -> None:
    scores, labels, statistics, shares = rows
    classes, positions = scores.shape[1], len(scores) // len(dloss)
    floor, peak = np.float32(smoothing / classes), np.float32(1 - smoothing + smoothing / classes)
    for sample in range(start // positions, (stop + positions - 1) // positions):
        for row in range(max(sample * positions, start), min((sample + 1) * positions, stop)):
            top, inverse, share = statistics[row, 0], np.float32(1) / statistics[row, 1], shares[row]
            weight, label = dloss[sample] * share, np.int64(labels[row])
            for c in range(0, classes, LANES):
                error = vector(0, np.float32)
                if share:
                    target = where(iota() == label - c, peak, floor)
                    error = (exp(load(scores, (row, c), classes - c) - top) * inverse - target) * weight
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
        (scores, labels), op = self.inputs[:2], self.op
        self.lay_out(innermost((array_axis(op.axis, scores.ndim),), scores.ordered()), [0], [])
        self.lay_out(None, [1], [])
        stride = labels.ordered().strides[1] if labels.ndim > 1 else 1
        self.settings = stride, op.ignore_index is not None, int(op.ignore_index or 0), op.reduction == "mean"
        self.forward_scratch = {"values": Spec((labels.size,), np.float64)}
        self.work = 2 * scores.size + 128 * labels.size

    def rows(self, buffers: Buffers) -> tuple[Array, Array]:
        scores, labels = flat(buffers.inputs[:2])
        return scores.reshape(len(labels), -1), labels

    def reduce(self, buffers: Buffers) -> Call:
        (y,), (_, labels, lengths), shares = (
            buffers.outputs,
            [*buffers.inputs, None][:3],
            buffers.saved.get("shares"),
        )
        values, labels = (flat(x).reshape(len(y), -1) for x in (buffers.scratch["values"], labels))
        return reduce.bind(len(y), values, labels, lengths, self.settings, y, shares, work=4 * values.size)


@twins.of(ops.CategoricalAccuracy)
class CategoricalAccuracy(Labelled):
    def forward(self, buffers: Buffers) -> list[Call]:
        scores, labels = self.rows(buffers)
        arguments = scores, labels, int(self.op.top_k), buffers.scratch["values"]
        return [hits.bind(len(labels), *arguments, work=self.work), self.reduce(buffers)]


@twins.of(ops.SoftmaxCrossEntropy)
class SoftmaxCrossEntropy(Labelled):
    """Saves three numbers a row, from which backward finds the probabilities again."""

    def plan(self) -> None:
        super().plan()
        labels, self.needs_inputs, self.smoothing = self.inputs[1], [0, 1], float(self.op.label_smoothing)
        shares = Spec((labels.shape[0], labels.size // labels.shape[0]), np.float32)
        self.saved = {"statistics": Spec((labels.size, 2), np.float32), "shares": shares}

    def forward(self, buffers: Buffers) -> list[Call]:
        scores, labels = self.rows(buffers)
        arguments = scores, labels, self.smoothing, buffers.scratch["values"], buffers.saved["statistics"]
        return [cross_entropy.bind(len(labels), *arguments, work=self.work), self.reduce(buffers)]

    def backward(self, buffers: Buffers) -> list[Call]:
        (scores, labels), saved = self.rows(buffers), buffers.saved
        rows = scores, labels, saved["statistics"], flat(saved["shares"])
        targets = flat(buffers.dinputs[0]).reshape(scores.shape), 0 in buffers.accumulate
        arguments = rows, self.smoothing, buffers.doutputs[0], *targets
        return [cross_entropy_backward.bind(len(labels), *arguments, work=self.work)]
