"""Scratch buffers, and tables of where a view's entries are."""

import functools
from typing import Any

import numpy as np

from lbref.backend import Spec
from lbref.backend.spec import aligned
from lbref.ops import Array, Shape

LINE = 16  # floats in a cache line
#: Bytes between the buffers of two threads. A core prefetches far past the end of a strided run, and would
#: keep taking its neighbour's lines away.
GAP = 1 << 17


class Workspace:
    """Several buffers, laid end to end in one."""

    def __init__(self, *parts: Spec) -> None:
        self.parts = parts
        self.offsets = [0, *np.cumsum([aligned(part.nbytes) for part in parts]).tolist()]
        self.spec = Spec((self.offsets[-1],), np.uint8)

    def split(self, memory: Array) -> list[Array]:
        return [part.view(memory, offset) for part, offset in zip(self.parts, self.offsets)]


def per_thread(threads: int, spec: Spec) -> Spec:
    """A row of bytes for each thread, at whose start ``spec`` fits."""
    return Spec(
        (threads, aligned(spec.nbytes) + min(GAP, 4 * aligned(spec.nbytes)) * (threads > 1)), np.uint8
    )


def largest(*specs: Spec) -> Spec:
    """Of several workspaces, the one that all can use in turn."""
    return max(specs, key=lambda spec: spec.nbytes)


@functools.lru_cache(1024)
def offsets(shape: Shape, strides: Shape) -> Array:
    """Of each entry of a float32 view from its first, in entries."""
    along = [np.arange(size) * (stride // 4) for size, stride in zip(shape, strides)]
    return np.ravel(sum(np.ix_(*along), np.int64(0)))


def scatter_tables(view: Array, edge: int) -> tuple[Array, Array]:
    """The offsets of its rows, which are the axes before ``edge``, and of its columns."""
    return offsets(view.shape[:edge], view.strides[:edge]), offsets(view.shape[edge:], view.strides[edge:])


def merged_axes(*views: Array) -> list[Any]:
    """(size, its stride in each view) for as few axes as the views allow, from the first view's innermost."""
    axes: list[Any] = []
    for size, *strides in sorted(
        zip(views[0].shape, *[view.strides for view in views]), key=lambda a: abs(a[1])
    ):
        if axes and strides == [axes[-1][0] * stride for stride in axes[-1][1:]]:
            axes[-1] = size * axes[-1][0], *axes[-1][1:]
        elif size != 1:
            axes.append((size, *strides))
    return axes


def axis_tables(axes: list[Any], views: int) -> list[Array]:
    """For each index along some of the ``merged_axes``, its offset in each view."""
    sizes, *strides = zip((1, *[0] * views), *reversed(axes))
    return [offsets(sizes, own) for own in strides]
