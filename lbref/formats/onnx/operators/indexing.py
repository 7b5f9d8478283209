"""Operators that make indices, and those that pick entries by them."""

from math import prod
from typing import Any

import numpy as np

from .... import layers, ops
from ....ops import Array
from ....ops.base import array_axis, require
from ...contents import supported
from ..builder import Builder
from ..combining import aligned, entrywise, joined
from ..constants import bounded
from ..lifting import as_view, reals
from ..node import Node
from ..parameters import is_tracked, plain, track
from ..regrouping import regrouped
from ..sizes import FIX_DIMS, agreed, free, has_batch, substituted
from ..views import BatchAxisError, View, positions, size_as_tensor


def read_range(node: Node) -> View:
    start, limit, delta = (
        node.constant(i, name, sizes=True).item() for i, name in enumerate(("start", "limit", "delta"))
    )
    supported(
        delta == 1 and all(free([x]) or x % 1 == 0 for x in (start, limit)),
        f"its steps are not fixed: {FIX_DIMS}",
    )
    y = positions(limit - start, node.scope.views())
    y = y if start == 0 else entrywise(layers.Add, y, node.view(0))
    return y.holding(layers.Cast(y.layer, "float32")) if isinstance(delta, float) and y.integer else y


def read_trilu(node: Node) -> View:
    kind, x = layers.GreaterEqual if node.attribute("upper", 1) else layers.LessEqual, node.view()
    rows, columns = (positions(x.sizes[x.dim(axis)], [x]) for axis in (-2, -1))
    rows = rows if node.input(1) is None else entrywise(layers.Add, rows, node.view(1))
    return entrywise(layers.Select, entrywise(kind, columns, rows.unsqueezed(1)), x, 0)


def read_gather(node: Node) -> View:
    return gathered(node, 0, node.inputs[1], node.attribute("axis", 0))


def gathered(node: Node, position: int, indices: View | Array, axis: int) -> View:
    """An input, with indices in place of an axis, as ``np.take``."""
    table = node.scope.values[node.proto.input[position]]
    known = isinstance(table, np.ndarray) and table.dtype != object
    if (
        known
        and isinstance(indices, View)
        and (y := _looked_up(node, table, indices, range(table.ndim)[axis]))
    ):
        return y
    return taken(node, node.view(position), indices, axis)


def _looked_up(node: Node, table: Array, indices: View, axis: int) -> View | None:
    """A constant is an embedding, which no sample needs a copy of. None if no layer can hold it."""
    rows = np.moveaxis(table if is_tracked(table) else track(reals(table)), axis, 0).reshape(
        table.shape[axis], -1
    )
    usual = table.ndim == 2 and axis == 0 and is_tracked(table)
    try:
        weight = node.weight("embeddings", rows, node.trains(rows, None if usual else node.learned(rows)))
    except NotImplementedError:
        return None
    padding = node.scope.parameters.exporter.padding_index(node.proto, plain(rows)) if usual else None
    picks = (
        indices.layer if usual else layers.Select(indices.layer < 0, indices.layer + len(rows), indices.layer)
    )
    layer = layers.Embedding(picks, *rows.shape, padding, weights={"embeddings": weight})
    y = View(
        layer if is_tracked(table) else layers.Cast(layer, "int64"),
        (*indices.shape, rows.shape[1]),
        indices.outer,
    )
    y = y.reshaped([*indices.shape, *table.shape[:axis], *table.shape[axis + 1 :]])
    new = range(indices.ndim)
    return y.transposed([*range(new.stop, new.stop + axis), *new, *range(new.stop + axis, y.ndim)])


def taken(node: Node, x: View, indices: View | Array, axis: int) -> View:
    axis = x.axis(axis)
    if isinstance(indices, np.ndarray) and indices.dtype == object:
        last = indices.item() - x.shape[axis] if indices.size == 1 else indices.flat[0]
        indices = node.view(1) if free([last]) or indices.size > 1 else np.full(indices.shape, last)
    if axis == x.batch_axis:
        x, indices = x.own, _within_samples(node, x, indices)
    shape = *x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]
    if isinstance(indices, View):
        if None not in (x.batch_axis, indices.batch_axis):
            raise BatchAxisError("it picks from every sample with the indices of every sample")
        outer = x.outer if indices.batch_axis is None else indices.outer
        return View(layers.Gather(x.layer, indices.layer, x.dim(axis)), shape, outer)
    if indices.size != 1:
        supported(indices.size, "it picks nothing")
        return View(layers.Take(x.layer, indices, x.dim(axis)), shape, x.outer)
    index, size = indices.item(), x.shape[axis]
    require(free([size]) or -size <= index < size, f"index {index} is outside an axis of size {size}")
    return x.sliced(axis, index, index + 1 or None).reshaped(shape)


