"""From slopes along lines to a verdict on a whole gradient."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from math import copysign, sqrt

import numpy as np

from ...ops import Array
from ...ops.base import require, require_count
from ..report.calculus import counts
from ..report.checks import FAIL, INCONCLUSIVE, PASS, VERDICTS, Check, worst
from ..report.hints import rescaled
from .differences import KINK, Finding, Line, Point, typical
from .outliers import Search

METHODS = {
    "entries": "every entry, to fourth order where in doubt",
    "lbann": "every entry, to fourth order",
    "directions": "random directions",
}
#: Up to this many entries, checking each one is quick.
FEW = 2000


def chosen(values: dict[str, Array], wrt: Sequence[str] | None) -> list[str]:
    """The tensors that ``wrt`` names, or all."""
    names = list(values) if wrt is None else [wrt] if isinstance(wrt, str) else list(wrt)
    require(set(names) <= set(values), f"wrt must name some of {list(values)}, got {names}")
    return names


class Checker:
    """Checks the gradients ``names`` of ``function(values) -> Point``. ``held`` marks constant entries."""

    def __init__(
        self,
        function: Callable[[dict[str, Array]], Point],
        point: Point,
        names: list[str],
        method: str,
        directions: int,
        rng: np.random.Generator,
        held: dict[str, Array],
    ) -> None:
        if method == "auto":
            method = "entries" if sum(point.values[name].size for name in names) <= FEW else "directions"
        require(method in METHODS, f'method must be "auto" or one of {tuple(METHODS)}, got {method!r}')
        self.function, self.point, self.method, self.rng, self.held = function, point, method, rng, held
        (self.search_rng,) = rng.spawn(1)
        self.names, self.directions = names, require_count("directions", directions)

    def __str__(self) -> str:
        return f"{METHODS[self.method]}; relative tolerance {self.point.rtol:.0e}"

    @cached_property
    def nearby(self) -> Point:
        """A point close by, which is off every kink."""
        values = dict(self.point.values)
        for name in self.names:
            x = values[name]
            values[name] = np.asarray(x + typical(x) * self.rng.uniform(-0.01, 0.01, x.shape))
        return self.function(values)

    def check(self, name: str) -> Check:
        gradient = self.point.gradients[name]
        if not np.isfinite(gradient).all():
            found = Check.of(f"d{name}", gradient, np.where(np.isfinite(gradient), gradient, 0), 0)
            return replace(found, expected=None, note="holds NaN or infinity")
        if not gradient.size:
            return Check(f"d{name}", PASS, 0.0, 0.0)
        if self.method != "directions":
            return self._by_entry(name)
        check = self._along_directions(name)
        if check.verdict != FAIL:
            for line in Search(self.point, name, self._free(name), self.search_rng).suspects():
                if (finding := line.judge()).verdict == FAIL:
                    return _at_entry(line, finding)
        return check

    def locate(self, check: Check, name: str) -> Check:
        """Find out which entries make a check fail, and sweep the step size at the worst."""
        if check.index is None and check.verdict == FAIL and self.method == "directions":
            small = self.point.values[name].size <= FEW
            found = self._by_entry(name) if small else self._by_halving(name)
            check = found if found.verdict == FAIL else check
        if check.index is not None and np.isfinite(check.error):
            flat = int(np.ravel_multi_index(check.index, self.point.values[name].shape)) if check.index else 0
            check.sweep = self._entry_lines(self.point, name)(flat).sweep()
        return check

    def _entry_lines(self, point: Point, name: str) -> Callable[[int], Line]:
        size, scale = typical(point.values[name]), float(np.abs(point.gradients[name]).max())
        return lambda entry: Line(point, name, entry, size, scale)

    def _judge(self, line: Line) -> Finding:
        return (line.glance() if self.method != "lbann" else None) or line.judge()

    def _by_entry(self, name: str) -> Check:
        gradient, line = self.point.gradients[name], self._entry_lines(self.point, name)
        got, numeric, bound = gradient.flatten(), gradient.flatten(), np.zeros(gradient.size)
        verdicts, kinks = np.full(gradient.size, PASS, object), 0
        for i in np.flatnonzero(self._free(name)).tolist():
            finding = self._judge(line(i))
            if finding.verdict == KINK:
                moved = self._entry_lines(self.nearby, name)(i)
                finding, got[i], kinks = self._judge(moved), moved.claimed, kinks + 1
            verdicts[i], numeric[i], bound[i] = finding
        verdicts[verdicts == KINK] = INCONCLUSIVE
        verdict = worst(verdicts)
        check = Check.of(
            f"d{name}", *(a.reshape(gradient.shape) for a in (got, numeric, bound, verdicts == verdict))
        )
        return _concluded(check, verdict, kinks)

    def _along_directions(self, name: str) -> Check:
        checks = []
        for _ in range(self.directions):
            line = self._random_line(self.point, name, self.held.get(name))
            finding = self._judge(line)
            # Kinks that are close, but not underfoot, can spoil every step too.
            if kinked := finding.verdict in (KINK, INCONCLUSIVE):
                line = self._random_line(self.nearby, name, self.held.get(name))
                kinked, finding = finding.verdict == KINK, self._judge(line)
            verdict = INCONCLUSIVE if finding.verdict == KINK else finding.verdict
            check = Check(f"d{name}", verdict, abs(finding.slope - line.claimed), finding.bound)
            if verdict == FAIL:
                check.note = f"backward gives a slope of {line.claimed:.6g}, differences {finding.slope:.6g}"
            checks.append(_concluded(check, verdict, kinked))
        return min(checks, key=lambda check: (VERDICTS.index(check.verdict), check.margin))

    def _random_line(self, point: Point, name: str, held: Array | None) -> Line:
        """Every free entry moves by 0.5 to 1.5 either way, so none is overlooked and no two errors cancel."""
        own = point.gradients[name]
        direction = self.rng.uniform(-1, 1, own.shape)
        direction += np.copysign(0.5, direction)
        if held is not None:
            direction, own = direction * ~held, own * ~held
        # Lean towards the gradient: at right angles to it, a wrong factor would not show.
        if length := sqrt(np.vdot(own, own)):
            direction += own * (copysign(0.4, np.vdot(own, direction)) / length)
        return Line(point, name, direction, typical(point.values[name]), length)

    def _by_halving(self, name: str) -> Check:
        """One wrong entry of a large tensor, in log(size) tries."""
        gradient, suspects = self.point.gradients[name], np.flatnonzero(self._free(name))
        while len(suspects) > 1:
            first, second = np.array_split(suspects, 2)
            held = np.ones(gradient.shape, bool)
            held.flat[first] = False
            wrong = self._judge(self._random_line(self.point, name, held)).verdict == FAIL
            suspects = first if wrong else second
        line = self._entry_lines(self.point, name)(int(suspects[0]))
        finding, whole = line.judge(), self._random_line(self.point, name, self.held.get(name))
        ratios = np.divide([line.claimed, whole.claimed], [finding.slope, self._judge(whole).slope])
        terms = counts(x.shape for x in self.point.values.values())
        return replace(_at_entry(line, finding), hint=rescaled(ratios, np.ones(2), terms))

    def _free(self, name: str) -> Array:
        return ~self.held[name] if name in self.held else np.ones(self.point.values[name].shape, bool)


def _at_entry(line: Line, finding: Finding) -> Check:
    index = tuple(map(int, np.unravel_index(line.direction, line.point.values[line.name].shape)))
    note = f"backward gives {line.claimed:.6g}, differences {finding.slope:.6g}"
    return Check(
        f"d{line.name}", finding.verdict, abs(finding.slope - line.claimed), finding.bound, index, note
    )


def _concluded(check: Check, verdict: str, kinks: int) -> Check:
    notes = [check.note] if check.note else []
    if kinks:
        notes += [
            "on a kink, so checked at a point nearby"
            if kinks is True
            else f"{kinks} on kinks, checked nearby"
        ]
    if verdict == INCONCLUSIVE:
        notes += ["no step size settles it: a jump, an odd value at a kink, or too much rounding"]
    check.verdict, check.kinks, check.note = verdict, int(kinks), "; ".join(notes)
    return check
