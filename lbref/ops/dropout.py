"""Dropout. Its mask is an input, which another op draws."""

from dataclasses import dataclass

import numpy as np

from .base import Array, Range, Shape, require
from .calls import checked
from .formula import Entrywise, Formula
from .random import Draw


@dataclass(frozen=True)
class Dropout(Formula):
    """y = x / keep_prob where the mask is set, and 0 elsewhere, so that the expected value is x."""

    keep_prob: float

    integer_inputs = ("mask",)

    def value(self, x: Array, mask: Array) -> Array:
        return np.where(mask, x / self.keep_prob, 0)

    def gradients(self, dy: Array, mask: Array) -> tuple[Array, None]:
        return np.where(mask, dy / self.keep_prob, 0), None

    def output_shapes(self, *shapes: Shape) -> tuple[Shape]:
        require(0 < self.keep_prob <= 1, f"keep_prob must be above 0 and at most 1, got {self.keep_prob}")
        return Entrywise.output_shapes(self, *shapes)


@dataclass(frozen=True)
class DropoutMask(Draw):
    """True with probability ``keep_prob``."""

    keep_prob: float
    stream: int
    shape: Shape
    box: tuple[Range, ...] | None = None

    @checked
    def forward(self, counter: Array) -> tuple[Array, None]:
        return self.bits(counter) < self.threshold, None

    @property
    def threshold(self) -> int:
        """An entry is kept if its 32 random bits fall below this."""
        return round(self.keep_prob * 2**32)

    def output_dtypes(self, *dtypes: np.dtype) -> np.dtype:
        return np.dtype(bool)
