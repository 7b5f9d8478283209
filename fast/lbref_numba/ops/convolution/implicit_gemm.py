"""The three passes as matrix products with the input's windows, which are never copied out.

    y = im2col(x) kernel        dkernel = im2col(x)^T dy        dx = im2col(dy) kernel^T

That serves every geometry. A kernel that stays in the cache goes straight to the macrokernel, with the groups
as its batch. A larger one is packed and multiplied in cache blocks.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import as_strided

from lbref.backend import Call, Spec
from lbref.ops import Array, Shape

from ...copies import copy
from ...gemm.blocking import Gemm, add_rows
from ...gemm.inner_product import inner_products
from ...gemm.macrokernel import Activation, multiply
from ...gemm.partition import blocks, deal, threads_for
from ...jit.unrolled import Step, program
from ...memory import Workspace, largest, per_thread
from ..passes import Product, WeightGradient
from .cost import has_few_columns
from .geometry import Geometry
from .im2col import Im2col, Slab, slices, taps_of, targets_of

Box = tuple[slice, ...]
WINDOWS = 256  # in one product, at most
#: A kernel of this many entries is multiplied in blocks.
LARGE_KERNEL = 1 << 15


def direct_product(shape: Geometry, adjoint: bool, activation: Activation, training: bool) -> Product:
    """Forward; or with ``adjoint``, from y's side to x's."""
    if _is_large(shape, shape.channels if adjoint else shape.filters):
        return BlockedProduct(shape, adjoint, activation, training)
    return CachedProduct(shape, adjoint, activation)


def direct_gradient(shape: Geometry) -> WeightGradient:
    return (BlockedGradient if _is_large(shape, shape.filters) else CachedGradient)(shape)


def _is_large(shape: Geometry, columns: int) -> bool:
    """Whether the kernel crowds a core's cache, and enough columns repay packing it."""
    return shape.groups == 1 and shape.kernel.size >= LARGE_KERNEL and columns >= 64 and shape.channels >= 16


