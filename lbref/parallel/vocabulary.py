"""The rules for a vocabulary that is cut between ranks: its look-up, and its loss without gathered scores."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from .. import ops
from ..layers import Tensor
from ..ops import Array, Op, Shape
from ..ops.base import Range, array_axis, require_range
from ..ops.losses import per_sample, sample_sum
from .partition import Partition
from .rewriter import Rewriter
from .rule import by_axes, finished, split_of


def embedding(own: Rewriter, op: ops.Embedding) -> Sequence[Tensor]:
    """A rank looks up the indices that fall in its rows, and gives 0 for the others. Those add up."""
    axes: Any = own.node.axes
    split, (y,) = split_of(own, axes), axes.outputs
    if axes.splittable.issuperset(split.letters):
        return by_axes(own, op)
    asked, stored = map(split.partition, axes.inputs)
    makes = replace(split.partition(y), partial=True)
    rows, padding = stored.box(own.rank)[0], op.padding_idx
    translate = OwnRows(rows, stored.shape[0], makes.local_shape(own.rank)[-1])
    dtypes = np.dtype(np.int64), np.dtype(bool)
    indices, found = own.compute(translate, [own.input(0, asked)], asked, makes, dtypes=dtypes)
    op = replace(op, padding_idx=padding - rows[0] if padding in range(*rows) else None)  # type: ignore[operator]
    (vectors,) = own.compute(op, [indices, own.input(1, stored, "weights")], makes)
    return [finished(own, axes, split, 0, *own.compute(ops.Dropout(1.0), [vectors, found], makes))]


def cross_entropy(own: Rewriter, op: ops.SoftmaxCrossEntropy) -> Sequence[Tensor]:
    """Each rank sums up its scores in two numbers a position. Only those travel, to the sample's rank."""
    axes: Any = own.node.axes
    split = split_of(own, axes)
    if axes.splittable.issuperset(split.letters):
        return by_axes(own, op)
    scores, labels = map(split.partition, axes.inputs[:2])
    axis = array_axis(op.axis, len(scores.shape))
    ranges = sorted({box[axis] for box in scores.boxes if box})
    columns = [(i := ranges.index(box[axis]), i + 1) if box else None for box in scores.boxes]
    boxes: Any = tuple(column and (*box, column, (0, 2)) for box, column in zip(labels.boxes, columns))  # type: ignore[misc]
    table = Partition((*labels.shape, len(ranges), 2), boxes)
    summarize = Summarize(op, scores.box(own.rank)[axis], scores.shape[axis])
    inputs = [own.input(0, scores), own.input(1, labels)]
    (summary,) = own.compute(summarize, inputs, table, dtypes=[np.dtype(np.float64)])

    by_sample = own.grid.keeping({"sample"}).activation
    inputs = [own.fetch(summary, by_sample(table.shape), "summaries")]
    inputs += [x and own.input(i, by_sample(x.shape)) for i, x in enumerate(own.node.inputs) if i]
    (y,) = own.node.outputs
    return own.compute(MergeSummaries(op, y.dtype.name), inputs, by_sample(y.shape))


@dataclass(frozen=True)
class OwnRows(Op):
    """Each index, counted from the first of ``rows``; and ``width`` times over, whether it is one of them."""

    rows: Range
    num_embeddings: int
    width: int

    differentiable = False

    def forward(self, indices: Array) -> tuple[tuple[Array, Array], None]:
        found = (self.rows[0] <= indices) & (indices < self.rows[1])
        mask = np.broadcast_to(found[..., None], (*found.shape, self.width))
        return (np.where(found, indices - self.rows[0], 0), mask), None

    def output_shapes(self, indices: Shape) -> tuple[Shape, Shape]:
        return indices, (*indices, self.width)

    def check_values(self, indices: Array) -> None:
        require_range("indices", indices, 0, self.num_embeddings - 1)


