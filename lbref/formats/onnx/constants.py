"""Operators on values that are known when the model is read: weights, and the arithmetic of shapes.

Exporters compute shapes in the graph, as in ``x.view(x.size(0), -1)``. A size that is not known yet is a
``Size`` in an array of objects, which NumPy slices and joins like any other.
"""

import enum
import operator
from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np
from onnx import helper

from ...ops import Array
from ...ops.base import require
from ..contents import MAX_VALUES, supported

if TYPE_CHECKING:
    from .node import Node


class Size(enum.Enum):
    BATCH = "the batch size"
    FREE = "the size of a free axis"
    DERIVED = "something computed from those"

    def __repr__(self) -> str:
        return self.name.lower()


def settled(value: Any) -> Array:
    """As an array of numbers, if no ``Size`` is left in it."""
    value = np.asarray(value)
    return np.array(value.tolist(), None if value.size else int) if value.dtype == object else value


def bounded(shape: Any) -> tuple[int, ...]:
    """A few bytes can ask for any amount of memory."""
    supported(
        not any(isinstance(size, Size) for size in shape), f"it cannot make a constant of shape {shape}"
    )
    require(prod(map(int, shape)) <= MAX_VALUES, f"a constant of shape {tuple(shape)} is too large")
    return tuple(shape)


def slices(node: "Node") -> list[tuple[int, slice]]:
    starts, ends = node.setting("starts", 1), node.setting("ends", 2)
    axes, steps = node.setting("axes", 3, range(len(starts))), node.setting("steps", 4, [1] * len(starts))
    return list(zip(axes, map(slice, starts, ends, steps), strict=True))


def _slice(node: "Node", x: Array, *_: Any) -> Array:
    index = [slice(None)] * x.ndim
    for axis, part in slices(node):
        index[axis] = part
    return x[tuple(index)]


def _constant(node: "Node") -> Any:
    for name in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        if (value := node.attribute(name)) is not None:
            return value
    raise NotImplementedError(f"attribute {', '.join(node.attributes)} is not supported")


def _reshape(node: "Node", x: Array, shape: Array) -> Array:
    copies = not node.attribute("allowzero", 0)
    return x.reshape([x.shape[i] if copies and size == 0 else size for i, size in enumerate(shape)])


def _cast(node: "Node", x: Array) -> Array:
    node.ignore("saturate", "round_mode")  # they concern 8-bit floats
    return x if x.dtype == object else x.astype(helper.tensor_dtype_to_np_dtype(node.attribute("to")))


def _concat(node: "Node", *parts: Array) -> Array:
    bounded([sum(part.size for part in parts)])
    return np.concatenate(parts, node.attribute("axis"))


def _gather(node: "Node", x: Array, indices: Array) -> Array:
    axis = node.attribute("axis", 0)
    bounded([x.size // max(x.shape[axis], 1), indices.size])
    return x.take(indices, axis)


def _divide(a: Any, b: Any) -> Any:
    return np.trunc(a / b).astype(int) if np.asarray(a).dtype.kind in "iu" else a / b


def _entrywise(function: Callable[..., Any]) -> Callable[..., Any]:
    def on_entries(*entries: Any) -> Any:
        if not any(isinstance(entry, Size) for entry in entries):
            return function(*map(np.asarray, entries)).item()
        # Exporters look for a -1 among sizes. No size is negative, so that much is known.
        return False if function is np.equal and -1 in entries else Size.DERIVED

    def fold(node: "Node", *inputs: Array) -> Any:
        bounded(np.broadcast_shapes(*[x.shape for x in inputs]))
        sized = any(x.dtype == object for x in inputs)
        return np.frompyfunc(on_entries, len(inputs), 1)(*inputs) if sized else function(*inputs)

    return fold


def _where(node: "Node", condition: Array, a: Array, b: Array) -> Array:
    supported(condition.dtype == bool, "its condition depends on the size of a free axis")
    bounded(np.broadcast_shapes(condition.shape, a.shape, b.shape))
    return np.where(condition, a, b)


#: Each takes the node and its inputs' values.
FOLDS: dict[str, Callable[..., Any]] = {
    "Constant": _constant,
    "Identity": lambda node, x: x,
    "Cast": _cast,
    "CastLike": lambda node, x, like: x.astype(like.dtype),
    "Reshape": _reshape,
    "Squeeze": lambda node, x, *_: x.squeeze(node.setting("axes", 1) and tuple(node.setting("axes", 1))),
    "Unsqueeze": lambda node, x, *_: np.expand_dims(x, node.setting("axes", 1)),
    "Transpose": lambda node, x: x.transpose(node.attribute("perm")),
    "Slice": _slice,
    "Concat": _concat,
    "Gather": _gather,
    "Where": _where,
    "Add": _entrywise(operator.add),
    "Sub": _entrywise(operator.sub),
    "Mul": _entrywise(operator.mul),
    "Div": _entrywise(_divide),
    "Neg": _entrywise(operator.neg),
    "Floor": _entrywise(np.floor),
    "Sqrt": _entrywise(np.sqrt),
    "Equal": _entrywise(np.equal),
}
