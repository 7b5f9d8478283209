"""Turning a failure into something to fix: hints, the smallest failing shapes, and code that repeats it."""

import contextlib
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from ..ops import Array, Op
from . import hints
from .differences import typical
from .expected import widen
from .functions import Functions
from .report import Check, Report

#: How many smaller inputs to try, and how many entries a reproducer spells out.
ATTEMPTS, LITERAL = 150, 600


def add_hints(
    report: Report,
    names: Sequence[str],
    inputs: Sequence[Any],
    dy: Array | None,
    truth: Callable[[list[Any]], Array],
    results: Callable[[list[Any]], dict[str, Array]],
) -> None:
    """``truth`` gives the right first output for some inputs, and ``results`` all that the suspect gives."""
    for check in report.failures:
        if check.got is None:
            continue
        lost = ""
        if dy is not None and check.name[1:] in names and check.index is not None:
            terms = dy * _derivatives(truth, inputs, names.index(check.name[1:]), check.index)
            lost = hints.lost_terms(float(check.got[check.index]), terms)
        misread = hints.misread_input(check, names, inputs, lambda own: results(own)[check.name])  # noqa: B023
        check.hint = misread or lost or check.hint or hints.pattern(check)


def _derivatives(
    function: Callable[[list[Any]], Array], inputs: Sequence[Any], position: int, index: tuple[int, ...]
) -> Array:
    h, sides = 1e-6 * typical(inputs[position]), []
    for step in h, -h:
        moved = list(map(widen, inputs))
        moved[position][index] += step
        sides.append(function(moved))
    return (sides[0] - sides[1]) / (2 * h)


def shrink(inputs: Sequence[Any], failure: Check, run: Callable[[list[Any]], Report]) -> list[Any]:
    """Crop the inputs for as long as the same tensor fails in the same way."""

    def still_fails(candidate: list[Any]) -> bool:
        with contextlib.suppress(Exception):  # most crops give shapes that do not fit together
            return any(_kind(check) == _kind(failure) for check in run(candidate).failures)
        return False

    current, budget = list(inputs), iter(range(ATTEMPTS))
    while smaller := next((c for c, _ in zip(_crops(current), budget) if still_fails(c)), None):
        current = smaller
    return current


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


def describe_inputs(
    report: Report, names: Sequence[str], inputs: Sequence[Any], call: str, *code: Any
) -> None:
    """Record the smallest failing inputs, and a program that runs ``call`` on them. It may mention ``code``."""
    report.inputs = {name: x for name, x in zip(names, inputs) if x is not None}
    lines = ["import numpy as np", "import lbref as lb", *dict.fromkeys(_imports(code)), ""]
    literal = sum(x.size for x in report.inputs.values()) <= LITERAL
    if not literal:
        lines += ['saved = np.load("failure.npz")  # written by report.save("failure.npz")']
    lines += ["inputs = ["]
    for name, x in zip(names, inputs):
        lines += [f"    {x if x is None else _literal(x) if literal else f'saved[{name!r}]'},  # {name}"]
    report.reproducer = "\n".join([*lines, "]", f"report = lb.{call}", "print(report)"])


def _literal(x: Array) -> str:
    values = ", ".join(str(v) if np.isfinite(v) else f'float("{v}")' for v in x.flat)
    return f'np.array([{values}], "{x.dtype}").reshape({x.shape})'


def spelled(code: Any) -> str:
    """An expression for an op or a user's functions, good wherever their names are in scope."""
    if isinstance(code, Functions):
        arguments = ", ".join(spelled(part) for part in (code.forward, code.backward))
        convert = code.asarray and f"{code.asarray.__module__.partition('.')[0]}.{spelled(code.asarray)}"
        return f"lb.verify.Functions({arguments}, {convert})"
    if isinstance(code, tuple | list):
        return f"({', '.join(map(spelled, code))},)"
    if hasattr(code, "__name__") or code is None:
        return getattr(code, "__name__", "None")
    fields = repr(code).partition("(")[2] if hasattr(code, "__dataclass_fields__") else ")"
    return f"{type(code).__name__}({fields}"


def _imports(code: Any) -> Iterator[str]:
    """Whatever was defined in a module is imported. What a notebook defined is in scope there already."""
    if isinstance(code, tuple | list):
        for part in code:
            yield from _imports(part)
    elif isinstance(code, Functions):
        yield from _imports([code.forward, code.backward])
    elif callable(code) or hasattr(code, "forward") or isinstance(code, Op):
        named = code if hasattr(code, "__name__") else type(code)
        module = named.__module__
        if module != "__main__" and getattr(sys.modules.get(module), named.__name__, None) is named:
            yield f"from {module} import {named.__name__}"
        if isinstance(code, Op):
            yield from _imports(list(vars(code).values()))
