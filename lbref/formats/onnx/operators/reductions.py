"""Reductions, running sums and ranks."""

from typing import Any

from .... import layers, ops
from ....layers import Layer
from ....ops.base import array_axis
from ...contents import supported
from ..builder import Builder
from ..node import Node
from ..sizes import FIX_DIMS
from ..views import View

MODES = {
    "ReduceSum": "sum",
    "ReduceMean": "mean",
    "ReduceMax": "max",
    "ReduceMin": "min",
    "ReduceProd": "product",
}


def _norm(x: Layer, reduce: Any) -> Layer:
    """As in PyTorch, its gradient at 0 is 0."""
    total = reduce(layers.Square(x))
    zero = layers.Equal(total, 0)
    return layers.Select(zero, 0.0, layers.Sqrt(layers.Select(zero, 1.0, total)))


def _log_sum_exp(x: Layer, reduce: Any) -> Layer:
    largest = layers.StopGradient(reduce(x, "max"))
    shift = layers.Select(abs(largest) < float("inf"), largest, 0.0)
    return layers.Log(reduce(layers.Exp(x - shift))) + shift


COMPOSED: dict[str, Any] = {
    "ReduceL1": lambda x, reduce: reduce(abs(x)),
    "ReduceL2": _norm,
    "ReduceSumSquare": lambda x, reduce: reduce(layers.Square(x)),
    "ReduceLogSum": lambda x, reduce: layers.Log(reduce(x)),
    "ReduceLogSumExp": _log_sum_exp,
}


def read_reduce(node: Node) -> View:
    keep, nothing = node.attribute("keepdims", 1), node.attribute("noop_with_empty_axes", 0)
    x, axes = node.view(), node.setting("axes", 1)
    axes = axes or (() if nothing else range(x.ndim))
    dims = sorted(map(x.dim, axes))

    def reduce(x: Layer, mode: str = MODES.get(node.operator, "sum")) -> Layer:
        return layers.Reduction(x, mode, dims, keepdims=True) if dims else x

    y = x.holding(COMPOSED[node.operator](x.layer, reduce) if node.operator in COMPOSED else reduce(x.layer))
    supported(y.integer == x.integer, "its input holds integers")
    return y if keep else y.squeezed(*axes)


def read_arg_reduce(node: Node) -> View:
    x, axis, keep = node.view(), node.attribute("axis", 0), node.attribute("keepdims", 1)
    kind, dim = layers.Argmax if node.operator == "ArgMax" else layers.Argmin, x.dim(axis)
    if node.attribute("select_last_index", 0):
        supported(x.layer.dims[dim], f"attribute select_last_index needs a fixed axis: {FIX_DIMS}")
        y = x.holding(x.shape[axis] - 1 - kind(x.sliced(axis, step=-1).layer, dim, keepdims=True))
    else:
        y = x.holding(kind(x.layer, dim, keepdims=True))
    return y if keep else y.squeezed(axis)


def read_cumulative_sum(node: Node) -> View:
    flags = node.attribute("exclusive", 0), node.attribute("reverse", 0)
    x = node.view()
    return x.holding(layers.CumulativeSum(x.layer, x.dim(node.constant(1, "axis").item()), *flags))


def read_top_k(node: Node) -> list[View]:
    node.ignore("sorted")
    x, largest, k = node.view(), node.attribute("largest", 1), node.setting("k", 1)
    dim = x.dim(node.attribute("axis", -1))
    indices = layers.TopK(x.layer, k[0] if isinstance(k, list) else k, dim, largest)
    return [x.holding(layers.Gather(x.layer, indices, dim, elementwise=True)), x.holding(indices)]


def write_reduce(add: Builder, x: str) -> str:
    op, operators = add.layer.op, {mode: operator for operator, mode in MODES.items()}
    axes = range(1, add.rank) if op.axes is None else [array_axis(axis, add.rank) for axis in op.axes]
    return add.node(operators[op.mode], 1, x, axes, keepdims=int(op.keepdims))[0] if axes else x


def _scores(add: Builder, x: str) -> tuple[str, int]:
    """With the axis to rank them along."""
    return (add.Flatten(x), 1) if add.layer.axis is None else (x, array_axis(add.layer.axis, add.rank))


def write_argmax(add: Builder, x: str) -> str:
    layer, (x, axis) = add.layer, _scores(add, x)
    y = add.node("ArgMax" if layer.sign == 1 else "ArgMin", 1, x, axis=axis, keepdims=int(layer.keepdims))[0]
    return add.Reshape(y, [0, *layer.dims]) if layer.axis is None else y


def write_top_k(add: Builder, x: str) -> str:
    x, axis = _scores(add, x)
    return add.node("TopK", 2, x, [add.layer.k], axis=axis, largest=int(add.layer.largest))[1]


def write_in_top_k(add: Builder, x: str) -> str:
    scores, axis = _scores(add, x)
    indices = add.node("TopK", 2, scores, [add.layer.k], axis=axis)[1]
    zeros, ones = add.Expand(0.0, add.Shape(scores)), add.Expand(1.0, add.Shape(indices))
    return add.Reshape(add.ScatterElements(zeros, indices, ones, axis=axis, reduction="add"), add.Shape(x))


READERS: dict[str, Any] = {
    **dict.fromkeys((*MODES, *COMPOSED), read_reduce),
    **dict.fromkeys(("ArgMax", "ArgMin"), read_arg_reduce),
    "CumSum": read_cumulative_sum,
    "TopK": read_top_k,
}
WRITERS: dict[type, Any] = {
    **dict.fromkeys((ops.Reduce, layers.Reduction), write_reduce),
    ops.CumulativeSum: lambda add, x: add.CumSum(
        x, add.axis, exclusive=int(add.layer.op.exclusive), reverse=int(add.layer.op.reverse)
    ),
    **dict.fromkeys((layers.Argmax, layers.Argmin), write_argmax),
    layers.TopK: write_top_k,
    layers.InTopK: write_in_top_k,
    layers.BatchwiseReduceSum: lambda add, x: add.Expand(add.ReduceSum(x, [0]), add.Shape(x)),
    layers.MiniBatchSize: lambda add: add.for_each_sample(add.Cast(add.size(add.batch, 0), to=add.real), ()),
}
