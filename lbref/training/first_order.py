"""Optimizers that move each weight by its own gradient, and by moments that have the weight's shape."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field, fields
from functools import partial
from typing import Any

import numpy as np

from .. import ops
from ..backend import Call, Recent
from ..ops import Array
from ..ops.base import as_tuple, require, require_count
from ..schedule import Block, Engine, Execution, Schedule, TrainingState, Weights
from .base import Optimizer, clip_factor, require_between, require_positive
from .update import BoundUpdate

#: The largest finite number, by the bytes of its dtype.
LARGEST = {np.dtype(real).itemsize: float(np.finfo(real).max) for real in (np.float32, np.float64)}


@dataclass(eq=False)
class Moments:
    """An optimizer's state for one model. ``counts`` says how often each weight was updated."""

    counts: dict[str, int]
    steps: int = 0
    #: Each has room only for the weights that the optimizer has been given.
    blocks: dict[str, Block] = field(default_factory=dict)
    #: The latest update with what it is for, and earlier ones: an optimizer may move several sets in turn.
    latest: tuple[Any, ...] = (None,)
    updates: Recent = field(default_factory=lambda: Recent(8))

    def room(self, engine: Engine, name: str, keys: tuple[str, ...]) -> Block:
        """The block of the moment ``name``, grown if need be to hold ``keys``."""
        backend, old = engine.backend, self.blocks.get(name, dict[str, Array]())
        if name not in self.blocks or not old.keys() >= set(keys):
            wanted = {*old, *keys}
            block = Block({k: spec for k, spec in engine.target.specs.items() if k in wanted}, backend)
            backend.replay([call for key in old for call in backend.copy(block[key], old[key])])()
            self.latest = (None,)
            self.updates.clear()
            self.blocks[name] = block
        return self.blocks[name]

    def to_arrays(self, weights: Weights) -> dict[str, Array]:
        """The keys are "steps", and for each weight "count/<key>" and "<moment>/<key>"."""
        arrays = {"steps": np.array(self.steps)} | {f"count/{k}": np.array(n) for k, n in self.counts.items()}
        for name, block in self.blocks.items():
            arrays |= {f"{name}/{key}": x for key, x in weights.gather(block, block).items()}
        return arrays

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array], weights: Weights) -> "Moments":
        def count(name: str) -> int:
            return require_count(name, np.asarray(arrays.get(name, 0)).item(), least=0)

        moments = cls({key: count(f"count/{key}") for key in weights.network.trainable()}, count("steps"))
        for name in sorted({name.partition("/")[0] for name in arrays} - {"steps", "count"}):
            given = {key: arrays[f"{name}/{key}"] for key in moments.counts if f"{name}/{key}" in arrays}
            weights.upload(moments.room(weights.engine, name, tuple(given)), weights.checked(given), name)
        return moments


@dataclass(eq=False)
class FirstOrder(Optimizer):
    """``learn_rate`` is a number, or a function of the step count. Settings may be changed between steps.

    ``weight_decay`` adds that multiple of a weight to its gradient. ``clip_norm`` scales the gradients down,
    all by one factor, when their joint norm is above it.
    """

    learn_rate: float | Callable[[int], float]
    _: KW_ONLY
    weight_decay: float = 0.0
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        self._rate(0, 0)
        require_between("weight_decay", self.weight_decay)
        if self.clip_norm is not None:
            require_positive("clip_norm", self.clip_norm)

    def plan(self, engine: Engine, keys: tuple[str, ...], rate: float, clip: float, norm: float) -> Call:
        """The call that moves the weights and their moments, by ``clip`` times gradients of this ``norm``."""
        raise NotImplementedError

    def prepare(
        self,
        engine: Engine,
        keys: tuple[str, ...],
        norm: float,
        execution: Execution | None,
        scale: float = 1.0,
    ) -> Call:
        """``scale`` multiplies the gradients before anything else does."""
        known = self._known(engine)
        clip = scale * clip_factor(self.clip_norm, scale * norm)
        move, counts = (
            self.plan(engine, keys, self._rate(known.steps, engine.state.epoch_count), clip, norm),
            known.counts,
        )

        def commit() -> None:
            engine.state.store.touch()
            move()
            known.steps += 1
            for key in keys:
                counts[key] += 1

        return commit

    def reach(self, engine: Engine, key: str) -> float:
        """How far a gradient moves a weight in all: momentum applies it 1 / (1 - momentum) times."""
        return self._rate(self._known(engine).steps, engine.state.epoch_count) / (
            1 - getattr(self, "momentum", 0)
        )

    def settings(self, state: TrainingState) -> dict[str, Any]:
        known = state.optimizers.get(self)
        steps = int(known["steps"]) if isinstance(known, Mapping) else known.steps if known else 0
        own = {each.name: getattr(self, each.name) for each in fields(self)}
        own |= {
            "kind": type(self).__name__,
            "steps": steps,
            "learn_rate": self._rate(steps, state.epoch_count),
        }
        return {
            k: float(x) if isinstance(x, int | np.number) else x for k, x in own.items() if not callable(x)
        }

    def state(self, model: Any) -> dict[str, Array]:
        known, weights = self._known(model.engine), model.network.weights
        zeros = {
            f"{name}/{key}": np.zeros(weights[key].shape, model.engine.target.specs[key].dtype)
            for name in self.moments()
            for key in known.counts
        }
        kept = "steps", "count", *self.moments()
        return zeros | {k: x for k, x in known.to_arrays(model.weights).items() if k.split("/")[0] in kept}

    def load_state(self, model: Any, state: Mapping[str, Array]) -> None:
        """It may leave out altogether a weight that has not been updated."""
        keys = [key for key in model.network.trainable() if f"count/{key}" in state]
        expected = {"steps", *[f"{name}/{key}" for name in ("count", *self.moments()) for key in keys]}
        require(
            set(state) == expected, f"the optimizer's state lacks or adds {sorted(expected ^ set(state))[:4]}"
        )
        model.engine.state.optimizers.set(self, Moments.from_arrays(state, model.weights))

    def _rate(self, step: int, epoch: int) -> float:
        step = epoch if getattr(self.learn_rate, "counts_epochs", False) else step
        return require_between(
            "learn_rate", self.learn_rate(step) if callable(self.learn_rate) else self.learn_rate
        )

    def _known(self, engine: Engine) -> Moments:
        known = engine.state.optimizers.get(self)
        if not isinstance(known, Moments):
            known = Moments.from_arrays(known or {}, Weights(engine))
            engine.state.optimizers.set(self, known)
        return known


