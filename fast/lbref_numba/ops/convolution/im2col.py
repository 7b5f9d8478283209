"""The input of a pass as a matrix with a row for each window, which is only ever a view of a padded copy.

With a stride, dx falls into phases: the positions ``first, first + stride, ...``, which meet the same taps.
Each phase is then a convolution of dy without a stride, and has a matrix of its own.
"""

import functools
import itertools
from collections.abc import Sequence
from math import gcd, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lbref.backend import Call, Spec
from lbref.ops import Array, Shape
from lbref.ops.window import Axis

from ...gemm.partition import blocks
from ...jit import LANES
from ...jit.unrolled import Floats, Int, Step, Table, Vector, program, routine, span
from .geometry import Geometry

#: The floats of a padded copy that is made just before it is read.
SLAB = 1 << 15


class Phase(NamedTuple):
    """Along one axis: tap ``taps[j]`` of ``targets[i]`` reads source ``first + i * step + j * gap``."""

    targets: range
    taps: range
    first: int
    step: int
    gap: int

    @property
    def corners(self) -> list[int]:
        """The extremes of what it reads."""
        last = self.first + (len(self.targets) - 1) * self.step
        return [at + j * self.gap for at in (self.first, last) for j in (0, max(len(self.taps) - 1, 0))]


def _phases(axis: Axis, adjoint: bool) -> list[Phase]:
    s, d = axis.stride, axis.dilation
    if not adjoint:
        return [Phase(range(axis.outputs), range(axis.kernel), -axis.before, s, d)]
    phases, period = [], s // gcd(s, d)
    for q in range(min(s, axis.inputs)):
        tap = next((j for j in range(axis.kernel) if (q + axis.before - j * d) % s == 0), axis.kernel)
        taps = range(tap, axis.kernel, period)[::-1]  # the last tap meets the first gradient
        first = (q + axis.before - taps[0] * d) // s if taps else 0
        phases.append(Phase(range(q, axis.inputs, s), taps, first, 1, d * period // s))
    return phases


def slices(ranges: Sequence[range]) -> Any:
    return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) if r else slice(0) for r in ranges)


def targets_of(phase: Sequence[Phase]) -> Any:
    """The index of a phase's positions in the target."""
    return ..., *slices([axis.targets for axis in phase])


def taps_of(phase: Sequence[Phase]) -> Any:
    """The index of a phase's taps in the kernel."""
    return ..., *slices([axis.taps for axis in phase])


class Slab(NamedTuple):
    """Some samples, and some of their windows along the first spatial axis."""

    samples: range
    rows: range

    def of(self, tensor: Array, phases: int = 1) -> Array:
        """The part of a tensor (samples, channels, *windows), in which so many ``phases`` have a row each."""
        rows = slice(self.rows.start * phases, self.rows.stop * phases)
        return tensor[self.samples.start : self.samples.stop, :, rows]


