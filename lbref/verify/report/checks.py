"""What a check found: a verdict and a margin for each tensor."""

import json
import platform
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from ... import __version__
from ...ops import Array, Shape
from ...viz.errors import error_figure
from . import render

#: From the worst to the best.
VERDICTS = FAIL, UNSUPPORTED, INCONCLUSIVE, PASS = "fail", "unsupported", "inconclusive", "pass"


def worst(verdicts: Iterable[str]) -> str:
    """One verdict for many. Having checked nothing is no pass."""
    return min(verdicts, key=VERDICTS.index, default=INCONCLUSIVE)


@dataclass(repr=False, eq=False)
class Check:
    """One tensor, judged at its worst entry: the one whose error is the largest share of its bound."""

    name: str
    verdict: str
    error: float = np.nan
    bound: float = np.nan
    index: Shape | None = None
    note: str = ""
    hint: str = ""
    kernel: str = ""
    #: How the kernel was run, if not plainly: "in place", "channels last" and so on.
    way: str = ""
    kinks: int = 0
    got: Array | None = None
    expected: Array | None = None
    #: The bound of each entry, where they differ.
    bounds: Array | None = None
    #: The error of finite differences at ``index``, as (step, error).
    sweep: list[tuple[float, float]] = field(default_factory=list)

    @classmethod
    def of(cls, name: str, got: Any, expected: Array, bound: Any, among: Any = True) -> "Check":
        """Judge ``got``, at the entries ``among``. NaN or infinity is right only where it is expected."""
        got, expected = np.asarray(got), np.asarray(expected)
        if not got.size:
            return cls(name, PASS, 0.0, 0.0)
        with np.errstate(all="ignore"):
            same = (got == expected) | (np.isnan(got) & np.isnan(expected))
            error = np.where(same, 0, np.abs(np.subtract(got, expected, dtype=np.float64)))
            share = np.where(among, np.where(same, 0, error / bound), -1)
        index = tuple(map(int, np.unravel_index(share.argmax(), share.shape)))  # a NaN counts as the largest
        verdict = PASS if share[index] <= 1 else FAIL
        limit = float(np.broadcast_to(bound, got.shape)[index])
        return cls(name, verdict, float(error[index]), limit, index, got=got, expected=expected)

    @property
    def limits(self) -> Any:
        return self.bound if self.bounds is None else self.bounds

    @property
    def passed(self) -> bool:
        return self.verdict == PASS

    @property
    def margin(self) -> float:
        """How many times larger the error could be and still pass."""
        return self.bound / self.error if self.error else np.inf

    @property
    def remarks(self) -> list[str]:
        """Where it went wrong, and what is known about why."""
        place = ""
        if not self.passed and self.index is not None:
            place = f"at {list(self.index)}"
            if self.got is not None and self.expected is not None:
                place += f": got {self.got[self.index]:.7g}, expected {self.expected[self.index]:.7g}"
        return [text for text in (place, self.note, self.hint and f"hint: {self.hint}") if text]

    def plot(self) -> Any:
        """A figure of the error map and, after a failed gradient check, the sweep over step sizes."""
        if self.expected is None and not self.sweep:
            raise ValueError(f"the check of {self.name} kept nothing to draw")
        return error_figure(self.name, self.got, self.expected, self.limits, self.sweep)

    def forget_arrays(self) -> None:
        self.got = self.expected = self.bounds = None

    def to_dict(self) -> dict[str, Any]:
        numbers = {key: _number(getattr(self, key)) for key in ("error", "bound", "margin")}
        plain = {key: value for key, value in vars(self).items() if key not in ("got", "expected", "bounds")}
        return plain | numbers | {"sweep": [(step, _number(error)) for step, error in self.sweep]}

    def __repr__(self) -> str:
        return f"<{'; '.join([f'{self.name}: {self.verdict}, margin {self.margin:.3g}', *self.remarks])}>"


def _number(value: float) -> float | None:
    """JSON has neither NaN nor infinity."""
    return float(value) if np.isfinite(value) else None


