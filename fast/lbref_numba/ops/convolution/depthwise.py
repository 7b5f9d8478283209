"""Depthwise convolution: vectors span channels, and the window slides along a line in the registers.

A line is the positions along the last axis, and a tile is a few of them. For one row of the kernel, a tile
loads each tap and each source once, and multiplies every pair that meets. Which pairs those are is known when
the code is compiled. So padding is never stored, and a stride is only another list of pairs.

What meets the padding is still multiplied by zero, as in the definition, so that a NaN there is not lost.
"""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lbref.backend import Call, Spec
from lbref.ops import Array
from lbref.ops.window import Axis

from ...gemm.blocking import add_rows
from ...gemm.macrokernel import Activation, Epilogue
from ...gemm.partition import blocks, threads_for
from ...jit import LANES, REGISTERS
from ...jit.unrolled import Floats, Int, Step, Sum, Table, Vector, program, routine, span
from ...memory import Workspace
from ..passes import Product, WeightGradient
from .geometry import Geometry

#: The most positions in a tile. Its sums and a row of the kernel share the registers.
TILE = REGISTERS // 2 - 1


def slides(shape: Geometry) -> bool:
    """A longer row would not stay in the registers, and each tile that overhangs needs code of its own."""
    last = shape.window[-1]
    return shape.depthwise and last.kernel <= 9 and last.stride <= 4 and last.span <= 25


def meetings(axis: Axis, adjoint: bool, target: int) -> list[tuple[Any, int]]:
    """The (source, tap) of each term of one target. The source is None in the padding."""
    reaches = [tap * axis.dilation - axis.before for tap in range(axis.kernel)]
    if not adjoint:
        sources = [target * axis.stride + reach for reach in reaches]
        return [(at if 0 <= at < axis.inputs else None, tap) for tap, at in enumerate(sources)]
    windows = [divmod(target - reach, axis.stride) for reach in reaches]
    return [(at, tap) for tap, (at, missed) in enumerate(windows) if 0 <= at < axis.outputs and not missed]


class Tiles(NamedTuple):
    """Neighbouring tiles that are alike. From one to the next, the sources move by ``step``."""

    first: int
    number: int
    width: int
    step: int
    #: The (source, tap, position in the tile) of each term of the first, in the order of the sources.
    terms: tuple[tuple[Any, int, int], ...]


