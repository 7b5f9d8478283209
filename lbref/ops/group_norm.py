"""Group normalization: as one op, and in three parts whose spatial axes can be split between ranks.

The parts are the corrected two-pass algorithm. ``GroupMean`` estimates each mean, ``GroupMoments`` measures
the moments about that estimate, and ``GroupNormalize`` applies them. Both measurements are plain means over
positions, so ranks only have to average them, and neither cancels when the mean is large.

x, y: (N, C, ...).  scale, bias: (C,).  A group is ``group_size`` neighbouring channels at all positions.
"""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .axes import Signature
from .base import Array, Shape, channel_sum, per_channel, require, require_count, require_shape
from .calls import CheckedOp, checked
from .layer_norm import SampleNorm
from .scale_bias import require_channels


@dataclass(frozen=True)
class Grouped(CheckedOp):
    """What the four ops share. A statistic is (N, C / group_size)."""

    group_size: int

    def entries(self, x: Shape) -> int:
        """How many one group has."""
        return self.group_size * prod(x[2:])

    def average(self, x: Array) -> Array:
        """The mean of each group."""
        groups = x.reshape(len(x), x.shape[1] // self.group_size, self.entries(x.shape))
        return groups.mean(axis=2, dtype=np.float64).astype(x.dtype)

    def spread(self, statistic: Array, ndim: int) -> Array:
        """One value per group, shaped to broadcast against (N, C, ...)."""
        return np.expand_dims(statistic.repeat(self.group_size, axis=1), tuple(range(2, ndim)))

    def signature(
        self, text: str, x: Shape, statistics: Any = (), weights: Any = (), **kinds: Any
    ) -> Signature:
        """Checks the shapes too. The channels are (gc): g groups of c."""
        require_channels(x, **dict(zip(("scale", "bias"), weights)))
        size = require_count("group_size", self.group_size)
        require(x[1] % size == 0, f"group_size={size} must divide the {x[1]} channels")
        for name, shape in zip(("centre", "offset", "square"), statistics):
            require_shape(name, shape, (x[0], x[1] // size))
        return Signature(text, sizes={"c": size}, **kinds)


@dataclass(frozen=True)
class GroupNorm(Grouped, SampleNorm):
    """y = scale * (x - mean) / sqrt(variance + epsilon) + bias, with the moments of each sample's groups.

    With groups of one channel, this is instance normalization.
    """

    epsilon: float = 1e-5

    def mean(self, x: Array) -> Array:
        return self.spread(self.average(x), x.ndim)

    def shared_axes(self, ndim: int) -> tuple[int, ...]:
        return 0, *range(2, ndim)

    def declare_axes(self, x: Shape, *weights: Any) -> Signature:
        return self.signature("n(gc)..., (gc), (gc) -> n(gc)...", x, (), weights, whole="c...")


@dataclass(frozen=True)
class GroupMean(Grouped):
    """The mean of each group. It has no gradient, as ``GroupNormalize`` corrects whatever centre it gets."""

    differentiable = False

    @checked
    def forward(self, x: Array) -> tuple[Array, None]:
        return self.average(x), None

    def declare_axes(self, x: Shape) -> Signature:
        return self.signature("n(gc)... -> ng", x, mean="c...")


@dataclass(frozen=True)
class GroupMoments(Grouped):
    """offset = mean(x - centre) and square = mean((x - centre)^2), for each group."""

    backward_needs = ("x", "centre")
    output_names = ("offset", "square")

    @checked
    def forward(self, x: Array, centre: Array) -> tuple[tuple[Array, Array], tuple[Array, Array]]:
        shifted = x - self.spread(centre, x.ndim)
        return (self.average(shifted), self.average(shifted**2)), (x, centre)

    def backward(self, saved: tuple[Array, Array], doffset: Array, dsquare: Array) -> tuple[Array, Array]:
        x = saved[0]
        centre, doffset, dsquare = (self.spread(v, x.ndim) for v in (saved[1], doffset, dsquare))
        slope = doffset + 2 * (x - centre) * dsquare
        return slope / self.entries(x.shape), -self.average(slope)

    def declare_axes(self, x: Shape, centre: Shape) -> Signature:
        return self.signature("n(gc)..., ng -> ng, ng", x, [centre], mean="c...")


@dataclass(frozen=True)
class GroupNormalize(Grouped):
    """y = scale * (x - centre - offset) / sqrt(square - offset^2 + epsilon) + bias."""

    epsilon: float = 1e-5

    backward_needs = ("offset", "scale")

    class Saved(NamedTuple):
        normalized: Array
        offset: Array
        deviation: Array
        scale: Array | None
        biased: bool

    @checked
    def forward(
        self,
        x: Array,
        centre: Array,
        offset: Array,
        square: Array,
        scale: Array | None = None,
        bias: Array | None = None,
    ) -> tuple[Array, Saved]:
        deviation = np.sqrt(square - offset**2 + self.epsilon)
        centred = x - self.spread(centre, x.ndim) - self.spread(offset, x.ndim)
        y = normalized = centred / self.spread(deviation, x.ndim)
        if scale is not None:
            y = y * per_channel(scale, x.ndim)
        if bias is not None:
            y = y + per_channel(bias, x.ndim)
        return y.copy(), self.Saved(normalized, offset, deviation, scale, bias is not None)

    def backward(self, saved: Saved, dy: Array) -> tuple[Array | None, ...]:
        normalized, offset, deviation, scale, biased = saved
        require_shape("dy", dy.shape, normalized.shape)
        dx = (dy if scale is None else dy * per_channel(scale, dy.ndim)) / self.spread(deviation, dy.ndim)
        dmean = -self.entries(dy.shape) * self.average(dx)
        dvariance = -self.entries(dy.shape) * self.average(dx * normalized) / (2 * deviation)
        dscale = None if scale is None else channel_sum(dy * normalized)
        return (
            dx,
            dmean,
            dmean - 2 * offset * dvariance,
            dvariance,
            dscale,
            channel_sum(dy) if biased else None,
        )

    def declare_axes(self, x: Shape, *others: Any) -> Signature:
        return self.signature("n(gc)..., ng, ng, ng, (gc), (gc) -> n(gc)...", x, others[:3], others[3:])
