"""Picking by indices that are data. In memory, each tensor is (outer, the indexed axis, inner)."""

from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Spec
from lbref.ops import Array
from lbref.ops.base import array_axis

from ..jit.loop import helper, loop
from ..jit.vectors import LANES, load, put, store
from ..memory import offsets
from ..twins import twins
from .base import LoopKernel, flat


def around(x: Array, spec: Spec, axis: int) -> Array:
    return flat(x).reshape(-1, spec.shape[axis], spec.strides[axis])


@helper
def _index(places: Any, outer: int, k: int, inner: int, size: int) -> int:
    """Negative if it stands for no entry."""
    indices, outers, step, inners, wraps = places
    index: Any = np.int64(indices[outers[outer] + k * step + inners[inner]])
    return index + size if wraps and index < 0 else index if index < size else -1


@loop
def _gather(start: int, stop: int, x: Array, y: Array, places: Any, slices: bool, adding: bool) -> None:
    """With ``slices``, one index serves all that is inside it."""
    _, count, inner = y.shape
    outer, k = start // count, start % count
    for _ in range(start, stop):
        if slices:
            index = _index(places, outer, k, 0, x.shape[1])
            for c in range(0, inner, LANES):
                entries = load(x, (outer, index, c), inner - c) if index >= 0 else load(x, 0, 0)
                put(y, (outer, k, c), entries, inner - c, adding)
        else:
            for c in range(inner):
                index = _index(places, outer, k, c, x.shape[1])
                y[outer, k, c] = (x[outer, index, c] if index >= 0 else 0) + (y[outer, k, c] if adding else 0)
        outer, k = (outer, k + 1) if k + 1 < count else (outer + 1, 0)


@loop
def _scatter(start: int, stop: int, x: Array, y: Array, places: Any, slices: bool, adding: bool) -> None:
    """One thread adds up all that can reach an entry, in order."""
    _, size, inner = y.shape
    for outer in range(start, stop):
        for c in range(0, 0 if adding else size * inner, LANES):
            store(y, (outer, 0, c), 0, size * inner - c)
        for k in range(x.shape[1]):
            for c in range(1 if slices else inner):
                index = _index(places, outer, k, c, size)
                if index >= 0 and slices:
                    for v in range(0, inner, LANES):
                        put(y, (outer, index, v), load(x, (outer, k, v), inner - v), inner - v, True)
                elif index >= 0:
                    y[outer, index, c] += x[outer, k, c]


@twins.of(ops.Gather)
@twins.of(ops.Scatter)
class Indexed(LoopKernel):
    """Each is the other's backward pass."""

    def plan(self) -> None:
        self.lay_out(self.inputs[0].order, [0])
        self.axis, self.needs_inputs = array_axis(self.op.axis, self.inputs[0].ndim), [1]
        self.gathers = isinstance(self.op, ops.Gather)

    def forward(self, buffers: Buffers) -> list[Call]:
        x, y = (
            around(buffers.inputs[0], self.inputs[0], self.axis),
            around(buffers.outputs[0], self.outputs[0], self.axis),
        )
        return [self.move(self.gathers, x, y, buffers.inputs[1], False)]

    def backward(self, buffers: Buffers) -> list[Call]:
        dx, dy = (
            around(buffers.dinputs[0], self.inputs[0], self.axis),
            around(buffers.doutputs[0], self.outputs[0], self.axis),
        )
        return [self.move(not self.gathers, dy, dx, buffers.inputs[1], 0 in buffers.accumulate)]

    def move(self, gathers: bool, x: Array, y: Array, indices: Array, adding: bool) -> Call:
        indexed, own = self.outputs[0] if self.gathers else self.inputs[0], self.inputs[1]
        steps = [4 * stride * (size > 1) for size, stride in zip(own.shape, own.strides)]
        at = indexed.order.index(self.axis)
        outers, inners = (
            offsets(tuple(indexed.shape[axis] for axis in axes), tuple(steps[axis] for axis in axes))
            for axes in (indexed.order[:at], indexed.order[at + 1 :])
        )
        places = flat(indices), outers, own.strides[self.axis], inners, self.op.outside == "error"
        arguments = x, y, places, len(inners) > 2 and not inners.any(), adding
        if gathers:
            return _gather.bind(len(y) * y.shape[1], *arguments, work=4 * y.size)
        return _scatter.bind(len(y), *arguments, work=4 * x.size + y.size)


@helper
def _behind(a: Any, i: int, b: Any, j: int) -> bool:
    """Whether the value a at index i ranks after b at j."""
    return a < b or (a == a and b != b) or (i > j and not a > b and (a == a or b != b))


@helper
def _sink(x: Array, heap: Array, outer: int, inner: int, count: int, at: int, index: int) -> None:
    """Put ``index`` at or below ``at``, in a heap of ``count`` indices that has the last in rank on top."""
    while 2 * at + 1 < count:
        child = 2 * at + 1
        low, other = heap[outer, child, inner], heap[outer, min(child + 1, count - 1), inner]
        if _behind(x[outer, other, inner], other, x[outer, low, inner], low):
            child, low = child + 1, other
        if not _behind(x[outer, low, inner], low, x[outer, index, inner], index):
            break
        heap[outer, at, inner], at = low, child
    heap[outer, at, inner] = index


@loop
def _top(start: int, stop: int, x: Array, y: Array) -> None:
    """The best so far are a heap in y, which is then sorted."""
    k = y.shape[1]
    for line in range(start, stop):
        outer, inner = line // y.shape[2], line % y.shape[2]
        for i in range(k - 1, -1, -1):
            _sink(x, y, outer, inner, k, i, i)
        lowest = x[outer, y[outer, 0, inner], inner]
        for i in range(k, x.shape[1]):
            if not x[outer, i, inner] <= lowest and lowest == lowest:
                _sink(x, y, outer, inner, k, 0, i)
                lowest = x[outer, y[outer, 0, inner], inner]
        for count in range(k - 1, 0, -1):
            index, y[outer, count, inner] = y[outer, count, inner], y[outer, 0, inner]
            _sink(x, y, outer, inner, count, 0, index)


@twins.of(ops.TopK)
class TopK(LoopKernel):
    def plan(self) -> None:
        self.lay_out(self.inputs[0].order, [0])

    def forward(self, buffers: Buffers) -> list[Call]:
        axis = array_axis(self.op.axis, self.inputs[0].ndim)
        x = around(buffers.inputs[0], self.inputs[0], axis)
        y = around(buffers.outputs[0], self.outputs[0], axis)
        return [_top.bind(y.size // self.op.k, x, y, work=16 * x.size)]
