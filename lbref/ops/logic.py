"""Comparisons, logic and selection, entry by entry.

Truth is 1 or 0 in the dtype of the inputs, so it can be multiplied and summed. Anything but 0 counts as true.
A NaN is unequal to everything, and neither less nor greater.
"""

import numpy as np

from .base import Array
from .formula import Formula


class Equal(Formula):
    """1 where a == b, and 0 elsewhere."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return a == b


class NotEqual(Formula):
    """1 where a != b, and 0 elsewhere."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return a != b


class Less(Formula):
    """1 where a < b, and 0 elsewhere."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return a < b


class LessEqual(Formula):
    """1 where a <= b, and 0 elsewhere."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return a <= b


class Greater(Formula):
    """1 where a > b, and 0 elsewhere."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return a > b


class GreaterEqual(Formula):
    """1 where a >= b, and 0 elsewhere."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return a >= b


class IsNaN(Formula):
    """1 where x is NaN, and 0 elsewhere."""

    keeps_integers = True

    def value(self, x: Array) -> Array:
        return x != x


class LogicalNot(Formula):
    """1 where x is 0, and 0 elsewhere."""

    keeps_integers = True

    def value(self, x: Array) -> Array:
        return x == 0


class LogicalAnd(Formula):
    """1 where neither a nor b is 0, and 0 elsewhere."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return (a != 0) & (b != 0)


class LogicalOr(Formula):
    """1 where a or b is not 0, and 0 elsewhere."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return (a != 0) | (b != 0)


class LogicalXor(Formula):
    """1 where just one of a and b is 0, and 0 elsewhere."""

    keeps_integers = True

    def value(self, a: Array, b: Array) -> Array:
        return (a != 0) ^ (b != 0)


class Select(Formula):
    """a where the condition is not 0, and b elsewhere."""

    keeps_integers = True

    def value(self, condition: Array, a: Array, b: Array) -> Array:
        return np.where(condition != 0, a, b)

    def gradients(self, dy: Array, condition: Array) -> tuple[None, Array, Array]:
        return None, np.where(condition != 0, dy, 0), np.where(condition != 0, 0, dy)
