"""The distribute pass: from the whole graph to one rank's own, made of ordinary ops and exchanges."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from .. import ops
from ..layers import Graph, ParallelStrategy, Tensor, ancestry
from ..layers.graph import blame
from ..ops.base import array_axis
from ..ops.bfloat16 import InBFloat16
from ..ops.normalization import bessel
from .grid import FEATURES, Grid, axes_of
from .layout import Layout, op_axes, shards
from .local import MergeMoments, StackMoments
from .partition import Box, Partition, extent, shift, whole
from .rewriter import Rewriter
from .windows import affine, pooling

Rule = Callable[[Rewriter, Any], Sequence[Tensor]]


def distribute(graph: Graph, layout: Layout, rank: int) -> Graph:
    """The graph that ``rank`` runs. Each of its tensors has a ``partition``, which says what all ranks hold.

    Its objective is that rank's term of the whole, and so is the gradient of a weight that others hold too.
    """
    layout.include(ancestry(graph.results))
    own = Rewriter(graph, layout, rank)
    inputs = {name: own.source(x, layout.grids[name].activation(x.shape)) for name, x in graph.inputs.items()}
    weights = {key: own.source(w, layout.homes[key]) for key, w in graph.weights.items()}
    counter = own.source(graph.counter, layout.world.copies(graph.counter.shape))
    for node in graph.nodes:
        op = node.op.op if isinstance(node.op, InBFloat16) else node.op
        own.begin(node, layout.grids.get(node.layer, layout.world))
        with blame(node.layer):
            parts = RULES.get(type(op), by_entry if isinstance(op, ops.Entrywise) else by_sample)(own, op)
        own.parts.update(zip(node.outputs, parts, strict=True))
        if (
            node.inputs
            and own.batchless.issuperset(filter(None, node.inputs))
            and type(op) not in MAKE_SAMPLES
        ):
            own.batchless.update(node.outputs)
    updates = {key: own.fetch(own.parts[value], layout.homes[key]) for key, value in graph.updates.items()}
    results = {layer: own.parts[y] for layer, y in graph.results.items()}
    objective = graph.objective and own.parts[graph.objective]
    return Graph(own.nodes, inputs, weights, counter, results, objective, updates)


def by_sample(rank: Rewriter, op: Any) -> Sequence[Tensor]:
    """Any op that treats samples alike and apart: each rank takes some, and a copy of the weights."""
    grid, node = rank.grid.keeping(()), rank.node
    inputs = [
        x and rank.input(i, grid.copies(x.shape) if x in rank.batchless else grid.activation(x.shape))
        for i, x in enumerate(node.inputs)
    ]
    place = grid.copies if rank.batchless.issuperset(filter(None, node.inputs)) else grid.activation
    return rank.compute(node.op, inputs, *[place(y.shape) for y in node.outputs])


def on_one_rank(rank: Rewriter, op: Any) -> Sequence[Tensor]:
    """For an op that mixes samples, and has no parts between which ranks could talk."""
    rank.grid = Grid.of(ParallelStrategy(), rank.grid.size, rank.grid.ranks[:1])
    return by_sample(rank, op)


def _owned(rank: Rewriter, op: Any, x: Tensor) -> Partition:
    """``x``, cut along the axes of the grid that ``op`` allows."""
    ragged = isinstance(op, ops.losses.Labelled) and rank.node.inputs[2] is not None
    return rank.grid.keeping(op_axes(op, len(x.shape), ragged)).activation(x.shape)


def by_entry(rank: Rewriter, op: Any) -> Sequence[Tensor]:
    """Inputs and output lie alike."""
    owned = _owned(rank, op, rank.node.outputs[0])
    return rank.compute(op, [rank.input(i, owned) for i in range(len(rank.node.inputs))], owned)


def in_place(rank: Rewriter, op: Any) -> Sequence[Tensor]:
    x = rank.parts[rank.node.inputs[0]]
    return rank.compute(op, [x], x.partition)


def by_channel(rank: Rewriter, op: Any) -> Sequence[Tensor]:
    """An op of x and vectors that have a value for each channel."""
    owned = _owned(rank, op, rank.node.inputs[0])
    channels = owned.map(owned.shape[1:2], lambda box: box[1:2])
    vectors = [rank.input(i, channels, "channels") for i in range(1, len(rank.node.inputs))]
    return rank.compute(op, [rank.input(0, owned), *vectors], owned)


def scale_bias(rank: Rewriter, op: ops.EntrywiseScaleBias) -> Sequence[Tensor]:
    owned = _owned(rank, op, rank.node.inputs[0])
    held = shards(op, rank.grid, owned.shape[1:], 0).only(lambda r: owned.boxes[r])
    return rank.compute(op, [rank.input(0, owned), *[rank.input(i, held, "weights") for i in (1, 2)]], owned)


def generate(rank: Rewriter, op: Any) -> Sequence[Tensor]:
    """Constants and dropout masks: each rank makes its own box."""
    shape = rank.node.outputs[0].shape
    owned = rank.grid.keeping(axes_of(len(shape))).activation(shape)
    box = owned.box(rank.rank)
    local = replace(op, box=box) if isinstance(op, ops.DropoutMask) else replace(op, shape=extent(box))
    return rank.compute(local, [rank.parts[x] for x in rank.node.inputs], owned)


def broadcast(rank: Rewriter, op: ops.Broadcast) -> Sequence[Tensor]:
    owned = _owned(rank, op, rank.node.outputs[0])
    x = rank.input(0, rank.grid.copies(owned.shape[1:]), "weights")
    return rank.compute(ops.Broadcast(owned.local_shape(rank.rank)[0]), [x], owned)


def slice_(rank: Rewriter, op: ops.Slice) -> Sequence[Tensor]:
    (x,), owned = rank.node.inputs, _owned(rank, op, rank.node.outputs[0])
    axis = array_axis(op.axis, len(x.shape))
    if not _is_cut(owned, axis):
        return rank.compute(op, [rank.input(0, _along(owned, axis, x))], owned)
    start = range(x.shape[axis])[op.start : op.stop].start
    part = rank.parts[x]
    return [rank.exchange([part], [_shifted(part, axis, -start, owned)], owned, "slice")]


def concatenation(rank: Rewriter, op: ops.Concatenation) -> Sequence[Tensor]:
    inputs, owned = rank.node.inputs, _owned(rank, op, rank.node.outputs[0])
    axis = array_axis(op.axis, len(owned.shape))
    if not _is_cut(owned, axis) and not rank.layout.joins_collectively(rank.node.layer):
        return rank.compute(op, [rank.input(i, _along(owned, axis, x)) for i, x in enumerate(inputs)], owned)
    parts, regions = [rank.parts[x] for x in inputs], op.regions(*[x.shape for x in inputs])
    sources = [_shifted(part, axis, where[axis].start, owned) for part, where in zip(parts, regions)]
    return [rank.exchange(parts, sources, owned, "concatenation")]


def sum_(rank: Rewriter, op: ops.Sum) -> Sequence[Tensor]:
    if not rank.layout.joins_collectively(rank.node.layer):
        return by_entry(rank, op)
    parts = [rank.parts[x] for x in rank.node.inputs]
    return [rank.exchange(parts, [x.partition for x in parts], _owned(rank, op, rank.node.outputs[0]), "sum")]


def _is_cut(partition: Partition, axis: int) -> bool:
    return any(box and box[axis] != (0, partition.shape[axis]) for box in partition.boxes)


def _along(owned: Partition, axis: int, x: Tensor) -> Partition:
    """All of ``x`` along one axis, and along the others what is ``owned``."""
    return owned.map(x.shape, lambda box: (*box[:axis], (0, x.shape[axis]), *box[axis + 1 :]))


def _shifted(part: Tensor, axis: int, by: int, target: Partition) -> Partition:
    """Where the ranks' boxes of ``part`` fall in the tensor of ``target``."""
    return part.partition.map(target.shape, lambda box: shift(box, axis, by))


