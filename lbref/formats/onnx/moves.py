"""Reshapes, transposes and slices as few layers: exporters write long runs of them, which mostly cancel."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from ... import layers
from ...layers import Layer


def unshaped(layer: Layer) -> Layer:
    """What ``layer`` was reshaped from, if that has the same free dims."""
    plain = isinstance(layer, layers.Reshape) and len(layer.operands) == 1
    return (
        layer.operands[0] if plain and layer.operands[0].dims.count(None) == layer.dims.count(None) else layer
    )


def reshape(layer: Layer, dims: Sequence[int | None], like: Layer | None = None) -> Layer:
    same = [x for x in (layer, unshaped(layer)) if x.dims == tuple(dims) and like is None]
    return same[0] if same else layers.Reshape(unshaped(layer), dims, like=like)


def transpose(layer: Layer, axes: Sequence[int]) -> Layer:
    """Dims of size 1 are left out of it, so that nothing keeps two transposes from becoming one."""
    dims, inner = [layer.dims[axis] for axis in axes], unshaped(layer)
    order = _ranks([axis for axis in axes if layer.dims[axis] != 1])
    if isinstance(inner, layers.Transpose) and _squeezed(inner) == _squeezed(layer):
        layer = inner.operands[0]
        earlier = _ranks([axis for axis in inner.op.axes if layer.dims[axis] != 1])
        order = [earlier[axis] for axis in order]
    if order != sorted(order):
        layer = layers.Transpose(reshape(layer, _squeezed(layer)), order)
    return reshape(layer, dims)


def cut(layer: Layer, dim: int, *bounds: Any) -> Layer:
    """A slice. It goes before a transpose, which may then cancel against a later one."""
    if isinstance(layer, layers.Transpose):
        return transpose(cut(layer.operands[0], layer.op.axes[dim], *bounds), layer.op.axes)
    return layers.Slice(layer, dim, *bounds)


def _squeezed(layer: Layer) -> list[int | None]:
    return [size for size in layer.dims if size != 1]


def _ranks(axes: list[int]) -> list[int]:
    return np.argsort(np.argsort(axes)).tolist()
