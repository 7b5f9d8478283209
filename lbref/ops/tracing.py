"""NumPy code as data. Given symbols in place of arrays, a formula computes nothing and returns its program.

    >>> x = Symbol.variable("x", np.float32)
    >>> np.exp(2 * x)
    exp(multiply(2.0, x))

A backend has code for each function's name, and so needs none for any formula.
"""

import functools
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

BOOL = np.dtype(bool)
COMPARISONS = {"equal", "not_equal", "less", "less_equal", "greater", "greater_equal"}


class Symbol(NDArrayOperatorsMixin):
    """A NumPy function by ``name``, applied to other symbols. A "variable" or a "number" has a ``label``."""

    def __init__(self, name: str, operands: tuple["Symbol", ...], dtype: Any, label: Any = None) -> None:
        self.name, self.operands, self.dtype, self.label = name, operands, np.dtype(dtype), label

    @classmethod
    def variable(cls, label: Any, dtype: Any) -> "Symbol":
        return cls("variable", (), dtype, label)

    @classmethod
    def of(cls, value: Any, dtype: np.dtype) -> "Symbol":
        """A symbol or a number, converted."""
        if isinstance(value, Symbol):
            return value.astype(dtype)
        if np.ndim(value):
            raise TypeError("a formula may hold numbers, but no arrays")
        return cls("number", (), dtype, dtype.type(value).item())

    def astype(self, dtype: Any, copy: bool = True) -> "Symbol":
        return self if self.dtype == dtype else Symbol("astype", (self,), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        if method != "__call__" or keywords:
            return NotImplemented
        if ufunc.__name__ in SPELLED_OUT and (spelled := SPELLED_OUT[ufunc.__name__](*operands)) is not None:
            return spelled
        return apply(ufunc.__name__, *operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, keywords: Any) -> Any:
        return SPELLED_OUT.get(function.__name__, lambda *_: NotImplemented)(*operands, **keywords)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a symbol has no entries")

    def __bool__(self) -> bool:
        raise TypeError("a formula needs np.where in place of `if`")

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.operands))})" if self.operands else str(self.label)


def common_dtype(*values: Any) -> np.dtype:
    """A formula computes in one dtype, but for the results of comparisons."""
    return np.result_type(*[value.dtype for value in values if isinstance(value, Symbol)])


def apply(name: str, *operands: Any) -> Symbol:
    dtype = common_dtype(*operands)
    if dtype == BOOL and not name.startswith(("bitwise", "invert")):
        raise TypeError(f"{name} needs a number, but has only the results of comparisons")
    return Symbol(name, tuple(Symbol.of(x, dtype) for x in operands), BOOL if name in COMPARISONS else dtype)


def _where(condition: Any, yes: Any, no: Any) -> Any:
    if not isinstance(condition, Symbol):
        return yes if condition else no
    condition = condition if condition.dtype == BOOL else condition != 0
    dtype = common_dtype(yes, no, *leaves([condition])[:1])
    return Symbol("where", (condition, Symbol.of(yes, dtype), Symbol.of(no, dtype)), dtype)


def _power(x: Any, exponent: Any) -> Any:
    """The usual exponents need no logarithm."""
    if isinstance(exponent, Symbol) or exponent not in (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4):
        return None
    if exponent < 0:
        return 1 / _power(x, -exponent)
    if exponent < 1:
        return np.sqrt(x) if exponent else Symbol.of(1, x.dtype)
    return functools.reduce(np.multiply, [x] * int(exponent))


#: The functions that are written in terms of others.
SPELLED_OUT: dict[str, Callable[..., Any]] = {
    "where": _where,
    "power": _power,
    "square": lambda x: x * x,
    "clip": lambda x, low, high: np.minimum(np.maximum(x, low), high),
    "isnan": lambda x: x != x,
    "isfinite": lambda x: abs(x) < np.inf,
    "sign": lambda x: np.where(x > 0, 1, np.where(x < 0, -1, x)),
}


def primitive(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """Marks a function that NumPy lacks, and for which each backend has code of its own."""

    @functools.wraps(function)
    def traced(x: Any) -> Any:
        return apply(function.__name__, x) if isinstance(x, Symbol) else function(x)

    return traced


def in_order(results: Iterable[Symbol]) -> list[Symbol]:
    """The results and all that they depend on, each once and after its operands."""
    done: dict[int, Symbol] = {}
    pending = [(symbol, False) for symbol in reversed(list(results))]
    while pending:
        symbol, ready = pending.pop()
        if ready:
            done[id(symbol)] = symbol
        elif id(symbol) not in done:
            pending += [(symbol, True), *[(operand, False) for operand in reversed(symbol.operands)]]
    return list(done.values())


def leaves(results: Iterable[Symbol]) -> list[Symbol]:
    """The variables that the results depend on."""
    return [symbol for symbol in in_order(results) if symbol.name == "variable"]
