"""Winograd's transforms, for any tile size and any number of axes, on one vector of channels at a time.

``spread`` takes tiles of a tensor to their values at the points, and ``collect`` is its adjoint. The kernel is
a tensor like the others: each of its input channels is a sample that consists of one tile.
"""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from lbref.ops import Array

from ..passes import Epilogue
from ..simd import LANES
from ..unrolled import Floats, Int, Step, Table, Vector, routine, span
from .tiles import Matrix, Side

Index = tuple[int, ...]
Factors = tuple[tuple[Matrix, ...], ...]  # for each axis, the matrices to apply in turn

OUTSIDE = -(1 << 56)  # an offset that stays negative whatever the other axes add


class Tiled:
    """An array (samples, channels, *sizes) with adjacent channels, as a numbered list of tiles.

    Padding is read from ``zeros`` and written to ``sink``, which have room for a position's channels.
    """

    def __init__(self, array: Array, sides: Sequence[Side]) -> None:
        self.array, self.factors = array, tuple(side.factors for side in sides)
        self.zeros = np.zeros(array.shape[1] + LANES, np.float32)
        along = [
            np.where(
                (side.positions >= 0) & (side.positions < side.size), side.positions * stride // 4, OUTSIDE
            )
            for side, stride in zip(sides, array.strides[2:])
        ]
        grid = np.indices([len(offsets) for offsets in along]).reshape(len(along), -1)
        #: For each tile of a sample, its offsets along each axis in turn.
        self.offsets = np.hstack([offsets[index] for offsets, index in zip(along, grid)])

    def spread(self, values: Array, tiles: range, channels: range) -> Iterator[Step]:
        """Fill ``values[point, tile, channel]``, up to whole vectors."""
        for arguments, lanes in self._calls(values, tiles, channels):
            yield _spread(*arguments, self.zeros, factors=self.factors, lanes=lanes)

    def collect(
        self,
        values: Array,
        tiles: range,
        channels: range,
        sink: Array | None = None,
        bias: Array | None = None,
        addend: Array | None = None,
        relu: bool = False,
    ) -> Iterator[Step]:
        epilogue = Epilogue(bias is not None, addend is not None, relu)
        for arguments, lanes in self._calls(values, tiles, channels):
            yield _collect(
                *arguments,
                sink,
                bias,
                addend,
                self.zeros,
                factors=self.factors,
                lanes=lanes,
                epilogue=epilogue,
            )

    def _calls(self, values: Array, tiles: range, channels: range) -> Iterator[tuple[tuple[Any, ...], int]]:
        """One for the whole vectors, and one for the channels that are left."""
        whole, rest = divmod(len(channels), LANES)
        for first, vectors, lanes in (0, whole, LANES), (whole * LANES, 1, rest):
            if vectors and lanes:
                yield (
                    (
                        *(values[..., first:], values.strides[0] // 4, values.strides[1] // 4),
                        *(self.array, self.array.strides[0] // 4, self.offsets, len(self.offsets)),
                        *(tiles.start, len(tiles), channels.start + first, vectors),
                    ),
                    lanes,
                )


@routine
def _spread(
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
    *,
    factors: Factors,
    lanes: int,
) -> None:
    for t in span(tiles):
        sample = tensor + ((first + t) // per_sample * sample_step + channel)
        places = _places(offsets, (first + t) % per_sample, factors)
        sources = {index: (sample + place).unless(place < 0, zeros) for index, place in places.items()}
        for v in span(vectors):
            target = values + (t * tile_step + v * LANES)
            for index, value in _transform(factors, lambda index: (sources[index] + v * LANES).load(lanes)):
                (target + _number(index, factors) * point_step).store(value)


@routine
def _collect(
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
    sink: Floats,
    bias: Floats,
    addend: Floats,
    zeros: Floats,
    *,
    factors: Factors,
    lanes: int,
    epilogue: Epilogue,
) -> None:
    adjoint = tuple(tuple(tuple(zip(*matrix)) for matrix in reversed(axis)) for axis in factors)
    for t in span(tiles):
        sample = (first + t) // per_sample * sample_step + channel
        places = _places(offsets, (first + t) % per_sample, factors)
        targets = {
            index: (tensor + sample + place).unless(place < 0, sink) for index, place in places.items()
        }
        addends = {
            index: (addend + sample + place).unless(place < 0, zeros) for index, place in places.items()
        }
        for v in span(vectors):
            source = values + (t * tile_step + v * LANES)
            for index, value in _transform(
                adjoint, lambda index: (source + _number(index, factors) * point_step).load()
            ):
                if epilogue.bias:
                    value += (bias + channel + v * LANES).load(lanes)
                if epilogue.add:
                    value += (addends[index] + v * LANES).load(lanes)
                (targets[index] + v * LANES).store(value.relu() if epilogue.relu else value, lanes)


def _places(offsets: Table, tile: Int, factors: Factors) -> dict[Index, Int]:
    """Where each entry of a tile lies in its sample. Negative for padding."""
    entries = [len(axis[0][0]) for axis in factors]
    row, places = offsets + tile * sum(entries), {(): tile * 0}
    for count in entries:
        along = [row[i] for i in range(count)]
        places = {(*index, i): place + along[i] for index, place in places.items() for i in range(count)}
        row += count
    return places


def _number(point: Index, factors: Factors) -> int:
    return int(np.ravel_multi_index(point, [len(axis[-1]) for axis in factors]))


def _transform(factors: Factors, load: Callable[[Index], Vector]) -> Iterator[tuple[Index, Vector]]:
    """Apply each axis's matrices along it. A line is loaded, and handed on, only when its turn comes."""
    (*matrices,), *inner = factors
    if not inner:
        yield from (
            ((i,), value)
            for i, value in enumerate(_apply(matrices, [load((j,)) for j in range(len(matrices[0][0]))]))
        )
        return
    slices = [
        dict(_transform(tuple(inner), lambda index: load((j, *index)))) for j in range(len(matrices[0][0]))
    ]
    for index in slices[0]:
        for i, value in enumerate(_apply(matrices, [part[index] for part in slices])):
            yield (i, *index), value


def _apply(matrices: Sequence[Matrix], line: list[Vector]) -> list[Vector]:
    for matrix in matrices:
        line = [_combine(row, line) for row in matrix]
    return line


def _combine(row: Sequence[float], line: list[Vector]) -> Vector:
    """The dot product. Zeros cost nothing, and LLVM drops the factors of 1 and -1."""
    terms = sorted(((factor, value) for factor, value in zip(row, line) if factor), key=lambda t: t[0] != 1)
    first, *others = [factor * value for factor, value in terms]
    return sum(others, first)
