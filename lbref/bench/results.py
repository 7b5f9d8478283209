"""What a benchmark finds."""

import json
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from statistics import geometric_mean
from typing import Any

from ..viz.style import Table

OURS = "lbref"


@dataclass
class Row:
    """One comparison, in a unit of which less is better. ``target`` is the ratio aimed for."""

    name: str
    unit: str = "ms"
    ours: float | None = None
    peers: dict[str, float] = field(default_factory=dict)
    target: float | None = None
    #: Useful arithmetic per second, counting convolutions as direct ones.
    gflops: float | None = None
    #: Why a contender was not timed: it crashed, or disagreed.
    failures: dict[str, str] = field(default_factory=dict)
    #: Why this machine cannot measure it.
    skipped: str | None = None
    #: Every timing, by contender.
    samples: dict[str, list[float]] = field(default_factory=dict)
    #: What was measured of lbref, and whose kernels ran in it.
    what: str = ""

    def split(self, targets: Mapping[str, float | None]) -> list["Row"]:
        """A row for each group of peers: the longest key that starts a name, or else its first word."""

        def group(who: str) -> str:
            return max(filter(who.startswith, targets), key=len, default=who.split()[0])

        def within(key: str, values: dict[str, Any]) -> dict[str, Any]:
            return {who: value for who, value in values.items() if who == OURS or group(who) == key}

        return [
            replace(
                self,
                peers=within(key, self.peers),
                target=targets.get(key),
                failures=within(key, self.failures),
                samples=within(key, self.samples),
            )
            for key in dict.fromkeys(group(who) for who in [*self.peers, *self.failures] if who != OURS)
        ] or [self]

    @property
    def best_peer(self) -> str | None:
        return min(self.peers, key=self.peers.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        """How many times better lbref is than the best peer."""
        return self.peers[self.best_peer] / self.ours if self.ours and self.best_peer else None

    @property
    def verdict(self) -> str:
        if self.failures or self.skipped:
            return "FAILED" if self.failures else "skipped"
        return (
            ""
            if self.ratio is None or self.target is None
            else "met"
            if self.ratio >= self.target
            else "missed"
        )


@dataclass(repr=False)
class Results:
    """Prints as a table. ``machine`` holds the hardware and versions, and ``peak`` its matmul GFLOP/s."""

    rows: list[Row]
    machine: dict[str, str]
    peak: float | None = None

    @property
    def passed(self) -> bool:
        """Whether every contender ran and agreed. A missed target is a finding, not a failure."""
        return not any(row.failures for row in self.rows)

    def means(self) -> dict[str, float]:
        """The geometric mean ratio of each suite that has several rows against one peer."""
        ratios: dict[str, list[float]] = {}
        for row in self.rows:
            if (
                row.ratio
                and row.best_peer
                and row.best_peer.startswith(("torch", "onnx", "openvino", "reference", "numba", "onednn"))
            ):
                ratios.setdefault(f"{row.name.partition('/')[0]} vs {row.best_peer.split()[0]}", []).append(
                    row.ratio
                )
        return {suite: geometric_mean(values) for suite, values in ratios.items() if len(values) > 1}

    def table(self) -> Table:
        header = [
            "workload",
            "unit",
            "lbref",
            "peer",
            "best peer",
            "ratio",
            "target",
            "",
            "of peak",
            "what lbref ran",
        ]
        cells = [
            [
                *(
                    row.name,
                    row.unit,
                    _digits(row.ours),
                    _digits(row.peers.get(row.best_peer or "")),
                    row.best_peer,
                ),
                *(row.ratio and f"{row.ratio:.2f}", row.target and f"{row.target:.2f}", row.verdict),
                f"{row.gflops / self.peak:.0%}" if row.gflops and self.peak else "",
                row.what,
            ]
            for row in self.rows
        ]
        notes = [f"{row.name}: {who}: {why}" for row in self.rows for who, why in row.failures.items()]
        notes += [f"{row.name}: {row.skipped}" for row in self.rows if row.skipped]
        if means := ", ".join(f"{suite} {mean:.2f}" for suite, mean in self.means().items()):
            notes.append(f"Geometric means: {means}.")
        if self.peak:
            notes.append(
                f"Peak: {self.peak:.0f} GFLOP/s in a float32 matmul. Winograd and bfloat16 can pass it."
            )
        notes.append("; ".join(f"{key}: {value}" for key, value in self.machine.items()))
        return Table(header, cells, "\n".join(notes))

    def save_json(self, path: str | Path) -> None:
        rows = [asdict(row) | {"ratio": row.ratio, "verdict": row.verdict} for row in self.rows]
        record = {"machine": self.machine, "peak_gflops": self.peak, "means": self.means(), "rows": rows}
        Path(path).write_text(json.dumps(record, indent=1) + "\n")

    def plot(self) -> Any:
        from ..viz.bench import plot_ratios

        return plot_ratios(
            [(f"{row.name} vs {row.best_peer}", row.ratio, row.target) for row in self.rows if row.ratio]
        )

    def __repr__(self) -> str:
        return str(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def _digits(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 100 else f"{value:#.3g}"
