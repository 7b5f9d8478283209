"""Entry-by-entry arithmetic, and the kernel that every entrywise twin is made from."""

from typing import Any, ClassVar

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Unsupported

from ..jit.loop import helper
from ..jit.vectors import maximum, where
from ..twins import twins
from .base import Formula, LoopKernel, entrywise, gradients, same


class Entrywise(LoopKernel):
    """``y = formula(*inputs, *settings)``, and ``gradients = derivative(dy, *kept, *settings)``.

    ``kept`` is what the op's ``backward_needs`` lists, and ``settings`` names some of its fields.
    """

    in_place = True
    formula: ClassVar[Formula]
    derivative: ClassVar[Formula]
    settings: ClassVar[tuple[str, ...]] = ()

    def plan(self) -> None:
        if len({x.shape for x in self.inputs}) > 1:
            raise Unsupported("its inputs must have one shape")
        self.lay_out(self.inputs[0].order, range(len(self.inputs)))
        needs, names = self.op.backward_needs or (), self.op.input_names(len(self.inputs))
        self.needs_inputs = [i for i, name in enumerate(names) if name in needs]
        self.needs_outputs = [0] if "y" in needs else []

    def numbers(self) -> list[float]:
        return [float(getattr(self.op, name)) for name in self.settings]

    def forward(self, buffers: Buffers) -> list[Call]:
        operands = *buffers.inputs, *self.numbers()
        return [entrywise(type(self).formula, self.inputs[0].size, operands, buffers.outputs)]

    def backward(self, buffers: Buffers) -> list[Call]:
        kept = [buffers.inputs[i] for i in self.needs_inputs] + [
            buffers.outputs[i] for i in self.needs_outputs
        ]
        operands = buffers.doutputs[0], *kept, *self.numbers()
        targets = gradients(buffers, *range(len(self.inputs)))
        return [entrywise(type(self).derivative, self.inputs[0].size, operands, *targets)]


@helper
def product(a: Any, b: Any) -> Any:
    return a * b


@helper
def add_up(*terms: Any) -> Any:
    y = terms[0]
    for i in range(1, len(terms)):
        y += terms[i]
    return y


@helper
def where_positive(dy: Any, y: Any) -> Any:
    return where(y > 0, dy, 0)


@twins.of(ops.Sum)
class Sum(Entrywise):
    formula, derivative = add_up, same

    def backward(self, buffers: Buffers) -> list[Call]:
        (dy,), (targets, adding) = buffers.doutputs, gradients(buffers, *range(len(self.inputs)))
        moved = [dx if dx is not None and not np.may_share_memory(dx, dy) else None for dx in targets]
        return [entrywise(same, dy.size, [dy], moved, adding)] if any(dx is not None for dx in moved) else []


@twins.of(ops.Sum, ops.Relu)
class SumRelu(Entrywise):
    @helper
    def formula(*terms: Any) -> Any:
        return maximum(add_up(*terms), 0)

    derivative = where_positive

    def plan(self) -> None:
        super().plan()
        self.needs_outputs = [0]


@twins.of(ops.Multiply)
class Multiply(Entrywise):
    formula = product

    @helper
    def derivative(dy: Any, a: Any, b: Any) -> Any:
        return dy * b, dy * a


@twins.of(ops.Scale)
class Scale(Entrywise):
    formula = derivative = product
    settings = ("constant",)
