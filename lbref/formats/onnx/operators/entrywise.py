"""Functions of each entry of one tensor, casts, and softmax."""

from collections.abc import Callable
from math import inf, pi, sqrt
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from .... import layers, ops
from ....layers import Layer
from ...contents import supported
from ..builder import Builder
from ..combining import entrywise
from ..node import Node
from ..regrouping import regrouped
from ..views import View, holds_truth

#: ONNX's operators that are our layers, by the name of both layer and op.
ALIKE = {"Negative": "Neg", "LogicalNot": "Not"} | {
    name: name
    for name in [
        "Abs",
        "Sign",
        "Floor",
        "Ceil",
        "Reciprocal",
        "Sqrt",
        "Exp",
        "Expm1",
        "Log",
        "Log1p",
        "Erf",
        "Sin",
        "Cos",
        "Tan",
        "Asin",
        "Acos",
        "Atan",
        "Sinh",
        "Cosh",
        "Tanh",
        "Asinh",
        "Acosh",
        "Atanh",
        "IsNaN",
        "Relu",
        "Sigmoid",
        "Softplus",
        "Softsign",
        "Selu",
        "Mish",
        "HardSwish",
        "Round",
    ]
}


def _unary(make: Callable[[Node, Layer], Layer]) -> Callable[[Node], View]:
    return lambda node: (x := node.view()).holding(make(node, x.layer))


def _log(node: Node, x: Layer) -> Layer:
    """Together, a softmax and its logarithm cannot underflow."""
    return layers.LogSoftmax(x.operands[0], x.op.axis) if isinstance(x, layers.Softmax) else layers.Log(x)


def _selu(node: Node, x: Layer) -> Layer:
    if not node.attributes:
        return layers.Selu(x)
    return node.attribute("gamma", ops.Selu.scale) * layers.Elu(
        x, node.attribute("alpha", ops.Selu.elu.alpha)
    )


def _swish(node: Node, x: Layer) -> Layer:
    alpha = node.attribute("alpha", 1.0)
    return layers.Silu(x) if alpha == 1 else x * layers.Sigmoid(alpha * x)


def _is_inf(node: Node, x: Layer) -> Layer:
    low, high = (node.attribute(f"detect_{side}", 1) for side in ("negative", "positive"))
    return layers.Equal(x, -inf) * low + layers.Equal(x, inf) * high


def read_clip(node: Node) -> View:
    bounds = [node.input(1), node.input(2)]
    if any(isinstance(x, View) or (x is not None and x.dtype == object) for x in bounds):
        x = node.view()
        for position, kind in (1, layers.Maximum), (2, layers.Minimum):
            x = x if bounds[position - 1] is None else entrywise(kind, x, node.view(position))
        return x
    low, high = (np.ravel(node.setting(name, i))[0] for i, name in enumerate(("min", "max"), 1))
    low = low if None in (low, high) else min(low, high)
    x = node.view()
    return x if low is high is None else x.holding(layers.Clamp(x.layer, low, high))


def read_cast(node: Node) -> View:
    """The model has one type of integer and one of real number. True and false are 1 and 0, of either."""
    node.ignore("saturate", "round_mode")
    x, wide = node.view(), (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.INT32, TensorProto.INT64)
    if node.operator == "CastLike":
        like = node.inputs[1].dtype
        to = TensorProto.FLOAT if like.kind == "f" else helper.np_dtype_to_tensor_dtype(like)
        supported(to in (*wide, TensorProto.BOOL), f"it casts to {like.name}")
    else:
        to = node.choice("to", *wide, TensorProto.BOOL)
    if to == TensorProto.BOOL:
        return x if holds_truth(x.layer) else x.holding(layers.NotEqual(x.layer, 0))
    integer = to in wide[2:]
    return x if x.integer == integer else x.holding(layers.Cast(x.layer, "int64" if integer else "float32"))


def read_softmax(node: Node) -> View:
    x, old = node.view(), node.scope.opset < 13
    axis, kind = x.axis(node.attribute("axis", 1 if old else -1)), getattr(layers, node.operator)
    if not old or axis == x.ndim - 1:
        return x.holding(kind(x.layer, x.dim(axis)))
    flat = regrouped(x, [*x.shape[:axis], -1], None, [x])  # it used to cover all the axes from that one on
    return flat.holding(kind(flat.layer, flat.dim(-1))).reshaped(x.shape, x.outer, [x])


def write_softmax(add: Builder, x: str) -> str:
    operator = type(add.layer.op).__name__
    if add.layer.op.axis is not None or add.rank == 2:
        return add.node(operator, 1, x, axis=add.axis)[0]
    return add.Reshape(add.node(operator, 1, add.Flatten(x), axis=1)[0], add.Shape(x))


