"""The operations on vectors of ``LANES`` entries. Loops and routines both use them.

    for c in range(0, channels, LANES):
        left = channels - c
        store(y, (row, c), 2 * load(x, (row, c), left) + 1, left)

Vectors take ``+ - * /``, comparisons, ``& | ^ ~ << >>``, ``abs``, ``np.sqrt``, ``np.rint`` and ``np.log``,
and a scalar operand fills all lanes. A loop written with them keeps its sums in registers, and needs no
second body for the last few channels. No arithmetic here turns a NaN into a number.

An ``@operation`` is Python that runs while the code is compiled, on the objects of ``values.py``.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from .cpu import LANES as LANES
from .cpu import MASKS as MASKS
from .cpu import VNNI
from .memory import View
from .numba_internals import operation as operation
from .values import INT, Number, Scalar, Vector, code, intrinsic, llvm_type, on_stack


@operation
def vector(value: Any, dtype: Any) -> Any:
    """``vector(0, np.float32)``: a scalar in every lane, or a vector converted lane by lane."""
    return Vector.of(value, dtype)


@operation
def reinterpret(value: Any, dtype: Any) -> Any:
    """The same bits as another dtype of the same width."""
    return Vector(code().bitcast(value.value, ir.VectorType(llvm_type(np.dtype(dtype)), LANES)), dtype)


@operation
def iota() -> Any:
    """0, 1, 2, ... as int32."""
    return Vector(ir.VectorType(INT, LANES)(list(range(LANES))), np.int32)


@operation
def where(condition: Any, yes: Any, no: Any) -> Any:
    """Of the dtype of the first vector among the choices, or else float32."""
    dtype = next((choice.dtype for choice in (yes, no) if isinstance(choice, Vector)), np.float32)
    return Vector.of(no, dtype).unless(condition, yes)


@operation
def maximum(a: Any, b: Any) -> Any:
    return where((a < b) | (b != b) if isinstance(b, Number) else a < b, b, a)


@operation
def minimum(a: Any, b: Any) -> Any:
    return where((a > b) | (b != b) if isinstance(b, Number) else a > b, b, a)


@operation
def total(value: Any) -> Any:
    """The sum of the lanes."""
    return value.across().first()


@operation
def highest(value: Any) -> Any:
    """The maximum of the lanes."""
    return value.across(maximum).first()


@operation
def load(array: Any, index: Any, count: Any) -> Any:
    """The next ``min(count, LANES)`` entries in memory from ``array[index]``, then zeros. ``count >= 0``.

    A tuple gives a tuple, a 0-d array fills all lanes, None and scalars pass through. Indices do not wrap.
    """
    if isinstance(array, tuple):
        return tuple(load(item, index, count) for item in array)
    if not isinstance(array, View):
        return array
    return array.at(index).load(count) if array.shape else array.data.broadcast()


@operation
def store(array: Any, index: Any, value: Any, count: Any) -> None:
    """The inverse of ``load``. It converts ``value`` to the array's dtype, and skips an array that is None.

    A tuple of arrays takes a value for each, or one for all.
    """
    put(array, index, value, count, None)


@operation
def put(array: Any, index: Any, value: Any, count: Any, adding: Any) -> None:
    """``store``, but onto what the array holds if ``adding``, which may be a tuple too."""
    if isinstance(array, tuple):
        for i, item in enumerate(array):
            own, adds = (each[i] if isinstance(each, tuple) else each for each in (value, adding))
            put(item, index, own, count, adds)
    elif isinstance(array, View):
        target = array.at(index)
        value = Vector.of(value, target.stored)
        if adding is not None:
            code().store(value.value, result := on_stack(value.value.type))
            with code().if_then(Scalar.of(adding, bool).value):
                code().store((value + target.load(count)).value, result)
            value = Vector(code().load(result), value.dtype)
        target.store(value, count)


@operation
def entries(arrays: Any, index: Any) -> Any:
    """One scalar from each of a tuple of arrays."""
    return tuple(array[index] for array in arrays)


@operation
def as_vectors(arrays: Any) -> Any:
    """A named tuple of aligned, contiguous arrays, with each ``LANES`` entries of the last axis as one."""

    def view(array: View) -> View:
        (*shape, size), strides = array.shape, array.strides[:-1]
        stride = Scalar.of(array.data.dtype.itemsize * LANES, np.int64)
        return View(array.data, (*shape, size // LANES), (*strides, stride), True, of_vectors=True)

    return type(arrays)(*map(view, arrays))


@operation
def add_dot_products(total: Any, a: Any, b: Any) -> Any:
    """total + a . b in each int32 lane: of 4 bytes (unsigned in ``a``) with VNNI, or else 2 int16."""
    if VNNI:
        words = [operand.value for operand in (total, a, b)]
        return Vector(intrinsic(f"x86.avx512.vpdpbusd.{32 * LANES}", total.value.type, *words), np.int32)
    halves = [code().bitcast(operand.value, ir.VectorType(ir.IntType(16), 2 * LANES)) for operand in (a, b)]
    products = Vector(code().mul(*[code().sext(v, ir.VectorType(INT, 2 * LANES)) for v in halves]), np.int32)
    even, odd = (products.mix(products, range(first, 2 * LANES, 2)) for first in (0, 1))
    return total + (even + odd)  # on x86, LLVM makes one instruction of the products and their sum


def fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> Callable[[Any], Any]:
    """The polynomial that meets ``function`` at the Chebyshev points between ``low`` and ``high``."""

    @functools.cache
    def coefficients() -> list[float]:
        half = (high - low) / 2
        fit = np.polynomial.Chebyshev.interpolate(
            lambda t: np.vectorize(function)(t + low + half), degree, [-half, half]
        )
        return fit.convert(kind=np.polynomial.Polynomial).coef[::-1].tolist()

    def polynomial(x: Any) -> Any:
        t = x - (low + high) / 2
        return functools.reduce(lambda total, coefficient: total * t + coefficient, coefficients())

    return polynomial


def _remainder(x: Any, n: Any) -> Any:
    """x - n log 2, with log 2 in two parts so that the first product is exact."""
    return x - n * 0.693359375 + n * 2.1219444005469057e-4


def _split_exp(x: Any) -> Any:
    """(n, m) with exp(x) = 2^n (1 + m): x = n log 2 + r, and m is the Taylor series of exp(r) - 1."""
    n = (x * 1.4426950408889634).rint()
    r = _remainder(x, n)
    square = r * r  # with the terms in pairs, fewer operations wait for each other
    series = 1 / 2 + r * (1 / 6) + square * (1 / 24 + r * (1 / 120) + square * (1 / 720 + r * (1 / 5040)))
    return n, r + square * series


def _power_of_two(n: Any) -> Any:
    """2^n for n from -126 to 127, and 0 for -127. Adding 2^23 leaves an integer in a float's low bits."""
    return reinterpret(reinterpret(n + (2.0**23 + 127), np.int32) << 23, np.float32)


