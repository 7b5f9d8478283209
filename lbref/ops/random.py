"""Random numbers that depend on an entry's place in the whole batch, and not on who computes it."""

from dataclasses import dataclass, replace
from math import prod
from typing import Any, Self

import numpy as np

from .axes import Signature, letters
from .base import Array, Range, Shape, require_shape
from .calls import CheckedOp, checked

#: SplitMix64 steps by this from one position to the next.
GOLDEN = 0x9E3779B97F4A7C15
#: The counter's second entry is the step count, plus this for each sample that inference has drawn for since.
SAMPLE = 2**32


def scramble(z: Array) -> Array:
    """The SplitMix64 finaliser: neighbouring uint64 values come out looking unrelated."""
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


def first_state(seed: Any, progress: Any, stream: Any) -> Any:
    """The generator's state at position 0. All are uint64."""
    step = progress % np.uint64(SAMPLE)
    return scramble(scramble(scramble(seed) + step) + stream) + (progress - step) * np.uint64(GOLDEN)


class Draw(CheckedOp):
    """A pure function of a counter, a layer's ``stream`` and each entry's position.

    counter: (2,), the seed and the step count.  y: the part ``box`` of a tensor of ``shape``,
    as (start, stop) along each axis; by default all of it.
    """

    stream: int
    shape: Shape
    box: tuple[Range, ...] | None

    differentiable = False
    integer_inputs = ("counter",)

    def bits(self, counter: Array) -> Array:
        """32 random bits for each entry."""
        position = np.zeros((), np.uint64, like=counter)
        for (start, stop), stride in zip(self.ranges, self.strides):
            along = np.arange(start, stop, dtype=np.uint64, like=counter)
            position = position[..., None] + along * np.uint64(stride)
        seed, progress = counter.astype(np.uint64).reshape(2, 1)
        state = first_state(seed, progress, np.uint64(self.stream)) + position * np.uint64(GOLDEN)
        return scramble(state) >> np.uint64(32)

    @property
    def ranges(self) -> tuple[Range, ...]:
        return self.box or tuple((0, size) for size in self.shape)

    @property
    def strides(self) -> Shape:
        """How far a step along each axis moves the position."""
        return tuple(prod(self.shape[axis + 1 :]) for axis in range(len(self.shape)))

    def declare_axes(self, *shapes: Any) -> Signature:
        return Signature(f"S -> {letters(len(self.shape))}", whole="S")

    def on_part(self, ranges: dict[str, Range]) -> Self:
        box = zip(letters(len(self.shape)), self.ranges)
        own = [(start, ranges.get(letter, (0, stop - start))) for letter, (start, stop) in box]
        return replace(self, box=tuple((start + a, start + b) for start, (a, b) in own))  # type: ignore[type-var]

    def output_shapes(self, counter: Shape) -> tuple[Shape]:
        require_shape("counter", counter, (2,))
        return (tuple(stop - start for start, stop in self.ranges),)


@dataclass(frozen=True)
class RandomUniform(Draw):
    """Uniform between 0 and 1: the midpoint of one of 2^23 equal intervals, which float32 holds exactly."""

    stream: int
    shape: Shape
    dtype: str = "float64"
    box: tuple[Range, ...] | None = None

    @checked
    def forward(self, counter: Array) -> tuple[Array, None]:
        return ((self.bits(counter) >> np.uint64(9)).astype(self.dtype) + 0.5) / 2**23, None

    @property
    def strides(self) -> Shape:
        """Samples are a fixed distance apart, so their numbers do not depend on how they are batched."""
        return (SAMPLE, *super().strides[1:])

    def output_dtypes(self, *dtypes: np.dtype) -> np.dtype:
        return np.dtype(self.dtype)
