"""Matrix products through cuBLAS, and table look-ups whose gradient needs no atomic additions."""

from math import prod
from typing import Any

from lbref import ops
from lbref.backend import Buffers, Call, Problem, Spec
from lbref.ops.formula import padded_shape

from ..kernel import GpuKernel, optional, require_indexable, shared_scratch, twins
from ..loops import Loop
from ..products import OuterProducts, product
from ..totals import BroadcastTotal, Total
from .scale_bias import add_bias


@twins.of(ops.FullyConnected)
@twins.of(ops.ChannelwiseFullyConnected)
class FullyConnected(GpuKernel):
    name = "cublas"
    accumulates = (0, 1)

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.row_major()
        self.multiplies()
        self.needs_inputs = (0, 1)
        self.rows = prod(self.inputs[0].shape[: self.op.kept_axes])
        neurons, features = self.inputs[1].shape
        self.bias_gradient = Total(self.rows, neurons, 1)
        self.matrix_gradient = OuterProducts(backend, self.rows, neurons, features, self.dtype)
        if problem.wanted[1]:
            self.backward_scratch |= self.matrix_gradient.scratch
        if optional(problem.wanted, 2):
            self.backward_scratch |= self.bias_gradient.scratch

    def forward(self, buffers: Buffers) -> list[Call]:
        x, matrix, bias, y = *buffers.inputs[:2], optional(buffers.inputs, 2), buffers.outputs[0]
        calls = product(self.backend, x.reshape(self.rows, -1), matrix, y, transpose_b=True)
        return calls + add_bias(self, y, bias, inner=1)

    def backward(self, buffers: Buffers) -> list[Call]:
        x, matrix = buffers.inputs[0].reshape(self.rows, -1), buffers.inputs[1]
        dy = buffers.doutputs[0].reshape(self.rows, -1)
        dx, dmatrix, dbias = (optional(buffers.dinputs, i) for i in range(3))
        calls = []
        if dx is not None:
            calls += product(self.backend, dy, matrix, dx, add=0 in buffers.accumulate)
        if dmatrix is not None:
            calls += self.matrix_gradient(dy, x, dmatrix, buffers.scratch, add=1 in buffers.accumulate)
        if dbias is not None:
            calls += self.bias_gradient(self.gpu, dbias, buffers.scratch, x=dy)
        return calls


@twins.of(ops.MatMul)
class MatMul(GpuKernel):
    """cuBLAS steps through its matrices at one stride, so a factor that broadcasts is copied out in full."""

    name = "cublas"
    accumulates = (0, 1)

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.row_major()
        self.multiplies()
        (y,) = self.outputs
        self.shapes, self.sums = [padded_shape(x.shape, y.ndim) for x in self.inputs], {}
        for i, shape in enumerate(self.shapes):
            if shape[:-2] != y.shape[:-2]:
                full = self.forward_scratch[f"full{i}"] = Spec(y.shape[:-2] + shape[-2:], self.dtype)
                require_indexable(full)
                self.sums[i] = BroadcastTotal(full, shape)
        if self.sums:
            self.backward_scratch = self.forward_scratch | shared_scratch(s.total for s in self.sums.values())

    def factor(self, buffers: Buffers, i: int) -> tuple[Any, list[Call]]:
        x, full = buffers.inputs[i].reshape(self.shapes[i]), buffers.scratch.get(f"full{i}")
        return (x, []) if full is None else (full, self.backend.copy(full, x))

    def forward(self, buffers: Buffers) -> list[Call]:
        (a, copy_a), (b, copy_b) = self.factor(buffers, 0), self.factor(buffers, 1)
        return copy_a + copy_b + product(self.backend, a, b, buffers.outputs[0])

    def backward(self, buffers: Buffers) -> list[Call]:
        calls, (dy,) = [], buffers.doutputs
        for i, dx in enumerate(buffers.dinputs):
            if dx is None:
                continue
            (other, copy), add = self.factor(buffers, 1 - i), i in buffers.accumulate
            left, right = (other, dy) if i else (dy, other)  # da = dy b^T, and db = a^T dy
            full = buffers.scratch.get(f"full{i}", dx)
            calls += copy + product(self.backend, left, right, full, i == 1, i == 0, add and full is dx)
            if full is not dx:
                calls += self.sums[i](self.gpu, dx, buffers.scratch, full, add)
        return calls


LOOK_UP = Loop("look_up", "y[i] = table[(int)indices[i / width] * width + i % width];")

# Each chunk of the look-ups adds into a table of its own, and in it each row belongs to one lane of threads.
# So no two threads ever add to the same entry, and the sums come out the same every time.
COLLECT = Loop(
    "collect",
    """
    const int column = i % width, lane = i / width % lanes, chunk = i / width / lanes;
    for (long long k = chunk; k < count; k += chunks) {
        const int row = (int)indices[k];
        if (row % lanes == lane && row != padding_idx)
            tables[(chunk * rows + row) * width + column] += dy[k * width + column];
    }
    """,
)


@twins.of(ops.Embedding)
class Embedding(GpuKernel):
    name = "embedding"

    LANES, CHUNK, TABLE_ENTRIES = 32, 32, 1 << 22

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.row_major()
        self.needs_inputs = (0,)
        indices, table = self.inputs
        self.chunks = max(min(indices.size // self.CHUNK, self.TABLE_ENTRIES // table.size), 1)
        self.total = Total(self.chunks, table.size, 1)
        self.backward_scratch = {"tables": Spec((self.chunks, table.size), self.dtype), **self.total.scratch}

    def forward(self, buffers: Buffers) -> list[Call]:
        (indices, table), (y,) = buffers.inputs, buffers.outputs
        return LOOK_UP(self.gpu, y.size, indices=indices, table=table, y=y, width=table.shape[1])

    def backward(self, buffers: Buffers) -> list[Call]:
        indices, tables, dtable = buffers.inputs[0], buffers.scratch["tables"], buffers.dinputs[1]
        (rows, width), padding_idx = dtable.shape, self.op.padding_idx
        lanes = min(rows, self.LANES)
        collect = COLLECT(
            self.gpu,
            self.chunks * lanes * width,
            indices=indices,
            dy=buffers.doutputs[0],
            tables=tables,
            count=indices.size,
            chunks=self.chunks,
            lanes=lanes,
            rows=rows,
            width=width,
            padding_idx=-1 if padding_idx is None else int(padding_idx),
        )
        return (
            self.backend.fill(tables, 0) + collect + self.total(self.gpu, dtable, buffers.scratch, x=tables)
        )
