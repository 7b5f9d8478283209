"""Hints for the mistakes of a derivation: a forgotten factor, a forgotten path, and a sum for a mean."""

from collections.abc import Callable, Iterable
from math import prod
from typing import Any

import numpy as np

from ...ops import Array, Shape
from ..kernels.tolerance import largest

#: How many of an entry's neighbours along each axis are looked at.
NEIGHBOURS = 8


def counts(shapes: Iterable[Shape]) -> list[int]:
    """How many terms a mean over some axes of these tensors may have."""
    found: set[int] = set()
    for shape in shapes:
        found |= {prod(shape[i:j]) for j in range(len(shape) + 1) for i in range(j)}
        found |= {prod(shape) // n for n in shape if n}
    return sorted(found - {0, 1})


def explained(
    factor: float, terms: Iterable[int], tolerance: float, values: dict[str, float] | None = None
) -> str:
    """The mistake that would make something ``factor`` times what it should be."""

    def near(value: float) -> bool:
        return abs(factor - value) <= tolerance * abs(value)

    if near(-1):
        return "wrong sign"
    for n in sorted(terms, key=lambda n: abs(abs(np.log(abs(factor))) - np.log(n))):
        if near(n) or near(1 / n):
            taken, meant = ("sum", "mean") if factor > 1 else ("mean", "sum")
            return f"sum against mean: the {taken} of {n} terms in place of their {meant}"
    for name, value in (values or {}).items():
        if value and near(1 / value):
            return f"forgotten factor of {name}"
    return "forgotten factor"


def held_constant(got: Array, expected: Array, x: Array, y: Array, dy: Array, name: str, close: Any) -> str:
    """For y of x's shape: the gradients that come of leaving out one of two uses of x."""
    if close(got + dy, expected):
        return f"forgotten path: it lacks dy itself, which a skip connection from {name} to y adds"
    if close(got * x, dy * y):
        return f"forgotten path: it takes y / {name} for a constant, but that depends on {name} too"
    return ""


def across_entries(
    name: str,
    x: Array,
    index: Shape,
    slope: Callable[[Shape], float],
    claimed: Array,
    values: dict[str, float],
    tolerance: float,
) -> str:
    """Compare one row of the Jacobian: how y[index] depends on the other entries of x, through a statistic.

    ``slope(j)`` is the true derivative by x[j], and ``claimed`` what backward gives for a dy of one 1.
    """
    if not claimed[index]:
        return ""
    own, terms = slope(index), counts([x.shape])
    for axis in reversed(range(x.ndim)):
        line = [(*index[:axis], j, *index[axis + 1 :]) for j in range(x.shape[axis]) if j != index[axis]]
        line = line[:NEIGHBOURS]
        true, got = np.array([slope(j) for j in line]), np.array([claimed[j] for j in line], float)
        if len(line) < 2 or largest(true) <= 1e-7 * abs(own):
            continue
        entry = f"y{list(index)}"
        if (
            own
            and (fit := _fit([np.r_[true, own]], np.r_[got, claimed[index]], tolerance))
            and abs(fit[0] - 1) > tolerance
        ):
            mistake = explained(fit[0], terms, tolerance, values)
            return f"{mistake}: all that comes back from {entry} is {fit[0]:.4g} times what it should be"
        factors = (
            {f"the other entries of {name} along axis {axis}": fit[0]}
            if (fit := _fit([true], got, tolerance))
            else {}
        )
        if not factors and len(line) > 3:  # a mean and a variance are two paths
            whole: Any = (*index[:axis], slice(None), *index[axis + 1 :])
            centred = np.array([x[j] for j in line]) - x[whole].mean()
            right, wrong = (_fit([np.ones(len(line)), centred], z, tolerance) for z in (true, got))
            if right and wrong and all(right):
                factors = {
                    f"the {what} of {name}": b / a for what, a, b in zip(("mean", "variance"), right, wrong)
                }
        for path, factor in factors.items():
            if abs(factor - 1) > 10 * tolerance:
                if abs(factor) < min(tolerance, 0.3 / x.shape[axis]):
                    return f"forgotten path: y depends on {path}, and backward passes nothing that way"
                mistake = explained(factor, terms, tolerance, values)
                return f"{mistake}: what backward passes to {path} is {factor:.4g} times what it should be"
    return ""


def _fit(columns: list[Array], target: Array, tolerance: float) -> list[float]:
    """The multiples of ``columns`` that add up to ``target``, if there are any."""
    if not (np.isfinite(columns).all() and np.isfinite(target).all()):
        return []
    weights = np.linalg.lstsq(np.transpose(columns), target)[0]
    return list(weights) if largest(weights @ columns - target) <= tolerance * largest(target) else []
