"""From strategies to ranks: the grid of each layer, and the home of each weight."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

from ..layers import Input, Layer, Network, Node, ParallelStrategy, Part
from ..layers.graph import blame
from ..layers.strategy import AXES
from ..ops.axes import UNNAMED
from ..ops.base import require
from ..schedule.compile.trial import require_true_axes
from .grid import FEATURES, GRID_AXES, Grid, grid_axes, letters_cut
from .megatron import Features, cut_features
from .partition import Partition
from .pipeline import Pipeline
from .sharding import Sharding
from .split import Split


def _letters(layer: Layer, node: Node, features: Features | None = None) -> dict[str, str]:
    """``letters_cut``, for a node of the layer's sketch."""
    weights = layer.sketch.weights.values()
    batched = [i for i, x in enumerate(node.inputs) if x and x not in weights]
    return letters_cut(node, node.axes.inputs[batched[0]] if node.axes and batched else None, features)


def layer_axes(layer: Layer) -> set[str]:
    """The grid axes that a layer can use: those of its last op that reads a weight, or else its last op."""
    nodes, weights = layer.sketch.nodes, set(layer.sketch.weights.values())
    if nodes:
        usable = set(_letters(layer, [*nodes, *[n for n in nodes if weights.intersection(n.inputs)]][-1]))
        return (
            usable.intersection(AXES) if layer.sketch.updates else usable
        )  # the moments' rule has no others
    labels = isinstance(layer, Input) and layer.integer  # which have positions, but no channels
    return grid_axes(len(layer.dims) + 1 + labels, whole=[1] * labels)


