"""Layer and RMS norm, with one team of threads for each row."""

from math import prod
from typing import Any

from lbref import ops
from lbref.backend import Buffers, Call, Problem, Spec

from ..kernel import GpuKernel, twins
from ..loops import Loop, team_for
from ..totals import Total, summing

ROW_MEAN = """
    #define EACH_ENTRY for (int c = member, at; at = i * width + c, c < width; c += TEAM)
    #define ROW_MEAN(name, term) \\
        double name##_sum = 0; EACH_ENTRY name##_sum += term; const T name = TEAM_SUM(name##_sum) / width
"""

LAYER_NORM = Loop(
    "layer_norm",
    ROW_MEAN
    + """
    ROW_MEAN(mean, centred ? x[at] : 0);
    ROW_MEAN(variance, (x[at] - mean) * (x[at] - mean));
    const T inverse = 1 / sqrt(variance + epsilon);
    EACH_ENTRY y[at] = (scale ? scale[c] : 1) * ((x[at] - mean) * inverse) + (bias ? bias[c] : 0);
    if (means && member == 0) means[i] = mean, inverses[i] = inverse;
    """,
)

LAYER_NORM_BACK = Loop(
    "layer_norm_back",
    ROW_MEAN
    + """
    const T mean = means[i], inverse = inverses[i];
    #define NORMALIZED ((x[at] - mean) * inverse)
    // It is rounded alike in each use, so that equal terms cancel exactly.
    #define D (scale ? fma(scale[c], dy[at], (T)0) : dy[at])
    ROW_MEAN(shift, centred ? D : 0);
    ROW_MEAN(stretch, D * NORMALIZED);
    EACH_ENTRY dx[at] = (D - shift - NORMALIZED * stretch) * inverse + (add ? dx[at] : 0);
    """,
)
NORMALIZED_PRODUCTS = summing("normalized_products", "dy[at] * ((x[at] - means[k]) * inverses[k])")


@twins.of(ops.LayerNorm)
@twins.of(ops.RMSNorm)
class LayerNorm(GpuKernel):
    name = "layer_norm"
    accumulates = (0,)

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.row_major()
        x, self.needs_inputs = self.inputs[0], (0, 1)
        width = prod(x.shape[len(self.op.shared_axes(x.ndim)) :])
        self.rows, self.sizes = (
            x.size // width,
            {"width": width, "centred": self.op.centred, **team_for(width, 1)},
        )
        self.total = Total(self.rows, width, 1)
        if problem.training:
            self.saved = dict.fromkeys(("means", "inverses"), Spec((self.rows,), self.dtype))
            self.backward_scratch = self.total.scratch

    def forward(self, buffers: Buffers) -> list[Call]:
        arrays = dict(zip(("x", "scale", "bias", "y"), (*buffers.inputs, *buffers.outputs)))
        arrays |= {"means": None, "inverses": None, **buffers.saved}
        return LAYER_NORM(self.gpu, self.rows, **arrays, **self.sizes, epsilon=float(self.op.epsilon))

    def backward(self, buffers: Buffers) -> list[Call]:
        (x, scale, _), (dy,), (dx, dscale, dbias) = buffers.inputs, buffers.doutputs, buffers.dinputs
        calls, arrays, add = [], {"x": x, "dy": dy, **buffers.saved}, 0 in buffers.accumulate
        if dx is not None:
            calls += LAYER_NORM_BACK(self.gpu, self.rows, **arrays, **self.sizes, scale=scale, dx=dx, add=add)
        if dscale is not None:
            calls += self.total(self.gpu, dscale, buffers.scratch, NORMALIZED_PRODUCTS, **arrays)
        if dbias is not None:
            calls += self.total(self.gpu, dbias, buffers.scratch, x=dy)
        return calls
