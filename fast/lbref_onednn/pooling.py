"""Pooling in any number of dims, as a gather from tables.

A tensor is (samples, rows, columns, channels): the last spatial axis gives the columns, and all the others the
rows. For each row and each column of the result, a table lists those of the source that it draws on. Backward
is the same gather with the tables transposed, so no two threads add to one entry.
"""

import functools
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call, Spec, Unsupported, channels_last
from lbref.ops import Array
from lbref.ops.window import Axis, Window

from .jit import helper, loop
from .simd import LANES, load, put, store, vector, where
from .sweep import LoopKernel, flat
from .twins import twins

POINT = Axis(inputs=1, outputs=1, kernel=1, stride=1, dilation=1, before=0, after=0)


class Table(NamedTuple):
    """A sparse matrix by rows: result ``i`` draws on ``sources[starts[i]:starts[i + 1]]``."""

    starts: Array
    sources: Array  # offsets into a sample
    labels: Array  # for a maximum, a part of the tap's number; for a mean, a factor of its weight


@helper
def entries(table: Any, i: int) -> range:
    return range(table[0][np.uint64(i)], table[0][np.uint64(i + 1)])


@helper
def entry(table: Any, i: int) -> tuple[Any, Any]:
    return table[1][np.uint64(i)], table[2][np.uint64(i)]


@loop
def largest(
    start: int, stop: int, tables: Any, x: Array, y: Array, winners: Any, floor: float, nobody: int
) -> None:
    (rows, columns), (_, width, channels) = tables, y.shape
    height = len(rows[0]) - 1
    for line in range(start, stop):
        sample, row = line // height, line % height
        for column in range(width):
            for c in range(0, channels, LANES):
                top, winner = vector(floor, np.float32), vector(nobody, np.int32)
                for i in entries(rows, row):
                    down, high_tap = entry(rows, i)
                    for j in entries(columns, column):
                        along, low_tap = entry(columns, j)
                        value = load(x, (sample, down + along + c), channels - c)
                        wins = ~(value <= top) & (top == top)  # the first NaN wins for good
                        top, winner = where(wins, value, top), where(wins, high_tap + low_tap, winner)
                store((y, winners), (line, column, c), (top, winner), channels - c)


@functools.cache
def gather(by_winner: bool) -> Any:
    @loop
    def gather(start: int, stop: int, tables: Any, x: Array, winners: Any, y: Array, adding: bool) -> None:
        (rows, columns), (_, width, channels) = tables, y.shape
        height = len(rows[0]) - 1
        for line in range(start, stop):
            sample, row = line // height, line % height
            for column in range(width):
                for c in range(0, channels, LANES):
                    result = vector(0, np.float32)
                    for i in entries(rows, row):
                        down, row_label = entry(rows, i)
                        part = vector(0, np.float32)
                        for j in entries(columns, column):
                            along, column_label = entry(columns, j)
                            value, winner = load((x, winners), (sample, down + along + c), channels - c)
                            if by_winner:
                                part += where(winner == row_label + column_label, value, 0)
                            else:
                                part += value * column_label
                        result += part if by_winner else part * row_label
                    put(y, (line, column, c), result, channels - c, adding)

    return gather


def table(op: ops.Pooling, window: Window, backward: bool, pitch: int, taps_apart: int) -> Table:
    """The table for some of the axes, whose sources lie ``pitch`` entries apart."""
    inputs, outputs, taps = np.zeros((3, 1), np.int64)
    for axis in window:
        at = axis.positions()
        output, tap = np.nonzero((at >= 0) & (at < axis.inputs))
        inputs = np.add.outer(inputs * axis.inputs, at[output, tap]).ravel()
        outputs = np.add.outer(outputs * axis.outputs, output).ravel()
        taps = np.add.outer(taps * axis.kernel, tap).ravel()
    if op.mode == "max":
        labels = (taps * taps_apart).astype(np.int32)
    else:
        labels = (1 / op.divisor(window).ravel()[outputs]).astype(np.float32)
    results, sources, shape = (
        (inputs, outputs, window.inputs) if backward else (outputs, inputs, window.outputs)
    )
    order = np.argsort(results, kind="stable")
    starts = np.searchsorted(results[order], np.arange(prod(shape) + 1))
    return Table(starts, sources[order] * pitch, labels[order])


@twins.of(ops.Pooling)
@twins.of(ops.Relu, ops.Pooling)
class Pooling(LoopKernel):
    """A ReLU before a maximum costs nothing: the search starts from 0, with no tap as the winner."""

    def plan(self) -> None:
        (x,), stages = self.inputs, getattr(self.op, "ops", [self.op])
        self.pooling, self.relu = stages[-1], len(stages) > 1
        self.maximum, window = self.pooling.mode == "max", self.pooling.window(x.shape)
        if self.relu and not self.maximum:
            raise Unsupported("a ReLU passes through a maximum, but not through a mean")
        self.lay_out(channels_last(x.ndim), [0])
        self.rows, self.columns = Window(window[:-1] or [POINT]), Window(window[-1:])
        self.work = self.outputs[0].size // x.shape[1] * window.size * max(x.shape[1], 2 * LANES)
        if self.maximum and self.problem.training:
            self.saved = {
                "winners": Spec((self.outputs[0].size,), np.uint8 if window.size < 256 else np.int32)
            }

    def tables(self, backward: bool) -> tuple[Any, ...]:
        channels, (last,) = self.inputs[0].shape[1], self.columns
        width = last.outputs if backward else last.inputs
        return (
            table(self.pooling, self.rows, backward, width * channels, last.kernel),
            table(self.pooling, self.columns, backward, channels, 1),
        )

    def forward(self, buffers: Buffers) -> list[Call]:
        x, y, winners = samples(buffers.inputs[0]), lines(buffers.outputs[0]), buffers.saved.get("winners")
        if not self.maximum:
            return [gather(False).bind(len(y), self.tables(False), x, None, y, False, work=self.work)]
        winners = winners if winners is None else winners.reshape(y.shape)
        begin = (0.0, -1) if self.relu else (-np.inf, 0)
        return [largest.bind(len(y), self.tables(False), x, y, winners, *begin, work=self.work)]

    def backward(self, buffers: Buffers) -> list[Call]:
        dy, dx = samples(buffers.doutputs[0]), lines(buffers.dinputs[0])
        winners = buffers.saved["winners"].reshape(dy.shape) if self.maximum else None
        arguments = self.tables(True), dy, winners, dx, 0 in buffers.accumulate
        return [gather(self.maximum).bind(len(dx), *arguments, work=self.work)]


def samples(array: Array) -> Array:
    return flat(array).reshape(len(array), -1)


def lines(array: Array) -> Array:
    """(the rows of all samples, columns, channels)."""
    return flat(array).reshape(-1, array.shape[-1], array.shape[1])
