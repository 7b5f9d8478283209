"""Padding, tiling and resizing."""

from typing import Any

import numpy as np

from .... import layers
from ....ops import Array
from ....ops.base import require
from ....ops.tables import COORDINATES, ROUNDINGS, Table
from ...contents import MAX_SIZE, supported
from ..builder import Builder
from ..node import Node
from ..sizes import FIX_DIMS, computed, free, substituted
from ..views import View, dims_of, number
from .indexing import for_slices


def read_pad(node: Node) -> View:
    mode = node.choice("mode", "constant", "reflect", "edge", "wrap")
    x, pads, value = node.view(), node.setting("pads", 1), np.asarray(node.setting("value", 2, 0.0)).item()
    axes = node.setting("axes", 3, range(x.ndim))
    given = {
        x.axis(axis): pair
        for axis, *pair in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
        if any(pair)
    }
    if not given:
        return x
    require(max(pads) <= MAX_SIZE, f"pads={pads} is too large")
    changed = {axis: x.shape[axis] + sum(pair) for axis, pair in given.items()}
    kept = [x.shape[axis] + min(a, 0) + min(b, 0) for axis, (a, b) in given.items()]
    supported(all(free([n]) or n > 0 for n in kept), f"pads={pads} crops everything")
    pairs = {x.dim(axis): pair for axis, pair in given.items()}
    padding = [pairs.get(dim, 0) for dim in range(min(pairs), len(x.layer.dims))]
    return x.holding(layers.Pad(x.layer, padding, mode, value), changed)


def read_resize(node: Node) -> View:
    settings = _resize_settings(node)
    x, scales, sizes = node.view(), node.setting("scales", 2), node.setting("sizes", 3, sizes=True)
    axes = [x.axis(axis) for axis in node.attribute("axes", range(x.ndim))]
    factors = {axis: np.float32(n) for axis, n in zip(axes, scales or (), strict=not sizes) if n != 1}
    # Runtimes compute in float32: 10 * 0.7 is then 7, and not just under.
    exact = {
        axis: computed("Mul", x.shape[axis], n) if free([x.shape[axis]]) else x.shape[axis] * n
        for axis, n in factors.items()
    }
    counts = {axis: computed("Floor", n) if free([n]) else int(n) for axis, n in exact.items()}
    disputed = settings["coordinates"] == "align_corners" and counts != exact
    supported(
        not disputed or node.scope.parameters.exporter.torch,
        f"with align_corners, runtimes differ on scales={scales} for shape {x.shape}",
    )
    if sizes:
        fixed = {"batch": node.scope.batch}
        counts = {a: n for a, n in zip(axes, sizes, strict=True) if substituted(n - x.shape[a], fixed) != 0}
    if all(n == x.shape[axis] for axis, n in counts.items()):
        return x
    require(all((n or 0) <= MAX_SIZE for n in dims_of([*counts.values()])), f"sizes {counts} are too large")
    fixed_dims = not free([*counts.values(), *[x.shape[axis] for axis in counts]])
    if settings["mode"] == "nearest" and fixed_dims:
        factors = factors or {axis: np.float32(n) / x.shape[axis] for axis, n in counts.items()}
        if any(factor % 1 for factor in factors.values()):
            for axis, count in counts.items():
                rows = _nearest(x.shape[axis], count, factors[axis], settings)
                x = x.holding(layers.Take(x.layer, rows, x.dim(axis)))
            return x
    dims = {x.dim(axis): axis for axis in counts}
    last = range(min(dims), len(x.sizes))
    target = [counts[dims[dim]] if dim in dims else n for dim, n in enumerate(x.sizes)]
    if not sizes:
        settings["scale_factor"] = [float(factors[dims[dim]]) if dim in dims else 1.0 for dim in last]
    elif not free(target[last.start :]):
        settings["size"] = target[last.start :]
    else:
        supported(last.start, f"it resizes the channels beside a free axis: {FIX_DIMS}")
        same = (other.layer for other in node.scope.views() if other.sizes[1:] == target[1:])
        settings["like"] = next(same, None) or number(0).broadcast([1, *target[1:]], node.scope.views()).layer
    return x.holding(layers.Resize(x.layer, **settings), counts)


def _resize_settings(node: Node) -> dict[str, Any]:
    mode = node.choice("mode", "nearest", "linear", "cubic")
    node.ignore("extrapolation_value", "cubic_coeff_a", "exclude_outside")
    usual = {"antialias": 0, "keep_aspect_ratio_policy": "stretch"}
    for name, value in (
        usual | ({"cubic_coeff_a": -0.75, "exclude_outside": 0} if mode == "cubic" else {})
    ).items():
        node.choice(name, value)
    supported(node.scope.opset >= 11, "before opset 11, it does not say where it samples")
    return {
        "mode": mode,
        "coordinates": node.choice("coordinate_transformation_mode", "half_pixel", *COORDINATES),
        "rounding": node.choice("nearest_mode", "round_prefer_floor", *ROUNDINGS),
    }


def _nearest(size: int, count: int, scale: np.float32, settings: dict[str, Any]) -> Array:
    """The inputs that ONNX Runtime picks. Our layer finds exact places, which may round the other way."""
    places = COORDINATES[settings["coordinates"]](np.arange(count, dtype=np.float32), scale, 1, size, count)
    tie = {"round_prefer_floor": -1e-6, "round_prefer_ceil": 1e-6}.get(settings["rounding"], 0)
    return ROUNDINGS[settings["rounding"]](places.astype(float) + tie).clip(0, size - 1).astype(int)


