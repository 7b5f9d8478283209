"""Exercises that check themselves. A judge tries a student's answer on inputs that are drawn afresh."""

import difflib
import functools
import inspect
import mmap
import reprlib
import secrets
import traceback
import tracemalloc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from html import escape
from pathlib import Path
from typing import Any

import numpy as np

from ..verify import Check, Report
from ..verify.report.hints import pattern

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
    writes: bool


EXERCISES: dict[str, Exercise] = {}


def exercise(*hints: str, trials: int = 8, writes: bool = False) -> Callable[[Judge], Judge]:
    """List a judge under its own name, which is the name of the function or class that students write.

    A function is given copies of the judge's arrays, unless its task is to change them: ``writes``.
    """

    def register(judge: Judge) -> Judge:
        known = EXERCISES.get(judge.__name__)
        if known and known.judge.__module__ != judge.__module__:  # a cell may be run again
            raise ValueError(f"there are two exercises called {judge.__name__}")
        EXERCISES[judge.__name__] = Exercise(judge, hints, trials, writes)
        return judge

    return register


@dataclass(frozen=True, repr=False)
class Verdict:
    """True if the answer passed. Jupyter shows the hints folded, each inside the one before."""

    name: str
    status: str
    message: str
    hints: tuple[str, ...] = ()
    #: What the checker found, with its error maps.
    report: Report | None = None
    #: What ended the check. Raise it to see a traceback.
    error: Exception | None = None

    def __bool__(self) -> bool:
        return self.status == PASSED

    def __repr__(self) -> str:
        return f"{self.name}: {self.status}\n{self.message}".strip()

    def _repr_html_(self) -> str:
        badge = f'<span style="padding:2px 8px;{STYLES[self.status]}">{self.status}</span>'
        # Plain text takes the theme's colour, which a <code> element does not in the book.
        parts = [f'<p><b style="font-family:monospace">{escape(self.name)}</b> {badge}</p>']
        if self.message:
            parts += [f'<p style="white-space:pre-wrap">{escape(self.message)}</p>']
        if self.report is not None:
            parts += [self.report._repr_html_()]
        hints = ""
        for number, hint in reversed(list(enumerate(self.hints, 1))):
            hints = f"<details><summary>Hint {number}</summary><p>{escape(hint)}</p>{hints}</details>"
        return f'<div class="tex2jax_ignore mathjax_ignore">{"".join(parts)}{hints}</div>'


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
    rng, attempt = np.random.default_rng(seed), _Attempt(answer, copies=not task.writes)
    try:
        remarks = [task.judge(attempt.watched, rng) for _ in range(task.trials)]
    except Exception as error:
        if _is_blank(error):
            return Verdict(name, BLANK, "", task.hints, error=error)
        message = f"{attempt.explain(error)}\nFor the same inputs again: course.check({name}, seed={seed})"
        report = error.report if isinstance(error, Wrong) else None
        return Verdict(name, WRONG, message, task.hints, report, error)
    return Verdict(name, PASSED, remarks[-1] or "")


class _Attempt:
    """An answer, watched so that its own errors can be told from a judge's failure to use its result."""

    def __init__(self, answer: Any, copies: bool) -> None:
        self.raised: list[Exception] = []
        self.returned: list[Any] = []  # the last result, if there has been one

        @functools.wraps(answer, updated=())
        def call(*arguments: Any, **keywords: Any) -> Any:
            try:
                result = answer(*(_copied(arguments) if copies else arguments), **keywords)
            except Exception as error:
                self.raised.append(error)
                raise
            self.returned[:] = [result]
            return result

        self.watched = answer if inspect.isclass(answer) else call

    def explain(self, error: Exception) -> str:
        if isinstance(error, Wrong):
            return str(error)
        libraries = Path(__file__).parents[1], Path(np.__file__).parent
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if not any(map(Path(frame.filename).is_relative_to, libraries))]
        if own or error in self.raised or not self.returned:
            place = "".join(f"\n  in {frame.name}, line {frame.lineno}: {frame.line}" for frame in own[-1:])
            return f"Your code raised {type(error).__name__}: {error}{place}"
        (result,) = self.returned
        advice = "Is a return missing?" if result is None else "Read again what the exercise asks for."
        return f"Your function returned {_described(result)}, which the check cannot use. {advice}"


