"""Picking a strategy for each layer.

Every candidate is first priced for the whole network, which gives the price of each layer under it. A mix
costs its layers' prices plus the shuffles between them, so the best is a shortest path through the layers.
Under a memory limit, bytes get a price too, which is raised until the mix fits.
"""

import itertools
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from math import inf, isqrt, prod

from ...layers import Input, Network, ParallelStrategy, ancestry
from ...layers.strategy import AXES
from ...ops import Shape
from ...ops.base import require
from ...ranks.comm import Communicator
from ...schedule.compile.schedule import lower_request
from ...viz.style import Table
from ..grid import FEATURES, Grid
from ..layout import Layout, layer_axes
from ..partition import intersect, volume
from .estimate import Bill, affordable, bills, estimate, followed_ranks, predicted, typical_ranks
from .machine import CostModel
from .trace import Trace
from .workload import Workload

#: At most this many divisors of the number of ranks are tried.
DIVISORS = 5
#: This many strategies, the best by the formula alone, are looked at more closely.
SHORTLIST = 6
#: A mix must be predicted to take less than this share of the best plain strategy's time.
MARGIN = 0.97

Strategies = dict[str, ParallelStrategy]


@dataclass(frozen=True, repr=False)
class Choice:
    """``strategies`` is by layer, for ``Model(parallel_strategy=...)``, and ``prediction`` is its trace.

    ``alternatives`` has the prediction for each of the shortlisted strategies, as the whole model's default.
    """

    strategies: Strategies
    prediction: Trace
    alternatives: dict[ParallelStrategy, Trace]

    @property
    def summary(self) -> str:
        """The runs of layers that are split alike."""
        runs = []
        for strategy, layers in itertools.groupby(self.strategies, self.strategies.__getitem__):
            first, *others = layers
            grid = Grid.of(strategy, prod(map(strategy.groups, AXES)))
            runs.append(f"{' to '.join([first, *others[-1:]])} by {grid}")
        return "; ".join(runs)

    def table(self) -> Table:
        size, source = self.prediction.size, self.prediction.source
        traces = {"chosen": self.prediction} | {
            str(Grid.of(s, size)): t for s, t in self.alternatives.items()
        }
        rows = [(name, 1e3 * trace.seconds, trace.peak_memory) for name, trace in traces.items()]
        caption = f"Chosen for {size:,} rank{'s' * (size > 1)}: {self.summary}. All figures are {source}."
        return Table(("strategy", "ms a step", "bytes a rank"), rows, caption)

    def __repr__(self) -> str:
        return repr(self.table())

    def _repr_html_(self) -> str:
        return self.table()._repr_html_()


def candidates(network: Network, size: int, samples: int) -> Iterator[ParallelStrategy]:
    """For each divisor, that many ranks along one axis, or spread over all spatial or both feature axes."""
    usable = set().union(*[layer_axes(x) for x in network.names if not isinstance(x, Input)])
    spatial = [axis for axis in AXES[1:] if axis in usable and axis not in FEATURES]
    families = [spatial[:1], spatial[:2], spatial, *[[axis] for axis in spatial], FEATURES, *zip(FEATURES)]
    counts = [count for count in range(2, size + 1) if size % count == 0]
    if len(counts) > DIVISORS:  # some of those that leave no rank without a sample
        counts = [count for count in counts if size // count <= samples]
        counts = [counts[(len(counts) - 1) * i // (DIVISORS - 1)] for i in range(DIVISORS)]
    for count in counts:
        # With many ranks, thin slices along a single spatial axis lose to boxes.
        for axes in filter(None, families if count <= 4 else [spatial, FEATURES, *zip(FEATURES)]):
            groups = dict.fromkeys(axes, 1)
            for prime in reversed(list(_primes(count))):
                groups[min(axes, key=groups.__getitem__)] *= prime
            yield ParallelStrategy(**{f"{axis}_groups": n for axis, n in groups.items() if n > 1})  # type: ignore[arg-type]


def _primes(number: int) -> Iterator[int]:
    while number > 1:
        yield (prime := next((p for p in range(2, isqrt(number) + 1) if number % p == 0), number))
        number //= prime


@dataclass(frozen=True, eq=False)
class Option:
    """A strategy for the whole network, and its bills on some ranks."""

    layout: Layout
    bills: Mapping[int, Bill]

    @property
    def seconds(self) -> float:
        return max(bill.seconds.total() for bill in self.bills.values())

    def price(self, layers: list[str], per_byte: float) -> float:
        return max(sum(b.seconds[x] + per_byte * b.nbytes[x] for x in layers) for b in self.bills.values())

    def strategy(self, layer: str) -> ParallelStrategy:
        grid = self.layout.grids[layer]
        fields = {f"{axis}_groups": grid.groups[axis] for axis in grid.axes}
        fields |= {f"{axis}_splits": n for axis, n in grid.splits.items() if n < grid.groups[axis]}
        return ParallelStrategy(**fields)  # type: ignore[arg-type]


def choose(live: Communicator | None, costs: CostModel, work: Workload, size: int, limit: float) -> Choice:
    network, search = work.network, Search(costs, work)

    def sketch(strategy: ParallelStrategy | None) -> Option:
        layout = Layout(network, size, strategy)
        return Option(layout, bills(None, costs, work, layout, typical_ranks(layout)))

    def refined(option: Option) -> Option:
        layout, ranks = option.layout, followed_ranks(option.layout)
        known = not live and ranks == list(option.bills)
        return option if known else Option(layout, bills(live, costs, work, layout, ranks))

    sketches = [sketch(None)]
    for strategy in dict.fromkeys(candidates(network, size, search.samples)):
        with suppress(ValueError):  # some layer cannot be split in this way
            sketches.append(sketch(strategy))
    # The shortlist has the quickest, and all that the formula's own mixes use.
    sketches.sort(key=lambda option: option.seconds)
    quickest = [option for option in sketches[:SHORTLIST] if option.seconds <= 3 * sketches[0].seconds]
    shortlist = dict.fromkeys(itertools.chain(quickest, *search.paths(sketches, limit)))
    if not all(affordable(option.seconds, option.bills[0].memory.total) for option in shortlist):
        live = None  # so that timed kernels do not compete with the formula's
    options = list(map(refined, shortlist))
    plain = {option.layout.default: predicted(size, option.bills) for option in options}

    tried = [(search.strategies([o] * len(search.blocks)), plain[o.layout.default], 1.0) for o in options]
    for path in search.paths(options, limit):
        strategies = search.strategies(path)
        if all(strategies != known for known, *_ in tried):
            mixed = estimate(live, costs, work, Layout(network, size, None, strategies))
            tried.append((strategies, mixed, 1 / MARGIN))
            if mixed.peak_memory <= limit:
                break
    least = min(trace.peak_memory for _, trace, _ in tried)
    require(least <= limit, f"no strategy fits in {limit:,.0f} bytes on {size} ranks; the least is {least:,}")
    fitting = [each for each in tried if each[1].peak_memory <= limit]
    strategies, prediction, _ = min(fitting, key=lambda each: each[1].seconds * each[2])
    return Choice(strategies, prediction, dict(sorted(plain.items(), key=lambda item: item[1].seconds)))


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
        return {name: path[self.place[name]].strategy(name) for name in free}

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
