"""Sums and means over any axes. oneDNN's maximum and minimum would drop a NaN."""

from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Problem, Unsupported

from .. import native
from ..kernel import Float32Kernel, twins
from ..primitive import Attributes, primitive

#: It adds in float32, term by term, which loses too much over more terms than this.
MOST_TERMS = 4096


@twins.of(ops.Reduce)
@twins.of(ops.BatchSum)
class Reduce(Float32Kernel):
    name = "reduction"

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        (x,), (y,) = self.inputs, self.outputs
        if (
            self.op.mode not in native.REDUCTIONS
            or x.dtype.kind != "f"
            or not 1 < x.size // y.size <= MOST_TERMS
        ):
            raise Unsupported(f"it only takes the sum or mean of 2 to {MOST_TERMS} real numbers")
        self.axes, self.needs_inputs = self.op.reduced(x.ndim), []
        self.outputs[0] = y.reduced_from(x, self.axes)

    def stored(self, x: Any, y: Any) -> tuple[Any, Any]:
        """Both with as many axes, in memory order."""
        y = y if y.ndim == x.ndim else np.expand_dims(y, self.axes)
        x, y = map(self.inputs[0].stored, (x, y))
        return x, y.ravel().reshape(y.shape)

    def forward(self, buffers: Buffers) -> list[Call]:
        x, y = self.stored(*buffers.inputs, *buffers.outputs)
        return [primitive("reduction", native.REDUCTIONS[self.op.mode], x, y, 0.0, 0.0).bind(src=x, dst=y)]

    def backward(self, buffers: Buffers) -> list[Call]:
        """Only a binary primitive broadcasts, so dy is added to zeros."""
        dx, dy = self.stored(*buffers.dinputs, *buffers.doutputs)
        scale = Attributes(
            (("eltwise", native.LINEAR, dy.size / dx.size if self.op.mode == "mean" else 1.0, 0.0),)
        )
        spread = primitive("binary", native.ADD, dx, dy, dx, attributes=scale)
        return [*self.backend.fill(dx, 0), spread.bind(src=dx, src_1=dy, dst=dx)]
