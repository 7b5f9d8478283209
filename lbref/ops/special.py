"""The functions of one number that formulas need and NumPy lacks. SciPy is slow to import, so that waits."""

from math import pi, sqrt

import numpy as np

from .base import Array
from .tracing import primitive


@primitive
def sigmoid(x: Array) -> Array:
    """1 / (1 + exp(-x)), written so that exp never overflows."""
    small = np.exp(-np.abs(x))
    return np.where(x >= 0, 1, small) / (1 + small)


def softplus(x: Array) -> Array:
    """log(1 + exp(x)), written so that exp never overflows."""
    return np.maximum(x, 0) + np.log1p(np.exp(-abs(x)))


@primitive
def normal_pdf(x: Array) -> Array:
    return np.exp(-x * x / 2) / sqrt(2 * pi)


@primitive
def normal_cdf(x: Array) -> Array:
    from scipy import special

    return special.ndtr(x)


@primitive
def erf(x: Array) -> Array:
    from scipy import special

    return special.erf(x)


@primitive
def erfinv(x: Array) -> Array:
    from scipy import special

    return special.erfinv(x)
