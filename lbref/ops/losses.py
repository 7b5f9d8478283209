"""Losses and metrics, which give one value per sample, and the objective that adds them up."""

from dataclasses import KW_ONLY, dataclass
from math import prod
from numbers import Integral
from typing import Any, ClassVar, NamedTuple

import numpy as np

from .activations import log_softmax
from .axes import Signature, letters
from .base import Array, Shape, array_axis, require, require_count, require_range, require_shape
from .calls import CheckedOp, checked


def sample_sum(x: Array) -> Array:
    return x.sum(axis=tuple(range(1, x.ndim)))


def per_sample(values: Array, ndim: int) -> Array:
    """One value per sample, shaped to broadcast against (N, ...)."""
    return values.reshape(len(values), *[1] * (ndim - 1))


@dataclass(frozen=True)
class Labelled(CheckedOp):
    """Class scores against integer labels, averaged over each sample's valid positions (0 if it has none).

    scores: (N, *dims), with the classes along ``axis``.  labels: the same without that axis.
    lengths: (N,), how many positions along the labels' first dim are valid; the rest may hold anything.
    A position whose label is ``ignore_index`` is not valid either. ``reduction="sum"`` does not divide.
    """

    axis: int = 0
    _: KW_ONLY
    ignore_index: int | None = None
    reduction: str = "mean"

    integer_inputs = ("labels", "lengths")

    def valid(self, labels: Array, lengths: Array | None) -> Array:
        """Which labels count."""
        valid = np.ones_like(labels, dtype=bool) if self.ignore_index is None else labels != self.ignore_index
        if lengths is None:
            return valid
        within = np.arange(labels.shape[1], like=labels) < lengths[:, None]
        return valid & within.reshape(*within.shape, *[1] * (labels.ndim - 2))

    def divisor(self, valid: Array) -> Array:
        """For each sample."""
        count = sample_sum(valid)
        return np.maximum(count, 1) if self.reduction == "mean" else np.ones_like(count)

    def classes_last(self, scores: Array) -> Array:
        return np.moveaxis(scores, array_axis(self.axis, scores.ndim), -1)

    def declare_axes(self, scores: Shape, labels: Shape, lengths: Shape | None = None) -> Signature:
        own = letters(len(scores))
        classes = own[array_axis(self.axis, len(scores))]
        positions, averages = own[1:].replace(classes, ""), self.reduction == "mean"
        # A length counts from the first position, so it would mean something else in a part of them. And a
        # part cannot tell how many labels the others ignore.
        uneven = lengths is not None or (averages and self.ignore_index is not None)
        whole = own[1:] if uneven else classes
        return Signature(f"{own}, a{positions}, a -> a", whole=whole, mean=positions * averages)

    def output_shapes(self, scores: Shape, labels: Shape, lengths: Shape | None = None) -> tuple[Shape]:
        axis, ignored = array_axis(self.axis, len(scores)), self.ignore_index
        require(
            self.reduction in ("mean", "sum"), f'reduction must be "mean" or "sum", got {self.reduction!r}'
        )
        require(isinstance(ignored, Integral | None), f"ignore_index must be an integer, got {ignored!r}")
        require_shape("labels", labels, scores[:axis] + scores[axis + 1 :])
        require(lengths is None or len(labels) > 1, "lengths needs a sequence of labels in each sample")
        require_shape("lengths", lengths, scores[:1])
        return (scores[:1],)

    def check_values(self, scores: Array, labels: Array, lengths: Array | None = None) -> None:
        if lengths is not None:
            require_range("lengths", lengths, 0, labels.shape[1])
        if lengths is not None or self.ignore_index is not None:
            labels = labels[self.valid(labels, lengths)]
        require_range("labels", labels, 0, scores.shape[array_axis(self.axis, len(scores.shape))] - 1)


@dataclass(frozen=True, kw_only=True)
class SoftmaxCrossEntropy(Labelled):
    """loss = -sum(target * log softmax(scores)), whose gradient is softmax(scores) - target.

    Over K classes, target = (1 - label_smoothing) * one_hot(label) + label_smoothing / K.
    """

    label_smoothing: float = 0.0

    backward_needs = ()

    def __post_init__(self) -> None:
        smoothing = self.label_smoothing
        require(0 <= smoothing <= 1, f"label_smoothing must be between 0 and 1, got {smoothing}")

    class Saved(NamedTuple):
        probabilities: Array  # classes last, and 0 at positions that are not valid
        target: Array
        divisor: Array

    @checked
    def forward(self, scores: Array, labels: Array, lengths: Array | None = None) -> tuple[Array, Saved]:
        scores, valid = self.classes_last(scores), self.valid(labels, lengths)[..., None]
        classes, smoothing = scores.shape[-1], float(self.label_smoothing)
        # Padding is dropped by selection: multiplying by 0 would let a NaN through.
        log_probabilities = log_softmax(np.where(valid, scores, 0), axis=-1)
        one_hot = (labels[..., None] == np.arange(classes, like=labels)).astype(scores.dtype)
        target = np.where(valid, (1 - smoothing) * one_hot + smoothing / classes, 0)
        divisor = self.divisor(valid).astype(scores.dtype)
        loss = -sample_sum(target * np.where(target != 0, log_probabilities, 0)) / divisor
        return loss, self.Saved(np.where(valid, np.exp(log_probabilities), 0), target, divisor)

    def backward(self, saved: Saved, dloss: Array) -> tuple[Array, None, None]:
        error = saved.probabilities - saved.target
        dscores = error * per_sample(dloss / saved.divisor, error.ndim)
        return np.moveaxis(dscores, -1, array_axis(self.axis, dscores.ndim)), None, None


