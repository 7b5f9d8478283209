"""Upsampling in 1 to 3 dimensions, with the channels last."""

from typing import Any

from lbref import ops
from lbref.backend import Buffers, Call, Kernel, Problem, Unsupported
from lbref.ops.tables import identity, resizing

from .. import native
from ..kernel import Float32Kernel, Guarded, Pass, scratch_for, twins
from ..primitive import primitive


def mode_of(problem: Problem) -> str:
    """oneDNN finds its coordinates in float32, so those must be exact, or far from a tie."""
    (x,), (y,), (channels, *spatial) = problem.inputs, problem.outputs, problem.op.tables or [None]
    if not channels and 1 <= len(spatial) <= 3 and x.dtype.kind == "f":
        sizes = list(zip(x.shape[2:], y.shape[2:]))
        tables = [table or identity(size) for table, size in zip(spatial, x.shape[2:])]
        for mode, coordinates, factors in (
            ("nearest", "asymmetric", range(1, 17)),
            ("linear", "half_pixel", (1, 2, 4, 8)),
        ):
            if all(count / size in factors for size, count in sizes) and tables == [
                resizing(size, count, mode, coordinates) for size, count in sizes
            ]:
                return mode
    raise Unsupported("it only upsamples: to the nearest by whole factors, or linearly by 2, 4 or 8")


class Resampling(Float32Kernel):
    name = "resampling"

    def __init__(self, problem: Problem, backend: Any, mode: str) -> None:
        super().__init__(problem, backend)
        x = self.inputs[0] = self.inputs[0].channels_last()
        y = self.outputs[0] = self.outputs[0].channels_last()
        arguments = native.RESAMPLING[mode], None, x, y  # the factors follow from the shapes
        self.ahead = Pass(primitive("resampling_forward", self.propagation, *arguments))
        self.forward_scratch, self.needs_inputs = scratch_for(self.ahead), []
        if problem.training:
            self.back = Pass(primitive("resampling_backward", *arguments, self.ahead.primitive))
            self.backward_scratch = scratch_for(self.back)

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.ahead.bind(buffers.scratch, src=buffers.inputs[0], dst=buffers.outputs[0])

    def backward(self, buffers: Buffers) -> list[Call]:
        return self.back.bind(buffers.scratch, diff_dst=buffers.doutputs[0], diff_src=buffers.dinputs[0])


@twins.of(ops.Resample)
def resample(problem: Problem, backend: Any) -> Kernel:
    """At an edge, a linear tap has weight 0, which would turn an infinity into a NaN."""
    kernel = Resampling(problem, backend, mode := mode_of(problem))
    return Guarded(kernel) if mode == "linear" else kernel
