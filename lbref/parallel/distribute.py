"""The distribute pass: from the whole graph to one rank's own, made of ordinary ops and exchanges.

Each op has a rule. It says which boxes of the outputs the ranks own, asks for the inputs that those need,
and emits the op for this rank's box. The ``Rewriter`` adds an exchange wherever an input lies otherwise.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from .. import ops
from ..layers import Graph, Tensor, ancestry
from ..layers.graph import blame
from ..ops.base import array_axis
from ..ops.bfloat16 import InBFloat16
from ..ops.losses import Labelled
from .batch_norm import moments, with_moments
from .layout import Layout, op_axes, shards
from .partition import Partition, extent, shift
from .rewriter import Rewriter
from .windows import affine, pooling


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
        makes_samples = isinstance(op, ops.Broadcast | ops.Constant | ops.DropoutMask)
        if own.batchless.issuperset(filter(None, node.inputs)) and not makes_samples:
            own.batchless.update(node.outputs)
    updates = {key: own.fetch(own.parts[value], layout.homes[key]) for key, value in graph.updates.items()}
    results = {layer: own.parts[y] for layer, y in graph.results.items()}
    objective = graph.objective and own.parts[graph.objective]
    return Graph(own.nodes, inputs, weights, counter, results, objective, updates)


def by_sample(own: Rewriter, op: Any) -> Sequence[Tensor]:
    """Any op that treats samples alike and apart: each rank takes some, and a copy of the weights.

    A channelwise op treats a sample's channels so too.
    """
    node = own.node
    grid = own.grid.keeping(op_axes(op, len(node.inputs[0].shape)))
    inputs = [
        x and own.input(i, grid.copies(x.shape) if x in own.batchless else grid.activation(x.shape))
        for i, x in enumerate(node.inputs)
    ]
    return own.compute(node.op, inputs, *[grid.activation(y.shape) for y in node.outputs])


def by_entry(own: Rewriter, op: Any) -> Sequence[Tensor]:
    """Inputs and output lie alike."""
    owned = own.cut(op, own.node.outputs[0])
    return own.compute(op, [own.input(i, owned) for i in range(len(own.node.inputs))], owned)


def where_it_lies(own: Rewriter, op: Any) -> Sequence[Tensor]:
    x = own.parts[own.node.inputs[0]]
    return own.compute(op, [x], x.partition)


def by_channel(own: Rewriter, op: Any) -> Sequence[Tensor]:
    """An op of x and vectors that have a value for each channel."""
    owned = own.cut(op, own.node.inputs[0])
    channels = owned.map(owned.shape[1:2], lambda box: box[1:2])
    vectors = [own.input(i, channels, "channels") for i in range(1, len(own.node.inputs))]
    return own.compute(op, [own.input(0, owned), *vectors], owned)


def scale_bias(own: Rewriter, op: ops.EntrywiseScaleBias) -> Sequence[Tensor]:
    owned = own.cut(op, own.node.inputs[0])
    held = shards(op, own.grid, owned.shape[1:], 0).only(owned.boxes.__getitem__)
    return own.compute(op, [own.input(0, owned), *[own.input(i, held, "weights") for i in (1, 2)]], owned)


def fully_connected(own: Rewriter, op: ops.FullyConnected) -> Sequence[Tensor]:
    return (affine if own.node.inputs[0].shape[1:] else by_sample)(own, op)


def generate(own: Rewriter, op: Any) -> Sequence[Tensor]:
    """Constants and dropout masks: each rank makes its own box."""
    owned = own.cut(op, own.node.outputs[0])
    box = owned.box(own.rank)
    local = replace(op, box=box) if isinstance(op, ops.DropoutMask) else replace(op, shape=extent(box))
    return own.compute(local, [own.parts[x] for x in own.node.inputs], owned)


def broadcast(own: Rewriter, op: ops.Broadcast) -> Sequence[Tensor]:
    owned = own.cut(op, own.node.outputs[0])
    x = own.input(0, own.grid.copies(owned.shape[1:]), "weights")
    return own.compute(ops.Broadcast(owned.local_shape(own.rank)[0]), [x], owned)


def slice_(own: Rewriter, op: ops.Slice) -> Sequence[Tensor]:
    """Along an axis that is cut, a slice is just an exchange between boxes that have been shifted."""
    (x,), owned = own.node.inputs, own.cut(op, own.node.outputs[0])
    axis = array_axis(op.axis, len(x.shape))
    if not owned.is_cut(axis):
        return own.compute(op, [own.input(0, _along(owned, axis, x))], owned)
    part, start = own.parts[x], range(x.shape[axis])[op.start : op.stop].start
    return [own.exchange([part], [_shifted(part, axis, -start, owned)], owned, "slice")]


def concatenation(own: Rewriter, op: ops.Concatenation) -> Sequence[Tensor]:
    inputs, owned = own.node.inputs, own.cut(op, own.node.outputs[0])
    axis = array_axis(op.axis, len(owned.shape))
    if not owned.is_cut(axis) and not own.layout.joins_collectively(own.node.layer):
        return own.compute(op, [own.input(i, _along(owned, axis, x)) for i, x in enumerate(inputs)], owned)
    parts, regions = [own.parts[x] for x in inputs], op.regions(*[x.shape for x in inputs])
    sources = [_shifted(part, axis, where[axis].start, owned) for part, where in zip(parts, regions)]
    return [own.exchange(parts, sources, owned, "concatenation")]


def sum_(own: Rewriter, op: ops.Sum) -> Sequence[Tensor]:
    if not own.layout.joins_collectively(own.node.layer):
        return by_entry(own, op)
    parts = [own.parts[x] for x in own.node.inputs]
    return [own.exchange(parts, [x.partition for x in parts], own.cut(op, own.node.outputs[0]), "sum")]


def _along(owned: Partition, axis: int, x: Tensor) -> Partition:
    """All of ``x`` along one axis, and along the others what is ``owned``."""
    return owned.map(x.shape, lambda box: (*box[:axis], (0, x.shape[axis]), *box[axis + 1 :]))


def _shifted(part: Tensor, axis: int, by: int, target: Partition) -> Partition:
    """Where the ranks' boxes of ``part`` fall in the tensor of ``target``."""
    return part.partition.map(target.shape, lambda box: shift(box, axis, by))


