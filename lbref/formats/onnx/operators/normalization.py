"""Normalization layers."""

from typing import Any

import numpy as np

from .... import layers, ops
from ....layers import Weight
from ....ops.base import array_axis
from ...contents import supported
from ..builder import Builder
from ..node import Node
from ..parameters import plain
from ..sizes import FIX_DIMS, free
from ..views import View


def read_batch_normalization(node: Node) -> View:
    node.choice("spatial", 1)
    decay, epsilon = node.attribute("momentum", 0.9), node.attribute("epsilon", 1e-5)
    node.training_mode(node.attribute("training_mode", 0) or any(node.proto.output[1:]))
    weights = node.weights(scale=node.tracked(1, "scale"), bias=node.tracked(2, "B"))
    for position, key in enumerate(("running_mean", "running_variance"), 3):
        weights[key] = node.weight(key, node.tracked(position, key), False, beside=weights["scale"])
    return node.view().holding(layers.BatchNormalization(node.real(), decay, epsilon, weights=weights))


def _affine(node: Node, shape: Any) -> dict[str, Any]:
    """A norm's keywords for its scale and its bias. Ones and zeros that do not train are left out."""
    weights: dict[str, Weight] = {}
    for position, (key, neutral) in enumerate({"scale": 1, "bias": 0}.items(), 1):
        given = node.tracked(position, key)
        if given is not None and ((trained := node.trains(given)) or (plain(given) != neutral).any()):
            supported(not free(shape), f"its weights span a free axis: {FIX_DIMS}")
            supported(
                np.broadcast_shapes(given.shape, shape)[-len(shape) :] == tuple(shape)
                and given.size <= np.prod(shape),
                f"its {key} has shape {given.shape}",
            )
            values = np.broadcast_to(given.reshape(given.shape[-len(shape) :]), shape)
            weights[key] = node.weight(key, values, trained, weights.get("scale"))
    flags = {"has_scale": "scale" in weights} | (
        {} if "RMS" in node.operator else {"has_bias": "bias" in weights}
    )
    return {"weights": weights, **flags}


def read_layer_normalization(node: Node) -> View:
    node.ignore("stash_type")
    x, epsilon = node.view(), node.attribute("epsilon", 1e-5)
    axis = x.axis(node.attribute("axis", -1))
    start = min(map(x.dim, range(axis, x.ndim)))  # refuses to normalize over the batch
    kind = layers.RMSNorm if "RMS" in node.operator else layers.LayerNorm
    return x.holding(kind(x.layer, start, epsilon, **_affine(node, x.shape[axis:])))


def read_group_normalization(node: Node) -> View:
    node.ignore("stash_type")
    x, epsilon, groups = node.view(), node.attribute("epsilon", 1e-5), node.attribute("num_groups")
    if not groups:
        return x.holding(layers.InstanceNorm(node.real(), epsilon, **_affine(node, x.shape[1:2])))
    supported(node.scope.opset >= 21, "before opset 21, its weights are for whole groups")
    return x.holding(layers.GroupNorm(node.real(), groups, epsilon, **_affine(node, x.shape[1:2])))


def as_group_norm(node: Node, x: View, y: View) -> View | None:
    """PyTorch makes each group one channel, takes an instance norm ``x``, and reshapes that to ``y``."""
    norm = x.layer
    if (
        not isinstance(norm, layers.InstanceNorm)
        or norm.weights
        or not isinstance(norm.operands[0], layers.Reshape)
    ):
        return None
    source, groups = norm.operands[0].operands[0], x.shape[1]
    if not any(other.layer is source and other[1:] == y[1:] for other in node.scope.views()):
        return None
    if free([groups]) or not source.dims or not source.dims[0] or source.dims[0] % groups:
        return None
    return y.holding(layers.GroupNorm(source, groups, norm.epsilon, has_scale=False, has_bias=False))


