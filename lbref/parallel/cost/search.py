"""Mixing strategies by layer.

A mix costs its layers' prices plus the shuffles between them, so the best is a shortest path through the
layers. Under a memory limit, bytes get a price too, which is raised until the mix fits.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from math import inf

from ...layers import Input, ParallelStrategy, ancestry
from ...layers.strategy import Strategies
from ...ops import Shape
from ...ops.boxes import intersect, volume
from ...schedule.compile.schedule import lower_request
from ..grid import Grid
from ..layout import Layout
from ..machine import CostModel
from .estimate import Bill, predicted
from .trace import Trace
from .workload import Workload


@dataclass(frozen=True, eq=False)
class Option:
    """A strategy for the whole network, and the bills of ``work`` under it on some ranks."""

    layout: Layout
    work: Workload
    bills: Mapping[int, Bill]

    @cached_property
    def trace(self) -> Trace:
        return predicted(self.layout.size, self.bills)

    @property
    def seconds(self) -> float:
        return self.trace.seconds

    def price(self, layers: list[str], per_byte: float) -> float:
        return max(sum(b.seconds[x] + per_byte * b.nbytes[x] for x in layers) for b in self.bills.values())

    def strategy(self, layer: str) -> ParallelStrategy:
        grid = self.layout.grids[layer]
        fields = {f"{axis}_groups": grid.groups[axis] for axis in grid.axes}
        fields |= {f"{axis}_splits": n for axis, n in grid.splits.items() if n < grid.groups[axis]}
        stage = self.layout.default.zero_stage if self.layout.network.layers[layer].weights else 0
        return ParallelStrategy(**fields, zero_stage=stage)  # type: ignore[arg-type]


class Search:
    """A block is a layer with a kernel or matrix, and those after it. It is split as one, to stay fused."""

    def __init__(self, costs: CostModel, work: Workload) -> None:
        self.costs, network = costs, work.network
        request = work.request
        needed = ancestry([*request.results, *request.loss_layers(network)])
        lowered = lower_request(network, request._replace(results=tuple(needed)), work.shapes)
        self.shapes = {network.name(layer): y.shape for layer, y in lowered.results.items()}
        self.network, self.passes = network, 2 if request.seeds else 1
        self.samples = max([1, *[shape[0] for shape in work.shapes.values()]])
        self._move = cache(self._move_price)
        self.blocks: list[list[str]] = []
        self.place: dict[str, int] = {}
        for name, layer in network.layers.items():
            if not isinstance(layer, Input):  # which is split as its reader wants
                before = [self.place[p] for p in map(network.name, layer.parents) if p in self.place]
                if not before or any(len(weight.shape) > 1 for weight in layer.weights.values()):
                    self.blocks.append([])
                    before = [len(self.blocks) - 1]
                self.place[name] = max(before)
                self.blocks[max(before)].append(name)

    def strategies(self, path: list[Option]) -> Strategies:
        """A layer that has a strategy of its own keeps it."""
        grids, layers = path[0].layout.grids, self.network.layers
        free = [name for name in self.place if name in grids and not layers[name].parallel_strategy]
        by_layer, options = (
            {name: path[self.place[name]].strategy(name) for name in free},
            path[0].work.options,
        )
        default = path[0].layout.default if len(set(path)) == 1 else None
        return Strategies(by_layer, default, options.micro_batches, options.recompute)

    def paths(self, options: list[Option], limit: float) -> Iterator[list[Option]]:
        """The quickest mix. With a limit, ever smaller ones follow."""
        yield self._shortest(options, 0)
        if limit < inf:
            seconds = min(option.seconds for option in options)
            yield from (self._shortest(options, seconds / limit * 2.0**k) for k in range(-6, 12))

    def _shortest(self, options: list[Option], per_byte: float) -> list[Option]:
        """Viterbi's algorithm. It is exact for a chain; a skip is priced on the paths that survive."""
        best: list[tuple[float, list[Option]]] = [(0, [])]
        for block in self.blocks:
            extended = []
            for option in options:
                ways = [(cost + self._shuffles(path, option, block), path) for cost, path in best]
                cost, path = min(ways, key=lambda way: way[0])
                extended.append((cost + option.price(block, per_byte), [*path, option]))
            best = extended
        return min(best, key=lambda way: way[0])[1]

    def _shuffles(self, path: list[Option], option: Option, block: list[str]) -> float:
        """What it adds to a block's price if the earlier blocks follow ``path`` rather than ``option``."""
        seconds, grids = 0.0, option.layout.grids
        for name in block:
            for parent in map(self.network.name, self.network.layers[name].parents):
                if (
                    self.place.get(parent, inf) < len(path)
                    and name in grids
                    and parent in grids
                    and name in self.shapes
                ):
                    other, shape = path[self.place[parent]].layout.grids[parent], self.shapes[parent]
                    seconds += self._move(other, grids[name], shape) - self._move(
                        grids[parent], grids[name], shape
                    )
        return self.passes * seconds

    def _move_price(self, source: Grid, target: Grid, shape: Shape) -> float:
        """A rough price, from the first rank's boxes. The mix that wins is priced in full afterwards."""
        if source == target:
            return 0
        had, wanted = (grid.activation(shape).boxes[grid.ranks[0]] for grid in (source, target))
        most, kept = max(volume(had), volume(wanted)), volume(intersect(had, wanted))
        itemsize, peers = self.network.dtype.itemsize, most // max(kept, 1) - 1
        return self.costs.transfer(peers, itemsize * (most - kept), True) + self.costs.kernel(
            0, 4 * itemsize * most
        )