@dataclass(frozen=True, kw_only=True)
class CategoricalAccuracy(Labelled):
    """The share of labels that are among the ``top_k`` highest scores. A tie goes to the lowest class."""

    top_k: int = 1

    differentiable = False

    def __post_init__(self) -> None:
        require_count("top_k", self.top_k)

    @checked
    def forward(self, scores: Array, labels: Array, lengths: Array | None = None) -> tuple[Array, None]:
        scores, valid = self.classes_last(scores), self.valid(labels, lengths)
        scores = np.where(scores == scores, scores, np.inf)  # as in an argmax, a NaN is highest
        classes, labels = np.arange(scores.shape[-1], like=labels), labels[..., None]
        own = np.where(classes == labels, scores, 0).sum(axis=-1, keepdims=True)
        ahead = np.where(classes < labels, scores >= own, scores > own).sum(axis=-1)
        return (sample_sum(valid & (ahead < self.top_k)) / self.divisor(valid)).astype(scores.dtype), None


@dataclass(frozen=True)
class ArgMax(CheckedOp):
    """The index of the first highest entry along one dim, which turns one-hot labels into integers."""

    axis: int = 0

    differentiable = False

    @checked
    def forward(self, x: Array) -> tuple[Array, None]:
        return x.argmax(axis=array_axis(self.axis, x.ndim)), None

    def declare_axes(self, x: Shape) -> Signature:
        own = letters(len(x))
        classes = own[array_axis(self.axis, len(x))]
        return Signature(f"{own} -> {own.replace(classes, '')}", whole=classes)

    def output_dtypes(self, *dtypes: np.dtype) -> np.dtype:
        return np.dtype(np.int64)


class Pair(NamedTuple):
    prediction: Array
    truth: Array


class Paired(CheckedOp):
    """A loss between two tensors of one shape.  prediction, truth: (N, *dims).  loss: (N,)."""

    backward_needs = ("prediction", "truth")
    averages: ClassVar[bool] = False

    def declare_axes(self, *shapes: Any) -> Signature:
        return Signature("n..., n... -> n", mean="..." if self.averages else "")

    def reduce(self, terms: Array) -> Array:
        """From a loss for each entry to one for each sample."""
        return sample_sum(terms) / (max(prod(terms.shape[1:]), 1) if self.averages else 1)

    def spread(self, dloss: Array, shape: Shape) -> Array:
        """The adjoint of ``reduce``, shaped to broadcast."""
        return per_sample(dloss, len(shape)) / (max(prod(shape[1:]), 1) if self.averages else 1)

    def output_shapes(self, prediction: Shape, truth: Shape) -> tuple[Shape]:
        require_shape("truth", truth, prediction)
        return (prediction[:1],)


@dataclass(frozen=True)
class MeanSquaredError(Paired):
    """loss = the mean of (prediction - truth)^2 over a sample."""

    averages = True

    @checked
    def forward(self, prediction: Array, truth: Array) -> tuple[Array, Pair]:
        return self.reduce((prediction - truth) ** 2), Pair(prediction, truth)

    def backward(self, saved: Pair, dloss: Array) -> tuple[Array, Array]:
        error = saved.prediction - saved.truth
        dprediction = 2 * error * self.spread(dloss, error.shape)
        return dprediction, -dprediction


@dataclass(frozen=True)
class MeanAbsoluteError(Paired):
    """loss = the mean of |prediction - truth| over a sample. Its gradient is 0 where the two are equal."""

    averages = True

    @checked
    def forward(self, prediction: Array, truth: Array) -> tuple[Array, Pair]:
        return self.reduce(np.abs(prediction - truth)), Pair(prediction, truth)

    def backward(self, saved: Pair, dloss: Array) -> tuple[Array, Array]:
        dprediction = np.sign(saved.prediction - saved.truth) * self.spread(dloss, saved.truth.shape)
        return dprediction, -dprediction


