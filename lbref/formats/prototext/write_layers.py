"""Each of our layers as LBANN's, where LBANN has one that computes the same.

A writer takes the ``Writer``, the layer and its parents' names, and adds layers. The last gets our name.
"""

import warnings
from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any

from ... import layers
from ...layers.base import fill
from ...ops.window import Window
from ..contents import supported
from .schema import message

if TYPE_CHECKING:
    from .writer import Writer


def nonzero(value: float) -> float:
    """LBANN takes 0 for "use the default". This is as good as 0, and survives in float32."""
    return float(value) or 1e-37


def convolution(out: "Writer", layer: Any, x: str) -> str:
    window = _window(layer, layer.weights["kernel"].shape)
    fields = {
        "num_dims": len(window),
        "out_channels": layer.out_channels,
        "kernel_size": [axis.kernel for axis in window],
        "stride": [axis.stride for axis in window],
        "padding": [axis.before for axis in window],
        "dilation": [axis.dilation for axis in window],
        "groups": {"value": layer.op.groups},
        "has_bias": {"value": bool(layer.has_bias)},
    }
    if isinstance(layer, layers.Deconvolution):
        extra = [axis.before - axis.overhang for axis in window]
        supported(min(extra) >= 0, "LBANN's padding is the same before and after")
        return out.add("deconvolution", x, **fields, output_padding=extra)
    _require_symmetric(layer, window)
    return out.add("convolution", x, **fields)


def pooling(out: "Writer", layer: Any, x: str) -> str:
    window = _window(layer)
    supported(all(axis.dilation == 1 for axis in window), "LBANN's pooling has no dilation")
    _require_symmetric(layer, window)
    return out.add(
        "pooling",
        x,
        pool_mode=layer.op.mode,
        num_dims=len(window),
        has_vectors=True,
        pool_dims=[axis.kernel for axis in window],
        pool_pads=[axis.before for axis in window],
        pool_strides=[axis.stride for axis in window],
    )


def _window(layer: Any, *kernel: Any) -> Window:
    return layer.op.window((1, *fill(layer.operands[0].dims, 5040)), *kernel)


def _require_symmetric(layer: Any, window: Window) -> None:
    """The same windows must come of ``before`` on both sides, with the count rounded down."""
    for axis, size in zip(window, layer.operands[0].dims[1:]):
        exact = not isinstance(layer.op.padding, str) and not getattr(layer.op, "ceil_mode", False)
        general = axis.before == axis.after and (exact or axis.stride == 1)
        same = axis.overhang <= min(axis.before, axis.after) and axis.before < axis.overhang + axis.stride
        supported(general or (size and same), "LBANN has neither uneven padding nor ceil_mode")


def fully_connected(out: "Writer", layer: Any, x: str) -> str:
    fields = {"num_neurons": prod(layer.neurons), "has_bias": bool(layer.has_bias)}
    y = out.add("fully_connected", x, **fields, transpose=out.transposed(layer) or None)
    return y if len(layer.dims) == 1 else out.add("reshape", y, dims=layer.dims or [1])


def channelwise_fully_connected(out: "Writer", layer: Any, x: str) -> str:
    fields = {"bias": {"value": bool(layer.has_bias)}, "transpose": {"value": out.transposed(layer)}}
    return out.add("channelwise_fully_connected", x, output_channel_dims=layer.neurons, **fields)


def embedding(out: "Writer", layer: Any, x: str) -> str:
    (rows, width), padding = layer.weights["embeddings"].shape, layer.op.padding_idx
    padding = None if padding is None else {"value": padding}
    y = out.add("embedding", x, num_embeddings=rows, embedding_dim=width, padding_idx=padding)
    return y if layer.operands[0].dims else out.add("reshape", y, dims=[width])


def batch_normalization(out: "Writer", layer: Any, x: str) -> str:
    if layer.variance == "standard":
        text = "LBANN's batch norm trains with a floor under the variance, and averages the biased variance"
        warnings.warn(text, stacklevel=1)
    fields = {"decay": nonzero(layer.decay), "epsilon": nonzero(layer.epsilon)}
    group, biased = layer.statistics_group_size or -1, layer.variance != "lbann"
    return out.add(
        "batch_normalization", x, **fields, statistics_group_size=group, no_bessel_correction=biased
    )


def gru(out: "Writer", layer: Any, x: str, hidden: str | None, lengths: str | None, _: None) -> str:
    lacking = {"lengths": lengths, "linear_before_reset=False": not layer.linear_before_reset}
    lacking |= {name: getattr(layer, name) for name in ("bidirectional", "reverse", "dropout")}
    supported(not any(lacking.values()), f"LBANN's GRU has no {' or '.join(filter(lacking.get, lacking))}")
    hidden = hidden or out.add("constant", num_neurons=[layer.num_layers, layer.hidden_size])
    return out.add("gru", x, hidden, hidden_size=layer.hidden_size, num_layers={"value": layer.num_layers})


def final_hidden(out: "Writer", layer: Any, x: str) -> str:
    stack = layer.operands[0]
    supported(stack.num_layers == 1 and stack.dims[0], "LBANN's GRU gives only its top layer, at fixed steps")
    return _piece(out, x, 0, stack.dims[0] - 1, stack.dims[0])


