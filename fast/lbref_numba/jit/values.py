"""Values that exist only when the machine code runs. Python arithmetic on them emits LLVM instructions.

``a * b + 1`` on two ``Vector`` objects computes nothing: it appends a multiplication and an addition to the
function that is being compiled. A routine (``unrolled.py``) uses these objects directly. In a loop
(``loop.py``), Numba hands its own values to the same code, one operation at a time.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Self

import numpy as np
from llvmlite import ir

from .cpu import LANES

BIT, BYTE, INT, WORD = (ir.IntType(bits) for bits in (1, 8, 32, 64))
BOOL = np.dtype(bool)

_builders: list[ir.IRBuilder] = []  # guarded by the compiler's lock


@contextmanager
def emitting(builder: ir.IRBuilder) -> Iterator[None]:
    _builders.append(builder)
    try:
        yield
    finally:
        _builders.pop()


def code() -> ir.IRBuilder:
    """The builder of the function that is being compiled."""
    if not _builders:
        raise TypeError("vector operations can be used only inside a loop or a routine")
    return _builders[-1]


def intrinsic(name: str, result: ir.Type, *arguments: ir.Value) -> ir.Value:
    """Call one of LLVM's built-in functions."""
    module, kind = code().module, ir.FunctionType(result, [argument.type for argument in arguments])
    callee = module.globals.get(f"llvm.{name}") or ir.Function(module, kind, f"llvm.{name}")
    return code().call(callee, arguments)


def on_stack(kind: ir.Type, count: int = 1) -> ir.Value:
    """The address of a local variable. LLVM moves it to a register if it can."""
    with code().goto_entry_block():
        return code().alloca(kind, count)


def llvm_type(dtype: np.dtype) -> ir.Type:
    if dtype.kind == "f":
        return {4: ir.FloatType(), 8: ir.DoubleType()}[dtype.itemsize]
    return BIT if dtype == BOOL else ir.IntType(8 * dtype.itemsize)


class Value:
    dtype: np.dtype

    def __init__(self, value: ir.Value, dtype: Any = None) -> None:
        self.value, self.dtype = value, self.dtype if dtype is None else np.dtype(dtype)

    def like(self, other: Any) -> ir.Value:
        """``other`` in this value's type."""
        return other.value

    def unless(self, condition: "Number", other: Any) -> Self:
        """``other`` where the condition holds, and otherwise this value."""
        return type(self)(code().select(condition.value, self.like(other), self.value), self.dtype)


def _binary(emit: Callable[[Any, ir.Value, ir.Value], ir.Value], swap: bool = False, to: Any = None) -> Any:
    """A method whose operands both take the type of the first vector among them, or else the first's."""

    def method(self: "Number", other: Any) -> Any:
        pair = (other, self) if swap else (self, other)
        model = next((operand for operand in pair if isinstance(operand, Vector)), self)
        return type(model)(emit(model.dtype.kind, *map(model.like, pair)), to or model.dtype)

    return method


def _arithmetic(real: str | None, signed: str | None, unsigned: str | None = None) -> tuple[Any, Any]:
    """An operator and its reflection, from the names of its instructions."""

    def emit(kind: str, a: ir.Value, b: ir.Value) -> ir.Value:
        name = {"f": real, "i": signed}.get(kind, unsigned or signed)
        if name is None:
            raise TypeError(f"{real or signed} is not defined on {a.type}")
        return getattr(code(), name)(a, b, flags=("contract",) if kind == "f" else ())  # a * b + c may fuse

    return _binary(emit), _binary(emit, swap=True)


def _comparison(symbol: str) -> Any:
    def emit(kind: str, a: ir.Value, b: ir.Value) -> ir.Value:
        if kind == "f":  # with a NaN, only != holds
            return (code().fcmp_unordered if symbol == "!=" else code().fcmp_ordered)(symbol, a, b)
        return (code().icmp_signed if kind == "i" else code().icmp_unsigned)(symbol, a, b)

    return _binary(emit, to=BOOL)


def _converted(value: ir.Value, source: np.dtype, dtype: np.dtype, target: ir.Type) -> ir.Value:
    builder, signed, widens = code(), source.kind == "i", source.itemsize < dtype.itemsize or source == BOOL
    if source == dtype:
        return value
    if dtype == BOOL:
        return (builder.fcmp_unordered if source.kind == "f" else builder.icmp_signed)(
            "!=", value, value.type(None)
        )
    if source.kind == "f":
        convert = builder.fptosi if dtype.kind != "f" else builder.fpext if widens else builder.fptrunc
    elif dtype.kind == "f":
        convert = builder.sitofp if signed else builder.uitofp
    else:
        convert = builder.trunc if not widens else builder.sext if signed else builder.zext
    return convert(value, target)


