"""AlexNet's normalization across neighbouring channels."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .axes import Signature
from .base import Array, Shape, require_count, require_shape
from .calls import CheckedOp, checked
from .scale_bias import require_channels


@dataclass(frozen=True)
class LocalResponseNormalization(CheckedOp):
    """y = x / (k + alpha / size * sum(x^2))^beta, with the sum over a window of ``size`` channels.

    x, y: (N, C, ...).  As in PyTorch, the window has size // 2 channels before its own.
    """

    size: int
    alpha: float = 1e-4
    beta: float = 0.75
    k: float = 1.0

    backward_needs = ("x",)

    class Saved(NamedTuple):
        x: Array
        base: Array

    @checked
    def forward(self, x: Array) -> tuple[Array, Saved]:
        base = self.k + self.alpha / self.size * window_sum(x**2, self.size // 2, (self.size - 1) // 2)
        return x * base**-self.beta, self.Saved(x, base)

    def backward(self, saved: Saved, dy: Array) -> tuple[Array]:
        x, base = saved
        require_shape("dy", dy.shape, x.shape)
        # A channel is in the windows of its neighbours too, and those form the mirrored window.
        direct = dy * base**-self.beta
        neighbours = window_sum(direct * x / base, (self.size - 1) // 2, self.size // 2)
        return (direct - 2 * self.alpha * self.beta / self.size * x * neighbours,)

    def declare_axes(self, x: Shape) -> Signature:
        require_channels(x)
        return Signature("nc... -> nc...", halo={"c": require_count("size", self.size) // 2})


def window_sum(x: Array, before: int, after: int) -> Array:
    """For each channel c, the sum over those of c - before to c + after that exist."""
    padded = np.pad(x, [(0, 0), (before, after), *[(0, 0)] * (x.ndim - 2)])
    return sum((padded[:, i : i + x.shape[1]] for i in range(before + after + 1)), np.zeros_like(x))