@functools.lru_cache(1024)
def tiles_of(axis: Axis, adjoint: bool) -> tuple[Tiles, ...]:
    size, period = (axis.inputs, axis.stride) if adjoint else (axis.outputs, 1)
    width = len(blocks(size, TILE // period * period, period)[0])
    step = width // axis.stride if adjoint else width * axis.stride

    def alike(tile: int) -> Any:
        targets = range(size)[tile * width :][:width]
        own = [meetings(axis, adjoint, target) for target in targets]
        return [[(at if at is None else at - tile * step, tap) for at, tap in pairs] for pairs in own]

    found = []
    for _, (first, *others) in itertools.groupby(range(-(-size // width)), alike):
        targets = range(size)[first * width :][:width]
        terms = [(at, tap, i) for i, to in enumerate(targets) for at, tap in meetings(axis, adjoint, to)]
        terms.sort(key=lambda term: term[0] or 0)
        found.append(Tiles(targets.start, 1 + len(others), len(targets), step, tuple(terms)))
    return tuple(found)


@functools.lru_cache(1024)
def lines_of(shape: Geometry, adjoint: bool, ring: int) -> Array:
    """For each line of a sample: how many of the kernel's rows meet the source, and how many the padding.
    Then in that order, the offsets of the source's line and of the row.

    With a ``ring``, the source has room for only so many lines, which it uses in turn.
    """
    *outer, last = shape.window
    lines: list[list[tuple[Any, int]]] = [[(0, 0)]]
    for axis in outer:
        targets, sources = (axis.inputs, axis.outputs) if adjoint else (axis.outputs, axis.inputs)
        along = [meetings(axis, adjoint, target) for target in range(targets)]
        lines = [
            [
                (None if None in (line, at) else line * sources + at, row * axis.kernel + tap)
                for (line, row), (at, tap) in itertools.product(before, own)
            ]
            for before, own in itertools.product(lines, along)
        ]
    table = np.zeros((len(lines), 2 + 2 * max(map(len, lines))), np.int64)
    for entry, pairs in zip(table, lines):
        inside = [(line % ring if ring else line, row) for line, row in pairs if line is not None]
        outside = [(0, row) for line, row in pairs if line is None]
        entry[: 2 + 2 * len(pairs)] = len(inside), len(outside), *itertools.chain(*inside, *outside)
    table[:, 2::2] *= (last.outputs if adjoint else last.inputs) * shape.channels
    table[:, 3::2] *= last.kernel * shape.channels
    return table


class Sweep(NamedTuple):
    """What the code is compiled for. ``rest`` is how many channels follow the last whole vector."""

    channels: int
    rest: int
    taps: int
    tiles: tuple[Tiles, ...]


class Sliding:
    """Threads share the lines. If there are few, as with one small image, they share the channels."""

    name = "depthwise"

    def __init__(self, shape: Geometry, adjoint: bool = False) -> None:
        self.shape, self.adjoint = shape, adjoint
        lines = shape.batch * prod((shape.x if adjoint else shape.y).shape[2:-1])
        threads = threads_for(4 * shape.multiplications)
        across = threads if lines < 4 * threads and shape.channels >= 2 * LANES * threads else 1
        self.lines = blocks(lines, lines, parts=threads // across)
        self.channels = blocks(shape.channels, shape.channels, LANES, across)

    def step(self, code: Any, arrays: Any, lines: range, channels: range, ring: int = 0, **more: Any) -> Step:
        """The arrays on the target's side start at the first of the ``lines``."""
        shape, table = self.shape, lines_of(self.shape, self.adjoint, ring)
        sample = 0 if ring else prod((shape.y if self.adjoint else shape.x).shape[1:])
        last = shape.window[-1]
        sweep = Sweep(shape.channels, len(channels) % LANES, last.kernel, tiles_of(last, self.adjoint))
        where = *table.shape, sample, lines.start, len(lines), channels.start, len(channels) // LANES
        return code(*arrays, table, *where, sweep=sweep, **more)


def _from_line(tensor: Array | None, line: int) -> Any:
    return tensor if tensor is None else tensor.ravel("K")[line * tensor.shape[1] * tensor.shape[-1] :]


class SlidingProduct(Sliding, Product):
    """Forward; or with ``adjoint``, from y's side to x's."""

    def __init__(self, shape: Geometry, adjoint: bool, activation: Activation) -> None:
        super().__init__(shape, adjoint)
        self.activation, self.scratch = activation, Workspace().spec

    def convolve(
        self, target: Array, source: Array, weights: Array, bias: Any, addend: Any, *part: Any
    ) -> Step:
        epilogue = Epilogue(bias is not None, addend is not None, self.activation)
        return self.step(_convolve, (target, source, weights, bias, addend), *part, epilogue=epilogue)

    def bind(
        self, source: Array, weights: Array, target: Array, bias: Any, addend: Any, scratch: Array
    ) -> list[Call]:
        shares = []
        for lines, channels in itertools.product(self.lines, self.channels):
            own, added = (_from_line(tensor, lines.start) for tensor in (target, addend))
            shares.append([self.convolve(own, source, weights, bias, added, lines, channels)])
        return [program(shares)]


class SlidingGradient(Sliding, WeightGradient):
    """Each share of the lines has a partial sum of the whole kernel."""

    def __init__(self, shape: Geometry) -> None:
        super().__init__(shape)
        self.partial = Spec((len(self.lines), shape.kernel.size), np.float32)
        self.scratch = Workspace(self.partial).spec

    def bind(self, x: Array, dy: Array, dweights: Array, scratch: Array) -> list[Call]:
        partial, taps = self.partial.view(scratch), self.shape.window.size
        shares = [
            [self.step(_correlate, (_from_line(dy, lines.start), x, sums, taps), lines, channels)]
            for (sums, lines), channels in itertools.product(zip(partial, self.lines), self.channels)
        ]
        return [program(shares), *add_rows(dweights.ravel("K"), partial)]


class Place(NamedTuple):
    """A tile's vector of ``lanes`` channels: the first one's offsets in the kernel and the two tensors."""

    tiles: Tiles
    line: Table
    lanes: int
    channel: Int
    target: Int
    source: Int

    def rows(self) -> Iterator[tuple[Int, Int]]:
        """Emit a loop over its offsets in each line of the source that it meets, and in the kernel's row."""
        for k in span(self.line[0]):
            yield self.source + self.line[2 * k + 2], self.channel + self.line[2 * k + 3]

    def padded_rows(self) -> Iterator[Int]:
        """The same for the kernel's rows that meet only padding."""
        for k in span(self.line[1]):
            yield self.channel + self.line[2 * (self.line[0] + k) + 3]


def _vectors(sweep: Sweep, where: Table) -> Iterator[tuple[Int, int]]:
    """Emit a loop over the first channel of each vector, and how many it has."""
    first, whole = where[6], where[7]
    for v in span(whole):
        yield first + v * LANES, LANES
    if sweep.rest:
        yield first + whole * LANES, sweep.rest


def _places(sweep: Sweep, where: Table) -> Iterator[Place]:
    """Emit the loops over lines, tiles and channels. ``where`` is as ``Sliding.step`` gives it."""
    table, (lines_in_sample, pitch, sample, first, lines) = (
        Table.at(where[0].value),
        map(where.__getitem__, range(1, 6)),
    )
    length = sum(tiles.number * tiles.width for tiles in sweep.tiles)
    for n in span(lines):
        line, start = table + (first + n) % lines_in_sample * pitch, (first + n) // lines_in_sample * sample
        for tiles in sweep.tiles:
            for t in span(tiles.number):
                target = (n * length + tiles.first + t * tiles.width) * sweep.channels
                source = start + t * (tiles.step * sweep.channels)
                for c, lanes in _vectors(sweep, where):
                    yield Place(tiles, line, lanes, c, target + c, source + c)


def _positions(start: Floats, sweep: Sweep, place: Place) -> Callable[[int | None], Vector]:
    """The vector at each position from ``start`` on. It is loaded when it is first asked for."""
    return functools.cache(
        lambda at: Vector.zero() if at is None else (start + at * sweep.channels).load(place.lanes)
    )


def _times_zero(vectors: Iterable[Vector]) -> Vector:
    return functools.reduce(lambda total, vector: total + 0 * vector, vectors, Vector.zero())


@routine
def _convolve(
    target: Floats,
    source: Floats,
    kernel: Floats,
    bias: Floats,
    addend: Floats,
    *where: Table,
    sweep: Sweep,
    epilogue: Epilogue,
) -> None:
    for place in _places(sweep, *where):
        start = Sum((bias + place.channel).load(place.lanes) if epilogue.bias else Vector.zero())
        for row in place.padded_rows():
            start.add(_times_zero(map(_positions(kernel + row, sweep, place), range(sweep.taps))))
        sums = [Sum(start.total) for _ in range(place.tiles.width)]
        for line, row in place.rows():
            x, taps = _positions(source + line, sweep, place), _positions(kernel + row, sweep, place)
            for at, tap, i in place.tiles.terms:
                sums[i].add(x(at) * taps(tap))
        added = _positions(addend + place.target, sweep, place)
        results = [own.total + added(i) if epilogue.add else own.total for i, own in enumerate(sums)]
        for i, result in enumerate(results):
            (target + place.target + i * sweep.channels).store(epilogue.activated(result), place.lanes)


@routine
def _correlate(dy: Floats, source: Floats, dkernel: Floats, taps: Int, *where: Table, sweep: Sweep) -> None:
    """The same pairs, but a tile of dy stays in the registers, and each tap has a sum."""

    def add_to(row: Int, sums: dict[int, Vector], lanes: int) -> None:
        for tap, total in sums.items():
            entry = dkernel + row + tap * sweep.channels
            entry.store(entry.load(lanes) + total, lanes)

    for tap in span(taps):
        for c, lanes in _vectors(sweep, *where):
            (dkernel + tap * sweep.channels + c).store(Vector.zero(), lanes)
    for place in _places(sweep, *where):
        gradients = list(map(_positions(dy + place.target, sweep, place), range(place.tiles.width)))
        for line, row in place.rows():
            x, sums = _positions(source + line, sweep, place), dict[int, Vector]()
            for at, j, i in place.tiles.terms:
                sums[j] = sums[j] + x(at) * gradients[i] if j in sums else x(at) * gradients[i]
            add_to(row, sums, place.lanes)
        for row in place.padded_rows():
            add_to(row, dict.fromkeys(range(sweep.taps), _times_zero(gradients)), place.lanes)
