"""Recognizing a function that a file spells out, among the layers that have been read so far.

A pattern is a name, which stands for any layer but for the same one throughout; a number; a list of
alternatives; or a tuple of a layer's class and the patterns of its parents.
"""

from collections.abc import Iterator, Sequence
from math import isclose, pi, sqrt
from typing import Any

from ... import layers
from ...layers import Add, Divide, Erf, Layer, Multiply, Pow, Reduction, Sqrt, Subtract, Tanh

Found = dict[str, Any]


def match(pattern: Any, layer: Layer) -> Found | None:
    """The layer that each name stands for, if ``layer`` fits. A name in front of a tuple names that layer."""
    return next(_matches(pattern, layer, {}), None)


def _matches(pattern: Any, layer: Layer, found: Found) -> Iterator[Found]:
    match pattern:
        case str() if found.get(pattern, layer) is layer:
            yield found | {pattern: layer}
        case int() | float() if is_number(layer, pattern):
            yield found
        case list():
            for alternative in pattern:
                yield from _matches(alternative, layer, found)
        case (str() as name, *rest):
            yield from _all([name, tuple(rest)], [layer, layer], found)
        case (kind, *parents) if type(layer) is kind:
            yield from _all(parents, layer.parents, found)
            if kind in (Add, Multiply):
                yield from _all(parents, layer.parents[::-1], found)


def _all(patterns: Sequence[Any], given: Sequence[Layer], found: Found) -> Iterator[Found]:
    if not patterns:
        yield found
        return
    for more in _matches(patterns[0], given[0], found):
        yield from _all(patterns[1:], given[1:], more)


def number_in(layer: Layer) -> float | None:
    return layer.value if isinstance(layer, layers.Constant) and not layer.dims else None


def is_number(layer: Layer, value: float) -> bool:
    """As far as float32 can tell."""
    return (own := number_in(layer)) is not None and isclose(own, value, rel_tol=2e-7)


def _halved_product(factor: Any) -> list[Any]:
    """x * factor / 2, in any order."""
    return [
        (Multiply, (Multiply, a, b), c)
        for a, b, c in (("x", factor, 0.5), ("x", 0.5, factor), (factor, 0.5, "x"))
    ]


def _deviation(x: Any) -> Any:
    return Sqrt, (Add, ("variance", Reduction, [(Pow, x, 2), (Multiply, x, x)]), "epsilon")


CUBE = [(Pow, "x", 3), (Multiply, "x", (Multiply, "x", "x"))]
CENTRED = Subtract, "x", ("mean", Reduction, "x")
ACTIVATIONS = [
    ((Multiply, "x", (layers.Sigmoid, "x")), layers.Silu),
    (_halved_product((Add, 1, (Erf, [(Divide, "x", sqrt(2)), (Multiply, "x", sqrt(0.5))]))), layers.Gelu),
    (
        _halved_product((Add, 1, (Tanh, (Multiply, sqrt(2 / pi), (Add, "x", (Multiply, 0.044715, CUBE)))))),
        lambda x: layers.Gelu(x, approximate=True),
    ),
]
INVERSE = [(layers.Reciprocal, _deviation("x")), (Divide, 1, _deviation("x"))]
NORMS = [
    ((Divide, CENTRED, _deviation(CENTRED)), layers.LayerNorm, {"has_bias": False}),
    ([(Divide, "x", _deviation("x")), (Multiply, "x", INVERSE)], layers.RMSNorm, {}),
]


def fused(layer: Layer) -> Layer:
    """The one layer that computes the same as ``layer`` and those before it, if there is one."""
    for pattern, make in ACTIVATIONS:
        if found := match(pattern, layer):
            return make(found["x"])  # type: ignore[operator]
    for pattern, kind, settings in NORMS:
        if (found := match(pattern, layer)) and (epsilon := number_in(found["epsilon"])):
            ndim, op = len(found["x"].dims), found["variance"].op
            start = ndim - len(op.axes)
            trailing = op.mode == "mean" and op.keepdims and op.axes == tuple(range(start, ndim))
            if trailing and epsilon > 0 and ("mean" not in found or found["mean"].op == op):
                return kind(found["x"], start, epsilon, has_scale=False, **settings)
    return layer
