"""Layers that make indices, and layers that use them."""

from math import prod
from typing import Any

from .. import ops
from ..ops.base import array_axis, require
from ..ops.tables import taking
from ..ops.window import Ints
from .base import Layer, Lowering
from .graph import Tensor
from .resampling import per_dim, resampled
from .shapes import reshaped
from .sources import as_dims


def ranked(emit: Lowering, x: Tensor, axis: int | None, sign: int = 1) -> tuple[Tensor, int]:
    """Scores, and the dim to rank them along. With no axis, that is the flattened sample."""
    x = x if sign == 1 else emit(ops.Scale(sign), x)
    return (emit(ops.Reshape((-1,)), x), 0) if axis is None else (x, axis)


def whole(emit: Lowering, indices: Tensor) -> Tensor:
    """Real indices are rounded down, as in LBANN."""
    return emit(ops.Cast("int64"), emit(ops.Floor(), indices)) if indices.dtype.kind == "f" else indices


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
        indices = whole(emit, *parents)
        return marked(emit, emit(ops.Reshape((*indices.shape[1:], 1)), indices), self.size, -1, self.outside)


class Gather(Layer):
    """Picks along one dim of each sample, by that sample's own ``indices``. Real ones are rounded down.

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
        x, indices, op = parents[0], whole(emit, parents[1]), ops.Gather(self.axis, self.outside)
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
        x, indices = parents[0], whole(emit, parents[1])
        if not self.elementwise:
            require(len(indices.shape) < 3, f"indices of dims {indices.shape[1:]} need elementwise=True")
            indices = for_slices(emit, indices, array_axis(self.axis, len(x.shape)), len(x.shape))
        return emit(ops.Scatter(self.size, self.axis, self.outside), x, indices)


class Crop(Layer):
    """A box of ``size`` from the last dims: the central one, or for each sample one at its own ``position``.

    One number stands for every dim after the channels, and ``like`` for its spatial dims. ``position`` has a
    number in [0, 1) for each entry of ``size``, which spans the places where the box fits, as in LBANN.
    """

    def __init__(
        self,
        parent: Layer,
        size: Ints | None = None,
        position: Layer | None = None,
        like: Layer | None = None,
        **options: Any,
    ) -> None:
        self.size: Any = size
        super().__init__(parent, position, like, **options)

    def setup(self) -> None:
        parent, _, like = self.operands
        require((self.size is None) != (like is None), "give either size or like")
        self.size = None if like is not None else as_dims(per_dim("size", self.size, parent), what="size")

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        x, position, like = parents
        counts = like.shape[2:] if like else self.size
        first = len(x.shape) - len(counts)
        spare = [size - count for size, count in zip(x.shape[first:], counts)]
        require(first > 0 and min(spare, default=0) >= 0, f"cannot crop {counts} from dims {x.shape[1:]}")
        if position is None:
            return resampled(
                emit, x, [taking(n + rest, range(rest // 2, rest // 2 + n)) for n, rest in zip(counts, spare)]
            )
        fits = position.shape[1:] == (len(counts),)
        require(fits, f"position must have dims {(len(counts),)}, got {position.shape[1:]}")
        for i, (count, rest) in enumerate(zip(counts, spare)):
            if rest:
                place = emit(ops.Scale(rest + 1), emit(ops.Slice(0, i, i + 1), position))
                start = emit(ops.Floor(), emit(ops.Clamp(0, rest), place))
                indices = emit.cast(emit(ops.Add(), start, emit(ops.Arange((x.shape[0], count), 1))), "int64")
                x = emit(ops.Gather(first + i - 1), x, for_slices(emit, indices, first + i, len(x.shape)))
        return x
