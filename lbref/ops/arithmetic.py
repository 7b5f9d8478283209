"""Entry-by-entry arithmetic on tensors of one shape."""

import functools
from dataclasses import dataclass

import numpy as np

from .base import Array, CheckedOp, Shape, require


class Entrywise(CheckedOp):
    """An op whose inputs and output share one shape, and whose entries do not interact."""

    can_run_inplace = True

    def output_shapes(self, *shapes: Shape) -> tuple[Shape]:
        require(len(set(shapes)) == 1, f"the inputs must have one shape, got {', '.join(map(str, shapes))}")
        return (shapes[0],)


@dataclass(frozen=True)
class Sum(Entrywise):
    """y = x0 + x1 + ..."""

    backward_needs = ()

    def forward(self, *x: Array) -> tuple[Array, int]:
        return functools.reduce(np.add, x, 0), len(x)  # type: ignore[arg-type]

    def backward(self, terms: int, dy: Array) -> tuple[Array, ...]:
        return (dy,) * terms


@dataclass(frozen=True)
class Multiply(Entrywise):
    """y = a * b."""

    backward_needs = ("a", "b")

    def forward(self, a: Array, b: Array) -> tuple[Array, tuple[Array, Array]]:
        return a * b, (a, b)

    def backward(self, factors: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
        a, b = factors
        return dy * b, dy * a


@dataclass(frozen=True)
class Scale(Entrywise):
    """y = constant * x."""

    constant: float

    backward_needs = ()

    def forward(self, x: Array) -> tuple[Array, None]:
        return float(self.constant) * x, None

    def backward(self, saved: None, dy: Array) -> tuple[Array]:
        return (float(self.constant) * dy,)
