"""Sums and products of tensors, by the binary, reduction and matmul primitives."""

from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Problem, Spec, Unsupported
from lbref.ops import Array
from lbref.ops.base import aligned

from .. import native
from ..kernel import FLOAT32, Float32Kernel, twins
from ..primitive import Attributes, primitive, reorder
from .activations import RELU, flat, relu_backward


class Entrywise(Float32Kernel):
    """All the tensors take the layout of the first."""

    name = "binary"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        if any(x.shape != self.outputs[0].shape for x in self.inputs):
            raise Unsupported("its inputs must have one shape")
        self.outputs[0] = self.inputs[0]
        self.inputs = [self.inputs[0]] * len(self.inputs)
        self.flat = flat(self.inputs[0])


@twins.of(ops.Sum)
@twins.of(ops.Sum, ops.Relu)
class Sum(Entrywise):
    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        if len(self.inputs) < 2:
            raise Unsupported("a sum of one term has nothing to add")
        self.relu = isinstance(self.op, ops.Chain)
        self.name += "+relu" * self.relu
        self.needs_inputs, self.accumulates = [], range(len(self.inputs))
        if self.relu:
            self.needs_outputs, self.backward_scratch = [0], {"gated": self.outputs[0]}

    def forward(self, buffers: Buffers) -> list[Call]:
        (total, *terms), y, calls = buffers.inputs, buffers.outputs[0], []
        for i, term in enumerate(terms, 1):
            attributes = Attributes((RELU,) * (self.relu and i == len(terms)))
            add = primitive("binary", native.ADD, self.flat, self.flat, self.flat, attributes=attributes)
            calls.append(add.bind(src=total, src_1=term, dst=y))
            total = y
        return calls

    def backward(self, buffers: Buffers) -> list[Call]:
        dy, calls = buffers.doutputs[0], []
        if self.relu:
            calls.append(relu_backward(self.flat, buffers.outputs[0], dy, buffers.scratch["gated"]))
            dy = buffers.scratch["gated"]
        for i, dx in enumerate(buffers.dinputs):
            if dx is not None:
                calls += (self.backend.add if i in buffers.accumulate else self.backend.copy)(dx, dy)
        return calls


@twins.of(ops.Multiply)
class Multiply(Entrywise):
    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.multiply = primitive("binary", native.MULTIPLY, self.flat, self.flat, self.flat)

    def forward(self, buffers: Buffers) -> list[Call]:
        return [self.multiply.bind(src=buffers.inputs[0], src_1=buffers.inputs[1], dst=buffers.outputs[0])]

    def backward(self, buffers: Buffers) -> list[Call]:
        pairs = zip(buffers.dinputs, reversed(buffers.inputs))
        dy = buffers.doutputs[0]
        return [self.multiply.bind(src=dy, src_1=other, dst=dx) for dx, other in pairs if dx is not None]


@twins.of(ops.Scale)
class Scale(Entrywise):
    """The eltwise algorithm "linear" is alpha x + beta."""

    name, in_place = "eltwise", True

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        settings = native.FORWARD_INFERENCE, native.LINEAR, self.flat, self.flat, float(self.op.constant), 0.0
        self.scale, self.needs_inputs = primitive("eltwise_forward", *settings), []

    def forward(self, buffers: Buffers) -> list[Call]:
        return [self.scale.bind(src=buffers.inputs[0], dst=buffers.outputs[0])]

    def backward(self, buffers: Buffers) -> list[Call]:
        return [self.scale.bind(src=buffers.doutputs[0], dst=buffers.dinputs[0])]


def sum_to(target: Array, source: Array) -> Call:
    """The adjoint of broadcasting: a sum over the axes along which ``target`` has size 1."""
    target = aligned(target, source.ndim)
    if target.shape == source.shape:
        return reorder(target, source)
    return primitive("reduction", native.REDUCE_SUM, source, target, 0.0, 0.0).bind(src=source, dst=target)


class Broadcasting(Float32Kernel):
    """A primitive broadcasts the axes of size 1, but its tensors must have equally many axes."""

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.inputs = [spec.ordered() for spec in self.inputs]
        if self.outputs[0].ndim > 5:
            raise Unsupported(f"its reduction has at most 5 axes, not {self.outputs[0].ndim}")

    def operands(self, buffers: Buffers) -> list[Array]:
        return [aligned(x, self.outputs[0].ndim) for x in buffers.inputs]


@twins.of(ops.Add)
class Add(Broadcasting):
    name = "binary"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.needs_inputs = []

    def forward(self, buffers: Buffers) -> list[Call]:
        # Only the second operand broadcasts in oneDNN's quick kernels.
        (b, a), y = sorted(self.operands(buffers), key=np.size), buffers.outputs[0]
        return [primitive("binary", native.ADD, a, b, y).bind(src=a, src_1=b, dst=y)]

    def backward(self, buffers: Buffers) -> list[Call]:
        return [sum_to(dx, buffers.doutputs[0]) for dx in buffers.dinputs if dx is not None]


def matmul(y: Array, a: Array, b: Array) -> Call:
    """A transposed factor needs no copy, since its strides say so."""
    return primitive("matmul", a, b, None, y).bind(src=a, weights=b, dst=y)


@twins.of(ops.MatMul)
class MatMul(Broadcasting):
    name = "matmul"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        # A factor that was broadcast gets a gradient for each of its uses, and then their sum.
        for i, spec in enumerate(self.inputs):
            uses = Spec((*self.outputs[0].shape[:-2], *spec.shape[-2:]), FLOAT32)
            if problem.wanted[i] and uses.size > spec.size:
                self.backward_scratch[f"uses {i}"] = uses

    def forward(self, buffers: Buffers) -> list[Call]:
        return [matmul(buffers.outputs[0], *self.operands(buffers))]

    def backward(self, buffers: Buffers) -> list[Call]:
        (a, b), dy, calls = self.operands(buffers), buffers.doutputs[0], []
        for i, (dx, factors) in enumerate(zip(buffers.dinputs, [(dy, b.mT), (a.mT, dy)])):
            if (uses := buffers.scratch.get(f"uses {i}")) is not None:
                calls += [matmul(uses, *factors), sum_to(dx, uses)]
            elif dx is not None:
                calls.append(matmul(aligned(dx, dy.ndim), *factors))
        return calls
