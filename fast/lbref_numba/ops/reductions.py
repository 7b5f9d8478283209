"""Reductions over any axes, in whatever order the input is stored, and running sums.

The innermost run of the input is either kept, and then each lane has an output of its own, or reduced, and
then the lanes are combined at the end. Tables give the offsets along the other axes.
"""

import functools
from typing import Any, NamedTuple

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Spec
from lbref.ops import Array
from lbref.ops.base import array_axis, as_tuple
from lbref.ops.reductions import widest

from ..jit.loop import Loop, helper, loop
from ..jit.vectors import LANES, iota, load, maximum, minimum, operation, put, store, vector, where
from ..memory import axis_tables, merged_axes
from ..twins import twins
from .base import LoopKernel, flat
from .indexing import around

#: The lanes that go through their terms together. Four sums hide the latency of an addition.
BLOCK = 4 * LANES
COMBINE: dict[str, Any] = {"max": maximum, "min": minimum, "product": lambda a, b: a * b}


class Places(NamedTuple):
    """Output ``targets[i]`` is made of the runs of x at ``sources[i] + terms``."""

    sources: Array
    targets: Array
    terms: Array
    run: int
    kept: bool  # whether the run is the output's too

    @classmethod
    def of(cls, x: Array, y: Array, runs: bool = True) -> "Places":
        """For y as it broadcasts to x. Without ``runs``, every run is one entry."""
        axes = [
            (n, 4 * a // x.itemsize, 4 * b // y.itemsize)
            for n, a, b in merged_axes(x, np.broadcast_to(y, x.shape))
        ]
        (run, _, step), *outer = axes if runs and axes else [(1, 4, 4), *axes]
        sources, targets = axis_tables([axis for axis in outer if axis[2]], 2)
        return cls(
            sources, targets, axis_tables([axis for axis in outer if not axis[2]], 2)[0], run, step > 0
        )

    @property
    def tasks(self) -> int:
        return len(self.targets) * (-(-self.run // BLOCK) if self.kept else 1)


@functools.cache
def _reduce(mode: str, kept: bool, dtype: Any) -> Loop:
    """In ``dtype``. The mode "ties" counts the entries of x that equal y."""
    combine = COMBINE.get(mode, lambda a, b: a + b)

    @operation
    def combined(total: Any, x: Any, y: Any) -> Any:
        """With a tuple of vectors, only the last step waits for ``total``."""
        terms = [vector(where(v == y, 1, 0) if mode == "ties" else v, dtype) for v in as_tuple(x)]
        return combine(total, functools.reduce(combine, terms))

    @operation
    def of_lanes(total: Any) -> Any:
        return total.across(combine)

    @loop
    def down_lanes(
        start: int, stop: int, x: Array, y: Array, result: Array, places: Any, neutral: Any, factor: Any
    ) -> None:
        sources, targets, terms, run, _ = places
        blocks = (run + BLOCK - 1) // BLOCK
        for task in range(start, stop):
            first = task % blocks * BLOCK
            of, to, left = sources[task // blocks] + first, targets[task // blocks] + first, run - first
            l1, l2, l3 = max(left - LANES, 0), max(left - 2 * LANES, 0), max(left - 3 * LANES, 0)
            a = b = c = d = vector(neutral, dtype)
            for term in terms:
                a = combined(a, load(x, of + term, left), load(y, to, left))
                if l1:
                    b = combined(b, load(x, of + term + LANES, l1), load(y, to + LANES, l1))
                if l2:
                    c = combined(c, load(x, of + term + 2 * LANES, l2), load(y, to + 2 * LANES, l2))
                if l3:
                    d = combined(d, load(x, of + term + 3 * LANES, l3), load(y, to + 3 * LANES, l3))
            store(result, to, a * factor, left)
            store(result, to + LANES, b * factor, l1)
            store(result, to + 2 * LANES, c * factor, l2)
            store(result, to + 3 * LANES, d * factor, l3)

    @loop
    def along_runs(
        start: int, stop: int, x: Array, y: Array, result: Array, places: Any, neutral: Any, factor: Any
    ) -> None:
        sources, targets, terms, run, _ = places
        blocks, whole = run // BLOCK * BLOCK, run // LANES * LANES
        for i in range(start, stop):
            total, own = vector(neutral, dtype), y[targets[i]]
            for term in terms:
                of = sources[i] + term
                for at in range(of, of + blocks, BLOCK):
                    low = load(x, at, LANES), load(x, at + LANES, LANES)
                    high = load(x, at + 2 * LANES, LANES), load(x, at + 3 * LANES, LANES)
                    total = combined(total, low + high, own)
                for c in range(blocks, whole, LANES):
                    total = combined(total, load(x, of + c, LANES), own)
                if whole < run:
                    total = where(
                        iota() < run - whole, combined(total, load(x, of + whole, run - whole), own), total
                    )
            store(result, targets[i], of_lanes(total) * factor, 1)

    return down_lanes if kept else along_runs


@helper
def _scaled(dy: Any, x: Any, y: Any, ties: Any, factor: Any) -> Any:
    return dy * factor


@helper
def _shared(dy: Any, x: Any, y: Any, ties: Any, factor: Any) -> Any:
    return dy / ties * where(x == y, 1, 0)  # a NaN equals nothing, so it has no ties and gives NaN


@operation
def _beside(y: Any, at: Any, count: Any, kept: Any) -> Any:
    """The outputs that a vector of x went into."""
    return y and where(kept, load(y, at, count.unless(~kept, 0)), y[at])


@functools.cache
def _spread(formula: Any) -> Loop:
    @loop
    def spread(
        start: int, stop: int, dx: Array, dy: Array, saved: Any, places: Any, factor: float, adding: bool
    ) -> None:
        (sources, targets, terms, run, kept), (x, y, ties) = places, saved
        i, t = start // len(terms), start % len(terms)
        for _ in range(start, stop):
            to = sources[i] + terms[t]
            for c in range(0, run, LANES):
                of, left = targets[i] + c * kept, run - c
                own = _beside(y, of, left, kept), _beside(ties, of, left, kept)
                put(
                    dx,
                    to + c,
                    formula(_beside(dy, of, left, kept), load(x, to + c, left), *own, factor),
                    left,
                    adding,
                )
            i, t = (i, t + 1) if t + 1 < len(terms) else (i + 1, 0)

    return spread


@loop
def _others(
    start: int, stop: int, dx: Array, dy: Array, x: Array, before: Array, places: Any, adding: bool
) -> None:
    """dy times the product of the entries before each entry, and of those after it."""
    sources, targets, terms, _, _ = places
    for i in range(start, stop):
        product = 1.0
        for term in terms:
            before[sources[i] + term] = product
            product *= x[sources[i] + term]
        product = 1.0
        for t in range(len(terms) - 1, -1, -1):
            at = sources[i] + terms[t]
            dx[at] = dy[targets[i]] * (before[at] * product) + (dx[at] if adding else 0)
            product *= x[at]


@twins.of(ops.Reduce)
@twins.of(ops.BatchSum)
class Reduce(LoopKernel):
    def plan(self) -> None:
        (x,), self.mode = self.inputs, self.op.mode
        self.axes = self.op.reduced(x.ndim)
        y = self.outputs[0] = self.outputs[0].reduced_from(x, self.axes)
        self.factor = y.size / x.size if self.mode == "mean" else 1
        if self.mode == "product":
            self.needs_inputs, self.backward_scratch = [0], {"before": Spec((x.size,), np.float64)}
        elif self.mode in ("max", "min"):
            self.needs_inputs = self.needs_outputs = [0]
            self.backward_scratch = {"ties": Spec((y.size,), y.dtype)}

    def places(self, x: Array, y: Array, runs: bool = True) -> Places:
        return Places.of(x, y if y.ndim == x.ndim else np.expand_dims(y, self.axes), runs)

    def reduce(self, mode: str, x: Array, y: Array, result: Array) -> Call:
        places, wide = self.places(x, y), widest(x.dtype)
        limit = wide(np.inf if x.dtype.kind == "f" else np.iinfo(wide).max)
        neutral = {"max": -limit, "min": limit, "product": wide(1)}.get(mode, wide(0))
        dtype = x.dtype.type if mode in ("max", "min") and x.dtype.kind == "f" else wide
        arguments = *flat((x, y, result)), places, neutral, wide(self.factor)
        return _reduce("sum" if mode == "mean" else mode, places.kept, dtype).bind(
            places.tasks, *arguments, work=x.size
        )

    def forward(self, buffers: Buffers) -> list[Call]:
        (x,), (y,) = buffers.inputs, buffers.outputs
        return [self.reduce(self.mode, x, y, y)]

    def backward(self, buffers: Buffers) -> list[Call]:
        (x,), (y,), (dx,), (dy,) = buffers.inputs, buffers.outputs, buffers.dinputs, buffers.doutputs
        places, adding = self.places(dx, dy, self.mode != "product"), 0 in buffers.accumulate
        if self.mode == "product":
            arguments = *flat((dx, dy, x)), buffers.scratch["before"], places, adding
            return [_others.bind(len(places.targets), *arguments, work=8 * dx.size)]
        ties = buffers.scratch.get("ties")
        counting = [] if ties is None else [self.reduce("ties", x, y, ties)]
        saved = flat((x, y, ties)) if counting else (None,) * 3
        spread, rows = _spread(_shared if counting else _scaled), dx.size // places.run
        return [
            *counting,
            spread.bind(rows, *flat((dx, dy)), saved, places, float(self.factor), adding, work=dx.size),
        ]


@functools.cache
def _running_sums(dtype: Any) -> Loop:
    @loop
    def running_sums(
        start: int, stop: int, x: Array, y: Array, exclusive: bool, reverse: bool, adding: bool
    ) -> None:
        _, size, inner = x.shape
        vectors = (inner + LANES - 1) // LANES
        for task in range(start, stop):
            outer, c = task // vectors, task % vectors * LANES
            lanes, total = vector(0, dtype), dtype(0)
            for step in range(size):
                k = size - 1 - step if reverse else step
                if inner > 1:
                    before, lanes = lanes, lanes + vector(load(x, (outer, k, c), inner - c), dtype)
                    put(y, (outer, k, c), before if exclusive else lanes, inner - c, adding)
                else:
                    earlier, total = total, total + x[outer, k, 0]
                    y[outer, k, 0] = (earlier if exclusive else total) + (y[outer, k, 0] if adding else 0)

    return running_sums


@twins.of(ops.CumulativeSum)
class CumulativeSum(LoopKernel):
    def plan(self) -> None:
        self.lay_out(self.inputs[0].order, [0])

    def forward(self, buffers: Buffers) -> list[Call]:
        return self.sums(self.op, buffers.inputs[0], buffers.outputs[0], False)

    def backward(self, buffers: Buffers) -> list[Call]:
        return self.sums(self.op.adjoint, buffers.doutputs[0], buffers.dinputs[0], 0 in buffers.accumulate)

    def sums(self, op: ops.CumulativeSum, x: Array, y: Array, adding: bool) -> list[Call]:
        x, y = (around(z, self.inputs[0], array_axis(op.axis, z.ndim)) for z in (x, y))
        tasks = len(x) * -(-x.shape[2] // LANES)
        return [
            _running_sums(widest(x.dtype)).bind(
                tasks, x, y, op.exclusive, op.reverse, adding, work=2 * x.size
            )
        ]
