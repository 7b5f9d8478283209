"""Normalization within each sample. Layer, RMS, group and instance norm differ only in what they average."""

from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .axes import Signature, letters
from .base import Array, Shape, array_axis, require_shape
from .calls import CheckedOp, checked


class Standardized(NamedTuple):
    normalized: Array
    deviation: Array
    scale: Array | None
    biased: bool


class SampleNorm(CheckedOp):
    """y = scale * (x - mean) / sqrt(variance + epsilon) + bias, with the biased variance.

    Either weight may be absent. A subclass says which entries share their moments, and which their weights.
    """

    epsilon: float
    centred: ClassVar[bool] = True

    backward_needs = ("scale",)

    def mean(self, x: Array) -> Array:
        """The mean of each set of entries that is normalized together, shaped to broadcast against x."""
        raise NotImplementedError

    def shared_axes(self, ndim: int) -> tuple[int, ...]:
        """The axes of x along which the weights are repeated."""
        raise NotImplementedError

    @checked
    def forward(
        self, x: Array, scale: Array | None = None, bias: Array | None = None
    ) -> tuple[Array, Standardized]:
        # Centre first: E[x^2] - E[x]^2 cancels to noise when the mean is large.
        centred = x - self.mean(x) if self.centred else x
        deviation = np.sqrt(self.mean(centred**2) + self.epsilon)
        y = normalized = centred / deviation
        shared = self.shared_axes(x.ndim)
        if scale is not None:
            y = y * np.expand_dims(scale, shared)
        if bias is not None:
            y = y + np.expand_dims(bias, shared)
        return y.copy(), Standardized(normalized, deviation, scale, bias is not None)

    def backward(self, saved: Standardized, dy: Array) -> tuple[Array, Array | None, Array | None]:
        normalized, deviation, scale, biased = saved
        require_shape("dy", dy.shape, normalized.shape)
        shared = self.shared_axes(dy.ndim)
        d = dy if scale is None else dy * np.expand_dims(scale, shared)
        # No change of x moves the mean or the length of the normalized vector, so those two parts drop out.
        dx = ((d - self.mean(d) if self.centred else d) - normalized * self.mean(d * normalized)) / deviation
        dscale = None if scale is None else total(dy * normalized, shared)
        return dx, dscale, total(dy, shared) if biased else None


def total(x: Array, axes: tuple[int, ...]) -> Array:
    return x.sum(axis=axes, dtype=np.float64).astype(x.dtype)


@dataclass(frozen=True)
class LayerNorm(SampleNorm):
    """Each moment is over the dims from ``start_dim`` on.

    x, y: (N, *dims).  scale, bias: dims[start_dim:].
    """

    start_dim: int = -1
    epsilon: float = 1e-5

    def mean(self, x: Array) -> Array:
        axes = tuple(range(array_axis(self.start_dim, x.ndim), x.ndim))
        return x.mean(axis=axes, keepdims=True, dtype=np.float64).astype(x.dtype)

    def shared_axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(range(array_axis(self.start_dim, ndim)))

    def declare_axes(self, x: Shape, scale: Any = None, bias: Any = None) -> Signature:
        dims = x[array_axis(self.start_dim, len(x)) :]
        require_shape("scale", scale, dims)
        require_shape("bias", bias, dims)
        own = letters(len(dims))
        return Signature(f"...{own}, {own}, {own} -> ...{own}", whole=own)


@dataclass(frozen=True)
class RMSNorm(LayerNorm):
    """y = scale * x / sqrt(mean(x^2) + epsilon) + bias: a ``LayerNorm`` that subtracts no mean."""

    centred = False
    declare_axes = LayerNorm.declare_axes
