"""Optimizer steps in one pass. A thread reads its entry before it writes, so outputs may be the inputs."""

from typing import Any, ClassVar

from lbref import ops
from lbref.backend import Buffers, Call, Problem

from ..kernel import GpuKernel, optional, twins
from ..loops import Loop

SGD = Loop(
    "sgd",
    """
    const T learn_rate = rates[0], clip = rates[1];
    T direction = clip * gradient[i] + weight_decay * weight[i];
    if (velocity) {
        const T v = momentum * velocity[i] + direction;
        direction = nesterov ? direction + momentum * v : v;
        next_velocity[i] = v;
    }
    next_weight[i] = weight[i] - learn_rate * direction;
    """,
)

ADAM = Loop(
    "adam",
    """
    const T learn_rate = rates[0], clip = rates[1], mean_correction = rates[2], square_correction = rates[3];
    const T w = weight[i], g = clip * gradient[i] + weight_decay * w;
    const T m = beta1 * mean[i] + rest1 * g, s = beta2 * square[i] + rest2 * g * g;
    const T margin = eps_before_correction ? eps / sqrt(square_correction) : eps;
    const T direction = m / mean_correction / (sqrt(s / square_correction) + margin);
    next_weight[i] = w - learn_rate * (direction + adamw_weight_decay * w);
    next_mean[i] = m;
    next_square[i] = s;
    """,
)

RMSPROP = Loop(
    "rmsprop",
    """
    const T learn_rate = rates[0], clip = rates[1];
    const T w = weight[i], g = clip * gradient[i] + weight_decay * w;
    T variance = decay_rate * square[i] + rest * g * g;
    next_square[i] = variance;
    if (mean) {
        const T m = decay_rate * mean[i] + rest * g;
        variance = variance < m * m ? T(0) : variance - m * m;
        next_mean[i] = m;
    }
    T direction = g / (sqrt(variance) + eps);
    if (velocity) {
        direction += momentum * velocity[i];
        next_velocity[i] = direction;
    }
    next_weight[i] = w - learn_rate * direction;
    """,
)

ADAGRAD = Loop(
    "adagrad",
    """
    const T learn_rate = rates[0], clip = rates[1];
    const T w = weight[i], g = clip * gradient[i] + weight_decay * w, s = square[i] + g * g;
    next_weight[i] = w - learn_rate * g / (sqrt(initial + s) + eps);
    next_square[i] = s;
    """,
)


class Update(GpuKernel):
    loop: ClassVar[Loop]
    updated: ClassVar[tuple[str, ...]]

    def __init__(self, problem: Problem, backend: Any) -> None:
        super().__init__(problem, backend)
        self.row_major()

    def settings(self) -> dict[str, Any]:
        switches = ("nesterov", "eps_before_correction")
        return {name: (bool if name in switches else float)(value) for name, value in vars(self.op).items()}

    def forward(self, buffers: Buffers) -> list[Call]:
        gradient, rates, *current = buffers.inputs
        arrays = {"gradient": gradient, "rates": rates}
        for i, name in enumerate(self.updated):
            arrays |= {name: optional(current, i), f"next_{name}": optional(buffers.outputs, i)}
        return self.loop(self.gpu, gradient.size, **arrays, **self.settings())


@twins.of(ops.SGDUpdate)
class SGDUpdate(Update):
    name = "sgd"
    loop = SGD
    updated = ("weight", "velocity")


@twins.of(ops.AdamUpdate)
class AdamUpdate(Update):
    name = "adam"
    loop = ADAM
    updated = ("weight", "mean", "square")

    def settings(self) -> dict[str, Any]:
        # Subtracted here, in float64: in float32, 1 - 0.999 has only four correct digits.
        return super().settings() | {"rest1": 1 - float(self.op.beta1), "rest2": 1 - float(self.op.beta2)}


@twins.of(ops.RMSpropUpdate)
class RMSpropUpdate(Update):
    name = "rmsprop"
    loop = RMSPROP
    updated = ("weight", "square", "velocity", "mean")

    def settings(self) -> dict[str, Any]:
        return super().settings() | {"rest": 1 - float(self.op.decay_rate)}


@twins.of(ops.AdaGradUpdate)
class AdaGradUpdate(Update):
    name = "adagrad"
    loop = ADAGRAD
    updated = ("weight", "square")