def _within_samples(node: Node, x: View, indices: View | Array) -> View:
    """Indices along the batch axis, as in ``x[arange(n), last]``, counted from each sample's first entry."""
    mixing = BatchAxisError(f"its indices pick among the samples of shape {x.shape}")
    if x.outer != 1:
        raise mixing
    if isinstance(indices, np.ndarray):
        if indices.shape[:1] != (node.scope.batch,) or free([x.share]):
            raise mixing
        own = indices - x.share * np.indices(indices.shape)[0]
        if (own != own[0]).any() or own.min() < 0 or own.max() >= x.share:
            raise mixing
        return as_view(node, own[:1]).batched(0)
    numbered = any(isinstance(layer, layers.MiniBatchIndex) for layer in layers.ancestry([indices.layer]))
    if not numbered or indices.batch_axis is None:
        raise mixing
    # An index into another sample is then out of range, which is an error when the model runs.
    share = size_as_tensor(x.share, [x]).layer
    own = indices.layer - layers.MiniBatchIndex() * share
    return indices.holding(layers.Select(own < 0, share, own))


def read_gather_nd(node: Node) -> View:
    """As a Gather from the indexed axes, merged."""
    node.choice("batch_dims", 0)
    x, given = node.view(), node.inputs[1]
    count = given.shape[-1]
    sizes = [substituted(size, {"batch": node.scope.batch}) for size in x.shape[:count]]
    if isinstance(given, np.ndarray) and given.dtype != object and not free(sizes):
        require((given >= np.negative(sizes)).all() and (given < sizes).all(), "its indices are out of range")
        flat = np.asarray(np.ravel_multi_index(tuple(np.moveaxis(given % sizes, -1, 0)), sizes))
    else:
        flat = _raveled(node.view(1), x)
    return taken(node, regrouped(x, [prod(x.shape[:count]), *x.shape[count:]], None, [x]), flat, 0)


def _raveled(indices: View, x: View) -> Any:
    """``np.ravel_multi_index``, for the first axes of x. The last axis of ``indices`` runs over those."""
    flat = None
    for axis, size in enumerate(x.shape[: indices.shape[-1]]):
        index, length = indices.sliced(-1, axis, axis + 1).squeezed(-1), size_as_tensor(size, [x])
        index = entrywise(lambda i, n: layers.Select(i < 0, i + n, i), index, length)
        flat = entrywise(lambda a, n, b: a * n + b, flat, length, index) if axis else index
    return flat


def _elementwise(node: Node, *positions: int) -> tuple[list[View], int]:
    """Inputs that correspond entry by entry but for one axis, and that axis."""
    views = node.views(*positions)
    for x in views:
        for lead in views:
            if x.batch_axis is None and lead.batch_axis is not None and node.scope.batch != 1:
                raise BatchAxisError(f"shapes {x.shape} and {lead.shape} do not both have the batch")
    views = aligned(*views)
    return views, views[0].axis(node.attribute("axis", 0))


def read_gather_elements(node: Node) -> View:
    (x, indices), axis = _elementwise(node, 0, 1)
    for other, (size, count) in enumerate(zip(x.shape, indices.shape)):
        if other != axis and not free([count]):
            x = x.sliced(other, 0, count)
        elif other != axis and not has_batch(count):
            agreed(size, count)
    return indices.holding(layers.Gather(x.layer, indices.layer, x.dim(axis), elementwise=True))


def read_scatter_elements(node: Node) -> View:
    supported("reduction" in node.attributes, 'it needs reduction="add"')
    node.choice("reduction", "add")
    (x, indices, updates), axis = _elementwise(node, 0, 1, 2)
    others = [[n for i, n in enumerate(y.layer.dims) if i != x.dim(axis)] for y in (x, indices)]
    supported(
        others[0] == others[1] and not free([x.shape[axis]]), "its indices must cover a fixed axis's lines"
    )
    return x.holding(x.layer + layers.Scatter(updates.layer, indices.layer, x.shape[axis], x.dim(axis), True))


