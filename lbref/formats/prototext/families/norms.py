"""Normalization."""

import warnings
from typing import Any

from .... import layers
from ....layers import Layer
from ...contents import supported
from .common import Native, Options, Out, expansion, fields, fixed, like, nonzero, wrapped


def read_batch_normalization(p: Any, options: Options, x: Layer) -> Layer:
    older = {"": p.statistics_group_size, "local": 1, "global": -1}
    supported(p.stats_aggregation in older, f"stats_aggregation {p.stats_aggregation!r}")
    group = older[p.stats_aggregation] or 1
    variance = "lbann_biased" if p.no_bessel_correction else "lbann"
    return layers.BatchNormalization(
        x, p.decay or 0.9, p.epsilon or 1e-5, variance, None if group < 0 else group, **options
    )


def read_instance_norm(p: Any, options: Options, x: Layer) -> Layer:
    epsilon = wrapped(p, "epsilon", 1e-5)
    if len(x.dims) > 2:
        return layers.InstanceNorm(x, epsilon, **options)
    return like(layers.LayerNorm(like(x, (*x.dims, 1)[:2]), 1, epsilon, False, False), x.dims)


def read_response_norm(p: Any, options: Options, x: Layer) -> Layer:
    """On a GPU, alpha is divided by the window's width. On a CPU it is not, and the width is made odd."""
    on_gpu, size = options.pop("device").upper() == "GPU", p.window_width | 1
    supported(
        size == p.window_width or not on_gpu, "local_response_normalization on a GPU with an even window"
    )
    alpha = p.lrn_alpha * (1 if on_gpu else size)
    return layers.LocalResponseNormalization(x, size, alpha, p.lrn_beta, p.lrn_k, **options)


def write_batch_normalization(out: Out, layer: Any, x: str) -> str:
    if not layer.variance.startswith("lbann"):
        text = "LBANN's batch norm trains with a floor under the variance, and averages that variance"
        warnings.warn(text, stacklevel=1)
    own = {"decay": nonzero(layer.decay), "epsilon": nonzero(layer.epsilon)}
    group, biased = layer.statistics_group_size or -1, layer.variance in ("standard", "lbann_biased")
    return out.add("batch_normalization", x, **own, statistics_group_size=group, no_bessel_correction=biased)


def write_entrywise_batch_normalization(out: Out, layer: Any, x: str) -> str:
    supported(not layer.statistics_group_size, "LBANN's entrywise batch norm measures the whole batch")
    if layer.variance != "unbiased":
        warnings.warn("LBANN's entrywise batch norm trains with the unbiased variance", stacklevel=1)
    return out.add("entrywise_batch_normalization", x, decay=layer.decay, epsilon=layer.epsilon)


def write_layer_norm(out: Out, layer: Any, x: str) -> str:
    start, epsilon = layer.op.start_dim % len(layer.dims), {"value": layer.epsilon}
    return out.add(
        "layer_norm", x, start_dim=start, epsilon=epsilon, scale=layer.has_scale, bias=layer.has_bias
    )


def affine(layer: Layer, y: Layer, dims: Any) -> Layer:
    """``y`` times the layer's scale and plus its bias, as far as it has those, each seen with ``dims``."""
    for key, weight in layer.weights.items():
        values = like(layers.WeightsLayer(weight.shape, weights={"values": weight}), dims)
        y = y * values if key == "scale" else y + values
    return y


def write_rms_norm(out: Out, layer: Any, name: str) -> Layer:
    (x,), start = layer.operands, layer.start_dim % len(layer.dims)
    squares = layers.Reduction(layers.Square(x), "mean", tuple(range(start, len(fixed(x)))), keepdims=True)
    return affine(layer, x * layers.Rsqrt(squares + layer.epsilon_in(out.dtype)), x.dims[start:])


@expansion
def write_group_norm(layer: Any, x: Any) -> Layer:
    groups = x if layer.group_size == 1 else layers.Reshape(x, (x.dims[0] // layer.group_size, -1))
    y: Layer = Native("instance_norm", groups.dims, groups, epsilon={"value": layer.epsilon})
    y = y if groups is x else Native("reshape", x.dims, y, hint=x)
    if len(layer.weights) == 2:
        return layers.ChannelwiseScaleBias(y, weights=layer)
    return affine(layer, y, (x.dims[0], *[1] * (len(x.dims) - 1)))


def write_response_norm(out: Out, layer: Any, x: str) -> str:
    op = layer.op
    supported(op.size % 2, "LBANN's local response norm has as many channels before as after")
    own = {"window_width": op.size, "lrn_alpha": op.alpha / op.size, "lrn_beta": op.beta, "lrn_k": op.k}
    return out.add("local_response_normalization", x, **own, device_allocation="CPU")


FIELDS: dict[str, Any] = {
    "batch_normalization": {
        **fields("double", "decay epsilon scale_init bias_init"),
        "statistics_group_size": "int64",
        "stats_aggregation": "string",
        "no_bessel_correction": "bool",
    },
    "entrywise_batch_normalization": fields("double", "decay epsilon"),
    "layer_norm": {"epsilon": {"value": "double"}, "start_dim": "int64", **fields("bool", "scale bias")},
    "instance_norm": {"epsilon": {"value": "double"}},
    "local_response_normalization": {"window_width": "int64", **fields("double", "lrn_alpha lrn_beta lrn_k")},
}
READERS: dict[str, Any] = {
    "batch_normalization": read_batch_normalization,
    "entrywise_batch_normalization": lambda p, options, x: layers.EntrywiseBatchNormalization(
        x, p.decay, p.epsilon, "unbiased", **options
    ),
    "layer_norm": lambda p, options, x: layers.LayerNorm(
        x, p.start_dim, wrapped(p, "epsilon", 1e-5), p.scale, p.bias, **options
    ),
    "instance_norm": read_instance_norm,
    "local_response_normalization": read_response_norm,
}
WRITERS: dict[type, Any] = {
    layers.BatchNormalization: write_batch_normalization,
    layers.EntrywiseBatchNormalization: write_entrywise_batch_normalization,
    layers.LayerNorm: write_layer_norm,
    layers.RMSNorm: write_rms_norm,
    **dict.fromkeys((layers.GroupNorm, layers.InstanceNorm), write_group_norm),
    layers.LocalResponseNormalization: write_response_norm,
}
