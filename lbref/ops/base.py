"""What every op is: settings, a pure forward pass, and a backward pass derived by hand."""

import functools
import inspect
from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any, ClassVar

import numpy as np

Array = np.ndarray
Shape = tuple[int, ...]


class Op:
    """The definition of one operation. Subclass it as a frozen dataclass of settings, and write

    - ``forward(*inputs) -> (y, saved)``, where ``y`` is an array or a tuple of arrays;
    - ``backward(saved, *dys) -> gradients``, one per input; None for an integer or absent input.

    Neither may write to its arguments. Everything below has a safe default.
    """

    forward: Callable[..., tuple[Any, Any]]
    backward: Callable[..., Any]

    #: LBANN's backprop requirements: the inputs that ``saved`` refers to, and "y" if it holds the output.
    #: None stands for every input. The memory plan reuses whatever is not listed.
    backward_needs: ClassVar[tuple[str, ...] | None] = None
    #: Whether the output may take the place of the first input.
    can_run_inplace: ClassVar[bool] = False
    #: False stops gradients here.
    differentiable: ClassVar[bool] = True
    #: The inputs that hold integers. None leaves every input's kind as it comes.
    integer_inputs: ClassVar[tuple[str, ...] | None] = None

    def compute(self, *inputs: Any) -> tuple[Any, Any]:
        """``forward``, for inputs that have been checked already."""
        return self.forward(*inputs)

    def input_names(self, count: int) -> tuple[str, ...]:
        """The names of the first ``count`` inputs, as ``forward`` spells them."""
        named, rest = _parameters(type(self).forward)
        return (named + tuple(f"{rest}{i}" for i in range(count - len(named))))[:count]

    def output_shapes(self, *shapes: Any) -> tuple[Shape, ...]:
        """The shape of each output, or a ValueError that says why these inputs do not fit."""
        raise NotImplementedError

    def output_dtypes(self, *dtypes: Any) -> tuple[np.dtype, ...] | np.dtype:
        """One dtype for all outputs, or one each. By default, that of the first floating-point input."""
        present = [dtype for dtype in dtypes if dtype is not None]
        return next((dtype for dtype in present if dtype.kind == "f"), present[0])

    def check_values(self, *inputs: Any) -> None:
        """Refuse integer inputs that are out of range. Of the other inputs, only ``shape`` may be read."""


class CheckedOp(Op):
    """An op whose two passes first check what they are given, so that their bodies are only the maths."""

    integer_inputs: ClassVar[tuple[str, ...] | None] = ()

    def __init_subclass__(cls) -> None:
        if "forward" in vars(cls):
            cls.compute = cls.forward  # type: ignore[method-assign]
            cls.forward = _checking_inputs(cls.forward)
        if "backward" in vars(cls):
            cls.backward = _checking_gradients(cls.backward)


class Receipt:
    """What a checked ``forward`` saved, and reads as, with the shape and dtype of each output."""

    def __init__(self, saved: Any, outputs: Any) -> None:
        self.saved: Any = saved.saved if isinstance(saved, Receipt) else saved
        self.outputs = [(y.shape, y.dtype) for y in as_tuple(outputs)]

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("saved"), name)

    def __getitem__(self, index: Any) -> Any:
        return self.saved[index]

    def __repr__(self) -> str:
        return repr(self.saved)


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


def _checking_inputs(forward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(forward)
    def checked(op: Op, *inputs: Any, **named: Any) -> Any:
        call = inspect.signature(forward).bind(op, *inputs, **named)
        call.apply_defaults()
        outputs, saved = forward(op, *prepare(op, call.args[1:]))
        return outputs, Receipt(saved, outputs)

    return checked


def _checking_gradients(backward: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(backward)
    def checked(op: Op, saved: Any, *doutputs: Any, **named: Any) -> Any:
        if not isinstance(saved, Receipt):  # it came from ``compute``, whose caller knows the shapes
            return backward(op, saved, *doutputs, **named)
        arrays = list(doutputs)
        for i, (dy, (shape, dtype)) in enumerate(zip(doutputs, saved.outputs)):
            if dy is not None:
                arrays[i] = (dy if hasattr(dy, "strides") else np.asarray(dy)).astype(dtype, copy=False)
                require_shape(f"{type(op).__name__}: the gradient of output {i}", arrays[i].shape, shape)
        return backward(op, saved.saved, *arrays, **named)

    return checked


@functools.cache
def _parameters(forward: Callable[..., Any]) -> tuple[tuple[str, ...], str]:
    spec = inspect.getfullargspec(inspect.unwrap(forward))
    return tuple(spec.args[1:]), spec.varargs or "x"


def padded_inputs(op: Op, inputs: Sequence[Any]) -> tuple[Any, ...]:
    """``inputs``, with None for the optional ones that were left off the end."""
    optional = inspect.unwrap(type(op).forward).__defaults__ or ()
    missing = len(_parameters(type(op).forward)[0]) - len(inputs)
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
        if type(op).output_shapes is not Op.output_shapes:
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
    if type(op).output_shapes is Op.output_shapes:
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


def shapes_of(tensors: Sequence[Any]) -> list[Any]:
    return [None if tensor is None else tuple(tensor.shape) for tensor in tensors]


def as_tuple(value: Any) -> tuple[Any, ...]:
    """Outputs or gradients as a tuple, whether an op returned one or several."""
    return tuple(value) if isinstance(value, tuple | list) else (value,)


def require(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def require_shape(name: str, shape: Shape | None, expected: Shape) -> None:
    """An input must have the expected shape, unless it is absent."""
    if shape is not None and shape != expected:
        raise ValueError(f"{name} must have shape {expected}, got {shape}")


def require_count(name: str, value: Any, least: int = 1) -> int:
    if not isinstance(value, (int, np.integer)) or isinstance(value, bool) or int(value) < least:
        raise ValueError(f"{name} must be an integer of at least {least}, got {value!r}")
    return int(value)


def require_range(name: str, values: Array | None, low: int, high: int) -> None:
    """Every entry must be between ``low`` and ``high``, both included."""
    if values is not None and values.size and (values.min() < low or values.max() > high):
        outside = values.min() if values.min() < low else values.max()
        raise ValueError(f"{name} must be between {low} and {high}, got {outside}")


def array_axis(axis: int, ndim: int) -> int:
    """Axes count within a sample's dims. This is the same axis in an array, whose first is the batch."""
    if not isinstance(axis, Integral) or not 1 - ndim <= axis < ndim - 1:
        raise ValueError(f"axis={axis!r} is not one of the {ndim - 1} dims of a sample")
    return axis % (ndim - 1) + 1


def per_channel(values: Array, ndim: int) -> Array:
    """One value per channel, shaped to broadcast against (N, C, ...)."""
    return values.reshape(len(values), *[1] * (ndim - 2))


def channel_sum(x: Array) -> Array:
    """Add up everything but the channel axis: the adjoint of broadcasting one value per channel."""
    return x.sum(axis=(0, *range(2, x.ndim)), dtype=np.float64).astype(x.dtype)
