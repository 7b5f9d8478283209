"""Softmax. The entrywise nonlinearities are generated, in ``formulas.py``."""

from math import prod
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Order, Spec
from lbref.ops import Array

from ..jit.loop import helper, loop
from ..jit.vectors import (
    LANES,
    exp,
    highest,
    iota,
    load,
    maximum,
    put,
    store,
    total,
    vector,
    where,
)
from ..twins import twins
from .base import LoopKernel, flat


def innermost(axes: tuple[int, ...], spec: Spec) -> Order:
    """The order of ``spec`` with ``axes`` moved to the end, so that each distribution is one row."""
    return tuple(sorted(spec.order, key=axes.__contains__))


@helper
def row_statistics(x: Array, row: int, powers: Any) -> tuple[Any, Any]:
    """The highest entry of a row, and the sum of exp(entry - highest). ``powers`` may keep those terms."""
    classes = x.shape[1]
    tops = vector(-np.inf, np.float32)
    for c in range(0, classes, LANES):
        tops = maximum(tops, where(iota() < classes - c, load(x, (row, c), classes - c), -np.inf))
    top, sums = highest(tops), vector(0, np.float64)
    for c in range(0, classes, LANES):
        power = exp(load(x, (row, c), classes - c) - top)
        store(powers, (row, c), power, classes - c)
        sums += where(iota() < classes - c, power, 0)
    return top, total(sums)


@loop
def softmax(start: int, stop: int, x: Array, y: Array) -> None:
    classes = x.shape[1]
    for row in range(start, stop):
        share = np.float32(1 / row_statistics(x, row, y)[1])
        for c in range(classes):
            y[row, c] *= share


@loop
def log_softmax(start: int, stop: int, x: Array, y: Array) -> None:
    classes = x.shape[1]
    for row in range(start, stop):
        top, norm = row_statistics(x, row, None)
        logarithm = np.float32(np.log(norm))  # in float64, a sum just above 1 keeps its digits
        for c in range(0, classes, LANES):
            store(y, (row, c), load(x, (row, c), classes - c) - top - logarithm, classes - c)


@loop
def softmax_backward(
    start: int, stop: int, y: Array, dy: Array, dx: Array, logarithm: bool, adding: bool
) -> None:
    classes = y.shape[1]
    for row in range(start, stop):
        sums = vector(0, np.float64)
        for c in range(0, classes, LANES):
            value, gradient = load((y, dy), (row, c), classes - c)
            sums += gradient if logarithm else value * gradient
        shared = total(sums)
        for c in range(0, classes, LANES):
            value, gradient = load((y, dy), (row, c), classes - c)
            result = gradient - exp(value) * shared if logarithm else value * (gradient - shared)
            put(dx, (row, c), result, classes - c, adding)


@twins.of(ops.Softmax)
@twins.of(ops.LogSoftmax)
class Softmax(LoopKernel):
    in_place = True

    def plan(self) -> None:
        (x,) = self.inputs
        axes = self.op.axes(x.ndim)
        self.lay_out(innermost(axes, x), [0])
        self.classes = prod(x.shape[axis] for axis in axes)
        self.logarithm = isinstance(self.op, ops.LogSoftmax)
        self.needs_outputs = [0]

    def rows(self, *arrays: Array) -> list[Array]:
        return [flat(array).reshape(-1, self.classes) for array in arrays]

    def forward(self, buffers: Buffers) -> list[Call]:
        x, y = self.rows(*buffers.inputs, *buffers.outputs)
        return [(log_softmax if self.logarithm else softmax).bind(len(x), x, y, work=4 * x.size)]

    def backward(self, buffers: Buffers) -> list[Call]:
        y, dy, dx = self.rows(*buffers.outputs, *buffers.doutputs, *buffers.dinputs)
        return [
            softmax_backward.bind(len(y), y, dy, dx, self.logarithm, 0 in buffers.accumulate, work=2 * y.size)
        ]
