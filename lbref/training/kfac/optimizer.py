"""K-FAC as an optimizer that wraps another."""

import json
import math
import warnings
from collections.abc import Collection, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from typing import Any

import numpy as np

from ...layers import UnknownName
from ...ops import Array
from ...ops.base import require, require_count
from ...parallel.placement import Distributed
from ...schedule import Engine, Execution
from ..optimizers import Entrywise, Optimizer, require_between
from .blocks import TAPS, Keys, nodes_with_blocks, tapped_uses
from .factors import Factors, batch_factors, precondition, shared_inverses


@dataclass(frozen=True)
class Curvature:
    """What K-FAC knows about one model after ``steps``, of which ``measured`` updated the factors."""

    steps: int = 0
    measured: int = 0
    factors: Mapping[Keys, Factors] = field(default_factory=dict)
    inverses: Mapping[Keys, Factors] = field(default_factory=dict)


@dataclass(eq=False)
class KFAC(Optimizer):
    """Multiplies each layer's gradient by its inverse Fisher matrix, then lets ``optimizer`` take the step.

    damping: added to the Fisher matrix. The larger it is, the more a step is like the plain optimizer's.
    kronecker_decay: how much of the running factors a new measurement leaves.
    factor_interval, inverse_interval: the steps between measurements, and between inversions.
    kl_clip: the most that learn_rate^2 g^T F^-1 g may be, which bounds how far predictions move in a step.
    disable_layers: the names of layers that keep their plain gradients.
    max_factor_size: so do layers with more rows or columns than this, after a warning.
    """

    optimizer: Entrywise
    _: KW_ONLY
    damping: float = 1e-3
    kronecker_decay: float = 0.95
    factor_interval: int = 2
    inverse_interval: int = 10
    kl_clip: float | None = 1e-3
    disable_layers: Collection[str] = ()
    max_factor_size: int = 5000

    def __post_init__(self) -> None:
        if not isinstance(self.optimizer, Entrywise):
            raise TypeError(f"K-FAC wraps an optimizer such as lb.SGD(0.05), got {self.optimizer!r}")
        require_between("damping", self.damping)
        require_between("kronecker_decay", self.kronecker_decay, below=1)
        for name in ("factor_interval", "inverse_interval", "max_factor_size"):
            require_count(name, getattr(self, name))
        require(self.kl_clip is None or self.kl_clip > 0, f"kl_clip must be above 0, got {self.kl_clip}")
        names = self.disable_layers
        self.disable_layers = (names,) if isinstance(names, str) else tuple(names)

    def taps(self, engine: Engine) -> tuple[type, ...]:
        return () if self._curvature(engine).steps % self.factor_interval else TAPS

    def update(self, engine: Engine, keys: tuple[str, ...], execution: Execution | None) -> None:
        if execution is None:
            raise ValueError("K-FAC needs a step's activations: use train_step or fit, not apply_gradients")
        known = self._curvature(engine)
        if execution.schedule.request.taps:
            known = self._measure(known, execution, self._blocks(engine, keys, execution))
        if known.steps % self.inverse_interval == 0:
            known = self._invert(known, engine)
        self._precondition(known, engine, keys)
        self.optimizer.update(engine, keys, execution)
        engine.optimizer_states[self] = replace(
            known, steps=known.steps + 1
        )  # last: an error changes nothing

    def _curvature(self, engine: Engine) -> Curvature:
        return engine.optimizer_states.get(self) or Curvature()

    def _blocks(self, engine: Engine, keys: tuple[str, ...], execution: Execution) -> list[Keys]:
        """The blocks to measure. All ranks find the same ones, because they look at the whole graph."""
        network, placement = engine.network, engine.placement
        disabled = {
            network.keys[w] for name in self.disable_layers for w in network.layer(name).weights.values()
        }
        left, blocks = set(keys) - disabled, []
        for node, _, found in nodes_with_blocks(execution.schedule.lowered):
            for block in found:
                rows, *columns = network.weights[block[0]].shape
                if left.issuperset(block) and max(rows, math.prod(columns)) <= self.max_factor_size:
                    left -= set(block)
                    blocks.append(block)
                if block in blocks and isinstance(placement, Distributed):
                    split = placement.layout.grids[node.layer].axes - {"sample"} or placement.is_sharded(
                        block[0]
                    )
                    advice = "split it by sample over all ranks, or name it in disable_layers"
                    require(
                        not split,
                        f"{node.layer}: K-FAC cannot split it {placement.strategy_of(node.layer)}: {advice}",
                    )
        if left and not self._curvature(engine).steps:
            layers = sorted({network.name(network.owners[key][0]) for key in left})
            warnings.warn(
                f"K-FAC leaves the gradients of {', '.join(sorted(left))} as they are: it has no block for them "
                f"within max_factor_size={self.max_factor_size}. To accept this, pass disable_layers={layers}",
                stacklevel=5,
            )
        return blocks

    def _measure(self, known: Curvature, execution: Execution, blocks: list[Keys]) -> Curvature:
        samples = next((x.shape[0] for x in execution.schedule.lowered.inputs.values()), 1)
        new = batch_factors(tapped_uses(execution, blocks), samples, _comm(execution))
        # At first this is the plain mean of all measurements, so that the first one does not linger.
        decay = min(self.kronecker_decay, known.measured / (known.measured + 1))
        factors = {}
        for keys, pair in new.items():
            _require_finite(pair, f"{keys[0]}: its inputs or error signals are not finite")
            old = known.factors.get(keys, pair)
            factors[keys] = Factors(*[decay * before + (1 - decay) * now for before, now in zip(old, pair)])
        return replace(known, measured=known.measured + 1, factors=factors)

    def _invert(self, known: Curvature, engine: Engine) -> Curvature:
        inverses = {}
        for keys, pair in shared_inverses(known.factors, self.damping, _comm(engine)).items():
            for name, inverse in pair._asdict().items():
                problem = (
                    f"{keys[0]}: its factor {name} is singular with damping={self.damping}; raise the damping"
                )
                _require_finite([inverse], problem)
            inverses[keys] = Factors(*[x.astype(engine.store.specs[keys[0]].dtype) for x in pair])
        return replace(known, inverses=inverses)

    def _precondition(self, known: Curvature, engine: Engine, keys: Collection[str]) -> None:
        backend, store = engine.backend, engine.store.gradients
        natural, size = {}, 0.0
        for block, inverses in known.inverses.items():
            if all(key in keys for key in block):
                gradients = [backend.download(store[key]) for key in block]
                natural |= dict(zip(block, precondition(inverses, gradients)))
                size += sum(float(np.vdot(natural[key], gradient)) for key, gradient in zip(block, gradients))
                _require_finite([size], f"{block[0]}: its gradient is not finite")
        divergence = self.optimizer.next_rate(engine) ** 2 * size
        scale = math.sqrt(self.kl_clip / divergence) if self.kl_clip and divergence > self.kl_clip else 1
        for key, gradient in natural.items():
            backend.upload(store[key], scale * gradient)

    # Looking at it, and checkpoints

    def factors(self, model: Any) -> dict[str, Factors]:
        """Copies of the running factors, under the key of each block's first weight."""
        known = self._curvature(model.engine).factors
        return {keys[0]: Factors(*[x.copy() for x in pair]) for keys, pair in known.items()}

    def plot(self, model: Any, keys: Collection[str] | None = None) -> Any:
        """A figure of the factors and their eigenvalues, for all blocks or for some of ``factors``' keys."""
        from ...viz.kfac import plot_factors

        factors = self.factors(model)
        require(factors, "there are no factors before the first training step")
        chosen = [keys] if isinstance(keys, str) else factors if keys is None else keys
        for key in chosen:
            if key not in factors:
                raise UnknownName.among("block", key, factors)
        return plot_factors({key: factors[key] for key in chosen})

    def state(self, model: Any) -> dict[str, Array]:
        """The wrapped optimizer's, "kfac/counts", and "kfac/<factors or inverses>/<A or G>/<keys as JSON>"."""
        known = self._curvature(model.engine)
        arrays = self.optimizer.state(model) | {"kfac/counts": np.array([known.steps, known.measured])}
        for kind in ("factors", "inverses"):
            for keys, pair in getattr(known, kind).items():
                arrays |= {f"kfac/{kind}/{name}/{json.dumps(keys)}": x.copy() for name, x in zip("AG", pair)}
        return arrays

    def load_state(self, model: Any, state: Mapping[str, Array]) -> None:
        try:
            steps, measured = (require_count("a count", count, least=0) for count in state["kfac/counts"])
            pairs = [_read_pairs(model.network.weights, state, kind) for kind in ("factors", "inverses")]
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"K-FAC's state does not fit this model: {error}") from error
        self.optimizer.load_state(model, {k: x for k, x in state.items() if not k.startswith("kfac/")})
        model.engine.optimizer_states[self] = Curvature(steps, measured, *pairs)


def _read_pairs(weights: Mapping[str, Any], state: Mapping[str, Array], kind: str) -> dict[Keys, Factors]:
    names = {name.split("/", 3)[-1] for name in state if name.startswith(f"kfac/{kind}/")}
    pairs = {}
    for name in sorted(names):
        A, G = pair = Factors(*[np.array(state[f"kfac/{kind}/{which}/{name}"]) for which in "AG"])
        keys = tuple(json.loads(name))
        square = all(x.ndim == 3 and x.shape[1] == x.shape[2] and np.isfinite(x).all() for x in pair)
        size = sum(math.prod(weights[key].shape) for key in keys)
        require(square and len(A) in (1, len(G)) and math.prod(G.shape[:2]) * A.shape[1] == size, name)
        pairs[keys] = pair
    return pairs


def _comm(holder: Engine | Execution) -> Any:
    return holder.placement.comm if isinstance(holder.placement, Distributed) else None


def _require_finite(arrays: Any, problem: str) -> None:
    if not all(np.isfinite(x).all() for x in arrays):
        raise FloatingPointError(f"{problem}. K-FAC has left the model as it was")
