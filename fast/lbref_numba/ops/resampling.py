"""``Resample`` in one pass, in whatever order its input is stored. Backward is that pass with the adjoint.

In memory, a tensor is (samples, rows, columns, run). The columns are the innermost dim that has a table, and
the run is all that lies inside it: the channels, between convolutions. Each line of the result first adds up
the rows that it draws on, and then picks its columns from that sum.
"""

import functools
from math import prod
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Spec
from lbref.ops import Array
from lbref.ops.tables import Table, identity

from ..jit import threads
from ..jit.loop import Loop, helper, loop
from ..jit.values import INT, Vector, code
from ..jit.vectors import LANES, load, operation, put, store, where
from ..twins import twins
from .base import LoopKernel, flat

#: A run this long is a line of its own, so that threads can share even one sample.
LONG_RUN = 1024


@helper
def by_runs(y: Array, to: int, x: Array, of: int, columns: Any, value: Any, adding: bool) -> None:
    """Each column is some vectors long, and all their lanes have the same terms."""
    (starts, offsets, weights), run = columns
    zero = load(x, 0, 0)
    for j in range(len(starts) - 1):
        first, last = starts[j], starts[j + 1]
        base = zero + value[0] if first == last else zero
        for c in range(0, run, LANES):
            total = base
            for t in range(first, last):
                total += load(x, of + offsets[t] + c, run - c) * weights[t]
            put(y, to + j * run + c, total, run - c, adding)


@operation
def picked(x: Any, of: Any, offsets: Any, term: Any) -> Any:
    """x[of + offsets[term]], lane by lane."""
    lanes, source = Vector.of(0, x.data.dtype).value, x.at(of)
    for lane in range(LANES):
        lanes = code().insert_element(lanes, source[offsets.at(term)[lane]].value, INT(lane))
    return Vector(lanes, x.data.dtype)


@helper
def by_lanes(y: Array, to: int, x: Array, of: int, columns: Any, value: Any, adding: bool) -> None:
    """A vector spans several columns, so each lane has its own offset and weight, or 0 for no term."""
    starts, offsets, weights, empty, length = columns
    zero = load(x, 0, 0)
    for v in range(len(starts) - 1):
        total = where(load(empty, v * LANES, LANES), zero + value[0], zero)
        for t in range(starts[v], starts[v + 1]):
            weight = load(weights, (t, 0), LANES)
            adjacent = offsets[t, LANES]
            entries = load(x, of + offsets[t, 0], LANES) if adjacent else picked(x, of, offsets, t)
            total += where(weight == 0, zero, entries * weight)
        put(y, to + v * LANES, total, length - v * LANES, adding)


@functools.cache
def _resample(pick: Any) -> Loop:
    @loop
    def resample(
        start: int,
        stop: int,
        x: Array,
        y: Array,
        sums: Array,
        sizes: Any,
        rows: Any,
        columns: Any,
        value: Any,
        adding: bool,
    ) -> None:
        (tasks, sample, narrow, wide), (starts, offsets, weights) = sizes, rows
        lines, zero = len(y) // wide, load(x, 0, 0)
        for line in range(start * lines // tasks, stop * lines // tasks):
            origin, row = line // (len(starts) - 1) * sample, line % (len(starts) - 1)
            first, last = starts[row], starts[row + 1]
            if first == last:
                for c in range(0, wide, LANES):
                    put(y, line * wide + c, zero + value[0], wide - c, adding)
                continue
            source, of = x, origin + offsets[first]
            if last - first > 1 or weights[first] != 1:
                source, of = sums, start * narrow
                for c in range(0, narrow, LANES):
                    total = zero
                    for t in range(first, last):
                        total += load(x, origin + offsets[t] + c, narrow - c) * weights[t]
                    store(sums, of + c, total, narrow - c)
            pick(y, line * wide, source, of, columns, value, adding)

    return resample


def terms_of(table: Table, pitch: int, dtype: np.dtype) -> tuple[Array, Array, Array]:
    return table.starts, table.columns * pitch, table.weights.astype(dtype)


def lanes_of(table: Table, dtype: np.dtype) -> tuple[Any, ...]:
    """The terms of ``LANES`` outputs at a time. After a term's offsets comes whether they are adjacent."""
    counts = np.pad(np.diff(table.starts), (0, -table.outputs % LANES))
    starts = np.append(0, counts.reshape(-1, LANES).max(1).cumsum())
    term = starts[table.rows // LANES] + np.arange(len(table.rows)) - table.starts[table.rows]
    offsets, weights = np.zeros((starts[-1], LANES + 1), np.int32), np.zeros((starts[-1], LANES), dtype)
    offsets[term, table.rows % LANES], weights[term, table.rows % LANES] = table.columns, table.weights
    offsets[:, LANES] = np.all(np.diff(offsets[:, :LANES]) == 1, axis=1)
    return starts, offsets, weights, counts == 0, table.outputs


class Pass:
    """``op`` on a tensor that is stored as ``x``."""

    def __init__(self, op: ops.Resample, x: Spec) -> None:
        self.dtype, self.value = x.dtype, np.array([op.value], x.dtype)
        tabled = [i for i, axis in enumerate(x.order) if axis in op.along] or [0]
        tables = [
            op.along.get(axis) or identity(x.shape[axis]) for axis in x.order[tabled[0] : tabled[-1] + 1]
        ]
        self.run = prod(x.shape[axis] for axis in x.order[tabled[-1] + 1 :])
        self.columns = identity(1) if self.run >= LONG_RUN else tables.pop()
        self.rows = functools.reduce(Table.kron, tables, identity(1))
        self.narrow, self.wide = self.columns.inputs * self.run, self.columns.outputs * self.run
        self.tasks = threads()
        self.scratch = {"sums": Spec((self.tasks * self.narrow,), x.dtype)}

    def bind(self, y: Array, x: Array, scratch: Any, adding: bool) -> list[Call]:
        if 2 * self.run >= LANES:
            pick, columns = by_runs, (terms_of(self.columns, self.run, self.dtype), self.run)
        else:
            pick, columns = by_lanes, lanes_of(self.columns.kron(identity(self.run)), self.dtype)  # type: ignore[assignment]
        sizes = self.tasks, self.rows.inputs * self.narrow, self.narrow, self.wide
        rows = terms_of(self.rows, self.narrow, self.dtype)
        arguments = *flat((x, y)), scratch["sums"], sizes, rows, columns, self.value, adding
        return [_resample(pick).bind(self.tasks, *arguments, work=x.size + y.size)]


@twins.of(ops.Resample)
class Resample(LoopKernel):
    def plan(self) -> None:
        self.lay_out(self.inputs[0].order, [0])
        self.ahead = Pass(self.op, self.inputs[0])
        self.forward_scratch = self.ahead.scratch
        if self.problem.training:
            self.back = Pass(self.op.adjoint, self.outputs[0])
            self.backward_scratch = self.back.scratch

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.ahead.bind(buffers.outputs[0], buffers.inputs[0], buffers.scratch, False)

    def backward(self, buffers: Buffers) -> list[Call]:
        return self.back.bind(
            buffers.dinputs[0], buffers.doutputs[0], buffers.scratch, 0 in buffers.accumulate
        )