def read_response_normalization(node: Node) -> View:
    """For an even size, ONNX's window is the mirror image of ours."""
    size = node.attribute("size")
    settings = node.attribute("alpha", 1e-4), node.attribute("beta", 0.75), node.attribute("bias", 1.0)
    x = node.view().sliced(1, step=1 if size % 2 else -1)
    y = x.holding(layers.LocalResponseNormalization(x.expect(0), size, *settings))
    return y.sliced(1, step=1 if size % 2 else -1)


def _scaled(add: Builder, y: str, shape: Any = None) -> str:
    """With the layer's scale and its bias, if it has them."""
    for key, operator in ("scale", add.Mul), ("bias", add.Add):
        if weight := add.weight(key):
            y = operator(y, weight if shape is None else add.Reshape(weight, shape))
    return y


def write_layer_normalization(add: Builder, x: str) -> str:
    op = add.layer.op
    axis = array_axis(op.start_dim, add.rank)
    scale = add.weight("scale") or add.Expand(1.0, add.Shape(x, start=axis))
    return add.LayerNormalization(x, scale, add.weight("bias"), axis=axis, epsilon=op.epsilon)


def write_rms_norm(add: Builder, x: str) -> str:
    mean = add.ReduceMean(add.Mul(x, x), range(array_axis(add.layer.start_dim, add.rank), add.rank))
    return _scaled(
        add, add.Div(x, add.Sqrt(add.Add(mean, add.layer.epsilon_in(add.layer.dtype or add.network.dtype))))
    )


def write_group_norm(add: Builder, x: str) -> str:
    """As PyTorch does, since runtimes have kernels for that."""
    layer = add.layer
    groups = layer.dims[0] // layer.group_size
    ones, zeros = (add.Expand(value, [groups]) for value in (1.0, 0.0))
    y = add.InstanceNormalization(add.Reshape(x, [0, groups, -1]), ones, zeros, epsilon=layer.epsilon)
    return _scaled(add, add.Reshape(y, add.Shape(x)), [-1, *[1] * (add.rank - 2)])


def write_batch_normalization(add: Builder, x: str) -> str:
    layer = add.layer
    return add.BatchNormalization(
        x, *map(add.weight, layer.weights), epsilon=layer.epsilon, momentum=layer.decay
    )


def write_entrywise_batch_normalization(add: Builder, x: str) -> str:
    layer = add.layer
    ones, zeros = (add.Expand(value, layer.weights["running_mean"].shape) for value in (1.0, 0.0))
    statistics = map(add.weight, layer.weights)
    y = add.BatchNormalization(
        add.Flatten(x), ones, zeros, *statistics, epsilon=layer.epsilon, momentum=layer.decay
    )
    return add.Reshape(y, [0, *layer.dims])


def write_response_normalization(add: Builder, x: str) -> str:
    op = add.layer.op
    if add.rank == 4 and op.size % 2:  # all that ONNX Runtime has
        return add.LRN(x, size=op.size, alpha=op.alpha, beta=op.beta, bias=op.k)
    squares = add.Pad(add.Mul(x, x), [op.size // 2, (op.size - 1) // 2], None, [1])
    total = add.Sum(*[add.Slice(squares, [i], [i + 1 - op.size or 2**62], [1]) for i in range(op.size)])
    return add.Div(x, add.Pow(add.Add(add.Mul(total, op.alpha / op.size), op.k), op.beta))


READERS: dict[str, Any] = {
    "BatchNormalization": read_batch_normalization,
    **dict.fromkeys(("LayerNormalization", "RMSNormalization"), read_layer_normalization),
    **dict.fromkeys(("GroupNormalization", "InstanceNormalization"), read_group_normalization),
    "LRN": read_response_normalization,
}
WRITERS: dict[type, Any] = {
    layers.BatchNormalization: write_batch_normalization,
    layers.EntrywiseBatchNormalization: write_entrywise_batch_normalization,
    ops.LayerNorm: write_layer_normalization,
    layers.RMSNorm: write_rms_norm,
    **dict.fromkeys((layers.GroupNorm, layers.InstanceNorm), write_group_norm),
    ops.LocalResponseNormalization: write_response_normalization,
}
