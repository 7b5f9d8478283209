"""The memory plan: every buffer gets a place in one arena, shared with others that are not alive with it."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np

from ...backend.spec import aligned
from ...viz.style import Table
from .steps import ACTIVATION, ERROR_SIGNAL, FORWARD, GATHERED, INPUT, RECOMPUTED, SAVED, SCRATCH, Slot, Step

ROLES = (INPUT, ACTIVATION, SAVED, ERROR_SIGNAL, SCRATCH, RECOMPUTED, GATHERED)


@dataclass(eq=False)
class Buffer:
    """Bytes that are in use from step ``first`` to step ``last``: for one slot, or for several in place."""

    slots: list[Slot]
    first: int
    last: int
    offset: int = 0

    @property
    def nbytes(self) -> int:
        return self.slots[0].spec.nbytes

    @property
    def role(self) -> str:
        return self.slots[0].role


class MemoryPlan:
    """``buffers`` with their lifetimes and offsets in an arena of ``nbytes``. Weights are stored elsewhere.

    Slots in ``kept`` outlive the last step. Without ``reuse`` all do, but for kernels' scratch space.
    """

    def __init__(self, steps: Sequence[Step], kept: Collection[Slot], reuse: bool = True) -> None:
        self.length = len(steps) + 1  # results are read after the last step
        #: For each step: whether it is part of a backward pass, and its micro-batch if there are several.
        self.passes = [(step.phase != FORWARD, step.micro_batch) for step in steps]
        last = {slot: i for i, step in enumerate(steps) for slot in (*step.reads, *step.writes)}
        last |= dict.fromkeys(kept if reuse else [*kept, *[s for s in last if s.role != SCRATCH]], len(steps))
        # Inputs are all uploaded before the first step.
        homes = {slot: Buffer([slot], 0, end) for slot, end in last.items() if slot.role == INPUT}
        for i, step in enumerate(steps):
            for slot in step.writes:
                if not slot.place and slot not in homes:
                    source = _overwritten(step, slot)
                    spent = source and last[source] == i and homes.get(source)
                    home = homes[slot] = spent or Buffer([], i, i)
                    home.slots.append(slot)
                    home.last = last[slot]
        self.homes = homes
        self.buffers = [*dict.fromkeys(homes.values()), *_second_lives(steps, homes)]
        self.nbytes = _place(self.buffers)
        self.offsets = {slot: buffer.offset for slot, buffer in homes.items()}

    def live(self) -> dict[str, np.ndarray]:
        """For each role, the bytes in use at each step."""
        live = {role: np.zeros(self.length, np.int64) for role in ROLES}
        for buffer in self.buffers:
            live[buffer.role][buffer.first : buffer.last + 1] += buffer.nbytes
        return live

    @property
    def peak(self) -> int:
        """The most bytes of inputs, activations, saved values and error signals that are alive at once."""
        return int(np.sum([sizes for role, sizes in self.live().items() if role != SCRATCH], axis=0).max())

    def table(self) -> Table:
        rows = [
            (" = ".join(map(str, b.slots)), b.role, b.nbytes, b.first, b.last, b.offset) for b in self.buffers
        ]
        header = ("holds", "role", "bytes", "first step", "last step", "offset")
        return Table(header, rows, f"{self.peak:,} bytes alive at the peak, in an arena of {self.nbytes:,}")

    def plot(self) -> Any:
        from ...viz.memory import plot_memory

        blocks = [(b.role, b.first, b.last, b.offset, b.nbytes) for b in self.buffers]
        return plot_memory({role: sizes.tolist() for role, sizes in self.live().items()}, blocks, self.passes)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def _overwritten(step: Step, slot: Slot) -> Slot | None:
    """The slot whose memory a step could write ``slot`` into, if nothing reads it later."""
    # An input may be read from the user's own array.
    if not step.in_place or step.in_place[1] is not slot or step.in_place[0].role == INPUT:
        return None
    source = step.in_place[0]
    return source if step.reads.count(source) == 1 and source.spec.nbytes == slot.spec.nbytes else None


def _second_lives(steps: Sequence[Step], homes: Mapping[Slot, Buffer]) -> list[Buffer]:
    """Cut the life of each gathered weight that is written again, and return the later parts."""
    later, used = [], dict[Slot, int]()
    for i, step in enumerate(steps):
        for slot in (slot for slot in step.writes if slot in used and slot not in step.reads):
            later.append(Buffer([slot], i, homes[slot].last))
            homes[slot].last = used[slot]
        used |= {slot: i for slot in (*step.reads, *step.writes) if slot.role == GATHERED}
    return later


def _place(buffers: Sequence[Buffer]) -> int:
    """Largest first, put each buffer in the lowest gap between those that it is alive with.

    Both lives of a slot get one place, since what an op saved may point there.
    """
    lives: dict[Slot, list[Buffer]] = {}
    for buffer in buffers:
        lives.setdefault(buffer.slots[0], []).append(buffer)
    buffers = [life for own in sorted(lives.values(), key=lambda own: -own[0].nbytes) for life in own]
    first, last = np.array([b.first for b in buffers]), np.array([b.last for b in buffers])
    start, stop = np.zeros((2, len(buffers)), np.int64)
    for i, buffer in enumerate(buffers):
        own = lives[buffer.slots[0]]
        placed = i - own.index(buffer)
        meets = [(first[:placed] <= life.last) & (last[:placed] >= life.first) for life in own]
        others = np.flatnonzero(reduce(np.logical_or, meets))
        others = others[start[others].argsort()]
        gap_starts = np.maximum.accumulate(np.append(0, stop[others]))
        roomy = np.append(start[others] - gap_starts[:-1] >= buffer.nbytes, True)
        buffer.offset = start[i] = int(gap_starts[roomy.argmax()])
        stop[i] = buffer.offset + aligned(buffer.nbytes)
    return int(stop.max(initial=0))
