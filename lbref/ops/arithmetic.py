"""Entry-by-entry arithmetic."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from .axes import Signature, letters
from .base import Array, Shape, require
from .formula import Entrywise, Formula


class Sum(Formula):
    """y = x0 + x1 + ..., for inputs of one shape."""

    keeps_integers = True

    def value(self, *x: Array) -> Array:
        return functools.reduce(np.add, x)

    def gradients(self, dy: Array) -> Array:
        return dy

    def declare_axes(self, *shapes: Any) -> Signature:
        own = letters(len(shapes[0]))
        return Signature(f"{', '.join([own] * len(shapes))} -> {own}", offsets=(own[:1], (0,) * len(shapes)))

    output_shapes = Entrywise.output_shapes


class Add(Formula):
    """y = a + b."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return a + b

    def gradients(self, dy: Array) -> Array:
        return dy


class Subtract(Formula):
    """y = a - b."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return a - b

    def gradients(self, dy: Array) -> tuple[Array, Array]:
        return dy, -dy


class Multiply(Formula):
    """y = a * b."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return a * b

    def gradients(self, dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
        return dy * b, dy * a


class Divide(Formula):
    """y = a / b."""

    def value(self, a: Array, b: Array) -> Array:
        return a / b

    def gradients(self, dy: Array, b: Array, y: Array) -> tuple[Array, Array]:
        return dy / b, -dy / b * y


class SafeDivide(Formula):
    """y = a / b where that is finite, and 0 elsewhere."""

    def value(self, a: Array, b: Array) -> Array:
        return np.where(np.isfinite(a / b), a / b, 0)

    def gradients(self, dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
        finite = np.isfinite(a / b)
        return np.where(finite, dy / b, 0), np.where(finite, -dy / b * (a / b), 0)


class FloorDivide(Formula):
    """y = a // b: the quotient, rounded down. Between integers, dividing by 0 gives 0."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return np.floor_divide(a, b)


class Mod(Formula):
    """y = a % b: the remainder that has the sign of b, as in Python."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return np.remainder(a, b)

    def gradients(self, dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
        return dy, -dy * np.floor_divide(a, b)


class Fmod(Formula):
    """The remainder of a / b that has the sign of a, as in C."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return np.fmod(a, b)

    def gradients(self, dy: Array, a: Array, b: Array, y: Array) -> tuple[Array, Array]:
        return dy, -dy * np.rint((a - y) / b)


class Pow(Formula):
    """y = a ** b."""

    def value(self, a: Array, b: Array) -> Array:
        return a**b

    def gradients(self, dy: Array, a: Array, b: Array, y: Array) -> tuple[Array, Array]:
        # a ** 0 is 1 for every a, and 0 ** b is 0 for every positive b.
        da = np.where(b == 0, 0, dy * b * a ** (b - 1))
        return da, np.where((a == 0) & (b >= 0), 0, dy * y * np.log(a))


class Maximum(Formula):
    """The larger of a and b. In a tie, each gets half of the gradient."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return np.maximum(a, b)

    def gradients(self, dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
        share = np.where(a == b, dy / 2, dy)
        return np.where(a < b, 0, share), np.where(a > b, 0, share)


class Minimum(Formula):
    """The smaller of a and b. In a tie, each gets half of the gradient."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return np.minimum(a, b)

    def gradients(self, dy: Array, a: Array, b: Array) -> tuple[Array, Array]:
        share = np.where(a == b, dy / 2, dy)
        return np.where(a > b, 0, share), np.where(a < b, 0, share)


@dataclass(frozen=True)
class Scale(Formula):
    """y = constant * x."""

    constant: float

    def value(self, x: Array) -> Array:
        return float(self.constant) * x

    def gradients(self, dy: Array) -> Array:
        return float(self.constant) * dy


class Negative(Formula):
    """y = -x."""

    keeps_integers = True

    def value(self, x: Array) -> Array:
        return -x

    def gradients(self, dy: Array) -> Array:
        return -dy


class Abs(Formula):
    """y = abs(x). The gradient at 0 is 0."""

    keeps_integers = True

    def value(self, x: Array) -> Array:
        return abs(x)

    def gradients(self, dy: Array, x: Array) -> Array:
        return dy * np.sign(x)


class Square(Formula):
    """y = x * x."""

    keeps_integers = True

    def value(self, x: Array) -> Array:
        return x * x

    def gradients(self, dy: Array, x: Array) -> Array:
        return 2 * x * dy


class Reciprocal(Formula):
    """y = 1 / x."""

    def value(self, x: Array) -> Array:
        return 1 / x

    def gradients(self, dy: Array, y: Array) -> Array:
        return -dy * y * y


@dataclass(frozen=True)
class Clamp(Formula):
    """x, kept between ``min`` and ``max``, of which either may be None. The gradient at a bound is 0."""

    min: float | None = None
    max: float | None = None

    def value(self, x: Array) -> Array:
        x = x if self.min is None else np.maximum(x, self.min)
        return x if self.max is None else np.minimum(x, self.max)

    def gradients(self, dy: Array, y: Array) -> Array:
        dy = dy if self.min is None else np.where(y > self.min, dy, 0)
        return dy if self.max is None else np.where(y < self.max, dy, 0)

    @property
    def keeps_integers(self) -> bool:  # type: ignore[override]
        return all(isinstance(bound, int | None) for bound in (self.min, self.max))

    def output_shapes(self, *shapes: Shape) -> tuple[Shape]:
        bounds = [bound for bound in (self.min, self.max) if bound is not None]
        require(bounds, "give min, max or both")
        require(bounds[0] <= bounds[-1], f"min must be at most max, got {self.min} and {self.max}")
        return super().output_shapes(*shapes)


class Sign(Formula):
    """-1, 0 or 1, as x is negative, 0 or positive."""

    keeps_integers = True

    def value(self, x: Array) -> Array:
        return np.sign(x)


class Floor(Formula):
    """x, rounded down."""

    def value(self, x: Array) -> Array:
        return np.floor(x)


class Ceil(Formula):
    """x, rounded up."""

    def value(self, x: Array) -> Array:
        return np.ceil(x)


@dataclass(frozen=True)
class Round(Formula):
    """The nearest whole number. Halves go to the even one, or with ``half_away`` away from 0, as in LBANN."""

    half_away: bool = False

    def value(self, x: Array) -> Array:
        if not self.half_away:
            return np.rint(x)
        whole = np.trunc(x)
        return np.where(abs(x - whole) >= 0.5, whole + np.sign(x), whole)
