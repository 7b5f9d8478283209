"""Functions of each entry. The formulas, and their gradients, are the ops of the same names."""

import inspect
from numbers import Integral, Real
from typing import Any

import numpy as np

from .. import ops
from ..ops.base import require
from ..ops.formula import broadcast_shape
from .base import Layer, Lowering, Weight
from .graph import Tensor
from .initializers import ValueInitializer
from .sources import Constant, WeightsLayer


def as_layer(value: Any) -> Any:
    """A number or an array as a layer that gives it for every sample."""
    if isinstance(value, bool):
        raise TypeError(
            f"a parent is {value}. == and != compare the layers themselves, so write lb.Equal(a, b) or "
            f"lb.NotEqual(a, b). For a constant, write {int(value)}"
        )
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "fiub":
        if not value.ndim:
            return as_layer(value.item() + 0)
        fixed = Weight(value.shape, ValueInitializer(np.array(value, float)), (1, 1), trainable=False)
        return WeightsLayer(value.shape, weights={"values": fixed})
    number: Any = value
    return Constant(number, (), integer=isinstance(value, Integral)) if isinstance(value, Real) else value


class Entrywise(Layer):
    """A formula of parents whose dims broadcast as in NumPy. The batch axis takes no part in that.

    A number or an array may stand for a parent. Integers give integers wherever the result is whole.
    """

    def __init__(self, *operands: Any, **options: Any) -> None:
        mixed = any(isinstance(x, Layer) for x in operands)
        super().__init__(*(map(as_layer, operands) if mixed else operands), **options)

    def setup(self) -> None:
        require(self.operands and None not in self.operands, "each parent must be a layer or a number")
        large = [
            x.value for x in self.operands if isinstance(x, Constant) and x.integer and abs(x.value) >= 2**63
        ]
        require(not large, f"{large} does not fit in int64: write it as a float")
        dims = [x.dims for x in self.operands]
        for back in range(1, 1 + max(map(len, dims))):
            sizes = {own[-back] for own in dims if len(own) >= back} - {1}
            require(len(sizes) < 2, f"dims {' and '.join(map(str, dims))} do not broadcast")

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        exact = self.op.keeps_integers and all(x.dtype.kind != "f" for x in parents)
        op, dtype = self.op, np.dtype(np.int64) if exact else emit.dtype
        # A constant becomes a number in the op, unless the output needs its dims.
        numbers = {i: x.value for i, x in enumerate(self.operands) if isinstance(x, Constant)}
        others = [x.shape for i, x in enumerate(parents) if i not in numbers]
        if not others or broadcast_shape(*others) != broadcast_shape(*[x.shape for x in parents]):
            numbers = {}
        tensors = [emit.cast(x, dtype) for i, x in enumerate(parents) if i not in numbers]
        names = (f"x{i}" for i in range(len(tensors)))
        operands = [numbers[i] if i in numbers else next(names) for i in range(len(parents))]
        if dtype.kind == "f" and not numbers:  # backends fuse a plain sum into the product before it
            return emit(
                ops.Sum() if op == ops.Add() and len({x.shape for x in tensors}) == 1 else op, *tensors
            )
        if dtype.kind == "f" and op == ops.Multiply():
            return emit(ops.Scale(*map(float, numbers.values())), *tensors)
        return emit(ops.Composite(((op, *operands),)), *tensors)


class OfOne(Entrywise):
    def __init__(self, parent: Layer, **options: Any) -> None:
        super().__init__(parent, **options)


class OfTwo(Entrywise):
    def __init__(self, a: Layer | float, b: Layer | float, **options: Any) -> None:
        super().__init__(a, b, **options)


class Condition:
    """Python would take any layer for true, and so ``max(h, g)`` for g, and ``0 < h < 1`` for ``h < 1``."""

    def __bool__(self) -> bool:
        raise TypeError(
            f"{self!r} is a layer, so it is neither true nor false. For if, max and min, write lb.Select, "
            "lb.Maximum and lb.Minimum. For and, or and not, write &, | and ~, as in (0 < h) & (h < 1)"
        )


def _layer(op: ops.Formula, *mixins: type) -> type[Any]:
    """The layer of a formula that has no settings."""
    base: type = OfOne
    shapes = "It has its parent's dims, and no weights."
    if len(inspect.signature(op.value).parameters) == 2:
        base, shapes = OfTwo, "Each parent may be a number. Dims broadcast as in NumPy. It has no weights."
    members = {"op": op, "__doc__": f"{op.__doc__}\n\n{shapes}", "__module__": __name__}
    return type(type(op).__name__, (*mixins, base), members)


Add = _layer(ops.Add())
Subtract = _layer(ops.Subtract())
Multiply = _layer(ops.Multiply())
Divide = _layer(ops.Divide())
SafeDivide = _layer(ops.SafeDivide())
FloorDivide = _layer(ops.FloorDivide())
Mod = _layer(ops.Mod())
Fmod = _layer(ops.Fmod())
Pow = _layer(ops.Pow())
Maximum = _layer(ops.Maximum())
Minimum = _layer(ops.Minimum())
Negative = _layer(ops.Negative())
Abs = _layer(ops.Abs())
Square = _layer(ops.Square())
Reciprocal = _layer(ops.Reciprocal())
Sign = _layer(ops.Sign())
Floor = _layer(ops.Floor())
Ceil = _layer(ops.Ceil())

