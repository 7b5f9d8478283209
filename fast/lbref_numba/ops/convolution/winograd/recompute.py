"""The guard's way out for a forward pass or its adjoint: single outputs, computed from the definition.

A loop lists the outputs at risk. The microkernel then takes a few at a time, with a pointer for each of them
and each tap, as in an indirect convolution.
"""

import itertools
from typing import Any

import numpy as np

from lbref.backend import Call
from lbref.ops import Array

from ....gemm.macrokernel import Activation, Epilogue
from ....gemm.microkernel import NR, TILE_ROWS, microkernel
from ....gemm.partition import runs
from ....jit import LANES
from ....jit.loop import helper, loop
from ....jit.unrolled import Floats, Int, Sum, Table, Vector, program, routine, span
from ....jit.vectors import load, operation, total, vector
from ....memory import LINE
from .guard import tile_ranges
from .transforms import Tiled
from .witnesses import is_wide

#: The tiles are shared out among threads in this many runs.
TASKS = 8


def recompute(
    ranges: Array,
    x: Tiled,
    y: Tiled,
    taps: Array,
    kernel: Array,
    bias: Any,
    addend: Any,
    activation: Activation,
) -> list[Call]:
    """The calls that set the outputs at risk to ``activation(x * kernel + bias + addend)``.

    taps: for each output of a tile and each tap, the entry of the tile that it meets, or -1 for none.
    kernel: (taps, a group's source channels, all target channels).
    """
    (groups, _, _, tiles), (count, depth, filters) = ranges.shape, kernel.shape
    sources, targets = np.pad(x.positions(), [(0, 0), (0, 1)], constant_values=-1), y.positions()
    taps, width = taps % sources.shape[1], filters // groups  # "none" is now an entry of padding
    # Each list starts with its length. The first has windows of zeros, which need no multiplications.
    lists = np.empty((TASKS, groups, 2, -(-tiles // TASKS) * len(taps) + LINE), np.int64)
    magnitudes = np.empty((TASKS, sources.shape[1] + LINE), np.float32)
    tensors = [
        each.array.ravel("K").reshape(len(x.array), -1, groups, n) for each, n in ((x, depth), (y, width))
    ]
    listing = _list_outputs.bind(TASKS, ranges, *tensors, sources, targets, taps, lists, magnitudes)
    shares = [
        [
            _direct(
                *(own[group, kind], x.array[:, group * depth :], x.array[0].size, groups * depth, x.zeros),
                *(sources, *sources.shape, taps, len(taps), count, count * kind, kernel, depth, filters),
                *(y.array, y.array[0].size, targets, bias, addend, group * width + first * NR, panels),
                width=size,
                epilogue=Epilogue(bias is not None, addend is not None, activation),
            )
            for group, kind, (first, panels, size) in itertools.product(
                range(groups), (0, 1), runs(width, NR)
            )
        ]
        for own in lists
    ]
    return [listing, program(shares)]


@operation
def _larger(a: Any, b: Any) -> Any:
    return a.larger(b)


@operation
def _largest_lane(magnitudes: Any) -> Any:
    return magnitudes.across(Vector.larger).smaller(Vector.of(np.inf, np.float32)).first()


@helper
def _largest(tensor: Array, n: int, position: int, group: int) -> Any:
    """The largest magnitude among a position's channels, where a NaN counts as infinite."""
    top, channels = vector(0, np.float32), tensor.shape[3]
    for c in range(0, channels, LANES):
        top = _larger(top, abs(load(tensor, (n, position, group, c), channels - c)))
    return _largest_lane(top)


@loop
def _list_outputs(
    start: int,
    stop: int,
    ranges: Array,
    x: Array,
    y: Array,
    sources: Array,
    targets: Array,
    taps: Array,
    lists: Array,
    sizes: Array,
) -> None:
    """An output's number counts through samples, tiles and a tile's outputs."""
    groups, _, _, tiles = ranges.shape
    for task in range(start, stop):
        for group in range(groups):
            magnitudes, own = sizes[task], lists[task, group]
            own[0, 0] = own[1, 0] = 0
            for number in range(task * tiles // TASKS, (task + 1) * tiles // TASKS):
                peaks, floors = tile_ranges(ranges, group, number, 1)
                peak = total(peaks)
                if not is_wide(peak, total(floors)):
                    continue
                n, tile = divmod(number, len(sources))
                for entry, position in enumerate(sources[tile]):
                    magnitudes[entry] = _largest(x, n, position, group) if position >= 0 else 0
                for o in range(len(taps)):
                    window = np.float32(0)
                    for tap in range(taps.shape[1]):
                        window = max(window, magnitudes[taps[o, tap]])
                    if targets[tile, o] >= 0 and is_wide(peak, window):
                        # Zeros times a weight that is not finite must still come to NaN.
                        zero = window == 0 and _largest(y, n, targets[tile, o], group) < np.inf
                        chosen = own[0 if zero else 1]
                        chosen[0] += 1
                        chosen[chosen[0]] = number * len(taps) + o


@routine
def _direct(
    numbers: Table,
    x: Floats,
    x_stride: Int,
    channels: Int,
    zeros: Floats,
    sources: Table,
    tiles: Int,
    entries: Int,
    taps: Table,
    outputs: Int,
    kernel_size: Int,
    taps_to_add: Int,
    kernel: Floats,
    depth: Int,
    filters: Int,
    y: Floats,
    y_stride: Int,
    targets: Table,
    bias: Floats,
    addend: Floats,
    first_column: Int,
    panels: Int,
    *,
    width: int,
    epilogue: Epilogue,
) -> None:
    vectors = [(lane, width - lane) for lane in range(0, width, LANES)]
    height, count = TILE_ROWS[len(vectors)], numbers[0]

    def load(start: Floats) -> list[Vector]:
        return [(start + lane).load(lanes) for lane, lanes in vectors]

    def add_tap(sums: list[list[Sum]], rows: list[tuple[Int, Int, Int]], tap: Int, column: Int) -> None:
        positions = [sources[tile * entries + taps[o * kernel_size + tap]] for _, tile, o in rows]
        lines = [
            (x + (n * x_stride + at * channels)).unless(at < 0, zeros)
            for (n, _, _), at in zip(rows, positions)
        ]
        weights = kernel + (tap * depth * filters + column)
        microkernel(
            sums, depth, lambda i, _, k: (lines[i] + k).broadcast(), lambda k: load(weights + k * filters)
        )

    for panel in span(panels):
        column = first_column + panel * width
        for t in span((count + (height - 1)) // height):  # the last output may be done several times
            chosen = [numbers[(t * height + (i + 1)).at_most(count)] for i in range(height)]
            rows = [
                (number // outputs // tiles, number // outputs % tiles, number % outputs) for number in chosen
            ]
            start = load(bias + column) if epilogue.bias else [Vector.zero()] * len(vectors)
            sums = [[Sum(value) for value in start] for _ in rows]
            for tap in span(taps_to_add):
                add_tap(sums, rows, tap, column)
            for (n, tile, o), row in zip(rows, sums):
                place = n * y_stride + targets[tile * outputs + o] * filters + column
                for (lane, lanes), result in zip(vectors, row):
                    if epilogue.add:
                        result.add((addend + place + lane).load(lanes))
                    (y + place + lane).store(epilogue.activated(result.total), lanes)