def write_pad(add: Builder, x: str) -> str:
    layer, first = add.layer, add.rank - len(add.layer.padding)
    for axis, (before, after) in enumerate(layer.padding, first):
        if min(before, after) < 0:
            x = add.Slice(x, [max(-before, 0)], [after if after < 0 else np.iinfo(np.int64).max], [axis])
    pairs = np.maximum(layer.padding, 0)
    kept = [
        size and size + min(a, 0) + min(b, 0)
        for size, (a, b) in zip(layer.operands[0].dims[first - 1 :], layer.padding)
    ]
    narrow = all(size is None or max(pair) < size for size, pair in zip(kept, pairs))
    if layer.mode in ("constant", "edge") or (layer.mode == "reflect" and narrow):
        pads = np.pad(pairs, [(first, 0), (0, 0)]).T.ravel()
        return add.Pad(
            x, pads, add.number(layer.value) if layer.mode == "constant" else None, mode=layer.mode
        )
    for axis, (before, after) in enumerate(pairs.tolist(), first):  # ONNX lacks these, or ONNX Runtime does
        size = add.Squeeze(add.size(x, axis))
        mirror = add.Sub(add.Mul(size, 2), 2 if layer.mode == "reflect" else 1)
        period = {"wrap": size, "reflect": add.Max(mirror, 1), "symmetric": add.Mul(size, 2)}[layer.mode]
        places = add.Mod(add.Range(-before, add.Add(size, after), 1), period)
        x = add.Gather(
            x, places if layer.mode == "wrap" else add.Min(places, add.Sub(mirror, places)), axis=axis
        )
    return x


def write_tessellate(add: Builder, x: str, like: str | None) -> str:
    layer, dims = add.layer, add.layer.operands[0].dims
    wide, own = add.aligned([x], [len(dims), len(layer.dims)])[0], (1,) * (len(layer.dims) - len(dims)) + dims
    if layer.target is None:
        return add.Tile(wide, [1, *layer.repeats])
    shape = add.sized([1, *layer.target], like or x, layer.parents[-1])
    for axis, (size, count) in enumerate(zip(own, layer.dims), 1):
        if size != 1 and (size != count or size is None):
            places = add.Range(0, add.Gather(shape, axis), 1)
            wide = add.Gather(wide, add.Mod(places, add.size(wide, axis)), axis=axis)
    return add.Expand(wide, shape)


def write_crop(add: Builder, x: str, position: str | None, like: str | None) -> str:
    layer = add.layer
    first = 2 if like else add.rank - len(layer.size)
    counts = add.Shape(like, start=2) if like else layer.size
    spare = add.Sub(add.Shape(x, start=first), counts)
    if not position:
        starts = add.Div(spare, 2)
        return add.Slice(x, starts, add.Add(starts, counts), range(first, add.rank))
    room = add.Cast(spare, to=add.real)
    starts = add.Floor(add.Min(add.Max(add.Mul(position, add.Add(room, 1.0)), 0.0), room))
    for i, axis in enumerate(range(first, add.rank)):  # each sample has its own
        start = add.Cast(add.Gather(starts, [i], axis=1), to=add.integer)
        places = add.Add(start, add.Range(0, add.Gather(counts, i), 1))
        x = add.GatherElements(x, for_slices(add, places, x, axis), axis=axis)
    return x


def write_resize(add: Builder, x: str, like: str | None) -> str:
    layer, dims = add.layer, add.layer.operands[0].dims
    count = add.rank - 2 if like else len(layer.size or layer.scale_factor)
    ranks = {"nearest": range(add.rank + 1), "linear": (3, 4, 5), "cubic": (4,), "area": ()}
    offered = count < add.rank - 1 and add.rank in ranks[layer.mode]
    if None not in dims[-count:] + layer.dims[-count:]:
        # A runtime finds its places in float32, which may round the other way.
        ratios = layer.scale_factor or [new / old for new, old in zip(layer.dims, dims)]
        if not offered or (
            any(ratio % 1 for ratio in ratios) and (layer.mode == "nearest" or layer.scale_factor)
        ):
            for axis, table in layer.sketch.nodes[-1].op.along.items():
                x = _times_table(add, x, axis, table)
            return x
    supported(offered, f'ONNX Runtime has no "{layer.mode}" resizing of dims {dims} along a free axis')
    scales = sizes = None
    if layer.scale_factor:  # they are float32 in any model
        scales = add.Cast([1.0] * (add.rank - count) + list(layer.scale_factor), to=1)
    else:
        sizes = add.Concat(add.Shape(x, end=-count), add.Shape(like, start=2) if like else layer.size, axis=0)
    settings = {"coordinate_transformation_mode": layer.coordinates, "nearest_mode": layer.rounding}
    return add.Resize(x, None, scales, sizes, mode=layer.mode, **settings)


def _times_table(add: Builder, x: str, axis: int, table: Table) -> str:
    if table.selects:
        return add.Gather(x, table.columns, axis=axis)
    # The rows that have fewer terms than others repeat their last, with no weight.
    terms = table.starts[:-1, None] + np.arange(np.diff(table.starts).max())
    own = np.minimum(terms, table.starts[1:, None] - 1)
    weights = (table.weights[own] * (own == terms)).reshape(*own.shape, *[1] * (add.rank - axis - 1))
    return add.ReduceSum(
        add.Mul(add.Gather(x, table.columns[own], axis=axis), weights), [axis + 1], keepdims=0
    )


READERS: dict[str, Any] = {"Pad": read_pad, "Resize": read_resize}
WRITERS: dict[type, Any] = {
    layers.Pad: write_pad,
    layers.Crop: write_crop,
    layers.Tessellate: write_tessellate,
    **dict.fromkeys((layers.Resize, layers.Upsample), write_resize),
}
