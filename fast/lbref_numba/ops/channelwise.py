"""Passes over a tensor with a constant or a sum for each channel, as in batch norm and the bias gradient."""

import functools
from collections.abc import Sequence
from math import lcm, prod
from typing import Any

import numpy as np

from lbref.backend import Call, Spec, View, channels_last
from lbref.ops import Array
from lbref.ops.tracing import Program

from ..jit.functions import evaluate
from ..jit.loop import Loop, helper, loop
from ..jit.values import Vector
from ..jit.vectors import LANES, entries, iota, load, operation, put, store, total, vector, where
from .base import Formula, LoopKernel, flat, same

SPAN = 2048  # columns in a task: their constants and sums stay in the first-level cache
MOST_CHUNKS = 64
ROWS_AHEAD = 4
#: With fewer pixels than this, adding up the lanes would take much of an NCHW pass's time.
LEAST_PIXELS = 32


def is_dense(value: Any) -> bool:
    """Whether an array, or every one in some tuples, has no gaps."""
    if isinstance(value, tuple | list):
        return all(map(is_dense, value))
    return (
        not isinstance(value, np.ndarray) or np.dot(np.subtract(value.shape, 1), value.strides) < value.nbytes
    )


def by_rows(value: Any) -> Any:
    """Like ``flat``, but as matrices with a column for each channel. There may be gaps between the rows."""
    if isinstance(value, tuple | list):
        return tuple(map(by_rows, value))
    return np.moveaxis(value, 1, -1).reshape(-1, value.shape[1]) if isinstance(value, np.ndarray) else value