@dataclass(frozen=True)
class SigmoidBinaryCrossEntropy(Paired):
    """loss = the mean of -t log sigmoid(z) - (1 - t) log sigmoid(-z) over a sample, for logits z."""

    averages = True

    @checked
    def forward(self, prediction: Array, truth: Array) -> tuple[Array, Pair]:
        # -log sigmoid(z) = max(-z, 0) + log(1 + exp(-|z|)), in which nothing overflows.
        linear = np.where(prediction > 0, 1 - truth, -truth) * prediction
        return self.reduce(linear + np.log1p(np.exp(-np.abs(prediction)))), Pair(prediction, truth)

    def backward(self, saved: Pair, dloss: Array) -> tuple[Array, Array]:
        z, truth = saved
        dloss, small = self.spread(dloss, z.shape), np.exp(-np.abs(z))
        tail = small / (1 + small)  # sigmoid(-|z|), which keeps its digits when the prediction is sure
        return np.where(z > 0, 1 - truth - tail, tail - truth) * dloss, -z * dloss


@dataclass(frozen=True)
class BinaryCrossEntropy(Paired):
    """loss = the mean of -t log(p) - (1 - t) log(1 - p) over a sample, for probabilities p.

    As in PyTorch, a logarithm is at least -100 and the gradient's denominator at least 1e-12.
    """

    averages = True

    @checked
    def forward(self, prediction: Array, truth: Array) -> tuple[Array, Pair]:
        yes, no = self.logarithms(prediction)
        return -self.reduce(truth * yes + (1 - truth) * no), Pair(prediction, truth)

    def backward(self, saved: Pair, dloss: Array) -> tuple[Array, Array]:
        p, truth = saved
        dloss, (yes, no) = self.spread(dloss, p.shape), self.logarithms(p)
        return (p - truth) / np.maximum(p * (1 - p), 1e-12) * dloss, (no - yes) * dloss

    def logarithms(self, p: Array) -> tuple[Array, Array]:
        with np.errstate(divide="ignore"):
            return np.maximum(np.log(p), -100), np.maximum(np.log1p(-p), -100)


@dataclass(frozen=True)
class CrossEntropy(Paired):
    """loss = -sum(truth * log(prediction)) over a sample, on probabilities. 0 log 0 counts as 0."""

    @checked
    def forward(self, prediction: Array, truth: Array) -> tuple[Array, Pair]:
        return -sample_sum(truth * np.log(np.where(truth != 0, prediction, 1))), Pair(prediction, truth)

    def backward(self, saved: Pair, dloss: Array) -> tuple[Array, Array]:
        prediction, truth = saved
        dloss = per_sample(dloss, truth.ndim)
        safe = np.where((truth != 0) | (prediction != 0), prediction, 1)
        return -dloss * truth / safe, -dloss * np.log(safe)


@dataclass(frozen=True)
class NegativeLogLikelihood(Paired):
    """loss = -sum(truth * prediction) over a sample: ``CrossEntropy``, on the logarithms of probabilities."""

    @checked
    def forward(self, prediction: Array, truth: Array) -> tuple[Array, Pair]:
        return -sample_sum(truth * np.where(truth != 0, prediction, 0)), Pair(prediction, truth)

    def backward(self, saved: Pair, dloss: Array) -> tuple[Array, Array]:
        prediction, truth = saved
        dloss = per_sample(dloss, truth.ndim)
        return -dloss * truth, -dloss * np.where((truth != 0) | (prediction != -np.inf), prediction, 0)


@dataclass(frozen=True)
class SquaredNorm(CheckedOp):
    """y = sum(x^2), a scalar: the L2 penalty of a weight, or the size of a gradient."""

    backward_needs = ("x",)

    @checked
    def forward(self, x: Array) -> tuple[Array, Array]:
        return (x**2).sum(), x

    def backward(self, x: Array, dy: Array) -> tuple[Array]:
        return (2 * x * dy,)

    def declare_axes(self, x: Shape) -> str:
        return "... ->"


@dataclass(frozen=True)
class Objective(CheckedOp):
    """y = the sum of scales[i] * sum(term i), a scalar. The 1 / N of a batch mean enters here, once."""

    scales: tuple[float, ...]

    backward_needs = ()

    @checked
    def forward(self, *term: Array) -> tuple[Array, list[Shape]]:
        total: Any = sum(scale * values.sum() for scale, values in zip(self.scales, term))
        return total, [values.shape for values in term]

    def backward(self, shapes: list[Shape], dy: Array) -> tuple[Array, ...]:
        return tuple(np.broadcast_to(scale * dy, shape) for scale, shape in zip(self.scales, shapes))

    def output_shapes(self, *terms: Shape) -> tuple[Shape]:
        require(len(terms) == len(self.scales), f"{len(self.scales)} scales came with {len(terms)} terms")
        return ((),)
