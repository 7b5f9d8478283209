"""What a check found: a verdict and a margin for each tensor."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from ..ops import Array, Shape

PASS, FAIL, UNSUPPORTED, INCONCLUSIVE = "pass", "fail", "unsupported", "inconclusive"


def worst(verdicts: Iterable[str]) -> str:
    """One verdict for many. Having checked nothing is no pass."""
    return min(verdicts, key=(FAIL, UNSUPPORTED, INCONCLUSIVE, PASS).index, default=INCONCLUSIVE)


@dataclass(repr=False, eq=False)
class Check:
    """One tensor, judged at its worst entry: the one whose error is the largest share of its bound."""

    name: str
    verdict: str
    error: float = np.nan
    bound: float = np.nan
    index: Shape | None = None
    note: str = ""
    kernel: str = ""
    got: Array | None = None
    expected: Array | None = None

    @classmethod
    def of(cls, name: str, got: Any, expected: Array, bound: Any) -> "Check":
        """Judge ``got``. A NaN or an infinity is right only where the same is expected."""
        got, expected = np.asarray(got), np.asarray(expected)
        if got.shape != expected.shape:
            return cls(name, FAIL, note=f"has shape {got.shape}, not {expected.shape}")
        if not got.size:
            return cls(name, PASS, 0.0, 0.0)
        with np.errstate(all="ignore"):
            same = (got == expected) | (np.isnan(got) & np.isnan(expected))
            error = np.where(same, 0, np.abs(np.subtract(got, expected, dtype=np.float64)))
            share = np.where(same, 0, error / bound)
        index = tuple(map(int, np.unravel_index(share.argmax(), share.shape)))  # a NaN counts as the largest
        verdict = PASS if share[index] <= 1 else FAIL
        limit = float(np.broadcast_to(bound, got.shape)[index])
        return cls(name, verdict, float(error[index]), limit, index, got=got, expected=expected)

    @property
    def passed(self) -> bool:
        return self.verdict == PASS

    @property
    def margin(self) -> float:
        """How many times larger the error could be and still pass."""
        return self.bound / self.error if self.error else np.inf

    def __repr__(self) -> str:
        return f"<{self.name}: {self.verdict}, margin {self.margin:.3g}>"


@dataclass(repr=False, eq=False)
class Report:
    title: str
    checks: list[Check] = field(default_factory=list)
    kernel: str = ""
    method: str = ""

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
    def margin(self) -> float:
        return min((c.margin for c in self.checks if not np.isnan(c.margin)), default=np.nan)

    def __repr__(self) -> str:
        lines = [f"{self.title}: {self.verdict} ({self.kernel}; {self.method})"]
        for c in [c for c in self.checks if not c.passed] or self.checks:
            lines += [
                f"  {c.name}: {c.verdict} error {c.error:.2g} bound {c.bound:.2g} at {c.index} {c.note}"
            ]
        return "\n".join(lines)


@dataclass(repr=False, eq=False)
class Table:
    title: str
    rows: list[Report]

    @property
    def failures(self) -> list[Report]:
        return [row for row in self.rows if row.verdict == FAIL]

    @property
    def passed(self) -> bool:
        return not self.failures and any(row.passed for row in self.rows)

    def __repr__(self) -> str:
        return "\n".join(
            repr(row)
            if row.verdict == FAIL
            else f"{row.title}: {row.verdict} "
            + (
                f"{row.kernel} margin {row.margin:.3g}"
                if row.passed
                else next(c.note for c in row.checks if not c.passed)
            )
            for row in self.rows
        )
