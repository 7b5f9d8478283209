"""An ONNX tensor, seen as a layer's output.

A layer computes each sample apart, with the batch first. ONNX has the batch on any axis, on none, or merged
with time, heads or windows. As long as each entry belongs to one sample, a layer can hold the tensor:

    ONNX's shape                       the layer's dims
    (t, batch, 8)                      (t, 8)
    (t, 2 * batch, 4)                  (t, 2, 4)
    (t * batch, 8), with outer = t     (t, 8)
    (t, t), the same for all samples   (t, t)
"""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

from ... import layers, ops
from ...layers import Layer
from ...ops.base import require
from ..contents import MAX_SIZE, supported
from .moves import cut, reshape, transpose
from .sizes import (
    BATCH,
    FIX_DIMS,
    Size,
    agreed,
    free,
    has_batch,
    quotient,
    substituted,
    symbol,
    unknown,
    unknowns,
)

TO_THE_END = 2**31 - 1  # exporters write the largest integer, of 32 or of 64 bits


class BatchAxisError(NotImplementedError):
    """A node would mix samples. Perhaps an input's batch axis was guessed wrong."""


class View(NamedTuple):
    layer: Layer
    #: Integers and ``Size``s, of which at most one is a multiple of ``BATCH``.
    shape: tuple[Any, ...]
    #: That axis is three in one, (outer, batch, inner), of which the last changes fastest.
    outer: Any = 1

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def integer(self) -> bool:
        return self.layer.integer

    @property
    def batch_axis(self) -> Any:
        return next((axis for axis, size in enumerate(self.shape) if has_batch(size)), None)

    @property
    def share(self) -> Any:
        """How many entries along the batch axis each sample has."""
        return 1 if self.batch_axis is None else quotient(self.shape[self.batch_axis], BATCH)

    @property
    def sizes(self) -> list[Any]:
        """The layer's dims, with a ``Size`` for each None."""
        return per_sample(self.shape)

    def axis(self, axis: int) -> int:
        require(-self.ndim <= axis < self.ndim, f"axis={axis} is not one of the input's {self.ndim}")
        return axis % self.ndim

    def dim(self, axis: int) -> int:
        """Which of the layer's dims an axis of the tensor is. To work along the batch axis mixes samples."""
        if self.axis(axis) == self.batch_axis:
            raise BatchAxisError(f"axis={axis} is the batch axis, so it would mix samples")
        return len(per_sample(self.shape[: self.axis(axis)]))

    def expect(self, batch_axis: int) -> Layer:
        if self.batch_axis != batch_axis or self.share != 1:
            raise BatchAxisError(f"it needs the samples along axis {batch_axis}, but gets shape {self.shape}")
        return self.layer

    def holding(self, layer: Layer, changed: Mapping[int, Any] | None = None) -> "View":
        """Another layer with the same axes. ``changed`` has, by axis, the sizes of free ones that are new."""
        shape = list(self.shape)
        for axis in set(range(self.ndim)) - {self.batch_axis}:
            shape[axis] = layer.dims[self.dim(axis)] or (changed or {}).get(axis, shape[axis])
        return View(layer, tuple(shape), self.outer)

    @property
    def own(self) -> "View":
        """The tensor as it would be for a batch of one sample, without a batch axis."""
        return self.reshaped([self.share if has_batch(size) else size for size in self.shape])

    def batched(self, axis: int | None, outer: Any = 1) -> "View":
        """The inverse of ``own``."""
        return self.reshaped([n * BATCH if i == axis else n for i, n in enumerate(self.shape)], outer)

    def reshaped(self, shape: Sequence[Any], outer: Any = None, known: Iterable["View"] = ()) -> "View":
        """Free sizes that are not this view's own, in their order, are read off one that is ``known``."""
        sizes, like = per_sample(shape), None
        supported(0 not in sizes, f"a tensor of shape {tuple(shape)} is empty")
        if free(sizes) != free(self.sizes) and free(sizes):
            if not free(self.sizes):
                agreed(prod(sizes), prod(self.sizes))
            if len(free(sizes)) > 1 or _fixed(self.sizes) % _fixed(sizes):
                like = shaped_like(free(sizes), itertools.chain([self], known))
        outer = 1 if not any(map(has_batch, shape)) else self.outer if outer is None else outer
        return View(reshape(self.layer, dims_of(sizes), like), tuple(shape), outer)

    def widened(self, ndim: int) -> "View":
        """With axes of size 1 in front, as broadcasting adds them."""
        return self.reshaped([*[1] * (ndim - self.ndim), *self.shape])

    def unsqueezed(self, axis: int) -> "View":
        axis = range(self.ndim + 1)[axis]
        return self.reshaped([*self.shape[:axis], 1, *self.shape[axis:]])

    def squeezed(self, *axes: int) -> "View":
        for axis in axes:
            agreed(self.sizes[self.dim(axis)], 1)
        return self.reshaped([n for axis, n in enumerate(self.shape) if axis not in map(self.axis, axes)])

    def transposed(self, order: Sequence[int]) -> "View":
        require(sorted(order) == list(range(self.ndim)), f"perm={order} must reorder {self.ndim} axes")
        dims = [len(per_sample(self.shape[:axis])) for axis in order if self.shape[axis] != BATCH]
        return View(transpose(self.layer, dims), tuple(self.shape[axis] for axis in order), self.outer)

    def moved(self, source: int, target: int) -> "View":
        order = list(range(self.ndim))
        order.insert(self.axis(target), order.pop(source))
        return self.transposed(order)

    def sliced(self, axis: int, start: Any = None, stop: Any = None, step: int = 1) -> "View":
        """As in Python, with integer bounds."""
        size = self.shape[self.axis(axis)]
        if isinstance(size, int):
            kept = range(size)[start:stop:step]
            supported(kept, f"it slices nothing out of shape {self.shape}")
            start, stop = kept.start, None if kept.stop in (-1, size) else kept.stop
        start, stop = (None if x is None or abs(x) >= TO_THE_END else x for x in (start, stop))
        if not start and stop is None and step == 1:
            return self
        count = unknown("Slice", size, start, stop, step)
        if step == 1 and (start or 0) >= 0 >= (stop or 0):
            count = size - (start or 0) + (stop or 0)
        return self.holding(cut(self.layer, self.dim(axis), start, stop, step), {self.axis(axis): count})

    def broadcast(self, shape: Sequence[Any], known: Iterable["View"] = ()) -> "View":
        """Repeated along its axes of size 1, as far as ``shape`` is longer there."""
        x = self.widened(len(shape))
        shape = broadcast_shape(x.shape, shape)
        supported(0 not in shape, f"a tensor of shape {shape} is empty")
        y = View(x.layer, shape, x.outer)
        x = x.batched(y.batch_axis) if x.batch_axis is None and y.share == 1 else x
        if x.shape == shape:
            return x
        require(all(n <= MAX_SIZE for n in y.sizes if not free([n])), f"shape {shape} is too large")
        like = shaped_like(free(y.sizes), itertools.chain([x], known)) if free(y.sizes) else None
        return y._replace(layer=layers.Tessellate(x.layer, dims_of(y.sizes), like))


