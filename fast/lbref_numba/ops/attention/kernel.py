"""Plans the tiled passes. The shapes alone fix the tasks, so any number of threads gives the same bits."""

from math import prod
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Backend, Buffers, Call, Kernel, Problem, Spec
from lbref.ops import Array

from ...gemm.blocking import add_rows
from ...gemm.partition import blocks, threads_for
from ...jit.unrolled import program
from ...twins import require_float32, twins
from ..broadcasting import repeated, sum_to
from . import passes
from .strip import Settings, Sizes, workspace

Q, K, V, LENGTHS, BIAS = range(5)
#: With fewer heads than this in the whole batch, each head's queries are dealt out to several tasks,
LEAST_TASKS = 8
#: which get at least so many.
LEAST_QUERIES = 256


@twins.of(ops.Attention)
class Attention(Kernel):
    name = "tiled attention"

    def __init__(self, problem: Problem, backend: Backend) -> None:
        super().__init__(problem, backend)
        require_float32(problem)
        self.inputs = [x and x.ordered() for x in self.inputs]
        self.outputs, self.needs_outputs = [self.outputs[0].ordered()], [0]
        (q, k, v, lengths, bias, _), op = self.inputs, self.op
        self.shape = samples, heads, queries, keys = q.shape[0], op.num_heads, q.shape[1], k.shape[1]
        by_query = bias and bias.ndim > 2 and bias.shape[-2] > 1
        if by_query:  # vectors run along the queries
            self.inputs[BIAS] = bias.ordered((*range(bias.ndim - 2), bias.ndim - 1, bias.ndim - 2))
        d, e = q.shape[2] // heads, v.shape[2] // heads
        kinds = lengths and lengths.dtype.name, bias and ("queries" if by_query else "keys")
        self.settings = Settings(d, e, op.scale_for(q.shape), op.causal, op.keep_prob, *kinds)

        self.groups = max(min(LEAST_TASKS // (samples * heads), queries // LEAST_QUERIES), 1)
        tasks = samples * heads * self.groups
        self.shares = blocks(tasks, tasks, parts=threads_for(prod(self.shape) * (d + e)))
        memory = Spec((len(self.shares), sum(map(prod, workspace(d, e, keys).values()))), np.float32)
        statistics = dict.fromkeys(("largest", "total"), Spec(self.shape[:3], np.float32))
        self.saved, self.forward_scratch, self.backward_scratch = statistics, {"": memory}, {"": memory}
        for i, count in {Q: 1, K: self.groups, V: self.groups}.items():
            if count > 1 or not problem.wanted[i]:
                self.backward_scratch[f"d{i}"] = Spec((count, self.inputs[i].size), np.float32)
        if problem.wanted[BIAS]:
            self.backward_scratch["dscores"] = Spec(self.shape, np.float32, (0, 1, 3, 2))

    def run(self, routine: Any, buffers: Buffers, *more: Any, **constants: Any) -> Call:
        bias, strides = buffers.inputs[BIAS], [0, 0, 0]
        if bias is not None:
            strides = [repeated(bias, self.shape).strides[axis] // 4 for axis in (0, 1, 3)]
        sizes = np.array(Sizes(*self.shape[1:], self.groups, self.op.stream, *self.op.origin, *strides))
        arrays = *buffers.inputs, *buffers.outputs, buffers.saved["largest"], buffers.saved["total"], *more
        return program(
            [
                [
                    routine(
                        *arrays, sizes, memory, share.start, len(share), settings=self.settings, **constants
                    )
                ]
                for share, memory in zip(self.shares, buffers.scratch[""])
            ]
        )

    def forward(self, buffers: Buffers) -> list[Call]:
        return [self.run(passes.forward, buffers)]

    def backward(self, buffers: Buffers) -> list[Call]:
        terms: list[Array] = [buffers.scratch.get(f"d{i}", buffers.dinputs[i]) for i in (Q, K, V)]
        dscores, dbias = buffers.scratch.get("dscores"), buffers.dinputs[BIAS]
        arguments = *buffers.doutputs, *terms, dscores, self.inputs[K].size, self.inputs[V].size
        calls = [self.run(passes.backward, buffers, *arguments, keeps_dscores=dscores is not None)]
        for i in K, V:
            if self.groups > 1 and buffers.dinputs[i] is not None:
                calls += add_rows(buffers.dinputs[i].reshape(-1), terms[i])
        if dscores is not None:  # the tiles that are skipped write nothing
            calls = [
                *self.backend.fill(dscores, 0),
                *calls,
                sum_to(dbias, repeated(dbias, self.shape), dscores, False),
            ]
        return calls