@dataclass(frozen=True)
class Summarize(Op):
    """``loss`` at a position is log(sum(exp(scores))) - sum(target * scores). These are the two sums' parts.

    scores: those of the range ``classes``, out of ``count``.  y: (*labels.shape, 1, 2), in float64, so that
    the difference does not cancel when the scores are large.
    """

    loss: ops.SoftmaxCrossEntropy
    classes: Range
    count: int

    backward_needs = ("scores", "labels")

    class Saved(NamedTuple):
        scores: Array
        labels: Array
        largest: Array
        total: Array

    @np.errstate(all="ignore")  # padding may hold anything
    def forward(self, scores: Array, labels: Array) -> tuple[Array, Saved]:
        scores, smoothing = self.loss.classes_last(scores), self.loss.label_smoothing
        largest = scores.max(axis=-1, keepdims=True, initial=np.finfo(scores.dtype).min)
        total = np.exp(scores - largest).sum(axis=-1, keepdims=True)
        found, index = self._own(labels)
        target = np.where(found, np.take_along_axis(scores, index, -1), 0).astype(float) * (1 - smoothing)
        if smoothing:
            target += scores.sum(axis=-1, keepdims=True, dtype=float) * (smoothing / self.count)
        y = np.stack([largest + np.log(total, dtype=float), target], axis=-1)
        return y, self.Saved(scores, labels, largest, total)

    @np.errstate(all="ignore")
    def backward(self, saved: Saved, dy: Array) -> tuple[Array, None]:
        (scores, labels, largest, total), smoothing = saved, self.loss.label_smoothing
        dlog, dtarget = np.moveaxis(dy.astype(scores.dtype), -1, 0)
        dscores = np.exp(scores - largest) * (dlog / total)
        dscores[dlog[..., 0] == 0] = 0  # by selection, since 0 times NaN would be NaN
        if smoothing:
            dscores += dtarget * (smoothing / self.count)
        found, index = self._own(labels)
        at_label = np.take_along_axis(dscores, index, -1) + found * dtarget * (1 - smoothing)
        np.put_along_axis(dscores, index, at_label, -1)
        return np.moveaxis(dscores, -1, array_axis(self.loss.axis, scores.ndim)), None

    def _own(self, labels: Array) -> tuple[Array, Array]:
        """Whether each label is one of these classes, and if so which."""
        (start, stop), labels = self.classes, labels[..., None]
        found = (start <= labels) & (labels < stop)
        return found, np.where(found, labels - start, 0)

    def output_shapes(self, scores: Shape, labels: Shape) -> tuple[Shape]:
        return ((*labels, 1, 2),)


@dataclass(frozen=True)
class MergeSummaries(Op):
    """``loss`` for each sample, from the summaries of R ranges of classes: (*labels.shape, R, 2)."""

    loss: ops.SoftmaxCrossEntropy
    dtype: str

    backward_needs = ()

    class Saved(NamedTuple):
        shares: Array  # of the probability that each range of classes has
        weights: Array  # of each position in its sample's loss

    def forward(self, table: Array, labels: Array, lengths: Array | None = None) -> tuple[Array, Saved]:
        valid = self.loss.valid(labels, lengths)
        logs, targets = np.moveaxis(np.where(valid[..., None, None], table, 0), -1, 0)
        log_total = np.logaddexp.reduce(logs, axis=-1)
        weights = valid / per_sample(self.loss.divisor(valid), valid.ndim)
        loss = sample_sum(weights * (log_total - targets.sum(axis=-1)))
        return loss.astype(self.dtype), self.Saved(np.exp(logs - log_total[..., None]), weights)

    def backward(self, saved: Saved, dloss: Array) -> tuple[Array, None, None]:
        dposition = (saved.weights * per_sample(dloss, saved.weights.ndim))[..., None]
        return np.stack(np.broadcast_arrays(dposition * saved.shares, -dposition), axis=-1), None, None

    def output_shapes(self, table: Shape, *others: Any) -> tuple[Shape]:
        return (table[:1],)
