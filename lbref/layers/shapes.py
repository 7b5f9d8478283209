"""Layers that rearrange a sample's entries, and ``layer[...]``, which is made of them."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np

from .. import ops
from ..ops import Shape
from ..ops.base import array_axis, require
from ..ops.tables import Table, taking
from .base import Dims, Layer, Lowering
from .graph import Graph, Tensor, blame
from .simple import Variadic


def sized(dims: Dims, source: Layer, x: Tensor) -> Shape:
    """``dims``, in which each None has become the size that the next free dim of ``source`` has in ``x``."""
    free = [size for dim, size in zip(source.dims, x.shape[1:]) if dim is None]
    require(dims.count(None) <= len(free), f"dims {dims} have more free axes than {source.dims} can give")
    return tuple(free.pop(0) if size is None else size for size in dims)


def along(emit: Lowering, x: Tensor, axis: int, table: Table) -> Tensor:
    """Apply a table to one axis of the array."""
    return emit(ops.Resample(tuple(table if i == axis else None for i in range(1, len(x.shape)))), x)


def reshaped(emit: Lowering, x: Tensor, dims: Shape) -> Tensor:
    return x if x.shape[1:] == dims else emit(ops.Reshape(dims), x)


class Reshape(Layer):
    """The same entries with new ``dims``, or those of ``hint_layer``. A -1 or a lone None is inferred.

    Otherwise each None keeps the parent's next free dim: (H, None, None) to (None, -1) keeps the first.
    With ``like``, the Nones are that layer's free dims instead, and ``dims`` defaults to its dims.
    """

    def __init__(
        self,
        parent: Layer,
        dims: Any = None,
        hint_layer: Layer | None = None,
        like: Layer | None = None,
        **options: Any,
    ) -> None:
        hint_layer = like if dims is None and hint_layer is None else hint_layer
        require((dims is None) != (hint_layer is None), "Reshape: give either dims or a hint_layer")
        dims = dims if hint_layer is None else hint_layer.dims
        self.target = tuple(dims) if np.iterable(dims) else (dims,)
        if (like is None and self.target.count(None) + self.target.count(-1) < 2) or None not in self.target:
            self.op = ops.Reshape(tuple(-1 if size is None else size for size in self.target))
            self.target, like = self.op.dims, None
        super().__init__(parent, *([] if like is None else [like]), **options)

    def settings(self) -> dict[str, Any]:
        return {"dims": self.target}

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        return emit(ops.Reshape(sized(self.target, self.operands[-1], parents[-1])), parents[0])

    def _lower_alone(self, free_size: int) -> tuple[Graph, tuple[Tensor, ...]]:
        if len(self.operands) == 1:
            return super()._lower_alone(free_size)
        # Stand-ins for the free dims of two layers need not fit each other, so only a real batch is checked.
        require(-1 not in self.target, f"with like=, dims {self.target} cannot have a -1")
        like = self.operands[1]
        dims = sized(self.target, like, Tensor("", (2, *[free_size] * len(like.dims)), np.dtype(float)))
        return Graph(), (Tensor("", (2, *dims), self.operands[0].output_types[0][1]),)


class Transpose(Layer):
    """Dim i of the output is dim ``axes[i]`` of the input."""

    def __init__(self, parent: Layer, axes: Sequence[int], **options: Any) -> None:
        self.op = ops.Transpose(tuple(axes))
        super().__init__(parent, **options)


class Slice(Layer):
    """``start:stop:step`` along one dim. Negative bounds count from the end, where a negative step starts."""

    def __init__(
        self,
        parent: Layer,
        axis: int = 0,
        start: int | None = None,
        stop: int | None = None,
        step: int = 1,
        **options: Any,
    ) -> None:
        self.axis, self.start, self.stop, self.step = axis, start, stop, step
        if step == 1:
            self.op = ops.Slice(axis, start, stop)
        super().__init__(parent, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        (x,) = parents
        if self.step == 1:
            return emit(self.op, x)
        size = x.shape[axis := array_axis(self.axis, len(x.shape))]
        inside = all(bound is None or abs(bound) <= size for bound in (self.start, self.stop))
        require(inside, f"{self.start}:{self.stop} is not within 0:{size}")
        return along(emit, x, axis, taking(size, np.arange(size)[self.start : self.stop : self.step]))


class Concatenation(Variadic):
    """The parents, end to end along one dim."""

    def __init__(self, *parents: Layer | Sequence[Layer], axis: int = 0, **options: Any) -> None:
        self.op = ops.Concatenation(axis)
        super().__init__(*parents, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        if any(x.dtype.kind == "f" for x in parents):
            parents = tuple(x if x.dtype.kind == "f" else emit(ops.Cast(emit.dtype.name), x) for x in parents)
        return emit(self.op, *parents)


def subscript(layer: Layer, index: Any) -> Layer:
    """``layer[index]``, as on the array that it gives: a slice for each dim, and then one reshape."""
    with blame(f"indexing {layer!r}"):
        batch, *items = _spelled_out(index, len(layer.dims) + 1)
        require(batch == slice(None), 'the first index is the batch\'s, and must be ":" or "..."')
        y, dims, axis = layer, list[Any](), 0
        for item in items:
            if item is not None:
                y, axis = _sliced(y, axis, item), axis + 1
            dims += [1] if item is None else [y.dims[axis - 1]] if isinstance(item, slice) else []
        return y if y.dims == tuple(dims) else Reshape(y, dims)


def _spelled_out(index: Any, ndim: int) -> list[Any]:
    """An integer or a slice for each axis, and the Nones between them."""
    items = list(index) if isinstance(index, tuple) else [index]
    for item in items:
        parts = (item.start, item.stop, item.step) if isinstance(item, slice) else [item]
        if item is not ... and any(isinstance(x, bool) or not isinstance(x, Integral | None) for x in parts):
            raise TypeError(
                f'an index is made of integers, slices, None and "...", got {item!r}. '
                "lb.Take picks by a list, and lb.Gather by a layer"
            )
    given = sum(item is not None and item is not ... for item in items)
    require(given <= ndim, f"it has {ndim} axes with the batch, but got {given} indices")
    require(items.count(...) < 2, 'an index can have only one "..."')
    at = items.index(...) if ... in items else len(items)
    return [*items[:at], *[slice(None)] * (ndim - given), *items[at + 1 :]]


def _sliced(x: Layer, axis: int, item: Any) -> Layer:
    size = x.dims[axis]
    if not isinstance(item, slice):
        require(size is None or -size <= item < size, f"index {item} is out of range for a dim of {size}")
        return Slice(x, axis, int(item), int(item) + 1 or None)
    start, stop, step = item.start, item.stop, 1 if item.step is None else item.step
    if size is not None:  # bounds past the ends are clipped
        kept = range(size)[item]
        require(kept, f"{start}:{stop}:{step} takes none of {size} entries")
        if kept == range(size):
            return x
        start, stop = kept.start, kept.stop if kept.stop >= 0 else None
    return x if not start and stop is None and step == 1 else Slice(x, axis, start, stop, step)