def _boxes(shape: Shape) -> Iterator[Box]:
    """Boxes of up to ``WINDOWS`` entries, each of them a run in row-major order."""
    axis = next(i for i in range(len(shape)) if prod(shape[i + 1 :]) <= WINDOWS)
    outer = [[range(i, i + 1) for i in range(size)] for size in shape[:axis]]
    return map(slices, itertools.product(*outer, blocks(shape[axis], WINDOWS // prod(shape[axis + 1 :]))))


def _transposed(windows: Array, axes: int) -> Array:
    """(groups, *rows, *depth) as (groups, *depth, *rows), where the rows are so many ``axes``."""
    return np.moveaxis(windows, range(1, 1 + axes), range(-axes, 0))


class Cached:
    """Each thread takes some slabs of the source, and pads each just before it multiplies by it."""

    def __init__(self, shape: Geometry, adjoint: bool = False) -> None:
        self.shape, self.im2col = shape, Im2col(shape, adjoint)
        self.name = "implicit gemm" + " across groups" * shape.depthwise + " from nchw" * shape.nchw
        self.threads = threads_for(4 * shape.multiplications)
        room = self.im2col.room(self.im2col.largest_slab)
        self.padded = per_thread(self.threads, room)

    def shares(self) -> list[Sequence[Slab]]:
        """They are listed only when it is bound, so that planning is quick for a batch of any size."""
        return deal(self.im2col.slabs(self.threads), self.threads)


class CachedProduct(Cached, Product):
    def __init__(self, shape: Geometry, adjoint: bool, activation: Activation) -> None:
        super().__init__(shape, adjoint)
        self.adjoint, self.activation, self.scratch = adjoint, activation, Workspace(self.padded).spec
        self.period = shape.window[0].stride if adjoint else 1
        self.inner = has_few_columns(shape, "adjoint" if adjoint else "forward")
        self.name += " by inner products" * self.inner
        if adjoint or self.inner:  # a matrix for each phase
            taps = [tuple(axis.taps for axis in phase) for phase in self.im2col.phases]
            depths = [prod(map(len, own)) * self.im2col.depth for own in taps]
            columns = shape.channels if adjoint else shape.filters
            self.package = Workspace(*[Spec((depth, columns), np.float32) for depth in depths])
            self.packed, self.key = self.package.spec, (self.inner, *taps)

    def pack(self, packed: Array, weights: Array) -> list[Call]:
        kernel = weights.reshape(self.shape.groups, -1, *weights.shape[1:])  # (groups, f, c, *taps)
        source, target = (1, 2) if self.adjoint else (2, 1)
        places = (-1, 0, 1) if self.inner else (-3, -2, -1)
        parts = [
            np.moveaxis(kernel[taps_of(phase)], (source, 0, target), places) for phase in self.im2col.phases
        ]
        pairs = zip(self.package.split(packed), parts)
        return [copy(matrix.reshape(part.shape), part) for matrix, part in pairs if part.size]

    def bind(
        self, source: Array, weights: Array, target: Array, bias: Any, addend: Any, scratch: Array
    ) -> list[Call]:
        def steps(share: Sequence[Slab], memory: Array) -> Iterator[Step]:
            for slab in share:
                added = None if addend is None else slab.of(addend, self.period)
                yield from self.steps(
                    source, slab, slab.of(target, self.period), weights, bias, added, memory
                )

        return [program([list(steps(*own)) for own in zip(self.shares(), self.padded.view(scratch))])]

    def steps(
        self, source: Array, slab: Slab, target: Array, weights: Array, bias: Any, addend: Any, memory: Array
    ) -> Iterator[Step]:
        """For one slab of the source. The target and the addend are that slab's part."""
        im2col = self.im2col
        kernels = self.package.split(weights) if self.packed else [self.shape.kernel.stored(weights)]
        padded, copying = im2col.pad(memory, source, slab)
        yield from copying
        for phase, kernel in zip(im2col.phases, kernels):
            a, b = im2col.windows(padded, phase, slab), im2col.matrices(kernel)
            if not a.shape[2]:  # this phase has a row fewer than the others
                continue
            product: Any = functools.partial(multiply, depthwise=self.shape.depthwise)
            if self.inner and a.size:
                product, b = inner_products, kernel.reshape(b.swapaxes(1, 2).shape)
                if self.shape.contiguous_taps:
                    a = as_strided(a, (*a.shape[:-2], prod(a.shape[-2:])), (*a.strides[:-2], 4))
            c, base = (
                im2col.grouped((target if x is None else x)[targets_of(phase)]) for x in (target, addend)
            )
            for box in _boxes(c.shape[1:-1]):
                added = None if addend is None else base[:, *box]
                yield from product(c[:, *box], a[:, *box], b, bias, added, self.activation)


class CachedGradient(Cached, WeightGradient):
    """Each thread has a partial sum of the whole kernel. With few filters, dkernel^T = im2col(dy)^T x."""

    def __init__(self, shape: Geometry) -> None:
        self.swapped = has_few_columns(shape, "gradient")
        super().__init__(shape, adjoint=self.swapped)
        size = shape.channels if self.swapped else shape.filters, self.im2col.depth, *shape.kernel.shape[2:]
        self.kernel = Spec(size, np.float32, shape.kernel.order)
        partial = Spec((self.threads, self.kernel.size), np.float32)
        self.workspace = Workspace(self.padded, partial, self.kernel)
        self.scratch = self.workspace.spec

    def bind(self, x: Array, dy: Array, dweights: Array, scratch: Array) -> list[Call]:
        im2col, (memories, partial, transposed) = self.im2col, self.workspace.split(scratch)
        (source, dense), (phase,) = (dy, x) if self.swapped else (x, dy), im2col.phases

        def steps(share: Sequence[Slab], memory: Array, sums: Array) -> Iterator[Step]:
            total = im2col.grouped(self.kernel.view(sums.view(np.uint8)).swapaxes(0, 1))
            total, addend = np.moveaxis(total, 1, -2), None  # (groups, *taps, channels, filters)
            for slab in share:
                padded, copying = im2col.pad(memory, source, slab)
                yield from copying
                windows, rows = im2col.windows(padded, phase, slab), np.moveaxis(slab.of(dense), 1, -1)
                for box in _boxes(rows.shape[:-1]):
                    a, b = _transposed(windows[:, *box], dy.ndim - 1), im2col.matrices(rows[box])
                    yield from multiply(total, a, b, addend=addend, depthwise=self.shape.depthwise)
                    addend = total

        shares = [list(steps(*own)) for own in zip(self.shares(), memories, partial)]
        calls, partial = [program(shares)], partial[: len(shares)]
        if not self.swapped:
            return calls + add_rows(dweights.ravel("K"), partial)
        target, sums = (a.reshape(im2col.groups, -1, *a.shape[1:]) for a in (dweights, transposed))
        calls += add_rows(transposed.ravel("K"), partial)
        return [*calls, copy(target[taps_of(phase)], sums.swapaxes(1, 2))]


class BlockedProduct(Product):
    """The kernel is packed beforehand if that lasts (in inference), or if it must be transposed anyway."""

    name = "implicit gemm"

    def __init__(self, shape: Geometry, adjoint: bool, activation: Activation, training: bool) -> None:
        self.shape, self.adjoint, self.activation = shape, adjoint, activation
        self.im2col = Im2col(shape, adjoint)
        self.gemms = [
            Gemm(
                shape.batch * prod(len(axis.targets) for axis in phase),
                self.im2col.depth * prod(len(axis.taps) for axis in phase),
                shape.channels if adjoint else shape.filters,
                prepacked=adjoint or not training,
            )
            for phase in self.im2col.phases
        ]
        self.workspace = Workspace(self.im2col.whole_room, largest(*[gemm.scratch for gemm in self.gemms]))
        self.scratch = self.workspace.spec
        if self.gemms[0].prepacked:
            self.package = Workspace(*[gemm.packed for gemm in self.gemms])
            self.packed = self.package.spec
            self.key = *self.package.parts, *[tuple(a.taps for a in phase) for phase in self.im2col.phases]

    def pack(self, packed: Array, weights: Array) -> list[Call]:
        calls = []
        for phase, gemm, panels in zip(self.im2col.phases, self.gemms, self.package.split(packed)):
            b = np.moveaxis(weights[taps_of(phase)], (0, 1) if self.adjoint else (1, 0), (-2, -1))
            calls += gemm.prepack(panels, b)
        return calls

    def bind(
        self, source: Array, weights: Array, target: Array, bias: Any, addend: Any, scratch: Array
    ) -> list[Call]:
        im2col, (padded, scratch) = self.im2col, self.workspace.split(scratch)
        padded, calls = im2col.pad_whole(padded, source, threads_for(16 * source.size))
        if self.packed:
            kernels = self.package.split(weights)
        else:
            kernels = [im2col.matrices(self.shape.kernel.stored(weights))[0]]
        for phase, gemm, b in zip(im2col.phases, self.gemms, kernels):
            c = np.moveaxis(target[targets_of(phase)], 1, -1)
            base = None if addend is None else np.moveaxis(addend[targets_of(phase)], 1, -1)
            calls += gemm.bind(
                c, im2col.windows(padded, phase, im2col.whole)[0], b, bias, base, self.activation, scratch
            )
        return calls


class BlockedGradient(WeightGradient):
    name = "implicit gemm"

    def __init__(self, shape: Geometry) -> None:
        self.shape, self.im2col = shape, Im2col(shape)
        rows, windows = (tensor.size // shape.filters for tensor in (shape.kernel, shape.y))
        self.gemm = Gemm(rows, windows, shape.filters, a_run=shape.channels)
        self.workspace = Workspace(self.im2col.whole_room, self.gemm.scratch)
        self.scratch = self.workspace.spec

    def bind(self, x: Array, dy: Array, dweights: Array, scratch: Array) -> list[Call]:
        im2col, (padded, scratch) = self.im2col, self.workspace.split(scratch)
        padded, calls = im2col.pad_whole(padded, x, threads_for(16 * x.size))
        a = _transposed(im2col.windows(padded, im2col.phases[0], im2col.whole), dy.ndim - 1)[0]
        c, b = self.shape.kernel.stored(dweights), im2col.matrices(self.shape.y.stored(dy))[0]
        return calls + self.gemm.bind(c, a, b, None, None, None, scratch)
