"""Distconv: the rule for an op with a window. A rank's outputs decide which inputs it needs."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from math import prod
from typing import Any

from ..layers import Tensor
from ..ops.boxes import Box, intersect, relative, volume
from ..ops.window import Window
from . import halo
from .local import AddBorders
from .partition import Partition
from .redistribute import Redistribute, Start, Wait
from .rewriter import Rewriter
from .split import Split


def windowed(own: Rewriter, op: Any, split: Split, inputs: Sequence[Any], makes: Partition) -> Tensor:
    """This rank's part of the output. Of the ``inputs``, all but the first have been fetched."""
    axes: Any = own.node.axes
    window, transposed, (x, *weights) = axes.signature.window, axes.signature.transposed, inputs
    # Ranks that differ only in their samples or channels have the same positions, and the same halos.
    reads = cache(partial(halo.stamping if transposed else halo.needed, window))
    boxes: Any = zip(split.partition(axes.inputs[0]).boxes, makes.boxes)
    needs = Partition(
        axes.inputs[0].shape, tuple(box and (*box[:2], *reads(made[2:])) for box, made in boxes)
    )
    distconv = Distconv(own, op, window, transposed)
    if axes.products and not transposed and _only_halos_lack(x.partition, needs, weights[0].partition):
        return distconv.overlapped(x, weights, needs, makes)
    return distconv.apply(
        own.input(0, needs, "input" if weights else "halo", halo=not weights), weights, makes
    )


def _only_halos_lack(owned: Partition, needs: Partition, kernel: Partition) -> bool:
    """And copying a block next to its halo would cost more than reading the kernel again."""
    around = all(
        need is None or (box and box[:2] == need[:2] and intersect(box, need) == box)
        for box, need in zip(owned.boxes, needs.boxes)
    )
    return around and max(map(volume, owned.boxes)) >= prod(kernel.shape)


@dataclass(frozen=True)
class Distconv:
    """One op with a window, on this rank."""

    own: Rewriter
    op: Any
    window: Window
    transposed: bool

    def apply(self, x: Tensor, weights: Sequence[Any], makes: Partition) -> Tensor:
        """The same op, with the padding under which this part of x gives that box of y."""
        rank, op, window = self.own.rank, self.op, self.window
        if makes.boxes[rank]:
            inputs, outputs = x.partition.box(rank)[2:], makes.box(rank)[2:]
            if self.transposed:
                padding, extra = halo.cropping(window, outputs, inputs)
                op = replace(op, padding=padding, output_padding=extra)
            else:
                window = halo.narrowed(window, weights[0].partition.box(rank)[2:]) if weights else window
                op = replace(op, padding=halo.padding(window, outputs, inputs))
        return self.own.compute(op, [x, *weights], makes)[0]

    def overlapped(self, x: Tensor, weights: Sequence[Any], needs: Partition, makes: Partition) -> Tensor:
        """Convolve the block while its halo travels, then add what the halo gives to the outputs near it.

        The block is never copied next to its halo, so it is stored only once for the backward pass.
        """
        own, halos_of = self.own, cache(self._halos)

        def sides_of(rank: int) -> list[Any]:
            """For each side of a rank's block: the halo there and the outputs that read it, or None."""
            need, made = needs.box(rank), makes.box(rank)
            found = halos_of(x.partition.box(rank)[2:], need[2:], made[2:])
            return [read and ((*need[:2], *read), (*made[:2], *near)) for read, near in found]

        sides = [side for side in zip(*map(sides_of, range(own.grid.size))) if any(side)]
        if not sides:
            return self.apply(x, weights, makes)
        halos = [Partition(needs.shape, tuple(pair and pair[0] for pair in side)) for side in sides]
        borders = [Partition(makes.shape, tuple(pair and pair[1] for pair in side)) for side in sides]
        exchange = Redistribute(
            (x.partition,), tuple(halos), own.rank, f"halo for {own.node.layer}", halo=True
        )

        mail = own.emit(Start(exchange), [x], [None], [x.dtype])
        interior = self.apply(x, weights, makes)
        slabs = own.emit(Wait(exchange), mail, halos, [x.dtype] * len(halos))
        terms = [
            self.apply(slab, [self._taps(weights[0], slab.partition, border), None], border)
            for slab, border in zip(slabs, borders)
        ]

        boxes = [border.boxes[own.rank] for border in borders]
        add = AddBorders(tuple(box and relative(box, makes.box(own.rank)) for box in boxes))
        return own.compute(add, [interior, *terms], makes)[0]

    def _taps(self, kernel: Tensor, slabs: Partition, borders: Partition) -> Tensor:
        """Just the taps of the kernel that reach the halo: for a kernel 3 wide, a third."""
        taps = cache(partial(halo.taps, self.window))
        boxes = [
            held and slab and border and (*held[:2], *taps(border[2:], slab[2:]))
            for held, slab, border in zip(kernel.partition.boxes, slabs.boxes, borders.boxes)
        ]
        return self.own.fetch(kernel, Partition(kernel.partition.shape, tuple(boxes)), "taps")

    def _halos(self, owned: Box, need: Box, made: Box) -> list[Any]:
        halos = []
        for slab in halo.slabs(owned, need):
            near = halo.touching(self.window, made, slab)
            halos.append((near and intersect(slab, halo.needed(self.window, near)), near))
        return halos