def over_positions(rank: Rewriter, op: Any) -> Sequence[Tensor]:
    """Losses and metrics. Each rank's positions give it one term of a sample's value."""
    x, owned = rank.node.inputs[0], _owned(rank, op, rank.node.inputs[0])
    samples = replace(owned.map(x.shape[:1], lambda box: box[:1]), partial=True)
    labels = _without_classes(owned, op) if isinstance(op, ops.losses.Labelled) else owned
    inputs = [
        rank.input(i, wanted) for i, wanted in zip(range(len(rank.node.inputs)), (owned, labels, samples))
    ]
    if not any(_is_cut(owned, axis) for axis in range(1, len(x.shape))):
        return rank.compute(op, inputs, replace(samples, partial=False))
    (term,) = rank.compute(op, inputs, samples)
    if not isinstance(op, ops.CrossEntropy):  # which is a sum over positions, and the others a mean
        share = prod(owned.local_shape(rank.rank)[1:]) / prod(x.shape[1:])
        (term,) = rank.compute(ops.Scale(share), [term], samples)
    return [rank.fetch(term, rank.grid.keeping(()).activation(x.shape[:1]))]


def argmax(rank: Rewriter, op: ops.ArgMax) -> Sequence[Tensor]:
    owned = _owned(rank, op, rank.node.inputs[0])
    return rank.compute(op, [rank.input(0, owned)], _without_classes(owned, op))


