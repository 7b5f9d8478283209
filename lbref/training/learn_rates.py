"""Learn rates that change. Any function of the optimizer's step count, from 0, will do as well."""

import math
from dataclasses import dataclass

from ..ops.base import require_count


@dataclass(frozen=True)
class StepDecay:
    """``learn_rate``, multiplied by ``factor`` after every ``every`` steps."""

    learn_rate: float
    every: int
    factor: float = 0.1

    def __post_init__(self) -> None:
        require_count("every", self.every)

    def __call__(self, step: int) -> float:
        return self.learn_rate * self.factor ** (step // self.every)


@dataclass(frozen=True)
class CosineDecay:
    """A rise to ``learn_rate`` over ``warmup`` steps, then half a cosine to ``final`` at ``steps``."""

    learn_rate: float
    steps: int
    warmup: int = 0
    final: float = 0.0

    def __post_init__(self) -> None:
        require_count("steps", self.steps, least=require_count("warmup", self.warmup, least=0) + 1)

    def __call__(self, step: int) -> float:
        if step < self.warmup:
            return self.learn_rate * (step + 1) / self.warmup
        progress = min((step - self.warmup) / (self.steps - self.warmup), 1)
        return self.final + (self.learn_rate - self.final) * (1 + math.cos(math.pi * progress)) / 2
