"""A pipeline schedule is a function that gives one stage's order of work.

Each item is ("forward", i) or ("backward", i), for micro-batch i. If a stage has several chunks of layers,
a third entry says which: of p stages, stage s has the layers' runs s, s + p, s + 2 p and so on.
"""

from collections.abc import Callable, Iterable
from typing import Any

Order = list[tuple[Any, ...]]
PipelineSchedule = Callable[[int, int, int], Iterable[Any]]


def gpipe(stage: int, stages: int, micro_batches: int) -> Order:
    """All forward passes, then all backward ones. Every micro-batch's activations are alive at once."""
    return [(phase, i) for phase in ("forward", "backward") for i in range(micro_batches)]


def one_f_one_b(stage: int, stages: int, micro_batches: int) -> Order:
    """As quick as GPipe, but backward starts early, so at most ``stages - stage`` micro-batches are alive."""
    forward, backward = ([(phase, i) for i in range(micro_batches)] for phase in ("forward", "backward"))
    return _alternating(forward, backward, warm_up=stages - stage - 1)


def interleaved(stage: int, stages: int, micro_batches: int, chunks: int = 2) -> Order:
    """1F1B on smaller pieces of work, which divides the bubble by ``chunks`` and multiplies the messages."""
    # Micro-batches go through each chunk ``stages`` at a time. The last round may have gaps.
    rounds = [range(first, first + stages) for first in range(0, micro_batches, stages)]
    pieces = [(i, chunk) for own in rounds for chunk in range(chunks) for i in own]
    forward = [("forward", i, chunk) for i, chunk in pieces]
    backward = [("backward", i, chunks - 1 - chunk) for i, chunk in pieces]
    order = _alternating(forward, backward, warm_up=2 * (stages - stage - 1) + (chunks - 1) * stages)
    return [work for work in order if work[1] < micro_batches]


def _alternating(forward: Order, backward: Order, warm_up: int) -> Order:
    """Some forward passes; then one forward and one backward in turn; then the remaining backward ones."""
    steady = [work for pair in zip(forward[warm_up:], backward) for work in pair]
    return forward[:warm_up] + steady + backward[len(steady) // 2 :]


SCHEDULES: dict[str, PipelineSchedule] = {"gpipe": gpipe, "1f1b": one_f_one_b, "interleaved": interleaved}
