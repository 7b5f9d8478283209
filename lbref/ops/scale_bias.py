"""Learned scales and biases."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from .base import Array, Shape, channel_sum, per_channel, require, require_shape
from .calls import CheckedOp, checked


class Saved(NamedTuple):
    x: Array
    scale: Array


@dataclass(frozen=True)
class EntrywiseScaleBias(CheckedOp):
    """y = scale * x + bias, with one scale and one bias for each entry of a sample.

    x, y: (N, *dims).  scale, bias: dims.
    """

    backward_needs = ("x", "scale")
    can_run_inplace = True

    @checked
    def forward(self, x: Array, scale: Array, bias: Array) -> tuple[Array, Saved]:
        return scale * x + bias, Saved(x, scale)

    def backward(self, saved: Saved, dy: Array) -> tuple[Array, Array, Array]:
        require_shape("dy", dy.shape, saved.x.shape)
        # Every sample used the same weights, so their gradients add up over the batch.
        return saved.scale * dy, (saved.x * dy).sum(axis=0), dy.sum(axis=0)

    def declare_axes(self, *shapes: Any) -> str:
        return "n..., ..., ... -> n..."

    def output_shapes(self, x: Shape, scale: Shape, bias: Shape) -> tuple[Shape]:
        require_shape("scale", scale, x[1:])
        require_shape("bias", bias, x[1:])
        return (x,)


@dataclass(frozen=True)
class ChannelwiseScaleBias(CheckedOp):
    """y = scale * x + bias, with one scale and one bias for each channel.

    x, y: (N, C, ...).  scale, bias: (C,).
    """

    backward_needs = ("x", "scale")
    can_run_inplace = True

    @checked
    def forward(self, x: Array, scale: Array, bias: Array) -> tuple[Array, Saved]:
        return per_channel(scale, x.ndim) * x + per_channel(bias, x.ndim), Saved(x, scale)

    def backward(self, saved: Saved, dy: Array) -> tuple[Array, Array, Array]:
        require_shape("dy", dy.shape, saved.x.shape)
        return per_channel(saved.scale, dy.ndim) * dy, channel_sum(saved.x * dy), channel_sum(dy)

    def declare_axes(self, *shapes: Any) -> str:
        return "nc..., c, c -> nc..."

    def output_shapes(self, x: Shape, scale: Shape, bias: Shape) -> tuple[Shape]:
        require_channels(x, scale=scale, bias=bias)
        return (x,)


def require_channels(x: Shape, **vectors: Shape | None) -> None:
    """x must have a channel axis, and each vector one value for each channel."""
    require(len(x) >= 2, f"x must have a batch axis and a channel axis, got shape {x}")
    for name, shape in vectors.items():
        require_shape(name, shape, x[1:2])
