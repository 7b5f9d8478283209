"""Matrix products, normalization, activations, and entrywise arithmetic with broadcasting."""

from collections.abc import Callable
from math import prod
from typing import Any

import numpy as np

from ... import layers
from ...layers import Layer, Weight
from ...ops import Array
from ...ops.base import require
from ..contents import supported, weight_of
from .constants import bounded
from .node import Node
from .views import FIX_DIMS, View, per_sample, reshape, transpose, unshaped, with_batch


def gemm(node: Node) -> View:
    batch_axis, matrix = node.choice("transA", 0, 1), node.constant(1, "B")
    # With the batch size fixed, the first state of an unrolled recurrent cell is a constant.
    x = (
        node.real(batch_axis)
        if isinstance(node.inputs[0], View)
        else with_batch(node.inputs[0], batch_axis).layer
    )
    require(len(x.dims) == 1 and matrix.ndim == 2, "it multiplies two matrices")
    matrix, bias = matrix if node.choice("transB", 0, 1) else matrix.T, node.constant(2, "C")
    alpha, beta = node.attribute("alpha", 1.0), node.attribute("beta", 1.0)
    bias = None if bias is None else np.broadcast_to(per_sample(bias, 2, 0), len(matrix))
    if alpha == beta == 1:
        return View(_affine_map(x, **node.weights(matrix=matrix, bias=bias)))
    return View(_affine_map(x, alpha * matrix, None if bias is None else beta * bias))


def matmul(node: Node) -> View:
    x, matrix = node.view(), node.constant(1, "B")
    supported(matrix.ndim == 2, f"its input B must be a matrix, got shape {matrix.shape}")
    x.dim(-1)  # refuses a product over the batch
    return x.holding(_affine_map(node.real(x.batch_axis), node.weights(matrix=matrix.T)["matrix"]))


def _affine_map(x: Layer, matrix: Any, bias: Any = None) -> Layer:
    """Along the last dim."""
    (*others, _), (outputs, inputs) = x.dims, matrix.shape
    require(x.dims[-1] == inputs, f"a matrix for {inputs} inputs does not fit dims {x.dims}")
    weights = {"matrix": matrix} if bias is None else {"matrix": matrix, "bias": bias}
    if not others:
        return layers.FullyConnected(unshaped(x), outputs, bias is not None, weights=weights)
    rows = reshape(x, (None if None in others else prod(others), inputs))  # type: ignore[arg-type]
    return reshape(
        layers.ChannelwiseFullyConnected(rows, outputs, bias is not None, weights=weights), (*others, outputs)
    )


def batch_normalization(node: Node) -> View:
    node.choice("spatial", 1)
    node.ignore("training_mode")  # here the call decides that: train_step or predict
    keys = ("scale", "bias", "running_mean", "running_variance")
    weights = {key: node.constant(position, key) for position, key in enumerate(keys, 1)}
    decay, epsilon = node.attribute("momentum", 0.9), node.attribute("epsilon", 1e-5)
    return View(layers.BatchNormalization(node.real(), decay, epsilon, weights=weights))


def dropout(node: Node) -> View:
    node.ignore("seed")
    x = node.view()
    return x.holding(layers.Dropout(x.layer, 1 - node.setting("ratio", 1, 0.5)))


def softmax(node: Node) -> View:
    x, old = node.view(), node.scope.opset < 13
    axis = x.axis(node.attribute("axis", 1 if old else -1))
    dim: int | None = x.dim(axis)
    if old and axis < x.ndim - 1:  # it used to cover all the axes from that one on
        supported(axis == 1 and x.batch_axis == 0, f"attribute axis={axis} is not supported before opset 13")
        dim = None
    return x.holding(getattr(layers, node.operator)(x.layer, dim))


def softmax_cross_entropy(node: Node) -> View:
    scores, reduction = node.real(), node.attribute("reduction", "mean")
    supported(reduction == "none", f"attribute reduction={reduction!r} mixes samples")
    supported(
        len(scores.dims) == 1 and node.input(2) is None, "it must have one label a sample, and no weights"
    )
    return View(layers.SoftmaxCrossEntropy(scores, node.view(1).expect(0)))


def _unary(make: Callable[[Node, Layer], Layer]) -> Callable[[Node], View]:
    return lambda node: node.view().holding(make(node, node.real(node.view().batch_axis)))