def _without_classes(scores: Partition, op: Any) -> Partition:
    axis = array_axis(op.axis, len(scores.shape))
    return scores.map(
        scores.shape[:axis] + scores.shape[axis + 1 :], lambda box: box[:axis] + box[axis + 1 :]
    )


def moments(rank: Rewriter, op: ops.Moments) -> Sequence[Tensor]:
    """Each rank's moments are a row of a table. A group of ranks shares its rows, and each rank merges them."""
    grid, owned = rank.grid, _owned(rank, op, rank.node.inputs[0])
    rank.batchless.update(rank.node.outputs)
    x, vector = rank.input(0, owned), grid.copies(owned.shape[1:2])
    group = rank.layout.statistics_group(rank.node.layer)
    across = prod(grid.groups[axis] for axis in FEATURES)  # this many ranks fill one row, side by side
    rows, shape = (
        {r: i // across for i, r in enumerate(grid.ranks)},
        (len(grid.ranks) // across, 2, *vector.shape),
    )
    counts = [0] * shape[0]
    for r, row in rows.items():
        counts[row] = max(counts[row], prod(extent(owned.box(r)[:1] + owned.box(r)[2:])))

    def group_rows(r: int) -> Box:
        first = rows[r] - rows[r] % (group // across)
        return (first, min(first + group // across, shape[0])), *whole(shape[1:])

    filled = Partition(
        shape, tuple(b and ((rows[r], rows[r] + 1), (0, 2), b[1]) for r, b in enumerate(owned.boxes))
    )
    shared = Partition(shape, tuple(group_rows(r) if r in rows else None for r in range(grid.size)))
    first, last = shared.box(rank.rank)[0]
    if group < len(grid.ranks):
        count = sum(counts[first:last])
        rank.statistics[rank.node.layer] = count, count / max(sum(counts) * (last - first) * across, 1)
    channels = owned.map(vector.shape, lambda box: box[1:2])
    row = rank.compute(StackMoments(), rank.compute(op, [x], channels, channels), filled)
    table = rank.fetch(row[0], shared, "moments")
    return rank.compute(MergeMoments(tuple(counts[first:last])), [table], vector, vector)


def with_statistics(rank: Rewriter, op: Any) -> Sequence[Tensor]:
    """Groups of ranks have moments of their own. The running statistics are the mean of all groups'."""
    vector = rank.grid.copies(rank.node.outputs[0].shape)
    count, share = rank.statistics.get(rank.node.layer, (0, None))
    if share is not None and op.correction != 1:
        op = replace(op, correction=bessel(count))
    inputs = [rank.input(i, vector) for i in range(len(rank.node.inputs))]
    outputs = rank.compute(op, inputs, *[vector] * len(rank.node.outputs))
    if share is None or op.differentiable:
        return outputs
    return [rank.compute(ops.Scale(share), [y], replace(vector, partial=True))[0] for y in outputs]


def squared_norm(rank: Rewriter, op: ops.SquaredNorm) -> Sequence[Tensor]:
    """Of the copies of a weight, one counts."""
    x = rank.parts[rank.node.inputs[0]]
    first = x.partition.only(x.partition.counts)
    return rank.compute(op, [x], replace(first.map((), lambda box: ()), partial=True))


def objective(rank: Rewriter, op: ops.Objective) -> Sequence[Tensor]:
    terms = [rank.parts[x] for x in rank.node.inputs]
    return rank.compute(op, terms, replace(rank.layout.world.copies(()), partial=True))


MAKE_SAMPLES = (ops.Broadcast, ops.DropoutMask)

RULES: dict[type, Rule] = {
    **dict.fromkeys([ops.Convolution, ops.Deconvolution, ops.FullyConnected], affine),
    **dict.fromkeys([ops.Identity, ops.StopGradient, ops.Softmax, ops.LogSoftmax], by_entry),
    **dict.fromkeys([ops.Normalize, ops.ChannelwiseScaleBias], by_channel),
    **dict.fromkeys([ops.Constant, ops.DropoutMask], generate),
    **dict.fromkeys([ops.SoftmaxCrossEntropy, ops.CategoricalAccuracy], over_positions),
    **dict.fromkeys([ops.MeanSquaredError, ops.CrossEntropy], over_positions),
    **dict.fromkeys([ops.RunningAverage, ops.CorrectVariance], with_statistics),
    ops.ArgMax: argmax,
    ops.BatchNormalization: on_one_rank,
    ops.Broadcast: broadcast,
    ops.Cast: in_place,
    ops.Concatenation: concatenation,
    ops.EntrywiseScaleBias: scale_bias,
    ops.Moments: moments,
    ops.Objective: objective,
    ops.Pooling: pooling,
    ops.Slice: slice_,
    ops.SquaredNorm: squared_norm,
    ops.Sum: sum_,
}