def over_positions(own: Rewriter, op: Any) -> Sequence[Tensor]:
    """Losses and metrics. Each rank's positions give it one term of a sample's value."""
    x, *others = own.node.inputs
    owned = own.cut(op, x, ragged=isinstance(op, Labelled) and others[1] is not None)
    samples = owned.map(x.shape[:1], lambda box: box[:1])
    wanted = (owned, _without_classes(owned, op), samples) if isinstance(op, Labelled) else (owned, owned)
    inputs = [own.input(i, partition) for i, partition in enumerate(wanted)]
    if not any(map(owned.is_cut, range(1, len(x.shape)))):
        return own.compute(op, inputs, samples)
    (term,) = own.compute(op, inputs, replace(samples, partial=True))
    if not isinstance(op, ops.CrossEntropy):  # which is a sum over positions, and the others a mean
        share = prod(owned.local_shape(own.rank)[1:]) / prod(x.shape[1:])
        (term,) = own.compute(ops.Scale(share), [term], term.partition)
    return [own.fetch(term, own.grid.keeping(()).activation(x.shape[:1]))]


def argmax(own: Rewriter, op: ops.ArgMax) -> Sequence[Tensor]:
    owned = own.cut(op, own.node.inputs[0])
    return own.compute(op, [own.input(0, owned)], _without_classes(owned, op))


def _without_classes(scores: Partition, op: Any) -> Partition:
    axis = array_axis(op.axis, len(scores.shape))
    shape = scores.shape[:axis] + scores.shape[axis + 1 :]
    return scores.map(shape, lambda box: box[:axis] + box[axis + 1 :])


def squared_norm(own: Rewriter, op: ops.SquaredNorm) -> Sequence[Tensor]:
    """Of the copies of a weight, one counts."""
    x = own.parts[own.node.inputs[0]]
    terms = x.partition.only(x.partition.counts).map((), lambda box: ())
    return own.compute(op, [x], replace(terms, partial=True))


def objective(own: Rewriter, op: ops.Objective) -> Sequence[Tensor]:
    terms = [own.parts[x] for x in own.node.inputs]
    return own.compute(op, terms, replace(own.layout.world.copies(()), partial=True))


RULES: dict[type, Callable[[Rewriter, Any], Sequence[Tensor]]] = {
    **dict.fromkeys([ops.Convolution, ops.Deconvolution], affine),
    **dict.fromkeys([ops.Identity, ops.StopGradient, ops.Softmax, ops.LogSoftmax], by_entry),
    **dict.fromkeys([ops.Normalize, ops.ChannelwiseScaleBias], by_channel),
    **dict.fromkeys([ops.Constant, ops.DropoutMask], generate),
    **dict.fromkeys([ops.SoftmaxCrossEntropy, ops.CategoricalAccuracy], over_positions),
    **dict.fromkeys([ops.MeanSquaredError, ops.CrossEntropy], over_positions),
    **dict.fromkeys([ops.RunningAverage, ops.CorrectVariance], with_moments),
    ops.ArgMax: argmax,
    ops.Broadcast: broadcast,
    ops.Cast: where_it_lies,
    ops.Concatenation: concatenation,
    ops.EntrywiseScaleBias: scale_bias,
    ops.FullyConnected: fully_connected,
    ops.Moments: moments,
    ops.Objective: objective,
    ops.Pooling: pooling,
    ops.Slice: slice_,
    ops.SquaredNorm: squared_norm,
    ops.Sum: sum_,
}
