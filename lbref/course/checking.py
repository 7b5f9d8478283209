"""Exercises that check themselves. A judge tries a student's answer on inputs that are drawn afresh."""

import difflib
import secrets
import traceback
import tracemalloc
from collections.abc import Callable
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from ..verify import Check, Report

Rng = np.random.Generator
#: It takes the answer and a generator, and raises ``Wrong`` or returns. What it returns is shown.
Judge = Callable[[Any, Rng], str | None]

PASSED, WRONG, BLANK = "passed", "not yet", "not attempted"
STYLES = {
    PASSED: "background:#d8f0df;color:#14532d",
    WRONG: "background:#fbdcd9;color:#7f1d1d",
    BLANK: "background:#e7e7e7;color:#333",
}


@dataclass(frozen=True)
class Exercise:
    judge: Judge
    hints: tuple[str, ...]
    trials: int


EXERCISES: dict[str, Exercise] = {}


def exercise(*hints: str, trials: int = 8) -> Callable[[Judge], Judge]:
    """List a judge under its own name, which is the name of the function or class that students write."""

    def register(judge: Judge) -> Judge:
        known = EXERCISES.get(judge.__name__)
        if known and known.judge.__module__ != judge.__module__:  # a cell may be run again
            raise ValueError(f"there are two exercises called {judge.__name__}")
        EXERCISES[judge.__name__] = Exercise(judge, hints, trials)
        return judge

    return register


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if the answer passed. Jupyter shows the hints folded, each inside the one before."""

    name: str
    status: str
    message: str
    hints: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.status == PASSED

    def __repr__(self) -> str:
        return f"{self.name}: {self.status}\n{self.message}".strip()

    def _repr_html_(self) -> str:
        badge = f'<span style="padding:2px 8px;{STYLES[self.status]}">{self.status}</span>'
        message = f'<pre style="white-space:pre-wrap">{escape(self.message)}</pre>' if self.message else ""
        hints = ""
        for number, hint in reversed(list(enumerate(self.hints, 1))):
            hints = f"<details><summary>Hint {number}</summary><p>{escape(hint)}</p>{hints}</details>"
        heading = f"<p><code>{escape(self.name)}</code> {badge}</p>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{heading}{message}{hints}</div>'


def check(answer: Any, seed: int | None = None) -> Verdict:
    """Judge a function or class by the exercise of the same name. ``seed`` repeats an earlier check.

    A wrong or missing answer raises nothing, so the rest of the notebook still runs.
    """
    name = getattr(answer, "__name__", repr(answer))
    if name not in EXERCISES:
        nearest = "".join(f" Is it {match}?" for match in difflib.get_close_matches(name, EXERCISES, 1))
        raise ValueError(
            f"no exercise is called {name}: pass the function itself, under its given name.{nearest}"
        )
    task, seed = EXERCISES[name], secrets.randbelow(10**6) if seed is None else seed
    rng = np.random.default_rng(seed)
    try:
        remarks = [task.judge(answer, rng) for _ in range(task.trials)]
    except Exception as error:
        if _is_blank(error):
            return Verdict(name, BLANK, "", task.hints)
        again = f"For the same inputs again: course.check({name}, seed={seed})"
        return Verdict(name, WRONG, f"{_explain(error)}\n{again}", task.hints)
    return Verdict(name, PASSED, remarks[-1] or "")


def _is_blank(error: BaseException | None) -> bool:
    """A rank's error arrives as the cause of another."""
    return error is not None and (type(error) is NotImplementedError or _is_blank(error.__cause__))


def _explain(error: Exception) -> str:
    if isinstance(error, Wrong):
        return str(error)
    libraries = Path(__file__).parents[1], Path(np.__file__).parent
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, libraries))]
    place = "".join(f"\n  in {frame.name}, line {frame.lineno}: {frame.line}" for frame in own[-1:])
    return f"{type(error).__name__}: {error}{place}"


# What judges are written with


class Wrong(Exception):
    """What is wrong with an answer, in words for its author."""


def expect(condition: Any, message: str) -> None:
    if not condition:
        raise Wrong(message)


def expect_close(what: str, got: Any, expected: Any, tolerance: float = 1e-9) -> None:
    """The same shape, and every entry within ``tolerance`` times the largest that is expected."""
    expect(got is not None, f"{what} is None: is a return missing?")
    got, expected = np.asarray(got), np.asarray(expected)
    expect(got.shape == expected.shape, f"{what} must have shape {expected.shape}, got {got.shape}")
    result = Check.of(what, got, expected, tolerance * np.abs(expected).max(initial=0))
    expect(result.passed, f"{what} is wrong {''.join(result.remarks)}".replace(" at []", ""))


def expect_within(what: str, spent: int, budget: int) -> str:
    """A budget of bytes, messages or memory. Returns a remark for an answer that keeps to it."""
    expect(
        spent <= budget, f"The result is right, but over budget. {what}: {spent:,}, where {budget:,} will do"
    )
    return f"{what}: {spent:,} of {budget:,}"


def expect_pass(report: Report) -> None:
    """Of ``gradcheck`` or ``compare``."""
    problems = [f"{c.name}: {'; '.join([c.verdict, *c.remarks])}" for c in report if not c.passed]
    expect(report.passed, "\n".join(problems))


def normal(rng: Rng, *shapes: tuple[int, ...]) -> list[Any]:
    """Random arrays, read-only so that an answer cannot change what it is judged against."""
    arrays = [rng.normal(size=shape) for shape in shapes]
    for array in arrays:
        array.flags.writeable = False
    return arrays


def sizes(rng: Rng, count: int, least: int = 2, most: int = 6) -> list[int]:
    return rng.integers(least, most + 1, count).tolist()


def with_peak_memory(call: Callable[[], Any]) -> tuple[Any, int]:
    """What ``call`` returns, and the most bytes that it had allocated at once."""
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
