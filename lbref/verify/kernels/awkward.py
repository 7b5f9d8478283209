"""The sizes at which kernels go wrong, made from the inputs that the user gave."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ...ops import Array
from ...ops.base import require

#: One entry, less than a vector, and just past the usual vectors and blocks.
SIZES = 1, 2, 7, 17, 33, 65, 129


class Varying:
    """Which axes may vary, in einsum style: "nv, n:v", or {"logits": "nv", "labels": "n:v"}.

    Axes with the same letter keep the same size. "_" is an axis that stays as it is, and "..." any number of
    them. After a colon comes the axis that a tensor's integers point into.
    """

    def __init__(self, vary: str | Mapping[str, str], inputs: dict[str, Any], weights: Sequence[str]) -> None:
        self.inputs = inputs
        given = [name for name, x in inputs.items() if x is not None and name not in weights]
        if isinstance(vary, str):
            count = vary.count(",") + 1
            require(count == len(given), f"vary needs a term for each of {given}, got {count}: {vary!r}")
            vary = dict(zip(given, vary.split(",")))
        require(set(vary) <= set(given), f"vary must name some of {given}, got {list(vary)}")
        self.axes: dict[str, str] = {}
        self.points_into: dict[str, str] = {}
        self.sizes: dict[str, int] = {}
        for name, term in vary.items():
            self._read(name, term.replace(" ", ""))
        require(self.sizes, "vary has no letter, so no axis would vary")
        for name, letter in self.points_into.items():
            require(letter in self.sizes, f"vary: {name} points into {letter!r}, which is no axis")

    def _read(self, name: str, term: str) -> None:
        shape = self.inputs[name].shape
        axes, _, target = term.partition(":")
        axes = axes.replace("...", "_" * (len(shape) - len(axes) + 3), 1)
        fits = re.fullmatch(r"[A-Za-z_]*", axes) and len(axes) == len(shape)
        require(fits, f"vary: {name} has shape {shape}, and needs a letter or _ for each axis, got {term!r}")
        self.axes[name] = axes
        self.points_into |= {name: target} if target else {}
        for letter, size in zip(axes, shape):
            require(size, f"vary: {name} is empty, so it has no values to repeat")
            if letter != "_" and self.sizes.setdefault(letter, size) != size:
                raise ValueError(f"vary: {letter!r} is {self.sizes[letter]} before {name}, and {size} in it")

    def __iter__(self) -> Iterator[tuple[str, list[int]]]:
        for letter, size in self.sizes.items():
            yield letter, sorted({*SIZES, size - 1, size + 1} - {0, size})

    def resized(
        self, letter: str, size: int, variables: Sequence[str], rng: np.random.Generator
    ) -> list[Any]:
        """The inputs, cropped or repeated. So a mask stays a mask, and what was positive stays so."""
        return [
            self._resized(name, x, letter, size, name in variables, rng) if name in self.axes else x
            for name, x in self.inputs.items()
        ]

    def _resized(
        self, name: str, x: Array, letter: str, size: int, free: bool, rng: np.random.Generator
    ) -> Array:
        for axis in [axis for axis, own in enumerate(self.axes[name]) if own == letter]:
            old, x = x.shape[axis], x.take(np.arange(size), axis, mode="wrap")
            if free:  # exact repeats would make ties, and hide an index that is off by a period
                repeats = np.moveaxis(x, axis, 0)[old:]
                repeats *= rng.uniform(0.5, 1, repeats.shape)
        if self.points_into.get(name) == letter:
            inside = (x >= 0) & (x < self.sizes[letter])  # the others are markers, such as an ignore_index
            x = np.where(inside, x.astype(int) * size // self.sizes[letter], x).astype(x.dtype)
            x.flat[np.flatnonzero(inside)[-1:]] = min(size - 1, np.iinfo(x.dtype).max)
        return x
