"""Operators that only move entries. Those that move just the batch axis need no layer at all."""

import itertools
from dataclasses import dataclass
from math import prod
from typing import Any

import numpy as np

from .... import layers, ops
from ....ops import Array
from ....ops.base import array_axis, require
from ...contents import supported
from ..builder import Builder
from ..combining import entrywise, joined
from ..constants import settled, slices
from ..lifting import beside
from ..node import Node
from ..parameters import is_tracked
from ..regrouping import regrouped
from ..sizes import BATCH, FIX_DIMS, free, has_batch, least, substituted
from ..views import TO_THE_END, View, number, positions, size_as_tensor
from .indexing import gathered, taken
from .normalization import as_group_norm


def read_shape(node: Node) -> Array:
    return settled(np.array(node.inputs[0].shape, "O")[node.attribute("start", 0) : node.attribute("end")])


def read_reshape(node: Node) -> View:
    x, copies, target = node.view(), not node.attribute("allowzero", 0), node.setting("shape", 1, sizes=True)
    target = [x.shape[i] if copies and size == 0 else size for i, size in enumerate(target)]
    y = regrouped(x, target, node.scope.batch, node.scope.views())
    return as_group_norm(node, x, y) or y


def read_flatten(node: Node) -> View:
    x, axis = node.view(), node.attribute("axis", 1)
    return regrouped(x, [prod(x.shape[:axis]), prod(x.shape[axis:])], None, [x])


def read_squeeze(node: Node) -> View:
    x = node.view()
    ones = [axis for axis, n in enumerate(x.shape) if substituted(n, {"batch": node.scope.batch}) == 1]
    return x.squeezed(*node.setting("axes", 1, ones))


def read_unsqueeze(node: Node) -> View:
    x, axes = node.view(), node.setting("axes", 1)
    for axis in sorted(range(x.ndim + len(axes))[axis] for axis in axes):
        x = x.unsqueezed(axis)
    return x


def read_transpose(node: Node) -> View:
    x = node.view()
    return x.transposed(node.attribute("perm", range(x.ndim)[::-1]))


def read_slice(node: Node) -> View:
    x: Any = node.inputs[0]
    # Free bounds come first, so that a long constant is cut before each sample gets a copy.
    for axis, part in sorted(slices(node), key=lambda pair: not free([pair[1].start, pair[1].stop])):
        size = x.shape[axis]
        start, stop = (_bound(bound, size, node.scope.batch) for bound in (part.start, part.stop))
        if not free([start, stop]):
            x = (x if isinstance(x, View) else node.view()).sliced(axis, start, stop, part.step)
            continue
        supported(part.step == 1, f"steps={part.step} needs fixed bounds: {FIX_DIMS}")
        start, stop = (
            n + size if least(-n) > 0 else size if least(n) >= TO_THE_END else n for n in (start, stop)
        )
        indices = positions(stop - start, node.scope.views())
        indices = (
            entrywise(layers.Add, indices, size_as_tensor(start, node.scope.views())) if start else indices
        )
        x = taken(node, x, indices, axis) if isinstance(x, View) else gathered(node, 0, indices, axis)
    return x if isinstance(x, View) else node.view()


def _bound(bound: Any, size: Any, batch: int | None) -> Any:
    """One that is a fixed way from the end of a free axis is counted from there."""
    beyond = substituted(bound - size, {"batch": batch})
    if not free([size]) or free([beyond]) or (not free([bound]) and beyond < 0):
        return bound
    return TO_THE_END if beyond >= 0 else beyond


