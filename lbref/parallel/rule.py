"""The one rule, which serves every op that declares its axes.

The mesh cuts some of them, the inputs' boxes follow and are fetched, and the output is a partial sum if a
summed axis was cut.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from .. import ops
from ..layers import Tensor
from ..ops.axes import Axes
from ..ops.boxes import relative, shift
from .grid import grid_axes, letters_cut
from .partition import Partition
from .rewriter import Rewriter
from .split import Split
from .windows import windowed


def by_axes(own: Rewriter, op: Any) -> Sequence[Tensor]:
    """The one rule."""
    if (axes := own.node.axes) is None:
        return undeclared(own, op)
    split = split_of(own, axes)
    if axes.signature.offsets and (moved := _moved(own, axes, split)):
        return [moved]
    reach = split.with_halo(axes)
    inputs = [x and _input(own, axes, reach, i) for i, x in enumerate(axes.inputs)]
    makes = [replace(reach.partition(y), partial=split.sums(y)) for y in axes.outputs]
    op = op.on_part(reach.ranges(own.rank))
    if axes.signature.window:
        parts: Sequence[Tensor] = [windowed(own, op, split, inputs, makes[0])]
    else:
        parts = own.compute(op, inputs, *makes)
    return [finished(own, axes, split, i, part) for i, part in enumerate(parts)]


def split_of(own: Rewriter, axes: Axes) -> Split:
    """By the layer's grid. An op with no samples to split, as on a weight, runs where its input is."""
    node, y = own.node, axes.outputs[0]
    x = next((operand for tensor, operand in zip(node.inputs, axes.inputs) if tensor in own.batched), None)
    makes_samples = not axes.read.issuperset(y.along[:1])
    if x or makes_samples:
        own.batched.update(node.outputs)
        features = own.features.get(node)
        letters = letters_cut(node, x, features)
        return Split.of(own.grid.keeping(letters), letters, axes.sizes, features)
    split = Split.following(own.parts[node.inputs[0]].partition, axes.inputs[0], axes)
    cut, space = split or Split((), own.grid.copies(()))
    summed = axes.inputs[0].letters - y.letters  # then of several copies, only one may count
    return Split(cut, space.only(space.counts) if summed else space)


def _input(own: Rewriter, axes: Axes, split: Split, position: int) -> Tensor:
    """This rank's box of an input."""
    x, y = own.node.inputs[position], axes.outputs[0]
    if position == 0 and axes.signature.window:  # how far a window reaches is for its own rule to say
        return own.parts[x]
    halo = not axes.signature.halo.keys().isdisjoint(split.letters)
    purpose = "halo" if halo else "shuffle" if x in own.batched else "weights"
    part = own.input(position, split.partition(axes.inputs[position]), purpose, halo)
    if position in axes.biases and split.sums(y):  # just one of the partial sums takes the bias
        starts = [start for letter, (start, _) in split.ranges(own.rank).items() if letter not in y.letters]
        (part,) = own.compute(ops.Scale(float(not any(starts))), [part], part.partition)
    return part


def finished(own: Rewriter, axes: Axes, split: Split, position: int, part: Tensor) -> Tensor:
    """An output without its halo. One with samples has its partial sums added up, and so is fit to show."""
    y, ranges = axes.outputs[position], split.ranges(own.rank)
    for axis, letter in enumerate(y.along):
        if letter in axes.signature.halo and letter in split.letters:
            pairs: Any = zip(part.partition.boxes, split.partition(y).boxes)
            boxes = tuple(box and (*box[:axis], owned[axis], *box[axis + 1 :]) for box, owned in pairs)
            kept = replace(part.partition, boxes=boxes)
            start, stop = relative(kept.box(own.rank), part.partition.box(own.rank))[axis]
            (part,) = own.compute(ops.Slice(axis - 1, start, stop), [part], kept)
    if averaged := axes.mean.intersection(split.letters) - y.letters:
        share = axes.share({letter: ranges[letter] for letter in averaged if letter in ranges})
        (part,) = own.compute(ops.Scale(share), [part], part.partition)
    if part.partition.partial and own.node.outputs[position] in own.batched:
        return own.fetch(part, own.grid.keeping(grid_axes(len(y.shape))).activation(y.shape))
    return part


def _moved(own: Rewriter, axes: Axes, split: Split) -> Tensor | None:
    """Slices, concatenations and sums as one exchange, between boxes that have been shifted.

    It is needed where the axis that they change is cut, and is what ``collective_join`` asks for.
    """
    (letter, offsets), (y,) = axes.signature.offsets or ("", ()), axes.outputs
    resized = letter in split.letters and any(x.shape != y.shape for x in axes.inputs)
    if not (resized or (len(offsets) > 1 and own.layout.joins_collectively(own.node.layer))):
        return None
    parts, axis = [own.parts[x] for x in own.node.inputs], y.along.index(letter)
    sources = [
        x.partition.map(y.shape, lambda box, by=by: shift(box, axis, by)) for x, by in zip(parts, offsets)
    ]
    return own.exchange(parts, sources, split.partition(y), type(own.node.op).__name__.lower())


def undeclared(own: Rewriter, op: Any) -> Sequence[Tensor]:
    """Nothing is known about it, so one rank runs it on whole tensors."""

    def whole(x: Tensor) -> Partition:
        return Partition.copies(x.shape, own.grid.ranks[:1], own.grid.size)

    own.batched.update(own.node.outputs)
    inputs = [x and own.input(i, whole(x), "gather") for i, x in enumerate(own.node.inputs)]
    return own.compute(op, inputs, *map(whole, own.node.outputs))
