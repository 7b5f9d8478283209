"""The ops that only move entries, written once for all backends in terms of copy, add and fill."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .. import ops
from ..ops import Array
from .kernel import Buffers, Call, Kernel, Problem
from .spec import Spec
from .view import View

if TYPE_CHECKING:
    from .base import Backend


class Copy(Kernel):
    """Pairs each input with the part of the output that it becomes. Backward copies the other way."""

    name = "copy"

    def __init__(self, problem: Problem, backend: "Backend") -> None:
        super().__init__(problem, backend)
        self.needs_inputs = ()
        self.accumulates = range(len(self.inputs))
        self.in_place = self.op.can_run_inplace
        self.choose_layouts()

    def choose_layouts(self) -> None:
        self.outputs[0] = self.outputs[0].ordered(self.inputs[0].order)

    def reads_view(self, position: int, view: View) -> bool:
        return True

    def writes_view(self, position: int, view: View) -> bool:
        return not self.in_place

    def pair(self, position: int, x: Array, y: Array) -> tuple[Array, Array]:
        return x, y

    def forward(self, buffers: Buffers) -> list[Call]:
        pairs = [self.pair(i, x, buffers.outputs[0]) for i, x in enumerate(buffers.inputs)]
        return [call for x, y in pairs for call in self._copy(y, x)]

    def backward(self, buffers: Buffers) -> list[Call]:
        calls = []
        for i, whole in enumerate(buffers.dinputs):
            if whole is not None:
                dx, dy = self.pair(i, whole, buffers.doutputs[0])
                if i in buffers.accumulate:
                    calls += self.backend.add(dx, dy)
                else:
                    calls += (self.backend.fill(whole, 0) if dx.size < whole.size else []) + self._copy(
                        dx, dy
                    )
        return calls

    def _copy(self, target: Array, source: Array) -> list[Call]:
        """Nothing has to move when the memory plan has put the output where the input is."""
        return (
            [] if self.in_place and np.may_share_memory(target, source) else self.backend.copy(target, source)
        )


class Reorder(Copy):
    """Put between two kernels that want different layouts. Its problem's output names the new one.

    Into or out of a view, the order may be the same.
    """

    def choose_layouts(self) -> None:
        self.in_place = False
        self.name = "copy" if self.inputs[0].same_layout(self.outputs[0]) else "reorder"


class Unmoved(Kernel):
    """Stands for an op whose output is a view, so that nothing is left to do."""

    name = "view"

    def forward(self, buffers: Buffers) -> list[Call]:
        return []


class Reshape(Copy):
    reads_view = Kernel.reads_view

    def choose_layouts(self) -> None:
        self.inputs[0] = self.inputs[0].ordered()

    def pair(self, position: int, x: Array, y: Array) -> tuple[Array, Array]:
        return x.reshape(y.shape), y


class Transpose(Copy):
    def choose_layouts(self) -> None:
        # Renaming the axes and leaving the entries where they are costs nothing.
        self.outputs[0] = self.outputs[0].ordered(tuple(map(self.op.order.index, self.inputs[0].order)))
        self.in_place = True

    def pair(self, position: int, x: Array, y: Array) -> tuple[Array, Array]:
        return x.transpose(self.op.order), y


class Slice(Copy):
    def pair(self, position: int, x: Array, y: Array) -> tuple[Array, Array]:
        return x[self.op.region(x.ndim)], y


class Concatenation(Copy):
    def pair(self, position: int, x: Array, y: Array) -> tuple[Array, Array]:
        return x, y[self.op.regions(*[spec.shape for spec in self.inputs])[position]]


class Fill(Kernel):
    name = "fill"

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.backend.fill(buffers.outputs[0], self.op.value)


class Arange(Kernel):
    """One line of numbers is made when the kernel is bound, and copied to all the others."""

    name = "copy"

    def forward(self, buffers: Buffers) -> list[Call]:
        (y,), op = buffers.outputs, self.op
        shape = tuple(size if axis == op.axis else 1 for axis, size in enumerate(y.shape))
        line = self.backend.empty(Spec(shape, y.dtype))
        self.backend.upload(line, replace(op, shape=shape).compute()[0])
        return self.backend.copy(y, line)


MOVERS: dict[type, Any] = {
    ops.Identity: Copy,
    ops.StopGradient: Copy,
    ops.Cast: Copy,
    ops.Reshape: Reshape,
    ops.Transpose: Transpose,
    ops.Slice: Slice,
    ops.Concatenation: Concatenation,
    ops.Constant: Fill,
    ops.Arange: Arange,
}
