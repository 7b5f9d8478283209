"""Ops that move entries and compute nothing. Each backward pass moves the gradient the other way."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from .axes import Signature, letters
from .base import Array, Range, Shape, array_axis, require, require_count, require_shape
from .calls import CheckedOp, checked


class Movement(CheckedOp):
    """An op that takes integers as readily as floats, and keeps none of them for backward."""

    backward_needs = ()
    integer_inputs = None


@dataclass(frozen=True)
class Identity(Movement):
    """y = x."""

    can_run_inplace = True

    @checked
    def forward(self, x: Array) -> tuple[Array, None]:
        return x.copy(), None

    def backward(self, saved: None, dy: Array) -> tuple[Array]:
        return (dy,)

    def declare_axes(self, x: Shape) -> str:
        return "... -> ..."


@dataclass(frozen=True)
class StopGradient(Identity):
    """y = x, treated as a constant."""

    differentiable = False
    declare_axes = Identity.declare_axes

    def backward(self, saved: None, dy: Array) -> tuple[Array]:
        return (np.zeros_like(dy),)


@dataclass(frozen=True)
class Cast(Movement):
    """y = x, in another dtype."""

    dtype: str

    @checked
    def forward(self, x: Array) -> tuple[Array, np.dtype]:
        return x.astype(self.dtype), x.dtype

    def backward(self, original: np.dtype, dy: Array) -> tuple[Array | None]:
        return (dy.astype(original) if original.kind == "f" else None,)

    def declare_axes(self, x: Shape) -> str:
        return "... -> ..."

    def output_dtypes(self, *dtypes: np.dtype) -> np.dtype:
        return np.dtype(self.dtype)


@dataclass(frozen=True)
class Reshape(Movement):
    """The entries of each sample, in the same order, with new ``dims``. One of them may be -1."""

    dims: Shape

    can_run_inplace = True

    @checked
    def forward(self, x: Array) -> tuple[Array, Shape]:
        return x.copy().reshape(self.output_shapes(x.shape)[0]), x.shape

    def backward(self, shape: Shape, dy: Array) -> tuple[Array]:
        return (dy.reshape(shape),)

    def groups(self, x: Shape) -> list[tuple[list[int], list[int]]]:
        """The runs of axes of x and of y that hold the same entries, without the dims of size 1."""
        (y,) = self.output_shapes(x)
        groups: list[tuple[list[int], list[int]]] = []
        before, after = ([axis for axis in range(1, len(shape)) if shape[axis] > 1] for shape in (x, y))
        while before and 0 not in y[1:]:
            old, new = [before.pop(0)], [after.pop(0)]
            while surplus := prod(x[axis] for axis in old) - prod(y[axis] for axis in new):
                (new if surplus > 0 else old).append((after if surplus > 0 else before).pop(0))
            groups.append((old, new))
        return groups

    def declare_axes(self, x: Shape) -> Signature:
        """A dim that stays is parallel, as is the first of the dims that one is split into or merged from.

        Dim i of y is the i-th capital, or if it is merged, is led by the i-th small letter.
        """
        (y,) = self.output_shapes(x)
        old, new = ["n", *letters(24, "n")[::-1][: len(x) - 1]], ["n", *letters(len(self.dims), "n").upper()]
        parallel, sizes = {"n"}, dict[str, Any]()
        for before, after in self.groups(x):
            # A part of a merged dim has its size inferred, which only one dim can have.
            inferable = all(letter.isupper() for letter in parallel - {"n"})
            inferable &= all(size != -1 for axis, size in enumerate(self.dims, 1) if axis != after[0])
            if len(before) == 1:
                old[before[0]] = f"({''.join(new[axis] for axis in after)})"
                parallel.add(new[after[0]])
                sizes |= {new[axis]: y[axis] for axis in after[1:]}
            elif len(after) == 1 and inferable:
                old[before[0]] = new[after[0]].lower()
                new[after[0]] = f"({''.join(old[axis] for axis in before)})"
                parallel.add(old[before[0]])
        text = f"{''.join(old)} -> {''.join(new)}"
        return Signature(text, whole="".join(sorted(set(filter(str.isalpha, text)) - parallel)), sizes=sizes)

    def on_part(self, ranges: dict[str, Range]) -> "Reshape":
        def size(letter: str, whole: int) -> int:
            return (
                len(range(*ranges[letter.upper()]))
                if letter.upper() in ranges
                else -1
                if letter in ranges
                else whole
            )

        return Reshape(tuple(map(size, letters(len(self.dims), "n"), self.dims)))

    def output_shapes(self, x: Shape) -> tuple[Shape]:
        known = prod(require_count("each of dims", size) for size in self.dims if size != -1)
        dims = [prod(x[1:]) // known if size == -1 else size for size in self.dims]
        fits = prod(dims) == prod(x[1:]) and list(self.dims).count(-1) <= 1
        require(fits, f"cannot reshape dims {x[1:]} to {tuple(self.dims)}")
        return ((x[0], *dims),)


@dataclass(frozen=True)
class Transpose(Movement):
    """Dim i of the output is dim ``axes[i]`` of the input."""

    axes: Shape

    @checked
    def forward(self, x: Array) -> tuple[Array, None]:
        return x.transpose(self.order).copy(), None

    def backward(self, saved: None, dy: Array) -> tuple[Array]:
        return (dy.transpose(np.argsort(self.order).tolist()),)

    @property
    def order(self) -> Shape:
        return (0, *[axis + 1 for axis in self.axes])

    def declare_axes(self, x: Shape) -> str:
        own = letters(len(x))
        return f"{own} -> {''.join(own[axis] for axis in self.order)}"

    def output_shapes(self, x: Shape) -> tuple[Shape]:
        require(sorted(self.order) == list(range(len(x))), f"axes={self.axes} must reorder the dims {x[1:]}")
        return (tuple(x[axis] for axis in self.order),)


@dataclass(frozen=True)
class Slice(Movement):
    """y = x[start:stop] along one dim. Negative bounds count from the end."""

    axis: int = 0
    start: int | None = None
    stop: int | None = None

    @checked
    def forward(self, x: Array) -> tuple[Array, Shape]:
        return x[self.region(x.ndim)].copy(), x.shape

    def backward(self, shape: Shape, dy: Array) -> tuple[Array]:
        dx = np.zeros_like(dy, shape=shape)
        dx[self.region(dy.ndim)] = dy
        return (dx,)

    def region(self, ndim: int) -> tuple[slice, ...]:
        return (*[slice(None)] * array_axis(self.axis, ndim), slice(self.start, self.stop))

    def declare_axes(self, x: Shape) -> Signature:
        own, axis = letters(len(x)), array_axis(self.axis, len(x))
        return Signature(
            f"{own} -> {own}", offsets=(own[axis], (-range(x[axis])[self.start : self.stop].start,))
        )

    def output_shapes(self, x: Shape) -> tuple[Shape]:
        axis = array_axis(self.axis, len(x))
        kept = range(x[axis])[self.start : self.stop]
        inside = all(bound is None or abs(bound) <= x[axis] for bound in (self.start, self.stop))
        require(inside and kept.start <= kept.stop, f"{self.start}:{self.stop} is not within 0:{x[axis]}")
        return ((*x[:axis], len(kept), *x[axis + 1 :]),)


@dataclass(frozen=True)
class Concatenation(Movement):
    """The inputs, end to end along one dim."""

    axis: int = 0

    @checked
    def forward(self, *x: Array) -> tuple[Array, list[tuple[slice, ...]]]:
        return np.concatenate(x, array_axis(self.axis, x[0].ndim)), self.regions(*[part.shape for part in x])

    def backward(self, regions: list[tuple[slice, ...]], dy: Array) -> tuple[Array, ...]:
        return tuple(dy[region] for region in regions)

    def regions(self, *shapes: Shape) -> list[tuple[slice, ...]]:
        """Where each input lands in the output."""
        ndim = len(shapes[0])
        ends = np.cumsum([0] + [shape[array_axis(self.axis, ndim)] for shape in shapes]).tolist()
        return [Slice(self.axis, start, stop).region(ndim) for start, stop in zip(ends, ends[1:])]  # noqa: RUF007

    def declare_axes(self, *shapes: Shape) -> Signature:
        own, axis = letters(len(shapes[0])), array_axis(self.axis, len(shapes[0]))
        starts = tuple(region[axis].start for region in self.regions(*shapes))
        return Signature(f"{', '.join([own] * len(shapes))} -> {own}", offsets=(own[axis], starts))

    def output_shapes(self, *shapes: Shape) -> tuple[Shape]:
        axis = array_axis(self.axis, len(shapes[0]))
        others = {(len(shape), shape[:axis], shape[axis + 1 :]) for shape in shapes}
        dims = ", ".join(str(shape[1:]) for shape in shapes)
        require(len(others) == 1, f"the inputs may differ only along axis {self.axis}, got dims {dims}")
        return ((*shapes[0][:axis], sum(shape[axis] for shape in shapes), *shapes[0][axis + 1 :]),)


@dataclass(frozen=True)
class Broadcast(Movement):
    """The same tensor for every sample.  x: dims.  y: (batch, *dims)."""

    batch: int

    @checked
    def forward(self, x: Array) -> tuple[Array, None]:
        return x[None].repeat(self.batch, axis=0), None

    def backward(self, saved: None, dy: Array) -> tuple[Array]:
        require_shape("dy", dy.shape, (self.batch, *dy.shape[1:]))
        return (dy.sum(axis=0),)

    def declare_axes(self, x: Shape) -> Signature:
        return Signature("... -> n...")

    def on_part(self, ranges: dict[str, Range]) -> "Broadcast":
        return Broadcast(len(range(*ranges["n"]))) if "n" in ranges else self

    def output_shapes(self, x: Shape) -> tuple[Shape]:
        return ((self.batch, *x),)


@dataclass(frozen=True)
class Constant(Movement):
    """A tensor of ``shape`` that holds ``value`` everywhere."""

    value: float
    shape: Shape
    dtype: str = "float64"

    differentiable = False

    @checked
    def forward(self) -> tuple[Array, None]:
        return np.full(self.shape, self.value, self.dtype), None

    def declare_axes(self) -> str:
        return f"-> {letters(len(self.shape))}"

    def on_part(self, ranges: dict[str, Range]) -> "Constant":
        box = [ranges.get(letter, (0, size)) for letter, size in zip(letters(len(self.shape)), self.shape)]
        return replace(self, shape=tuple(stop - start for start, stop in box))

    def output_shapes(self) -> tuple[Shape]:
        return (self.shape,)

    def output_dtypes(self, *dtypes: Any) -> np.dtype:
        return np.dtype(self.dtype)