class Result:
    """What reports and tables share. Either is true if it passed."""

    title: str
    about: dict[str, str]

    @property
    def passed(self) -> bool:
        raise NotImplementedError

    def to_dict(self) -> dict[str, Any]:
        raise NotImplementedError

    def _repr_html_(self) -> str:
        raise NotImplementedError

    def __bool__(self) -> bool:
        return self.passed

    def require(self) -> None:
        """Raise an ``AssertionError`` that holds the whole report, unless it passed."""
        __tracebackhide__ = True
        if not self.passed:
            raise AssertionError(repr(self))

    def environment(self) -> dict[str, str]:
        """The versions and the device."""
        software = {"lbref": __version__, "numpy": np.__version__, "python": platform.python_version()}
        return software | {"platform": platform.platform(), "device": "cpu"} | self.about

    def save(self, path: str | Path) -> None:
        """Write a .json or .html file, with the versions and the device."""
        path = Path(path)
        if path.suffix == ".json":
            text = json.dumps(self.to_dict() | {"environment": self.environment()}, indent=1, allow_nan=False)
        elif path.suffix == ".html":
            text = render.page(self.title, self._repr_html_(), self.environment())
        else:
            raise ValueError(f"a report is saved as .json or .html, got {path.name!r}")
        path.write_text(text, encoding="utf-8")


@dataclass(repr=False, eq=False)
class Report(Result):
    """The checks of one op or model. ``report["dx"]`` is the check of one tensor."""

    title: str
    checks: list[Check] = field(default_factory=list)
    #: The kernel that really ran, and how it was judged.
    kernel: str = ""
    method: str = ""
    about: dict[str, str] = field(default_factory=dict)
    #: For a model: how far each result of a whole pass lies from the reference's, as a share of its largest.
    drift: dict[str, float] = field(default_factory=dict)
    #: After a failure: the smallest inputs found that fail too, and code that runs them.
    inputs: dict[str, Array] = field(default_factory=dict)
    reproducer: str = ""
    #: What was left out, or was not run as it was written.
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return worst(check.verdict for check in self.checks)

    @property
    def passed(self) -> bool:
        return self.verdict == PASS

    @property
    def failures(self) -> list[Check]:
        return [check for check in self.checks if check.verdict == FAIL]

    @property
    def margins(self) -> dict[str, float]:
        return {check.name: check.margin for check in self.checks}

    @property
    def margin(self) -> float:
        return min((c.margin for c in self.checks if not np.isnan(c.margin)), default=np.nan)

    @property
    def smallest(self) -> dict[str, Shape]:
        """The smallest shapes at which the failure was seen."""
        return {name: x.shape for name, x in self.inputs.items()}

    def keep_closest_call(self) -> None:
        """Of the checks that passed, let only the one with the least margin keep its arrays for a figure."""
        passed = [check for check in self.checks if check.passed and check.got is not None]
        for check in sorted(passed, key=lambda check: check.margin)[1:]:
            check.forget_arrays()

    def __iter__(self) -> Iterator[Check]:
        return iter(self.checks)

    def __getitem__(self, name: str) -> Check:
        for check in self.checks:
            if check.name == name:
                return check
        raise KeyError(f"{name!r} is not one of the checks {list(self.margins)}")

    def to_dict(self) -> dict[str, Any]:
        plain = {
            key: getattr(self, key)
            for key in ("title", "verdict", "kernel", "method", "notes", "smallest", "reproducer")
        }
        drift = {name: _number(value) for name, value in self.drift.items()}
        return plain | {"checks": [check.to_dict() for check in self.checks], "drift": drift}

    def save(self, path: str | Path) -> None:
        """Write a .json or .html file with the versions and the device, or the failing inputs as .npz."""
        if Path(path).suffix == ".npz" and self.inputs:
            np.savez(path, allow_pickle=False, **self.inputs)
        else:
            super().save(path)

    def __repr__(self) -> str:
        return render.report_text(self)

    def _repr_html_(self) -> str:
        return render.report_html(self)


@dataclass(repr=False, eq=False)
class Table(Result):
    """One report for each case, dtype and mode. It passes if something passed and nothing failed."""

    title: str
    rows: list[Report]
    about: dict[str, str] = field(default_factory=dict)

    @property
    def counts(self) -> Counter[str]:
        return Counter(row.verdict for row in self.rows)

    @property
    def failures(self) -> list[Report]:
        return [row for row in self.rows if row.verdict == FAIL]

    @property
    def verdict(self) -> str:
        return worst({*self.counts} - {UNSUPPORTED} or self.counts)

    @property
    def passed(self) -> bool:
        return self.verdict == PASS

    def __iter__(self) -> Iterator[Report]:
        return iter(self.rows)

    def to_dict(self) -> dict[str, Any]:
        rows = [row.to_dict() for row in self.rows]
        return {"title": self.title, "verdict": self.verdict, "counts": self.counts, "rows": rows}

    def __repr__(self) -> str:
        return render.table_text(self)

    def _repr_html_(self) -> str:
        return render.table_html(self)
