"""Operators that only move entries. Those that move just the batch axis need no layer at all."""

import itertools
from typing import Any

import numpy as np
import onnx

from ... import layers
from ...ops import Array
from ...ops.base import require
from ..contents import supported
from .constants import Size, bounded, slices
from .node import Node
from .views import FIX_DIMS, TO_THE_END, BatchAxisError, View, resolve, with_batch


def shape(node: Node) -> Array:
    return np.array(node.inputs[0].shape, "O")[node.attribute("start", 0) : node.attribute("end")]


def reshape(node: Node) -> View:
    x, copies = node.view(), not node.attribute("allowzero", 0)
    target = node.setting("shape", 1, sizes=True)
    target = [x.shape[i] if copies and size == 0 else size for i, size in enumerate(target)]
    return x.reshaped(resolve(x.shape, target, node.scope.batch))


def flatten(node: Node) -> View:
    x, axis = node.view(), node.attribute("axis", 1)
    first = x.batch_axis in range(x.ndim)[:axis]
    if any(size not in (1, Size.BATCH) for size in (x.shape[:axis] if first else x.shape[axis:])):
        raise BatchAxisError(f"attribute axis={axis} merges the batch with another axis of shape {x.shape}")
    return x.reshaped(resolve(x.shape, [Size.BATCH, -1] if first else [-1, Size.BATCH], None))


def squeeze(node: Node) -> View:
    x = node.view()
    dims = [x.dim(axis) for axis in node.setting("axes", 1, [i for i, n in enumerate(x.shape) if n == 1])]
    require(
        all(x.layer.dims[dim] == 1 for dim in dims), f"it squeezes an axis of shape {x.shape} that is not 1"
    )
    return x.reshaped([n for axis, n in enumerate(x.shape) if n is Size.BATCH or x.dim(axis) not in dims])


def unsqueeze(node: Node) -> View:
    x, axes = node.view(), node.setting("axes", 1)
    sizes = x.shape
    for axis in sorted(axis % (x.ndim + len(axes)) for axis in axes):
        sizes.insert(axis, 1)
    return x.reshaped(sizes)


def transpose(node: Node) -> View:
    return node.view().transposed(node.attribute("perm", range(node.view().ndim)[::-1]))


def slice_(node: Node) -> View:
    x = node.view()
    for axis, part in slices(node):
        supported(part.step == 1, f"steps={part.step} is not supported")
        x = x.sliced(axis, part.start, part.stop)
    return x


