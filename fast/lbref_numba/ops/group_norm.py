"""Group norm and its parts. Each is two kinds of pass, with a little arithmetic for each group in between.

Both passes have constants for each channel of each sample, in a table: with d = x - centre,

    ``sums`` adds up u and u * d over the positions, where u is dy, or else d;
    ``apply`` writes d * slope + shift, plus dy * gain if there is a dy.

In memory a sample is a matrix. With channels first, it has a row for each channel. With channels last, a
row holds all the channels of one position, or of several if they are too few to fill the lanes.
"""

from math import lcm, prod
from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Spec, channels_last
from lbref.ops import Array

from ..jit.loop import helper, loop
from ..jit.vectors import LANES, iota, load, put, store, total, vector, where
from ..twins import twins
from .base import LoopKernel, both, flat, gradients
from .channelwise import fold

CENTRE, SLOPE, SHIFT, GAIN = range(4)
#: With channels last: the rows whose sums stay in registers, and about how many entries a task has.
ROWS, TASK = 16, 32768


@helper
def terms(x: Array, dy: Any, at: int, count: int, centre: Any) -> tuple[Any, Any]:
    d = vector(where(iota() < count, load(x, at, count) - centre, 0), np.float64)
    if dy is None:
        return d, d * d
    u = vector(load(dy, at, count), np.float64)
    return u, u * d


@helper
def affine(x: Array, dy: Any, at: int, count: int, centre: Any, slope: Any, shift: Any, gain: Any) -> Any:
    y = (load(x, at, count) - centre) * slope + shift
    if dy is None:
        return y
    return y + load(dy, at, count) * gain


@loop
def sums_first(start: int, stop: int, grid: Any, x: Array, dy: Any, table: Array, sums: Array) -> None:
    length, channels, _ = grid
    for task in range(start, stop):
        n, c, positions = task // channels, task % channels, length // channels
        a = b = vector(0, np.float64)
        for i in range(0, positions, LANES):
            u, v = terms(x, dy, task * positions + i, positions - i, table[n, CENTRE, c])
            a, b = a + u, b + v
        sums[n, 0, 0, c], sums[n, 0, 1, c] = total(a), total(b)


@loop
def apply_first(
    start: int, stop: int, grid: Any, x: Array, dy: Any, table: Array, y: Array, adding: bool
) -> None:
    length, channels, _ = grid
    for task in range(start, stop):
        n, c, positions = task // channels, task % channels, length // channels
        own = table[n, CENTRE, c], table[n, SLOPE, c], table[n, SHIFT, c], table[n, GAIN, c]
        for i in range(task * positions, (task + 1) * positions, LANES):
            count = (task + 1) * positions - i
            put(y, i, affine(x, dy, i, count, *own), count, adding)


@helper
def rows_of(task: int, grid: Any) -> tuple[int, int, int]:
    """A task's sample, and its range of rows. The last row of a sample may be short."""
    length, width, chunks = grid
    rows, chunk = (length + width - 1) // width, task % chunks
    return task // chunks, chunk * rows // chunks, (chunk + 1) * rows // chunks


@loop
def sums_last(start: int, stop: int, grid: Any, x: Array, dy: Any, table: Array, sums: Array) -> None:
    length, width, chunks = grid
    for task in range(start, stop):
        n, first, last = rows_of(task, grid)
        for top in range(first, last, ROWS):
            for c in range(0, width, LANES):
                centre = load(table, (n, CENTRE, c), width - c)
                a = b = vector(0, np.float64)
                for i in range(top * width + c, min(min(top + ROWS, last) * width, length), width):
                    u, v = terms(x, dy, n * length + i, min(width - c, length - i), centre)
                    a, b = a + u, b + v
                put(sums, (n, task % chunks, 0, c), a, width - c, top > first)
                put(sums, (n, task % chunks, 1, c), b, width - c, top > first)


@loop
def apply_last(
    start: int, stop: int, grid: Any, x: Array, dy: Any, table: Array, y: Array, adding: bool
) -> None:
    length, width, _ = grid
    for task in range(start, stop):
        n, first, last = rows_of(task, grid)
        for row in range(first, last):
            right = min(width, length - row * width)
            for c in range(0, right, LANES):
                i, count = n * length + row * width + c, right - c
                centre, slope = load(table, (n, CENTRE, c), count), load(table, (n, SLOPE, c), count)
                shift, gain = load(table, (n, SHIFT, c), count), load(table, (n, GAIN, c), count)
                put(y, i, affine(x, dy, i, count, centre, slope, shift, gain), count, adding)


# The loops from here on have a task for each sample. ``sizes`` is (channels, group size, entries of a group).


@helper
def enter(table: Array, n: int, kind: int, c: int, channels: int, value: float) -> None:
    for column in range(c, table.shape[2], channels):
        table[n, kind, column] = value


