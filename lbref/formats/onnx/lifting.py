"""Constants as layers, for the nodes that use them beside tensors."""

from typing import Any

import numpy as np

from ... import layers
from ...layers import Layer
from ...ops import Array
from ..contents import supported, weight_of
from .combining import entrywise, joined
from .moves import reshape, transpose
from .parameters import Rearranged, is_tracked, plain
from .sizes import free
from .views import BatchAxisError, View, number, size_as_tensor

EXACT = 2**24  # up to here, float32 holds every integer


def lifted(node: Any, position: int, rows: Any = None, axis: int = 0) -> View:
    """An input that is a constant, or those ``rows`` of it along an axis.

    What the graph computed from weights that train, or from free sizes, is computed again by layers.
    """
    name, scope = node.proto.input[position], node.scope
    given = scope.values[name] if rows is None else scope.values[name].take(rows, axis)
    try:
        x = as_view(node, given)
    except NotImplementedError:
        if name not in scope.recipes:
            raise
        x = scope.recipes[name](node.learned(given))
        return x if rows is None else x.holding(layers.Take(x.layer, rows, axis))
    source = next(iter(layers.ancestry([x.layer])))
    if isinstance(source, layers.WeightsLayer):
        scope.names[source] = name
    return x


def as_view(node: Any, given: Array) -> View:
    supported(given.size, f"a tensor of shape {given.shape} is empty")
    if given.dtype == object:
        entries = [_entry(node, entry).widened(1) for entry in given.flat]
        return joined(entries, 0).reshaped(given.shape)
    values, dims = plain(given), [size for size in given.shape if size != 1]
    integer = values.dtype.kind in "iu"
    layer: Layer
    if is_tracked(given) and node.trains(given, node.learned(given)):
        layer = _learned(node, given.reshape(dims))
    elif (values == values.flat[0]).all():
        layer = layers.Constant(values.flat[0].item(), dims, integer=integer)
    else:
        layer = layers.WeightsLayer(dims, weights={"values": weight_of(reals(values).reshape(dims), False)})
        layer = layers.Cast(layer, "int64") if integer else layer
    return View(reshape(layer, given.shape), given.shape)


def reals(values: Array) -> Array:
    """Weights hold real numbers."""
    if values.dtype.kind == "f":
        return values
    supported(np.abs(values.astype(float)).max() <= EXACT, f"it has a constant of integers above {EXACT}")
    return values.astype(np.float32)


def _entry(node: Any, entry: Any) -> View:
    if not free([entry]):
        return number(np.asarray(entry).item())
    size = size_as_tensor(entry, node.scope.views())
    return entrywise(lambda x: layers.Cast(x, "float32"), size) if entry.real else size


def _learned(node: Any, given: Array) -> Layer:
    """A parameter that stands in several places, as a relative position's bias does, is still one."""
    _, first, places = np.unique(node.scope.parameters.tied(given), return_index=True, return_inverse=True)
    if len(first) < given.size:
        return layers.Take(_learned(node, given.ravel()[first]), places.reshape(given.shape))
    try:
        return layers.WeightsLayer(given.shape, weights={"values": node.weight("values", given, True)})
    except (
        Rearranged
    ) as tie:  # another layer holds it in another shape, as in an autoencoder with tied weights
        held = layers.WeightsLayer(tie.weight.shape, weights={"values": tie.weight})
        if tie.transposed:
            return transpose(reshape(held, given.shape[::-1]), range(given.ndim)[::-1])
        return reshape(held, given.shape)


def first_sample(node: Any, given: Array, axis: int, share: Any = 1, outer: Any = 1) -> Array:
    """Its rows along an axis of a constant, which an exporter that fixes the batch size repeats for each."""
    batch = node.scope.batch
    if not batch or given.shape[axis] != batch * share:
        raise BatchAxisError(f"it broadcasts the batch axis to a constant of shape {given.shape}")
    rows = np.arange(batch * share).reshape(outer, batch, -1).swapaxes(0, 1).reshape(batch, -1)
    first, *others = (given.take(own, axis) for own in rows)
    origins = node.scope.parameters.origins_of(given) if is_tracked(given) else ()
    declared = any(origin.trained and not origin.folded for origin in origins)
    if any((x != first if declared else plain(x) != plain(first)).any() for x in others):
        raise BatchAxisError("it has a constant that differs from sample to sample: make that an input")
    return rows[0]


def beside(node: Any, position: int, axis: int, share: Any = 1, outer: Any = 1) -> View:
    """An input with no batch axis, where the node's others have theirs: ``axis``, counted from the end."""
    x = node.inputs[position]
    if -axis > x.ndim or x.shape[axis] == 1:
        return node.view(position)
    if isinstance(x, View):
        return x.batched(x.axis(axis), outer) if node.scope.batch == 1 and x.shape[axis] == share else x
    rows = first_sample(node, node.scope.values[node.proto.input[position]], axis, share, outer)
    return lifted(node, position, rows, x.ndim + axis).batched(x.ndim + axis, outer)
