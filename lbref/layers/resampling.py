"""Layers that pad, tile, crop and resize. Each is ``ops.Resample``, with tables of its own."""

from collections.abc import Sequence
from fractions import Fraction
from math import prod
from numbers import Integral, Real
from typing import Any

import numpy as np

from .. import ops
from ..ops import tables
from ..ops.base import array_axis, require
from ..ops.tables import Table
from ..ops.window import Ints, Padding, per_axis, slide
from .base import Layer, Lowering
from .graph import Tensor
from .shapes import along, reshaped, sized
from .sources import as_dims


def resampled(emit: Lowering, x: Tensor, last: Sequence[Table], value: float = 0.0) -> Tensor:
    """Apply a table to each of the last dims."""
    changed = [None if table == tables.identity(table.inputs) else table for table in last]
    return emit(ops.Resample((*[None] * (len(x.shape) - 1 - len(last)), *changed), value), x)


def per_dim(name: str, value: Any, parent: Layer) -> tuple[Any, ...]:
    """A setting for each of the last dims. One number stands for every dim after the channels."""
    values = tuple(value) if np.iterable(value) else (value,) * max(len(parent.dims) - 1, 1)
    require(len(values) <= len(parent.dims), f"{name}={value!r} has too many entries for dims {parent.dims}")
    return values


class Pad(Layer):
    """Pads the last dims. ``padding`` has, for each, an integer or a pair (before, after).

    One integer pads every dim after the channels, and a negative amount crops. ``mode`` is "constant", which
    pads with ``value``, or "reflect", "edge", "wrap" or "symmetric", as in ``np.pad``.
    """

    def __init__(
        self, parent: Layer, padding: Padding, mode: str = "constant", value: float = 0.0, **options: Any
    ) -> None:
        self.padding: Any = padding
        self.mode, self.value = mode, float(value)
        super().__init__(parent, **options)

    def setup(self) -> None:
        given = per_dim("padding", self.padding, self.operands[0])
        pairs = [tuple(pair) if np.iterable(pair) else (pair, pair) for pair in given]
        whole = all(len(pair) == 2 and all(isinstance(x, Integral) for x in pair) for pair in pairs)
        require(whole, f"padding must be made of integers or pairs of them, got {self.padding!r}")
        self.padding = tuple((int(before), int(after)) for before, after in pairs)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        (x,) = parents
        sizes = x.shape[len(x.shape) - len(self.padding) :]
        last = [
            tables.padding(n, before, after, self.mode) for n, (before, after) in zip(sizes, self.padding)
        ]
        return resampled(emit, x, last, self.value)


class Tessellate(Layer):
    """Repeats the parent to fill ``dims``: y[i] = x[i mod size] along each. New dims come first, as in NumPy.

    Each None in ``dims`` is the next free dim of ``like``, or else of the parent. ``dims`` defaults to those
    of ``like``. Or give ``repeats``, as to ``np.tile``.
    """

    def __init__(
        self,
        parent: Layer,
        dims: Any = None,
        like: Layer | None = None,
        repeats: Ints | None = None,
        **options: Any,
    ) -> None:
        self.target, self.repeats = dims, repeats
        super().__init__(parent, like, **options)

    def setup(self) -> None:
        parent, like = self.operands
        given = self.target is not None or like is not None
        require(given != (self.repeats is not None), "give dims or like, or else repeats")
        if given:
            self.target = as_dims(like.dims if self.target is None else self.target, free=True)
            require(len(self.target) >= len(parent.dims), f"dims {self.target} are fewer than {parent.dims}")
        else:
            repeats = as_dims(self.repeats, what="repeats")
            self.repeats = (1,) * (len(parent.dims) - len(repeats)) + repeats

    def settings(self) -> dict[str, Any]:
        return {"dims": self.target, "repeats": self.repeats}

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        (x, like), repeats = parents, self.repeats
        sizes = (1,) * (len(self.target or repeats or ()) + 1 - len(x.shape)) + x.shape[1:]  # type: ignore[arg-type]
        if self.target is None:
            counts = tuple(np.multiply(sizes, repeats).tolist())  # type: ignore[arg-type]
        else:
            counts = sized(self.target, self.parents[-1], like or x)
        return resampled(emit, reshaped(emit, x, sizes), list(map(tables.tiling, sizes, counts)))


class Take(Layer):
    """The entries at fixed ``indices`` along one dim, as ``np.take``: their shape takes that dim's place."""

    def __init__(self, parent: Layer, indices: Any, axis: int = 0, **options: Any) -> None:
        self.indices, self.axis = np.array(indices), axis
        super().__init__(parent, **options)

    def setup(self) -> None:
        require(self.indices.dtype.kind in "iu", "indices must be fixed integers. lb.Gather takes a layer")

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        (x,) = parents
        axis = array_axis(self.axis, len(x.shape))
        y = along(emit, x, axis, tables.taking(x.shape[axis], self.indices))
        return reshaped(emit, y, (*x.shape[1:axis], *self.indices.shape, *x.shape[axis + 1 :]))


