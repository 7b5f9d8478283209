"""An optimizer is only settings. Its state stays with each model that it trains."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

from ..backend import Call
from ..ops import Array
from ..schedule import Engine, Execution, Request, Schedule, TrainingState


class Optimizer:
    """What ``train_step`` needs of an optimizer, and a checkpoint of its state."""

    #: What a model files its state under. It is given at the first use, and copies and pickles keep it.
    identity: str | None = None

    def amend(self, engine: Engine, request: Request) -> Request:
        """What its next step must compute, if a plain step computes ``request``."""
        return request

    def prepare(
        self, engine: Engine, keys: tuple[str, ...], norm: float, execution: Execution | None
    ) -> Call:
        """Do all that can fail, and return the call that moves the weights ``keys`` and their state.

        Their gradients are in the engine's store, and have this ``norm``. ``execution`` computed them.
        """
        raise NotImplementedError

    def rehearse(self, engine: Engine, execution: Execution) -> None:
        """An update with no checks, to be timed on weights that will be thrown away."""
        self.prepare(engine, execution.schedule.trainable, 0.0, execution)()

    def extend(self, engine: Engine, schedule: Schedule) -> Schedule:
        """For reading: ``schedule``, and then those steps of the update that are compiled."""
        return schedule

    def turns(self) -> tuple["Optimizer", ...]:
        """The optimizers that take its steps."""
        return (self,)

    def keepers(self) -> tuple["Optimizer", ...]:
        """The optimizers that keep its state, each once."""
        return (self,)

    def moments(self) -> tuple[str, ...]:
        """The names of the arrays that it keeps beside each weight."""
        return ()

    def settings(self, state: TrainingState) -> dict[str, Any]:
        """All that decides its next step, for ranks to compare."""
        raise NotImplementedError

    def state(self, model: Any) -> dict[str, Array]:
        """All that it remembers about training ``model``, as whole arrays. Every rank must call it."""
        raise NotImplementedError

    def load_state(self, model: Any, state: Mapping[str, Array]) -> None:
        raise NotImplementedError


def require_optimizer(optimizer: Any) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise TypeError(f"expected an optimizer such as lb.SGD(learn_rate=0.01), got {optimizer!r}")
    return optimizer


def require_between(name: str, value: Any, below: float = math.inf) -> float:
    if not (isinstance(value, float | Real) and 0 <= value < below):  # type: ignore[operator]
        limit = f" and below {below}" if below < math.inf else ""
        raise ValueError(f"{name} must be a finite number of at least 0{limit}, got {value!r}")
    return float(value)


def require_positive(name: str, value: Any) -> None:
    if not (isinstance(value, float | Real) and value > 0):  # type: ignore[operator]
        raise ValueError(f"{name} must be above 0, got {value!r}")


def clip_factor(limit: float | None, norm: float) -> float:
    """What scales gradients of this norm down to ``limit``."""
    return 1.0 if limit is None else min(1, limit / (norm + 1e-6))
