"""An optimizer is only settings. Its state stays with each model that it trains; the maths is in ``ops``."""

import math
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass
from numbers import Real
from typing import Any

import numpy as np

from .. import ops
from ..ops import Array
from ..ops.base import require, require_count
from ..schedule import Block, Engine, Execution, Weights
from .updater import State, Updater


class Optimizer:
    """What ``train_step`` needs of an optimizer, and a checkpoint of its state."""

    def taps(self, engine: Engine) -> tuple[type, ...]:
        """The types of op whose tensors the next ``update`` reads from the execution."""
        return ()

    def update(self, engine: Engine, keys: tuple[str, ...], execution: Execution | None) -> None:
        """Move the weights ``keys`` by the gradients in ``engine.store``, which ``execution`` computed."""
        raise NotImplementedError

    def state(self, model: Any) -> dict[str, Array]:
        """All that it remembers about training ``model``, as whole arrays. Every rank must call it."""
        raise NotImplementedError

    def load_state(self, model: Any, state: Mapping[str, Array]) -> None:
        raise NotImplementedError


@dataclass(eq=False)
class Entrywise(Optimizer):
    """``learn_rate`` is a number, or a function of the step count. Settings may be changed between steps.

    ``weight_decay`` adds that multiple of a weight to its gradient. ``clip_norm`` scales the gradients down,
    all by one factor, when their joint norm is above it.
    """

    learn_rate: float | Callable[[int], float]
    _: KW_ONLY
    weight_decay: float = 0.0
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        self._rate(0)
        require_between("weight_decay", self.weight_decay)
        require(
            self.clip_norm is None or self.clip_norm > 0, f"clip_norm must be above 0, got {self.clip_norm}"
        )

    def op(self) -> ops.Op:
        raise NotImplementedError

    def moments(self) -> tuple[str, ...]:
        """The names of the arrays that it keeps beside each weight."""
        raise NotImplementedError

    def corrections(self, count: int) -> tuple[float, float]:
        """The last two of the op's rates, for a weight's ``count``-th update."""
        return 1, 1

    def update(self, engine: Engine, keys: tuple[str, ...], execution: Execution | None) -> None:
        state, op = self._state(engine), self.op()
        counts, rate, updater = state.counts, self._rate(state.steps), state.updater
        if updater is None or (updater.op, updater.keys) != (op, keys):
            updater = state.updater = Updater(engine, op, keys, counts, list(self._blocks(engine).values()))
        clip = (
            1.0 if self.clip_norm is None else min(1, self.clip_norm / (updater.gradient_norm(engine) + 1e-6))
        )
        engine.store.touch()
        updater(lambda key: (rate, clip, *self.corrections(counts[key] + 1)))
        state.steps += 1
        for key in keys:
            counts[key] += 1

    def state(self, model: Any) -> dict[str, Array]:
        """The keys are "steps", and for each weight "count/<key>" and "<moment>/<key>"."""
        state = self._state(model.engine)
        arrays = {
            "steps": np.array(state.steps),
            **{f"count/{k}": np.array(n) for k, n in state.counts.items()},
        }
        for name, block in self._blocks(model.engine).items():
            arrays |= {f"{name}/{key}": x for key, x in model.weights.gather(block, state.counts).items()}
        return arrays

    def load_state(self, model: Any, state: Mapping[str, Array]) -> None:
        engine, weights, new = model.engine, Weights(model.engine), State(model.network.trainable())
        expected = {"steps", *[f"{name}/{key}" for name in ("count", *self.moments()) for key in new.counts]}
        require(
            set(state) == expected, f"the optimizer's state lacks or adds {sorted(expected ^ set(state))[:4]}"
        )
        new.steps = require_count("steps", np.asarray(state["steps"]).item(), least=0)
        new.counts = {
            k: require_count(k, np.asarray(state[f"count/{k}"]).item(), least=0) for k in new.counts
        }
        for name in self.moments():
            new.blocks[name] = Block(engine.store.specs, engine.backend)
            weights.upload(
                new.blocks[name], weights.checked({key: state[f"{name}/{key}"] for key in new.counts})
            )
        engine.optimizer_states[self] = new

    def next_rate(self, engine: Engine) -> float:
        return self._rate(self._state(engine).steps)

    def _rate(self, step: int) -> float:
        return require_between(
            "learn_rate", self.learn_rate(step) if callable(self.learn_rate) else self.learn_rate
        )

    def _state(self, engine: Engine) -> State:
        if self not in engine.optimizer_states:
            engine.optimizer_states[self] = State(engine.network.trainable())
        return engine.optimizer_states[self]

    def _blocks(self, engine: Engine) -> dict[str, Block]:
        blocks = self._state(engine).blocks
        blocks |= {
            name: Block(engine.store.specs, engine.backend) for name in self.moments() if name not in blocks
        }
        return {name: blocks[name] for name in self.moments()}


@dataclass(eq=False)
class SGD(Entrywise):
    """Stochastic gradient descent, with PyTorch's form of momentum. See ``ops.SGDUpdate``."""

    learn_rate: float | Callable[[int], float] = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("momentum", self.momentum, below=1)

    def op(self) -> ops.Op:
        return ops.SGDUpdate(float(self.momentum), bool(self.nesterov), float(self.weight_decay))

    def moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()


@dataclass(eq=False)
class Adam(Entrywise):
    """Adam; with ``adamw_weight_decay``, AdamW. See ``ops.AdamUpdate``."""

    learn_rate: float | Callable[[int], float] = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    adamw_weight_decay: float = 0.0
    eps_before_correction: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        for name, below in {"beta1": 1, "beta2": 1, "eps": math.inf, "adamw_weight_decay": math.inf}.items():
            require_between(name, getattr(self, name), below)
        require(self.eps > 0, "eps must be above 0, or a zero gradient would make its weight NaN")

    def op(self) -> ops.Op:
        numbers = self.beta1, self.beta2, self.eps, self.weight_decay, self.adamw_weight_decay
        return ops.AdamUpdate(*map(float, numbers), bool(self.eps_before_correction))  # type: ignore[call-arg, arg-type]

    def moments(self) -> tuple[str, ...]:
        return "mean", "square"

    def corrections(self, count: int) -> tuple[float, float]:
        return 1 - self.beta1**count, 1 - self.beta2**count


def require_between(name: str, value: Any, below: float = math.inf) -> float:
    if not (isinstance(value, float | Real) and 0 <= value < below):  # type: ignore[operator]
        limit = f" and below {below}" if below < math.inf else ""
        raise ValueError(f"{name} must be a finite number of at least 0{limit}, got {value!r}")
    return float(value)
