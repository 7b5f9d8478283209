"""Softmax, losses and metrics."""

from math import prod
from typing import Any

import numpy as np

from .... import layers
from ....layers import Layer, Reduction, Select
from ....ops.base import require
from .common import Native, Options, Out, along, constant, expansion, fixed, flat, indices, like, plain_writer


def read_softmax(p: Any, options: Options, x: Layer) -> Layer:
    modes = {"": None, "instance": None, "channel": 0}
    require(p.softmax_mode in modes, f'softmax_mode must be "instance" or "channel", got {p.softmax_mode!r}')
    return layers.Softmax(x, 0 if len(x.dims) == 1 else modes[p.softmax_mode], **options)


def read_channelwise_softmax(p: Any, options: Options, x: Layer) -> Layer:
    """Over one dim, or by default over all but that one."""
    require(-len(x.dims) <= p.dim < len(x.dims), f"dim={p.dim} is not one of the dims {x.dims}")
    if p.single_dim_mode or len(x.dims) == 2:
        return layers.Softmax(x, p.dim if p.single_dim_mode else 1 - p.dim % 2, **options)
    return along(x, p.dim, lambda rows: layers.Softmax(rows, 1))


def logits(probabilities: Any) -> tuple[Layer, list[int], int] | None:
    """The scores behind a softmax that may have been permuted and sliced since, sliced alike.

    With them come their dim for each of ``probabilities``, and the dim of their classes.
    """
    moves = []
    while type(probabilities) in (layers.Identity, layers.Transpose, layers.Slice):
        moves.append(probabilities)
        probabilities = probabilities.operands[0]
    if not isinstance(probabilities, layers.Softmax) or probabilities.op.axis is None:
        return None
    scores, order = probabilities.operands[0], list(range(len(probabilities.dims)))
    classes = order[probabilities.op.axis]
    for move in reversed(moves):
        if isinstance(move, layers.Transpose):
            order = [order[axis] for axis in move.op.axes]
        elif isinstance(move, layers.Slice):
            if order[move.axis] == classes:
                return None
            scores = layers.Slice(scores, order[move.axis], move.start, move.stop)
    return scores, order, classes


def read_cross_entropy(p: Any, options: Options, prediction: Layer, truth: Layer) -> Layer:
    """With ``use_labels``, the classes come first, positions add up, and a label of no class adds nothing."""
    if not p.use_labels:
        return layers.CrossEntropy(prediction, like(truth, prediction.dims), **options)
    count, *positions = prediction.dims
    labels, (scores, order, classes) = (
        indices(like(truth, tuple(positions))),
        logits(prediction) or (None, [], 0),
    )
    if scores is not None and order == [classes, *sorted(order[1:])]:
        labels = Select((labels >= 0) * (labels < count), labels, -1)
        return layers.SoftmaxCrossEntropy(
            scores, labels, classes, ignore_index=-1, reduction="sum", **options
        )
    one_hot = layers.OneHot(labels, fixed(prediction)[0], "zero")
    return layers.CrossEntropy(
        prediction, layers.Transpose(one_hot, (len(positions), *range(len(positions)))), **options
    )


def read_accuracy(p: Any, options: Options, scores: Layer, truth: Layer) -> Layer:
    scores = flat(scores)
    labels = indices(like(truth, ())) if truth.dims == (1,) != scores.dims else like(truth, scores.dims)
    return layers.CategoricalAccuracy(scores, labels, top_k=getattr(p, "k", 1), **options)


def paired_reader(kind: Any) -> Any:
    return lambda p, options, a, b: kind(a, like(b, a.dims), **options)


def write_softmax(out: Out, layer: Any, x: str) -> str:
    axis, rank = layer.op.axis, len(layer.dims)
    if axis is None or rank == 1:
        return out.add("softmax", x)
    if (axis := axis % rank) in (0, rank - 1):
        return out.add("channelwise_softmax", x, dim=axis, single_dim_mode=True)
    y = out.add("permute", x, axes=[axis, *range(axis), *range(axis + 1, rank)])
    y = out.add("channelwise_softmax", y, single_dim_mode=True)
    return out.add("permute", y, axes=[*range(1, axis + 1), 0, *range(axis + 1, rank)])


@expansion
def write_log_softmax(layer: Any, x: Layer) -> Layer:
    if (axis := layer.op.axis) is None or len(x.dims) == 1:
        return Native("log_softmax", x.dims, x)
    shifted = x - Reduction(layers.StopGradient(x), "max", axis, keepdims=True)
    return shifted - layers.Log(Reduction(layers.Exp(shifted), "sum", axis, keepdims=True))


