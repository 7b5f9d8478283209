"""What each rank did in one step, or would do. It is plain data, so it can leave the ranks."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ...layers import UnknownName
from ...ops import Array
from ...ops.base import require
from ...viz.parallel import chrome_trace, plot_held, plot_timeline, plot_traffic
from ...viz.partition import plot_partition
from ...viz.style import Table
from ..partition import Partition

#: A rank's own kernels; its copies into and out of messages; moving those, and waiting for other ranks.
KINDS = COMPUTE, PACK, COMMUNICATE = "compute", "pack", "communicate"


class Event(NamedTuple):
    """``start`` and ``stop`` are seconds into the step. ``live`` is the bytes in use in the arena."""

    kind: str
    phase: str
    layer: str
    label: str
    start: float = 0
    stop: float = 0
    live: int = 0
    bytes_to: Mapping[int, int] = {}
    messages: int = 0
    micro_batch: int | None = None


class Memory(NamedTuple):
    """A rank's bytes. ``arena`` is what the memory plan places, and ``allreduce`` the others' gradients."""

    weights: int
    gradients: int
    optimizer: int
    arena: int
    allreduce: int

    @property
    def total(self) -> int:
        return sum(self)


class InputBoxes(NamedTuple):
    """The partition of a layer's first input as it arrives, and the boxes of it that ranks then fetch."""

    owned: Partition
    fetched: tuple[Partition, ...]


@dataclass(frozen=True, repr=False)
class Trace:
    """One step on ``size`` ranks. It shows as a table.

    ``events`` and ``memory`` are by rank. A prediction for many ranks has them for just a typical few.
    ``source`` is "measured", or says how the figures were predicted.
    """

    size: int
    events: Mapping[int, Sequence[Event]]
    memory: Mapping[int, Memory]
    splits: Mapping[str, InputBoxes]
    source: str = "measured"
    #: By rank and then by role: the arena's bytes at the step where most are in use.
    arena: Mapping[int, Mapping[str, int]] = field(default_factory=dict)

    @property
    def seconds(self) -> float:
        return max(events[-1].stop for events in self.events.values())

    @property
    def peak_memory(self) -> int:
        """The bytes of the rank that needs most."""
        return max(memory.total for memory in self.memory.values())

    def spent(self, kind: str, rank: int = 0) -> float:
        """A rank's seconds of "compute", "pack" or "communicate"."""
        require(kind in KINDS, f"kind must be one of {KINDS}, got {kind!r}")
        return sum(event.stop - event.start for event in self.events[rank] if event.kind == kind)

    @property
    def traffic(self) -> Array:
        """The bytes sent, with a row for each rank in ``events`` and a column for each destination."""
        matrix = np.zeros((len(self.events), self.size), np.int64)
        for row, events in zip(matrix, self.events.values()):
            for event in events:
                row[list(event.bytes_to)] += np.fromiter(event.bytes_to.values(), np.int64)
        return matrix

    @property
    def messages(self) -> dict[int, int]:
        """How many each rank sends."""
        return {rank: sum(event.messages for event in events) for rank, events in self.events.items()}

    # Tables

    def table(self) -> Table:
        rows = [
            (rank, *[1e3 * self.spent(kind, rank) for kind in KINDS], count, sent, self.memory[rank].total)
            for (rank, count), sent in zip(self.messages.items(), self.traffic.sum(axis=1).tolist())
        ]
        header = ("rank", *[f"{kind} ms" for kind in KINDS], "messages", "bytes sent", "bytes held")
        return Table(header, rows, self._title)

    def by_layer(self, rank: int = 0) -> Table:
        """A fused kernel counts towards its first layer. Rows in brackets belong to no layer."""
        totals: dict[str, Counter[str]] = {}
        for event in self.events[rank]:
            amounts = {event.kind: event.stop - event.start, "bytes": sum(event.bytes_to.values())}
            totals.setdefault(event.layer or f"({event.label})", Counter()).update(amounts)
        rows = [(name, *[1e3 * own[kind] for kind in KINDS], own["bytes"]) for name, own in totals.items()]
        return Table(("layer", *[f"{kind} ms" for kind in KINDS], "bytes sent"), rows, self._title)

    def by_kind(self) -> Table:
        """Each rank's bytes. The arena's are by role, at its fullest step, and "gaps" is the rest of it."""
        kinds = self._kinds()
        rows = [(rank, *own, sum(own)) for rank, own in zip(self.memory, zip(*kinds.values()))]
        return Table(("rank", *kinds, "total"), rows, f"Bytes held, {self.source.split()[0]}")

    def _kinds(self) -> dict[str, list[int]]:
        """Those of which some rank has any bytes."""
        rows = [
            {
                "weights": own.weights,
                "gradients": own.gradients,
                "optimizer": own.optimizer,
                **self.arena[rank],
            }
            | {"gaps": own.arena - sum(self.arena[rank].values()), "allreduce": own.allreduce}
            for rank, own in self.memory.items()
        ]
        return {kind: [row[kind] for row in rows] for kind in rows[0] if any(row[kind] for row in rows)}

    @property
    def _title(self) -> str:
        ranks = f"{self.size:,} rank{'s' * (self.size > 1)}"
        return f"{1e3 * self.seconds:,.2f} ms a step on {ranks}, {self.source}"

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()

    # Pictures

    def plot_timeline(self) -> Any:
        return plot_timeline(self.events, self._title)

    def plot_traffic(self) -> Any:
        return plot_traffic(self.traffic, list(self.events), f"sent in a step, {self.source.split()[0]}")

    def plot_memory(self) -> Any:
        """``by_kind``, as a bar for each rank."""
        return plot_held(self._kinds(), list(self.memory), f"held by each rank, {self.source.split()[0]}")

    def plot_partition(self, layer: str, rank: int | None = None) -> Any:
        """Who holds which part of a layer's input. Hatched: what each rank, or just ``rank``, fetches."""
        if layer not in self.splits:
            raise UnknownName.among("layer with a split input", layer, self.splits)
        require(rank in (None, *range(self.size)), f"rank must be below {self.size}, got {rank!r}")
        owned, fetched = self.splits[layer]
        halos = [[part.boxes[r] for part in fetched if rank in (None, r)] for r in range(self.size)]
        return plot_partition(owned.shape, owned.boxes, halos, f"the input of {layer}")

    def save_chrome_trace(self, path: str | Path) -> None:
        """Write the timeline as JSON, for ui.perfetto.dev or chrome://tracing."""
        Path(path).write_text(json.dumps(chrome_trace(self.events, self.source)))
