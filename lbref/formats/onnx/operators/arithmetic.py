"""Entrywise functions of several tensors, which broadcast."""

import functools
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import Any

import numpy as np

from .... import layers, ops
from ....layers import Layer
from ...contents import supported
from ..builder import Builder
from ..combining import entrywise
from ..moves import reshape, unshaped
from ..node import Node
from ..parameters import is_tracked
from ..patterns import fused, number_in
from ..views import View
from .random import as_dropout

#: ONNX's name for each of these layers and ops.
ARITHMETIC = {"Add": "Add", "Subtract": "Sub", "Multiply": "Mul", "Divide": "Div", "Pow": "Pow"}
ARITHMETIC |= {"Maximum": "Max", "Minimum": "Min"}
COMPARISONS = {"Equal": "Equal", "Less": "Less", "Greater": "Greater"}
COMPARISONS |= {"LessEqual": "LessOrEqual", "GreaterEqual": "GreaterOrEqual"}
LOGIC = {"LogicalAnd": "And", "LogicalOr": "Or", "LogicalXor": "Xor"}
LAYERS = {theirs: getattr(layers, ours) for ours, theirs in (ARITHMETIC | COMPARISONS | LOGIC).items()}


def read_arithmetic(node: Node) -> View:
    if merged := _as_weight(node):
        return merged
    views, kind = node.views(), LAYERS.get(node.operator, layers.Add)
    if views[0].integer and node.operator in ARITHMETIC.values():
        supported(node.operator != "Pow", "its input X holds integers")
        kind = _whole_quotient if node.operator == "Div" else kind
    y = functools.reduce(functools.partial(entrywise, kind), views)
    y = entrywise(layers.Divide, y, len(views)) if node.operator == "Mean" else y
    return as_dropout(node, y) or y.holding(fused(y.layer))


def _whole_quotient(a: Layer, b: Layer) -> Layer:
    """Rounded towards 0."""
    return (a - layers.Fmod(a, b)) // b


def _as_weight(node: Node) -> View | None:
    """Exporters write a layer's scale and its bias as nodes of their own. This adds one to the layer."""
    constants = [i for i, x in enumerate(node.inputs) if isinstance(x, np.ndarray)]
    if node.operator not in ("Add", "Mul") or len(constants) != 1:
        return None
    x, given = node.inputs[1 - constants[0]], node.scope.values[node.proto.input[constants[0]]]
    key, layer = "bias" if node.operator == "Add" else "scale", unshaped(x.layer)
    if getattr(layer, f"has_{key}", True) or "bias" in layer.weights or not is_tracked(given):
        return None
    # The weight's shape, as the constant would need it.
    match layer:
        case layers.FullyConnected() if x.shape[-1:] == layer.weights["matrix"].shape[:1]:
            own, after = x.shape[-1:], 0
        case layers.LayerNorm() | layers.RMSNorm() if layer is x.layer and f"has_{key}" in layer.settings():
            own, after = layer.dims[layer.settings()["start_dim"] :], 0
        case layers.GroupNorm() if layer is x.layer and x.batch_axis == 0 and x.share == 1:
            own, after = layer.dims[:1], len(layer.dims) - 1
        case _:
            return None
    wanted = (*own, *[1] * after)
    if (
        given.ndim <= x.ndim
        and (1,) * (x.ndim - given.ndim) + given.shape == (1,) * (x.ndim - len(wanted)) + wanted
    ):
        with suppress(NotImplementedError):  # such as a bias that is computed
            if node.trains(given, True):
                weight = node.weight(key, given.reshape(own), True, next(iter(layer.weights.values()), None))
                settings = layer.settings() | {f"has_{key}": True}
                whole = layer.rebuild(layer.operands, settings, weights=layer.weights | {key: weight})
                return x.holding(reshape(whole, x.layer.dims))
    return None


def _read(make: Callable[[Node], Any]) -> Callable[[Node], View]:
    return lambda node: entrywise(make(node), *node.views())


def _operands(add: Builder, parents: tuple[str, ...]) -> list[Any]:
    """Ready to broadcast. A number needs no tensor, as long as another parent brings the batch."""
    given = add.layer.operands
    numbers = [number_in(x) if any(number_in(x) is None for x in given) else None for x in given]
    tensors = add.aligned(
        parents, [len(x.dims) if n is None else len(add.layer.dims) for x, n in zip(given, numbers)]
    )
    return [
        x if n is None else add.constant(n if add.is_exact(i) else float(n))
        for i, (x, n) in enumerate(zip(tensors, numbers))
    ]


def _writer(function: Callable[..., str]) -> Callable[..., str]:
    return lambda add, *parents: function(add, *_operands(add, parents))


def _plain(operator: str, add: Builder, *x: str) -> str:
    if operator in LOGIC.values():
        x = tuple(map(add.test, x))
    y = add.node(operator, 1, *x)[0]
    return y if operator in ARITHMETIC.values() else add.truth(y)


def _remainder(add: Builder, a: str, b: str) -> str:
    """With the sign of b. ONNX has that only for integers."""
    if add.layer.integer:
        return add.Mod(a, b)
    rest = add.Mod(a, b, fmod=1)
    return add.Where(add.Less(add.Mul(add.Sign(rest), add.Sign(b)), 0.0), add.Add(rest, b), rest)


def _floor_divide(add: Builder, a: str, b: str) -> str:
    y = add.Div(add.Sub(a, _remainder(add, a, b)), b)
    return y if add.layer.integer else add.Round(y)


def _safe_divide(add: Builder, a: str, b: str) -> str:
    y = add.Div(a, b)
    return add.Where(add.Less(add.Abs(y), inf), y, 0.0)


def write_channelwise_scale_bias(add: Builder, x: str) -> str:
    scale, bias = (add.Reshape(add.weight(key), [-1, *[1] * (add.rank - 2)]) for key in ("scale", "bias"))
    return add.Add(add.Mul(x, scale), bias)


FORMULAS: dict[type, Any] = {
    **{
        getattr(ops, ours): functools.partial(_plain, theirs)
        for ours, theirs in (ARITHMETIC | COMPARISONS | LOGIC).items()
    },
    ops.NotEqual: lambda add, a, b: add.truth(add.Not(add.Equal(a, b))),
    ops.Mod: _remainder,
    ops.Fmod: lambda add, a, b: add.Mod(a, b, fmod=1),
    ops.FloorDivide: _floor_divide,
    ops.SafeDivide: _safe_divide,
    ops.Select: lambda add, condition, a, b: add.Where(add.test(condition), a, b),
    ops.PRelu: lambda add, x, slope: add.Where(add.Greater(x, 0.0), x, add.Mul(x, slope)),
}
READERS: dict[str, Any] = {
    **dict.fromkeys((*LAYERS, "Sum", "Mean"), read_arithmetic),
    "Mod": _read(lambda node: layers.Fmod if node.attribute("fmod", 0) else layers.Mod),
    "Where": _read(lambda node: layers.Select),
    "PRelu": _read(lambda node: layers.PRelu),
}
WRITERS: dict[type, Any] = {
    **{kind: _writer(function) for kind, function in FORMULAS.items()},
    ops.EntrywiseScaleBias: lambda add, x: add.Add(add.Mul(x, add.weight("scale")), add.weight("bias")),
    ops.ChannelwiseScaleBias: write_channelwise_scale_bias,
    ops.Scale: lambda add, x: add.Mul(x, float(add.layer.op.constant)),
    ops.Sum: lambda add, *x: add.Add(*x) if len(x) == 2 else add.Sum(*x),
}
