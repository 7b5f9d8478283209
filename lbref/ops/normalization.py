"""Batch normalization in three parts, so that ranks can merge their moments before they normalize."""

from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from .axes import Signature
from .base import Array, Shape, channel_sum, per_channel, require_shape
from .calls import CheckedOp, checked
from .formula import Formula
from .scale_bias import require_channels


def count_per_channel(x: Shape) -> int:
    """How many values one channel has, over all samples and positions."""
    return x[0] * prod(x[2:])


def bessel(count: int) -> float:
    """What turns the variance of ``count`` values into an unbiased estimate."""
    return count / (count - 1) if count > 1 else 1.0


@dataclass(frozen=True)
class Moments(CheckedOp):
    """The mean and the biased variance of each channel. Both are 0 for an empty batch.

    x: (N, C, ...).  mean, variance: (C,).
    """

    backward_needs = ("x",)
    output_names = ("mean", "variance")

    class Saved(NamedTuple):
        x: Array
        mean: Array

    @checked
    def forward(self, x: Array) -> tuple[tuple[Array, Array], Saved]:
        count = max(count_per_channel(x.shape), 1)
        mean = channel_sum(x) / count
        # Centre first: E[x^2] - E[x]^2 cancels to noise when the mean is large.
        variance = channel_sum((x - per_channel(mean, x.ndim)) ** 2) / count
        return (mean, variance), self.Saved(x, mean)

    def backward(self, saved: Saved, dmean: Array, dvariance: Array) -> tuple[Array]:
        x = saved.x
        mean, dmean, dvariance = (per_channel(v, x.ndim) for v in (saved.mean, dmean, dvariance))
        # The variance depends on x through the mean too, but that term is a multiple of sum(x - mean) = 0.
        return ((dmean + 2 * (x - mean) * dvariance) / max(count_per_channel(x.shape), 1),)

    def declare_axes(self, *shapes: Any) -> Signature:
        return Signature("nc... -> c, c", whole="n...")

    def output_shapes(self, x: Shape) -> tuple[Shape, Shape]:
        require_channels(x)
        return x[1:2], x[1:2]


@dataclass(frozen=True)
class Normalize(CheckedOp):
    """y = scale * (x - mean) / sqrt(variance + epsilon) + bias.

    x, y: (N, C, ...).  mean, variance, scale, bias: (C,).
    """

    epsilon: float = 1e-5

    backward_needs = ("x", "mean", "scale")

    class Saved(NamedTuple):
        x: Array
        mean: Array
        deviation: Array
        scale: Array

    @checked
    def forward(
        self, x: Array, mean: Array, variance: Array, scale: Array, bias: Array
    ) -> tuple[Array, Saved]:
        deviation = np.sqrt(variance + self.epsilon)
        centred = x - per_channel(mean, x.ndim)
        y = centred * per_channel(scale / deviation, x.ndim) + per_channel(bias, x.ndim)
        return y, self.Saved(x, mean, deviation, scale)

    def backward(self, saved: Saved, dy: Array) -> tuple[Array, Array, Array, Array, Array]:
        x, mean, deviation, scale = saved
        require_shape("dy", dy.shape, x.shape)
        gain = scale / deviation
        dbias = channel_sum(dy)
        dscale = channel_sum(dy * (x - per_channel(mean, x.ndim))) / deviation
        return dy * per_channel(gain, x.ndim), -gain * dbias, -gain * dscale / (2 * deviation), dscale, dbias

    def declare_axes(self, *shapes: Any) -> str:
        return "nc..., c, c, c, c -> nc..."

    def output_shapes(
        self, x: Shape, mean: Shape, variance: Shape, scale: Shape, bias: Shape
    ) -> tuple[Shape]:
        require_channels(x, mean=mean, variance=variance, scale=scale, bias=bias)
        return (x,)


@dataclass(frozen=True)
class RunningAverage(CheckedOp):
    """running = decay * running + (1 - decay) * batch, with the batch's variance times ``correction``.

    All four inputs and both outputs: (C,).
    """

    decay: float = 0.9
    correction: float = 1.0

    differentiable = False

    @checked
    def forward(
        self, mean: Array, variance: Array, running_mean: Array, running_variance: Array
    ) -> tuple[tuple[Array, Array], None]:
        running_mean = self.decay * running_mean + (1 - self.decay) * mean
        running_variance = self.decay * running_variance + (1 - self.decay) * self.correction * variance
        return (running_mean, running_variance), None

    def declare_axes(self, *shapes: Any) -> str:
        return "..., ..., ..., ... -> ..., ..."

    def output_shapes(self, mean: Shape, *others: Shape) -> tuple[Shape, Shape]:
        for name, shape in zip(self.input_names(4)[1:], others):
            require_shape(name, shape, mean)
        return mean, mean


@dataclass(frozen=True)
class CorrectVariance(Formula):
    """max(correction * variance, floor): the variance with which LBANN normalizes."""

    correction: float
    floor: float

    def value(self, variance: Array) -> Array:
        return np.maximum(self.correction * variance, self.floor)

    def gradients(self, dy: Array, y: Array) -> Array:
        return np.where(y > self.floor, self.correction * dy, 0)


@dataclass(frozen=True)
class BatchNormalization(CheckedOp):
    """Training-mode batch normalization as one op: ``Moments``, ``RunningAverage`` and ``Normalize``.

    x, y: (N, C, ...).  scale, bias and the running statistics: (C,).
    Given running statistics, it also returns their next values, which carry no gradient.
    """

    decay: float = 0.9
    epsilon: float = 1e-5

    backward_needs = ("x", "scale")
    output_names = ("y", "running_mean", "running_variance")

    class Saved(NamedTuple):
        moments: Moments.Saved
        normalize: Normalize.Saved

    @checked
    def forward(
        self,
        x: Array,
        scale: Array,
        bias: Array,
        running_mean: Array | None = None,
        running_variance: Array | None = None,
    ) -> tuple[Array | tuple[Array, ...], Saved]:
        moments, saved_moments = Moments().compute(x)
        y, saved_normalize = Normalize(self.epsilon).compute(x, *moments, scale, bias)
        if running_mean is not None:
            average = RunningAverage(self.decay, bessel(count_per_channel(x.shape)))
            y = (y, *average.compute(*moments, running_mean, running_variance)[0])
        return y, self.Saved(saved_moments, saved_normalize)

    def backward(self, saved: Saved, dy: Array, *drunning: Array) -> tuple[Array | None, ...]:
        dx, dmean, dvariance, dscale, dbias = Normalize(self.epsilon).backward(saved.normalize, dy)
        (through_moments,) = Moments().backward(saved.moments, dmean, dvariance)
        return dx + through_moments, dscale, dbias, np.zeros_like(dbias), np.zeros_like(dbias)

    def declare_axes(self, *shapes: Any) -> Signature:
        return Signature("nc..., c, c, c, c -> nc..., c, c", whole="n...")

    def output_shapes(
        self, x: Shape, scale: Shape, bias: Shape, mean: Shape | None = None, variance: Shape | None = None
    ) -> tuple[Shape, ...]:
        require_channels(x, scale=scale, bias=bias)
        if mean is None:
            return (x,)
        require_channels(x, running_mean=mean, running_variance=variance or ())
        return x, mean, mean
