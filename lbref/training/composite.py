"""Optimizers made of others: one for each group of weights, one for each objective, several in turn."""

from bisect import bisect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from itertools import accumulate
from typing import Any

from ..backend import Call
from ..layers import LayerTerm
from ..layers.losses import Term, as_terms
from ..ops import Array
from ..ops.base import require, require_count
from ..schedule import Engine, Execution, Request, Schedule, TrainingState
from .base import Optimizer, clip_factor, require_optimizer, require_positive
from .first_order import Entrywise, FirstOrder
from .nonfinite import gradient_norm
from .selection import as_selectors, own_layer, select


class Composite(Optimizer):
    """It has no state but that of its members. One that appears twice has one state."""

    def members(self) -> Sequence[Optimizer]:
        raise NotImplementedError

    def keepers(self) -> tuple[Optimizer, ...]:
        return tuple({id(x): x for member in self.members() for x in member.keepers()}.values())

    def moments(self) -> tuple[str, ...]:
        return max((member.moments() for member in self.members()), key=len, default=())

    def settings(self, state: TrainingState) -> dict[str, Any]:
        members = enumerate(self.members())
        return {f"{name} of member {i}": x for i, each in members for name, x in each.settings(state).items()}

    def state(self, model: Any) -> dict[str, Array]:
        """Each keeper's, under "<its number>/", without the weights that it has not updated."""
        arrays: dict[str, Array] = {}
        for i, keeper in enumerate(self.keepers()):
            own = keeper.state(model)
            idle = {key for key in model.weights if own.get(f"count/{key}") == 0}
            arrays |= {f"{i}/{name}": x for name, x in own.items() if name.partition("/")[2] not in idle}
        return arrays

    def load_state(self, model: Any, state: Mapping[str, Array]) -> None:
        parts: dict[str, dict[str, Array]] = {str(i): {} for i in range(len(self.keepers()))}
        for name, array in state.items():
            number, _, rest = name.partition("/")
            require(number in parts, f"the state of {len(parts)} optimizers has no place for {name!r}")
            parts[number][rest] = array
        for keeper, part in zip(self.keepers(), parts.values()):
            keeper.load_state(model, part)


@dataclass(eq=False)
class Groups(Composite):
    """An optimizer for each group of weights. None freezes a group: it gets no gradient.

    groups: {weights: optimizer}. A weight is in the first group that chooses it: by its key, its layer, the
        layer's name or class, a pattern such as "*.bias", or a tuple of those.
    others: the optimizer of the weights that are in no group.
    clip_norm: a limit on the joint norm of all the groups' gradients. A member's limits its own gradients.
    """

    groups: Mapping[Any, FirstOrder | None]
    others: FirstOrder | None
    _: KW_ONLY
    clip_norm: float | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.groups, Mapping):
            raise TypeError(f'groups must be a dict such as {{"*.bias": lb.SGD(0.1)}}, got {self.groups!r}')
        self.groups = dict(self.groups)
        list(map(as_selectors, self.groups))
        for member in self.members():
            if not isinstance(member, FirstOrder):
                hint = "KFAC, Minimize and Alternate go around Groups"
                raise TypeError(
                    f"a group takes None or an optimizer such as lb.SGD(), got {member!r}. {hint}"
                )
        if self.clip_norm is not None:
            require_positive("clip_norm", self.clip_norm)

    def members(self) -> list[FirstOrder]:
        return list({id(x): x for x in (*self.groups.values(), self.others) if x is not None}.values())

    def assignment(self, engine: Engine) -> dict[str, FirstOrder | None]:
        """Each weight's optimizer."""
        owners: dict[str, Any] = dict.fromkeys(engine.network.weights, self.others)
        for selectors, member in reversed(list(self.groups.items())):
            owners |= dict.fromkeys(select(engine.network, as_selectors(selectors)), member)
        return owners

    def shares(self, engine: Engine, keys: Sequence[str]) -> Iterator[tuple[FirstOrder, tuple[str, ...]]]:
        owners = self.assignment(engine)
        return ((member, tuple([key for key in keys if owners[key] is member])) for member in self.members())

    def amend(self, engine: Engine, request: Request) -> Request:
        held = [key for key, member in self.assignment(engine).items() if member is None]
        return request._replace(frozen=request.frozen.union(held))

    def prepare(
        self, engine: Engine, keys: tuple[str, ...], norm: float, execution: Execution | None
    ) -> Call:
        scale, moves = clip_factor(self.clip_norm, norm), []
        for member, own in self.shares(engine, keys):
            # A member that does not clip needs only a bound on its gradients' norm.
            own_norm = gradient_norm(engine, own) if member.clip_norm else norm
            moves.append(member.prepare(engine, own, own_norm, execution, scale))
        return lambda: [move() for move in moves]

    def reach(self, engine: Engine, key: str) -> float:
        member = self.assignment(engine)[key]
        return member.reach(engine, key) if member else 0.0

    def extend(self, engine: Engine, schedule: Schedule) -> Schedule:
        for member, own in self.shares(engine, schedule.trainable):
            schedule = member.extend(engine, schedule, own) if isinstance(member, Entrywise) else schedule
        return schedule

    def settings(self, state: TrainingState) -> dict[str, Any]:
        numbers = {id(member): i for i, member in enumerate(self.members())}
        groups = [
            (selectors, numbers.get(id(x))) for selectors, x in (*self.groups.items(), ("", self.others))
        ]
        return super().settings(state) | {"groups": groups, "clip_norm": float(self.clip_norm or 0)}