class Number(Value):
    """It has Python's operators, but ``//`` and ``%`` are only for integers that are not negative."""

    __add__, __radd__ = _arithmetic("fadd", "add")
    __sub__, __rsub__ = _arithmetic("fsub", "sub")
    __mul__, __rmul__ = _arithmetic("fmul", "mul")
    __truediv__, __rtruediv__ = _arithmetic("fdiv", None)
    __floordiv__, __rfloordiv__ = _arithmetic(None, "udiv")
    __mod__, __rmod__ = _arithmetic(None, "urem")
    __and__, __rand__ = _arithmetic(None, "and_")
    __or__, __ror__ = _arithmetic(None, "or_")
    __xor__, __rxor__ = _arithmetic(None, "xor")
    __lshift__, __rlshift__ = _arithmetic(None, "shl")
    __rshift__, __rrshift__ = _arithmetic(None, "ashr", "lshr")
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_comparison, ("<", "<=", ">", ">=", "==", "!="))
    __hash__ = Value.__hash__

    def __bool__(self) -> bool:
        raise TypeError("this value is not known until the code runs: use `where` in place of `if`")

    def __neg__(self) -> Self:
        return type(self)((code().fneg if self.dtype.kind == "f" else code().neg)(self.value), self.dtype)

    def __invert__(self) -> Self:
        return type(self)(code().not_(self.value), self.dtype)

    @classmethod
    def of(cls, number: Any, dtype: Any) -> Self:
        """A Python number or a ``Number``, converted."""
        raise NotImplementedError

    def like(self, other: Any) -> ir.Value:
        return self.of(other, self.dtype).value

    def at_most(self, limit: Any) -> Self:
        return self.unless(self > limit, limit)


class Scalar(Number):
    dtype = np.dtype(np.int64)

    @classmethod
    def of(cls, number: Any, dtype: Any) -> Self:
        dtype = np.dtype(dtype)
        if isinstance(number, Scalar):
            return cls(_converted(number.value, number.dtype, dtype, llvm_type(dtype)), dtype)
        return cls(llvm_type(dtype)(float(number) if dtype.kind == "f" else int(number)), dtype)


Int = Scalar


class Vector(Number):
    """``LANES`` entries. A scalar operand fills all lanes."""

    dtype = np.dtype(np.float32)

    @classmethod
    def of(cls, number: Any, dtype: Any) -> Self:
        kind = ir.VectorType(llvm_type(np.dtype(dtype)), LANES)
        if isinstance(number, Vector):
            return cls(_converted(number.value, number.dtype, np.dtype(dtype), kind), dtype)
        scalar = Scalar.of(number, dtype).value
        if not isinstance(number, Scalar):
            return cls(kind([scalar] * LANES), dtype)
        first = cls(code().insert_element(kind(None), scalar, INT(0)), dtype)
        return first.mix(first, [0] * LANES)

    @classmethod
    def zero(cls) -> Self:
        return cls.of(0, np.float32)

    def mix(self, other: "Vector", lanes: Sequence[int]) -> Self:
        """Those ``lanes`` of the two vectors laid end to end."""
        picks = ir.VectorType(INT, len(lanes))(list(lanes))
        return type(self)(code().shuffle_vector(self.value, other.value, picks), self.dtype)

    def across(self, combine: Callable[[Any, Any], Any] = lambda a, b: a + b) -> Self:
        """The sum of all lanes, or another reduction, in the first."""
        result, half = self, LANES
        while half := half // 2:
            result = combine(result, result.mix(result, [lane ^ half for lane in range(LANES)]))
        return result

    def first(self) -> Scalar:
        return Scalar(code().extract_element(self.value, INT(0)), self.dtype)

    def larger(self, other: "Vector") -> Self:
        """Of two magnitudes, in one instruction. They are compared by their bits, so a NaN is the largest."""
        return self._by_bits("smax", other)

    def smaller(self, other: "Vector") -> Self:
        return self._by_bits("smin", other)

    def _by_bits(self, name: str, other: "Vector") -> Self:
        words = ir.VectorType(INT, LANES)
        bits = intrinsic(
            f"{name}.{suffix(words)}", words, *[code().bitcast(v.value, words) for v in (self, other)]
        )
        return type(self)(code().bitcast(bits, self.value.type))

    def apply(self, name: str) -> Self:
        """One of LLVM's functions of a float, in each lane."""
        return type(self)(
            intrinsic(f"{name}.{suffix(self.value.type)}", self.value.type, self.value), self.dtype
        )

    def __abs__(self) -> Self:
        return self.apply("fabs")

    # NumPy's functions of these names call them.
    def sqrt(self) -> Self:
        return self.apply("sqrt")

    def rint(self) -> Self:
        return self.apply("rint")

    def log(self) -> Self:
        return self.apply("log")


def suffix(vector: ir.VectorType) -> str:
    """How the names of LLVM's functions spell this type."""
    return f"v{vector.count}{vector.element.intrinsic_name}"