def _copied(value: Any) -> Any:
    """The same nest of lists, tuples and dicts, with arrays that an answer may overwrite."""
    if type(value) in (list, tuple):
        return type(value)(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(item) for key, item in value.items()}
    if type(value) is not np.ndarray or value.dtype.hasobject:
        return value
    # tracemalloc does not see mapped memory, so the copy is not charged to the answer's budget.
    copy = np.ndarray(value.shape, value.dtype, mmap.mmap(-1, value.nbytes or 1))
    copy[...] = value
    return copy


def _described(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"an array of shape {value.shape}"
    if isinstance(value, list | tuple):
        return f"a {type(value).__name__} of {len(value)}"
    return reprlib.repr(value)


def _is_blank(error: BaseException | None) -> bool:
    """A rank's error arrives as the cause of another."""
    return error is not None and (type(error) is NotImplementedError or _is_blank(error.__cause__))


# What judges are written with


class Wrong(Exception):
    """What is wrong with an answer, in words for its author, and the checker's report if there is one."""

    def __init__(self, message: str, report: Report | None = None) -> None:
        super().__init__(message)
        self.report = report


def expect(condition: Any, message: str) -> None:
    if not condition:
        raise Wrong(message)


def expect_close(what: str, got: Any, expected: Any, tolerance: float = 1e-9) -> None:
    """The same shape, and every entry within ``tolerance`` times the largest that is expected."""
    expect(got is not None, f"{what} is None: is a return missing?")
    expected = np.asarray(expected)
    try:
        numbers = np.asarray(got)
    except ValueError:  # a list of arrays with different shapes
        numbers = np.asarray(None)
    expect(numbers.dtype.kind in "biuf", f"{what} must be real numbers, got {_described(got)}")
    expect(numbers.shape == expected.shape, f"{what} must have shape {expected.shape}, got {numbers.shape}")
    result = Check.of(what, numbers, expected, tolerance * np.abs(expected).max(initial=0))
    if not result.passed:
        result.hint = pattern(result)
        raise Wrong(_finding(result), Report("Your answer", [result]) if expected.size > 1 else None)


def expect_values(got: Any, *names: str) -> Sequence[Any]:
    """``got``, if it is a tuple or list with one value for each name."""
    wanted = f"It must return {len(names)} values, ({', '.join(names)})"
    if len(names) == 1:
        wanted = f"It must return a tuple of one value, ({names[0]},)"
    expect(got is not None, f"{wanted}, and returned None: is a return missing?")
    expect(isinstance(got, list | tuple) and len(got) == len(names), f"{wanted}, not {_described(got)}")
    return got


def expect_each(got: Any, tolerance: float = 1e-9, **expected: Any) -> None:
    """Several results, in order: ``expect_each(answer(dy, x), dx=..., dscale=...)``."""
    for (name, right), value in zip(expected.items(), expect_values(got, *expected)):
        expect_close(name, value, right, tolerance)


def expect_within(what: str, spent: int, budget: int) -> str:
    """A budget of bytes, messages or memory. Returns a remark for an answer that keeps to it."""
    expect(
        spent <= budget, f"The result is right, but over budget. {what}: {spent:,}, where {budget:,} will do"
    )
    return f"{what}: {spent:,} of {budget:,}"


def expect_pass(report: Report) -> None:
    """Of ``gradcheck`` or ``compare``."""
    if not report.passed:
        raise Wrong("\n".join(_finding(result) for result in report if not result.passed), report)


def _finding(result: Check) -> str:
    if result.index is None or result.got is None or result.expected is None:
        return f"{result.name}: {'; '.join([result.verdict, *result.remarks])}"
    place = f" at {list(result.index)}" if result.index else ""
    values = f"got {result.got[result.index]:.10g}, expected {result.expected[result.index]:.10g}"
    size = f"The error is {result.error:.2g}, and the bound is {result.bound:.2g}."
    return f"{result.name} is wrong{place}: {values}. {size}" + (result.hint and f"\nHint: {result.hint}")


def normal(rng: Rng, *shapes: tuple[int, ...]) -> list[Any]:
    """Random arrays, read-only so that nothing can change what an answer is judged against."""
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
