"""Each of LBANN's layers as ours, with LBANN's defaults. In its schema, 0 stands for the default.

A reader takes the layer's own message, the keywords that all layers have, and the parents.
"""

from collections.abc import Callable
from math import prod
from typing import Any

from ... import layers, ops
from ...layers import Layer
from ...layers.base import fill
from ...ops.base import require
from ..contents import supported
from .schema import PACKAGE, message

Options = dict[str, Any]


def convolution(p: Any, options: Options, x: Layer) -> Layer:
    kind, settings = layers.Convolution, {"stride": 1, "padding": 0, "dilation": 1}
    if hasattr(p, "output_padding"):
        kind, settings = layers.Deconvolution, settings | {"output_padding": 0}
    _check_rank(p, x)
    return kind(
        x,
        p.out_channels,
        _each_axis(p.kernel_size, 0),
        **{name: _each_axis(getattr(p, name), default) for name, default in settings.items()},
        groups=_wrapped(p, "groups", 1),
        has_bias=_wrapped(p, "has_bias", True),
        **options,
    )


def pooling(p: Any, options: Options, x: Layer) -> Layer:
    _check_rank(p, x)
    kernel, padding, stride = (
        _each_axis(getattr(p, name) if p.has_vectors else [getattr(p, f"{name}_i")], 0)
        for name in ("pool_dims", "pool_pads", "pool_strides")
    )
    return layers.Pooling(x, p.pool_mode, kernel, stride, padding, **options)


def _check_rank(p: Any, x: Layer) -> None:
    require(p.num_dims == len(x.dims) - 1, f"num_dims is {p.num_dims}, but the input has dims {x.dims}")


def _each_axis(values: Any, default: int) -> Any:
    require(max(values, default=0) <= 2**16, f"{list(values)} is too large for a window")
    return tuple(values) if len(values) > 1 else next(iter(values), default)


def _wrapped(p: Any, name: str, default: Any) -> Any:
    return getattr(p, name).value if p.HasField(name) else default


def _dims(own: Any, options: Options) -> Any:
    """A hint layer's dims overwrite the layer's own."""
    return None if "hint_layer" in options else own


def batch_normalization(p: Any, options: Options, x: Layer) -> Layer:
    older = {"": p.statistics_group_size, "local": 1, "global": -1}
    supported(p.stats_aggregation in older, f"stats_aggregation {p.stats_aggregation!r} is not supported")
    group = older[p.stats_aggregation] or 1
    variance = "lbann_biased" if p.no_bessel_correction else "lbann"
    return layers.BatchNormalization(
        x, p.decay or 0.9, p.epsilon or 1e-5, variance, None if group < 0 else group, **options
    )


def gru(p: Any, options: Options, x: Layer, hidden: Layer) -> Layer:
    count = _wrapped(p, "num_layers", 1)
    require(
        hidden.dims == (count, p.hidden_size), f"the initial state must have dims {(count, p.hidden_size)}"
    )
    require(count <= 1024, f"num_layers={count} is too large")
    zeros = isinstance(hidden, layers.Constant) and hidden.value == 0
    return layers.GRU(x, p.hidden_size, count, initial_hidden=None if zeros else hidden, **options)


def identity(p: Any, options: Options, x: Layer) -> Layer:
    """Our export cuts a GRU's final state from its output, under the name that the state has here anyway."""
    stack = x.operands[0] if isinstance(x, layers.Slice) else None
    if isinstance(stack, layers.GRU) and options["name"] == stack.final_hidden.name and stack.num_layers == 1:
        steps = stack.dims[0] or 0
        if x.op == ops.Slice(0, steps - 1, steps):
            return stack.final_hidden
    return layers.Identity(x, **options)


def softmax(p: Any, options: Options, x: Layer) -> Layer:
    modes = {"": None, "instance": None, "channel": 0}
    require(p.softmax_mode in modes, f'softmax_mode must be "instance" or "channel", got {p.softmax_mode!r}')
    return layers.Softmax(x, 0 if len(x.dims) == 1 else modes[p.softmax_mode], **options)


def cross_entropy(p: Any, options: Options, prediction: Layer, truth: Layer) -> Layer:
    if not p.use_labels:
        return layers.CrossEntropy(prediction, _like(truth, prediction.dims), **options)
    over_classes = isinstance(prediction, layers.Softmax) and prediction.op.axis == 0
    supported(over_classes, "use_labels needs a softmax over the channels as its first parent")
    scores, positions = prediction.operands[0], prediction.dims[1:]
    if not positions:
        return layers.SoftmaxCrossEntropy(scores, _like(truth, ()), **options)
    supported(None not in positions, "use_labels needs fixed dims")
    # LBANN adds up the positions, where we average them.
    mean = layers.SoftmaxCrossEntropy(scores, _like(truth, positions))
    return layers.Scale(mean, prod(fill(positions, 1)), **options)


def accuracy(p: Any, options: Options, scores: Layer, truth: Layer) -> Layer:
    scores = _like(scores, (prod(fill(scores.dims, 1)),))
    return layers.CategoricalAccuracy(
        scores, _like(truth, () if truth.dims in ((), (1,)) else scores.dims), **options
    )


