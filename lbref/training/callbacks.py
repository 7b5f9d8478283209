"""What LBANN does with callbacks, as a schedule and as optimizers that wrap another."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..backend import Call
from ..ops.base import require, require_count
from ..schedule import Engine, Execution, Request, Weights
from .base import Optimizer, require_optimizer
from .composite import Delegate


def _step(rate: float, first: float, epoch: int, step: int, amt: float) -> float:
    return rate if epoch % step else rate * amt


def _drop_fixed(rate: float, first: float, epoch: int, drop_epoch: Any, amt: float) -> float:
    return rate * amt if epoch in drop_epoch else rate


def _set(rate: float, first: float, epoch: int, step: int, val: float) -> float:
    return val if epoch == step else rate


def _linear_growth(
    rate: float, first: float, epoch: int, target: float, num_epochs: int, delay: int
) -> float:
    return (
        first + (target - first) * (epoch - delay) / num_epochs if 0 <= epoch - delay <= num_epochs else rate
    )


def _poly(first: float, step: int, power: float, max_iter: int, end_lr: float) -> float:
    return (first - end_lr) * max(1 - step / max_iter, 0) ** power + end_lr


def _cosine_decay(
    first: float,
    step: int,
    lr_max: float,
    lr_min: float,
    decay_steps: int,
    initial_warmup_learning_rate: float,
    warmup_steps: int,
) -> float:
    if step < warmup_steps:
        return initial_warmup_learning_rate + (lr_max - initial_warmup_learning_rate) * step / warmup_steps
    progress = min((step - warmup_steps) / decay_steps, 1) if decay_steps else 1
    return lr_min + (lr_max - lr_min) * (1 + math.cos(math.pi * progress)) / 2


#: At the end of an epoch, each of these makes the next rate from the last, the first and the epochs done.
AFTER_EPOCH: dict[str, Any] = {
    "step": _step,
    "drop_fixed": _drop_fixed,
    "set": _set,
    "linear_growth": _linear_growth,
}
#: These give the rate of every step, whatever it was before.
EACH_STEP: dict[str, Any] = {"poly": _poly, "cosine_decay": _cosine_decay}


@dataclass(frozen=True)
class CallbackSchedule:
    """The learn rate that LBANN's ``*_learning_rate`` callbacks make of ``learn_rate``.

    Each rule is a callback's name without that ending, and its fields: ("step", {"step": 10, "amt": 0.5}).
    """

    learn_rate: float
    rules: tuple[tuple[str, Mapping[str, Any]], ...]

    def __post_init__(self) -> None:
        for name, fields in self.rules:
            require(name in AFTER_EPOCH | EACH_STEP, f"LBANN has no learn-rate rule {name!r}")
            if divisor := {"step": "step", "linear_growth": "num_epochs", "poly": "max_iter"}.get(name):
                require_count(divisor, fields.get(divisor))

    @property
    def counts_epochs(self) -> bool:
        """Whether an optimizer calls it with the epochs that ``fit`` has finished, and not with its steps."""
        return all(name in AFTER_EPOCH for name, _ in self.rules)

    def __call__(self, count: int) -> float:
        rate = self.learn_rate
        for name, fields in reversed(self.rules):
            if name in EACH_STEP:
                return EACH_STEP[name](rate, count, **fields)
        for epoch in range(1, count + 1):
            for name, fields in self.rules:
                rate = AFTER_EPOCH[name](rate, self.learn_rate, epoch, **fields)
        return rate


@dataclass(eq=False)
class Wrapper(Delegate):
    optimizer: Optimizer

    def __post_init__(self) -> None:
        require(len(require_optimizer(self.optimizer).turns()) == 1, "Alternate goes around all others")

    def members(self) -> list[Optimizer]:
        return [self.optimizer]


@dataclass(eq=False)
class Freezing(Wrapper):
    """``optimizer``, with the layers and the weights ``names`` frozen during its steps."""

    names: tuple[str, ...]

    def amend(self, engine: Engine, request: Request) -> Request:
        return super().amend(engine, request._replace(frozen=request.frozen.union(self.names)))


@dataclass(eq=False)
class ReplaceWeights(Wrapper):
    """``optimizer``, and after every ``every`` steps of the model a copy: {destination: source}, by key."""

    copies: Mapping[str, str]
    every: int = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        require_count("every", self.every)

    def prepare(
        self, engine: Engine, keys: tuple[str, ...], norm: float, execution: Execution | None
    ) -> Call:
        weights, known = Weights(engine), engine.network.weights
        for pair in self.copies.items():
            fits = known.keys() >= set(pair) and known[pair[0]].shape == known[pair[1]].shape
            require(fits, "{} can only be replaced by a weight of its shape, not by {}".format(*pair))
        move = super().prepare(engine, keys, norm, execution)

        def move_and_copy() -> None:
            move()
            sources = weights.gather(engine.state.store.values, self.copies.values())
            weights.update({destination: sources[source] for destination, source in self.copies.items()})

        return move if (engine.state.step_count + 1) % self.every else move_and_copy