def per_sample(shape: Sequence[Any]) -> list[Any]:
    """The sizes of what one sample has of a tensor."""
    sizes = [quotient(size, BATCH) if has_batch(size) else size for size in shape if size != BATCH]
    if None in sizes or any(map(has_batch, sizes)) or sum(map(has_batch, shape)) > 1:
        raise BatchAxisError(f"shape {tuple(shape)} does not keep the samples apart")
    return sizes


def _fixed(sizes: Sequence[Any]) -> int:
    return prod(size for size in sizes if not isinstance(size, Size))


def dims_of(sizes: Sequence[Any]) -> tuple[int | None, ...]:
    return tuple(None if isinstance(size, Size) else size for size in sizes)


def holds_truth(layer: Layer) -> bool:
    """Whether it is a comparison or a logical function, at most moved about."""
    while isinstance(layer, layers.Reshape | layers.Transpose | layers.Slice | layers.Tessellate):
        layer = layer.operands[0]
    return type(getattr(layer, "op", None)).__module__ == ops.Equal.__module__ and not isinstance(
        layer, layers.Select
    )


def number(value: Any) -> View:
    return View(layers.Constant(value, (), integer=isinstance(value, int)), ())


def positions(count: Any, known: Iterable[View]) -> View:
    """0, 1, ..., ``count`` - 1. A free count is read off a tensor that has an axis of about that size."""
    if not isinstance(count, Size):
        supported(count > 0, "it makes an empty tensor")
        require(count <= MAX_SIZE, f"an axis of size {count} is too large")
        return View(layers.Positions(layers.Constant(0, count)), (count,))
    if count == BATCH:
        return View(layers.MiniBatchIndex(), (BATCH,))
    axes = [(x, dim, count - size) for x in known for dim, size in enumerate(x.sizes) if free([size])]
    near = [axis for axis in axes if not free(axis[2:])]
    supported(near, f"it needs the size {count}, which no tensor has: {FIX_DIMS}")
    x, dim, more = min(near, key=lambda axis: abs(axis[2]))
    require(abs(more) <= MAX_SIZE, f"an axis of size {count} is too large")
    layer: Layer = layers.Positions(x.layer, dim)
    return View(layers.Positions(layers.Pad(layer, [(0, more)])) if more else layer, (count,))


def size_as_tensor(size: Any, known: Iterable[View]) -> View:
    known = list(known)
    if not isinstance(size, Size):
        return number(size)
    if size == BATCH:
        return View(layers.Cast(layers.MiniBatchSize(), "int64"), ())
    if size == symbol(unknowns(size)[0]) or any(size in x.sizes for x in known):
        return View(layers.Reduction(positions(size, known).layer, "max") + 1, ())
    return View(substituted(size, {x: size_as_tensor(symbol(x), known).layer for x in unknowns(size)}), ())


def shaped_like(sizes: list[Size], known: Iterable[View]) -> Layer:
    """A layer whose first free dims have these sizes. Only its dims are read, so it costs nothing."""
    known = list(known)
    for x in known:
        if free(x.sizes)[: len(sizes)] == sizes:
            return x.layer
    lines = (positions(size, known) for size in sizes)
    first, *rest = (reshape(x.layer, [None] + [1] * (len(sizes) - i)) for i, x in enumerate(lines, 1))
    return sum(rest, first)


def broadcast_shape(*shapes: Sequence[Any]) -> tuple[Any, ...]:
    shape = []
    for sizes in itertools.zip_longest(*map(reversed, shapes), fillvalue=1):
        size, *others = [size for size in sizes if size != 1] or [1]
        for other in others:
            if has_batch(size) != has_batch(other):
                raise BatchAxisError(f"it broadcasts the batch axis, in shapes {', '.join(map(str, shapes))}")
            size = (
                agreed(*[quotient(x, BATCH) for x in (size, other)]) * BATCH
                if has_batch(size)
                else agreed(size, other)
            )
        shape.append(size)
    per_sample(shape[::-1])
    return tuple(shape[::-1])
