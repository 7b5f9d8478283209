"""Turning a failure into something to fix: hints, and the smallest failing shapes."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from ...ops import Array, Shape
from ..gradients.differences import typical
from ..kernels.expected import is_real, widen
from . import calculus, hints
from .checks import Check, Report

#: How many smaller inputs to try.
ATTEMPTS = 150
#: How many failures to look into. Each takes some dozens of runs.
MAX_HINTS = 8


@dataclass
class Suspect:
    """Code that has failed on ``inputs``, and the ways to experiment with it."""

    names: Sequence[str]
    inputs: list[Any]
    #: The gradient of the first output.
    dy: Any
    #: The right first output for some inputs.
    truth: Callable[[list[Any]], Array]
    #: All that the code gives for some inputs and, if there is a second argument, that dy.
    results: Callable[..., dict[str, Array]]
    #: The whole check again, on other inputs.
    run: Callable[[list[Any]], Report]

    def add_hints(self, report: Report, eps: float = 0.0) -> None:
        """``eps`` is the size of the code's roundings."""
        tolerance = max(hints.TIGHT, 4 * eps)
        terms = calculus.counts(x.shape for x in self.inputs if x is not None)
        forward_is_right = all(check.name[1:] in self.names or check.way for check in report.failures)
        for check in report.failures[:MAX_HINTS]:
            if check.index is None:
                continue
            is_gradient = self.dy is not None and check.name[1:] in self.names
            if check.got is not None:
                rerun = partial(self._result, check.name)
                misread = hints.misread_input(check, self.names, self.inputs, rerun, tolerance)
                lost = self._lost_terms(check) if is_gradient and tolerance == hints.TIGHT else ""
                check.hint = misread or lost or check.hint or hints.pattern(check, terms, tolerance)
            if is_gradient and forward_is_right and not check.hint:
                with contextlib.suppress(
                    Exception
                ):  # code that is known to be wrong owes nothing on other inputs
                    check.hint = self._derivation(check, tolerance) or self._misplaced_factor(check)

    def _result(self, name: str, inputs: list[Any]) -> Array:
        return self.results(inputs)[name]

    def _lost_terms(self, check: Any) -> str:
        return hints.lost_terms(
            float(check.got[check.index]), self.dy * self._slopes(check.name[1:], check.index)
        )

    def _slopes(self, name: str, index: Shape) -> Array:
        """The derivative of the first output by one entry of an input."""
        position = self.names.index(name)
        h, sides = 1e-6 * typical(self.inputs[position]), []
        for step in h, -h:
            moved = list(map(widen, self.inputs))
            moved[position][index] += step
            sides.append(np.array(self.truth(moved), np.float64))
        return (sides[0] - sides[1]) / (2 * h)

    def _derivation(self, check: Any, tolerance: float) -> str:
        name, index, y = check.name[1:], check.index, np.array(self.truth(self.inputs))
        x = self.inputs[self.names.index(name)]
        if x.shape != y.shape or self.dy is None:
            return ""
        one = np.zeros(y.shape)
        one[index] = 1
        values = {
            key: float(np.broadcast_to(factor, y.shape)[index]) for key, factor in self._factors(name).items()
        }
        claimed = self.results(self.inputs, one)[check.name]
        hint = calculus.across_entries(
            name, x, index, lambda j: self._slopes(name, j)[index], claimed, values, tolerance
        )
        if hint or check.got is None:
            return hint
        return calculus.held_constant(
            check.got, check.expected, x, y, self.dy, name, partial(hints.close, tolerance=tolerance)
        )

    def _factors(self, but: str) -> dict[str, Array]:
        """The other inputs that could multiply the first output entry by entry."""
        shape = np.shape(self.dy)
        return {
            name: x
            for name, x in zip(self.names[1:], self.inputs[1:])
            if name != but
            and is_real(x)
            and x.ndim <= len(shape)
            and all(n in (1, m) for n, m in zip(x.shape[::-1], shape[::-1]))
        }

    def _misplaced_factor(self, check: Check) -> str:
        for name, x in list(self._factors(check.name[1:]).items())[:MAX_HINTS]:
            if x.size < np.size(self.dy):
                again = self.run([np.ones_like(x) if own is x else own for own in self.inputs])[check.name]
                if again.passed and not again.note:
                    return f"forgotten factor of {name}, or a misplaced one: it is right if {name} is 1"
        return ""

    def shrink(self, failure: Check, fixed: Collection[str] = ()) -> list[Any]:
        """Crop the inputs, but for those ``fixed``, for as long as the same tensor fails in the same way."""

        def whole(cropped: list[Any]) -> list[Any]:
            return [x if name in fixed else own for name, x, own in zip(self.names, self.inputs, cropped)]

        def still_fails(cropped: list[Any]) -> bool:
            with contextlib.suppress(Exception):  # most crops give shapes that do not fit together
                return any(_kind(check) == _kind(failure) for check in self.run(whole(cropped)).failures)
            return False

        current, budget = (
            [None if name in fixed else x for name, x in zip(self.names, self.inputs)],
            iter(range(ATTEMPTS)),
        )
        while smaller := next((c for c, _ in zip(_crops(current), budget) if still_fails(c)), None):
            current = smaller
        return whole(current)


def _kind(check: Check) -> tuple[str, str]:
    """A wrong value is one kind of failure. An exception or a wrong shape is known by how its note starts."""
    return check.name, "value" if np.isfinite(check.error) else check.note[:12]


def _crops(inputs: list[Any]) -> Iterator[list[Any]]:
    """Axes that must agree have one size, or a multiple of it as gates do, so those are cropped together."""
    axes = {(i, a): n for i, x in enumerate(inputs) if x is not None for a, n in enumerate(x.shape)}
    for size in sorted({n for n in axes.values() if n > 1}, reverse=True):
        equal = tuple(key for key, n in axes.items() if n == size)
        multiples = tuple(key for key, n in axes.items() if n in (size, 2 * size, 3 * size, 4 * size))
        parts = [part for count in (1, 2) for part in itertools.combinations(equal, count)]
        for new in dict.fromkeys([(size + 1) // 2, size - 1]):
            for group in dict.fromkeys([equal, multiples, *parts]):
                stops = {key: axes[key] // size * new for key in group}
                yield [
                    x if x is None else np.array(x[tuple(slice(stops.get((i, a))) for a in range(x.ndim))])
                    for i, x in enumerate(inputs)
                ]
