"""Every rank takes all the stages' steps in the order of one timetable, and idles through those of others.

So any two ranks start their messages in the same order, and a schedule that has a timetable cannot hang.
"""

from collections.abc import Sequence
from dataclasses import replace
from math import prod
from typing import Any

from ...layers import Graph, Layer, Network, Node, ParallelStrategy, Tensor
from ...ops.base import require
from ...schedule.compile.steps import BACKWARD, FORWARD, Passes, Step
from ..redistribute import Redistribute, Start, Wait
from .stages import runs_of_layers
from .timetable import Timetable, Work


class Pipeline:
    """That of ``strategy`` on ``size`` ranks."""

    def __init__(self, network: Network, strategy: ParallelStrategy, size: int, micro_batches: int) -> None:
        self.stages = stages = strategy.pipeline_groups
        needed = prod(count or 1 for name, count in vars(strategy).items() if name.endswith("_groups"))
        require(size % needed == 0, f"{strategy!r} needs a multiple of {needed} ranks, not {size}")
        self.network, self.width = network, size // stages
        self.timetable = Timetable(strategy.pipeline_schedule, stages, micro_batches)
        self.last = stages * self.timetable.chunks - 1
        runs = runs_of_layers(network, self.last + 1, strategy.pipeline_cuts)
        self._runs = {network.name(layer): run for layer, run in runs.items()}

    def run(self, layer: str) -> int:
        """The run that a layer is in. The objective and metrics from outside the network join the last."""
        return self._runs.get(layer, self.last)

    def stage_of(self, layer: str) -> tuple[int, int]:
        return self.run(layer), self.timetable.live[self.run(layer) % self.stages]

    def ranks(self, layer: Layer) -> range:
        stage = self.run(self.network.name(layer)) % self.stages
        return range(stage * self.width, (stage + 1) * self.width)

    def sorted(self, graph: Graph) -> Graph:
        """With one run after another."""
        return replace(graph, nodes=sorted(graph.nodes, key=lambda node: self.run(node.layer)))

    def with_transfers(self, graph: Graph) -> Graph:
        """An exchange between stages starts at the end of one run, and is waited for as the other begins."""
        makers = {x: name for name, x in graph.inputs.items()}
        makers |= {x: self.network.name(self.network.owners[key][0]) for key, x in graph.weights.items()}
        makers |= {y: node.layer for node in graph.nodes for y in node.outputs}
        placed = []
        for node in graph.nodes:
            op, run = node.op, self.run(node.layer)
            maker = makers.get(node.inputs[0]) if _between_stages(op) else None
            if maker is None or self.run(maker) >= run:
                placed.append(((run, 1), node))
            else:
                (y,) = node.outputs
                mail = Tensor(f"{y.name}:mail", (op.mail_size,), y.dtype)
                placed.append(((self.run(maker), 2), Node(Start(op), node.inputs, (mail,), maker)))
                placed.append(((run, 0), Node(Wait(op), (mail,), (y,), node.layer)))
        return replace(graph, nodes=[node for _, node in sorted(placed, key=lambda pair: pair[0])])

    def interleave(self, micro_batches: Sequence[Passes]) -> list[Step]:
        """Of steps with the same start, waits come first: data moves only while both ranks attend to it."""
        timed = []
        for i, passes in enumerate(micro_batches):
            for phase, steps, waits in (FORWARD, passes.forward, Wait), (BACKWARD, passes.backward, Start):
                for step in steps:
                    op, run = step.task and step.task.node.op, self.run(step.layer)
                    arrival = isinstance(op, waits) and _between_stages(op.exchange)
                    timed.append(((self.timetable.starts[Work(phase, i, run)], not arrival, run), step))
        return [step for _, step in sorted(timed, key=lambda pair: pair[0])]


def _between_stages(op: Any) -> bool:
    """Whether it moves one tensor, and no rank both sends and receives."""
    if not isinstance(op, Redistribute) or len(op.sources) > 1 or op.halo:
        return False
    return all(None in pair for pair in zip(op.sources[0].boxes, op.targets[0].boxes))
