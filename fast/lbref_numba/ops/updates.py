"""Optimizer steps, in one pass. The outputs may be the memory of the weights and the state."""

from typing import Any

import numpy as np

from lbref import ops
from lbref.backend import Buffers, Call

from ..jit.loop import helper
from ..jit.vectors import maximum, vector, where
from ..twins import twins
from .base import Formula, LoopKernel, entrywise

SMALLEST_NORMAL = float(np.finfo(np.float32).smallest_normal)


@helper
def flushed(average: Any) -> Any:
    """A dead unit's average would decay to a subnormal number and stay one. Many CPUs crawl on those."""
    return where(abs(average) < SMALLEST_NORMAL, 0, average)


@helper
def sgd(gradient: Any, weight: Any, rates: Any, settings: Any) -> Any:
    (learn_rate, clip, _, _), (_, weight_decay, _) = rates, settings
    return weight - learn_rate * (clip * gradient + weight_decay * weight)


@helper
def sgd_with_momentum(gradient: Any, weight: Any, velocity: Any, rates: Any, settings: Any) -> Any:
    (learn_rate, clip, _, _), (momentum, weight_decay, nesterov) = rates, settings
    gradient = clip * gradient + weight_decay * weight
    velocity = flushed(momentum * velocity + gradient)
    return weight - learn_rate * (gradient + momentum * velocity if nesterov else velocity), velocity


@helper
def adam(gradient: Any, weight: Any, mean: Any, square: Any, rates: Any, settings: Any) -> Any:
    learn_rate, clip, mean_correction, square_correction = rates
    beta1, rest1, beta2, rest2, eps, weight_decay, adamw_weight_decay, eps_before_correction = settings
    gradient = clip * gradient + weight_decay * weight
    mean = flushed(beta1 * mean + rest1 * gradient)
    square = flushed(beta2 * square + rest2 * (gradient * gradient))
    # Both corrections leave the loop, so that an entry costs one root and one division.
    root = np.sqrt(square_correction)
    shift = vector(eps, np.float32) if eps_before_correction else eps * root
    direction = mean * (root / mean_correction) / (np.sqrt(square) + shift)
    return weight - learn_rate * (direction + adamw_weight_decay * weight), mean, square


@helper
def normalized(gradient: Any, weight: Any, square: Any, mean: Any, rates: Any, settings: Any) -> Any:
    """RMSprop's direction, with the next square and mean."""
    decay, rest, eps, _, weight_decay, centered = settings
    gradient = rates[1] * gradient + weight_decay * weight
    square = flushed(decay * square + rest * (gradient * gradient))
    mean = flushed(decay * mean + rest * gradient)
    variance = maximum(square - mean * mean, 0) if centered else square
    return gradient / (np.sqrt(variance) + eps), square, mean


@helper
def rmsprop(gradient: Any, weight: Any, square: Any, rates: Any, settings: Any) -> Any:
    direction, square, _ = normalized(gradient, weight, square, square, rates, settings)
    return weight - rates[0] * direction, square


@helper
def rmsprop_with_momentum(
    gradient: Any, weight: Any, square: Any, velocity: Any, rates: Any, settings: Any
) -> Any:
    weight, square, velocity, _ = centered_rmsprop(
        gradient, weight, square, velocity, square, rates, settings
    )
    return weight, square, velocity


@helper
def centered_rmsprop(
    gradient: Any, weight: Any, square: Any, velocity: Any, mean: Any, rates: Any, settings: Any
) -> Any:
    direction, square, mean = normalized(gradient, weight, square, mean, rates, settings)
    velocity = flushed(settings[3] * velocity + direction)
    return weight - rates[0] * velocity, square, velocity, mean


@helper
def adagrad(gradient: Any, weight: Any, square: Any, rates: Any, settings: Any) -> Any:
    (learn_rate, clip, _, _), (eps, initial, weight_decay) = rates, settings
    gradient = clip * gradient + weight_decay * weight
    square = square + gradient * gradient
    return weight - learn_rate * gradient / (np.sqrt(initial + square) + eps), square


class Update(LoopKernel):
    def plan(self) -> None:
        self.lay_out(self.inputs[2].order, [0, *range(2, len(self.inputs))], range(len(self.outputs)))

    def sweep(self, formula: Formula, buffers: Buffers, *settings: Any) -> list[Call]:
        gradient, rates, *updated = (x for x in buffers.inputs if x is not None)
        operands = gradient, *updated, [rates[i, ...] for i in range(4)], settings
        return [entrywise(formula, gradient.size, operands, buffers.outputs)]


@twins.of(ops.SGDUpdate)
class SGDUpdate(Update):
    def forward(self, buffers: Buffers) -> list[Call]:
        op, formula = self.op, sgd if len(self.outputs) == 1 else sgd_with_momentum
        return self.sweep(formula, buffers, float(op.momentum), float(op.weight_decay), bool(op.nesterov))


@twins.of(ops.AdamUpdate)
class AdamUpdate(Update):
    def forward(self, buffers: Buffers) -> list[Call]:
        op = self.op
        numbers = (
            op.beta1,
            1 - op.beta1,
            op.beta2,
            1 - op.beta2,
            op.eps,
            op.weight_decay,
            op.adamw_weight_decay,
        )
        return self.sweep(adam, buffers, *map(float, numbers), bool(op.eps_before_correction))


@twins.of(ops.RMSpropUpdate)
class RMSpropUpdate(Update):
    def forward(self, buffers: Buffers) -> list[Call]:
        op, formula = self.op, (rmsprop, rmsprop_with_momentum, centered_rmsprop)[len(self.outputs) - 2]
        numbers = op.decay_rate, 1 - op.decay_rate, op.eps, op.momentum, op.weight_decay
        return self.sweep(formula, buffers, *map(float, numbers), formula is centered_rmsprop)


@twins.of(ops.AdaGradUpdate)
class AdaGradUpdate(Update):
    def forward(self, buffers: Buffers) -> list[Call]:
        op = self.op
        return self.sweep(adagrad, buffers, float(op.eps), float(op.initial), float(op.weight_decay))