def valid(layer: Any, labels: Layer) -> Layer | None:
    """Which labels count, unless all do."""
    ignored, lengths = layer.op.ignore_index, layer.operands[2]
    kept = None if ignored is None else layers.NotEqual(labels, ignored)
    if lengths is None:
        return kept
    within = constant(np.indices(fixed(labels))[0]) < lengths
    return within if kept is None else kept * within


def reduced(layer: Any, total: Layer, labels: Layer, counted: Layer | None) -> Layer:
    """From the sum over a sample's valid positions."""
    if layer.op.reduction == "sum" or not labels.dims:
        return total
    if counted is None:
        return total * (1 / prod(fixed(labels)))
    return total / layers.Maximum(Reduction(counted), 1)


@expansion
def write_softmax_cross_entropy(layer: Any, scores: Any, labels: Layer, _: Any) -> Layer:
    axis, counted, smoothing = (
        layer.op.axis % len(scores.dims),
        valid(layer, labels),
        layer.op.label_smoothing,
    )
    first: Layer = layers.Softmax(scores, axis)
    if axis:
        first = layers.Transpose(first, (axis, *[i for i in range(len(scores.dims)) if i != axis]))
    given = labels if counted is None else Select(counted, labels, scores.dims[axis] + 1)
    total: Layer = Native("cross_entropy", (), first, like(given, (1, *labels.dims)), use_labels=True)
    if smoothing:
        uniform = Reduction(layers.LogSoftmax(scores, axis), "mean", axis)
        total = (1 - smoothing) * total - smoothing * Reduction(
            uniform if counted is None else Select(counted, uniform, 0.0)
        )
    return reduced(layer, total, labels, counted)


@expansion
def write_accuracy(layer: Any, scores: Any, labels: Layer, _: Any) -> Layer:
    axis, k, one_hot = layer.op.axis % len(scores.dims), layer.op.top_k, labels.dims == scores.dims
    if len(scores.dims) == 1 and layer.op.ignore_index is None:
        truth = labels if one_hot else layers.OneHot(labels, scores.dims[0], "zero")
        if k == 1:
            return Native("categorical_accuracy", (), scores, truth)
        return Native("top_k_categorical_accuracy", (), scores, truth, k=k)
    classes = constant(np.indices(fixed(scores))[axis])
    if one_hot:  # the first of the highest
        best = layers.Equal(labels, Reduction(labels, "max", axis, keepdims=True))
        labels = Reduction(Select(best, classes, scores.dims[axis]), "min", axis)
    given, counted = like(labels, (*scores.dims[:axis], 1, *scores.dims[axis + 1 :])), valid(layer, labels)
    own = Reduction(Select(layers.Equal(classes, given), scores, 0.0), "sum", axis, keepdims=True)
    right = Reduction(Select(classes < given, scores >= own, scores > own), "sum", axis) < k
    return reduced(layer, Reduction(right if counted is None else right * counted), labels, counted)


@expansion
def write_binary_cross_entropy(layer: Any, prediction: Layer, truth: Layer) -> Layer:
    return Reduction(Native(f"{type(layer).__name__}Operator", truth.dims, prediction, truth), "mean")


FIELDS: dict[str, Any] = {
    "softmax": {"softmax_mode": "string"},
    "channelwise_softmax": {"dim": "int64", "single_dim_mode": "bool"},
    "cross_entropy": {"use_labels": "bool"},
    "top_k_categorical_accuracy": {"k": "int64"},
}
READERS: dict[str, Any] = {
    "softmax": read_softmax,
    "channelwise_softmax": read_channelwise_softmax,
    "log_softmax": lambda p, options, x: layers.LogSoftmax(x, 0 if len(x.dims) == 1 else None, **options),
    "cross_entropy": read_cross_entropy,
    "mean_squared_error": paired_reader(layers.MeanSquaredError),
    "mean_absolute_error": paired_reader(layers.MeanAbsoluteError),
    **dict.fromkeys(("categorical_accuracy", "top_k_categorical_accuracy"), read_accuracy),
}
WRITERS: dict[type, Any] = {
    layers.Softmax: write_softmax,
    layers.LogSoftmax: write_log_softmax,
    layers.SoftmaxCrossEntropy: write_softmax_cross_entropy,
    layers.CrossEntropy: plain_writer("cross_entropy"),
    layers.MeanSquaredError: plain_writer("mean_squared_error"),
    layers.MeanAbsoluteError: plain_writer("mean_absolute_error"),
    **dict.fromkeys(
        (layers.BinaryCrossEntropy, layers.SigmoidBinaryCrossEntropy), write_binary_cross_entropy
    ),
    layers.CategoricalAccuracy: write_accuracy,
}
