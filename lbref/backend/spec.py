"""A tensor's layout in memory. Its shape is always (N, C, ...); only the strides differ between backends."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ..ops import Array, Shape

Order = tuple[int, ...]  # the axes, from the one with the longest stride to the one with the shortest

ALIGNMENT = 256  # bytes: enough for a cache line, an AVX-512 load and cuDNN


def channels_last(ndim: int) -> Order:
    return (0, *range(2, ndim), 1) if ndim > 2 else tuple(range(ndim))


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True, init=False)
class Spec:
    """A dense tensor without its data."""

    shape: Shape
    dtype: np.dtype
    order: Order

    def __init__(self, shape: Shape, dtype: Any, order: Order | None = None) -> None:
        order = tuple(order or range(len(shape)))
        self.__dict__.update(shape=tuple(shape), dtype=np.dtype(dtype), order=order)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def strides(self) -> Shape:
        """In entries, not bytes."""
        stored = [self.shape[axis] for axis in self.order]
        return tuple(prod(stored[self.order.index(axis) + 1 :]) for axis in range(self.ndim))

    def ordered(self, order: Order | None = None) -> "Spec":
        """The same tensor in another order; by default, row-major."""
        return replace(self, order=order)  # type: ignore[arg-type]

    def reduced_from(self, x: "Spec", axes: Shape) -> "Spec":
        """In the order of ``x``, of which it lacks ``axes``, or has them with size 1."""
        left = [axis for axis in x.order if self.ndim == x.ndim or axis not in axes]
        return self.ordered(tuple(map(sorted(left).index, left)))

    def channels_last(self) -> "Spec":
        return self.ordered(channels_last(self.ndim))

    def same_layout(self, other: "Spec") -> bool:
        """Whether both put their entries in the same places. Where an axis of size 1 stands is immaterial."""
        mine, theirs = ([axis for axis in spec.order if spec.shape[axis] > 1] for spec in (self, other))
        return mine == theirs

    def view(self, memory: Array, offset: int = 0) -> Array:
        """This tensor, on a flat array of bytes."""
        flat = memory[offset : offset + self.nbytes].view(self.dtype)
        stored = flat.reshape([self.shape[axis] for axis in self.order])
        return stored.transpose([self.order.index(axis) for axis in range(self.ndim)])

    def stored(self, array: Array) -> Array:
        """A view of such a tensor with its axes in memory order, which is C-contiguous."""
        return array.transpose(self.order)


@dataclass(frozen=True)
class Shard(Spec):
    """A rank's range of a weight: so many entries of ``whole`` from ``start`` on, in the order of memory.

    The blocks of the training state that are named in ``kept`` hold all of ``whole``, with the shard inside.
    """

    whole: Spec
    start: int
    kept: tuple[str, ...]
