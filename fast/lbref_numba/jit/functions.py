"""NumPy's functions on float32 vectors, by name: all that a traced formula (``lbref.ops.tracing``) calls.

Each is right to a few units in the last place, for every argument. Results below 1e-38 may become 0.
"""

import math
import operator
from collections.abc import Callable, Sequence
from statistics import NormalDist
from typing import Any

import numpy as np
from llvmlite import ir

from lbref.ops.tracing import Program

from .cpu import LANES
from .values import INT, Vector, code
from .vectors import bounded_exp, exp, expm1, fitted, maximum, minimum, reinterpret, sigmoid, tanh, where


def log(x: Any) -> Any:
    """x = 2^n m with m near 1, and log(m) = 2 atanh(s) = 2 (s + s^3 / 3 + ...) for s = (m - 1) / (m + 1)."""
    subnormal = x < 2.0**-126
    bits = reinterpret(where(subnormal, x * 2.0**23, x), np.int32)
    n = (bits - 0x3F3504F3) >> 23  # those are the bits of sqrt(1 / 2)
    m = reinterpret(bits - (n << 23), np.float32)
    s = (m - 1) / (m + 1)
    series = 2 + s * s * (2 / 3 + s * s * (2 / 5 + s * s * (2 / 7 + s * s * (2 / 9))))
    y = Vector.of(where(subnormal, n - 23, n), np.float32) * math.log(2) + s * series
    return where(x > 0, where(x < np.inf, y, x), where(x == 0, -np.inf, np.nan))


def log1p(x: Any) -> Any:
    """The second term puts back what rounding 1 + x took away."""
    near = 1 + x
    return log(near) + where((near > 0) & (near < np.inf), (x - (near - 1)) / near, 0)


#: Beyond this, the normal distribution function is 0 or 1 in float32.
FAR = 14.0
# For x >= 0, 1 - Phi(x) = t pdf(x) P(t) with t = 4 / (4 + x), where P is nearly a polynomial.
_tail_series = fitted(
    lambda t: math.erfc((4 / t - 4) / math.sqrt(2)) / (2 * t * NormalDist().pdf(4 / t - 4)),
    4 / (4 + FAR),
    1,
    9,
)
_erf_series = fitted(lambda square: math.erf(math.sqrt(square)) / math.sqrt(square), 0, 1, 6)


def normal_pdf(x: Any) -> Any:
    return bounded_exp(maximum(-0.5 * x * x, -88.0)) * (1 / math.sqrt(2 * math.pi))


def _tail(x: Any) -> Any:
    t = 4 / (4 + abs(x))
    return t * normal_pdf(x) * _tail_series(t)


def normal_cdf(x: Any) -> Any:
    return where(x < 0, tail := _tail(x), 1 - tail)


def erf(x: Any) -> Any:
    far = 1 - 2 * _tail(x * math.sqrt(2))
    return where(abs(x) < 1, x * _erf_series(x * x), where(x < 0, -far, far))


def _erfinv_over_x(w: float) -> float:
    """A smooth function of w = -log(1 - x^2) near x = 0, and of sqrt(w) near x = 1."""
    x = math.sqrt(-math.expm1(-w))
    return NormalDist().inv_cdf((1 + x) / 2) / (math.sqrt(2) * x)


_erfinv_inside = fitted(_erfinv_over_x, 0, 5, 9)
_erfinv_outside = fitted(lambda root: _erfinv_over_x(root * root), math.sqrt(5), 4, 9)


def erfinv(x: Any) -> Any:
    w = -log((1 - x) * (1 + x))
    return x * where(w < 5, _erfinv_inside(w), where(w < np.inf, _erfinv_outside(w.sqrt()), w))


def from_libm(name: str) -> Callable[..., Any]:
    """The C library's function, called for one lane at a time."""

    def call(*vectors: Any) -> Any:
        module, lane = code().module, vectors[0].value.type.element
        callee = module.globals.get(name) or ir.Function(
            module, ir.FunctionType(lane, [lane] * len(vectors)), name
        )
        result = vectors[0].value
        for i in map(INT, range(LANES)):
            value = code().call(callee, [code().extract_element(v.value, i) for v in vectors])
            result = code().insert_element(result, value, i)
        return Vector(result)

    return call


def divide(a: Any, b: Any) -> Any:
    return a / b if a.dtype.kind == "f" else Vector(code().sdiv(a.value, b.value), a.dtype)


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{f.__name__: f for f in (exp, expm1, log, log1p, tanh, sigmoid, normal_pdf, normal_cdf, erf, erfinv)},
    **{f.__name__: f for f in (where, maximum, minimum, divide)},
    **{name: operator.methodcaller("apply", name) for name in ("sqrt", "floor", "ceil", "rint", "trunc")},
    **{name: from_libm(f"{name}f") for name in ("sin", "cos", "tan", "sinh", "cosh", "hypot", "fmod")},
    **{f"arc{name}": from_libm(f"a{name}f") for name in ("sin", "cos", "tan", "sinh", "cosh", "tanh")},
    "power": from_libm("powf"),
    "absolute": lambda x: abs(x) if x.dtype.kind == "f" else where(x < 0, -x, x),
    "negative": operator.neg,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
    "bitwise_and": operator.and_,
    "bitwise_or": operator.or_,
    "bitwise_xor": operator.xor,
    "invert": operator.invert,
}


def evaluate(program: Program, variables: Sequence[Any]) -> list[Any]:
    """Emit the code of ``program`` for these vectors, and return those of its results."""

    def emit(name: str, dtype: np.dtype, *operands: Any) -> Any:
        return Vector.of(operands[0], dtype) if name in ("number", "astype") else FUNCTIONS[name](*operands)

    return program.run(variables, emit)