class Resize(Layer):
    """Resamples the last dims to ``size``, by ``scale_factor``, or to the spatial dims of ``like``.

    One number stands for every dim after the channels. ``mode`` is "nearest", "linear" (or "bilinear",
    "trilinear"), "cubic" (or "bicubic") or "area", which is adaptive average pooling. With ``align_corners``,
    the results are those of PyTorch's ``interpolate``. ``coordinates`` and ``rounding`` are ONNX's
    ``coordinate_transformation_mode`` and ``nearest_mode``, for other conventions.
    """

    def __init__(
        self,
        parent: Layer,
        size: Ints | None = None,
        scale_factor: float | Sequence[float] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
        like: Layer | None = None,
        coordinates: str | None = None,
        rounding: str = "floor",
        **options: Any,
    ) -> None:
        self.size: Any = size
        self.scale_factor: Any = scale_factor
        self.mode = {"bilinear": "linear", "trilinear": "linear", "bicubic": "cubic"}.get(mode, mode)
        usual = "align_corners" if align_corners else "asymmetric" if mode == "nearest" else "half_pixel"
        self.align_corners, self.coordinates, self.rounding = (
            bool(align_corners),
            coordinates or usual,
            rounding,
        )
        super().__init__(parent, like, **options)

    def setup(self) -> None:
        parent, like = self.operands
        given = [x for x in (self.size, self.scale_factor, like) if x is not None]
        require(len(given) == 1, "give one of size, scale_factor and like")
        agree = not self.align_corners or self.coordinates == "align_corners"
        require(agree, f"align_corners=True contradicts coordinates={self.coordinates!r}")
        if like is not None:
            require(len(like.dims) == len(parent.dims), f"dims {parent.dims} cannot become like {like.dims}")
        elif self.size is not None:
            self.size = as_dims(per_dim("size", self.size, parent), what="size")
        else:
            factors = per_dim("scale_factor", self.scale_factor, parent)
            positive = all(isinstance(x, Real) and 0 < float(x) < np.inf for x in factors)
            require(positive, f"scale_factor must be positive, got {self.scale_factor!r}")
            self.scale_factor = tuple(map(float, factors))

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        x, like = parents
        last = []
        targets = like.shape[2:] if like else self.size or self.scale_factor
        for size, target in zip(x.shape[len(x.shape) - len(targets) :], targets):
            # As a ratio, 0.7 takes 10 entries to 7. In binary it is a little less.
            scale = Fraction(target).limit_denominator(10**5) if self.scale_factor else None
            count = int(size * scale) if scale is not None else target
            last.append(tables.resizing(size, count, self.mode, self.coordinates, self.rounding, scale))
        return resampled(emit, x, last)


class Upsample(Resize):
    """``Resize`` by a ``scale_factor``: one number for every dim after the channels, or one for each."""

    def __init__(
        self,
        parent: Layer,
        scale_factor: float | Sequence[float] = 2,
        mode: str = "nearest",
        align_corners: bool = False,
        **options: Any,
    ) -> None:
        if "size" in options:
            raise TypeError("Upsample has no argument 'size': write lb.Resize(x, size)")
        super().__init__(parent, None, scale_factor, mode, align_corners, None, None, "floor", **options)


class Unpooling(Layer):
    """Undoes max pooling: each entry goes where its window of ``original`` had its first maximum.

    ``original`` is what was pooled, and the settings are that ``Pooling``'s. The output has its dims, and is
    0 elsewhere. Where windows overlap, entries add up.
    """

    def __init__(
        self,
        parent: Layer,
        original: Layer,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Padding = 0,
        **options: Any,
    ) -> None:
        self.kernel_size, self.stride, self.padding = kernel_size, stride, padding
        super().__init__(parent, original, **options)

    def _probe(self) -> Any:
        require(None not in self.operands[1].dims, f"it needs fixed dims, got {self.operands[1].dims}")
        return super()._probe()

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        x, original = parents
        rank, channels = len(original.shape) - 2, original.shape[1]
        window = slide(original.shape[2:], self.kernel_size, self.stride or self.kernel_size, self.padding, 1)
        pooled, kernel = (channels, *window.outputs), per_axis("kernel_size", self.kernel_size, rank)
        require(x.shape[1:] == pooled, f"pooling {original.shape[1:]} gives dims {pooled}, got {x.shape[1:]}")
        # Along each dim, lay out the first tap of every window, then the second, and so on.
        taps = [(axis.inputs, axis.positions().T.ravel()) for axis in window]
        unfold = [Table.of(size, read, (read >= 0) & (read < size)) for size, read in taps]
        paired = (channels, *[size for pair in zip(kernel, window.outputs) for size in pair])
        order = (0, *range(1, 2 * rank, 2), *range(2, 2 * rank + 1, 2))

        windows = emit(ops.Reshape(paired), resampled(emit, original, unfold, -np.inf))
        windows = emit(
            ops.Reshape((channels, prod(kernel), *window.outputs)), emit(ops.Transpose(order), windows)
        )
        chosen = emit(ops.TopK(1, axis=1), windows)
        y = emit(ops.Scatter(prod(kernel), 1, "zero"), emit(ops.Reshape(chosen.shape[1:]), x), chosen)
        y = emit(ops.Reshape((channels, *kernel, *window.outputs)), y)
        y = emit(ops.Transpose(tuple(np.argsort(order).tolist())), y)
        y = emit(ops.Reshape((channels, *[table.outputs for table in unfold])), y)
        return resampled(emit, y, [table.transposed for table in unfold])
