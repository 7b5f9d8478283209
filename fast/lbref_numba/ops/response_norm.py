"""Local response normalization, with channels last. A window's sum is a few shifted loads from one row."""

from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Spec, channels_last
from lbref.ops import Array

from ..jit.functions import log
from ..jit.loop import helper, loop
from ..jit.vectors import LANES, exp, load, operation, put, store, vector
from ..twins import twins
from .base import LoopKernel, flat

#: A task has scratch rows of its own, with zeros beside the channels. It fills all before it reads any.
TASKS, ROWS = 32, 8


@operation
def inverse_power(base: Any, beta: Any) -> Any:
    return exp(-beta * log(base))


@helper
def window_sum(padded: Array, task: int, row: int, first: int, size: int) -> Any:
    result = vector(0, np.float32)
    for c in range(first, first + size):
        result += load(padded, (task, row, c), LANES)
    return result


@loop
def normalize(start: int, stop: int, x: Array, settings: Any, padded: Array, y: Array, saved: Any) -> None:
    (rows, channels), (size, alpha, beta, k) = x.shape, settings
    for task in range(start, stop):
        last = (task + 1) * rows // len(padded)
        for top in range(task * rows // len(padded), last, ROWS):
            for row in range(top, min(top + ROWS, last)):
                for c in range(0, channels, LANES):
                    value = load(x, (row, c), channels - c)
                    store(padded, (task, row - top, size // 2 + c), value * value, LANES)
            for row in range(top, min(top + ROWS, last)):
                for c in range(0, channels, LANES):
                    base = k + alpha / size * window_sum(padded, task, row - top, c, size)
                    factor = inverse_power(base, beta)
                    store(y, (row, c), load(x, (row, c), channels - c) * factor, channels - c)
                    store(saved, (row, c), (factor, factor / base), channels - c)


@loop
def normalize_backward(
    start: int,
    stop: int,
    x: Array,
    settings: Any,
    padded: Array,
    saved: Any,
    dy: Array,
    dx: Array,
    adding: bool,
) -> None:
    (rows, channels), (size, alpha, beta, _) = x.shape, settings
    for task in range(start, stop):
        last = (task + 1) * rows // len(padded)
        for top in range(task * rows // len(padded), last, ROWS):
            for row in range(top, min(top + ROWS, last)):
                for c in range(0, channels, LANES):
                    value, gradient, ratio = load((x, dy, saved[1]), (row, c), channels - c)
                    store(padded, (task, row - top, (size - 1) // 2 + c), gradient * value * ratio, LANES)
            for row in range(top, min(top + ROWS, last)):
                for c in range(0, channels, LANES):
                    value, gradient, factor = load((x, dy, saved[0]), (row, c), channels - c)
                    shared = 2 * alpha * beta / size * window_sum(padded, task, row - top, c, size)
                    put(dx, (row, c), gradient * factor - value * shared, channels - c, adding)


@twins.of(ops.LocalResponseNormalization)
class LocalResponseNormalization(LoopKernel):
    """Saves base^-beta, and that over the base."""

    def plan(self) -> None:
        (x,), op = self.inputs, self.op
        self.lay_out(channels_last(x.ndim), [0])
        self.needs_inputs, self.shape = [0], (x.size // x.shape[1], x.shape[1])
        self.settings = int(op.size), float(op.alpha), float(op.beta), float(op.k)
        padded = Spec((min(TASKS, self.shape[0]), ROWS, x.shape[1] + op.size + LANES), np.float32)
        self.forward_scratch = self.backward_scratch = {"padded": padded}
        if self.problem.training:
            self.saved = dict.fromkeys(("factors", "ratios"), Spec(self.shape, np.float32))

    def bind(self, own: Any, buffers: Buffers, *more: Any) -> list[Call]:
        padded, x = buffers.scratch["padded"], self.by_rows(buffers.inputs[0])
        return [
            *self.backend.fill(padded, 0),
            own.bind(len(padded), x, self.settings, padded, *more, work=4 * x.size),
        ]

    def by_rows(self, tensor: Array) -> Array:
        return flat(tensor).reshape(self.shape)

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.bind(
            normalize, buffers, self.by_rows(*buffers.outputs), tuple(buffers.saved.values()) or None
        )

    def backward(self, buffers: Buffers) -> list[Call]:
        dy, dx = map(self.by_rows, (*buffers.doutputs, *buffers.dinputs))
        return self.bind(
            normalize_backward, buffers, tuple(buffers.saved.values()), dy, dx, 0 in buffers.accumulate
        )
