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
from ..jit.vectors import LANES, load, operation, put, where
from ..twins import twins
from .base import LoopKernel, flat

#: A run this long is a line of its own, so that threads can share even one sample.
LONG_RUN = 1024


@helper
def weighted_sum(
    y: Array, to: int, x: Array, of: int, terms: Any, i: int, run: int, value: Any, adding: bool
) -> None:
    """Output i of a table whose entries are runs. Each sweep takes two terms, or the last one."""
    starts, offsets, weights = terms
    first, last = starts[i], starts[i + 1]
    if first == last:
        for c in range(0, run, LANES):
            put(y, to + c, value[0], run - c, adding)
    for t in range(first, last, 2):
        a, weight, adds = of + offsets[t], weights[t], adding or t > first
        if t + 1 == last:
            for c in range(0, run, LANES):
                put(y, to + c, load(x, a + c, run - c) * weight, run - c, adds)
        else:
            b, other = of + offsets[t + 1], weights[t + 1]
            for c in range(0, run, LANES):
                put(
                    y,
                    to + c,
                    load(x, a + c, run - c) * weight + load(x, b + c, run - c) * other,
                    run - c,
                    adds,
                )


@helper
def by_runs(y: Array, to: int, x: Array, of: int, columns: Any, value: Any, adding: bool) -> None:
    """Each column is some vectors long, and all their lanes have the same terms."""
    terms, run = columns
    for j in range(len(terms[0]) - 1):
        weighted_sum(y, to + j * run, x, of, terms, j, run, value, adding)


@operation
def permuted(entries: Any, places: Any) -> Any:
    """entries[places], lane by lane, which LLVM makes one instruction."""
    lanes = entries.value
    for lane in map(INT, range(LANES)):
        entry = code().extract_element(entries.value, code().extract_element(places.value, lane))
        lanes = code().insert_element(lanes, entry, lane)
    return Vector(lanes, entries.dtype)


@helper
def by_lanes(y: Array, to: int, x: Array, of: int, columns: Any, value: Any, adding: bool) -> None:
    """A vector spans several columns. Each term loads a vector, and permutes and weights its lanes."""
    starts, windows, places, weights, empty, length = columns
    zero = load(x, 0, 0)
    for v in range(len(starts) - 1):
        total = where(load(empty, v * LANES, LANES), zero + value[0], zero)
        for t in range(starts[v], starts[v + 1]):
            at, weight = of + windows[t], load(weights, (t, 0), LANES)
            entries = permuted(load(x, at, len(x) - at), load(places, (t, 0), LANES))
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
        lines, height = len(y) // wide, len(starts) - 1
        top = start * lines // tasks
        origin, row = top // height * sample, top % height
        for line in range(top, stop * lines // tasks):
            first, count = starts[row], starts[row + 1] - starts[row]
            if count == 0:
                weighted_sum(y, line * wide, x, origin, rows, row, wide, value, adding)
            elif count == 1 and weights[first] == 1:
                pick(y, line * wide, x, origin + offsets[first], columns, value, adding)
            else:
                weighted_sum(sums, start * narrow, x, origin, rows, row, narrow, value, False)
                pick(y, line * wide, sums, start * narrow, columns, value, adding)
            origin, row = (origin, row + 1) if row + 1 < height else (origin + sample, 0)

    return resample


def terms_of(table: Table, pitch: int, dtype: np.dtype) -> tuple[Array, Array, Array]:
    return table.starts, table.columns * pitch, table.weights.astype(dtype)


def lanes_of(table: Table, dtype: np.dtype) -> tuple[Any, ...]:
    """The terms of each vector of outputs. A term reads ``LANES`` adjacent inputs; idle lanes weigh 0."""
    vector, lane = np.divmod(table.rows, LANES)
    tap = np.arange(len(table.rows)) - table.starts[table.rows]
    # The first taps of a vector's outputs go together, and so on, in windows from the lowest input of each.
    group = np.unique(vector * len(tap) + tap, return_inverse=True)[1]
    lowest = np.full(len(tap), table.inputs)
    np.minimum.at(lowest, group, table.columns)
    place = (table.columns - lowest[group]) % LANES
    _, first, term = np.unique(group * table.inputs + table.columns - place, True, True)
    places, weights = np.zeros((len(first), LANES), np.int32), np.zeros((len(first), LANES), dtype)
    places[term, lane], weights[term, lane] = place, table.weights
    empty = np.pad(np.diff(table.starts) == 0, (0, -table.outputs % LANES))
    starts = np.searchsorted(vector[first], np.arange(len(empty) // LANES + 1))
    return starts, (table.columns - place)[first], places, weights, empty, table.outputs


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
            pick, columns = by_lanes, lanes_of(self.columns.kron(identity(self.run)), self.dtype)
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
