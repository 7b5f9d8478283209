"""Losses and metrics, with one value for each sample."""

from typing import Any

from .... import layers, ops
from ...contents import supported
from ..builder import Builder
from ..node import Node
from ..views import View


def read_softmax_cross_entropy(node: Node) -> View:
    scores, reduction = node.real(), node.attribute("reduction", "mean")
    supported(reduction == "none", f"attribute reduction={reduction!r} mixes samples")
    supported(
        len(scores.dims) == 1 and node.input(2) is None, "it must have one label a sample, and no weights"
    )
    labels = node.per_sample(1, 0)
    return labels.holding(layers.SoftmaxCrossEntropy(scores, labels.expect(0)))


def write_softmax_cross_entropy(add: Builder, scores: str, labels: str, lengths: str | None = None) -> str:
    axis, valid, smoothing = add.axis, _valid(add, labels, lengths), add.layer.op.label_smoothing
    if axis != 1:
        scores = add.Transpose(scores, perm=[0, axis, *[i for i in range(1, add.rank) if i != axis]])
    losses = add.SoftmaxCrossEntropyLoss(
        scores, add.Where(valid, labels, 0) if valid else labels, reduction="none"
    )
    if smoothing:
        even = add.ReduceMean(add.LogSoftmax(scores, axis=1), [1], keepdims=0)
        losses = add.Sub(add.Mul(losses, 1.0 - smoothing), add.Mul(even, float(smoothing)))
    return _over_positions(add, losses, valid)


def write_accuracy(add: Builder, scores: str, labels: str, lengths: str | None = None) -> str:
    if len(add.layer.operands[1].dims) + 1 == add.rank:
        labels = add.ArgMax(labels, axis=add.axis, keepdims=0)
    count = add.Min(add.size(scores, add.axis), add.layer.op.top_k)
    best = add.node("TopK", 2, scores, count, axis=add.axis)[1]
    right = add.ReduceSum(
        add.truth(add.Equal(best, add.Unsqueeze(labels, [add.axis]))), [add.axis], keepdims=0
    )
    return _over_positions(add, right, _valid(add, labels, lengths))


def write_mean_squared_error(add: Builder, prediction: str, truth: str) -> str:
    error = add.Sub(prediction, truth)
    return _mean(add, add.Mul(error, error))


def write_sigmoid_binary_cross_entropy(add: Builder, logits: str, truth: str) -> str:
    yes, no = add.Softplus(add.Neg(logits)), add.Softplus(logits)
    return _mean(add, add.Add(add.Mul(truth, yes), add.Mul(add.Sub(1.0, truth), no)))


def write_binary_cross_entropy(add: Builder, p: str, truth: str) -> str:
    yes, no = (add.Max(add.Log(x), -100.0) for x in (p, add.Sub(1.0, p)))
    return add.Neg(_mean(add, add.Add(add.Mul(truth, yes), add.Mul(add.Sub(1.0, truth), no))))


def write_cross_entropy(add: Builder, prediction: str, truth: str) -> str:
    terms = add.Mul(truth, add.Log(add.Where(add.Equal(truth, 0.0), 1.0, prediction)))
    return add.Neg(_reduce(add, "ReduceSum", terms, add.rank))


def _valid(add: Builder, labels: str, lengths: str | None) -> str | None:
    ignored = add.layer.op.ignore_index
    valid = None if ignored is None else add.Not(add.Equal(labels, ignored))
    if lengths is None:
        return valid
    within = add.Reshape(add.within(lengths, labels), [0, 0, *[1] * (add.rank - 3)])
    return add.And(valid, within) if valid else add.Expand(within, add.Shape(labels))


def _over_positions(add: Builder, x: str, valid: str | None) -> str:
    rank, mean = add.rank - 1, add.layer.op.reduction == "mean"
    if valid is None:
        return _reduce(add, "ReduceMean" if mean else "ReduceSum", x, rank)
    total = _reduce(add, "ReduceSum", add.Where(valid, x, 0.0), rank)
    return add.Div(total, add.Max(_reduce(add, "ReduceSum", add.truth(valid), rank), 1.0)) if mean else total


def _mean(add: Builder, x: str) -> str:
    return _reduce(add, "ReduceMean", x, add.rank)


def _reduce(add: Builder, operator: str, x: str, rank: int) -> str:
    """Over everything but the batch axis."""
    return x if rank == 1 else add.node(operator, 1, x, range(1, rank), keepdims=0)[0]


READERS: dict[str, Any] = {"SoftmaxCrossEntropyLoss": read_softmax_cross_entropy}
WRITERS: dict[type, Any] = {
    ops.SoftmaxCrossEntropy: write_softmax_cross_entropy,
    ops.CategoricalAccuracy: write_accuracy,
    ops.MeanSquaredError: write_mean_squared_error,
    ops.MeanAbsoluteError: lambda add, prediction, truth: _mean(add, add.Abs(add.Sub(prediction, truth))),
    ops.SigmoidBinaryCrossEntropy: write_sigmoid_binary_cross_entropy,
    ops.BinaryCrossEntropy: write_binary_cross_entropy,
    ops.CrossEntropy: write_cross_entropy,
}
