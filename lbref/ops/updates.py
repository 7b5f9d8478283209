"""Optimizer steps. What changes from step to step is an input, ``rates``, so that a planned step can be
replayed."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from .axes import Signature
from .base import Array, Shape, require, require_shape
from .calls import CheckedOp, checked


class Update(CheckedOp):
    """forward(gradient, rates, weight, *state) -> the next weight and the next state, all of one shape.

    rates: (learn rate, the factor that clips the gradient, two bias corrections that only Adam reads).
    """

    differentiable = False

    def declare_axes(self, *shapes: Any) -> Signature:
        return Signature("..., R, ..., ..., ..., ... -> ..., ..., ..., ...", whole="R")

    def output_shapes(self, gradient: Shape, rates: Shape, *updated: Shape | None) -> tuple[Shape, ...]:
        require_shape("rates", rates, (4,))
        present = tuple(shape for shape in updated if shape is not None)
        require(set(present) == {gradient}, f"weight and state must have shape {gradient}, got {present}")
        return present


@dataclass(frozen=True)
class SGDUpdate(Update):
    """velocity = momentum * velocity + gradient;  weight -= learn_rate * velocity."""

    momentum: float = 0.0
    nesterov: bool = False
    weight_decay: float = 0.0

    @checked
    def forward(
        self, gradient: Array, rates: Array, weight: Array, velocity: Array | None = None
    ) -> tuple[tuple[Array, ...], None]:
        learn_rate, clip = rates[0], rates[1]
        gradient = clip * gradient + self.weight_decay * weight
        if velocity is None:
            return (weight - learn_rate * gradient,), None
        velocity = self.momentum * velocity + gradient
        direction = gradient + self.momentum * velocity if self.nesterov else velocity
        return (weight - learn_rate * direction, velocity), None


@dataclass(frozen=True)
class AdamUpdate(Update):
    """weight -= learn_rate * mean / (sqrt(square) + eps), on bias-corrected running averages of the gradient.

    LBANN adds eps before it corrects the square, which ``eps_before_correction`` repeats.
    """

    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    weight_decay: float = 0.0
    adamw_weight_decay: float = 0.0
    eps_before_correction: bool = False

    @checked
    def forward(
        self, gradient: Array, rates: Array, weight: Array, mean: Array, square: Array
    ) -> tuple[tuple[Array, ...], None]:
        learn_rate, clip, mean_correction, square_correction = rates
        gradient = clip * gradient + self.weight_decay * weight
        mean = self.beta1 * mean + (1 - self.beta1) * gradient
        square = self.beta2 * square + (1 - self.beta2) * gradient**2
        eps = self.eps / np.sqrt(square_correction) if self.eps_before_correction else self.eps
        direction = mean / mean_correction / (np.sqrt(square / square_correction) + eps)
        return (weight - learn_rate * (direction + self.adamw_weight_decay * weight), mean, square), None


@dataclass(frozen=True)
class RMSpropUpdate(Update):
    """weight -= learn_rate * gradient / (sqrt(square) + eps), where square averages gradient^2.

    With ``velocity``, that step has momentum. With ``mean`` too it is centered: it divides by the deviation.
    """

    decay_rate: float = 0.99
    eps: float = 1e-8
    momentum: float = 0.0
    weight_decay: float = 0.0

    def output_shapes(self, gradient: Shape, rates: Shape, *updated: Shape | None) -> tuple[Shape, ...]:
        shapes = super().output_shapes(gradient, rates, *updated)
        require(None not in updated[: len(shapes)], "a mean needs a velocity beside it")
        return shapes

    @checked
    def forward(
        self,
        gradient: Array,
        rates: Array,
        weight: Array,
        square: Array,
        velocity: Array | None = None,
        mean: Array | None = None,
    ) -> tuple[tuple[Array, ...], None]:
        learn_rate, clip = rates[0], rates[1]
        gradient = clip * gradient + self.weight_decay * weight
        variance = square = self.decay_rate * square + (1 - self.decay_rate) * gradient**2
        if mean is not None:
            mean = self.decay_rate * mean + (1 - self.decay_rate) * gradient
            variance = np.maximum(square - mean**2, 0)  # rounding can take it below 0
        direction = gradient / (np.sqrt(variance) + self.eps)
        if velocity is not None:
            direction = velocity = self.momentum * velocity + direction
        state = [x for x in (square, velocity, mean) if x is not None]
        return (weight - learn_rate * direction, *state), None


@dataclass(frozen=True)
class AdaGradUpdate(Update):
    """square += gradient^2;  weight -= learn_rate * gradient / (sqrt(initial + square) + eps)."""

    eps: float = 1e-10
    initial: float = 0.0
    weight_decay: float = 0.0

    @checked
    def forward(
        self, gradient: Array, rates: Array, weight: Array, square: Array
    ) -> tuple[tuple[Array, ...], None]:
        learn_rate, clip = rates[0], rates[1]
        gradient = clip * gradient + self.weight_decay * weight
        square = square + gradient**2
        return (weight - learn_rate * gradient / (np.sqrt(self.initial + square) + self.eps), square), None