def arithmetic(node: Node) -> View:
    views = [x for x in node.inputs if isinstance(x, View)]
    supported(not any(x.integer for x in views), "its inputs hold integers")
    if len(views) == len(node.inputs):
        return _between_layers(node.operator, views)
    supported(len(node.inputs) == 2, "it adds a constant to several tensors")
    position = int(isinstance(node.inputs[0], View))
    values = node.constant(position, "AB"[position])
    x = views[0].reshaped([1] * (values.ndim - views[0].ndim) + views[0].shape)
    values = per_sample(values, x.ndim, x.batch_axis)
    x = x.broadcast(np.expand_dims(values, x.batch_axis).shape)
    # What is added or multiplied was probably learned. What is subtracted or divided by prepares the data.
    learned = node.is_parameter(position) and values.size > 1 and node.operator in ("Add", "Mul")
    if node.operator == "Div":
        supported(position == 1, "its input B must be a constant")
        return x.holding(_scale_bias(x.layer, "scale", 1 / values, learned))
    if node.operator == "Mul":
        return x.holding(_scale_bias(x.layer, "scale", values, learned))
    if node.operator == "Sub":
        x, values = (x, -values) if position else (x.holding(layers.Scale(x.layer, -1)), values)
    return x.holding(_with_bias(node, x.layer, values) or _scale_bias(x.layer, "bias", values, learned))


def _between_layers(operator: str, views: list[View]) -> View:
    supported(operator != "Div", "its input B must be a constant")
    for other in views:
        views = [x.broadcast(other.shape) for x in views]
    first, *rest = (x.expect(views[0].batch_axis) for x in views)
    rest = [layers.Scale(x, -1) for x in rest] if operator == "Sub" else rest
    return views[0].holding((layers.Multiply if operator == "Mul" else layers.Sum)(first, *rest))


def _with_bias(node: Node, x: Layer, values: Array) -> Layer | None:
    """Exporters write an affine map as a product and then a sum. This is ``x`` again, with the sum in it."""
    product = unshaped(x)
    if node.operator != "Add" or not any(map(node.is_parameter, (0, 1))):
        return None
    if isinstance(product, layers.FullyConnected) and not product.has_bias:
        matrix = product.weights["matrix"]
        if values.size == values.shape[-1] == x.dims[-1] == matrix.shape[0]:
            name = next(name for name in node.proto.input if name in node.scope.parameters)
            bias = node.scope.shared.setdefault((matrix, name), weight_of(values.ravel()))
            weights = {"matrix": matrix, "bias": bias}
            return reshape(type(product)(product.operands[0], values.size, weights=weights), x.dims)
    if (
        isinstance(x, layers.EntrywiseScaleBias)
        and x.weights["scale"].trainable
        and not x.weights["bias"].trainable
    ):
        scale = x.weights["scale"]
        if values.shape == scale.shape + (1,) * (values.ndim - len(scale.shape)):
            return type(x)(
                x.operands[0], weights={"scale": scale, "bias": weight_of(values.reshape(scale.shape))}
            )
    return None


def _scale_bias(x: Layer, key: str, values: Array, learned: bool) -> Layer:
    """``x`` times a constant or plus one, as ``key`` says. It has an axis for each of the dims."""
    if key == "scale" and values.size == 1:
        return layers.Scale(x, values.item())

    def weights(shape: Any, given: Array, trainable: bool) -> dict[str, Weight]:
        neutral = {"scale": weight_of(np.ones(shape), False), "bias": weight_of(np.zeros(shape), False)}
        return neutral | {key: weight_of(np.broadcast_to(given, shape), trainable)}

    varying = [dim for dim, size in enumerate(values.shape) if size > 1]
    along = varying or [dim for dim, size in enumerate(x.dims) if size][:1]
    if len(along) != 1:
        supported(None not in x.dims, f"its constant varies along several axes: {FIX_DIMS}")
        whole = weights(bounded(x.dims), values, learned and values.shape == x.dims)
        return layers.EntrywiseScaleBias(x, weights=whole)
    order = [*along, *[dim for dim in range(len(x.dims)) if dim not in along]]
    x = transpose(x, order)
    y = layers.ChannelwiseScaleBias(x, weights=weights(x.dims[:1], values.ravel(), learned))
    return transpose(y, np.argsort(order).tolist())


READERS = {
    "Gemm": gemm,
    "MatMul": matmul,
    "BatchNormalization": batch_normalization,
    "Dropout": dropout,
    "Softmax": softmax,
    "LogSoftmax": softmax,
    "SoftmaxCrossEntropyLoss": softmax_cross_entropy,
    "Relu": _unary(lambda node, x: layers.Relu(x)),
    "Sigmoid": _unary(lambda node, x: layers.Sigmoid(x)),
    "Tanh": _unary(lambda node, x: layers.Tanh(x)),
    "LeakyRelu": _unary(lambda node, x: layers.LeakyRelu(x, node.attribute("alpha", 0.01))),
    "Elu": _unary(lambda node, x: layers.Elu(x, node.attribute("alpha", 1.0))),
    "Neg": _unary(lambda node, x: layers.Scale(x, -1)),
    **dict.fromkeys(("Add", "Sum", "Sub", "Mul", "Div"), arithmetic),
}