@helper
def channel_sums(sums: Array, n: int, c: int, channels: int) -> tuple[float, float]:
    a = b = 0.0
    for chunk in range(sums.shape[1]):
        for column in range(c, sums.shape[3], channels):
            a, b = a + sums[n, chunk, 0, column], b + sums[n, chunk, 1, column]
    return a, b


@helper
def entry(vector: Any, c: int, default: float) -> float:
    if vector is None:
        return default
    return vector[c]


@loop
def spread(start: int, stop: int, sizes: Any, values: Array, factor: float, table: Array, kind: int) -> None:
    channels, size, _ = sizes
    for n in range(start, stop):
        for g in range(channels // size):
            for c in range(g * size, (g + 1) * size):
                enter(table, n, kind, c, channels, factor * values[n, g])


@loop
def averages(start: int, stop: int, sizes: Any, sums: Array, moments: Any) -> None:
    channels, size, entries = sizes
    for n in range(start, stop):
        for g in range(channels // size):
            offset = square = 0.0
            for c in range(g * size, (g + 1) * size):
                a, b = channel_sums(sums, n, c, channels)
                offset, square = offset + a, square + b
            store(moments, (n, g), (offset / entries, square / entries), 1)


@loop
def forward_table(
    start: int,
    stop: int,
    sizes: Any,
    moments: Any,
    scale: Any,
    bias: Any,
    epsilon: float,
    table: Array,
    kept: Array,
) -> None:
    """The centre becomes the mean, as far as float32 can hold that. ``kept`` gets the rest, and more."""
    (channels, size, _), (centres, offsets, squares) = sizes, moments
    for n in range(start, stop):
        for g in range(channels // size):
            centre, offset = np.float64(centres[n, g]), np.float64(offsets[n, g])
            mean, inverse = (
                np.float32(centre + offset),
                1 / np.sqrt(squares[n, g] - offset * offset + epsilon),
            )
            rest = centre - mean + offset
            kept[n, g, 0], kept[n, g, 1], kept[n, g, 2] = rest, inverse, offset
            for c in range(g * size, (g + 1) * size):
                slope = inverse * entry(scale, c, 1.0)
                enter(table, n, CENTRE, c, channels, mean)
                enter(table, n, SLOPE, c, channels, slope)
                enter(table, n, SHIFT, c, channels, entry(bias, c, 0.0) - rest * slope)
                enter(table, n, GAIN, c, channels, slope)


@loop
def backward_table(
    start: int, stop: int, sizes: Any, sums: Array, scale: Any, kept: Array, table: Array, results: Any
) -> None:
    """The moments' gradients go into the table if the moments were ``measured`` here, and else out."""
    (channels, size, entries), (measured, dmoments, dweights) = sizes, results
    for n in range(start, stop):
        for g in range(channels // size):
            rest, inverse, offset = kept[n, g, 0], kept[n, g, 1], kept[n, g, 2]
            dmean = dvariance = 0.0
            for c in range(g * size, (g + 1) * size):
                dbias, dot = channel_sums(sums, n, c, channels)
                dscale, gain = (dot - rest * dbias) * inverse, inverse * entry(scale, c, 1.0)
                dweights[0, n, c], dweights[1, n, c] = dscale, dbias
                dmean, dvariance = dmean - gain * dbias, dvariance - gain * dscale * inverse / 2
            store(dmoments, (n, g), (dmean, dmean - 2 * offset * dvariance, dvariance), 1)
            slope = 2 * dvariance / entries if measured else 0.0
            for c in range(g * size, (g + 1) * size):
                enter(table, n, SLOPE, c, channels, slope)
                enter(table, n, SHIFT, c, channels, dmean / entries - rest * slope if measured else 0.0)


@loop
def centre_gradient(
    start: int, stop: int, offset: Array, doffset: Array, dsquare: Array, dcentre: Array
) -> None:
    for i in range(start, stop):
        dcentre[i] = -doffset[i] - 2 * offset[i] * dsquare[i]


class Grouped(LoopKernel):
    """Lays out x, and y if there is one, and binds the passes over them."""

    def plan(self) -> None:
        x = self.inputs[0]
        self.samples, channels, length = x.shape[0], x.shape[1], prod(x.shape[1:])
        self.first = x.same_layout(x.ordered()) and length >= LANES * channels
        self.name, self.work = "nchw loop" if self.first else "loop", x.size
        self.lay_out(None, range(1, len(self.inputs)), [])
        self.lay_out(None if self.first else channels_last(x.ndim), [0], [0] * isinstance(self, Normalize))
        width = channels if self.first or channels >= 4 * LANES else min(lcm(channels, LANES), length)
        chunks = 1 if self.first else max(min(length // TASK, length // width // ROWS, 64), 1)
        self.grid, self.tasks = (length, width, chunks), self.samples * (channels if self.first else chunks)
        self.sizes = channels, self.op.group_size, self.op.entries(x.shape)
        self.table = {"table": Spec((self.samples, 4, width), np.float32)}
        self.partial = {"sums": Spec((self.samples, chunks, 2, width), np.float64)}
        self.needs_inputs, self.accumulates = [0], [0]

    def each_sample(self, small: Any, *arguments: Any) -> Call:
        return small.bind(self.samples, self.sizes, *arguments, work=16 * self.samples * self.grid[1])

    def sums(self, x: Array, dy: Any, table: Array, sums: Array) -> Call:
        own = sums_first if self.first else sums_last
        return own.bind(self.tasks, self.grid, flat(x), flat(dy), table, sums, work=self.work)

    def apply(self, x: Array, dy: Any, table: Array, y: Array, adding: bool = False) -> Call:
        own = apply_first if self.first else apply_last
        return own.bind(self.tasks, self.grid, flat(x), flat(dy), table, flat(y), adding, work=self.work)

    def measure(self, x: Array, centre: Array, table: Array, sums: Array, moments: Any) -> list[Call]:
        return [
            self.each_sample(spread, centre, 1.0, table, CENTRE),
            self.sums(x, None, table, sums),
            self.each_sample(averages, sums, tuple(moments)),
        ]


@twins.of(ops.GroupMean)
@twins.of(ops.GroupMoments)
class Moments(Grouped):
    def plan(self) -> None:
        super().plan()
        self.saved, self.forward_scratch, self.needs_outputs = self.table, self.partial, [0]
        self.backward_scratch = {"zeros": self.outputs[0]}

    def forward(self, buffers: Buffers) -> list[Call]:
        (x, *centre), table, sums = buffers.inputs, buffers.saved["table"], buffers.scratch["sums"]
        if centre:
            return self.measure(x, centre[0], table, sums, buffers.outputs)
        return (
            self.backend.fill(table, 0)
            + self.measure(x, table[:, 0], table, sums, [*buffers.outputs, None])[1:]
        )

    def backward(self, buffers: Buffers) -> list[Call]:
        (dx, dcentre), table, zeros = buffers.dinputs, buffers.saved["table"], buffers.scratch["zeros"]
        doffset, dsquare = (zeros if dy is None else dy for dy in buffers.doutputs)
        calls = self.backend.fill(zeros, 0)
        if dx is not None:
            calls += [
                self.each_sample(spread, doffset, 1 / self.sizes[2], table, SHIFT),
                self.each_sample(spread, dsquare, 2 / self.sizes[2], table, SLOPE),
                self.apply(buffers.inputs[0], None, table, dx, 0 in buffers.accumulate),
            ]
        if dcentre is not None:
            calls.append(
                centre_gradient.bind(
                    dcentre.size, *flat((buffers.outputs[0], doffset, dsquare, dcentre)), work=0
                )
            )
        return calls


@twins.of(ops.GroupNorm)
@twins.of(ops.GroupNormalize)
class Normalize(Grouped):
    """As a whole group norm, it measures the moments about each group's first entry, in float64."""

    def plan(self) -> None:
        super().plan()
        (channels, size, _), self.measures, last = self.sizes, len(self.inputs) == 3, len(self.inputs) - 1
        self.needs_inputs, self.accumulates = [0, last - 1], [0, last - 1, last]
        self.saved = self.table | {"kept": Spec((self.samples, channels // size, 3), np.float64)}
        self.forward_scratch = self.partial | {
            "moments": Spec((2, self.samples, channels // size), np.float64)
        }
        self.backward_scratch = self.partial | {"dweights": Spec((2, self.samples, channels), np.float64)}

    def forward(self, buffers: Buffers) -> list[Call]:
        (x, *moments, scale, bias), table, calls = buffers.inputs, buffers.saved["table"], []
        if self.measures:
            moments = [x[:, :: self.op.group_size, *[0] * (x.ndim - 2)], *buffers.scratch["moments"]]
            calls = self.measure(x, moments[0], table, buffers.scratch["sums"], moments[1:])
        arguments = tuple(moments), scale, bias, float(self.op.epsilon), table, buffers.saved["kept"]
        return [
            *calls,
            self.each_sample(forward_table, *arguments),
            self.apply(x, None, table, *buffers.outputs),
        ]

    def backward(self, buffers: Buffers) -> list[Call]:
        (x, *_, scale, _), (dy,), (dx, *dmoments, _, _) = buffers.inputs, buffers.doutputs, buffers.dinputs
        table, sums, dweights = buffers.saved["table"], buffers.scratch["sums"], buffers.scratch["dweights"]
        results, last = (self.measures, tuple(dmoments) or None, dweights), len(self.inputs) - 1
        read = x if self.measures else dy  # with given moments the slope is 0, and x must not bring a NaN
        return [
            self.sums(x, dy, table, sums),
            self.each_sample(backward_table, sums, scale, buffers.saved["kept"], table, results),
            *([] if dx is None else [self.apply(read, dy, table, dx, 0 in buffers.accumulate)]),
            fold(both, dweights, (), *gradients(buffers, last - 1, last)),
        ]
