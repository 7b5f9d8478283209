"""Nonlinearities. Where a derivative is a function of the output, the input need not be kept."""

from dataclasses import dataclass
from math import pi, sqrt
from typing import NamedTuple

import numpy as np

from .axes import Signature, letters
from .base import Array, Shape, array_axis, require_shape
from .calls import CheckedOp, checked
from .formula import Formula
from .special import normal_cdf, normal_pdf, sigmoid, softplus


class Relu(Formula):
    """y = max(x, 0). The gradient at 0 is 0."""

    def value(self, x: Array) -> Array:
        return np.maximum(x, 0)

    def gradients(self, dy: Array, y: Array) -> Array:
        return np.where(y > 0, dy, 0)


@dataclass(frozen=True)
class LeakyRelu(Formula):
    """y = x where x > 0, and negative_slope * x elsewhere."""

    negative_slope: float = 0.01

    def value(self, x: Array) -> Array:
        return np.where(x > 0, x, self.negative_slope * x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return np.where(x > 0, dy, self.negative_slope * dy)


class PRelu(Formula):
    """y = x where x > 0, and slope * x elsewhere."""

    def value(self, x: Array, slope: Array) -> Array:
        return np.where(x > 0, x, slope * x)

    def gradients(self, dy: Array, x: Array, slope: Array) -> tuple[Array, Array]:
        return np.where(x > 0, dy, slope * dy), np.where(x > 0, 0, x * dy)


@dataclass(frozen=True)
class Elu(Formula):
    """y = x where x > 0, and alpha * (exp(x) - 1) elsewhere."""

    alpha: float = 1.0

    def value(self, x: Array) -> Array:
        return np.where(x > 0, x, self.alpha * np.expm1(x))

    def gradients(self, dy: Array, x: Array) -> Array:
        return np.where(x > 0, dy, self.alpha * np.exp(x) * dy)


class Selu(Formula):
    """An ELU, with the alpha and the scale that keep a mean of 0 and a variance of 1."""

    scale, elu = 1.0507009873554805, Elu(1.6732632423543772)

    def value(self, x: Array) -> Array:
        return self.scale * self.elu.value(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return self.scale * self.elu.gradients(dy, x)


class Sigmoid(Formula):
    """y = 1 / (1 + exp(-x))."""

    def value(self, x: Array) -> Array:
        return sigmoid(x)

    def gradients(self, dy: Array, y: Array) -> Array:
        return y * (1 - y) * dy


class Tanh(Formula):
    """y = tanh(x)."""

    def value(self, x: Array) -> Array:
        return np.tanh(x)

    def gradients(self, dy: Array, y: Array) -> Array:
        return (1 - y * y) * dy


class Softsign(Formula):
    """y = x / (1 + abs(x))."""

    def value(self, x: Array) -> Array:
        return x / (1 + abs(x))

    def gradients(self, dy: Array, x: Array) -> Array:
        return dy / (1 + abs(x)) ** 2


class Softplus(Formula):
    """y = log(1 + exp(x))."""

    def value(self, x: Array) -> Array:
        return softplus(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return sigmoid(x) * dy


class LogSigmoid(Formula):
    """y = log(sigmoid(x))."""

    def value(self, x: Array) -> Array:
        return -softplus(-x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return sigmoid(-x) * dy


class Silu(Formula):
    """y = x sigmoid(x), also called Swish."""

    def value(self, x: Array) -> Array:
        return x * sigmoid(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        gate = sigmoid(x)
        return gate * (1 + x * (1 - gate)) * dy


class Mish(Formula):
    """y = x tanh(log(1 + exp(x)))."""

    def value(self, x: Array) -> Array:
        return x * np.tanh(softplus(x))

    def gradients(self, dy: Array, x: Array) -> Array:
        gate = np.tanh(softplus(x))
        return (gate + x * (1 - gate * gate) * sigmoid(x)) * dy


@dataclass(frozen=True)
class HardSigmoid(Formula):
    """y = alpha * x + beta, kept between 0 and 1."""

    alpha: float = 1 / 6
    beta: float = 0.5

    def value(self, x: Array) -> Array:
        return np.clip(self.alpha * x + self.beta, 0, 1)

    def gradients(self, dy: Array, y: Array) -> Array:
        return np.where((y > 0) & (y < 1), self.alpha * dy, 0)


class HardSwish(Formula):
    """y = x times (x + 3) / 6, where that factor is kept between 0 and 1."""

    def value(self, x: Array) -> Array:
        return x * (np.clip(x + 3, 0, 6) * (1 / 6))

    def gradients(self, dy: Array, x: Array) -> Array:
        return np.where(x <= -3, 0, np.where(x >= 3, dy, (x * (1 / 3) + 0.5) * dy))


@dataclass(frozen=True)
class Gelu(Formula):
    """y = x Phi(x), where Phi is the standard normal distribution function.

    ``approximate`` takes Phi(x) = (1 + tanh(sqrt(2 / pi) (x + 0.044715 x^3))) / 2, as GPT-2 and LBANN do.
    """

    approximate: bool = False

    def value(self, x: Array) -> Array:
        return x * self.distribution(x)[0]

    def gradients(self, dy: Array, x: Array) -> Array:
        phi, density = self.distribution(x)
        return (phi + x * density) * dy

    def distribution(self, x: Array) -> tuple[Array, Array]:
        """Phi and its derivative."""
        if not self.approximate:
            return normal_cdf(x), normal_pdf(x)
        x = np.clip(x, -40, 40)  # both are constant out there, and the powers of x cannot overflow
        phi = sigmoid(sqrt(8 / pi) * x * (1 + 0.044715 * x * x))  # (1 + tanh(u)) / 2 = sigmoid(2 u)
        return phi, phi * (1 - phi) * sqrt(8 / pi) * (1 + 3 * 0.044715 * x * x)


class Output(NamedTuple):
    y: Array


def log_softmax(x: Array, axis: int | tuple[int, ...]) -> Array:
    shifted = x - x.max(axis=axis, keepdims=True)  # changes nothing, but keeps exp from overflowing
    # A maximum's term is 1. Kept out of the sum, it cannot round away the others.
    others = np.where(shifted == 0, 0, np.exp(shifted)).sum(axis=axis, keepdims=True)
    ties = (shifted == 0).sum(axis=axis, keepdims=True, dtype=x.dtype) - 1
    return shifted - np.log1p(others + ties)


@dataclass(frozen=True)
class OverClasses(CheckedOp):
    """An op along one dim of a sample. With ``axis=None``, over the whole sample, as in LBANN."""

    axis: int | None = 0

    backward_needs = ("y",)
    can_run_inplace = True

    def axes(self, ndim: int) -> tuple[int, ...]:
        return tuple(range(1, ndim)) if self.axis is None else (array_axis(self.axis, ndim),)

    def declare_axes(self, x: Shape) -> Signature:
        own = letters(len(x))
        return Signature(f"{own} -> {own}", whole="".join(own[axis] for axis in self.axes(len(x))))

    def output_shapes(self, x: Shape) -> tuple[Shape]:
        self.axes(len(x))
        return (x,)


@dataclass(frozen=True)
class Softmax(OverClasses):
    """y = exp(x) / sum(exp(x))."""

    @checked
    def forward(self, x: Array) -> tuple[Array, Output]:
        y = np.exp(log_softmax(x, self.axes(x.ndim)))
        return y, Output(y)

    def backward(self, saved: Output, dy: Array) -> tuple[Array]:
        return (saved.y * (dy - (saved.y * dy).sum(axis=self.axes(dy.ndim), keepdims=True)),)


@dataclass(frozen=True)
class LogSoftmax(OverClasses):
    """y = x - log(sum(exp(x)))."""

    @checked
    def forward(self, x: Array) -> tuple[Array, Output]:
        y = log_softmax(x, self.axes(x.ndim))
        return y, Output(y)

    def backward(self, saved: Output, dy: Array) -> tuple[Array]:
        require_shape("dy", dy.shape, saved.y.shape)
        return (dy - np.exp(saved.y) * dy.sum(axis=self.axes(dy.ndim), keepdims=True),)