def split(node: Node) -> list[View]:
    x, axis, count = node.view(), node.attribute("axis", 0), len(node.proto.output)
    node.ignore("num_outputs")
    sizes, whole = node.setting("split", 1), x.layer.dims[x.dim(axis)]
    supported(sizes or whole, f"it splits a free axis evenly: {FIX_DIMS}")
    ends = itertools.accumulate(sizes or [-(-(whole or 0) // count)] * count, initial=0)
    return [x.sliced(axis, start, stop) for start, stop in itertools.pairwise(ends)]


def gather(node: Node) -> View:
    axis = node.attribute("axis", 0)
    if isinstance(node.inputs[1], View):
        table, indices = node.constant(0, "data"), node.view(1)
        supported(table.ndim == 2 and axis in (0, -2), f"attribute axis={axis} must be the rows of a matrix")
        return indices.holding(
            layers.Embedding(indices.layer, *table.shape, weights=node.weights(embeddings=table))
        )
    x, chosen = node.view(), node.constant(1, "indices")
    supported(chosen.ndim < 2 and chosen.size <= 4096, f"indices of shape {chosen.shape} are not supported")
    rows = [layers.Slice(x.layer, x.dim(axis), i, i + 1 or None) for i in chosen.ravel().tolist()]
    y = x.holding(_joined(rows, x.dim(axis)))
    return y if chosen.ndim else y.reshaped([size for i, size in enumerate(y.shape) if i != x.axis(axis)])


def concat(node: Node) -> View:
    first = next(x for x in node.inputs if isinstance(x, View))
    dim = first.dim(node.attribute("axis"))
    views = [x if isinstance(x, View) else with_batch(x, first.batch_axis) for x in node.inputs]
    return first.holding(_joined([x.expect(first.batch_axis) for x in views], dim))


def _joined(parts: list[Any], dim: int) -> layers.Layer:
    return layers.Concatenation(parts, axis=dim) if len(parts) > 1 else parts[0]


def pad(node: Node) -> View:
    x, pads = node.view(), node.setting("pads", 1)
    axes = node.setting("axes", 3, range(x.ndim))
    value = np.asarray(node.setting("value", 2, 0.0)).item()
    if not any(pads):
        node.ignore("mode")
        return x
    node.choice("mode", "constant")
    supported(not x.integer, "its input holds integers")
    for axis, before, after in zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True):
        if before or after:
            x, dim = x.sliced(axis, max(-before, 0), after if after < 0 else TO_THE_END), x.dim(axis)
            left, right = ([*x.layer.dims[:dim], size, *x.layer.dims[dim + 1 :]] for size in (before, after))
            supported(None not in left, f"it pads beside a free axis: {FIX_DIMS}")
            first = [layers.Constant(value, bounded(left))] if before > 0 else []
            last = [layers.Constant(value, bounded(right))] if after > 0 else []
            x = x.holding(_joined([*first, x.layer, *last], dim))
    return x


def expand(node: Node) -> View | Array:
    x, sizes = node.inputs[0], node.setting("shape", 1, sizes=True)
    return x.broadcast(sizes) if isinstance(x, View) else _repeated(x, sizes, node.is_parameter(0))


def tile(node: Node) -> View | Array:
    x, repeats = node.constant(0, "input"), node.setting("repeats", 1, sizes=True)
    supported(
        all(1 in pair for pair in zip(x.shape, repeats, strict=True)), "it repeats an axis longer than 1"
    )
    return _repeated(x, repeats, node.is_parameter(0))


def constant_of_shape(node: Node) -> View | Array:
    value = node.attribute("value", np.float32(0)).reshape(())
    return _repeated(value, node.setting("input", 0, sizes=True), trainable=False)


def _repeated(values: Array, sizes: list[Any], trainable: bool) -> View | Array:
    """A constant, broadcast. If that gives one for each sample, such as an initial state, it is a layer."""
    sizes = [1] * (values.ndim - len(sizes)) + sizes
    known = np.broadcast_shapes(values.shape, bounded([1 if size is Size.BATCH else size for size in sizes]))
    spread = np.broadcast_to(values, bounded(known))
    if Size.BATCH not in sizes:
        return spread
    supported(sizes.count(Size.BATCH) == 1, f"shape {sizes} has two batch axes")
    return with_batch(spread, sizes.index(Size.BATCH), trainable and values.size > 1)


def cast(node: Node) -> View:
    """The model has one type of integer and one of real number."""
    x, to = node.view(), onnx.TensorProto.DataType.Name(node.attribute("to"))
    node.ignore("saturate", "round_mode")
    supported(
        to in ("FLOAT", "DOUBLE") or (x.integer and to in ("INT32", "INT64")),
        f"attribute to={to} is not supported",
    )
    return x.holding(layers.Scale(x.layer, 1)) if x.integer and "INT" not in to else x


READERS: dict[str, Any] = {
    "Identity": Node.view,
    "Cast": cast,
    "Shape": shape,
    "Reshape": reshape,
    "Flatten": flatten,
    "Squeeze": squeeze,
    "Unsqueeze": unsqueeze,
    "Transpose": transpose,
    "Slice": slice_,
    "Split": split,
    "Gather": gather,
    "Concat": concat,
    "Pad": pad,
    "Expand": expand,
    "Tile": tile,
    "ConstantOfShape": constant_of_shape,
}
