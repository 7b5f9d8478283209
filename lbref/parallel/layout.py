"""From strategies to ranks: the grid of each layer, and the home of each weight."""

import itertools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from .. import layers, ops
from ..layers import Layer, Network, ParallelStrategy, Part
from ..layers.base import fill
from ..layers.graph import blame
from ..layers.strategy import AXES
from ..ops import Shape
from ..ops.base import array_axis, as_tuple, require
from .grid import FEATURES, Grid, axes_of
from .partition import Partition

#: By exact type, here and below: a subclass may define other maths, so it is split by sample only.
SPLIT_ANYHOW = {
    *(ops.Convolution, ops.Deconvolution, ops.Pooling, ops.EntrywiseScaleBias, ops.ChannelwiseScaleBias),
    *(ops.Moments, ops.Normalize, ops.Identity, ops.StopGradient, ops.Slice, ops.Concatenation, ops.Cast),
    *(ops.MeanSquaredError, ops.CrossEntropy, ops.Constant, ops.DropoutMask),
}
OVER_CLASSES = {ops.Softmax, ops.LogSoftmax, ops.ArgMax, ops.SoftmaxCrossEntropy, ops.CategoricalAccuracy}


def op_axes(op: Any, ndim: int, ragged: bool = False) -> set[str]:
    """The grid axes along which ``op`` can be split, if its first input has ``ndim`` axes."""
    if type(op) in SPLIT_ANYHOW or isinstance(op, ops.Entrywise):
        return axes_of(ndim)
    if type(op) in OVER_CLASSES and op.axis is not None and not ragged:
        return axes_of(ndim, whole=[array_axis(op.axis, ndim)])
    return axes_of(min(ndim, 2 if type(op) in (ops.FullyConnected, ops.ChannelwiseFullyConnected) else 1))


def layer_axes(layer: Layer) -> set[str]:
    ndim = len((layer.parents or [layer])[0].dims) + 1
    if isinstance(layer, layers.Input) and layer.integer:  # labels have positions, but no channels
        return axes_of(ndim + 1, whole=[1])
    if isinstance(layer, layers.Input | layers.Constant | layers.Dropout | layers.BatchNormalization):
        return axes_of(ndim)
    return op_axes(getattr(layer, "op", None), ndim, ragged=len(layer.parents) > 2)


def mixes_samples(layer: Layer) -> bool:
    """Whether a user's op gives a sample another result alone than in a batch, as a batch norm does."""
    if not isinstance(layer, layers.Apply) or isinstance(layer.op, ops.Entrywise):
        return False
    rng, free = np.random.default_rng(0), max(parent.dims.count(None) for parent in (layer, *layer.parents))
    size = layer.probes.get(min(free, 2), (0,))[0]
    shapes = [((2, *fill(p.dims, size)), p.output_types[0][1]) for p in layer.parents]
    batch = [rng.uniform(0.1, 0.9, shape).astype(dtype) for shape, dtype in shapes]
    weights = [rng.uniform(0.1, 0.9, weight.shape) for weight in layer.weights.values()]
    try:
        with np.errstate(all="ignore"):
            both, alone = (as_tuple(layer.op.compute(*[x[i:] for x in batch], *weights)[0]) for i in (0, 1))
    except ValueError:  # it refuses a lone sample, or these values, so nothing shows that it can be split
        return True
    return not all(np.allclose(y[1:], other, 1e-9, 1e-12, equal_nan=True) for y, other in zip(both, alone))


def shards(op: Any, grid: Grid, shape: Shape, channels: int) -> Partition:
    """The part of its kernel, matrix, or entrywise scale and bias that each rank needs for ``op``."""
    if type(op) is ops.EntrywiseScaleBias:
        return grid.cut(shape, {i - 1: axes for i, axes in grid.cuts(len(shape) + 1).items() if i})
    if type(op) is ops.FullyConnected:
        return grid.cut(shape, {0: ["filter"], 1: ["channel"]}, units={1: shape[1] // channels})
    if op.groups > 1:  # groups have nothing to say to each other, so each rank takes whole ones
        return grid.cut(shape, {0: FEATURES}, units={0: shape[0] // op.groups})
    rows, columns = FEATURES if type(op) is ops.Deconvolution else reversed(FEATURES)
    return grid.cut(shape, {0: [rows], 1: [columns]})


#: Which of its weights a layer shards, when its channels or filters are split.
SHARDED = {
    ops.Convolution: slice(1),
    ops.Deconvolution: slice(1),
    ops.FullyConnected: slice(1),
    ops.EntrywiseScaleBias: slice(2),
}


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
    ) -> None:
        self.network, self.size, self.default = network, size, default or ParallelStrategy()
        self.strategies = {network.layer(name): strategy for name, strategy in strategies.items()}
        require(not self.default.sub_branch_tag, "sub_branch_tag is for layers, not for a whole model")
        self.world = Grid.of(self.default, size).keeping(())
        self.sub_grids = sub_grids(filter(None, map(self.strategy, network.names)), size)
        self.tags: dict[Layer, int] = {}
        #: By layer name.
        self.grids: dict[str, Grid] = {}
        self.include(network.names)
        for layer in reversed(network.names):  # so that the first reader of an input decides
            for parent in layer.parents:
                if isinstance(parent, layers.Input) and not self.strategy(parent):
                    reader = self.grids[network.name(layer)]
                    self.grids[network.name(parent)] = reader.keeping(layer_axes(parent))
        #: By weight key: who stores which part of the weight, its gradient and its optimizer state.
        self.homes = {key: self._home(*owner) for key, owner in network.owners.items()}

    @classmethod
    def of(cls, network: Network, size: int, given: Any) -> "Layout":
        """From what a model takes as its ``parallel_strategy``: a default, or strategies by layer."""
        return cls(network, size, None, given) if isinstance(given, Mapping) else cls(network, size, given)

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
            if name not in self.grids and not isinstance(layer, Part):
                with blame(name):
                    self.grids[name] = self._grid(layer, ranks)

    def _grid(self, layer: Layer, ranks: range) -> Grid:
        own, usable = self.strategy(layer), layer_axes(layer)
        if mixes_samples(layer):
            cuts = own and any(own.splits(axis) > 1 for axis in AXES)
            require(not cuts, "its op mixes samples, so it cannot be split")
            own = ParallelStrategy(sample_groups=len(ranks), sample_splits=1)
        if own is None:
            try:
                return Grid.of(self.default, self.size, ranks).keeping(usable)
            except ValueError:  # the default does not fit this sub-grid
                return Grid.of(ParallelStrategy(), self.size, ranks)
        grid = Grid.of(own, self.size, ranks)
        asked = grid.axes | {axis for axis in AXES if own.groups(axis) > 1}
        cannot, can = (" or ".join(a for a in AXES if a in axes) for axes in (asked - usable, usable))
        require(asked <= usable, f"it cannot be split by {cannot}, only by {can}")
        return grid

    def _home(self, layer: Layer, key: str) -> Partition:
        grid, shape = self.grids[self.network.name(layer)], layer.weights[key].shape
        op = getattr(layer, "op", None)
        if grid.axes.intersection(FEATURES) and key in list(layer.weights)[SHARDED.get(type(op), slice(0))]:
            return shards(op, grid, shape, layer.parents[0].dims[0] or 1)
        return grid.copies(shape)

    def joins_collectively(self, name: str) -> bool:
        layer = self.network.layers.get(name)
        return ((layer and self.strategy(layer)) or self.default).collective_join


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