def read_split(node: Node) -> list[Any]:
    node.ignore("num_outputs")
    axis, count = node.attribute("axis", 0), len(node.proto.output)
    return _split(node, axis, node.setting("split", 1) or [-(-_length(node, axis) // count)] * count)


@dataclass
class Pieces:
    """One of ONNX's sequences, as PyTorch makes for ``split`` and ``unbind``. It is no tensor."""

    items: list[Any]
    shape = ()


def read_split_to_sequence(node: Node) -> Pieces:
    axis, sizes, keep = node.attribute("axis", 0), node.setting("split", 1), node.attribute("keepdims", 1)
    if isinstance(sizes, list):
        return Pieces(_split(node, axis, sizes))
    items = _split(node, axis, [sizes or 1] * -(-_length(node, axis) // (sizes or 1)))
    if sizes or keep:
        return Pieces(items)
    return Pieces([x.squeezed(axis) if isinstance(x, View) else x.squeeze(axis) for x in items])


def _length(node: Node, axis: int) -> int:
    x = node.inputs[0]
    size = x.sizes[x.dim(axis)] if isinstance(x, View) else x.shape[axis]
    supported(not free([size]), f"it splits a free axis evenly: {FIX_DIMS}")
    return size


def _split(node: Node, axis: int, sizes: list[int]) -> list[Any]:
    """The parts of a weight, as of ``nn.MultiheadAttention``'s three matrices in one, stay constants."""
    ends, given = list(itertools.accumulate(sizes, initial=0)), node.scope.values[node.proto.input[0]]
    if is_tracked(given) and (given["id"] >= 0).all():
        return np.split(given, ends[1:-1], axis)
    x = node.view()
    return [x.sliced(axis, start, stop) if start < stop else None for start, stop in itertools.pairwise(ends)]


def read_concat(node: Node) -> View:
    axis, kept = node.attribute("axis"), [i for i, x in enumerate(node.inputs) if 0 not in x.shape]
    for x in node.inputs:
        if isinstance(x, View):
            x.dim(axis)  # refuses to join along the batch
    return joined(node.views(*kept), axis)


def read_expand(node: Node) -> View:
    x, sizes = node.inputs[0], node.setting("shape", 1, sizes=True)
    x = node.view() if isinstance(x, View) else _constant_for(node, sizes)
    return _expanded(node, x, sizes)


def _constant_for(node: Node, sizes: list[Any]) -> View:
    axis = next((axis for axis, size in enumerate(sizes, -len(sizes)) if size == BATCH), None)
    return beside(node, 0, axis) if axis else node.view()


def _expanded(node: Node, x: View, sizes: list[Any]) -> View:
    """An exporter that fixes the batch size writes it as a number."""
    x, batch = x.widened(len(sizes)), node.scope.batch
    sizes = [1] * (x.ndim - len(sizes)) + sizes
    if x.batch_axis is not None and batch and sizes[x.batch_axis] == batch * x.share:
        sizes[x.batch_axis] = 1
    elif batch and sizes[:1] == [batch] and x.shape[0] == 1 < batch:
        sizes[0] = batch if any(map(has_batch, [*x.shape, *sizes])) else BATCH
    return x.broadcast(sizes, node.scope.views())


def read_constant_of_shape(node: Node) -> View:
    return _expanded(node, number(node.fill_value().item()), node.setting("input", 0, sizes=True))


def read_tile(node: Node) -> View:
    x, repeats = node.view(), node.setting("repeats", 1, sizes=True)
    require(len(repeats) == x.ndim, f"it needs {x.ndim} repeats, got {repeats}")
    for axis, count in enumerate(repeats):  # the copies along a new axis, which is then merged
        if count != 1:
            shape = [n * count if i == axis else n for i, n in enumerate(x.shape)]
            copies = x.unsqueezed(axis).broadcast([count, *[1] * (x.ndim - axis)], node.scope.views())
            x = regrouped(copies, shape, None, node.scope.views())
    return x


def read_depth_to_space(node: Node) -> View:
    """And its inverse."""
    x, size, channels_first = (
        node.view(),
        node.attribute("blocksize"),
        node.choice("mode", "DCR", "CRD") == "CRD",
    )
    n, c, h, w = x.shape
    supported(not free([c, h, w]) or node.operator == "DepthToSpace", f"it needs fixed dims: {FIX_DIMS}")
    order = [0, 1, 4, 2, 5, 3] if channels_first else [0, 3, 4, 1, 5, 2]
    if node.operator == "SpaceToDepth":
        blocks = x.reshaped([n, c, h // size, size, w // size, size]).transposed(np.argsort(order).tolist())
        return blocks.reshaped([n, c * size**2, h // size, w // size])
    c //= size**2
    blocks = x.reshaped([n, *([c, size, size] if channels_first else [size, size, c]), h, w]).transposed(
        order
    )
    # Only its dims are read.
    larger = x.holding(layers.Tessellate(x.layer, repeats=(size, size)), {2: h * size, 3: w * size})
    return blocks.reshaped([n, c, h * size, w * size], known=[larger])


def write_reshape(add: Builder, x: str, like: str | None = None) -> str:
    return add.Reshape(x, add.sized([0, *add.layer.target], like or x, add.layer.operands[-1]))


def write_slice(add: Builder, x: str) -> str:
    layer, last = getattr(add.layer, "op", add.layer), np.iinfo(np.int64).max
    step = getattr(layer, "step", 1)
    first, end = (0, last) if step > 0 else (-1, -last - 1)
    start, stop = first if layer.start is None else layer.start, end if layer.stop is None else layer.stop
    return add.Slice(x, [start], [stop], [array_axis(layer.axis, add.rank)], [step])


READERS: dict[str, Any] = {
    "Identity": Node.view,
    "Shape": read_shape,
    "Size": lambda node: settled(np.array(prod(node.inputs[0].shape), object)),
    "Reshape": read_reshape,
    "Flatten": read_flatten,
    "Squeeze": read_squeeze,
    "Unsqueeze": read_unsqueeze,
    "Transpose": read_transpose,
    "Slice": read_slice,
    "Split": read_split,
    "SplitToSequence": read_split_to_sequence,
    "SequenceAt": lambda node: node.inputs[0].items[node.constant(1, "position").item()],
    "Concat": read_concat,
    "Expand": read_expand,
    "Tile": read_tile,
    "ConstantOfShape": read_constant_of_shape,
    **dict.fromkeys(("DepthToSpace", "SpaceToDepth"), read_depth_to_space),
}
WRITERS: dict[type, Any] = {
    **dict.fromkeys((ops.Identity, ops.StopGradient, layers.IdentityZero), lambda add, x: x),
    ops.Reshape: lambda add, x: add.Reshape(x, [0, *add.layer.op.dims]),
    layers.Reshape: write_reshape,
    ops.Transpose: lambda add, x: add.Transpose(x, perm=add.layer.op.order),
    **dict.fromkeys((ops.Slice, layers.Slice), write_slice),
    ops.Concatenation: lambda add, *x: add.Concat(*x, axis=add.axis),
    layers.Constant: lambda add: add.for_each_sample(add.layer.value, add.layer.dims),
    layers.WeightsLayer: lambda add: add.for_each_sample(add.weight("values"), add.layer.dims),
}
