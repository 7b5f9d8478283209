"""NumPy code as data. Given symbols in place of arrays, a formula computes nothing and returns its program.

    >>> x = Symbol.variable("x", np.float32)
    >>> np.exp(2 * x)
    exp(multiply(2.0, x))

A backend has code for each function's name, and so needs none for any formula.
"""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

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
        return cls("number", (), dtype, (float if dtype.kind == "f" else int)(dtype.type(value)))

    def known_as(self, label: Any) -> "Symbol":
        """A variable that holds this symbol's value. A program that lacks it computes that again."""
        return Symbol("variable", (self,), self.dtype, label)

    def astype(self, dtype: Any, copy: bool = True) -> "Symbol":
        return self if self.dtype == dtype else Symbol("astype", (self,), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *operands: Any, **keywords: Any) -> Any:
        if method != "__call__" or keywords:
            return NotImplemented
        return SPELLED_OUT.get(ufunc.__name__, functools.partial(apply, ufunc.__name__))(*operands)

    def __array_function__(self, function: Any, types: Any, operands: Any, keywords: Any) -> Any:
        return SPELLED_OUT.get(function.__name__, lambda *_, **__: NotImplemented)(*operands, **keywords)

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError("a symbol has no entries")

    def __bool__(self) -> bool:
        raise TypeError("a formula needs np.where in place of `if`")

    def __repr__(self) -> str:
        return (
            f"{self.name}({', '.join(map(repr, self.operands))})" if self.label is None else str(self.label)
        )


def common_dtype(*values: Any) -> np.dtype:
    """A formula computes in one dtype, but for the results of comparisons."""
    return np.result_type(*[value.dtype for value in values if isinstance(value, Symbol)])


def apply(name: str, *operands: Any) -> Symbol:
    dtype = common_dtype(*operands)
    if dtype == BOOL and not name.startswith(("bitwise", "invert")):
        raise TypeError(f"{name} needs a number, but has only the results of comparisons")
    return Symbol(name, tuple(Symbol.of(x, dtype) for x in operands), BOOL if name in COMPARISONS else dtype)


def _is(x: Any, number: float) -> bool:
    return not isinstance(x, Symbol) and np.array_equal(x, number)


def _not_equal(a: Any, b: Any) -> Symbol:
    was_bool = _is(b, 0) and a.name == "astype" and a.operands[0].dtype == BOOL
    return a.operands[0] if was_bool else apply("not_equal", a, b)


def _where(condition: Any, yes: Any, no: Any) -> Any:
    if not isinstance(condition, Symbol):
        return yes if condition else no
    # Between two numbers, the choice has the dtype of what was compared.
    compared = [symbol for symbol in in_order([condition]) if symbol.dtype != BOOL][-1:]
    dtype = common_dtype(*[x for x in (yes, no) if isinstance(x, Symbol)] or compared)
    return Symbol("where", (truth(condition), Symbol.of(yes, dtype), Symbol.of(no, dtype)), dtype)


def truth(x: Symbol) -> Symbol:
    return x if x.dtype == BOOL else x != 0


def _power(x: Any, exponent: Any) -> Any:
    """The usual exponents need no logarithm."""
    if isinstance(exponent, Symbol) or exponent not in (-2, -1, -0.5, 0, 0.5, 1, 2, 3, 4):
        return apply("power", x, exponent)
    if exponent == 0.5:
        return np.sqrt(x)
    if exponent == -0.5:
        return np.where(x == -np.inf, 0, 1 / np.sqrt(x + 0))  # C's pow gives that, and inf for -0
    product = functools.reduce(np.multiply, [x] * int(abs(exponent)) or [Symbol.of(1, x.dtype)])
    return 1 / product if exponent < 0 else product


def _divided(a: Any, b: Any) -> tuple[Any, Any, Any]:
    """C's quotient and remainder, and where Python's differ from them."""
    dtype = common_dtype(a, b)
    a, b = Symbol.of(a, dtype), Symbol.of(b, dtype)
    if dtype.kind == "f":
        rest: Any = apply("fmod", a, b)
        quotient = np.where(b == 0, a / b, np.rint((a - rest) / b))
    else:  # these two divisors could stop the process
        quotient = np.where((b == 0) | (b == -1), a * b, a / np.where((b == 0) | (b == -1), 1, b))
        rest = np.where(b == 0, 0, a - quotient * b)
    return quotient, rest, ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))


def _floor_divide(a: Any, b: Any) -> Any:
    quotient, _, differs = _divided(a, b)
    return np.where(differs, quotient - 1, quotient)


def _remainder(a: Any, b: Any) -> Any:
    _, rest, differs = _divided(a, b)
    return np.where(differs, rest + b, rest)


#: The functions that are written in terms of others.
SPELLED_OUT: dict[str, Callable[..., Any]] = {
    "where": _where,
    "not_equal": _not_equal,
    "multiply": lambda a, b: a if _is(b, 1) and a.dtype != BOOL else apply("multiply", a, b),
    "power": _power,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": lambda a, b: _divided(a, b)[1],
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


def in_order(results: Iterable[Symbol], stops: Callable[[Symbol], bool] = lambda _: False) -> list[Symbol]:
    """The results and all that they depend on, each once and after its operands."""
    done: dict[int, Symbol] = {}
    pending = [(symbol, False) for symbol in reversed(list(results))]
    while pending:
        symbol, ready = pending.pop()
        if ready or stops(symbol):
            done[id(symbol)] = symbol
        elif id(symbol) not in done:
            pending += [(symbol, True), *[(operand, False) for operand in reversed(symbol.operands)]]
    return list(done.values())


class Program(NamedTuple):
    """Straight-line code. The values are numbered: first the variables, and then the result of each step."""

    variables: tuple[Any, ...]  # their labels
    dtypes: tuple[np.dtype, ...]
    #: A function's name, its dtype and its operands. A "number" has its own text, since NaN equals nothing.
    steps: tuple[tuple[Any, ...], ...]
    results: tuple[int, ...]

    @classmethod
    def of(cls, results: Sequence[Symbol], unknown: Collection[Any] = ()) -> "Program":
        """What is written twice is computed once. The ``unknown`` variables are computed from the others."""

        def is_given(symbol: Symbol) -> bool:
            return symbol.name == "variable" and symbol.label not in unknown

        symbols = in_order(results, is_given)
        given = {symbol.label: symbol.dtype for symbol in symbols if is_given(symbol)}
        steps: dict[tuple[Any, ...], int] = {}
        places: dict[int, int] = {}
        for symbol in symbols:
            if is_given(symbol):
                places[id(symbol)] = list(given).index(symbol.label)
            elif symbol.name == "variable":
                places[id(symbol)] = places[id(symbol.operands[0])]
            else:
                operands: list[Any] = [places[id(x)] for x in symbol.operands] or [repr(symbol.label)]
                places[id(symbol)] = steps.setdefault(
                    (symbol.name, symbol.dtype, *operands), len(given) + len(steps)
                )
        return cls(tuple(given), tuple(given.values()), tuple(steps), tuple(places[id(y)] for y in results))

    @property
    def functions(self) -> set[str]:
        return {name for name, *_ in self.steps} - {"number", "astype"}

    def run(self, variables: Sequence[Any], emit: Callable[..., Any]) -> list[Any]:
        """The results, where ``emit(name, dtype, *operands)`` gives that of one step."""
        values = list(variables)
        for name, dtype, *operands in self.steps:
            own = (
                [(float if dtype.kind == "f" else int)(*operands)]
                if name == "number"
                else [values[i] for i in operands]
            )
            values.append(emit(name, dtype, *own))
        return [values[i] for i in self.results]