def slice_(out: "Writer", layer: Any, x: str) -> str:
    dims, op = layer.operands[0].dims, layer.op
    from_start = op.stop is not None and min(op.start or 0, op.stop) >= 0
    supported(dims[op.axis] or from_start, "LBANN cannot count from the end of a free axis")
    start, stop, _ = slice(op.start, op.stop).indices(dims[op.axis] or op.stop)
    return _piece(out, x, op.axis % len(dims), start, stop)


def _piece(out: "Writer", x: str, axis: int, start: int, stop: int) -> str:
    """LBANN's slice has a piece for each child, so ours gets one child, which others may read."""
    return out.add("identity", out.add("slice", x, axis=axis, slice_points=[start, stop]))


def softmax(out: "Writer", layer: Any, x: str) -> str:
    if layer.op.axis is None or len(layer.dims) == 1:
        return out.add(layer.kind, x)
    supported(layer.kind == "softmax", "LBANN's log_softmax covers the whole sample")
    return _classes_first(out, layer, x, back=True)


def _classes_first(out: "Writer", layer: Any, x: str, back: bool) -> str:
    """The softmax of ``x``. LBANN's is over the first dim."""
    rank = len(layer.operands[0].dims)
    axis = layer.op.axis % rank
    if axis:
        x = out.add("permute", x, axes=[axis, *range(axis), *range(axis + 1, rank)])
    y = out.add("softmax", x, softmax_mode="channel" if rank > 1 else "instance")
    return (
        out.add("permute", y, axes=[*range(1, axis + 1), 0, *range(axis + 1, rank)]) if axis and back else y
    )


def softmax_cross_entropy(out: "Writer", layer: Any, scores: str, labels: str, lengths: str | None) -> str:
    positions = layer.operands[1].dims
    supported(lengths is None and None not in positions, "LBANN's cross entropy has no lengths or free axes")
    total = out.add("cross_entropy", _classes_first(out, layer, scores, back=False), labels, use_labels=True)
    return operator(out, "Scale", total, constant=1 / prod(positions)) if positions else total


def accuracy(out: "Writer", layer: Any, scores: str, labels: str, lengths: str | None) -> str:
    one_hot = layer.operands[0].dims == layer.operands[1].dims and len(layer.operands[0].dims) == 1
    supported(one_hot, "LBANN's accuracy takes one one-hot label for each sample")
    return out.add("categorical_accuracy", scores, labels)


def operator(out: "Writer", name: str, *parents: str, **fields: Any) -> str:
    settings = message(f"{name}Operator", **fields)
    packed = {
        "type_url": f"type.googleapis.com/{settings.DESCRIPTOR.full_name}",
        "value": settings.SerializeToString(),
    }
    return out.add("operator_layer", *parents, ops=[{"parameters": packed}])


def _plain(kind: str, fields: Callable[[Any], dict[str, Any]] = lambda layer: {}) -> Callable[..., str]:
    return lambda out, layer, *parents: out.add(kind, *parents, **fields(layer))


WRITERS: dict[type, Callable[..., str]] = {
    layers.Input: lambda out, layer: out.add("input", data_field=out.data_field(layer)),
    layers.Constant: _plain("constant", lambda x: {"value": x.value, "num_neurons": x.dims or [1]}),
    layers.WeightsLayer: _plain("weights_layer", lambda x: {"dims": x.dims or [1]}),
    layers.Convolution: convolution,
    layers.Deconvolution: convolution,
    layers.Pooling: pooling,
    layers.FullyConnected: fully_connected,
    layers.ChannelwiseFullyConnected: channelwise_fully_connected,
    layers.Embedding: embedding,
    layers.EntrywiseScaleBias: _plain("entrywise_scale_bias"),
    layers.ChannelwiseScaleBias: _plain("channelwise_scale_bias"),
    layers.BatchNormalization: batch_normalization,
    layers.GRU: gru,
    layers.Part: final_hidden,
    layers.Relu: _plain("relu"),
    layers.LeakyRelu: _plain("leaky_relu", lambda x: {"negative_slope": nonzero(x.op.negative_slope)}),
    layers.Elu: _plain("elu", lambda x: {"alpha": nonzero(x.op.alpha)}),
    layers.Sigmoid: lambda out, layer, x: operator(out, "Sigmoid", x),
    layers.Tanh: lambda out, layer, x: operator(out, "Tanh", x),
    layers.Scale: lambda out, layer, x: operator(out, "Scale", x, constant=layer.op.constant),
    layers.Multiply: lambda out, layer, a, b: operator(out, "Multiply", a, b),
    layers.Softmax: softmax,
    layers.LogSoftmax: softmax,
    layers.Dropout: _plain("dropout", lambda x: {"keep_prob": x.keep_prob}),
    layers.Sum: _plain("sum"),
    layers.Identity: _plain("identity"),
    layers.StopGradient: _plain("stop_gradient"),
    layers.Reshape: _plain("reshape", lambda x: {"dims": x.op.dims or [1]}),
    layers.Transpose: _plain("permute", lambda x: {"axes": x.op.axes}),
    layers.Slice: slice_,
    layers.Concatenation: _plain("concatenation", lambda x: {"axis": x.op.axis % len(x.dims)}),
    layers.SoftmaxCrossEntropy: softmax_cross_entropy,
    layers.CrossEntropy: _plain("cross_entropy"),
    layers.MeanSquaredError: _plain("mean_squared_error"),
    layers.CategoricalAccuracy: accuracy,
}