def write_round(add: Builder, x: str) -> str:
    y = add.Round(x)
    if not add.layer.op.half_away:
        return y
    return add.Where(add.Equal(add.Abs(add.Sub(x, y)), 0.5), add.Add(x, add.Mul(add.Sign(x), 0.5)), y)


def write_expm1(add: Builder, x: str) -> str:
    t = add.Tanh(add.Mul(x, 0.5))  # which keeps its digits near 0
    return add.Where(add.Less(x, 1.0), add.Div(add.Add(t, t), add.Sub(1.0, t)), add.Sub(add.Exp(x), 1.0))


def write_log1p(add: Builder, x: str) -> str:
    near = add.Mul(add.Atanh(add.Div(x, add.Add(x, 2.0))), 2.0)
    return add.Where(add.Less(add.Abs(x), 0.5), near, add.Log(add.Add(x, 1.0)))


def write_erfinv(add: Builder, x: str) -> str:
    """Winitzki's approximation, which is good to 0.2%, and then Newton's method."""
    a, log = 0.147, add.Log(add.Mul(add.Sub(1.0, x), add.Add(1.0, x)))
    b = add.Add(add.Mul(log, 0.5), 2 / (pi * a))
    square = add.Sub(add.Sqrt(add.Sub(add.Mul(b, b), add.Div(log, a))), b)
    y = first = add.Mul(add.Sign(x), add.Sqrt(add.Abs(square)))
    for _ in range(3):
        y = add.Sub(y, add.Mul(add.Sub(add.Erf(y), x), add.Mul(add.Exp(add.Mul(y, y)), sqrt(pi) / 2)))
    return add.Where(add.IsInf(first), first, y)


def write_clamp(add: Builder, x: str) -> str:
    return add.Clip(x, *[b if b is None else add.number(b) for b in (add.layer.op.min, add.layer.op.max)])


def write_cast(add: Builder, x: str) -> str:
    return add.truth(add.test(x)) if add.layer.to == "bool" else add.Cast(x, to=add.type_of(add.layer))


def _writer(operator: str) -> Any:
    return lambda add, x: add.node(operator, 1, x)[0]


READERS: dict[str, Any] = {
    **{theirs: _unary(lambda node, x, ours=ours: getattr(layers, ours)(x)) for ours, theirs in ALIKE.items()},  # type: ignore[misc]
    "Log": _unary(_log),
    "IsInf": _unary(_is_inf),
    "LeakyRelu": _unary(lambda node, x: layers.LeakyRelu(x, node.attribute("alpha", 0.01))),
    "Elu": _unary(lambda node, x: layers.Elu(x, node.attribute("alpha", 1.0))),
    "Celu": _unary(lambda node, x: (alpha := node.attribute("alpha", 1.0)) * layers.Elu(x / alpha)),
    "Selu": _unary(_selu),
    "Swish": _unary(_swish),
    "Gelu": _unary(lambda node, x: layers.Gelu(x, node.choice("approximate", "none", "tanh") == "tanh")),
    "HardSigmoid": _unary(
        lambda node, x: layers.HardSigmoid(x, node.attribute("alpha", 0.2), node.attribute("beta", 0.5))
    ),
    "Clip": read_clip,
    **dict.fromkeys(("Cast", "CastLike"), read_cast),
    **dict.fromkeys(("Softmax", "LogSoftmax"), read_softmax),
}
WRITERS: dict[type, Any] = {
    **{getattr(ops, ours): _writer(theirs) for ours, theirs in ALIKE.items()},
    ops.IsNaN: lambda add, x: add.truth(add.Not(add.Equal(x, x))),
    ops.LogicalNot: lambda add, x: add.truth(add.Not(add.test(x))),
    ops.Round: write_round,
    ops.Square: lambda add, x: add.Mul(x, x),
    ops.Rsqrt: lambda add, x: add.Reciprocal(add.Sqrt(x)),
    ops.Expm1: write_expm1,
    ops.Log1p: write_log1p,
    ops.ErfInv: write_erfinv,
    ops.LogSigmoid: lambda add, x: add.Neg(add.Softplus(add.Neg(x))),
    ops.Silu: lambda add, x: add.Mul(x, add.Sigmoid(x)),
    ops.LeakyRelu: lambda add, x: add.LeakyRelu(x, alpha=add.layer.op.negative_slope),
    ops.Elu: lambda add, x: add.Elu(x, alpha=add.layer.op.alpha),
    ops.Gelu: lambda add, x: add.Gelu(x, approximate="tanh" if add.layer.op.approximate else "none"),
    ops.HardSigmoid: lambda add, x: add.HardSigmoid(x, alpha=add.layer.op.alpha, beta=add.layer.op.beta),
    ops.Clamp: write_clamp,
    ops.Cast: lambda add, x: add.Cast(x, to=add.type_of(add.layer)),
    layers.Cast: write_cast,
    **dict.fromkeys((ops.Softmax, ops.LogSoftmax), write_softmax),
}
