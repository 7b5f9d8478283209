"""The three passes as the reference has them, Y = X W, dW = X^T dY and dX = dY W^T, with X the unfolded input.

X is never copied out. In a padded x, the entry under a tap lies at the window's offset plus the tap's, which
is just how ``multiply`` finds its factors. That works as well for one channel as for many, where oneDNN's
kernels want whole vectors of them.
"""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np

from lbref.backend import Call, Spec
from lbref.ops import Array

from .. import native
from ..affine import add_rows
from ..jit import loop
from ..multiply import Matrices, multiply
from ..passes import Epilogue, Product, WeightGradient, Workspace, blocks, deal
from ..primitive import reorder
from ..unrolled import Step, program
from .geometry import Geometry

TUNE: dict = {}


def _sums(*offsets: Array) -> Array:
    """Every sum of one offset from each list, the last list fastest."""
    return np.ravel(sum(np.ix_(*offsets)))


class Unfolding:
    """Where X lies in a padded x, and how its rows, which are the windows, are cut into blocks."""

    def __init__(self, shape: Geometry, block: int, always_copied: bool = False) -> None:
        self.shape, window = shape, shape.window
        sizes = [axis.before + axis.inputs + max(axis.overhang, 0) for axis in window]
        self.padded = Spec((shape.batch, shape.channels, *sizes), np.float32).channels_last()
        self.copied = always_copied or self.padded.shape != shape.x.shape
        self.sample, _, *steps = self.padded.strides
        self.per_sample = prod(window.outputs)
        together = min(-(-block // self.per_sample), shape.batch)
        corners = [np.arange(a.outputs) * a.stride * step for a, step in zip(window, steps)]
        self.corners = _sums(np.arange(together + 1) * self.sample, *corners)
        self.taps = _sums(*[np.arange(a.kernel) * a.dilation * step for a, step in zip(window, steps)])
        self.columns = _sums(self.taps, np.arange(shape.channels // shape.groups))
        self.block = block

    @property
    def spec(self) -> Spec:
        return self.padded if self.copied else Spec((0,), np.float32)

    def rows(self, padded: Array, windows: range) -> tuple[Array, Array]:
        """The sample in which these windows begin, and their offsets from there."""
        sample, first = divmod(windows.start, self.per_sample)
        return padded[sample], self.corners[first : first + len(windows)]

    def blocks(self, threads: int) -> list[Sequence[range]]:
        return deal(blocks(self.shape.batch * self.per_sample, self.block, 24, threads), threads)

    def pad(self, padded: Array, x: Array) -> tuple[Array, list[Call]]:
        if not self.copied:
            return x, []
        target = _volume(padded)
        rows = prod(target.shape[:3])
        return padded, [_pad.bind(rows, _lines(target), _lines(_volume(x)), self.before, work=padded.size)]

    @property
    def before(self) -> tuple[int, ...]:
        *outer, last = (0, 0, *[axis.before for axis in self.shape.window])[-3:]
        return *outer, last * self.shape.channels

    def by_group(self, tensor: Array) -> Array:
        """y or the kernel as (groups, rows, filters of a group)."""
        groups = self.shape.groups
        return tensor.ravel("K").reshape(-1, groups, self.shape.filters // groups).swapaxes(0, 1)


class UnfoldedProduct(Product):
    name = "unfolded"
    accumulates = True

    def __init__(self, shape: Geometry, epilogue: Epilogue) -> None:
        self.unfolding, self.relu = Unfolding(shape, TUNE.get("B", 96)), epilogue.relu
        self.shares, self.workspace = self.unfolding.blocks(native.threads()), Workspace(self.unfolding.spec)
        self.scratch = self.workspace.spec

    def bind(
        self, source: Array, weights: Array, target: Array, bias: Any, addend: Any, scratch: Array
    ) -> list[Call]:
        unfolding = self.unfolding
        x, calls = unfolding.pad(*self.workspace.split(scratch), source)
        kernel, y = unfolding.by_group(weights), unfolding.by_group(target)
        addend = addend if addend is None else unfolding.by_group(addend)

        def steps(windows: range) -> list[Step]:
            rows = np.s_[:, windows.start : windows.stop]
            unfolded = Matrices(*unfolding.rows(x, windows), unfolding.columns, x.shape[1] // len(y))
            return multiply(
                y[rows], unfolded, kernel, bias, addend if addend is None else addend[rows], self.relu
            )

        return [*calls, program([[step for each in share for step in steps(each)] for share in self.shares])]


class UnfoldedAdjoint(Product):
    """dX is added straight into a padded dx. Windows overlap, so each thread has whole samples."""

    name = "unfolded"
    accumulates = True

    def __init__(self, shape: Geometry, epilogue: Epilogue) -> None:
        self.unfolding, self.relu = Unfolding(shape, TUNE.get("B", 96), always_copied=True), epilogue.relu
        self.shares = blocks(shape.batch, shape.batch, parts=native.threads())
        self.workspace = Workspace(self.unfolding.spec)
        self.scratch = self.workspace.spec
        # W^T, whose columns are adjacent in dx for as long as the taps are.
        self.packed = shape.kernel.ordered((0, *range(2, shape.kernel.ndim), 1))
        last = shape.window[-1]
        self.together = last.kernel if shape.groups == last.dilation == 1 else 1
        self.key = self.name

    def pack(self, packed: Array, weights: Array) -> list[Call]:
        return [reorder(packed, weights)]

    def bind(
        self, source: Array, weights: Array, target: Array, bias: Any, addend: Any, scratch: Array
    ) -> list[Call]:
        unfolding, (dx,) = self.unfolding, self.workspace.split(scratch)
        dy, runs = unfolding.by_group(source), unfolding.taps[:: self.together]
        transposed = weights.ravel("K").reshape(len(dy), dy.shape[2], len(runs), -1)

        def steps(samples: range) -> Iterator[Step]:
            first = samples.start * unfolding.per_sample
            for block in blocks(len(samples) * unfolding.per_sample, unfolding.block, 24):
                windows = range(first + block.start, first + block.stop)
                sample, rows = unfolding.rows(dx, windows)
                # Neighbours overlap, and a sum that was just stored is slow to load in part: go down, not across.
                order = np.argsort(np.array(windows) % unfolding.shape.window[-1].outputs, kind="stable")
                rows, left = rows[order], Matrices.of(dy[:, windows.start : windows.stop])
                left = left._replace(rows=left.rows[order])
                for i, offset in enumerate(runs):
                    start = sample.ravel("K")[offset:]
                    out = Matrices(start, rows, rows, weights.shape[1])
                    yield from multiply(out, left, transposed[:, :, i], addend=start)

        result = _volume(target)
        before = (*unfolding.before[:2], unfolding.shape.window[-1].before)
        crop = result, _volume(dx), before, bias, addend if addend is None else _volume(addend), self.relu
        return [
            _clear.bind(len(dx), dx.ravel("K").reshape(len(dx), -1), work=dx.size),
            program([list(steps(samples)) for samples in self.shares]),
            _crop.bind(prod(result.shape[:3]), *crop, work=result.size),
        ]


class UnfoldedGradient(WeightGradient):
    name = "unfolded"

    def __init__(self, shape: Geometry) -> None:
        self.unfolding = Unfolding(shape, TUNE.get("GB", 192))
        self.shares = self.unfolding.blocks(native.threads())
        self.workspace = Workspace(
            self.unfolding.spec, Spec((len(self.shares), shape.kernel.size), np.float32)
        )
        self.scratch = self.workspace.spec

    def bind(self, x: Array, dy: Array, dweights: Array, dbias: Array | None, scratch: Array) -> list[Call]:
        unfolding, (padded, partial) = self.unfolding, self.workspace.split(scratch)
        x, calls = unfolding.pad(padded, x)
        dy = unfolding.by_group(dy)

        def steps(share: Sequence[range], total: Array) -> Iterator[Step]:
            for i, windows in enumerate(share):
                sample, corners = unfolding.rows(x, windows)
                transposed = Matrices(sample, unfolding.columns, corners, x.shape[1] // len(dy))
                yield from multiply(
                    total, transposed, dy[:, windows.start : windows.stop], addend=total if i else None
                )

        shares = [list(steps(share, unfolding.by_group(row))) for share, row in zip(self.shares, partial)]
        return [*calls, program(shares), *add_rows(dweights.ravel("K"), partial)]


def _volume(tensor: Array) -> Array:
    """(samples, depth, height, width, channels), whatever the number of spatial axes."""
    return tensor.ravel("K").reshape(len(tensor), *(1, 1, *tensor.shape[2:])[-3:], tensor.shape[1])


def _lines(volume: Array) -> Array:
    return volume.reshape(*volume.shape[:3], -1)


@loop
def _pad(start: int, stop: int, padded: Array, x: Array, before: Any) -> None:
    _, depth, height, _ = padded.shape
    for row in range(start, stop):
        n, d, h = row // (depth * height), row // height % depth, row % height
        line = padded[n, d, h]
        for i in range(len(line)):
            line[i] = 0
        if 0 <= d - before[0] < x.shape[1] and 0 <= h - before[1] < x.shape[2]:
            inside, values = line[before[2] :], x[n, d - before[0], h - before[1]]
            for i in range(len(values)):
                inside[i] = values[i]


@loop
def _clear(start: int, stop: int, samples: Array) -> None:
    for n in range(start, stop):
        for i in range(samples.shape[1]):
            samples[n, i] = 0


@loop
def _crop(
    start: int, stop: int, x: Array, padded: Array, before: Any, bias: Any, addend: Any, relu: bool
) -> None:
    _, depth, height, width, channels = x.shape
    for row in range(start, stop):
        n, d, h = row // (depth * height), row // height % depth, row % height
        inside = padded[n, d + before[0], h + before[1], before[2] :]
        for w in range(width):
            for c in range(channels):
                value = inside[w, c]
                if bias is not None:
                    value += bias[c]
                if addend is not None:
                    value += addend[n, d, h, w, c]
                x[n, d, h, w, c] = 0 if relu and value < 0 else value
