"""Products of two activations, as in attention: a batch of matrices, in whatever order they are stored.

y = a b        da = dy b^T        db = a^T dy
"""

import itertools
from collections.abc import Mapping

import numpy as np

from lbref import ops
from lbref.backend import Backend, Buffers, Call, Kernel, Problem, Spec, View
from lbref.ops import Array

from ...copies import copy
from ...gemm.blocking import MC, SMALL, Gemm
from ...gemm.macrokernel import multiply
from ...gemm.microkernel import MR
from ...gemm.partition import blocks, deal, threads_for
from ...jit.unrolled import program
from ...memory import largest
from ...twins import require_float32, twins
from ..broadcasting import repeated, sum_to


@twins.of(ops.MatMul)
class MatMul(Kernel):
    name = "gemm"
    accumulates = (0, 1)

    def __init__(self, problem: Problem, backend: Backend) -> None:
        super().__init__(problem, backend)
        require_float32(problem)
        self.inputs = [x if x.order[-1] >= x.ndim - 2 else x.ordered() for x in self.inputs]
        self.outputs = [self.outputs[0].ordered()]
        (a, b), (y,) = self.inputs, self.outputs
        #: For each way round that the three sizes may be (rows, depth, columns), if B would crowd the cache.
        self.gemms = {
            sizes: Gemm(*sizes)
            for sizes in itertools.permutations((*a.shape[-2:], b.shape[-1]))
            if sizes[1] * sizes[2] > SMALL
        }
        #: The shapes of a and b when they are repeated, to have a matrix for each of y's.
        self.shapes = [(*y.shape[:-2], *x.shape[-2:]) for x in (a, b)]
        whole = [Spec(shape, np.float32) for shape in self.shapes]
        cache = largest(Spec((0,), np.uint8), *[gemm.scratch for gemm in self.gemms.values()])
        self.forward_scratch = {"b": Spec((whole[1].size,), np.float32), "cache": cache}
        self.backward_scratch = {"b": Spec((largest(*whole, y).size,), np.float32), "cache": cache}
        self.backward_scratch |= {
            f"d{i}": own for i, own in enumerate(whole) if own.size != self.inputs[i].size
        }

    def reads_view(self, position: int, view: View) -> bool:
        """A factor's rows may be any distance apart, as those of one head are. Only ``sum_to`` needs more."""
        return 1 in view.strides[-2:] and min(view.shape[-2:]) > 1 and view.shape == self.shapes[position]

    def forward(self, buffers: Buffers) -> list[Call]:
        a, b = map(repeated, buffers.inputs, self.shapes)
        return self.product(buffers.outputs[0], a, b, False, buffers.scratch)

    def backward(self, buffers: Buffers) -> list[Call]:
        (a, b), (dy,), calls = map(repeated, buffers.inputs, self.shapes), buffers.doutputs, []
        for i, factors in enumerate([(dy, b.swapaxes(-1, -2)), (a.swapaxes(-1, -2), dy)]):
            if (dx := buffers.dinputs[i]) is None:
                continue
            view, adding = repeated(dx, self.shapes[i]), i in buffers.accumulate
            if (terms := buffers.scratch.get(f"d{i}")) is None:
                calls += self.product(view, *factors, adding, buffers.scratch)
            else:
                calls += [
                    *self.product(terms, *factors, False, buffers.scratch),
                    sum_to(dx, view, terms, adding),
                ]
        return calls

    def product(self, c: Array, a: Array, b: Array, adding: bool, scratch: Mapping[str, Array]) -> list[Call]:
        """The microkernel's vectors run along the rows of B and C, so those must be contiguous."""
        calls = []
        if not _contiguous_rows(c):
            c, a, b = (x.swapaxes(-1, -2) for x in (c, b, a))
        if not _contiguous_rows(b):
            calls.append(copy(rows := scratch["b"][: b.size].reshape(b.shape), b))
            b = rows
        if gemm := self.gemms.get((*a.shape[-2:], b.shape[-1])):
            for i in np.ndindex(c.shape[:-2]):
                calls += gemm.bind(c[i], a[i], b[i], None, c[i] if adding else None, None, scratch["cache"])
            return calls
        threads, (matrices, height) = threads_for(c.size * a.shape[-1]), c.shape[-3:-1]
        across = 1 if c.ndim > 3 and len(c) >= threads else threads
        batches = blocks(matrices, matrices, parts=across)
        tasks = itertools.product(
            np.ndindex(c.shape[:-3]), batches, blocks(height, MC, MR, -(-across // matrices))
        )
        steps = []
        for outer, batch, run in tasks:
            own = *outer, slice(batch.start, batch.stop), slice(run.start, run.stop)
            steps.append(multiply(c[own], a[own], b[own[:-1]], addend=c[own] if adding else None))
        return [*calls, program([list(itertools.chain(*share)) for share in deal(steps, threads)])]


def _contiguous_rows(matrices: Array) -> bool:
    return matrices.shape[-1] == 1 or matrices.strides[-1] == 4
