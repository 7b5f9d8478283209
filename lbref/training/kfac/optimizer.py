"""K-FAC as an optimizer that wraps another."""

import math
from collections.abc import Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, fields, replace
from typing import Any

import numpy as np

from ...backend import Call
from ...layers import UnknownName
from ...ops import Array
from ...ops.base import require, require_count
from ...parallel import Communicator
from ...parallel.placement import Distributed
from ...schedule import Engine, Execution, Request, TrainingState
from ..base import Optimizer, require_between
from ..composite import Groups
from ..first_order import FirstOrder
from ..nonfinite import gradient_norm
from .blocks import TAPS, tapped_uses
from .coverage import choose_blocks, warn_of_plain_gradients
from .curvature import Curvature
from .factors import Factors, batch_factors, precondition, shared_inverses
from .threads import blas_threads


@dataclass(eq=False)
class KFAC(Optimizer):
    """Multiplies each layer's gradient by its inverse Fisher matrix F, then lets ``optimizer`` take the step.

    damping: added to F's diagonal. The larger it is, the closer a step's direction is to the gradient's.
    kronecker_decay: how much of the running factors a new measurement leaves.
    factor_interval, inverse_interval: the steps between measurements, and between inversions. By default
        they grow from 2 and 4 to 16 and 32, since the factors change fastest at the start.
    kl_clip: the most that d^T F d may be for the move d that one gradient causes. None lifts the bound.
    disable_layers: the names of layers that keep their plain gradients.
    max_factor_size: so do matrices with more rows or columns than this, after a warning.
    """

    optimizer: FirstOrder | Groups
    _: KW_ONLY
    damping: float = 5e-4
    kronecker_decay: float = 0.99
    factor_interval: int | None = None
    inverse_interval: int | None = None
    kl_clip: float | None = 0.02
    disable_layers: Collection[str] = ()
    max_factor_size: int = 5000

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, FirstOrder | Groups):
            raise TypeError(f"K-FAC wraps an optimizer such as lb.SGD(0.05), got {self.optimizer!r}")
        require_between("damping", self.damping)
        require_between("kronecker_decay", self.kronecker_decay, below=1)
        require_count("max_factor_size", self.max_factor_size)
        for name in ("factor_interval", "inverse_interval"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        require(self.kl_clip is None or self.kl_clip > 0, f"kl_clip must be above 0, got {self.kl_clip}")
        self.disable_layers = _names(self.disable_layers)

    def amend(self, engine: Engine, request: Request) -> Request:
        steps = self._curvature(engine).steps
        taps = () if steps % (self.factor_interval or 2 * _stretch(steps)) else TAPS
        return self.optimizer.amend(engine, request._replace(taps=taps))

    def moments(self) -> tuple[str, ...]:
        return self.optimizer.moments()

    def prepare(
        self, engine: Engine, keys: tuple[str, ...], norm: float, execution: Execution | None
    ) -> Call:
        if execution is None:
            raise ValueError("K-FAC needs a step's activations: use train_step or fit, not apply_gradients")
        known = self._curvature(engine)
        largest = max((x.shape[-1] for pair in known.factors.values() for x in pair), default=0)
        with blas_threads(engine.backend, largest):
            if execution.schedule.request.taps:
                known = self._measure(known, engine, keys, execution)
            if known.steps % (self.inverse_interval or 4 * _stretch(known.steps)) == 0:
                known = self._invert(known, engine)
            self._precondition(known, engine, keys)
        norm = gradient_norm(engine, keys) if self.optimizer.clip_norm else norm
        move = self.optimizer.prepare(engine, keys, norm, execution)

        def commit() -> None:
            move()
            engine.state.optimizers.set(self, replace(known, steps=known.steps + 1))

        return commit

    def settings(self, state: TrainingState) -> dict[str, Any]:
        own = {field.name: getattr(self, field.name) for field in fields(self)[1:]}
        return self.optimizer.settings(state) | own

    def _curvature(self, engine: Engine) -> Curvature:
        known = engine.state.optimizers.get(self) or Curvature()
        return known if isinstance(known, Curvature) else Curvature.from_arrays(known, engine.network)

    def _measure(self, known: Curvature, engine: Engine, keys: Iterable[str], run: Execution) -> Curvature:
        network, whole = engine.network, run.schedule.lowered
        wanted = set(keys) - set(network.held(map(network.name, map(network.layer, self.disable_layers))))
        blocks = choose_blocks(engine, whole, wanted, self.max_factor_size)
        if not known.steps and not engine.placement.rank:
            warn_of_plain_gradients(network, wanted, blocks, self.max_factor_size)
        samples = next((x.shape[0] for x in whole.inputs.values()), 1)
        count = 1 if self.factor_interval else _stretch(known.steps)  # it stands for those that were left out
        # At first this gives the plain mean of all measurements, so that the very first does not linger.
        decay = min(self.kronecker_decay**count, known.measured / (known.measured + count))
        factors = {}
        for block, new in batch_factors(tapped_uses(run, blocks), samples, _comm(engine)).items():
            _require_finite(new, f"{block[0]}: its inputs or error signals are not finite")
            old = known.factors.get(block, new)
            factors[block] = Factors(*[decay * before + (1 - decay) * now for before, now in zip(old, new)])
        return replace(known, measured=known.measured + count, factors=factors)

    def _invert(self, known: Curvature, engine: Engine) -> Curvature:
        inverses = {}
        for block, pair in shared_inverses(known.factors, self.damping, _comm(engine)).items():
            _require_finite(pair, f"{block[0]}: a factor is singular; raise damping above {self.damping}")
            inverses[block] = Factors(*[x.astype(engine.state.store.specs[block[0]].dtype) for x in pair])
        return replace(known, inverses=inverses)

    def _precondition(self, known: Curvature, engine: Engine, keys: Collection[str]) -> None:
        backend, store = engine.backend, engine.state.store.gradients
        natural, squares = dict[str, Array](), list[float]()
        for block, inverses in known.inverses.items():
            if all(key in keys for key in block):
                gradients = [backend.download(store[key]) for key in block]
                natural |= dict(zip(block, precondition(inverses, gradients)))
                squares += [float(np.vdot(natural[key], gradient)) for key, gradient in zip(block, gradients)]
                _require_finite(squares[-len(block) :], f"{block[0]}: its gradient is not finite")
        terms: dict[float, list[float]] = {}  # by how far the weight's optimizer moves it
        for key, square in zip(natural, squares):
            terms.setdefault(self.optimizer.reach(engine, key), []).append(square)
        move = abs(sum(reach**2 * math.fsum(own) for reach, own in terms.items()))
        scale = math.sqrt(self.kl_clip / move) if self.kl_clip and move > self.kl_clip else 1
        for key, gradient in natural.items():
            backend.upload(store[key], scale * gradient)

    def factors(self, model: Any) -> dict[str, Factors]:
        """Copies of the running factors, under the key of each block's first weight."""
        known = self._curvature(model.engine).factors
        return {block[0]: Factors(*[x.copy() for x in pair]) for block, pair in known.items()}

    def plot(self, model: Any, keys: Collection[str] = ()) -> Any:
        """A figure of the factors and their eigenvalues, for some of the keys of ``factors`` or for all."""
        from ...viz.kfac import plot_factors

        factors = self.factors(model)
        require(factors, "there are no factors before the first training step")
        for key in _names(keys):
            if key not in factors:
                raise UnknownName.among("block", key, factors)
        return plot_factors({key: factors[key] for key in _names(keys) or factors})

    def state(self, model: Any) -> dict[str, Array]:
        return self.optimizer.state(model) | self._curvature(model.engine).to_arrays()

    def load_state(self, model: Any, state: Mapping[str, Array]) -> None:
        known = Curvature.from_arrays(state, model.network)
        self.optimizer.load_state(model, {key: x for key, x in state.items() if not key.startswith("kfac/")})
        model.engine.state.optimizers.set(self, known)


def _stretch(steps: int) -> int:
    """The default intervals double at steps 16, 32 and 64."""
    return min(1 << (steps // 16).bit_length(), 8)


def _names(given: Collection[str]) -> tuple[str, ...]:
    return (given,) if isinstance(given, str) else tuple(given)


def _comm(engine: Engine) -> Communicator | None:
    return engine.placement.comm if isinstance(engine.placement, Distributed) else None


def _require_finite(arrays: Iterable[Any], problem: str) -> None:
    if not all(np.isfinite(x).all() for x in arrays):
        raise FloatingPointError(f"{problem}. K-FAC has left the model as it was")
