"""Each kind of layer as ONNX nodes, in inference mode. ONNX's axes count the batch; a layer's do not."""

from collections.abc import Callable
from typing import Any

import numpy as np

from ... import layers, ops
from ...ops.base import array_axis, per_channel
from . import write_recurrent, write_windows
from .builder import Builder


def fully_connected(add: Builder, x: str) -> str:
    x = x if _rank(add) == 2 else add.Flatten(x)
    y = add.Gemm(x, add.weight("matrix"), add.weight("bias"), transB=1)
    return y if len(add.layer.dims) == 1 else add.Reshape(y, [0, *add.layer.dims])


def channelwise_fully_connected(add: Builder, x: str) -> str:
    matrix = add.array("matrix")
    x = x if _rank(add) == 3 else add.Reshape(x, [0, 0, matrix.shape[1]])
    y = add.MatMul(x, add.constant(matrix.T, f"{add.name}.matrix"))
    y = add.Add(y, add.weight("bias")) if "bias" in add.layer.weights else y
    return y if len(add.layer.dims) == 2 else add.Reshape(y, [0, 0, *add.layer.dims[1:]])


def channelwise_scale_bias(add: Builder, x: str) -> str:
    scale, bias = (per_channel(add.array(key), _rank(add)) for key in ("scale", "bias"))
    return add.Add(add.Mul(x, scale), bias)


def batch_normalization(add: Builder, x: str) -> str:
    layer = add.layer
    return add.BatchNormalization(
        x, *map(add.weight, layer.weights), epsilon=layer.epsilon, momentum=layer.decay
    )


def softmax(add: Builder, x: str) -> str:
    operator = type(add.layer.op).__name__
    if add.layer.op.axis is not None or _rank(add) == 2:
        return add.node(operator, 1, x, axis=array_axis(add.layer.op.axis or 0, _rank(add)))[0]
    return add.Reshape(add.node(operator, 1, add.Flatten(x), axis=1)[0], add.Shape(x))


def slice_(add: Builder, x: str) -> str:
    start, stop = add.layer.op.start, add.layer.op.stop
    return add.Slice(x, [start or 0], [np.iinfo(np.int64).max if stop is None else stop], [_axis(add)])


def softmax_cross_entropy(add: Builder, scores: str, labels: str, lengths: str | None = None) -> str:
    axis, valid = _axis(add), _valid(add, labels, lengths)
    if axis != 1:
        scores = add.Transpose(scores, perm=[0, axis, *[i for i in range(1, _rank(add)) if i != axis]])
    labels = add.Where(valid, labels, 0) if valid else labels
    return _mean(add, add.SoftmaxCrossEntropyLoss(scores, labels, reduction="none"), _rank(add) - 1, valid)


def accuracy(add: Builder, scores: str, labels: str, lengths: str | None = None) -> str:
    if len(add.layer.operands[1].dims) + 1 == _rank(add):
        labels = add.ArgMax(labels, axis=_axis(add), keepdims=0)
    right = add.Cast(add.Equal(add.ArgMax(scores, axis=_axis(add), keepdims=0), labels), to=add.real)
    return _mean(add, right, _rank(add) - 1, _valid(add, labels, lengths))


def mean_squared_error(add: Builder, prediction: str, truth: str) -> str:
    error = add.Sub(prediction, truth)
    return _mean(add, add.Mul(error, error), _rank(add))


def cross_entropy(add: Builder, prediction: str, truth: str) -> str:
    terms = add.Mul(truth, add.Log(add.Where(add.Equal(truth, 0.0), 1.0, prediction)))
    return add.Neg(_reduce(add, "ReduceSum", terms, _rank(add)))


def _valid(add: Builder, labels: str, lengths: str | None) -> str | None:
    if lengths is None:
        return None
    valid = add.Reshape(add.within(lengths, labels), [0, 0, *[1] * (_rank(add) - 3)])
    return add.Expand(valid, add.Shape(labels))


def _mean(add: Builder, x: str, rank: int, valid: str | None = None) -> str:
    if valid is None:
        return _reduce(add, "ReduceMean", x, rank)
    count = _reduce(add, "ReduceSum", add.Cast(valid, to=add.real), rank)
    return add.Div(_reduce(add, "ReduceSum", add.Where(valid, x, 0.0), rank), add.Max(count, 1.0))


def _reduce(add: Builder, operator: str, x: str, rank: int) -> str:
    """Over everything but the batch axis."""
    return x if rank == 1 else add.node(operator, 1, x, range(1, rank), keepdims=0)[0]


def _rank(add: Builder) -> int:
    return len(add.layer.operands[0].dims) + 1


def _axis(add: Builder) -> int:
    return array_axis(add.layer.op.axis, _rank(add))


#: By the class of the layer's one op, or else by the layer's own. Each takes the builder and the parents.
WRITERS: dict[type, Callable[..., Any]] = {
    ops.Convolution: write_windows.convolution,
    ops.Deconvolution: write_windows.deconvolution,
    ops.Pooling: write_windows.pooling,
    ops.FullyConnected: fully_connected,
    ops.ChannelwiseFullyConnected: channelwise_fully_connected,
    ops.Embedding: lambda add, x: add.Gather(add.weight("embeddings"), x),
    ops.EntrywiseScaleBias: lambda add, x: add.Add(add.Mul(x, add.weight("scale")), add.weight("bias")),
    ops.ChannelwiseScaleBias: channelwise_scale_bias,
    ops.Relu: lambda add, x: add.Relu(x),
    ops.Sigmoid: lambda add, x: add.Sigmoid(x),
    ops.Tanh: lambda add, x: add.Tanh(x),
    ops.LeakyRelu: lambda add, x: add.LeakyRelu(x, alpha=add.layer.op.negative_slope),
    ops.Elu: lambda add, x: add.Elu(x, alpha=add.layer.op.alpha),
    ops.Softmax: softmax,
    ops.LogSoftmax: softmax,
    ops.Scale: lambda add, x: add.Mul(x, float(add.layer.op.constant)),
    ops.Sum: lambda add, *x: add.Add(*x) if len(x) == 2 else add.Sum(*x),
    ops.Multiply: lambda add, a, b: add.Mul(a, b),
    ops.Identity: lambda add, x: x,
    ops.StopGradient: lambda add, x: x,
    ops.Reshape: lambda add, x: add.Reshape(x, [0, *add.layer.op.dims]),
    ops.Transpose: lambda add, x: add.Transpose(x, perm=add.layer.op.order),
    ops.Slice: slice_,
    ops.Concatenation: lambda add, *x: add.Concat(*x, axis=_axis(add)),
    ops.SoftmaxCrossEntropy: softmax_cross_entropy,
    ops.CategoricalAccuracy: accuracy,
    ops.MeanSquaredError: mean_squared_error,
    ops.CrossEntropy: cross_entropy,
    layers.BatchNormalization: batch_normalization,
    layers.Dropout: lambda add, x: add.Dropout(x, 1 - add.layer.keep_prob),
    layers.Constant: lambda add: add.for_each_sample(add.layer.value, add.layer.dims),
    layers.WeightsLayer: lambda add: add.for_each_sample(add.weight("values"), add.layer.dims),
    layers.GRU: write_recurrent.stack,
    layers.LSTM: write_recurrent.stack,
    layers.RNN: write_recurrent.stack,
}
