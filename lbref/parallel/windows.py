"""Distconv: the rules for ops with a window or a matrix, which split positions, channels and filters."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from math import prod
from typing import Any

from .. import ops
from ..layers import Tensor
from ..ops.bfloat16 import InBFloat16
from ..ops.window import Window
from . import halo
from .grid import FEATURES, axes_of
from .layout import shards
from .local import AddBorders
from .partition import Box, Partition, intersect, relative, volume
from .redistribute import Redistribute, Start, Wait
from .rewriter import Rewriter


def pooling(rank: Rewriter, op: ops.Pooling) -> Sequence[Tensor]:
    (x,), (y,) = rank.node.inputs, rank.node.outputs
    window, owned = op.window(x.shape), rank.grid.keeping(axes_of(len(y.shape))).activation(y.shape)
    needs = owned.map(x.shape, lambda box: (*box[:2], *halo.needed(window, box[2:])))
    local = _fitted(op, window, owned.boxes[rank.rank], needs.boxes[rank.rank])
    return rank.compute(local, [rank.input(0, needs, "halo")], owned)


def affine(rank: Rewriter, op: Any) -> Sequence[Tensor]:
    """Convolution, deconvolution and fully connected layers.

    A rank holds the weights from one block of channels to one block of filters. It gathers those channels,
    and what it makes of them is one term of those filters' outputs, which a reduce-scatter adds up. With only
    one block of filters x stays where it is, and with only one block of channels y does.
    """
    (x, weights, bias), (y,), grid = rank.node.inputs, rank.node.outputs, rank.grid
    groups, window = (
        getattr(op, "groups", 1),
        op.window(x.shape, weights.shape) if hasattr(op, "window") else None,
    )
    reads, writes = (FEATURES, FEATURES) if groups > 1 else (["channel"], ["filter"])
    held = shards(op, grid, weights.shape, x.shape[1] if x.shape[1:] else 1)

    def cut(tensor: Tensor, features: Sequence[str]) -> Partition:
        units = {1: tensor.shape[1] // groups} if groups > 1 else {}
        return grid.cut(tensor.shape, {**grid.cuts(len(y.shape)), 1: features}, units)

    made = replace(
        cut(y, writes).only(lambda r: held.boxes[r]), partial=groups == 1 and grid.splits["channel"] > 1
    )
    if window:
        channels = grid.cut(x.shape[1:2], {0: reads}, {0: x.shape[1] // groups if groups > 1 else 1})
        inputs = halo.stamping if type(op) is ops.Deconvolution else halo.needed
        boxes = [
            box and (box[0], *channels.box(r), *inputs(window, box[2:])) for r, box in enumerate(made.boxes)
        ]
        needs = Partition(x.shape, tuple(boxes))
    else:
        needs = cut(x, reads).only(lambda r: made.boxes[r])

    weights = rank.input(1, held.only(lambda r: made.boxes[r]), "weights")
    bias = bias and rank.input(2, made.map(bias.shape, lambda box: box[1:2]), "bias")
    if bias and made.partial:  # just one of the terms takes the bias
        first = grid.pieces.get(rank.rank, {}).get("channel") == 0
        (bias,) = rank.compute(ops.Scale(float(first)), [bias], bias.partition)

    def apply(part: Tensor, bias: Any, outputs: Partition) -> Tensor:
        local = _fitted(op, window, outputs.boxes[rank.rank], part.partition.boxes[rank.rank])
        if groups > 1 and outputs.boxes[rank.rank]:
            local = replace(local, groups=groups * part.shape[1] // x.shape[1])
        local = InBFloat16(local) if isinstance(rank.node.op, InBFloat16) else local
        return rank.compute(local, [part, weights, bias], outputs)[0]

    if window and type(op) is ops.Convolution and _can_overlap(rank.parts[x].partition, needs, held):
        result = _overlapped(rank, window, needs, made, bias, apply)
    else:
        result = apply(
            rank.input(0, needs, "halo" if grid.axes - {"sample", *FEATURES} else "shuffle"), bias, made
        )
    return [rank.fetch(result, grid.activation(y.shape)) if made.partial else result]


def _fitted(op: Any, window: Window | None, outputs: Any, inputs: Any) -> Any:
    """``op`` with the padding under which a box of inputs gives a box of outputs."""
    if not window or not outputs or (outputs[2:], inputs[2:]) == _spans(op, window):
        return op
    if type(op) is ops.Deconvolution:
        padding, extra = halo.cropping(window, outputs[2:], inputs[2:])
        return replace(op, padding=padding, output_padding=extra)
    return replace(op, padding=halo.padding(window, outputs[2:], inputs[2:]))


def _spans(op: Any, window: Window) -> tuple[Box, ...]:
    sizes = (
        (window.inputs, window.outputs) if type(op) is ops.Deconvolution else (window.outputs, window.inputs)
    )
    return tuple(tuple((0, size) for size in shape) for shape in sizes)


def _can_overlap(owned: Partition, needs: Partition, weights: Partition) -> bool:
    """Whether ranks lack only a halo, and copying their blocks would cost more than rereading the kernel."""
    around = all(
        need is None or (own is not None and own[:2] == need[:2] and intersect(own, need) == own)
        for own, need in zip(owned.boxes, needs.boxes)
    )
    large = max(map(volume, owned.boxes)) >= prod(weights.shape)
    return around and large and not owned.partial and not owned.serves(needs)


def _overlapped(
    rank: Rewriter,
    window: Window,
    needs: Partition,
    made: Partition,
    bias: Any,
    convolve: Callable[..., Tensor],
) -> Tensor:
    """Convolve the block while its halo travels, then add what the halo contributes to the outputs near it.

    The block is never copied next to its halo, so it is also stored only once for the backward pass.
    """
    x = rank.parts[rank.node.inputs[0]]
    sides = 2 * len(window)
    per_rank = [
        [_border(window, slab, outputs) for slab in halo.slabs(own, need)][-sides:]
        if need
        else [(None, None)] * sides
        for own, need, outputs in zip(x.partition.boxes, needs.boxes, made.boxes)
    ]
    used = [tuple(zip(*side)) for side in zip(*per_rank) if any(slab for slab, _ in side)]
    if not used:  # all that the ranks lack is skipped by the stride
        return convolve(x, bias, made)
    halos = [Partition(needs.shape, slabs) for slabs, _ in used]
    borders = [Partition(made.shape, boxes) for _, boxes in used]

    exchange = Redistribute((x.partition,), tuple(halos), rank.rank, f"halo for {rank.node.layer}")
    mail = rank.emit(Start(exchange), [x], [None], [x.dtype])
    interior = convolve(x, bias, made)
    arrived = rank.emit(Wait(exchange), mail, halos, [x.dtype] * len(halos))
    terms = [convolve(slab, None, border) for slab, border in zip(arrived, borders)]
    boxes = [border.boxes[rank.rank] for border in borders]
    add = AddBorders(tuple(box and relative(box, made.box(rank.rank)) for box in boxes))
    return rank.compute(add, [interior, *terms], made)[0]


def _border(window: Window, slab: Box, outputs: Any) -> tuple[Box | None, Box | None]:
    """The part of a slab of the halo that windows read, and the outputs of those windows."""
    touched = halo.touching(window, outputs[2:], slab[2:]) if volume(slab) else None
    if not touched:
        return None, None
    return intersect(slab, (*slab[:2], *halo.needed(window, touched))), (*outputs[:2], *touched)