Sqrt = _layer(ops.Sqrt())
Rsqrt = _layer(ops.Rsqrt())
Exp = _layer(ops.Exp())
Expm1 = _layer(ops.Expm1())
Log = _layer(ops.Log())
Log1p = _layer(ops.Log1p())
Sin = _layer(ops.Sin())
Cos = _layer(ops.Cos())
Tan = _layer(ops.Tan())
Asin = _layer(ops.Asin())
Acos = _layer(ops.Acos())
Atan = _layer(ops.Atan())
Sinh = _layer(ops.Sinh())
Cosh = _layer(ops.Cosh())
Asinh = _layer(ops.Asinh())
Acosh = _layer(ops.Acosh())
Atanh = _layer(ops.Atanh())
Erf = _layer(ops.Erf())
ErfInv = _layer(ops.ErfInv())

Equal = _layer(ops.Equal(), Condition)
NotEqual = _layer(ops.NotEqual(), Condition)
Less = _layer(ops.Less(), Condition)
LessEqual = _layer(ops.LessEqual(), Condition)
Greater = _layer(ops.Greater(), Condition)
GreaterEqual = _layer(ops.GreaterEqual(), Condition)
IsNaN = _layer(ops.IsNaN(), Condition)
LogicalNot = _layer(ops.LogicalNot(), Condition)
LogicalAnd = _layer(ops.LogicalAnd(), Condition)
LogicalOr = _layer(ops.LogicalOr(), Condition)
LogicalXor = _layer(ops.LogicalXor(), Condition)

Relu = _layer(ops.Relu())
Selu = _layer(ops.Selu())
Sigmoid = _layer(ops.Sigmoid())
Tanh = _layer(ops.Tanh())
Softsign = _layer(ops.Softsign())
Softplus = _layer(ops.Softplus())
LogSigmoid = _layer(ops.LogSigmoid())
Silu = _layer(ops.Silu())
Mish = _layer(ops.Mish())
HardSwish = _layer(ops.HardSwish())


class Select(Entrywise):
    """``a`` where ``condition`` is not 0, and ``b`` elsewhere, like ``np.where``. Each may be a number."""

    op = ops.Select()

    def __init__(self, condition: Layer, a: Layer | float, b: Layer | float, **options: Any) -> None:
        super().__init__(condition, a, b, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        condition, *choices = parents
        if condition.dtype.kind == "f" and all(x.dtype.kind != "f" for x in choices):
            condition = emit.cast(emit(ops.Composite(((ops.NotEqual(), "x0", 0),)), condition), np.int64)
        return super().lower(emit, condition, *choices)


class PRelu(Entrywise):
    """x where it is positive, and ``slope`` * x elsewhere. To learn the slope, give a ``WeightsLayer``."""

    op = ops.PRelu()

    def __init__(self, parent: Layer, slope: Layer | float, **options: Any) -> None:
        super().__init__(parent, slope, **options)


class Scale(Entrywise):
    """``constant`` * x."""

    def __init__(self, parent: Layer, constant: float, **options: Any) -> None:
        self.op = ops.Scale(float(constant))
        super().__init__(parent, **options)


class Clamp(Entrywise):
    """x, kept between the numbers ``min`` and ``max``. Either may be None. ReLU6 is ``Clamp(x, 0, 6)``."""

    def __init__(
        self, parent: Layer, min: float | None = None, max: float | None = None, **options: Any
    ) -> None:
        self.op = ops.Clamp(
            *[b if b is None else int(b) if isinstance(b, Integral) else float(b) for b in (min, max)]
        )
        super().__init__(parent, **options)


class Round(Entrywise):
    """The nearest whole number. Halves go to the even one, or with ``half_away`` away from 0, as in LBANN."""

    def __init__(self, parent: Layer, half_away: bool = False, **options: Any) -> None:
        self.op = ops.Round(bool(half_away))
        super().__init__(parent, **options)


class LeakyRelu(Entrywise):
    """x where it is positive, and ``negative_slope`` * x elsewhere."""

    def __init__(self, parent: Layer, negative_slope: float = 0.01, **options: Any) -> None:
        self.op = ops.LeakyRelu(float(negative_slope))
        super().__init__(parent, **options)


class Elu(Entrywise):
    """x where it is positive, and ``alpha`` * (exp(x) - 1) elsewhere."""

    def __init__(self, parent: Layer, alpha: float = 1.0, **options: Any) -> None:
        self.op = ops.Elu(float(alpha))
        super().__init__(parent, **options)


class Gelu(Entrywise):
    """x times the standard normal distribution function of x, or with ``approximate`` GPT-2's tanh form."""

    def __init__(self, parent: Layer, approximate: bool = False, **options: Any) -> None:
        self.op = ops.Gelu(bool(approximate))
        super().__init__(parent, **options)


class HardSigmoid(Entrywise):
    """``alpha`` * x + ``beta``, kept between 0 and 1. The defaults are PyTorch's."""

    def __init__(self, parent: Layer, alpha: float = 1 / 6, beta: float = 0.5, **options: Any) -> None:
        self.op = ops.HardSigmoid(float(alpha), float(beta))
        super().__init__(parent, **options)


class Cast(Layer):
    """x as integers or as real numbers. As for an ``Input``, ``to`` is a dtype of which only the kind counts.

    An integer type rounds towards 0, and "bool" gives the integer 1 for anything but 0.
    """

    def __init__(self, parent: Layer, to: Any, **options: Any) -> None:
        self.to = np.dtype(to).name
        super().__init__(parent, **options)

    def lower(self, emit: Lowering, *parents: Any) -> Tensor:
        (x,), kind = parents, np.dtype(self.to).kind
        require(kind in "fiub", f"to must be a floating-point or integer type, got {self.to!r}")
        if kind == "b":
            x = emit(ops.Composite(((ops.NotEqual(), "x0", 0),)), x)
        return emit(ops.Cast(emit.dtype.name if kind == "f" else "int64"), x)