def _like(x: Layer, dims: Any) -> Layer:
    """LBANN's losses compare flattened samples, and its scalars have dims (1,) where ours have none."""
    return x if x.dims == dims else layers.Reshape(x, dims)


def _alike(*parents: Layer) -> list[Layer]:
    return [_like(x, (1,)) if not x.dims and any(y.dims for y in parents) else x for x in parents]


def weighted_sum(p: Any, options: Options, *parents: Layer) -> Layer:
    require(len(p.scaling_factors) == len(parents), "it needs one scaling factor for each parent")
    return layers.Sum(list(map(layers.Scale, _alike(*parents), p.scaling_factors)), **options)


def hadamard(p: Any, options: Options, *parents: Layer) -> Layer:
    product, *factors = _alike(*parents)
    for factor in factors[:-1]:
        product = layers.Multiply(product, factor)
    return (
        layers.Multiply(product, factors[-1], **options) if factors else layers.Identity(product, **options)
    )


def operator_layer(p: Any, options: Options, *parents: Layer) -> Layer:
    require(len(p.ops) == 1 and p.ops[0].HasField("parameters"), "it must have exactly one operator")
    name = p.ops[0].parameters.TypeName().removeprefix(f"{PACKAGE}.")
    p.ops[0].parameters.Unpack(settings := message(name))
    return OPERATORS[name.removesuffix("Operator")](settings, options, *_alike(*parents))


def _plain(kind: Any) -> Callable[..., Layer]:
    return lambda p, options, x: kind(x, **options)


OPERATORS: dict[str, Callable[..., Layer]] = {
    "Sigmoid": _plain(layers.Sigmoid),
    "Tanh": _plain(layers.Tanh),
    "Scale": lambda p, options, x: layers.Scale(x, p.constant, **options),
    "Negative": lambda p, options, x: layers.Scale(x, -1, **options),
    "Square": lambda p, options, x: layers.Multiply(x, x, **options),
    "Add": lambda p, options, a, b: layers.Sum(a, b, **options),
    "Subtract": lambda p, options, a, b: layers.Sum(a, layers.Scale(b, -1), **options),
    "Multiply": lambda p, options, a, b: layers.Multiply(a, b, **options),
}
#: The layers that can take their dims from a hint layer.
HINTED = ("fully_connected", "reshape", "constant", "weights_layer")
READERS: dict[str, Callable[..., Layer]] = {
    "convolution": convolution,
    "deconvolution": convolution,
    "pooling": pooling,
    "fully_connected": lambda p, options, x: layers.FullyConnected(
        x, _dims(p.num_neurons, options), p.has_bias, **options
    ),
    "channelwise_fully_connected": lambda p, options, x: layers.ChannelwiseFullyConnected(
        x, tuple(p.output_channel_dims), _wrapped(p, "bias", True), **options
    ),
    "embedding": lambda p, options, x: layers.Embedding(
        x, p.num_embeddings, p.embedding_dim, _wrapped(p, "padding_idx", None), **options
    ),
    "entrywise_scale_bias": _plain(layers.EntrywiseScaleBias),
    "channelwise_scale_bias": _plain(layers.ChannelwiseScaleBias),
    "batch_normalization": batch_normalization,
    "gru": gru,
    "relu": _plain(layers.Relu),
    "elu": lambda p, options, x: layers.Elu(x, p.alpha or 1, **options),
    "leaky_relu": lambda p, options, x: layers.LeakyRelu(x, p.negative_slope or 0.01, **options),
    "softmax": softmax,
    "log_softmax": lambda p, options, x: layers.LogSoftmax(x, 0 if len(x.dims) == 1 else None, **options),
    "dropout": lambda p, options, x: layers.Dropout(x, 1 if p.keep_prob < 0 else p.keep_prob, **options),
    "operator_layer": operator_layer,
    "sum": lambda p, options, *x: layers.Sum(_alike(*x), **options),
    "weighted_sum": weighted_sum,
    "hadamard": hadamard,
    **dict.fromkeys(("identity", "split", "evaluation", "dummy"), identity),
    "stop_gradient": _plain(layers.StopGradient),
    "reshape": lambda p, options, x: layers.Reshape(
        x, _dims([size if size > 0 else -1 for size in p.dims], options), **options
    ),
    "permute": lambda p, options, x: layers.Transpose(x, p.axes, **options),
    "concatenation": lambda p, options, *x: layers.Concatenation(
        [_like(part, part.dims or (1,)) for part in x], axis=p.axis, **options
    ),
    "constant": lambda p, options: layers.Constant(p.value, _dims(p.num_neurons, options), **options),
    "weights_layer": lambda p, options: layers.WeightsLayer(_dims(p.dims, options), **options),
    "cross_entropy": cross_entropy,
    "mean_squared_error": lambda p, options, a, b: layers.MeanSquaredError(a, _like(b, a.dims), **options),
    "categorical_accuracy": accuracy,
}