@operation
def exp(x: Any) -> Any:
    """Within 2 units in the last place. It gives 0 below -87.6."""
    n, m = _split_exp(minimum(maximum(x, -88.0), 89.0))
    return _power_of_two(minimum(n, 127)) * where(n > 127, 2 * m + 2, m + 1)  # float32 has no 2^128


@operation
def expm1(x: Any) -> Any:
    """exp(x) - 1, accurate near 0."""
    n, m = _split_exp(minimum(maximum(x, -88.0), 89.0))
    power = _power_of_two(minimum(n, 127))
    return power * where(n > 127, 2 * m + 1, m) + (power - 1)


_exp_series = fitted(lambda r: math.expm1(r) / r, -math.log(2) / 2, math.log(2) / 2, 5)


def bounded_exp(x: Any) -> Any:
    """``exp`` in half the instructions, for x from -88 to 89. It overflows a little early, at 88.4."""
    biased = x * 1.4426950408889634 + (2.0**23 + 127)  # rounded to n, which is then in the low bits
    r = _remainder(x, biased - (2.0**23 + 127))
    return reinterpret(reinterpret(biased, np.int32) << 23, np.float32) * (1 + r * _exp_series(r))


@operation
def sigmoid(x: Any) -> Any:
    return 1 / (1 + bounded_exp(-maximum(minimum(x, 88.0), -89.0)))


@operation
def tanh(x: Any) -> Any:
    grown = expm1(minimum(2 * x, 40.0))
    return grown / (grown + 2)