class Columns:
    """A tensor as a matrix with a column for each channel, for formulas with a constant or a sum for each.

    A few channels would leave most lanes idle, so a row holds them ``repeat`` times over. A task is up to
    ``SPAN`` columns of one chunk of rows. Each chunk has sums of its own, which ``fold`` adds up.
    """

    def __init__(self, size: int, channels: int) -> None:
        self.size, self.channels = size, channels
        period = lcm(channels, LANES) if channels < 4 * LANES else channels
        self.repeat = min(-(-8 * LANES // period) * period, size) // channels
        self.width = self.repeat * channels
        self.across = -(-self.width // SPAN)
        # Other kernels share out the samples too, so with chunks a thread finds its rows in its own cache.
        worthwhile = min(size // self.width // 16, size // 16384, MOST_CHUNKS)
        self.chunks = 1 << max(worthwhile // self.across, min(worthwhile, 2), 1).bit_length() - 1

    def takes(self, view: View) -> bool:
        """Whether a sweep can have this part of a larger tensor, such as some of its channels."""
        return type(self) is Columns and view.has_rows(1)

    def constants(self, count: int) -> Spec:
        return Spec((count, self.width), np.float32)

    def sums(self, count: int, dtype: Any = np.float64) -> Spec:
        return Spec((count, self.chunks, self.width), dtype)

    def spread(self, formula: Formula, operands: Sequence[Any], constants: Array) -> Call:
        """Fill the rows of ``constants`` with ``formula(*operands)``, which have an entry per channel."""
        arguments = self.channels, self.repeat, flat(operands), tuple(constants)
        return _spread(formula).bind(-(-self.channels // LANES), *arguments, work=self.width)

    def first_values(self, x: Array, constants: Array) -> Call:
        """Fill one row of constants with each channel's first entry in x."""
        return self.spread(same, [x if is_dense(x) else by_rows(x)[0]], constants)

    def sweep(
        self,
        formula: Formula,
        operands: Sequence[Any],
        constants: Any,
        targets: Any = (),
        adding: Any = False,
        sums: Any = (),
    ) -> Call:
        """``targets, terms = formula(*operands, *constants)``, with each term added up down its column."""
        if not is_dense((operands, targets)):  # then a row has the channels once, and each repeat is a chunk
            grid = self.size, self.channels, self.chunks * self.repeat, self.across
            sums = tuple(own.reshape(-1, self.channels) for own in sums)
            arguments = grid, by_rows(operands), flat(tuple(constants)), by_rows(targets), adding, sums
            spaced = _sweep(formula, self.channels % LANES == 0, _in_matrix)
            return spaced.bind(grid[2] * self.across, *arguments, work=self.size)
        grid = self.size, self.width, self.chunks, self.across
        arguments = grid, flat(operands), flat(tuple(constants)), flat(targets), adding, tuple(sums)
        whole_vectors = self.size % LANES == self.width % LANES == 0
        return _sweep(formula, whole_vectors, _in_vector).bind(
            self.chunks * self.across, *arguments, work=self.size
        )

    def fold(
        self, formula: Formula, sums: Array, operands: Sequence[Any], targets: Any, adding: Any = False
    ) -> Call:
        """``targets = formula(first sum, last sum, *operands)``, all with an entry per channel."""
        return fold(formula, sums.reshape(len(sums), -1, self.channels), operands, targets, adding)


def fold(formula: Formula, sums: Array, operands: Sequence[Any], targets: Any, adding: Any) -> Call:
    """The same for any partial sums (terms, chunks, channels)."""
    arguments = sums[0], sums[-1], flat(operands), flat(targets), adding
    return _fold(formula).bind(-(-sums.shape[2] // LANES), *arguments, work=sums.size / 2)


class ChannelsFirst(Columns):
    """The same passes over an NCHW tensor, such as a user's, which would take longer to transpose and back.

    A task is one channel of one sample. Its constants fill all lanes, and each sample is a chunk.
    """

    def __init__(self, x: Spec) -> None:
        self.size, (self.chunks, self.channels) = x.size, x.shape[:2]
        self.repeat, self.width, self.length = 1, self.channels, prod(x.shape[2:])

    def first_values(self, x: Array, constants: Array) -> Call:
        return _gather.bind(self.channels, flat(x).reshape(-1, self.length), constants, work=0)

    def sweep(
        self,
        formula: Formula,
        operands: Sequence[Any],
        constants: Any,
        targets: Any = (),
        adding: Any = False,
        sums: Any = (),
    ) -> Call:
        grid = self.length, self.channels
        arguments = grid, flat(operands), flat(tuple(constants)), flat(targets), adding, flat(tuple(sums))
        return _sweep_nchw(formula).bind(self.chunks * self.channels, *arguments, work=self.size)


@functools.cache
def traced(program: Program, labels: tuple[Any, ...], targets: int) -> Formula:
    """A sweep's formula. ``labels`` are those of its operands and constants. Further results are terms."""

    @operation
    def formula(*operands: Any) -> Any:
        values = [operands[labels.index(label)] for label in program.variables]
        results = evaluate(program, list(map(Vector.of, values, program.dtypes)))
        return tuple(results[:targets]), tuple(results[targets:])

    return formula


def by_channel(kernel: LoopKernel, inputs: Sequence[int], outputs: Sequence[int] = (0,)) -> Columns:
    """Lay out these tensors of a kernel, which all have one shape, and return the sweeps over them."""
    x, problem = kernel.inputs[inputs[0]], kernel.problem
    first = all(kernel.inputs[i].same_layout(x.ordered()) for i in inputs)
    # A convolution usually follows. If no gradient returns to x, transposing x spares doing so to y and dy.
    transposed_once = problem.training and not problem.wanted[inputs[0]]
    nchw = first and not transposed_once and x.shape[1] > 1 and prod(x.shape[2:]) >= LEAST_PIXELS
    kernel.lay_out(None if nchw else channels_last(x.ndim), inputs, outputs)
    if not nchw:
        return Columns(x.size, x.shape[1])
    kernel.name = f"nchw {kernel.name}"
    return ChannelsFirst(x)


@functools.cache
def _spread(formula: Formula) -> Loop:
    @loop
    def spread(start: int, stop: int, channels: int, repeat: int, operands: Any, constants: Any) -> None:
        for c in range(start * LANES, stop * LANES, LANES):
            values = formula(*load(operands, c, channels - c))
            for copy in range(repeat):
                store(constants, copy * channels + c, values, channels - c)

    return spread


@helper
def _in_vector(row: int, width: int, column: int) -> Any:
    return row * width + column


@helper
def _in_matrix(row: int, width: int, column: int) -> Any:
    return row, column


@operation
def _prefetch(arrays: Any, row: Any, column: Any) -> None:
    """Of those with gaps between their rows, which a CPU does not foresee."""
    if isinstance(arrays, tuple):
        for array in arrays:
            _prefetch(array, row, column)
    elif not getattr(arrays, "contiguous", True):
        arrays.at((row, column)).prefetch()


@functools.cache
def _sweep(formula: Formula, whole_vectors: bool, index: Any) -> Loop:
    @loop
    def sweep(
        start: int, stop: int, grid: Any, operands: Any, constants: Any, targets: Any, adding: Any, sums: Any
    ) -> None:
        size, width, chunks, across = grid
        rows = (size + width - 1) // width  # the last may be short
        span = (width + across * LANES - 1) // (across * LANES) * LANES
        for task in range(start, stop):
            chunk, left = task // across, task % across * span
            top = chunk * rows // chunks
            for row in range(top, (chunk + 1) * rows // chunks):
                right = min(left + span, width, size - row * width)
                for c in range(left, right, LANES):
                    i, count = index(row, width, c), LANES if whole_vectors else right - c
                    _prefetch((operands, targets), row + ROWS_AHEAD, c)
                    values, terms = formula(*(load(operands, i, count) + load(constants, c, count)))
                    put(targets, i, values, count, adding)
                    put(sums, (chunk, c), terms, count, row > top)

    return sweep


@functools.cache
def _fold(formula: Formula) -> Loop:
    @loop
    def fold(
        start: int, stop: int, first: Array, last: Array, operands: Any, targets: Any, adding: Any
    ) -> None:
        for c in range(start * LANES, stop * LANES, LANES):
            count = first.shape[1] - c
            a, b = load((first, last), (0, c), count)
            for row in range(1, len(first)):
                a += load(first, (row, c), count)
                b += load(last, (row, c), count)
            put(targets, c, formula(a, b, *load(operands, c, count)), count, adding)

    return fold


@loop
def _gather(start: int, stop: int, images: Array, constants: Array) -> None:
    for c in range(start, stop):
        constants[0, c] = images[c, 0]


@functools.cache
def _sweep_nchw(formula: Formula) -> Loop:
    @loop
    def sweep(
        start: int, stop: int, grid: Any, operands: Any, constants: Any, targets: Any, adding: Any, sums: Any
    ) -> None:
        length, channels = grid
        for image in range(start, stop):
            own = entries(constants, image % channels)
            a = b = zero = vector(0, np.float64)
            for i in range(0, length, LANES):
                place, count = image * length + i, length - i
                values, terms = formula(*(load(operands, place, count) + own))
                put(targets, place, values, count, adding)
                pair, inside = (*terms, zero, zero), iota() < count  # a formula has two terms, or none
                a, b = a + where(inside, pair[0], 0), b + where(inside, pair[1], 0)
            store(sums, image, (total(a), total(b)), 1)

    return sweep