class Im2col:
    """The source of a pass, with as much padding as its windows reach into."""

    def __init__(self, shape: Geometry, adjoint: bool = False) -> None:
        self.source = source = shape.y if adjoint else shape.x
        self.nchw = shape.nchw and not adjoint
        along = [_phases(axis, adjoint) for axis in shape.window]
        self.phases = list(itertools.product(*along))
        reach = [[at for phase in phases for at in phase.corners] for phases in along]
        self.before = [max(-min(corners), 0) for corners in reach]
        self.sizes = [b + max(max(at) + 1, n) for b, at, n in zip(self.before, reach, source.shape[2:])]
        self.pads = tuple(self.sizes) != source.shape[2:]
        self.whole = Slab(range(shape.batch), range(max(len(phase.targets) for phase in along[0])))
        #: Along the first axis: the positions from one window to the next, and those that the first reaches.
        self.step = along[0][0].step
        self.span = self.before[0] + 1 + max(max(phase.corners[:2]) for phase in along[0])
        #: With one channel and one filter in each group, a vector spans groups instead.
        self.groups = 1 if shape.depthwise else shape.groups
        self.depth = source.shape[1] // shape.groups
        self.whole_room = Spec((self.room(self.whole).nbytes,), np.uint8)

    @property
    def largest_slab(self) -> Slab:
        """Its padded copy stays in a core's cache, unless neighbours would then copy mostly the same rows."""
        (samples, rows), row = self.whole, self.source.shape[1] * prod(self.sizes[1:])
        most_rows = max(max(SLAB // row, 3 * self.span) // self.step, 1)
        if whole_samples := SLAB // (row * self.sizes[0]):
            return Slab(samples[:whole_samples], rows)
        return Slab(samples[:1], rows[:most_rows])

    def slabs(self, threads: int) -> list[Slab]:
        """All windows, in a number of slabs that the threads can share evenly."""
        (samples, rows), (most_samples, most_rows) = map(len, self.whole), map(len, self.largest_slab)
        if most_samples > 1 and samples >= threads:
            return [Slab(run, self.whole.rows) for run in blocks(samples, most_samples, parts=threads)]
        runs = blocks(rows, most_rows, parts=threads // gcd(threads, samples))
        return [Slab(range(n, n + 1), run) for n in range(samples) for run in runs]

    def room(self, slab: Slab) -> Spec:
        """For the padded copy of a slab, if the source needs one."""
        shape = len(slab.samples) * self.pads, self.source.shape[1], len(self._rows(slab)), *self.sizes[1:]
        return Spec(shape, np.float32, self.source.order)

    def _rows(self, slab: Slab) -> range:
        stop = min((slab.rows.stop - 1) * self.step + self.span, self.sizes[0])
        return range(slab.rows.start * self.step, stop)

    def pad(self, memory: Array, source: Array, slab: Slab) -> tuple[Array, list[Step]]:
        """What a slab's windows read, and the steps that fill it."""
        samples, rows = slab.samples, self._rows(slab)
        if not self.pads:
            return Slab(samples, rows).of(source), []
        padded = self.room(slab).view(memory)
        return padded, [self._copy(padded, source, samples, rows)]

    def pad_whole(self, memory: Array, source: Array, threads: int) -> tuple[Array, list[Call]]:
        """The same for all windows, as a call of its own."""
        if not self.pads:
            return source, []
        padded, (samples, rows) = (
            self.room(self.whole).view(memory),
            (self.whole.samples, self._rows(self.whole)),
        )
        if len(samples) >= threads:
            parts = [Slab(run, rows) for run in blocks(len(samples), len(samples), parts=threads)]
        else:
            parts = [Slab(samples, run) for run in blocks(len(rows), len(rows), parts=threads)]
        return padded, [program([[self._copy(part.of(padded), source, *part)] for part in parts])]

    def _copy(self, padded: Array, source: Array, samples: range, rows: range) -> Step:
        ranges = [rows, *map(range, self.sizes[1:])]
        *outer, last = (range(run.start - b, run.stop - b) for run, b in zip(ranges, self.before))
        channels, *sizes = self.source.shape[1:]
        images, strides = len(samples), (padded.strides[0] // 4, self.source.strides[0])
        if self.nchw:  # each channel is padded as an image of its own
            images, channels, strides = images * channels, 1, (padded.strides[1] // 4, self.source.strides[1])
        left, right = (min(max(count, 0), len(last)) for count in (-last.start, last.stop - sizes[-1]))
        counts = [count * channels for count in (left, len(last) - left - right, right)]
        lines = _lines(tuple(outer), tuple(sizes), max(last.start, 0), channels)
        return _pad(
            *(padded, strides[0], source[samples.start :], strides[1], images),
            *(lines, len(lines), *[count // LANES for count in counts]),
            rests=tuple(count % LANES for count in counts),
        )

    def windows(self, padded: Array, phase: Sequence[Phase], slab: Slab) -> Array:
        """(groups, samples, *windows, *taps, channels of a group)."""
        sample, channel, *strides = padded.strides
        counts = [len(axis.targets) for axis in phase]
        counts[0] = len(range(slab.rows.start, min(slab.rows.stop, counts[0])))
        rows = [(count, axis.step * stride) for count, axis, stride in zip(counts, phase, strides)]
        taps = [(len(axis.taps), axis.gap * stride) for axis, stride in zip(phase, strides)]
        axes = (self.groups, 4 * self.depth), (len(padded), sample), *rows, *taps, (self.depth, channel)
        corner = [slice(axis.first + before, None) for axis, before in zip(phase, self.before)]
        shape, steps = zip(*axes)
        return as_strided(padded[:, :, *corner], shape, steps)

    def grouped(self, tensor: Array) -> Array:
        """(samples, channels, *sizes) as (groups, samples, *sizes, channels of a group)."""
        return np.moveaxis(tensor.reshape(len(tensor), self.groups, -1, *tensor.shape[2:]), (1, 2), (0, -1))

    def matrices(self, dense: Array) -> Array:
        """A dense (..., channels) as (groups, rows, channels of a group)."""
        channels = dense.shape[-1]
        return dense.reshape(dense.size // channels, self.groups, channels // self.groups).swapaxes(0, 1)


@functools.lru_cache(1024)
def _lines(outer: tuple[range, ...], sizes: Shape, start: int, channels: int) -> Array:
    """Where each line along the last axis starts in a sample of the source, or -1 if it is all padding."""
    numbers = np.zeros(1, np.int64)
    for run, size in zip(outer, sizes):
        index = np.asarray(run)
        inside = (numbers[:, None] >= 0) & (index >= 0) & (index < size)
        numbers = np.where(inside, numbers[:, None] * size + index, -1).ravel()
    return np.where(numbers < 0, -1, (numbers * sizes[-1] + start) * channels)


@routine
def _pad(
    padded: Floats,
    padded_stride: Int,
    source: Floats,
    source_stride: Int,
    samples: Int,
    lines: Table,
    count: Int,
    left: Int,
    middle: Int,
    right: Int,
    *,
    rests: tuple[int, int, int],
) -> None:
    """A line is zeros, entries of the source, and zeros: each so many whole vectors, and a rest."""

    def write(target: Floats, vectors: Int, rest: int, values: Floats | None = None) -> Floats:
        for v in span(vectors):
            (target + v * LANES).store(Vector.zero() if values is None else (values + v * LANES).load())
        if rest:
            last = Vector.zero() if values is None else (values + vectors * LANES).load(rest)
            (target + vectors * LANES).store(last, rest)
        return target + (vectors * LANES + rest)

    length = (left + middle + right) * LANES + sum(rests)
    for n in span(samples):
        for i in span(count):
            line, inside = padded + (n * padded_stride + i * length), (lines[i] + 1).at_most(1)
            for _ in span(inside):
                target = write(line, left, rests[0])
                target = write(target, middle, rests[1], source + (n * source_stride + lines[i]))
                write(target, right, rests[2])
            for _ in span(inside * -1 + 1):
                write(line, left + middle + right + sum(rests) // LANES, sum(rests) % LANES)
