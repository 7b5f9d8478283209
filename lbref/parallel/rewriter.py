"""Builds one rank's graph, and knows every tensor's partition over all ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ..layers import Graph, Node, Tensor
from ..ops import Op, Scale
from ..ops.calls import describe_outputs
from .grid import Grid
from .layout import Layout
from .local import Idle
from .megatron import Features
from .partition import Partition
from .redistribute import Redistribute


class Rewriter:
    """Whether a node is added never depends on ``rank``, only what it does. So all ranks' graphs match."""

    def __init__(self, graph: Graph, layout: Layout, rank: int) -> None:
        self.layout, self.rank = layout, rank
        #: For each tensor of the whole graph, this rank's part of it.
        self.parts: dict[Tensor, Tensor] = {}
        #: For each weight that is read as shards, this rank's.
        self.shards: dict[Tensor, Tensor] = {}
        #: The whole graph's tensors that have a batch axis: not weights, moments, or what is made of those.
        self.batched = set(graph.inputs.values())
        #: What the axis "tensor" cuts, in the nodes that it does not split by position.
        self.features: Mapping[Node, Features] = {}
        #: Backends keep images with their channels last, so those travel best in that order.
        self.channels_last = any(node.axes and node.axes.signature.window for node in graph.nodes)
        #: By batch norm: how many values this rank's statistics come from, and its share of all the values.
        self.statistics: dict[str, tuple[int, float]] = {}
        #: Parts that differ between ranks, and stand for their mean with these weights once they are fetched.
        self.shares: dict[Tensor, float] = {}
        #: Each node, followed by those that were moved up to it. The first list has only such nodes.
        self._runs: list[list[Node]] = [[]]
        self._made: dict[Tensor, tuple[list[Node], range]] = {}
        self._fetched: dict[tuple[Tensor, Partition], Tensor] = {}
        self._count = 0
        self.begin(Node(None, (), (), ""), layout.world)

    def begin(self, node: Node, grid: Grid) -> None:
        """What follows replaces ``node``, which is to run on ``grid``."""
        self.node, self.grid = node, grid

    def take_nodes(self) -> list[Node]:
        """All that were added since the last call."""
        runs, self._runs, self._made = self._runs, [[]], {}
        return [node for run in runs for node in run]

    def part(self, name: str, dtype: Any, partition: Partition) -> Tensor:
        return Tensor(name, partition.local_shape(self.rank), dtype, partition)

    def source(self, x: Tensor, partition: Partition) -> Tensor:
        """Place a tensor that no node makes."""
        self.parts[x] = self.part(x.name, x.dtype, partition)
        return self.parts[x]

    def shard(self, key: str, x: Tensor) -> Tensor:
        self.shards[x] = self.part(key, x.dtype, self.layout.shardings[key].shards)
        return self.shards[x]

    def emit(
        self, op: Op, inputs: Sequence[Any], partitions: Sequence[Any], dtypes: Sequence[Any], run: Any = None
    ) -> tuple[Tensor, ...]:
        """Add a node. An output whose partition is None is this rank's own affair."""
        name, self._count = f"{self.node.layer}:{self._count}", self._count + 1
        outputs = tuple(
            self.part(f"{name}.{i}" if i else name, dtype, partition)
            if partition
            else Tensor(name, *describe_outputs(op, inputs)[i])
            for i, (dtype, partition) in enumerate(zip(dtypes, partitions))
        )
        if run is None:
            self._runs.append(run := [])
        run.append(
            Node(
                op,
                tuple(inputs),
                outputs,
                self.node.layer,
                self.node.backend,
                self.node.precision if type(op) is type(self.node.op) else None,
            )
        )
        self._made.update(dict.fromkeys(outputs, (run, self.grid.ranks)))
        return outputs

    def compute(
        self, op: Any, inputs: Sequence[Any], *partitions: Partition, dtypes: Sequence[Any] = ()
    ) -> tuple[Tensor, ...]:
        """Apply ``op`` on the ranks that have a box of its first output. The others idle."""
        dtypes = dtypes or [y.dtype for y in self.node.outputs] * len(partitions)
        if partitions[0].boxes[self.rank] is None:
            shapes = tuple(partition.local_shape(self.rank) for partition in partitions)
            op = Idle(shapes, tuple(dtypes[: len(shapes)]), op.differentiable)
        return self.emit(op, inputs, partitions, dtypes)

    def exchange(
        self,
        parts: Sequence[Tensor],
        sources: Sequence[Partition],
        target: Partition,
        purpose: str,
        run: Any = None,
        halo: bool = False,
    ) -> Tensor:
        purpose = f"{purpose} for {self.node.layer}"
        op = Redistribute(tuple(sources), (target,), self.rank, purpose, halo, self.channels_last)
        return self.emit(op, parts, [target], [parts[0].dtype], run)[0]

    def fetch(self, x: Any, wanted: Partition, purpose: str = "shuffle", halo: bool = False) -> Any:
        """A part, moved if need be to the partition ``wanted``. An absent input stays None."""
        if x in self.shares:
            (x,) = self.emit(Scale(self.shares[x]), [x], [replace(x.partition, partial=True)], [x.dtype])
        if x is None or x.partition.serves(wanted):
            return x
        if (x, wanted) not in self._fetched:
            # A sub-grid gets its input as soon as that exists: later, the senders are busy with a branch.
            run, ranks = self._made.get(x, (self._runs[0], self._stored_on(x)))
            early = len(self.grid.ranks) < self.grid.size and ranks != self.grid.ranks
            purpose = "reduce" if x.partition.partial else purpose
            self._fetched[x, wanted] = self.exchange(
                [x], [x.partition], wanted, purpose, run if early else None, halo
            )
        return self._fetched[x, wanted]

    def _stored_on(self, x: Tensor) -> range | None:
        """The sub-grid of a weight."""
        owner = self.layout.network.owners.get(x.name)
        return owner and self.layout.ranks(self.layout.network.name(owner[0]))

    def input(self, position: int, wanted: Partition, purpose: str = "shuffle", halo: bool = False) -> Any:
        """An input of the node, in the partition ``wanted``."""
        return self.fetch(self.parts.get(self.node.inputs[position]), wanted, purpose, halo)

    def store(self, x: Tensor, home: Partition) -> Tensor:
        """Bring a tensor of the whole graph to just the partition that the training state has room for."""
        part = self.fetch(self.parts[x], home)
        self.parts[x] = (
            part if part.partition == home else self.exchange([part], [part.partition], home, "store")
        )
        return self.parts[x]