class Delegate(Composite):
    """Each of its steps is taken by one member."""

    def next(self, state: TrainingState) -> Optimizer:
        return self.members()[0]

    def amend(self, engine: Engine, request: Request) -> Request:
        return self.next(engine.state).amend(engine, request)

    def prepare(
        self, engine: Engine, keys: tuple[str, ...], norm: float, execution: Execution | None
    ) -> Call:
        return self.next(engine.state).prepare(engine, keys, norm, execution)

    def extend(self, engine: Engine, schedule: Schedule) -> Schedule:
        return self.next(engine.state).extend(engine, schedule)

    def settings(self, state: TrainingState) -> dict[str, Any]:
        return self.next(state).settings(state)


@dataclass(eq=False)
class Minimize(Delegate):
    """One objective of several: ``optimizer`` moves ``weights`` so as to lower ``loss``.

    A step runs only the layers that this loss depends on, and computes only these weights' gradients.

    loss: as for ``Model``, or a layer's name. Its layers must be in the model. None is the model's own loss.
    weights: chosen as for ``Groups``. None is all of them.
    """

    loss: Any
    optimizer: Optimizer
    weights: Any = None

    def __post_init__(self) -> None:
        require(len(require_optimizer(self.optimizer).turns()) == 1, "Alternate goes around Minimize")
        if not isinstance(self.loss, str | None):
            self.loss = tuple(map(_hashable, as_terms(self.loss)))
            require(self.loss, "the loss has no terms")
        self.weights = None if self.weights is None else as_selectors(self.weights)

    def members(self) -> list[Optimizer]:
        return [self.optimizer]

    def amend(self, engine: Engine, request: Request) -> Request:
        network = engine.network
        if self.loss is not None:
            terms = as_terms(network.layer(self.loss) if isinstance(self.loss, str) else self.loss)
            own = [
                x if not isinstance(x, LayerTerm) else LayerTerm(own_layer(network, x.layer), x.scale)
                for x in terms
            ]
            request = request._replace(terms=tuple(own))
        if self.weights is not None:
            held = network.weights.keys() - select(network, as_selectors(self.weights))
            request = request._replace(frozen=request.frozen | held)
        return super().amend(engine, request)


@dataclass(eq=False)
class Alternate(Delegate):
    """Optimizers that take turns, each for its number of ``steps``, by default 1.

    Whose turn it is follows from the model's step count. Iterating gives the optimizers.
    """

    optimizers: Sequence[Optimizer]
    steps: Sequence[int] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.optimizers, list | tuple):
            raise TypeError(f"Alternate takes a list of optimizers, got {self.optimizers!r}")
        self.optimizers = tuple(map(require_optimizer, self.optimizers))
        require(self.optimizers, "Alternate needs at least one optimizer")
        require(not any(isinstance(x, Alternate) for x in self), "Alternates do not nest: list all the turns")
        steps = [1] * len(self.optimizers) if self.steps is None else self.steps
        self.steps = tuple(require_count("steps", count) for count in steps)
        require(
            len(self.steps) == len(self.optimizers), f"steps needs a count for each optimizer, got {steps}"
        )

    def __iter__(self) -> Iterator[Optimizer]:
        return iter(self.optimizers)

    def members(self) -> Sequence[Optimizer]:
        return self.optimizers

    def turns(self) -> tuple[Optimizer, ...]:
        return tuple(self.optimizers)

    def next(self, state: TrainingState) -> Optimizer:
        ends = list(accumulate(self.steps or ()))
        return self.optimizers[bisect(ends, state.step_count % ends[-1])]


def _hashable(term: Term) -> Term:
    """Terms are part of the key under which a schedule is kept."""
    if isinstance(term, LayerTerm) or term.weights is None:
        return term
    return replace(term, weights=tuple(term.weights))