class Layout:
    """Where a network runs and keeps its weights on ``size`` ranks. No batch and no communicator is needed.

    ``default`` is the model's strategy. ``strategies`` replaces layers' own, by name.
    """

    def __init__(
        self,
        network: Network,
        size: int,
        default: ParallelStrategy | None = None,
        strategies: Mapping[str, ParallelStrategy] = {},
        micro_batches: int = 1,
    ) -> None:
        self.network, self.size, self.default = network, size, default or ParallelStrategy()
        self.strategies = {network.layer(name): strategy for name, strategy in strategies.items()}
        require(not self.default.sub_branch_tag, "sub_branch_tag is for layers, not for a whole model")
        self.world = Grid.of(self.default, size).keeping({"sample"})
        self.sub_grids = sub_grids(filter(None, map(self.strategy, network.names)), size)
        self.micro_batches, staged = micro_batches, self.default.pipeline_groups > 1 and size > 1
        self.pipeline = Pipeline(network, self.default, size, micro_batches) if staged else None
        require(
            not (staged and self.sub_grids), "a pipeline's stages are sub-grids, so give no sub_branch_tag"
        )
        self.tags: dict[Layer, int] = {}
        #: By layer name.
        self.grids: dict[str, Grid] = {}
        self.include(network.names)
        for layer in reversed(network.names):  # so that the first reader of an input decides
            for parent in layer.parents:
                if isinstance(parent, Input) and not self.strategy(parent):
                    reader = self.grids[network.name(layer)]
                    self.grids[network.name(parent)] = reader.keeping(layer_axes(parent))
        self._features = self._cut_features()
        #: By weight key: the part that each rank's ops read. Without ZeRO, the rank stores just that.
        self.homes = {key: self._home(*owner) for key, owner in network.owners.items()}
        if self.pipeline:
            self._copy_tied_weights()
        #: The same, for the weights whose copies ZeRO shards.
        self.shardings = {
            key: Sharding(stage, home)
            for key, home in self.homes.items()
            if (stage := self._zero_stage(*network.owners[key])) and home.shape and home.terms.partial
        }

    @classmethod
    def of(cls, network: Network, size: int, given: Any, micro_batches: int = 1) -> "Layout":
        """From what a model takes as its ``parallel_strategy``: a default, or strategies by layer."""
        default, strategies = (
            (getattr(given, "default", None), given) if isinstance(given, Mapping) else (given, {})
        )
        return cls(network, size, default, strategies, micro_batches)

    def strategy(self, layer: Layer) -> ParallelStrategy | None:
        return self.strategies.get(layer, layer.parallel_strategy)

    def include(self, more: Iterable[Layer]) -> None:
        """Give grids to further layers, such as metrics. Parents come first."""
        for layer in more:
            name, own = self.network.name(layer), self.strategy(layer)
            inherited = {self.tags[parent] for parent in layer.parents}
            stays = len(inherited) == 1 and not (own and own.enable_subgraph)
            self.tags[layer] = (own and own.sub_branch_tag) or (inherited.pop() if stays else 0)
            ranks = self.sub_grids.get(self.tags[layer], self.world.ranks)
            ranks = self.pipeline.ranks(layer) if self.pipeline else ranks
            if name not in self.grids and not isinstance(layer, Part):
                with blame(name):
                    self.grids[name] = self._grid(layer, ranks)

    def _grid(self, layer: Layer, ranks: range) -> Grid:
        own, usable = self.strategy(layer), layer_axes(layer)
        if own is None:
            try:
                grid = Grid.of(self.default, self.size, ranks)
            except ValueError:  # the default does not fit this sub-grid
                grid = Grid.of(ParallelStrategy(), self.size, ranks)
        else:
            require(own.pipeline_groups < 2, "pipeline_groups is for a whole model, not for a layer")
            grid = Grid.of(own, self.size, ranks)
            asked = (grid.axes - {"sample"}) | {axis for axis in GRID_AXES if own.groups(axis) > 1}
            cannot, can = (
                " or ".join(a for a in GRID_AXES if a in axes) for axes in (asked - usable, usable)
            )
            why = f"only by {can}" if can else "since its op's declare_axes allows no split"
            require(asked <= usable, f"it cannot be split by {cannot}, {why}")
        grid = grid.keeping(usable)
        for node in layer.sketch.nodes:
            letters = _letters(layer, node)
            cut = grid.keeping(letters).splits
            require_true_axes(node, {letter for axis, letter in letters.items() if cut[axis] > 1})
        return grid

    def cuts_features(self, name: str) -> str | None:
        """A layer's name, if its grid has the axis "tensor"."""
        return name if "tensor" in self.grids.get(name, self.world).axes else None

    def _cut_features(self) -> dict[Node, Features]:
        """For the nodes of the layers' sketches, joined up."""
        nodes, names, same, outputs = [], [], dict[Any, Any](), dict[Layer, Any]()
        for layer, name in self.network.names.items():
            same |= {x: outputs[layer.operands[int(i)]] for i, x in layer.sketch.inputs.items()}
            whole, index = (layer.operands[0], layer.index) if isinstance(layer, Part) else (layer, 0)
            y = whole.sketch.results.get(index, layer)  # an input stands for itself
            outputs[layer] = same.get(y, y)
            nodes += layer.sketch.nodes
            names += [self.cuts_features(name)] * len(layer.sketch.nodes)
        found = cut_features(nodes, names, [outputs[x] for x in self.network.inputs.values()], same)
        for node, features in found.items():
            with blame(names[nodes.index(node)] or ""):
                require_true_axes(node, {features.letter})
        return found

    def _home(self, layer: Layer, key: str) -> Partition:
        """A weight whose features are cut is sharded as its op reads it. LBANN's axes copy the vectors."""
        grid, weight = self.grids[self.network.name(layer)], layer.sketch.weights[key]
        node = next((node for node in layer.sketch.nodes if weight in node.inputs), None)
        if node and node.axes:
            x, features = node.axes.inputs[node.inputs.index(weight)], self._features.get(node)
            letters = _letters(layer, node, features)
            own = {axis: letter for axis, letter in letters.items() if letter in x.along}
            vector = len(x.along) == 1 and x.along[0] not in UNNAMED
            if (grid.axes.intersection(FEATURES, own) and not vector) or (features and "tensor" in own):
                return Split.of(grid.keeping(letters), own, node.axes.sizes, features).partition(x)
        return grid.copies(weight.shape)

    def _zero_stage(self, layer: Layer, key: str) -> int:
        """The layer's own, or else the model's. Running statistics have no gradient, and stay whole."""
        own = self.strategy(layer)
        return 0 if key in layer.sketch.updates else (own and own.zero_stage) or self.default.zero_stage

    def ranks(self, name: str) -> range:
        """The sub-grid of a layer."""
        return self.grids.get(name, self.world).ranks

    def describe(self, name: str) -> str:
        """A layer's grid, what its axis "tensor" cuts, and its stage of ZeRO."""
        layer = self.network.layers.get(name)
        keys = [self.network.keys[weight] for weight in layer.weights.values()] if layer is not None else []
        stages = {self.shardings[key].stage for key in keys if key in self.shardings}
        sums = {
            self._features[node].letter not in node.axes.outputs[0].letters
            for node in (() if layer is None else layer.sketch.nodes)
            if node in self._features and node.axes
        }
        how = " then ".join(
            words for summed, words in ((False, "features"), (True, "partial sums")) if summed in sums
        )
        how = f" ({how or 'positions'})" * bool(self.cuts_features(name))
        return str(self.grids.get(name, "")) + how + "".join(f", ZeRO-{stage}" for stage in sorted(stages))

    def _copy_tied_weights(self) -> None:
        """Each stage that reads a weight keeps a copy, if it would cut it alike. Otherwise it fetches it."""
        for layer in self.network.names:
            for own, weight in layer.weights.items():
                home, wanted = self.homes[key := self.network.keys[weight]], self._home(layer, own)
                pairs = list(zip(home.boxes, wanted.boxes))
                alike = all(None in pair for pair in pairs) and {*wanted.boxes, None} == {*home.boxes, None}
                # From stage 2 on, ZeRO would have the two stages meet for every micro-batch.
                if alike and self._zero_stage(*self.network.owners[key]) < 2:
                    self.homes[key] = Partition(home.shape, tuple(b if a is None else a for a, b in pairs))

    def joins_collectively(self, name: str) -> bool:
        layer = self.network.layers.get(name)
        return ((layer is not None and self.strategy(layer)) or self.default).collective_join


def sub_grids(strategies: Iterable[ParallelStrategy], size: int) -> dict[int, range]:
    """Consecutive ranks for each tag. Tags without a percentage share what is left; each gets a rank."""
    shares: dict[int, float] = {}
    for strategy in strategies:
        tag, share = strategy.sub_branch_tag, strategy.sub_branch_resource_percentage
        require(tag or not share, "sub_branch_resource_percentage needs a sub_branch_tag")
        known = shares.get(tag) or share
        require(share in (0, known), f"sub-grid {tag} is given both {known}% and {share}% of the ranks")
        shares[tag] = known
    tags, left = sorted(shares.keys() - {0}), 100 - sum(shares.values())
    unset = sum(not shares[tag] for tag in tags)
    require(left >= bool(unset), f"the sub-grids {tags} ask for more than 100% of the ranks")
    if len(tags) > size:
        return {tag: range(i % size, i % size + 1) for i, tag in enumerate(tags)}
    grids, start = {}, 0
    for i, reached in enumerate(itertools.accumulate(shares[tag] or left / unset for tag in tags)):
        stop = min(max(round(size * reached / 100), start + 1), size - len(tags) + i + 1)
        grids[tags[i]], start = range(start, stop), stop
    return grids
