"""Group norm and its parts, with channels first or last. Each sum over a group is a ``Total``."""

from math import prod
from typing import Any

from lbref import ops
from lbref.backend import Buffers, Call, Problem, Spec

from ..kernel import GpuKernel, around, shared_scratch, twins
from ..loops import Loop
from ..totals import Total, summing

# In a sum over the terms k of the group c: the position and the channel of a term.
AT = "(last ? (c / groups * positions + k / size) * channels + c % groups * size + k % size : at)"
CHANNEL = "(c % groups * size + (last ? k % size : k / positions))"
SHIFTED = f"(x[{AT}] - (centre ? centre[c] : 0))"
SCALED = f"(dy[{AT}] * (scale ? scale[{CHANNEL}] : 1))"
OFFSETS, SQUARES = summing("group_offsets", SHIFTED), summing("group_squares", f"{SHIFTED} * {SHIFTED}")
GRADIENTS = summing("group_gradients", SCALED)
PRODUCTS = summing("group_products", f"{SCALED} * ({SHIFTED} - offset[c])")

# In a sum over the entries of the channel c.
GROUP = "(at / (positions * channels) * groups + c / size)"
DSCALE = summing("group_dscale", f"dy[at] * (x[at] - centre[{GROUP}] - offset[{GROUP}]) * inverse[{GROUP}]")

# For the entry i: its channel c and its group g.
ENTRY = """
    const int c = last ? i % channels : i / positions % channels;
    const int g = i / (positions * channels) * groups + c / size;
"""
INVERSE = Loop("group_inverse", "inverse[i] = 1 / sqrt(square[i] - offset[i] * offset[i] + epsilon);")
NORMALIZE = Loop(
    "group_normalize",
    ENTRY
    + "y[i] = (x[i] - centre[g] - offset[g]) * inverse[g] * (scale ? scale[c] : 1) + (bias ? bias[c] : 0);",
)
# From the sums of scale * dy, and of that times x - mean, to the gradients of the three moments.
DMOMENTS = Loop(
    "group_dmoments",
    """
    const T dmean = -inverse[i] * plain[i];
    const T dvariance = -inverse[i] * inverse[i] * inverse[i] * weighted[i] / 2;
    if (dcentre) dcentre[i] = dmean;
    if (doffset) doffset[i] = dmean - 2 * offset[i] * dvariance;
    if (dsquare) dsquare[i] = dvariance;
    """,
)
# The gradient of x: directly if there is a dy, and through whichever moments have one.
BACK = Loop(
    "group_back",
    ENTRY
    + """
    const T through = (doffset ? doffset[g] : 0) + (dsquare ? 2 * (x[i] - centre[g]) * dsquare[g] : 0);
    const T direct = dy ? dy[i] * inverse[g] * (scale ? scale[c] : 1) : 0;
    dx[i] = direct + through / (size * positions) + (add ? dx[i] : 0);
    """,
)
DCENTRE = Loop(
    "group_dcentre", "dcentre[i] = -(doffset ? doffset[i] : 0) - (dsquare ? 2 * offset[i] * dsquare[i] : 0);"
)


class Grouped(GpuKernel):
    name = "group_norm"
    accumulates = (0,)

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        x, size = self.inputs[0], int(self.op.group_size)
        self.row_major()
        self.inputs[0] = x.channels_last() if (last := x.same_layout(x.channels_last())) else x.ordered()
        groups, self.entries = x.shape[1] // size, self.op.entries(x.shape)
        self.sizes = {
            "last": last,
            "channels": x.shape[1],
            "groups": groups,
            "size": size,
            "positions": prod(x.shape[2:]),
        }
        self.statistic = Spec((x.shape[0], groups), self.dtype)
        self.total = Total(1, self.statistic.size, self.entries)
        self.forward_scratch = self.total.scratch

    def measure(self, scratch: Any, x: Any, centre: Any, *moments: Any) -> list[Call]:
        """The mean of x - centre, and of its square if there is room for that."""
        own = {"x": x, "centre": centre, "divisor": self.entries, **self.sizes}
        return [
            call
            for y, term in zip(moments, (OFFSETS, SQUARES))
            for call in self.total(self.gpu, y, scratch, term, **own)
        ]


@twins.of(ops.GroupMean)
@twins.of(ops.GroupMoments)
class Moments(Grouped):
    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.needs_outputs = (0,)

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.measure(buffers.scratch, *[*buffers.inputs, None][:2], *buffers.outputs)

    def backward(self, buffers: Buffers) -> list[Call]:
        (x, centre), (dx, dcentre), calls = buffers.inputs, buffers.dinputs, []
        seeds = dict(zip(("doffset", "dsquare"), buffers.doutputs))
        if dx is not None:
            own = {"dy": None, "inverse": None, "scale": None, "add": 0 in buffers.accumulate}
            calls += BACK(self.gpu, x.size, x=x, dx=dx, centre=centre, **seeds, **own, **self.sizes)
        if dcentre is not None:
            calls += DCENTRE(self.gpu, centre.size, dcentre=dcentre, offset=buffers.outputs[0], **seeds)
        return calls


@twins.of(ops.GroupNorm)
@twins.of(ops.GroupNormalize)
class Normalize(Grouped):
    """As a whole group norm, it measures the moments too, and keeps them and their gradients to itself."""

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.outputs[0], self.measures = self.inputs[0], len(self.inputs) == 3
        self.by_channel = Total(*around(self.inputs[0], 1))
        self.saved = dict.fromkeys(
            ["inverse", *["centre", "offset", "square"] * self.measures], self.statistic
        )
        sums = dict.fromkeys(["plain", "weighted", *["doffset", "dsquare"] * self.measures], self.statistic)
        self.backward_scratch = shared_scratch([self.total, self.by_channel]) | sums

    def arrays(self, buffers: Buffers) -> dict[str, Any]:
        return dict(zip(self.op.input_names(len(self.inputs)), buffers.inputs)) | dict(buffers.saved)

    def forward(self, buffers: Buffers) -> list[Call]:
        own, (y,), calls = self.arrays(buffers), buffers.outputs, []
        if self.measures:
            calls += self.measure(buffers.scratch, own["x"], None, own["centre"])
            calls += self.measure(buffers.scratch, own["x"], own["centre"], own["offset"], own["square"])
        calls += INVERSE(self.gpu, self.statistic.size, **own, epsilon=float(self.op.epsilon))
        return calls + NORMALIZE(self.gpu, y.size, y=y, **own, **self.sizes)

    def backward(self, buffers: Buffers) -> list[Call]:
        (dx, *dmoments, dscale, dbias), (dy,), scratch = buffers.dinputs, buffers.doutputs, buffers.scratch
        own, sums = (
            self.arrays(buffers) | self.sizes | {"dy": dy},
            {x: scratch[x] for x in ("plain", "weighted")},
        )
        through = {name: scratch.get(name) for name in ("doffset", "dsquare")}
        targets = dict(zip(("dcentre", *through), dmoments or (None, *through.values())))
        calls = self.total(self.gpu, sums["plain"], scratch, GRADIENTS, **own)
        calls += self.total(self.gpu, sums["weighted"], scratch, PRODUCTS, **own)
        calls += DMOMENTS(self.gpu, self.statistic.size, **own, **sums, **targets)
        if dx is not None:
            calls += BACK(self.gpu, dx.size, dx=dx, **own, **through, add=0 in buffers.accumulate)
        if dscale is not None:
            calls += self.by_channel(self.gpu, dscale, scratch, DSCALE, **own)
        if dbias is not None:
            calls += self.by_channel(self.gpu, dbias, scratch, x=dy)
        return calls
