"""Recomputation: keep the activations at a few cuts in the graph, and make the others again in backward.

With L equal layers in segments of k, about L / k + k activations are alive at once. The same kernels run on
the same inputs, so they give the same bits. Ops are pure, so no mask is drawn or statistic moved twice.
"""

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from .steps import RECOMPUTE, RECOMPUTED, SCRATCH, Compute, Passes, Slot, Step, Task

#: How many segments are tried.
SEGMENT_COUNTS = (1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)


def recomputed(passes: Passes, lasting: Collection[Slot], in_flight: int = 1) -> Passes:
    """With forward steps repeated in backward, each just before what it makes is first needed.

    ``lasting`` slots are read after the last step. ``in_flight`` micro-batches keep their cuts at once.
    """
    forward, dropped = passes.forward, _dropped(passes, lasting, in_flight)
    position = {step.task: i for i, step in enumerate(forward) if isinstance(step, Compute)}
    #: For each task that has run again, the slots that it then read and wrote in place of its own.
    swaps: dict[Task | None, dict[Slot, Slot]] = {}
    again: dict[Slot, Slot] = {}
    steps = []
    for step in passes.backward:
        # A kernel's backward may count on the very buffers that its forward had, so that runs again too.
        if step.task in position and not dropped.keys().isdisjoint(step.reads):
            for earlier in _needed(position[step.task], forward, dropped, swaps):
                again |= {slot: _fresh(slot) for slot in earlier.writes}
                own = [*earlier.writes, *[slot for slot in earlier.reads if slot in dropped]]
                swaps[earlier.task] = {slot: again[slot] for slot in own}
                steps.append(replace(earlier.renamed(swaps[earlier.task]), phase=RECOMPUTE, layer=step.layer))
        steps.append(step.renamed(swaps[step.task]) if step.task in swaps else step)
    return Passes(forward, steps)


def _fresh(slot: Slot) -> Slot:
    return replace(slot, role=SCRATCH if slot.role == SCRATCH else RECOMPUTED, place=None)


def _needed(
    last: int, forward: Sequence[Step], dropped: Mapping[Slot, int], done: Collection[Task | None]
) -> Iterator[Step]:
    """Step ``last``, after the steps that make the dropped slots which it depends on."""
    found, pending = set(), [last]
    while pending:
        if (i := pending.pop()) not in found and forward[i].task not in done:
            found.add(i)
            pending += [dropped[slot] for slot in forward[i].reads if slot in dropped]
    return (forward[i] for i in sorted(found))


def _dropped(passes: Passes, lasting: Collection[Slot], in_flight: int) -> dict[Slot, int]:
    """The slots that are not kept for backward, each with the position of the step that makes it."""
    forward = passes.forward
    made = {
        slot: i
        for i, step in enumerate(forward)
        if isinstance(step, Compute) and not step.task.kernel.communicates
        for slot in step.writes
        if not slot.place and slot.role != SCRATCH and slot not in lasting
    }
    for step in passes.backward:
        for slot in step.reads if step.task and step.task.kernel.communicates else ():
            made.pop(slot, None)
    last_read = made | {slot: i for i, step in enumerate(forward) for slot in step.reads if slot in made}
    for_backward = {slot for step in passes.backward for slot in step.reads}
    held, crossing = np.zeros((2, len(forward) + 1))
    for slot, i in made.items():
        held[i + 1] += slot.spec.nbytes * (slot in for_backward)
        crossing[i + 1 : last_read[slot] + 1] += slot.spec.nbytes
    cuts = _cuts(held.cumsum(), crossing * in_flight)
    segment = np.searchsorted(cuts, range(len(forward)), side="right")
    # The last segment's backward follows at once, unless other micro-batches come between.
    kept = len(cuts) - 1 if in_flight == 1 else None
    return {slot: i for slot, i in made.items() if kept != segment[i] == segment[last_read[slot]]}


def _cuts(held: np.ndarray, crossing: np.ndarray) -> list[int]:
    """Where segments begin and end, for the least bytes in all the cuts and the largest segment together.

    held[k]: what backward reads of all that the first k steps make.  crossing[k]: what a cut there keeps.
    """

    def within(budget: float) -> list[int]:
        cost, previous = np.zeros(len(held)), [0] * len(held)
        for k, reach in enumerate(np.searchsorted(held, held[1:] - budget), 1):
            previous[k] = (first := min(reach, k - 1)) + int(cost[first:k].argmin())
            cost[k] = cost[previous[k]] + crossing[k]
        cuts = [len(held) - 1]
        while cuts[-1]:
            cuts.append(previous[cuts[-1]])
        return cuts[::-1]

    choices = [within(held[-1] / count) for count in SEGMENT_COUNTS]
    return min(choices, key=lambda cuts: crossing[cuts].sum() + np.diff(held[cuts]).max(initial=0))
