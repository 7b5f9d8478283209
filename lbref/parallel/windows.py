"""Distconv: the rules for ops with a window or a matrix, which split positions, channels and filters."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial
from math import prod
from typing import Any

from .. import ops
from ..layers import Tensor
from ..ops.bfloat16 import InBFloat16
from ..ops.window import Window
from . import halo
from .grid import FEATURES, Grid
from .layout import shards
from .local import AddBorders
from .partition import Box, Partition, intersect, relative, volume, whole
from .redistribute import Redistribute, Start, Wait
from .rewriter import Rewriter


def pooling(own: Rewriter, op: ops.Pooling) -> Sequence[Tensor]:
    (x,), (y,) = own.node.inputs, own.node.outputs
    window, outputs = op.window(x.shape), own.cut(op, y)
    needs = outputs.map(x.shape, lambda box: (*box[:2], *halo.needed(window, box[2:])))
    if box := outputs.boxes[own.rank]:
        op = replace(op, padding=halo.padding(window, box[2:], needs.box(own.rank)[2:]))
    return own.compute(op, [own.input(0, needs, "halo")], outputs)


def affine(own: Rewriter, op: Any) -> Sequence[Tensor]:
    """Convolution, deconvolution and fully connected layers.

    A rank holds the weights from one block of channels to one block of filters. It gathers those channels,
    and what it makes of them is one term of those filters' outputs, which a reduce-scatter adds up. With only
    one block of filters x stays where it is, and with only one block of channels y does.
    """
    product = Product(own, op)
    if product.can_overlap():
        y = product.overlapped()
    else:
        y = product.apply(own.input(0, product.needs, "input"), product.weights, product.bias, product.makes)
    return [own.fetch(y, own.grid.activation(product.makes.shape)) if product.makes.partial else y]


class Product:
    """What each rank ``needs`` of x and ``makes`` of y, and this rank's ``weights`` and ``bias``."""

    def __init__(self, own: Rewriter, op: Any) -> None:
        (x, weights, bias), (y,), grid = own.node.inputs, own.node.outputs, own.grid
        self.own, self.op, self.x, self.groups = own, op, own.parts[x], getattr(op, "groups", 1)
        self.window = op.window(x.shape, weights.shape) if hasattr(op, "window") else Window()
        channels = _features(grid, "channel", x.shape[1], self.groups)
        filters = _features(grid, "filter", y.shape[1], self.groups)
        positions = grid.cut(y.shape, {**grid.cuts(len(y.shape)), 1: ()})
        needs: list[Box | None] = [None] * grid.size
        makes: list[Box | None] = [None] * grid.size
        # Ranks that differ only in their samples or channels have the same positions, and the same halos.
        inputs, self._halos = cache(self._inputs), cache(self._halos_of)
        for rank, (box, reads, writes) in enumerate(zip(positions.boxes, channels.boxes, filters.boxes)):
            if box and reads and writes:
                needs[rank] = box[0], *reads, *(inputs(box[2:]) or whole(x.shape[2:]))
                makes[rank] = box[0], *writes, *box[2:]
        self.needs = Partition(x.shape, tuple(needs))
        self.makes = Partition(y.shape, tuple(makes), partial=self.groups == 1 and grid.splits["channel"] > 1)

        held = shards(op, grid, weights.shape, x.shape[1]).only(makes.__getitem__)
        self.weights = own.input(1, held, "weights")
        self.bias = bias and own.input(2, filters.only(makes.__getitem__), "bias")
        if self.bias and self.makes.partial:  # just one of the terms takes the bias
            first = channels.box(own.rank)[0][0] == 0
            (self.bias,) = own.compute(ops.Scale(float(first)), [self.bias], self.bias.partition)

    def _inputs(self, outputs: Box) -> Box:
        return (halo.stamping if type(self.op) is ops.Deconvolution else halo.needed)(self.window, outputs)

    def apply(self, x: Tensor, weights: Tensor, bias: Tensor | None, makes: Partition) -> Tensor:
        """The same op, with the padding and groups under which this part of x gives that box of y."""
        own, op = self.own, self.op
        if self.window and makes.boxes[own.rank]:
            inputs, outputs = x.partition.box(own.rank)[2:], makes.box(own.rank)[2:]
            op = replace(op, groups=max(self.groups * x.shape[1] // self.needs.shape[1], 1))
            if type(op) is ops.Deconvolution:
                padding, extra = halo.cropping(self.window, outputs, inputs)
                op = replace(op, padding=padding, output_padding=extra)
            else:
                window = halo.narrowed(self.window, weights.partition.box(own.rank)[2:])
                op = replace(op, padding=halo.padding(window, outputs, inputs))
        op = InBFloat16(op) if isinstance(own.node.op, InBFloat16) else op
        return own.compute(op, [x, weights, bias], makes)[0]

    def can_overlap(self) -> bool:
        """Whether ranks lack only a halo, and copying a block would cost more than rereading the kernel."""
        owned = self.x.partition
        around = all(
            need is None or (box and box[:2] == need[:2] and intersect(box, need) == box)
            for box, need in zip(owned.boxes, self.needs.boxes)
        )
        large = max(map(volume, owned.boxes)) >= prod(self.weights.partition.shape)
        return type(self.op) is ops.Convolution and around and large

    def overlapped(self) -> Tensor:
        """Convolve the block while its halo travels, then add what the halo gives to the outputs near it.

        The block is never copied next to its halo, so it is stored only once for the backward pass.
        """
        own, x = self.own, self.x
        sides = [side for side in zip(*map(self._sides, range(own.grid.size))) if any(side)]
        if not sides:
            return self.apply(x, self.weights, self.bias, self.makes)
        halos = [Partition(self.needs.shape, tuple(pair and pair[0] for pair in side)) for side in sides]
        borders = [Partition(self.makes.shape, tuple(pair and pair[1] for pair in side)) for side in sides]
        exchange = Redistribute((x.partition,), tuple(halos), own.rank, f"halo for {own.node.layer}")

        mail = own.emit(Start(exchange), [x], [None], [x.dtype])
        interior = self.apply(x, self.weights, self.bias, self.makes)
        slabs = own.emit(Wait(exchange), mail, halos, [x.dtype] * len(halos))
        terms = [
            self.apply(slab, self._taps(slab.partition, border), None, border)
            for slab, border in zip(slabs, borders)
        ]

        boxes = [border.boxes[own.rank] for border in borders]
        add = AddBorders(tuple(box and relative(box, self.makes.box(own.rank)) for box in boxes))
        return own.compute(add, [interior, *terms], self.makes)[0]

    def _taps(self, slabs: Partition, borders: Partition) -> Tensor:
        """Just the taps of the kernel that reach the halo: for a kernel 3 wide, a third."""
        taps = cache(partial(halo.taps, self.window))
        boxes = [
            held and slab and border and (*held[:2], *taps(border[2:], slab[2:]))
            for held, slab, border in zip(self.weights.partition.boxes, slabs.boxes, borders.boxes)
        ]
        return self.own.fetch(self.weights, Partition(self.weights.partition.shape, tuple(boxes)), "taps")

    def _sides(self, rank: int) -> list[Any]:
        """For each side of a rank's block: the halo there and the outputs that read it, or None."""
        need, made = self.needs.box(rank), self.makes.box(rank)
        halos = self._halos(self.x.partition.box(rank)[2:], need[2:], made[2:])
        return [read and ((*need[:2], *read), (*made[:2], *near)) for read, near in halos]

    def _halos_of(self, owned: Box, need: Box, made: Box) -> list[Any]:
        halos = []
        for slab in halo.slabs(owned, need):
            near = halo.touching(self.window, made, slab)
            halos.append((near and intersect(slab, halo.needed(self.window, near)), near))
        return halos


def _features(grid: Grid, axis: str, count: int, groups: int) -> Partition:
    """Each rank's channels or filters. With groups, all ranks along both axes take whole groups."""
    return (
        grid.cut((count,), {0: FEATURES}, {0: count // groups})
        if groups > 1
        else grid.cut((count,), {0: [axis]})
    )
