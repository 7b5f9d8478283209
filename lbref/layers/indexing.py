"""Layers that make indices, and layers that use them."""

from math import prod
from typing import Any

from .. import ops
from ..ops.base import array_axis, require
from .base import Layer, Lowering
from .graph import Tensor
from .shapes import reshaped


def ranked(emit: Lowering, x: Tensor, axis: int | None, sign: int = 1) -> tuple[Tensor, int]:
    """Scores, and the dim to rank them along. With no axis, that is the flattened sample."""
    x = x if sign == 1 else emit(ops.Scale(sign), x)
    return (emit(ops.Reshape((-1,)), x), 0) if axis is None else (x, axis)


def for_slices(emit: Lowering, indices: Tensor, axis: int, ndim: int) -> Tensor:
    """All of a sample's indices along one axis of an array, so that each serves a whole slice."""
    count = prod(indices.shape[1:])
    return reshaped(emit, indices, tuple(count if i == axis else 1 for i in range(1, ndim)))


def marked(emit: Lowering, indices: Tensor, size: int, axis: int, outside: str) -> Tensor:
    """1 at the indices, and 0 elsewhere."""
    ones = emit(ops.Constant(1.0, indices.shape, emit.dtype.name))
    return emit(ops.Scatter(size, axis, outside), ones, indices)


class Positions(Layer):
    """The integers from ``start`` on, one for each index along a dim of the parent, even a free one.

    Only the parent's dims are read. ``Embedding(Positions(tokens), ...)`` is a learned position embedding.
    """

    def __init__(self, parent: Layer, axis: int = 0, start: int = 0, **options: Any) -> None:
        self.axis, self.start = axis, int(start)
        super().__init__(parent, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        shape = parents[0].shape
        return emit(ops.Arange((shape[0], shape[array_axis(self.axis, len(shape))]), 1, self.start))


class Argmax(Layer):
    """The index of the first highest entry along one dim, which goes. ``axis=None`` flattens the sample."""

    sign = 1

    def __init__(self, parent: Layer, axis: int | None = 0, keepdims: bool = False, **options: Any) -> None:
        self.axis, self.keepdims = axis, bool(keepdims)
        super().__init__(parent, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        x, axis = ranked(emit, parents[0], self.axis, self.sign)
        y = emit(ops.ArgMax(axis), x)
        kept = ops.Reduce(axes=None if self.axis is None else (axis,)).kept(parents[0].shape)
        return reshaped(emit, y, kept[1:]) if self.keepdims else y


class Argmin(Argmax):
    """The index of the first lowest entry along one dim, which goes. ``axis=None`` flattens the sample."""

    sign = -1


class TopK(Layer):
    """The indices of the ``k`` highest entries along one dim, highest first. ``Gather`` gives their values.

    A tie goes to the lower index. ``axis=None`` flattens the sample, and ``largest=False`` takes the lowest.
    """

    def __init__(
        self, parent: Layer, k: int, axis: int | None = 0, largest: bool = True, **options: Any
    ) -> None:
        self.k, self.axis, self.largest = k, axis, bool(largest)
        super().__init__(parent, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        x, axis = ranked(emit, parents[0], self.axis, 1 if self.largest else -1)
        return emit(ops.TopK(self.k, axis), x)


class InTopK(Layer):
    """1 for the ``k`` highest entries along one dim (with ``axis=None``, of the sample), and 0 elsewhere."""

    def __init__(self, parent: Layer, k: int, axis: int | None = 0, **options: Any) -> None:
        self.k, self.axis = k, axis
        super().__init__(parent, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        x, axis = ranked(emit, parents[0], self.axis)
        y = marked(
            emit, emit(ops.TopK(self.k, axis), x), x.shape[array_axis(axis, len(x.shape))], axis, "zero"
        )
        return reshaped(emit, y, parents[0].shape[1:])


class OneHot(Layer):
    """Integers of dims ``dims`` as vectors of dims (*dims, ``size``). ``outside`` is as for ``Gather``."""

    def __init__(self, indices: Layer, size: int, outside: str = "error", **options: Any) -> None:
        self.size, self.outside = size, outside
        super().__init__(indices, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        (indices,) = parents
        return marked(emit, emit(ops.Reshape((*indices.shape[1:], 1)), indices), self.size, -1, self.outside)


class Gather(Layer):
    """Picks along one dim of each sample, by that sample's own integer ``indices``.

    Each index picks a slice, and their dims take that dim's place, as in ``np.take``. With ``elementwise``
    they have as many dims as the parent, and each picks one entry, as in ``np.take_along_axis``.
    A negative index counts from the end, and one out of range is an error. With ``outside="zero"``, as in
    LBANN, both give 0.
    """

    def __init__(
        self,
        parent: Layer,
        indices: Layer,
        axis: int = 0,
        elementwise: bool = False,
        outside: str = "error",
        **options: Any,
    ) -> None:
        self.axis, self.elementwise, self.outside = axis, bool(elementwise), outside
        super().__init__(parent, indices, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        (x, indices), op = parents, ops.Gather(self.axis, self.outside)
        if self.elementwise:
            return emit(op, x, indices)
        axis = array_axis(self.axis, len(x.shape))
        y = emit(op, x, for_slices(emit, indices, axis, len(x.shape)))
        return reshaped(emit, y, (*x.shape[1:axis], *indices.shape[1:], *x.shape[axis + 1 :]))


class Scatter(Layer):
    """The adjoint of ``Gather``: adds each slice or entry at its index, in a dim of ``size`` zeros.

    ``indices`` has one dim, as long as the parent's dim ``axis``, unless it is ``elementwise``.
    """

    def __init__(
        self,
        parent: Layer,
        indices: Layer,
        size: int,
        axis: int = 0,
        elementwise: bool = False,
        outside: str = "error",
        **options: Any,
    ) -> None:
        self.size, self.axis, self.elementwise, self.outside = size, axis, bool(elementwise), outside
        super().__init__(parent, indices, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        x, indices = parents
        if not self.elementwise:
            require(len(indices.shape) < 3, f"indices of dims {indices.shape[1:]} need elementwise=True")
            indices = for_slices(emit, indices, array_axis(self.axis, len(x.shape)), len(x.shape))
        return emit(ops.Scatter(self.size, self.axis, self.outside), x, indices)
