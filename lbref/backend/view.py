"""A tensor in another's memory, as slicing, transposing and reshaping an array leave it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import pairwise
from math import prod
from operator import itemgetter, methodcaller
from typing import Any

from .. import ops
from ..ops import Array, Shape
from .spec import ALIGNMENT, Spec


@dataclass(frozen=True, eq=False)
class View:
    """Of a dense tensor ``base``. ``moves`` make it from that array, and the numbers say what they give."""

    base: Spec
    shape: Shape
    strides: Shape  # in entries, as the offset is
    offset: int = 0
    moves: tuple[Callable[[Any], Any], ...] = ()

    @classmethod
    def of(cls, base: Spec) -> "View":
        return cls(base, base.shape, base.strides)

    def sliced(self, region: tuple[slice, ...]) -> "View":
        kept = [range(size)[part] for size, part in zip(self.shape, region)]
        shape = (*map(len, kept), *self.shape[len(kept) :])
        offset = self.offset + sum(part.start * stride for part, stride in zip(kept, self.strides))
        return replace(self, shape=shape, offset=offset, moves=(*self.moves, itemgetter(region)))

    def transposed(self, order: Shape) -> "View":
        shape, strides = (tuple(values[axis] for axis in order) for values in (self.shape, self.strides))
        return replace(
            self, shape=shape, strides=strides, moves=(*self.moves, methodcaller("transpose", order))
        )

    def reshaped(self, op: ops.Reshape) -> "View | None":
        """None if axes would be merged that are not nested in memory."""
        (shape,) = op.output_shapes(self.shape)
        strides = [self.strides[0], *[1] * (len(shape) - 1)]
        for old, new in op.groups(self.shape):
            if not self.nests(old):
                return None
            for i, axis in enumerate(new):
                strides[axis] = self.strides[old[-1]] * prod(shape[inner] for inner in new[i + 1 :])
        return replace(
            self, shape=shape, strides=tuple(strides), moves=(*self.moves, methodcaller("reshape", shape))
        )

    def nests(self, axes: Any) -> bool:
        """Whether these axes, from the outermost, can be seen as one."""
        long = [axis for axis in axes if self.shape[axis] > 1]
        return all(self.strides[a] == self.strides[b] * self.shape[b] for a, b in pairwise(long))

    @property
    def spec(self) -> Spec:
        """A dense tensor in the same order. An axis of size 1 stands after the one before it."""
        if not self.moves:
            return self.base
        order = sorted(
            (axis for axis, size in enumerate(self.shape) if size > 1), key=lambda a: -self.strides[a]
        )
        for axis in (axis for axis, size in enumerate(self.shape) if size == 1):
            order.insert(order.index(axis - 1) + 1 if axis else 0, axis)
        return Spec(self.shape, self.base.dtype, tuple(order))

    @property
    def whole(self) -> bool:
        """Whether it has all of the base's entries."""
        return prod(self.shape) == self.base.size

    @property
    def dense(self) -> bool:
        """Whether no kernel could tell it from a buffer of its own."""
        same = all(n == 1 or a == b for n, a, b in zip(self.shape, self.strides, self.spec.strides))
        return same and self.offset * self.base.dtype.itemsize % ALIGNMENT == 0

    def has_rows(self, axis: int) -> bool:
        """Whether it is a matrix as in BLAS: contiguous along ``axis``, in rows that are evenly spaced."""
        return self.strides[axis] == 1 and self.nests([other for other in self.spec.order if other != axis])

    def on(self, memory: Array, offset: int = 0, spec: Spec | None = None) -> Array:
        """The array, given the bytes of the base. A dense one has the very strides of ``spec``."""
        if self.dense:
            return (spec or self.spec).view(memory, offset + self.offset * self.base.dtype.itemsize)
        array = self.base.view(memory, offset)
        for move in self.moves:
            array = move(array)
        return array
