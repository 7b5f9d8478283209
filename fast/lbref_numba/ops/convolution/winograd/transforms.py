"""Winograd's transforms, for any tile size and any number of axes, on one vector of channels at a time.

The input transform takes tiles of a tensor to their values at the points, and the output transform is its
adjoint. The kernel is a tensor like the others: each of its input channels is a sample of one tile.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from lbref.ops import Array

from ....gemm.macrokernel import Activation, Epilogue
from ....jit import LANES
from ....jit.unrolled import Floats, Int, Step, Sum, Table, Vector, routine, span
from .tiling import Matrix, Operand
from .witnesses import Witnesses, is_wide

Factors = tuple[tuple[Matrix, ...], ...]  # for each axis, the matrices to apply in turn

OUTSIDE = -(1 << 56)  # an offset that stays negative whatever the other axes add


class Tiled:
    """An array (samples, channels, *sizes) with adjacent channels, as a numbered list of tiles.

    Padding is read from ``zeros`` and written to ``sink``, which have room for a position's channels.
    """

    def __init__(self, array: Array, axes: Sequence[Operand], witnesses: Witnesses | None = None) -> None:
        self.witnesses = witnesses
        self.array, self.axes, self.factors = array, axes, tuple(axis.factors for axis in axes)
        self.zeros = np.zeros(array.shape[1] * array.shape[-1] + LANES, np.float32)  # a whole line
        steps = [stride // array.itemsize for stride in array.strides]
        along = [np.where(axis.inside, axis.positions * step, OUTSIDE) for axis, step in zip(axes, steps[2:])]
        grid = np.indices([len(offsets) for offsets in along]).reshape(len(along), -1)
        #: For each tile of a sample, its offsets along each axis in turn.
        self.offsets = np.hstack([offsets[index] for offsets, index in zip(along, grid)])
        self.padded = not axes[-1].inside.all()
        #: Along each axis, how many of a tile's entries were in the tile before it.
        self.overlaps = tuple(
            len(np.intersect1d(*a.positions[:2])) if len(a.positions) > 1 else 0 for a in axes
        )
        corners = axes[-1].positions[:, 0]
        #: How far it usually is to the next tile.
        self.ahead = steps[0] if len(corners) == 1 else (corners[1] - corners[0]) * steps[-1]

    def positions(self) -> Array:
        """(the tiles of a sample, entries): each one's number among the positions. Negative for padding."""
        numbers = np.zeros((1, 1), np.int64)
        for axis in self.axes:
            own = np.where(axis.inside, axis.positions, -self.array.size)
            both = numbers[:, None, :, None] * axis.size + own[None, :, None, :]
            numbers = both.reshape(len(numbers) * len(own), -1)
        return numbers

    def input_transform(
        self, values: Array, tiles: range, channels: range, ranges: Any = None, alarm: Any = None
    ) -> Step:
        """Fill ``values[point, tile, channel]`` up to whole vectors, and for the guard ``ranges[:, tile]``.

        If a tile is too wide, its peak goes to ``alarm``.
        """
        witnesses, excused = self.witnesses or ((), None)
        return _input_transform(
            *(*self._arguments(values, tiles, channels), self.ahead),
            *(ranges, 0 if ranges is None else ranges.shape[1], alarm, alarm is not None, excused),
            factors=self.factors,
            rest=len(channels) % LANES,
            padded=self.padded,
            overlaps=self.overlaps,
            witnesses=witnesses,
        )

    def output_transform(
        self,
        values: Array,
        tiles: range,
        channels: range,
        sink: Array | None = None,
        bias: Array | None = None,
        addend: Array | None = None,
        activation: Activation = None,
    ) -> Step:
        """The adjoint of the input transform, into the array: ``activation(result + bias + addend)``."""
        return _output_transform(
            *(*self._arguments(values, tiles, channels), sink, bias, addend),
            factors=self.factors,
            rest=len(channels) % LANES,
            epilogue=Epilogue(bias is not None, addend is not None, activation),
        )

    def _arguments(self, values: Array, tiles: range, channels: range) -> tuple[Any, ...]:
        return (
            *(values, values.strides[0] // 4, values.strides[1] // 4),
            *(self.array, self.array.strides[0] // 4, self.offsets, len(self.offsets)),
            *(tiles.start, len(tiles), channels.start, len(channels) // LANES, self.zeros),
        )


@routine
def _input_transform(
    values: Floats,
    point_step: Int,
    tile_step: Int,
    tensor: Floats,
    sample_step: Int,
    offsets: Table,
    per_sample: Int,
    first: Int,
    tiles: Int,
    channel: Int,
    vectors: Int,
    zeros: Floats,
    ahead: Int,
    ranges: Floats,
    floors_at: Int,
    alarm: Floats,
    alarms: Int,
    excused: Floats,
    *,
    factors: Factors,
    rest: int,
    padded: bool,
    overlaps: tuple[int, ...],
    witnesses: tuple[tuple[int, ...], ...],
) -> None:
    sizes = [len(axis[0][0]) for axis in factors]

    def load(line: Floats, column: Int, outside: Vector, lanes: int, entry: int, tops: list[Sum]) -> Vector:
        if all(np.greater_equal(np.unravel_index(entry, sizes), overlaps)):  # new to the next tile
            (line + ahead + column).prefetch()
        value = (line + column).load(lanes)
        value = value.unless(outside, 0) if padded else value
        for top in [top for top, own in zip(tops, witnesses) if entry in own] or tops[len(witnesses) :]:
            top.total = top.total.larger(abs(value))
        return value

    for t in span(tiles):
        sample, tile = tensor + ((first + t) // per_sample * sample_step + channel), (first + t) % per_sample
        # An address is a line's plus a column's, which all fit in registers. Padded columns are masked.
        table = offsets + tile * sum(sizes)
        lines = [(sample + place).unless(place < 0, zeros) for place in _places(table, sizes[:-1])]
        along = [table[sum(sizes[:-1]) + j] for j in range(sizes[-1])]
        columns = [(place.unless(place < 0, 0), Vector.of(place < 0, bool)) for place in along]
        tops = [Sum(Vector.zero()) for _ in range(len(witnesses) + bool(witnesses))]  # one for the others
        for c, lanes in _vectors(vectors, rest):
            entries = enumerate(itertools.product([line + c for line in lines], columns))
            loads = [
                functools.partial(load, line, column, outside, lanes, e, tops)
                for e, (line, (column, outside)) in entries
            ]
            for point, value in _transform(factors, loads):
                (values + (t * tile_step + c) + point * point_step).store(value)
        if witnesses:
            totals, excuses = [top.total for top in tops], excused + tile * len(witnesses)
            peak = functools.reduce(Vector.larger, totals).across(Vector.larger)
            floors = [
                top.across(Vector.larger).larger((excuses + w).broadcast())
                for w, top in enumerate(totals[:-1])
            ]
            floor = functools.reduce(Vector.smaller, floors)
            (ranges + (first + t)).store(peak, 1)
            (ranges + (first + t) + floors_at).store(floor, 1)
            for _ in span(Int.of(is_wide(peak, floor).first(), np.int64) * alarms):
                alarm.store(peak, 1)


@routine
def _output_transform(
    values: Floats,
    point_step: Int,
    tile_step: Int,
    tensor: Floats,
    sample_step: Int,
    offsets: Table,
    per_sample: Int,
    first: Int,
    tiles: Int,
    channel: Int,
    vectors: Int,
    zeros: Floats,
    sink: Floats,
    bias: Floats,
    addend: Floats,
    *,
    factors: Factors,
    rest: int,
    epilogue: Epilogue,
) -> None:
    adjoint = tuple(tuple(tuple(zip(*matrix)) for matrix in reversed(axis)) for axis in factors)
    sizes = [len(axis[0][0]) for axis in factors]
    points = range(prod(len(axis[-1]) for axis in factors))
    for t in span(tiles):
        sample = (first + t) // per_sample * sample_step + channel
        places = _places(offsets + (first + t) % per_sample * sum(sizes), sizes)
        targets = [(tensor + sample + place).unless(place < 0, sink) for place in places]
        addends = [(addend + sample + place).unless(place < 0, zeros) for place in places]
        for c, lanes in _vectors(vectors, rest):
            loads = [(values + (t * tile_step + c) + point * point_step).load for point in points]
            for entry, value in _transform(adjoint, loads):
                if epilogue.bias:
                    value += (bias + channel + c).load(lanes)
                if epilogue.add:
                    value += (addends[entry] + c).load(lanes)
                (targets[entry] + c).store(epilogue.activated(value), lanes)


def _vectors(whole: Int, rest: int) -> Iterator[tuple[Int, int]]:
    """The first channel and the lanes of each whole vector, in a loop, and then of the rest."""
    for v in span(whole):
        yield v * LANES, LANES
    if rest:
        yield whole * LANES, rest


def _places(table: Table, sizes: Sequence[int]) -> list[Int]:
    """Where each entry of a tile is in its sample, from its offsets along each axis. Negative for padding."""
    places = [Int.of(0, np.int64)]
    for count in sizes:
        along = [table[i] for i in range(count)]
        table, places = table + count, [place + offset for place in places for offset in along]
    return places


def _transform(factors: Factors, sources: Sequence[Callable[[], Vector]]) -> Iterator[tuple[int, Vector]]:
    """Apply each axis's matrices along it, and yield the results with their numbers in row-major order.

    A line is loaded, and its results are handed on, only when its turn comes, so few values are live at once.
    """
    if not factors:
        yield 0, sources[0]()
        return
    matrices, inner = factors[0], factors[1:]
    size = len(sources) // len(matrices[0][0])
    slices = [dict(_transform(inner, sources[i : i + size])) for i in range(0, len(sources), size)]
    for number in slices[0]:
        line = [each[number] for each in slices]
        for matrix in matrices:
            line = [_dot(row, line) for row in matrix]
        yield from ((i * len(slices[0]) + number, value) for i, value in enumerate(line))


def _dot(row: Sequence[float], line: list[Vector]) -> Vector:
    """Zeros cost nothing, LLVM drops the factors of 1 and -1, and a 1 comes first to start the sum."""
    terms = sorted(((factor, value) for factor, value in zip(row, line) if factor), key=lambda t: t[0] != 1)
    first, *others = [factor * value for factor, value in terms]
    return sum(others, first)
