"""Resizing is linear, so it is one of our layers, with weights that are not trained."""

from math import prod
from typing import Any

import numpy as np

from ... import layers
from ...layers import Layer
from ...ops import Array
from ..contents import supported, weight_of
from .constants import Size, bounded
from .node import Node
from .views import FIX_DIMS, View, reshape, transpose

ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda places: np.ceil(places - 0.5),
    "round_prefer_ceil": lambda places: np.floor(places + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def resize(node: Node) -> View:
    supported(node.scope.opset >= 11, "before opset 11, it does not say where it samples")
    x, scales = node.real(), _scales(node)
    node.ignore("cubic_coeff_a", "exclude_outside", "extrapolation_value")  # of modes that are refused below
    node.choice("antialias", 0)
    node.choice("keep_aspect_ratio_policy", "stretch")
    rules = "half_pixel", "pytorch_half_pixel", "asymmetric", "align_corners"
    rule, rounding = (
        node.choice("coordinate_transformation_mode", *rules),
        node.choice("nearest_mode", *ROUNDINGS),
    )
    nearest = node.choice("mode", "nearest", "linear") == "nearest"
    repeats = rounding == "floor" if rule == "asymmetric" else "half" in rule and "round" in rounding
    if nearest and repeats and all(scale % 1 == 0 for scale in scales):
        return View(_repeated(x, tuple(map(int, scales))))
    supported(None not in x.dims, f"this interpolation needs fixed dims: {FIX_DIMS}")
    for dim, (size, scale) in enumerate(zip(node.view().shape[2:], scales), 1):
        places = _places(size, scale, rule)
        places = (ROUNDINGS[rounding](places.round(9)) if nearest else places).clip(0, size - 1)
        if scale != 1:
            x = _along(x, dim, np.maximum(1 - np.abs(places[:, None] - np.arange(size)), 0))
    return View(x)


def _scales(node: Node) -> list[float]:
    """One for each spatial axis."""
    x, scales = node.view(), node.setting("scales", 2)
    axes = [x.axis(axis) for axis in node.attribute("axes", range(x.ndim))]
    if sizes := node.setting("sizes", 3, sizes=True):
        scales = [_ratio(x.shape[axis], size, node.scope.batch) for axis, size in zip(axes, sizes)]
    batch, channel, *spatial = (dict(zip(axes, scales or ())).get(axis, 1) for axis in range(x.ndim))
    supported(batch == channel == 1, f"scales={scales} may change only the spatial axes")
    return spatial


def _ratio(old: Any, new: Any, batch: int | None) -> float:
    if old is Size.BATCH:
        return float(new in (old, batch))
    supported(isinstance(old, int) and isinstance(new, int), f"its input sizes is not fixed: {FIX_DIMS}")
    return new / old


def _repeated(x: Layer, factors: tuple[int, ...]) -> Layer:
    """Every entry stamps a block of ones. Unlike a matrix, this can be split along its axes."""
    channels: Any = x.dims[0]
    stamp = {"kernel": weight_of(np.ones(bounded((channels, 1, *factors))), trainable=False)}
    return layers.Deconvolution(x, channels, factors, factors, groups=channels, has_bias=False, weights=stamp)


def _places(size: int, scale: float, rule: str) -> Array:
    """Where each output lies among the inputs."""
    count, _ = bounded((int(round(size * scale, 9)), size))
    outputs = np.arange(count)
    if rule == "align_corners":
        return outputs * (size - 1) / max(count - 1, 1)
    centred = rule == "half_pixel" or (rule == "pytorch_half_pixel" and count > 1)
    return (outputs + 0.5) / scale - 0.5 if centred else outputs / scale


def _along(x: Layer, dim: int, matrix: Array) -> Layer:
    """``matrix`` times every line along ``dim``."""
    order = [*[other for other in range(len(x.dims)) if other != dim], dim]
    lines: Any = transpose(x, order)
    *others, size = lines.dims
    lines, weights = reshape(lines, (prod(others), size)), {"matrix": weight_of(matrix, trainable=False)}
    y = layers.ChannelwiseFullyConnected(lines, len(matrix), has_bias=False, weights=weights)
    return transpose(reshape(y, (*others, len(matrix))), np.argsort(order).tolist())
