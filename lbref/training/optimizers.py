"""The optimizers that have kernels. Their defaults are PyTorch's, and their maths is in ``ops.updates``."""

from collections.abc import Callable
from dataclasses import dataclass

from .. import ops
from ..pytorch_names import explains_keywords
from .base import require_between, require_positive
from .first_order import Entrywise

LearnRate = float | Callable[[int], float]


@explains_keywords
@dataclass(eq=False)
class SGD(Entrywise):
    """Stochastic gradient descent, with PyTorch's form of momentum. See ``ops.SGDUpdate``."""

    learn_rate: LearnRate = 0.01
    momentum: float = 0.0
    nesterov: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("momentum", self.momentum, below=1)

    def op(self) -> ops.Op:
        return ops.SGDUpdate(float(self.momentum), bool(self.nesterov), float(self.weight_decay))

    def moments(self) -> tuple[str, ...]:
        return ("velocity",) if self.momentum else ()

    def largest(self, rate: float, norm: float) -> float:
        return rate * norm


@explains_keywords
@dataclass(eq=False)
class Adam(Entrywise):
    """Adam; with ``adamw_weight_decay``, AdamW. See ``ops.AdamUpdate``."""

    learn_rate: LearnRate = 0.001
    beta1: float = 0.9
    beta2: float = 0.999
    eps: float = 1e-8
    adamw_weight_decay: float = 0.0
    eps_before_correction: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("beta1", self.beta1, below=1)
        require_between("beta2", self.beta2, below=1)
        require_between("adamw_weight_decay", self.adamw_weight_decay)
        _require_eps(self.eps)

    def op(self) -> ops.Op:
        numbers = self.beta1, self.beta2, self.eps, self.weight_decay, self.adamw_weight_decay
        return ops.AdamUpdate(*map(float, numbers), bool(self.eps_before_correction))  # type: ignore[call-arg, arg-type]

    def moments(self) -> tuple[str, ...]:
        return "mean", "square"

    def corrections(self, count: int) -> tuple[float, float]:
        return 1 - self.beta1**count, 1 - self.beta2**count


@explains_keywords
@dataclass(eq=False)
class RMSprop(Entrywise):
    """RMSprop. ``decay_rate`` is PyTorch's ``alpha``. See ``ops.RMSpropUpdate``."""

    learn_rate: LearnRate = 0.01
    decay_rate: float = 0.99
    eps: float = 1e-8
    momentum: float = 0.0
    centered: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("decay_rate", self.decay_rate, below=1)
        require_between("momentum", self.momentum, below=1)
        _require_eps(self.eps)

    def op(self) -> ops.Op:
        numbers = map(float, (self.decay_rate, self.eps, self.momentum, self.weight_decay))
        return ops.RMSpropUpdate(*numbers)

    def moments(self) -> tuple[str, ...]:
        return ("square", "velocity", "mean")[: 3 if self.centered else 2 if self.momentum else 1]


@explains_keywords
@dataclass(eq=False)
class AdaGrad(Entrywise):
    """AdaGrad. See ``ops.AdaGradUpdate``."""

    learn_rate: LearnRate = 0.01
    eps: float = 1e-10
    initial_accumulator_value: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_between("initial_accumulator_value", self.initial_accumulator_value)
        _require_eps(self.eps)

    def op(self) -> ops.Op:
        return ops.AdaGradUpdate(*map(float, (self.eps, self.initial_accumulator_value, self.weight_decay)))

    def moments(self) -> tuple[str, ...]:
        return ("square",)


def _require_eps(eps: float) -> None:
    require_positive("eps", require_between("eps", eps))  # or a zero gradient would make its weight NaN
