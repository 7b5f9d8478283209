"""Dropout, with masks that depend on an entry's place in the whole batch and not on who computes it."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from .axes import Signature, letters
from .base import Array, Range, Shape, require, require_shape
from .calls import CheckedOp, checked
from .formula import Entrywise


@dataclass(frozen=True)
class Dropout(Entrywise):
    """y = x / keep_prob where the mask is set, and 0 elsewhere, so that the expected value is x."""

    keep_prob: float

    backward_needs = ("mask",)
    integer_inputs = ("mask",)

    @checked
    def forward(self, x: Array, mask: Array) -> tuple[Array, Array]:
        return np.where(mask, x / self.keep_prob, 0), mask

    def backward(self, mask: Array, dy: Array) -> tuple[Array, None]:
        return np.where(mask, dy / self.keep_prob, 0), None

    def output_shapes(self, *shapes: Shape) -> tuple[Shape]:
        require(0 < self.keep_prob <= 1, f"keep_prob must be above 0 and at most 1, got {self.keep_prob}")
        return super().output_shapes(*shapes)


def scramble(z: Array) -> Array:
    """The SplitMix64 finaliser: neighbouring uint64 values come out looking unrelated."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@dataclass(frozen=True)
class DropoutMask(CheckedOp):
    """A random mask that is a pure function of (seed, step), a layer's ``stream`` and each entry's position.

    counter: (2,), the seed and the step count.  mask: the part ``box`` of a tensor of ``shape``,
    as (start, stop) along each axis; by default all of it.
    """

    keep_prob: float
    stream: int
    shape: Shape
    box: tuple[tuple[int, int], ...] | None = None

    differentiable = False
    integer_inputs = ("counter",)

    @checked
    def forward(self, counter: Array) -> tuple[Array, None]:
        seed, step = counter.astype(np.uint64).reshape(2, 1)
        key = scramble(scramble(scramble(seed) + step) + np.uint64(self.stream))
        position = np.zeros((), np.uint64, like=counter)
        for axis, (start, stop) in enumerate(self.ranges):
            along = np.arange(start, stop, dtype=np.uint64, like=counter)
            position = position[..., None] + along * np.uint64(prod(self.shape[axis + 1 :]))
        bits = scramble(key + position * np.uint64(0x9E3779B97F4A7C15)) >> np.uint64(32)
        return bits < self.threshold, None

    @property
    def ranges(self) -> tuple[tuple[int, int], ...]:
        return self.box or tuple((0, size) for size in self.shape)

    @property
    def threshold(self) -> int:
        """An entry is kept if its 32 random bits fall below this."""
        return round(self.keep_prob * 2**32)

    def declare_axes(self, *shapes: Any) -> Signature:
        return Signature(f"S -> {letters(len(self.shape))}", whole="S")

    def on_part(self, ranges: dict[str, Range]) -> "DropoutMask":
        box = zip(letters(len(self.shape)), self.ranges)
        own = [(start, ranges.get(letter, (0, stop - start))) for letter, (start, stop) in box]
        return replace(self, box=tuple((start + first, start + last) for start, (first, last) in own))

    def output_shapes(self, counter: Shape) -> tuple[Shape]:
        require_shape("counter", counter, (2,))
        return (tuple(stop - start for start, stop in self.ranges),)

    def output_dtypes(self, *dtypes: np.dtype) -> np.dtype:
        return np.dtype(bool)