def read_scatter_nd(node: Node) -> View:
    """As in ``x[:, 0] = y``: each row of the result is one of the data's or one of the updates."""
    node.choice("reduction", "none")
    indices, (x, updates) = node.constant(1, "indices"), node.views(0, 2)
    count = indices.shape[-1]
    sizes, rest = [x.sizes[x.dim(axis)] for axis in range(count)], x.shape[count:]
    supported(not free(sizes), f"it writes along a free axis: {FIX_DIMS}")
    sources, more = np.arange(prod(bounded(sizes))).reshape(sizes), prod(indices.shape[:-1])
    sources[tuple(np.moveaxis(indices, -1, 0))] = sources.size + np.arange(more).reshape(indices.shape[:-1])
    rows = (
        x.reshaped([sources.size, *rest]),
        regrouped(updates, [more, *updates.shape[indices.ndim - 1 :]], None, []),
    )
    return taken(node, joined(rows, 0), sources, 0)


def read_reverse_sequence(node: Node) -> View:
    """As in a Keras layer that goes backwards."""
    x, axis = node.view(), node.attribute("time_axis", 0)
    x.expect(node.attribute("batch_axis", 1))
    steps, lengths = positions(x.shape[axis], [x]).layer, node.per_sample(1, 0).expect(0)
    return x.holding(layers.Gather(x.layer, layers.Select(steps < lengths, lengths - 1 - steps, steps), 0))


def for_slices(add: Builder, indices: str, x: str, axis: int) -> str:
    """Each sample's indices along one axis, repeated along the others of ``x``."""
    return _spread(
        add, add.Reshape(indices, [0, *[-1 if i == axis else 1 for i in range(1, add.rank)]]), x, axis
    )


def _spread(add: Builder, indices: str, x: str, axis: int) -> str:
    return add.Expand(indices, add.shape_with(x, axis, [1]))


def _inside(add: Builder, indices: str, size: Any) -> str:
    return add.And(add.GreaterOrEqual(indices, 0), add.Less(indices, size))


def write_embedding(add: Builder, indices: str) -> str:
    if add.layer.outside != "zero":
        return add.Gather(add.weight("embeddings"), indices)
    inside = _inside(add, indices, add.layer.num_embeddings)
    rows = add.Gather(add.weight("embeddings"), add.Where(inside, indices, 0))
    return add.Where(add.Unsqueeze(inside, [-1]), rows, 0.0)


def write_gather(add: Builder, x: str, indices: str) -> str:
    axis = array_axis(add.layer.axis, add.rank)
    spread = (_spread if add.layer.elementwise else for_slices)(add, indices, x, axis)
    if add.layer.outside == "zero":
        inside = _inside(add, spread, add.size(x, axis))
        y = add.Where(inside, add.GatherElements(x, add.Where(inside, spread, 0), axis=axis), add.number(0))
    else:
        y = add.GatherElements(x, spread, axis=axis)
    return (
        y if add.layer.elementwise else add.Reshape(y, add.shape_with(x, axis, add.Shape(indices, start=1)))
    )


def write_scatter(add: Builder, x: str, indices: str) -> str:
    axis, size = array_axis(add.layer.axis, add.rank), add.layer.size
    indices = (_spread if add.layer.elementwise else for_slices)(add, indices, x, axis)
    if add.layer.outside == "zero":
        inside = _inside(add, indices, size)
        indices, x = add.Where(inside, indices, 0), add.Where(inside, x, add.number(0))
    zeros = add.Expand(add.number(0), add.shape_with(x, axis, [size]))
    return add.ScatterElements(zeros, indices, x, axis=axis, reduction="add")


def write_one_hot(add: Builder, indices: str) -> str:
    size = add.layer.size
    if add.layer.outside != "zero":
        indices = add.Where(add.Less(indices, 0), add.Add(indices, size), indices)
    return add.truth(add.Equal(add.Unsqueeze(indices, [-1]), np.arange(size)))


def write_positions(add: Builder, x: str) -> str:
    steps = add.positions(x, array_axis(add.layer.axis, add.rank))
    return add.Expand(add.Add(steps, add.layer.start), add.Concat(add.size(x, 0), [1], axis=0))


READERS: dict[str, Any] = {
    "Range": read_range,
    "Trilu": read_trilu,
    "Gather": read_gather,
    "GatherND": read_gather_nd,
    "GatherElements": read_gather_elements,
    "ScatterElements": read_scatter_elements,
    "ScatterND": read_scatter_nd,
    "ReverseSequence": read_reverse_sequence,
}
WRITERS: dict[type, Any] = {
    ops.Embedding: write_embedding,
    layers.Take: lambda add, x: add.Gather(x, add.layer.indices, axis=array_axis(add.layer.axis, add.rank)),
    layers.Gather: write_gather,
    layers.Scatter: write_scatter,
    layers.OneHot: write_one_hot,
    layers.Positions: write_positions,
    layers.MiniBatchIndex: lambda add: add.positions(add.batch, 0),
}
