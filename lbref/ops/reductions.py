"""Ops that combine the entries along some axes."""

from dataclasses import dataclass
from math import prod
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .axes import Signature, letters
from .base import Array, Shape, array_axis, require
from .calls import CheckedOp, checked

REDUCTIONS: dict[str, Any] = {
    "sum": np.add,
    "mean": np.add,
    "max": np.maximum,
    "min": np.minimum,
    "product": np.multiply,
}


def widest(dtype: np.dtype) -> type:
    """What a long sum is kept in."""
    return np.float64 if dtype.kind == "f" else np.int64


@dataclass(frozen=True)
class Reduce(CheckedOp):
    """The "sum", "mean", "max", "min" or "product" over the dims ``axes``, or over all of a sample's.

    ``keepdims`` leaves each of them with size 1. Entries that tie for the max or min share its gradient.
    """

    mode: str = "sum"
    axes: Shape | None = None
    keepdims: bool = False

    class Saved(NamedTuple):
        shape: Shape
        x: Any = None
        y: Any = None

    @checked
    def forward(self, x: Array) -> tuple[Array, Saved]:
        y = REDUCTIONS[self.mode].reduce(x, self.reduced(x.ndim), widest(x.dtype), keepdims=self.keepdims)
        y = (y / self.count(x.shape) if self.mode == "mean" else y).astype(x.dtype)
        return y, self.Saved(x.shape) if self.linear else self.Saved(x.shape, x, y)

    def backward(self, saved: Saved, dy: Array) -> tuple[Array]:
        axes, kept = self.reduced(len(saved.shape)), self.kept(saved.shape)
        dy = dy.reshape(kept)
        if self.linear:
            dy = dy / max(self.count(saved.shape), 1) if self.mode == "mean" else dy
            return (np.broadcast_to(dy, saved.shape),)
        if self.mode == "product":
            return (dy * _product_of_others(saved.x, axes),)
        y = saved.y.reshape(kept)
        chosen = np.where(np.isnan(y), y, saved.x == y)
        return (dy * chosen / chosen.sum(axes, keepdims=True),)

    @property
    def linear(self) -> bool:
        return self.mode in ("sum", "mean")

    @property
    def backward_needs(self) -> tuple[str, ...]:  # type: ignore[override]
        return () if self.linear else ("x", "y")

    @property
    def integer_inputs(self) -> tuple[str, ...] | None:  # type: ignore[override]
        return () if self.mode == "mean" else None

    def reduced(self, ndim: int) -> Shape:
        """The axes of an array."""
        given = range(ndim - 1) if self.axes is None else self.axes
        return tuple(sorted(array_axis(axis, ndim) for axis in given))

    def count(self, x: Shape) -> int:
        """How many entries go into each output."""
        return prod(x[axis] for axis in self.reduced(len(x)))

    def kept(self, x: Shape) -> Shape:
        """The output's shape with ``keepdims``."""
        return tuple(1 if axis in self.reduced(len(x)) else size for axis, size in enumerate(x))

    def declare_axes(self, x: Shape) -> Signature:
        own = letters(len(x))
        gone = "".join(own[axis] for axis in self.reduced(len(x)))
        left = "".join(letter.upper() * self.keepdims if letter in gone else letter for letter in own)
        whole = gone.upper() + gone * (not self.linear)
        return Signature(f"{own} -> {left}", whole=whole, mean=gone * (self.mode == "mean"))

    def output_shapes(self, x: Shape) -> tuple[Shape]:
        require(self.mode in REDUCTIONS, f"mode must be one of {(*REDUCTIONS,)}, got {self.mode!r}")
        axes = self.reduced(len(x))
        require(len(set(axes)) == len(axes), f"axes={self.axes} names a dim twice")
        require(self.count(x) or self.mode in ("sum", "product"), f"no entries have no {self.mode}")
        return (self.kept(x) if self.keepdims else tuple(size for i, size in enumerate(x) if i not in axes),)


def _product_of_others(x: Array, axes: Shape) -> Array:
    """For each entry, the product of those before it times that of those after it. y / x would fail at 0."""
    last = tuple(range(-len(axes), 0))
    moved = np.moveaxis(x, axes, last)
    rows = moved.reshape(*moved.shape[: x.ndim - len(axes)], prod(x.shape[axis] for axis in axes))
    before, after = np.ones(rows.shape), np.ones(rows.shape)
    before[..., 1:] = np.cumprod(rows[..., :-1], -1, np.float64)
    after[..., :-1] = np.cumprod(rows[..., :0:-1], -1, np.float64)[..., ::-1]
    return np.moveaxis((before * after).astype(x.dtype).reshape(moved.shape), last, axes)


@dataclass(frozen=True)
class BatchSum(CheckedOp):
    """The sum of all samples, which is the adjoint of ``Broadcast``.  x: (N, *dims).  y: dims."""

    mode: ClassVar[str] = "sum"
    backward_needs = ()

    @checked
    def forward(self, x: Array) -> tuple[Array, Shape]:
        return np.array(x.sum(axis=0, dtype=np.float64), x.dtype), x.shape

    def backward(self, shape: Shape, dy: Array) -> tuple[Array]:
        return (np.broadcast_to(dy, shape),)

    def reduced(self, ndim: int) -> Shape:
        return (0,)

    def declare_axes(self, x: Shape) -> Signature:
        return Signature("n... -> ...", whole="...")


@dataclass(frozen=True)
class CumulativeSum(CheckedOp):
    """y[i] = x[0] + ... + x[i] along one dim. ``exclusive`` omits x[i]; ``reverse`` starts at the end."""

    axis: int = 0
    exclusive: bool = False
    reverse: bool = False

    backward_needs = ()
    integer_inputs = None

    @checked
    def forward(self, x: Array) -> tuple[Array, None]:
        y, axis = np.zeros_like(x), array_axis(self.axis, x.ndim)
        terms, sums = (np.moveaxis(z, axis, 0)[:: -1 if self.reverse else 1] for z in (x, y))
        if self.exclusive:
            terms, sums = terms[:-1], sums[1:]
        sums[...] = np.cumsum(terms, 0, widest(x.dtype))
        return y, None

    def backward(self, saved: None, dy: Array) -> tuple[Array]:
        return (self.adjoint.compute(dy)[0],)

    @property
    def adjoint(self) -> "CumulativeSum":
        """x[i] went into every output from i on, so its gradient is the sum from the other end."""
        return CumulativeSum(self.axis, self.exclusive, not self.reverse)

    def declare_axes(self, x: Shape) -> Signature:
        own = letters(len(x))
        return Signature(f"{own} -> {own}", whole=own[array_axis(self.axis, len(x))])
