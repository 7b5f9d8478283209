"""LBANN's operators: functions of each entry of one, two or three parents of one size."""

from collections.abc import Callable
from math import inf, sqrt
from typing import Any

from .... import layers
from ....layers import Layer, Select
from ....ops.base import require
from .common import Native, Options, Out, alike, broadcast, expansion, fields, nonzero, words

#: These have the same name and meaning here.
UNARY = words(
    """Abs Negative Sign Ceil Floor Reciprocal Square Sqrt Rsqrt Exp Expm1 Log Log1p Cos Sin Tan Acos Asin
    Atan Cosh Sinh Tanh Acosh Asinh Atanh Erf ErfInv LogSigmoid Selu Sigmoid Softplus Softsign"""
)
COMPARISONS = words("Equal NotEqual Less LessEqual Greater GreaterEqual")
LOGIC = "LogicalAnd", "LogicalOr", "LogicalXor"
#: Our layer for each operator of two parents; of a parent and a constant; and of a constant and a parent.
BINARY: dict[str, Any] = {
    **{
        x: getattr(layers, x)
        for x in ("Add", "Subtract", "Multiply", "Divide", "SafeDivide", "Pow", *COMPARISONS)
    },
    **{"Max": layers.Maximum, "Min": layers.Minimum, "Mod": layers.Fmod},
}
CONSTANT_SECOND: dict[str, Any] = {
    **{f"{x}Constant": BINARY[x] for x in ("Add", "Subtract", "Max", "Min", *COMPARISONS)},
    "Scale": layers.Multiply,
}
CONSTANT_FIRST: dict[str, Any] = {
    **{x: CONSTANT_SECOND[x] for x in ("AddConstant", "Scale", "MaxConstant", "MinConstant")},
    "ConstantSubtract": layers.Subtract,
}


def true(x: Layer) -> Layer:
    """In LBANN a NaN is false."""
    return abs(x) > 0


def sigmoid_binary_cross_entropy(z: Layer, truth: Layer) -> Layer:
    truth = Select(truth < 0, 0.0, Select(truth > 1, 1.0, truth))  # a Clamp has no gradient at its bounds
    return (1 - truth) * layers.Softplus(z) + truth * layers.Softplus(-z)


def binary_cross_entropy(p: Layer, truth: Layer) -> Layer:
    yes, no = layers.Log(Select(truth > 0, p, 1.0)), layers.Log1p(Select(truth < 1, -p, 0.0))
    return (truth - 1) * no - truth * yes


def read_select(p: Any, options: Options, *parents: Layer) -> Layer:
    count = 3 - p.constant_if_true - p.constant_if_false
    require(len(parents) == count, f"it needs {count} parents, got {len(parents)}")
    predicate, *rest = alike(*parents)
    chosen = p.value_if_true if p.constant_if_true else rest.pop(0)
    return Select(
        abs(predicate - p.value) < p.epsilon, chosen, p.value_if_false if p.constant_if_false else rest[0]
    )


def of_one(build: Callable[[Layer], Layer]) -> Callable[..., Layer]:
    return lambda p, options, x: build(x)


def of_two(build: Callable[[Layer, Layer], Layer]) -> Callable[..., Layer]:
    return lambda p, options, a, b: build(*alike(a, b))


def of_truths(kind: Any) -> Callable[..., Layer]:
    return of_two(lambda a, b: kind(true(a), true(b)))


def is_number(x: Any) -> bool:
    return isinstance(x, layers.Constant) and not x.dims


def operator(name: str, layer: Layer, *parents: Layer, **own: Any) -> Layer:
    """LBANN's operator on ``parents``, once each has the dims of ``layer``."""
    return Native(f"{name}Operator", layer.dims, *[broadcast(x, layer) for x in parents], **own)


def write_binary(out: Out, layer: Any, *names: str) -> Layer:
    a, b = layer.operands
    for table, x, number in (CONSTANT_SECOND, a, b), (CONSTANT_FIRST, b, a):
        for name in (name for name, kind in table.items() if kind is type(layer) and is_number(number)):
            return operator(name, layer, x, constant=number.value)
    return operator(next(name for name, kind in BINARY.items() if kind is type(layer)), layer, a, b)


def write_plainly(out: Out, layer: Any, x: str) -> str:
    return out.add(f"{type(layer).__name__}Operator", x)


def write_logic(out: Out, layer: Any, *names: str) -> Layer:
    return operator(type(layer).__name__, layer, *[layers.NotEqual(x, 0) for x in layer.operands])


@expansion
def write_select(layer: Any, condition: Layer, a: Any, b: Any) -> Layer:
    """LBANN's first choice is for where the condition equals a value, which here is 0."""
    own: dict[str, Any] = {"epsilon": nonzero(0)}
    for choice, x in ("true", b), ("false", a):
        own |= {f"constant_if_{choice}": True, f"value_if_{choice}": x.value} if is_number(x) else {}
    return operator("Select", layer, condition, *[x for x in (b, a) if not is_number(x)], **own)


