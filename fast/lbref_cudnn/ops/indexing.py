"""Picking entries, in whatever order the input is stored. No loop needs an atomic addition."""

from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Kernel, Problem, Spec
from lbref.ops.base import array_axis

from ..kernel import around, require_indexable, twins
from ..loops import Loop, offset


class InOrder(Kernel):
    """For real or integer tensors. The output is stored in the order of the first input."""

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.gpu, self.needs_inputs, self.accumulates = backend.gpu, range(1, len(self.inputs)), (0,)
        self.outputs[0] = self.laid_out(self.outputs[0], self.inputs[0])
        for spec in (*self.inputs, *self.outputs):
            require_indexable(spec)

    def laid_out(self, y: Spec, x: Spec) -> Spec:
        return y.ordered(x.order)

    def sizes(self, spec: Spec) -> dict[str, int]:
        """Its memory is (outer, size, inner), around the op's axis."""
        return dict(zip(("size", "inner"), around(spec, array_axis(self.op.axis, spec.ndim))[1:]))


def wide(dtype: np.dtype) -> str:
    """The C type in which a long sum is kept."""
    return "double" if dtype.kind == "f" else "long long"


def stored(spec: Spec, values: Any) -> list[Any]:
    """Something for each axis, in memory order."""
    return [values[axis] for axis in spec.order]


@twins.of(ops.Resample)
class Resample(InOrder):
    """A thread goes through its output's terms, with a loop for each table. Backward has the adjoint's."""

    name = "resample"

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.apply(
            self.op, *self.inputs, *self.outputs, x=buffers.inputs[0], y=buffers.outputs[0], add=False
        )

    def backward(self, buffers: Buffers) -> list[Call]:
        (dx,), (dy,), add = buffers.dinputs, buffers.doutputs, 0 in buffers.accumulate
        return self.apply(self.op.adjoint, *self.outputs, *self.inputs, x=dy, y=dx, add=add)

    def apply(self, op: ops.Resample, source: Spec, target: Spec, **variables: Any) -> list[Call]:
        plain = [0 if axis in op.along else stride for axis, stride in enumerate(source.strides)]
        at, sizes = offset("i", stored(target, target.shape), stored(target, plain))
        rows, loops, weight = "", "", "1"
        for axis, table in op.along.items():
            a = target.order.index(axis)
            rows += f"const int *row{a} = starts{a} + i / i{a}_inner % i{a}_size;\n"
            loops += f"for (int t{a} = row{a}[0]; t{a} < row{a}[1]; t{a}++)\n"
            at, weight = f"{at} + offsets{a}[t{a}]", f"{weight} * weights{a}[t{a}]"
            arrays = {
                "starts": table.starts.astype(np.int32),
                "offsets": (table.columns * source.strides[axis]).astype(np.int32),
                "weights": table.weights.astype(source.dtype),
            }
            variables |= {f"{name}{a}": self.gpu.cupy.asarray(array) for name, array in arrays.items()}
        body = f"""
        {rows}{"T" if source.dtype.kind == "f" else wide(source.dtype)} sum = 0;
        bool empty = true;
        {loops}{{ sum += {weight} * x[{at}]; empty = false; }}
        y[i] = (empty ? value[0] : sum) + (add ? y[i] : 0);
        """
        value = self.gpu.cupy.asarray(np.array([op.value], source.dtype))
        return Loop("resample", body)(self.gpu, target.size, **variables, **sizes, value=value)


# Entry ``at`` of the tensor that has an index for each entry points at row ``row`` of the other.
INDEX = """
long long row = indices[{offset}];
if (wraps && row < 0) row += size;
const bool valid = row >= 0 && row < size;
"""
GATHER = (
    "const int at = i;"
    + INDEX
    + """
y[i] = (valid ? x[(i / inner / count * size + row) * inner + i % inner] : 0) + (add ? y[i] : 0);
"""
)
# A thread has a whole line along the axis, and adds to it in order.
SCATTER = (
    """
for (int k = 0; k < count; k++) {{
    const int at = (i / inner * count + k) * inner + i % inner;"""
    + INDEX
    + """
    if (valid) y[(i / inner * size + row) * inner + i % inner] += x[at];
}}
"""
)


@twins.of(ops.Gather)
@twins.of(ops.Scatter)
class Indexed(InOrder):
    """Each is the other's backward pass."""

    name = "indexed"

    def forward(self, buffers: Buffers) -> list[Call]:
        x, indices = buffers.inputs
        return self.move(isinstance(self.op, ops.Gather), x, indices, buffers.outputs[0], False)

    def backward(self, buffers: Buffers) -> list[Call]:
        dy, dx, add = buffers.doutputs[0], buffers.dinputs[0], 0 in buffers.accumulate
        return self.move(isinstance(self.op, ops.Scatter), dy, buffers.inputs[1], dx, add)

    def move(self, gathers: bool, x: Any, indices: Any, y: Any, add: bool) -> list[Call]:
        (first, own), (last,) = self.inputs, self.outputs
        indexed, other = (last, first) if isinstance(self.op, ops.Gather) else (first, last)
        steps = [stride * (size > 1) for size, stride in zip(own.shape, own.strides)]
        at, variables = offset("at", stored(indexed, indexed.shape), stored(indexed, steps))
        count = self.sizes(indexed)["size"]
        variables |= {"x": x, "indices": indices, "y": y, "count": count, "wraps": self.op.outside == "error"}
        variables |= self.sizes(other)
        if gathers:
            return Loop("gather", GATHER.format(offset=at))(self.gpu, y.size, **variables, add=add)
        scatter = Loop("scatter", SCATTER.format(offset=at))(self.gpu, x.size // count, **variables)
        return scatter if add else self.backend.fill(y, 0) + scatter


# An entry's rank is the number of entries ahead of it. Most threads soon have counted k, and stop.
RANK = Loop(
    "rank",
    """
    const int own = i / inner % size;
    const T value = x[i];
    int rank = 0;
    for (int j = 0; j < size && rank < k; j++) {
        const T other = x[i + (j - own) * inner];
        rank += value == value ? !(other <= value) || (other == value && j < own) : other != other && j < own;
    }
    if (rank < k) y[(i / inner / size * k + rank) * inner + i % inner] = own;
    """,
)


@twins.of(ops.TopK)
class TopK(InOrder):
    name = "top_k"

    def forward(self, buffers: Buffers) -> list[Call]:
        (x,), (y,) = buffers.inputs, buffers.outputs
        return RANK(self.gpu, x.size, x=x, y=y, k=self.op.k, **self.sizes(self.inputs[0]))
