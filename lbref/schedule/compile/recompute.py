"""Recomputation: keep the activations at a few cuts in the graph, and make the others again in backward.

With L equal layers in segments of k, about L / k + k activations are alive at once. The same kernels run on
the same inputs, so they give the same bits. Ops are pure, so no mask is drawn or statistic moved twice.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np

from ...layers import Graph, Node, Tensor
from .placement import Placement
from .steps import RECOMPUTE, RECOMPUTED, SCRATCH, Compute, Passes, Slot, Step

#: How many segments are tried.
SEGMENT_COUNTS = (1, 1.5, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)


def recomputed(passes: Passes, segments: Mapping[str, int]) -> Passes:
    """With each segment's forward steps repeated before its backward ones, which read what those make.

    Messages are not sent twice: what they brought is kept.
    """
    repeated: dict[int | None, list[Any]] = defaultdict(list)
    for step in filter(_is_local, passes.forward):
        # A fused kernel may straddle a cut. Then it is in both segments, as its ops are on other ranks.
        for segment in {segments.get(layer) for layer in step.task.layers} - {None}:  # type: ignore[union-attr]
            repeated[segment].append(step)
    steps: list[Step] = []
    done: dict[int | None, tuple[dict[Slot, Slot], dict[Any, Any]]] = {}
    for step in passes.backward:
        segment = segments.get(step.layer) if _is_local(step) else None
        if segment not in done:
            slots = {slot: _fresh(slot) for own in repeated[segment] for slot in own.writes}
            done[segment] = slots, {own.task: replace(own.task) for own in repeated[segment]}
            steps += [replace(_moved(own, *done[segment]), phase=RECOMPUTE) for own in repeated[segment]]
        steps.append(_moved(step, *done[segment]))
    return Passes(passes.forward, steps)


def _moved(step: Step, slots: Mapping[Slot, Slot], tasks: Mapping[Any, Any]) -> Step:
    """A repeat is a task of its own, so that backward gets its notes and not those of the first pass."""
    return replace(step.renamed(slots), task=tasks.get(step.task, step.task))


def _is_local(step: Step) -> bool:
    return isinstance(step, Compute) and not step.task.kernel.communicates


def _fresh(slot: Slot) -> Slot:
    return replace(slot, role=SCRATCH if slot.role == SCRATCH else RECOMPUTED, place=None)


def segments_of(graph: Graph, placement: Placement) -> dict[str, int]:
    """The segment of each layer that is recomputed. The whole graph decides, so all ranks agree."""
    stages: dict[tuple[int, int], dict[str, list[Node]]] = defaultdict(lambda: defaultdict(list))
    for node in graph.nodes:
        stages[placement.stage_of(node.layer)][node.layer].append(node)
    segments: dict[str, int] = {}
    for (_, in_flight), layers in stages.items():
        made, crossing = _bytes(list(layers.values()))
        cuts, before = _cuts(made, in_flight * crossing), len(segments)
        # The last segment's backward follows at once, unless other micro-batches come between.
        for i, layer in enumerate(list(layers)[: cuts[-2] if in_flight == 1 else None]):
            segments[layer] = before + max(cut for cut in cuts if cut <= i)
    return segments


def _bytes(layers: Sequence[Sequence[Node]]) -> tuple[np.ndarray, np.ndarray]:
    """For a cut before each layer: all that is made up to there, and what of that is read later."""
    last_read: dict[Tensor, int] = {x: i for i, own in enumerate(layers) for n in own for x in n.inputs}
    made, crossing = np.zeros((2, len(layers) + 1))
    for i, nodes in enumerate(layers):
        for y in (y for node in nodes for y in node.outputs):
            made[i + 1] += (nbytes := prod(y.shape) * y.dtype.itemsize)
            crossing[i + 1 : last_read.get(y, i) + 1] += nbytes
        # Of equal cuts, one before a matrix product is the least likely to be inside a fused kernel.
        crossing[i] *= 1 if any(node.flops() for node in nodes) else 1.01
    return made.cumsum(), crossing


def _cuts(made: np.ndarray, crossing: np.ndarray) -> list[int]:
    """Where segments begin and end, for the least bytes in all the cuts and the largest segment together."""

    def within(budget: float) -> list[int]:
        cost, previous = np.zeros(len(made)), [0] * len(made)
        for k, reach in enumerate(np.searchsorted(made, made[1:] - budget).tolist(), 1):
            previous[k] = (first := min(reach, k - 1)) + int(cost[first:k].argmin())
            cost[k] = cost[previous[k]] + crossing[k]
        cuts = [len(made) - 1]
        while cuts[-1]:
            cuts.append(previous[cuts[-1]])
        return cuts[::-1]

    choices = [within(made[-1] / count) for count in SEGMENT_COUNTS]
    return min(choices, key=lambda cuts: crossing[cuts].sum() + np.diff(made[cuts]).max())
