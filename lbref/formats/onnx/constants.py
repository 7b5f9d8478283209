"""Operators on values that are known when the model is read: weights, masks, and the arithmetic of shapes.

A size that is not known yet is a ``Size`` in an array of objects, which NumPy slices and joins as usual.
"""

import functools
import re
from collections.abc import Callable
from dataclasses import replace
from math import prod
from typing import Any

import numpy as np
from onnx import helper

from ...ops import Array
from ...ops.base import require
from ..contents import MAX_VALUES, supported
from .origins import Origin
from .parameters import is_tracked, track
from .sizes import Size, computed, free, is_whole, unknown


class NotConstant(NotImplementedError):
    """The result's shape depends on a ``Size``, so it takes layers."""


def fold(node: Any) -> Array:
    """The output of a node whose inputs are all constants."""
    parameters, given = node.scope.parameters, [node.scope.values.get(name) for name in node.proto.input]
    with np.errstate(all="ignore"):
        y = settled(FOLDS[node.operator](node, *(given if node.operator in MOVES else node.inputs)))
    if node.operator == "Constant":  # PyTorch writes no parameter as one, but others do
        trained = False if parameters.exporter.torch else None
        return parameters.register(Origin(node.proto.output[0], trained, initializer=False), y)
    if node.operator in ("Cast", "CastLike") and is_tracked(given[0]):
        return track(y, given[0]["id"])
    return y if is_tracked(y) else track(y, parameters.derived_id(given))


def settled(value: Any) -> Array:
    """As an array of numbers, if no ``Size`` is left in it."""
    value = np.asarray(value)
    if value.dtype != object or free(value.flat):
        return value
    return np.array(value.tolist(), None if value.size else int).reshape(value.shape)


def _objects(x: Array) -> Array:
    """Unlike ``astype``, this lets each number keep its dtype."""
    return np.array(list(x.flat), object).reshape(x.shape)


def numbers(*values: Any) -> Any:
    if any(free(np.ravel(value)) for value in values if np.asarray(value).dtype == object):
        raise NotConstant("it depends on a free size")
    return values[0]


def bounded(shape: Any) -> tuple[int, ...]:
    """A few bytes can ask for any amount of memory."""
    require(prod(map(int, numbers(shape))) <= MAX_VALUES, f"a constant of shape {tuple(shape)} is too large")
    return tuple(shape)


def slices(node: Any) -> list[tuple[int, slice]]:
    starts, ends = node.setting("starts", 1, sizes=True), node.setting("ends", 2, sizes=True)
    axes, steps = node.setting("axes", 3, range(len(starts))), node.setting("steps", 4, [1] * len(starts))
    return list(zip(axes, map(slice, starts, ends, steps), strict=True))


def _slice(node: Any, x: Array, *bounds: Any) -> Array:
    numbers(None, *[bound for bound in bounds if bound is not None])
    index = [slice(None)] * x.ndim
    for axis, part in slices(node):
        index[axis] = part
    return x[tuple(index)]


def _constant(node: Any) -> Any:
    for name in ("value", "value_float", "value_floats", "value_int", "value_ints"):
        if (value := node.attribute(name)) is not None:
            return np.array(value, np.float32) if "float" in name else value
    raise NotImplementedError(f"attribute {', '.join(node.attributes)} is not supported")


def _reshape(node: Any, x: Array, shape: Array) -> Array:
    copies = not node.attribute("allowzero", 0)
    return x.reshape([x.shape[i] if copies and size == 0 else size for i, size in enumerate(numbers(shape))])


def _flatten(node: Any, x: Array) -> Array:
    axis = node.attribute("axis", 1)
    return x.reshape(prod(x.shape[:axis]), prod(x.shape[axis:]))


def _cast(node: Any, x: Array, like: Array | None = None) -> Array:
    node.ignore("saturate", "round_mode")  # they concern 8-bit floats
    to = helper.tensor_dtype_to_np_dtype(node.attribute("to")) if like is None else numbers(like).dtype
    halves = "float16" in to.name
    supported(halves or re.fullmatch(r"bool|u?int(8|\d\d)|float\d\d", to.name), f"it casts to {to.name}")

    def cast(x: Any) -> Any:
        if not isinstance(x, Size):
            return np.asarray(x).astype(to).astype(np.float32 if halves else to)[()]
        exact = to.itemsize >= 4 and (to.kind == "f" or is_whole(x))
        return replace(x if exact else unknown(to.name, x), real=to.kind == "f")

    return _each(cast, x) if x.dtype == object else cast(x)


def _each(function: Callable[..., Any], *inputs: Array) -> Array:
    spread = np.broadcast_arrays(*inputs)
    return np.array([function(*entries) for entries in zip(*[x.flat for x in spread])], object).reshape(
        spread[0].shape
    )


def _concat(node: Any, *parts: Array) -> Array:
    bounded([sum(part.size for part in parts)])
    if any(part.dtype == object for part in parts):
        parts = tuple(map(_objects, node.inputs))
    return np.concatenate(parts, node.attribute("axis"))


