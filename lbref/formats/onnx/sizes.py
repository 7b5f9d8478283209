"""Sizes that are unknown when a model is read: the batch size, free lengths, and what follows from them.

Exporters compute shapes in the graph, as in ``x.view(x.size(0) * heads, -1, width)``. Such a ``Size`` is a
polynomial with integer coefficients. What is no polynomial, such as ``t // 2``, becomes a new unknown.
"""

import hashlib
import operator
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from math import inf, prod
from typing import Any

import numpy as np

FIX_DIMS = "give input_dims= to fix the free axes"
#: Each product of unknowns, as their sorted names, with its coefficient.
Terms = Mapping[tuple[str, ...], int]


@dataclass(frozen=True)
class Size:
    terms: frozenset[tuple[tuple[str, ...], int]]
    #: Whether the graph holds it as a floating-point number, so that dividing it does not round.
    real: bool = field(default=False, compare=False)

    def __add__(self, other: Any) -> Any:
        total = Counter(terms(self))
        total.update(terms(other))
        return polynomial(total)

    def __mul__(self, other: Any) -> Any:
        total = Counter[tuple[str, ...]]()
        for names, factor in self.terms:
            total.update({tuple(sorted(names + more)): factor * n for more, n in terms(other).items()})
        huge = len(total) > 64 or any(len(names) > 16 for names in total)
        return unknown("Mul", self, other) if huge else polynomial(total)

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Any:
        return self * -1

    def __sub__(self, other: Any) -> Any:
        return self + -other

    def __rsub__(self, other: Any) -> Any:
        return -self + other

    def __repr__(self) -> str:
        return " + ".join(
            "*".join([str(n)] * (n != 1 or not names) + list(names)) for names, n in sorted(self.terms)[::-1]
        )


def terms(size: Any) -> Terms:
    return dict(size.terms) if isinstance(size, Size) else {(): int(size)} if size else {}


def polynomial(given: Terms) -> Any:
    """A ``Size``, or an integer if no unknown is left."""
    kept = {names: n for names, n in given.items() if n}
    return Size(frozenset(kept.items())) if any(kept) else kept.get((), 0)


def symbol(name: str) -> Size:
    return polynomial({(name,): 1})


BATCH = symbol("batch")


def unknown(function: str, *arguments: Any, whole: bool = True) -> Size:
    """The same function of the same arguments is the same unknown. A "~" marks one that may be a fraction."""
    text = ", ".join(map(str, arguments))
    if len(text) > 60:
        text = "batch, " * any(map(has_batch, arguments)) + hashlib.sha256(text.encode()).hexdigest()[:12]
    return symbol(f"{'' if whole else '~'}{function}({text})")


def unknowns(*sizes: Any) -> list[str]:
    """Their names, each once."""
    found = (
        name for size in sizes if isinstance(size, Size) for names, _ in sorted(size.terms) for name in names
    )
    return list(dict.fromkeys(found))


def has_batch(size: Any) -> bool:
    return any("batch" in name for name in unknowns(size))


def free(sizes: Iterable[Any]) -> list[Size]:
    return [size for size in sizes if isinstance(size, Size)]


def substituted(size: Any, values: Mapping[str, Any]) -> Any:
    return sum(
        n * prod(values.get(name) or symbol(name) for name in names) for names, n in terms(size).items()
    )


def quotient(a: Any, b: Any) -> Any:
    """a / b by long division, or None if that leaves a remainder."""

    def leading(size: Any) -> tuple[tuple[str, ...], int]:
        return max(terms(size).items(), key=lambda term: (len(term[0]), term[0]))

    if not b:
        return None
    (divisor, factor), result = leading(b), 0
    while a:
        names, n = leading(a)
        if n % factor or Counter(divisor) - Counter(names):
            return None
        term = polynomial({tuple(sorted((Counter(names) - Counter(divisor)).elements())): n // factor})
        a, result = a - term * b, result + term
    return result


def least(size: Any) -> float:
    """A lower bound, given that no input has an empty axis."""
    rising = all(n > 0 for names, n in terms(size).items() if names)
    return sum(terms(size).values()) if rising and "(" not in repr(size) else -inf


class Pinned(NotImplementedError):
    """The graph runs only if the unknown ``name`` has one ``value``, as when tracing has fixed a length."""

    name, value = "", 0


def agreed(a: Any, b: Any) -> Any:
    """The one size of two axes that must be equal. Two free ones are compared when the model runs."""
    if a == b or isinstance(a, Size) == isinstance(b, Size):
        if not free([a]) and a != b:
            raise ValueError(f"an axis of size {a} does not fit one of size {b}")
        return a
    error, rest = Pinned(f"it needs {a} to be {b}: {FIX_DIMS}"), dict(terms(a - b))
    constant, ((names, n), *others) = rest.pop((), 0), rest.items()
    if len(names) == 1 and not others and not constant % n:
        error.name, error.value = names[0], -constant // n
    raise error


RING = {"Add": operator.add, "Sub": operator.sub, "Mul": operator.mul, "Neg": operator.neg}
COMPARISONS = {
    "Equal": operator.eq,
    "Less": operator.lt,
    "LessOrEqual": operator.le,
    "Greater": operator.gt,
    "GreaterOrEqual": operator.ge,
}


def computed(name: str, *operands: Any) -> Any:
    """One of ONNX's entrywise operators on numbers and sizes."""
    real = any(x.real if isinstance(x, Size) else isinstance(x, np.floating) for x in operands)
    y = (
        _exactly(name, [x if isinstance(x, Size) else int(x) for x in operands])
        if all(map(is_whole, operands))
        else None
    )
    if y is None:
        y = unknown(name, *operands, whole=not real or name in ("Floor", "Ceil", *COMPARISONS))
    if isinstance(y, Size):
        return replace(y, real=real)
    return (np.bool_ if name in COMPARISONS else np.float32 if real else np.int64)(y)


def is_whole(x: Any) -> bool:
    return not any(name[0] == "~" for name in unknowns(x)) if isinstance(x, Size) else float(x).is_integer()


def _exactly(name: str, operands: list[Any]) -> Any:
    if name in RING:
        return RING[name](*operands)  # type: ignore[operator]
    if name in ("Floor", "Ceil"):
        return operands[0]
    if len(operands) != 2:
        return None
    a, b = operands
    if name == "Equal" and -1 in operands:  # exporters look for a -1 among sizes, and no size is negative
        return False
    if name in ("Div", "Mod"):
        return quotient(a, b) if name == "Div" or quotient(a, b) is None else 0
    # The signs that a - b can have.
    signs = {1} if least(a - b) > 0 else {-1} if least(b - a) > 0 else {-1, 0, 1}
    signs -= {sign for sign, other in ((-1, a - b), (1, b - a)) if least(other) >= 0}
    if name in ("Max", "Min") and not signs >= {-1, 1}:
        return a if (name == "Max") == (1 in signs) else b
    verdicts = {COMPARISONS[name](sign, 0) for sign in signs} if name in COMPARISONS else ()
    return next(iter(verdicts)) if len(verdicts) == 1 else None