class Entrywise(FirstOrder):
    """Its update is an op, which the backend runs in place on many weights at once."""

    def op(self) -> ops.Op:
        raise NotImplementedError

    def corrections(self, count: int) -> tuple[float, float]:
        """The last two of the op's rates, for a weight's ``count``-th update."""
        return 1, 1

    def largest(self, rate: float, norm: float) -> float:
        """A bound on the numbers that the update makes from a gradient of this norm. Most square it."""
        return max(rate, norm * norm)

    def plan(self, engine: Engine, keys: tuple[str, ...], rate: float, clip: float, norm: float) -> Call:
        if self.largest(rate, clip * norm) > LARGEST[engine.network.dtype.itemsize]:
            raise FloatingPointError(
                f"a gradient of norm {norm:.3g} would overflow in the update at a learn rate of {rate:.3g}. "
                "The model is as it was: lower the learn rate, or set clip_norm"
            )
        known = self._known(engine)
        update, counts = self._update(engine, known, keys), known.counts
        return update.prepare(lambda key: (rate, clip, *self.corrections(counts[key] + 1)))

    def extend(self, engine: Engine, schedule: Schedule, keys: tuple[str, ...] | None = None) -> Schedule:
        keys = schedule.trainable if keys is None else keys
        return schedule.then(self._update(engine, self._known(engine), keys).schedule)

    def _update(self, engine: Engine, known: Moments, keys: tuple[str, ...]) -> BoundUpdate:
        op = self.op()
        purpose = op, self.moments(), keys
        if known.latest[0] != purpose:
            blocks = {name: known.room(engine, name, keys) for name in self.moments()}
            # Weights with equal counts share their rates, so an update lasts only while the same ones do.
            first: dict[int, str] = {}
            peers = tuple(first.setdefault(known.counts[key], key) for key in keys)
            bind = partial(BoundUpdate, engine, op, keys, known.counts, blocks)
            known.latest = purpose, known.updates.find((purpose, peers), bind)
        return known.latest[1]


class CustomOptimizer(FirstOrder):
    """The base of your own optimizer: a dataclass of settings, with ``moments`` and ``update`` in NumPy."""

    def update(self, weight: Array, gradient: Array, learn_rate: float, count: int, *moments: Array) -> Any:
        """The next weight, or a tuple of it and the next moments, for a weight's ``count``-th update, from 1.

        The arrays are whole, on any backend and ranks. The gradient is clipped, and has ``weight_decay``.
        """
        raise NotImplementedError(f"{type(self).__name__} must define update")

    def plan(self, engine: Engine, keys: tuple[str, ...], rate: float, clip: float, norm: float) -> Call:
        known, weights, store = self._known(engine), Weights(engine), engine.state.store
        blocks = [store.values, *[known.room(engine, name, keys) for name in self.moments()]]
        following: list[dict[str, Array]] = [{} for _ in blocks]
        for key in keys:
            gradient, weight, *moments = (weights.gather(x, [key])[key] for x in (store.gradients, *blocks))
            gradient = clip * gradient + self.weight_decay * weight
            results = as_tuple(self.update(weight, gradient, rate, known.counts[key] + 1, *moments))
            source, shapes = f"{key}: {type(self).__name__}.update", list(map(np.shape, results))
            expected = [weight.shape] * len(blocks)
            require(shapes == expected, f"{source} must return arrays of shapes {expected}, got {shapes}")
            for arrays, result in zip(following, results):
                arrays[key] = np.array(result, weight.dtype)
                if not np.isfinite(arrays[key]).all():
                    raise FloatingPointError(f"{source} gave a NaN or an infinity. The model is as it was")
        return lambda: list(map(weights.upload, blocks, following))

    def state(self, model: Any) -> dict[str, Array]:
        stray = sorted(vars(self).keys() - {"identity", *[each.name for each in fields(self)]})
        require(not stray, f"{type(self).__name__} would lose {stray}: make them fields of a dataclass")
        return super().state(model)
