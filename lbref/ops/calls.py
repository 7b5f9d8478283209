"""Calling an op: checking and converting its inputs, and finding its outputs' shapes and dtypes."""

import functools
import inspect
from collections.abc import Callable, Sequence
from types import MethodType
from typing import Any, ClassVar, TypeVar, cast

import numpy as np

from .axes import as_signature
from .base import Op, Shape, arguments_of, as_tuple, shapes_of

Forward = TypeVar("Forward", bound=Callable[..., Any])


def checked(forward: Forward) -> Forward:
    """Marks a ``forward`` whose body is only the maths: a direct call goes through ``prepare`` first."""
    return cast(Forward, _Checked(forward))


class _Checked:
    def __init__(self, forward: Callable[..., Any]) -> None:
        self.unchecked = forward
        functools.update_wrapper(self, forward)

    def __get__(self, op: Op | None, kind: type) -> Any:
        return self if op is None else MethodType(self, op)

    def __call__(self, op: Op, *inputs: Any, **named: Any) -> Any:
        call = inspect.signature(self.unchecked).bind(op, *inputs, **named)
        call.apply_defaults()
        return self.unchecked(op, *prepare(op, call.args[1:]))


class CheckedOp(Op):
    """An op whose inputs are real unless it lists them as integers. A model checks them once, in advance."""

    integer_inputs: ClassVar[tuple[str, ...] | None] = ()

    def compute(self, *inputs: Any) -> tuple[Any, Any]:
        forward: Any = type(self).forward
        return (forward.unchecked if isinstance(forward, _Checked) else forward)(self, *inputs)

    def output_shapes(self, *shapes: Any) -> tuple[Shape, ...]:
        """By default, those that follow from its signature."""
        return tuple(y.shape for y in as_signature(self.declare_axes(*shapes)).bind(shapes).outputs)


class Adopted(Op):
    """Any object with an op's ``forward`` and ``backward``, as an ``Op``."""

    def __init__(self, op: Any) -> None:
        if isinstance(op, type) or not all(hasattr(op, method) for method in ("forward", "backward")):
            raise TypeError(f"expected an instance of an op, with forward and backward, got {op!r}")
        self.op = op

    def forward(self, *x: Any) -> tuple[Any, Any]:
        return self.op.forward(*x)

    def backward(self, saved: Any, *dy: Any) -> Any:
        return self.op.backward(saved, *dy)


def padded_inputs(op: Op, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """``inputs``, with None for the optional ones that were left off the end."""
    arguments = arguments_of(type(op).forward)
    optional, missing = arguments.defaults or (), len(arguments.args[1:]) - len(inputs)
    return (*inputs, *[None] * missing) if all(value is None for value in optional) else tuple(inputs)


def prepare(op: Op, inputs: Sequence[Any]) -> list[Any]:
    """Check ``inputs`` against ``op``, and return them as arrays of one floating-point dtype."""
    arrays = [x if x is None or hasattr(x, "strides") else np.asarray(x) for x in padded_inputs(op, inputs)]
    present = {i: x for i, x in enumerate(arrays) if x is not None}
    real = np.result_type(*[x.dtype for x in present.values() if x.dtype.kind == "f"] or [np.float64])
    names = op.input_names(len(arrays))
    try:
        for i, x in present.items():
            arrays[i] = x.astype(input_dtype(op, names[i], x.dtype, real), copy=False)
        if _has_shape_rule(op):
            op.output_shapes(*shapes_of(arrays))
        op.check_values(*arrays)
    except (ValueError, TypeError) as error:
        raise type(error)(f"{type(op).__name__}: {error}") from None
    return arrays


def input_dtype(op: Op, name: str, given: np.dtype, real: np.dtype) -> np.dtype:
    """The dtype in which ``op`` takes an input, when its arithmetic is done in ``real``."""
    if given.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, got {given}")
    if op.integer_inputs is None:
        return real if given.kind == "f" else given
    if name not in op.integer_inputs:
        return real
    if given.kind == "f":
        raise TypeError(f"{name} must hold integers, got {given}")
    return given


def describe_outputs(op: Op, inputs: Sequence[Any]) -> list[tuple[Shape, np.dtype]]:
    """The shape and dtype of each output, from those of the inputs. An op with no shape rule is tried out."""
    if not _has_shape_rule(op):
        samples = [x and np.full(x.shape, x.dtype.kind == "f", x.dtype) for x in inputs]
        with np.errstate(all="ignore"):
            result = op.compute(*samples)
        if not isinstance(result, tuple) or len(result) != 2:
            raise TypeError(f"{type(op).__name__}.forward must return (y, saved)")
        real = next((x.dtype for x in inputs if x and x.dtype.kind == "f"), None)
        outputs = map(np.asarray, as_tuple(result[0]))
        return [(y.shape, real if y.dtype.kind == "f" and real is not None else y.dtype) for y in outputs]
    shapes = op.output_shapes(*shapes_of(inputs))
    dtypes = op.output_dtypes(*[x and x.dtype for x in inputs])
    return list(zip(shapes, dtypes if isinstance(dtypes, tuple) else [dtypes] * len(shapes)))


def _has_shape_rule(op: Op) -> bool:
    rule, declares = type(op).output_shapes, type(op).declare_axes is not Op.declare_axes
    return declares if rule is CheckedOp.output_shapes else rule is not Op.output_shapes


def is_ours(op: Any) -> bool:
    """Whether it is one of this package's ops, and not a user's."""
    return type(op).__module__.startswith(f"{__package__}.")
