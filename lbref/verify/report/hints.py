"""Guesses at the mistake behind a failure: from the pattern of the errors, and from experiments."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ...ops import Array
from ..kernels.tolerance import largest
from . import calculus
from .checks import Check

OVERWRITE = "overwrite for accumulate"
#: Loose enough for float32, and too tight for a coincidence.
TIGHT = 3e-5


def close(a: Any, b: Any, tolerance: float = TIGHT) -> bool:
    return np.shape(a) == np.shape(b) and bool(np.all(np.abs(a - b) <= tolerance * largest(b)))


def pattern(check: Check, terms: Sequence[int] = (), tolerance: float = TIGHT) -> str:
    """What the wrong tensor has in common with the right one. A mean might have one of ``terms`` terms."""
    got, expected = check.got, check.expected
    if got is None or expected is None or got.dtype.kind != "f":
        return ""
    if np.any(~np.isfinite(got) & np.isfinite(expected)):
        return "NaN or infinity: an entry was never written, padding was read, or something overflowed"
    if not got.any():
        return "all zeros: it is never computed"
    return (
        rescaled(got, expected, terms, tolerance)
        or _rearranged(got, expected, tolerance)
        or _region(np.abs(got - expected) > check.limits)
    )


def rescaled(got: Array, expected: Array, terms: Sequence[int], tolerance: float = TIGHT) -> str:
    if close(-got, expected, tolerance):
        return "wrong sign"
    factor = np.vdot(got, expected) / (np.vdot(expected, expected) or np.inf)
    if not factor or abs(factor - 1) < tolerance / 3 or not close(got / factor, expected, tolerance):
        return ""
    mistake = calculus.explained(factor, terms, tolerance)
    if got.size < 2 and not mistake.startswith("sum"):
        return ""  # any two numbers have a ratio
    whole = round(1 / factor)
    fraction = f" = 1/{whole}" if whole > 1 and abs(whole * factor - 1) < tolerance / 3 else ""
    digits = 6 if tolerance == TIGHT else 3
    return f"constant factor: it is {factor:.{digits}g}{fraction} times what it should be ({mistake}?)"


def _rearranged(got: Array, expected: Array, tolerance: float) -> str:
    if close(got, expected, tolerance):
        return ""  # nothing is out of place, and any symmetry would match
    for hint, other in _rearrangements(got):
        if close(other, expected, tolerance):
            return hint
    return ""


def _rearrangements(x: Array) -> Iterator[tuple[str, Array]]:
    if x.ndim > 2:
        yield "flipped kernel: it is right but for being mirrored along its spatial axes", _mirrored(x)
    for a, b in itertools.combinations(range(x.ndim), 2):
        yield f"transposed: axes {a} and {b} are swapped", x.swapaxes(a, b).reshape(x.shape)
    if x.ndim == 2:
        yield "transposed: it is stored column by column", x.reshape(x.shape[::-1]).T
    for axis in range(x.ndim):
        yield f"reversed along axis {axis}", np.flip(x, axis)
    for order in _gate_orders(len(x) if x.ndim else 0):
        yield f"gate order: its blocks of rows are right if taken in the order {order}", _regated(x, order)


def _mirrored(x: Array) -> Array:
    return np.flip(x, tuple(range(2, x.ndim)))


def _gate_orders(rows: int) -> Iterator[tuple[int, ...]]:
    for gates in 3, 4:
        if rows and rows % gates == 0:
            yield from itertools.islice(itertools.permutations(range(gates)), 1, None)


def _regated(x: Array, order: tuple[int, ...]) -> Array:
    return x.reshape(len(order), -1)[list(order)].reshape(x.shape)


def _region(wrong: Array) -> str:
    """Where the wrong entries lie, if they keep to one part of the tensor."""
    if wrong.sum() == 1 < wrong.size:
        return "only one entry is wrong"
    if wrong.sum() < 2:
        return ""
    for depth in 1, 2:
        inner = wrong[(slice(None), slice(None), *[slice(depth, -depth)] * (wrong.ndim - 2))[: wrong.ndim]]
        if wrong.ndim > 2 and inner.size and not inner.any():
            return "borders only: the interior is right, so look at the padding and the ends of loops"
    for axis, size in enumerate(wrong.shape):
        hit = np.flatnonzero(np.moveaxis(wrong, axis, 0).reshape(size, -1).any(axis=1))
        if 2 * (hit[-1] + 1 - hit[0]) <= size:
            return f"only {hit[0]}:{hit[-1] + 1} of the {size} along axis {axis} is wrong"
    return ""


def misread_input(
    check: Check,
    names: Sequence[str],
    inputs: Sequence[Any],
    rerun: Callable[[list[Any]], Any],
    tolerance: float,
) -> str:
    """Rearrange the inputs in the usual wrong ways. If ``rerun`` then gives the right tensor, that was it."""
    if check.expected is None or close(check.got, check.expected, tolerance):
        return ""
    for hint, changed in _misreadings(names, inputs):
        try:
            if close(rerun([changed.get(i, x) for i, x in enumerate(inputs)]), check.expected, tolerance):
                return hint
        except Exception:  # code that is known to be wrong owes nothing on inputs made up here
            continue
    return ""


def _misreadings(names: Sequence[str], inputs: Sequence[Any]) -> Iterator[tuple[str, dict[int, Array]]]:
    real = {i: x for i, x in enumerate(inputs) if i and x is not None and x.dtype.kind == "f" and x.ndim}
    for i, x in real.items():
        if x.ndim > 2:
            yield f"flipped kernel: the result is right if {names[i]} is mirrored first", {i: _mirrored(x)}
        if x.ndim > 1 and x.shape[0] == x.shape[1]:
            yield f"transposed: the result is right if {names[i]} is transposed first", {i: x.swapaxes(0, 1)}
    for rows in {len(x) for x in real.values() if x.ndim == 2}:
        for order in _gate_orders(rows):
            changed = {i: _regated(x, order) for i, x in real.items() if len(x) == rows}
            yield f"gate order: the result is right if the weights' blocks come in the order {order}", changed


def lost_terms(got: float, terms: Array) -> str:
    """``terms`` holds each output's share of a gradient entry. Was only one, or one sample's, kept?"""
    groups = {"output": terms.ravel()}
    if terms.ndim > 1:
        groups["sample"] = terms.reshape(len(terms), -1).sum(axis=1)
    for what, shares in groups.items():
        shares = shares[np.abs(shares) > 1e-6 * largest(shares)]
        if len(shares) > 1 and (close(got, shares[0]) or close(got, shares[-1])):
            return (
                f"{OVERWRITE}: it holds one {what}'s share, not the sum of {len(shares)}; = in place of +=?"
            )
    return ""
