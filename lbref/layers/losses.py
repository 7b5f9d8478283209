"""Layers that give one value per sample, and the terms that an objective is made of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any

from .. import ops
from .base import Layer, Lowering, fill, format_dims
from .graph import Tensor, blame


class SoftmaxCrossEntropy(Layer):
    """The cross entropy of class scores against integer labels, averaged over a sample's valid positions.

    ``axis`` is the class dim (-1 for sequences), which the labels lack. ``lengths`` says how many steps of
    each sample are valid, and a position labelled ``ignore_index`` is not. ``reduction="sum"`` adds the
    positions up. ``label_smoothing`` is the share of the target that is spread evenly over all classes.
    """

    def __init__(
        self,
        scores: Layer,
        labels: Layer,
        axis: int = 0,
        lengths: Layer | None = None,
        *,
        ignore_index: int | None = None,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        **options: Any,
    ) -> None:
        with blame(options.get("name") or type(self).__name__):
            self.op = ops.SoftmaxCrossEntropy(
                axis, ignore_index=ignore_index, reduction=reduction, label_smoothing=float(label_smoothing)
            )
        super().__init__(scores, labels, lengths, **options)


class CategoricalAccuracy(Layer):
    """The share of a sample's labels, integer or one-hot, that are among the ``top_k`` highest scores.

    The other arguments are those of ``SoftmaxCrossEntropy``.
    """

    kind = "accuracy"

    def __init__(
        self,
        scores: Layer,
        labels: Layer,
        axis: int = 0,
        lengths: Layer | None = None,
        *,
        ignore_index: int | None = None,
        reduction: str = "mean",
        top_k: int = 1,
        **options: Any,
    ) -> None:
        with blame(options.get("name") or type(self).__name__):
            self.op = ops.CategoricalAccuracy(
                axis, ignore_index=ignore_index, reduction=reduction, top_k=top_k
            )
        super().__init__(scores, labels, lengths, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        scores, labels, lengths = parents
        if labels.shape == scores.shape:
            labels = emit(ops.ArgMax(self.op.axis), labels)
        return emit(self.op, scores, labels, lengths)


Accuracy = CategoricalAccuracy


class Paired(Layer):
    """A loss between two parents that have the same dims."""

    op: Any

    def __init__(self, prediction: Layer, truth: Layer, **options: Any) -> None:
        super().__init__(prediction, truth, **options)


class MeanSquaredError(Paired):
    """The mean of the squared differences within a sample."""

    op = ops.MeanSquaredError()


class MeanAbsoluteError(Paired):
    """The mean of the absolute differences within a sample."""

    op = ops.MeanAbsoluteError()


class CrossEntropy(Paired):
    """-sum(truth * log(prediction)), on probabilities. On scores, ``SoftmaxCrossEntropy`` is safer."""

    op = ops.CrossEntropy()


class SigmoidBinaryCrossEntropy(Paired):
    """The mean binary cross entropy of a sample's logits against targets between 0 and 1."""

    op = ops.SigmoidBinaryCrossEntropy()


class BinaryCrossEntropy(Paired):
    """The mean binary cross entropy of a sample's probabilities against targets between 0 and 1."""

    op = ops.BinaryCrossEntropy()


@dataclass(frozen=True)
class LayerTerm:
    """``scale`` times the batch mean of a layer that gives one value per sample."""

    layer: Layer
    scale: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.layer, Layer):
            raise TypeError(f"a loss must be a layer, got {type(self.layer).__name__}")
        if prod(fill(self.layer.dims, 2)) != 1:
            name, dims = self.layer.name or self.layer.kind, format_dims(self.layer.dims)
            raise ValueError(f"{name}: a loss must give one value per sample, but its dims are {dims}")


@dataclass(frozen=True)
class L2WeightRegularization:
    """``scale`` / 2 times the sum of squares of these weights, by key; by default, all trainable ones."""

    scale: float = 1.0
    weights: Sequence[str] | None = None


Term = LayerTerm | L2WeightRegularization


def as_terms(loss: Any) -> tuple[Term, ...]:
    """An objective from a layer, a list of layers and terms, or {layer: scale}."""
    if isinstance(loss, Mapping):
        return tuple(LayerTerm(layer, scale) for layer, scale in loss.items())
    terms = [] if loss is None else loss if isinstance(loss, list | tuple) else [loss]
    return tuple(term if isinstance(term, Term) else LayerTerm(term) for term in terms)
