"""All that training changes in a model. The rest of an ``Engine`` can be made again from the network."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from uuid import uuid4
from weakref import ref

from ...ops.random import SAMPLE
from .store import WeightStore


class OptimizerStates:
    """What each optimizer remembers about one model, under the optimizer's ``identity``.

    A copy or a pickle of an optimizer has the same identity, so it carries on where the original was. State
    is dropped when its optimizer has gone and a new one arrives.
    """

    def __init__(self) -> None:
        #: An optimizer's own kind of state, or its arrays if it has not been used since the model was copied.
        self.known: dict[str, Any] = {}
        self._users: dict[str, ref[Any]] = {}

    def get(self, optimizer: Any) -> Any:
        if optimizer.identity in self._users:
            self._users[optimizer.identity] = ref(optimizer)  # which may be a copy that outlives the original
        return self.known.get(optimizer.identity)

    def set(self, optimizer: Any, state: Any) -> None:
        self._users[vars(optimizer).setdefault("identity", uuid4().hex)] = ref(optimizer)
        for identity in [identity for identity, user in self._users.items() if user() is None]:
            del self.known[identity], self._users[identity]
        self.known[optimizer.identity] = state

    def arrays(self, weights: Any) -> dict[str, Mapping[str, Any]]:
        """``known``, for another model."""
        return {key: x if isinstance(x, Mapping) else x.to_arrays(weights) for key, x in self.known.items()}


@dataclass(eq=False)
class TrainingState:
    store: WeightStore
    seed: int
    step_count: int = 0
    epoch_count: int = 0
    frozen: frozenset[str] = frozenset()
    optimizers: OptimizerStates = field(default_factory=OptimizerStates)
    #: A step count, and how many samples inference has drawn random numbers for since that step.
    drawn: tuple[int, int] = (0, 0)
    #: Held while the weights or the arena are in use, so that threads can share a model.
    lock: Any = field(default_factory=threading.RLock)

    @property
    def counter(self) -> tuple[int, int]:
        """What random masks are drawn from."""
        return self.seed, self.step_count

    def inference_counter(self, samples: int) -> tuple[int, int]:
        """The counter for so many more samples. Training never sees them, and each step starts afresh."""
        step, before = self.drawn if self.drawn[0] == self.step_count else (self.step_count, 0)
        self.drawn = step, (before + samples) % (2**63 // SAMPLE)
        return self.seed, step + before * SAMPLE
