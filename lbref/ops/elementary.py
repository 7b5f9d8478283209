"""Roots, exponentials, logarithms, trigonometry and the error function, entry by entry."""

from math import pi, sqrt

import numpy as np

from .base import Array
from .formula import Formula
from .special import erf, erfinv


class Sqrt(Formula):
    """y = sqrt(x)."""

    def value(self, x: Array) -> Array:
        return np.sqrt(x)

    def gradients(self, dy: Array, y: Array) -> Array:
        return dy / (2 * y)


class Rsqrt(Formula):
    """y = 1 / sqrt(x)."""

    def value(self, x: Array) -> Array:
        return 1 / np.sqrt(x)

    def gradients(self, dy: Array, y: Array) -> Array:
        return -0.5 * dy * y * y * y


class Exp(Formula):
    """y = exp(x)."""

    def value(self, x: Array) -> Array:
        return np.exp(x)

    def gradients(self, dy: Array, y: Array) -> Array:
        return dy * y


class Expm1(Formula):
    """y = exp(x) - 1, accurate near 0."""

    def value(self, x: Array) -> Array:
        return np.expm1(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return dy * np.exp(x)


class Log(Formula):
    """y = log(x)."""

    def value(self, x: Array) -> Array:
        return np.log(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return dy / x


class Log1p(Formula):
    """y = log(1 + x), accurate near 0."""

    def value(self, x: Array) -> Array:
        return np.log1p(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return dy / (1 + x)


class Sin(Formula):
    """y = sin(x)."""

    def value(self, x: Array) -> Array:
        return np.sin(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return dy * np.cos(x)


class Cos(Formula):
    """y = cos(x)."""

    def value(self, x: Array) -> Array:
        return np.cos(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return -dy * np.sin(x)


class Tan(Formula):
    """y = tan(x)."""

    def value(self, x: Array) -> Array:
        return np.tan(x)

    def gradients(self, dy: Array, y: Array) -> Array:
        return dy * (1 + y * y)


class Asin(Formula):
    """y = asin(x)."""

    def value(self, x: Array) -> Array:
        return np.arcsin(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return dy / np.sqrt((1 - x) * (1 + x))


class Acos(Formula):
    """y = acos(x)."""

    def value(self, x: Array) -> Array:
        return np.arccos(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return -dy / np.sqrt((1 - x) * (1 + x))


class Atan(Formula):
    """y = atan(x)."""

    def value(self, x: Array) -> Array:
        return np.arctan(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return dy / (1 + x * x)


class Sinh(Formula):
    """y = sinh(x)."""

    def value(self, x: Array) -> Array:
        return np.sinh(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return dy * np.cosh(x)


class Cosh(Formula):
    """y = cosh(x)."""

    def value(self, x: Array) -> Array:
        return np.cosh(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return dy * np.sinh(x)


class Asinh(Formula):
    """y = asinh(x)."""

    def value(self, x: Array) -> Array:
        return np.arcsinh(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return dy / np.hypot(x, 1)


class Acosh(Formula):
    """y = acosh(x)."""

    def value(self, x: Array) -> Array:
        return np.arccosh(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return dy / (np.sqrt(x - 1) * np.sqrt(x + 1))


class Atanh(Formula):
    """y = atanh(x)."""

    def value(self, x: Array) -> Array:
        return np.arctanh(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return dy / ((1 - x) * (1 + x))


class Erf(Formula):
    """The error function: 2 / sqrt(pi) times the integral of exp(-t^2) from 0 to x."""

    def value(self, x: Array) -> Array:
        return erf(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return 2 / sqrt(pi) * np.exp(-x * x) * dy


class ErfInv(Formula):
    """The inverse of the error function."""

    def value(self, x: Array) -> Array:
        return erfinv(x)

    def gradients(self, dy: Array, y: Array) -> Array:
        return sqrt(pi) / 2 * np.exp(y * y) * dy
