"""Gather and scatter, and what is written with them. LBANN's take a vector of indices."""

from math import prod
from typing import Any

import numpy as np

from .... import layers
from ....layers import Layer, Select
from ....ops.base import require
from ....ops.tables import Table
from .common import Native, Options, along, constant, expansion, fields, fixed, flat, indices, like, wrapped


def _axis(p: Any, x: Layer) -> int:
    require(p.HasField("axis") or len(x.dims) == 1, f"it needs an axis, since its data has dims {x.dims}")
    return wrapped(p, "axis", 0)


def read_scatter(p: Any, options: Options, x: Layer, places: Layer) -> Layer:
    axis, dims = _axis(p, x), options.pop("hint_layer").dims if "hint_layer" in options else tuple(p.dims)
    require(
        len(dims) == len(x.dims) > axis, f"data of dims {x.dims} cannot be scattered along {axis} to {dims}"
    )
    y = layers.Scatter(x, indices(flat(places)), dims[axis], axis, outside="zero", **options)
    require(y.dims == dims, f"scattering dims {x.dims} along {axis} gives {y.dims}, not {dims}")
    return y


def gathered(x: Layer, places: Layer) -> Layer:
    """Rows of a matrix, or entries of a vector."""
    return Native("gather", (*places.dims, *x.dims[1:]), x, places, axis={"value": 0})


def scattered(x: Layer, places: Layer, size: int) -> Layer:
    return Native("scatter", (size, *x.dims[1:]), x, places, dims=(size, *x.dims[1:]), axis={"value": 0})


def _counted(layer: Any, size: int) -> Layer:
    """A layer's indices, without those that count from the end."""
    given = layer.operands[-1]
    return given if layer.outside == "zero" else Select(given < 0, given + size, given)


def _flat_places(layer: Any, dims: Any, table: Any) -> Layer:
    """For ``elementwise`` indices that serve ``dims``: their places in a flat sample of dims ``table``."""
    axis = layer.axis % len(table)
    grid = np.indices(dims) * (np.array(table) > 1).reshape(-1, *[1] * len(dims))
    grid[axis] = 0
    given = _counted(layer, table[axis])
    places = given * prod(table[axis + 1 :]) + constant(np.ravel_multi_index(tuple(grid), table))
    return flat(Select((given >= 0) * (given < table[axis]), places, -1))


@expansion
def write_gather(layer: Any, x: Layer, _: Layer) -> Layer:
    if layer.elementwise:
        return like(gathered(flat(x), _flat_places(layer, fixed(layer), fixed(x))), layer.dims)
    places = flat(_counted(layer, fixed(x)[layer.axis]))
    return like(along(x, layer.axis, lambda rows: gathered(rows, places)), layer.dims)


@expansion
def write_scatter(layer: Any, x: Layer, _: Layer) -> Layer:
    if layer.elementwise:
        places = _flat_places(layer, fixed(x), fixed(layer))
        return like(scattered(flat(x), places, prod(layer.dims)), layer.dims)
    return along(x, layer.axis, lambda rows: scattered(rows, flat(_counted(layer, layer.size)), layer.size))


@expansion
def write_one_hot(layer: Any, given: Layer) -> Layer:
    places = _counted(layer, layer.size)
    if given.dims in ((), (1,)):
        return like(Native("one_hot", (layer.size,), places, size=layer.size), layer.dims)
    return layers.Equal(like(places, (*fixed(given), 1)), constant(np.arange(layer.size)))


def _times(table: Table, rows: Layer) -> Layer:
    """A sparse matrix times a dense one."""
    terms = gathered(rows, constant(table.columns))
    if table.selects and len(table.rows) == table.outputs:
        return terms
    terms = terms if table.selects else terms * constant(table.weights[:, None])
    return scattered(terms, constant(table.rows), table.outputs)


def resampled(layer: Any) -> Layer:
    """Any layer that is an ``ops.Resample``, between reshapes."""
    fixed(x := layer.operands[0]), fixed(layer)
    (node,) = (node for node in layer.sketch.nodes if hasattr(node.op, "tables"))
    x, filled = like(x, node.inputs[0].shape[1:]), np.zeros(node.outputs[0].shape[1:], bool)
    for axis, table in enumerate(node.op.tables):
        if table:
            x = along(x, axis, lambda rows, table=table: _times(table, rows))  # type: ignore[misc]
            np.moveaxis(filled, axis, 0)[np.diff(table.starts) == 0] = True
    if node.op.value and filled.any():
        x = Select(constant(filled), node.op.value, x)
    return like(x, layer.dims)


FIELDS: dict[str, Any] = {
    "gather": {"axis": {"value": "uint64"}},
    "scatter": {"axis": {"value": "uint64"}, **fields(["int64"], "dims")},
    "one_hot": {"size": "int64"},
}
READERS: dict[str, Any] = {
    "gather": lambda p, options, x, places: layers.Gather(
        x, indices(flat(places)), _axis(p, x), outside="zero", **options
    ),
    "scatter": read_scatter,
    "one_hot": lambda p, options, x: layers.OneHot(indices(like(x, ())), p.size, "zero", **options),
}
WRITERS: dict[type, Any] = {
    layers.Gather: write_gather,
    layers.Scatter: write_scatter,
    layers.OneHot: write_one_hot,
    layers.Positions: expansion(lambda y, x: constant(y.start + np.arange(fixed(y)[0]))),
    **dict.fromkeys((layers.Take, layers.Pad), lambda out, layer, x: resampled(layer)),
}