def _gather(node: Any, x: Array, indices: Array) -> Array:
    axis = node.attribute("axis", 0)
    bounded([x.size // max(x.shape[axis], 1), numbers(indices).size])
    return x.take(indices, axis)


def _gather_elements(node: Any, x: Array, indices: Array) -> Array:
    places = list(np.indices(numbers(indices).shape, sparse=True))
    places[node.attribute("axis", 0)] = indices
    return x[tuple(places)]


def _gather_nd(node: Any, x: Array, indices: Array) -> Array:
    node.choice("batch_dims", 0)
    bounded([*numbers(indices).shape[:-1], *x.shape[indices.shape[-1] :]])
    return x[tuple(np.moveaxis(indices, -1, 0))]


def _scatter_nd(node: Any, x: Array, indices: Array, updates: Array) -> Array:
    node.choice("reduction", "none")
    y = numbers(x, indices, updates).copy()
    y[tuple(np.moveaxis(indices, -1, 0))] = updates
    return y


def _expand(node: Any, x: Array, shape: Array) -> Array:
    return np.broadcast_to(x, bounded(np.broadcast_shapes(x.shape, bounded(shape))))


def _tile(node: Any, x: Array, repeats: Array) -> Array:
    bounded([x.size, *repeats])
    return np.tile(x, repeats)


def _range(node: Any, start: Any, limit: Any, delta: Any) -> Array:
    require(numbers(delta, start, limit), "its step is 0")
    bounded([(float(limit) - float(start)) / float(delta)])
    return np.arange(start, limit, delta, dtype=start.dtype)


def _trilu(node: Any, x: Array, k: Any = None) -> Array:
    return (np.triu if node.attribute("upper", 1) else np.tril)(numbers(x, k), 0 if k is None else k.item())


def _product(node: Any, x: Array, *_: Any) -> Array:
    axes = node.setting("axes", 1) or (() if node.attribute("noop_with_empty_axes", 0) else range(x.ndim))
    node.ignore("noop_with_empty_axes")
    return x.prod(tuple(axes), keepdims=bool(node.attribute("keepdims", 1)))


def _divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b  # integers round towards zero


def _entrywise(node: Any, *inputs: Array) -> Any:
    bounded(np.broadcast_shapes(*[x.shape for x in inputs]))
    function = np.fmod if node.operator == "Mod" and node.attribute("fmod", 0) else ENTRYWISE[node.operator]
    if all(x.dtype != object for x in inputs):
        return function(*inputs)
    return _each(
        lambda *x: computed(node.operator, *x) if free(x) else function(*map(np.asarray, x))[()], *inputs
    )


def _clip(node: Any, x: Array, *_: Any) -> Array:
    low, high = (node.setting(name, i, sizes=True) for i, name in enumerate(("min", "max"), 1))
    return np.clip(numbers(x, low, high), low, high).astype(x.dtype)


def _where(node: Any, condition: Array, a: Array, b: Array) -> Array:
    bounded(np.broadcast_shapes(condition.shape, a.shape, b.shape))
    if condition.dtype == bool:
        return np.where(condition, a, b)
    return _each(lambda c, a, b: computed("Where", c, a, b) if free([c]) else a if c else b, condition, a, b)


ENTRYWISE: dict[str, Callable[..., Any]] = {
    "Add": np.add,
    "Sub": np.subtract,
    "Mul": np.multiply,
    "Div": _divide,
    "Mod": np.mod,
    "Pow": lambda a, b: np.float_power(a, b).astype(a.dtype),
    "Max": lambda *x: functools.reduce(np.maximum, x),
    "Min": lambda *x: functools.reduce(np.minimum, x),
    "Neg": np.negative,
    "Abs": np.abs,
    "Floor": np.floor,
    "Ceil": np.ceil,
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Exp": np.exp,
    "Log": np.log,
    "Sin": np.sin,
    "Cos": np.cos,
    "Equal": np.equal,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Not": np.logical_not,
    "And": np.logical_and,
    "Or": np.logical_or,
}
#: The operators that only move entries, each of which takes its id along.
MOVES: dict[str, Callable[..., Any]] = {
    "Identity": lambda node, x: x,
    "Reshape": _reshape,
    "Flatten": _flatten,
    "Squeeze": lambda node, x, *_: x.squeeze(node.setting("axes", 1) and tuple(node.setting("axes", 1))),
    "Unsqueeze": lambda node, x, *_: np.expand_dims(x, node.setting("axes", 1)),
    "Transpose": lambda node, x: x.transpose(node.attribute("perm")),
    "Slice": _slice,
    "Concat": _concat,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "ScatterND": _scatter_nd,
    "Expand": _expand,
    "Tile": _tile,
}
#: Each takes the node and its inputs' values. Any other operator on constants becomes layers.
FOLDS: dict[str, Callable[..., Any]] = {
    **MOVES,
    **dict.fromkeys(ENTRYWISE, _entrywise),
    "Constant": _constant,
    "ConstantOfShape": lambda node, shape: _expand(node, node.fill_value(), shape),
    "Cast": _cast,
    "CastLike": _cast,
    "Clip": _clip,
    "Where": _where,
    "Range": _range,
    "Trilu": _trilu,
    "ReduceProd": _product,
}