@expansion
def write_round(layer: Any, x: Layer) -> Layer:
    if layer.op.half_away:
        return operator("Round", layer, x)
    away = layers.Round(x, half_away=True)
    return Select(layers.Equal(abs(away - x), 0.5), 2 * layers.Round(0.5 * x, half_away=True), away)


@expansion
def write_mod(layer: Any, a: Layer, b: Layer) -> Layer:
    """The remainder has the sign of the divisor here, and that of the dividend in LBANN."""
    rest = layers.Fmod(a, b)
    return Select(layers.Sign(rest) * b < 0, rest + b, rest)


@expansion
def write_cast(layer: Any, x: Layer) -> Layer:
    """LBANN has only real numbers."""
    if layer.to == "bool":
        return layers.NotEqual(x, 0)
    return x - layers.Fmod(x, 1) if layer.integer and not x.integer else x


@expansion
def write_clamp(layer: Any, x: Layer) -> Layer:
    low, high = layer.op.min, layer.op.max
    return operator("Clamp", layer, x, min=-inf if low is None else low, max=inf if high is None else high)


@expansion
def write_gelu(layer: Any, x: Layer) -> Layer:
    return operator("Gelu", layer, x) if layer.op.approximate else x * (0.5 * layers.Erf(sqrt(0.5) * x) + 0.5)


_FIELDS: dict[str, Any] = {
    **{name: {"constant": "double"} for name in CONSTANT_FIRST | CONSTANT_SECOND},
    "Clamp": fields("double", "min max"),
    "Select": {
        **fields("double", "value value_if_true value_if_false epsilon"),
        **fields("bool", "constant_if_true constant_if_false"),
    },
}
_READERS: dict[str, Any] = {
    **{name: of_one(getattr(layers, name)) for name in UNARY},
    **{name: of_two(kind) for name, kind in BINARY.items()},
    **{name: lambda p, _, x, *, f=kind: f(x, p.constant) for name, kind in CONSTANT_SECOND.items()},
    **{name: of_truths(getattr(layers, name)) for name in LOGIC},
    "ConstantSubtract": lambda p, options, x: p.constant - x,
    "Scale": lambda p, options, x: layers.Scale(x, p.constant),
    "Clamp": lambda p, options, x: layers.Clamp(x, p.min, p.max),
    "Select": read_select,
    "Round": of_one(lambda x: layers.Round(x, half_away=True)),
    "Gelu": of_one(lambda x: layers.Gelu(x, approximate=True)),
    "LogSoftmax": of_one(lambda x: layers.LogSoftmax(x, None)),
    "LogicalNot": of_one(lambda x: layers.LogicalNot(true(x))),
    "SafeReciprocal": of_one(lambda x: layers.SafeDivide(1.0, x)),
    "SquaredDifference": of_two(lambda a, b: layers.Square(a - b)),
    "BinaryCrossEntropy": of_two(binary_cross_entropy),
    "SigmoidBinaryCrossEntropy": of_two(sigmoid_binary_cross_entropy),
    "BooleanAccuracy": of_two(lambda a, b: layers.Equal(a >= 0.5, b >= 0.5)),
    "BooleanFalseNegative": of_two(lambda a, b: (a >= 0.5) < (b >= 0.5)),
    "BooleanFalsePositive": of_two(lambda a, b: (a >= 0.5) > (b >= 0.5)),
}
FIELDS, READERS = ({f"{name}Operator": x for name, x in table.items()} for table in (_FIELDS, _READERS))
WRITERS: dict[type, Any] = {
    **{getattr(layers, name): write_plainly for name in UNARY},
    **{getattr(layers, name): write_logic for name in (*LOGIC, "LogicalNot")},
    **dict.fromkeys(BINARY.values(), write_binary),
    layers.Scale: lambda out, layer, x: out.add("ScaleOperator", x, constant=layer.op.constant),
    layers.Select: write_select,
    layers.Round: write_round,
    layers.Mod: write_mod,
    layers.Cast: write_cast,
    layers.Clamp: write_clamp,
    layers.Gelu: write_gelu,
    layers.FloorDivide: expansion(lambda _, a, b: layers.Round((a - a % b) / b, half_away=True)),
    layers.IsNaN: expansion(lambda _, x: layers.NotEqual(x, x)),
    layers.PRelu: expansion(lambda _, x, slope: Select(x > 0, x, slope * x)),
    layers.Silu: expansion(lambda _, x: x * layers.Sigmoid(x)),
    layers.Mish: expansion(lambda _, x: x * layers.Tanh(layers.Softplus(x))),
    layers.HardSwish: expansion(lambda _, x: x * layers.HardSigmoid(x)),
    layers.HardSigmoid: expansion(lambda y, x: layers.Clamp(y.op.alpha * x + y.op.beta, 0, 1)),
}
