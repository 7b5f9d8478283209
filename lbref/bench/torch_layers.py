"""Each layer as the PyTorch module that one would write by hand."""

from collections.abc import Callable
from operator import itemgetter
from typing import Any

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import rnn

from .. import layers as L
from ..layers import Layer, Part
from ..layers.base import fill
from ..ops import FORMULAS
from ..ops.window import Window, slide, slide_back
from .torch_formulas import in_torch


class Function(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.forward = function


class Constant(nn.Module):
    """One sample of it, which broadcasts over the batch."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        dtype = torch.int64 if layer.integer else torch.float64
        self.register_buffer("value", torch.full((1, *layer.dims), layer.value, dtype=dtype))

    def forward(self) -> Any:
        return self.value


class ScaleBias(nn.Module):
    def __init__(self, shape: tuple[int, ...], trailing: int) -> None:
        super().__init__()
        self.weight, self.bias = (nn.Parameter(torch.empty(*shape, *[1] * trailing)) for _ in range(2))

    def forward(self, x: Any) -> Any:
        return torch.addcmul(self.bias, self.weight, x)


class Recurrent(nn.Module):
    """Gives (sequence, final hidden, final cell), with the batch first in each."""

    def __init__(self, stack: Any) -> None:
        super().__init__()
        self.stack = stack

    def forward(self, x: Any, hidden: Any, lengths: Any, cell: Any) -> tuple[Any, ...]:
        state: Any = [s.transpose(0, 1).contiguous() for s in (hidden, cell) if s is not None] or [None]
        steps = x.shape[1]
        if lengths is not None:
            x = rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        y, final = self.stack(x, tuple(state) if len(state) > 1 else state[0])
        if lengths is not None:
            y = rnn.pad_packed_sequence(y, batch_first=True, total_length=steps)[0]
        return y, *[s.transpose(0, 1) for s in (final if isinstance(final, tuple) else [final])]


class Attention(nn.Module):
    def __init__(self, layer: Any) -> None:
        super().__init__()
        refuse(layer, not (layer.rotary or layer.operands[2]), "rotary positions or lengths")
        refuse(layer, not (layer.causal and layer.operands[1]), "causal cross-attention")
        self.heads, self.causal, self.dropout = layer.num_heads, layer.causal, layer.dropout
        for key, weight in layer.weights.items():
            self.register_parameter(key, nn.Parameter(torch.empty(weight.shape)))

    def project(self, role: str, x: Any) -> Any:
        return F.linear(x, getattr(self, f"{role}_matrix"), getattr(self, f"{role}_bias", None))

    def forward(self, x: Any, memory: Any, lengths: None) -> Any:
        memory = x if memory is None else memory
        q, k, v = (
            self.project(role, source).unflatten(-1, (self.heads, -1)).transpose(1, 2)
            for role, source in (("query", x), ("key", memory), ("value", memory))
        )
        y = F.scaled_dot_product_attention(q, k, v, None, self.dropout * self.training, self.causal)
        return self.project("output", y.transpose(1, 2).flatten(2))


class Values(nn.Module):
    """A batch of one, which what follows broadcasts."""

    def __init__(self, layer: Any) -> None:
        super().__init__()
        self.values = nn.Parameter(torch.empty(layer.dims))

    def forward(self) -> Any:
        return self.values[None]


def refuse(layer: Layer, unless: object, what: str) -> None:
    if not unless:
        raise NotImplementedError(f"{layer.name or layer.kind}: no PyTorch module stands in for {what}")


def geometry(layer: Layer, window: Window) -> dict[str, Any]:
    refuse(layer, len(window) <= 3, "more than 3 spatial dims")
    refuse(layer, all(axis.before == axis.after for axis in window), "asymmetric padding")
    fields = {"kernel_size": "kernel", "stride": "stride", "padding": "before", "dilation": "dilation"}
    return {key: tuple(getattr(axis, field) for axis in window) for key, field in fields.items()}


def convolution(layer: Any) -> Any:
    op, (channels, *sizes) = layer.op, fill(layer.parents[0].dims, 5040)
    settings = tuple(sizes), layer.kernel_size, op.stride, op.padding, op.dilation
    options = {"groups": op.groups, "bias": layer.has_bias}
    if isinstance(layer, L.Deconvolution):
        kind, options["output_padding"] = "ConvTranspose", op.output_padding
        options |= geometry(layer, slide_back(*settings, op.output_padding))
    else:
        kind, options = "Conv", options | geometry(layer, slide(*settings))
    return getattr(nn, f"{kind}{len(sizes)}d")(channels, layer.out_channels, **options)


def pooling(layer: Any) -> Any:
    op = layer.op
    window = op.window((1, *fill(layer.parents[0].dims, 5040)))
    options = geometry(layer, window) | {"ceil_mode": op.ceil_mode}
    if op.mode == "max":
        return getattr(nn, f"MaxPool{len(window)}d")(**options)
    refuse(layer, set(options.pop("dilation")) == {1}, "a dilated average")
    if options["kernel_size"] == window.inputs and not any(options["padding"]):
        return getattr(nn, f"AdaptiveAvgPool{len(window)}d")(1)
    return getattr(nn, f"AvgPool{len(window)}d")(**options, count_include_pad=op.mode == "average")


def linear(layer: Any) -> Any:
    outputs, inputs = layer.weights["matrix"].shape
    kept, parts = layer.op.kept_axes, [nn.Linear(inputs, outputs, layer.has_bias)]
    if len(layer.parents[0].dims) > kept:
        parts.insert(0, nn.Flatten(kept))
    if len(layer.neurons) > 1:
        parts.append(nn.Unflatten(kept, layer.neurons))
    return nn.Sequential(*parts) if len(parts) > 1 else parts[0]


def batch_norm(layer: Any) -> Any:
    refuse(layer, layer.variance == "standard", "LBANN's variance")
    kind = getattr(nn, f"BatchNorm{max(len(layer.dims) - 1, 1)}d")
    return kind(layer.dims[0], layer.epsilon, 1 - layer.decay)


def layer_norm(layer: Any) -> Any:
    refuse(layer, layer.has_scale, "a layer norm without a scale")
    return nn.LayerNorm(layer.weights["scale"].shape, layer.epsilon, bias=layer.has_bias)


def positions(layer: Any) -> Any:
    return Function(lambda x: torch.arange(x.shape[dim(layer.axis)], device=x.device)[None] + layer.start)


def concatenation(layer: Any) -> Any:
    def join(*parts: Any) -> Any:
        samples = max(len(x) for x in parts)
        return torch.cat([x.expand(samples, *x.shape[1:]) for x in parts], dim(layer.op.axis))

    return Function(join)


def recurrent(layer: Any) -> Any:
    standard = getattr(layer, "linear_before_reset", True) and not getattr(layer, "cell_clip", None)
    refuse(layer, standard and not layer.reverse, "this kind of cell")
    options = {"bidirectional": layer.bidirectional, "dropout": layer.dropout, "batch_first": True}
    if isinstance(layer, L.LSTM):
        refuse(layer, (layer.operands[1] is None) == (layer.operands[3] is None), "half an initial state")
        options["proj_size"] = layer.projection_size or 0
    if isinstance(layer, L.RNN):
        options["nonlinearity"] = layer.nonlinearity
    kind = getattr(nn, type(layer).__name__)
    return Recurrent(kind(layer.parents[0].dims[1], layer.hidden_size, layer.num_layers, **options))


def dim(axis: int) -> int:
    return axis + 1 if axis >= 0 else axis


def softmax(layer: Any) -> Any:
    refuse(layer, layer.op.axis is not None or len(layer.dims) == 1, "a softmax over several dims")
    return getattr(nn, type(layer).__name__)(dim(layer.op.axis or 0))


def cross_entropy(layer: Any, reduction: str = "none") -> Any:
    axis = dim(layer.op.axis)

    def loss(scores: Any, labels: Any, lengths: Any) -> Any:
        if axis == -1:
            scores, targets = scores.flatten(0, -2), labels.flatten()
        else:
            scores, targets = scores.movedim(axis, 1), labels
        if lengths is None and reduction == "mean":
            return F.cross_entropy(scores, targets)
        values = F.cross_entropy(scores, targets, reduction="none").reshape(labels.shape)
        if lengths is None:
            return values.reshape(len(labels), -1).mean(1)
        valid = torch.arange(labels.shape[1], device=labels.device) < lengths[:, None]
        return (values.reshape(*valid.shape, -1).mean(2) * valid).sum(1) / lengths.clamp(min=1)

    return Function(loss)


def squared_error(layer: Any, reduction: str = "none") -> Any:
    if reduction == "mean":
        return nn.MSELoss()
    return Function(lambda a, b: F.mse_loss(a, b, reduction="none").reshape(len(a), -1).mean(1))


def scale_bias(layer: Any) -> Any:
    shape = layer.weights["scale"].shape
    return ScaleBias(shape, len(layer.dims) - len(shape))


MODULES: dict[type, Callable[..., Any]] = {
    **{getattr(L, kind.__name__): lambda layer: Function(in_torch(layer.op)) for kind in FORMULAS},
    L.Constant: Constant,
    **dict.fromkeys([L.Convolution, L.Deconvolution], convolution),
    **dict.fromkeys([L.FullyConnected, L.ChannelwiseFullyConnected], linear),
    **dict.fromkeys([L.GRU, L.LSTM, L.RNN], recurrent),
    **dict.fromkeys([L.EntrywiseScaleBias, L.ChannelwiseScaleBias], scale_bias),
    **dict.fromkeys([L.Softmax, L.LogSoftmax], softmax),
    L.Pooling: pooling,
    L.BatchNormalization: batch_norm,
    L.SoftmaxCrossEntropy: cross_entropy,
    L.MeanSquaredError: squared_error,
    L.Embedding: lambda layer: nn.Embedding(layer.num_embeddings, layer.embedding_dim, layer.op.padding_idx),
    L.Relu: lambda layer: nn.ReLU(),
    L.Dropout: lambda layer: nn.Dropout(1 - layer.keep_prob),
    L.Identity: lambda layer: nn.Identity(),
    L.StopGradient: lambda layer: Function(torch.detach),
    L.Sum: lambda layer: Function(lambda first, *rest: sum(rest, first)),
    L.Reshape: lambda layer: Function(lambda x: x.reshape(len(x), *layer.op.dims)),
    L.Transpose: lambda layer: Function(lambda x, order=layer.op.order: x.permute(order)),
    L.Slice: lambda layer: Function(itemgetter(layer.op.region(len(layer.dims) + 1))),
    L.Concatenation: concatenation,
    L.MultiHeadAttention: Attention,
    L.WeightsLayer: Values,
    L.LayerNorm: layer_norm,
    L.Positions: positions,
    Part: lambda layer: Function(lambda outputs: outputs[layer.index]),
}
