"""Every entrywise function, on inputs inside its domain, and at the ends of the number line."""

from typing import Any

import numpy as np

from ... import ops
from ...ops.calls import padded_inputs
from .base import SHAPES, Bad, Case, Draw, integers, normal, positive, ties


def within_one(*shape: int) -> Draw:
    return lambda rng: rng.uniform(-0.95, 0.95, shape)


def above_one(*shape: int) -> Draw:
    return lambda rng: rng.uniform(1.05, 4, shape)


def truths(*shape: int) -> Draw:
    return lambda rng: rng.integers(2, size=shape) * rng.standard_normal(shape)


#: How each input is drawn, where a standard normal will not do.
DOMAINS: dict[type, tuple[Any, ...]] = {
    **dict.fromkeys((ops.Sqrt, ops.Rsqrt, ops.Log, ops.Reciprocal), (positive,)),
    **dict.fromkeys((ops.Log1p, ops.Asin, ops.Acos, ops.Atanh, ops.ErfInv, ops.Tan), (within_one,)),
    **dict.fromkeys((ops.Divide, ops.SafeDivide, ops.FloorDivide, ops.Mod, ops.Fmod), (normal, positive)),
    **dict.fromkeys((ops.Equal, ops.NotEqual, ops.LogicalAnd, ops.LogicalOr, ops.LogicalXor), (ties, ties)),
    ops.LogicalNot: (truths,),
    ops.Acosh: (above_one,),
    ops.Pow: (positive, normal),
}
WITH_SETTINGS = [
    ops.Scale(-1.7),
    ops.Clamp(-0.5, 0.75),
    ops.LeakyRelu(0.2),
    ops.Elu(0.7),
    ops.HardSigmoid(0.4, 0.25),
]
#: One op of each row of the table. A sum's cases are in ``arithmetic.py``.
TABLE = WITH_SETTINGS + [
    kind() for kind in ops.FORMULAS if kind not in (ops.Sum, ops.Select, *map(type, WITH_SETTINGS))
]
#: Those that networks are full of get every awkward shape.
COMMON = (
    ops.Relu,
    ops.LeakyRelu,
    ops.Elu,
    ops.Gelu,
    ops.Sigmoid,
    ops.Tanh,
    ops.Silu,
    ops.Scale,
    ops.Multiply,
)
FAR = [-1e4, -100, -30, -9, -0.5, 0.5, 9, 30, 100, 1e4]
BROADCASTS = {
    "fewer dims": ((3, 4, 19), (3, 19)),
    "both broadcast": ((2, 5, 1, 4), (2, 3, 1)),
    "one number a sample": ((3,), (3, 4, 5)),
    "one number a channel": ((2, 19, 3, 4), (2, 19, 1, 1)),
    "empty broadcast": ((0, 3, 4), (0, 4)),
    "large broadcast": ((5, 35, 21, 19), (5, 35, 1, 19)),
}

CASES: list[Case] = []

for op in TABLE:
    domain = DOMAINS.get(type(op), (normal,) * len(padded_inputs(op, ())))
    shapes: dict[str, Any] = {name: [shape] * len(domain) for name, shape in SHAPES.items()}
    shapes |= BROADCASTS if len(domain) == 2 else {}
    for name, own in shapes.items():
        if name in ("vector", "both broadcast") or isinstance(op, (*COMMON, ops.Add)):
            CASES += [Case(name, op, *[draw(*shape) for draw, shape in zip(domain, own)])]
    if op.__module__ == ops.Relu.__module__ and len(domain) == 1:
        CASES += [
            Case("zeros", op, ties(3, 11)),
            Case("far from zero", op, [FAR]),
            Case("near zero", op, normal(3, 11, scale=1e-3)),
        ]

CASES += [Case(f"approximate, {name}", ops.Gelu(True), shape) for name, shape in SHAPES.items()]
CASES += [Case("near zero", op, normal(3, 11, scale=1e-6)) for op in (ops.Expm1(), ops.Log1p(), ops.Erf())]
CASES += [
    Case("halves", ops.Round(), [np.arange(-3, 3, 0.25).tolist()]),
    Case("approximate, far from zero", ops.Gelu(True), [FAR]),
    Case("negative slope", ops.LeakyRelu(-0.5), (3, 7)),
    Case("from below", ops.Clamp(min=0.25), (3, 7)),
    Case("from above", ops.Clamp(max=0.25), (3, 7)),
    Case("halves away", ops.Round(True), [[-2.5, -0.5, -0.3, 0.4, 0.5, 1.5, 2.5]]),
    Case("NaN", ops.IsNaN(), [[np.nan, 1, np.inf]]),
    Case("by zero", ops.SafeDivide(), [[1.0, 0.0, 2.0]], [[0.0, 0.0, 4.0]], training=False),
    Case("vector", ops.Select(), positive(3, 7), (3, 7), (3, 7)),
    Case("both ways", ops.Select(), truths(3, 7), (3, 7), (3, 7), training=False),
    Bad("must hold real numbers", ops.Relu(), [[1j]], error=TypeError),
    Bad("shapes (2, 3) and (2, 4) do not broadcast", ops.Add(), (2, 3), (2, 4)),
    Bad("shapes (2, 3) and (3,) do not broadcast", ops.Multiply(), (2, 3), (3,)),
    Bad("min must be at most max", ops.Clamp(1, 0), (2, 3)),
]


def composite(*steps: tuple[Any, ...]) -> ops.Composite:
    return ops.Composite(tuple((kind() if isinstance(kind, type) else kind, *rest) for kind, *rest in steps))


def signed(*shape: int) -> Draw:
    return lambda rng: rng.integers(1, 10, shape) * rng.choice([-1, 1], shape)


SAMPLE = composite((ops.Scale(0.5), "x1"), (ops.Exp, "t0"), (ops.Multiply, "t1", "x2"), (ops.Add, "x0", "t2"))
MASKED = composite((ops.Greater, "x1", 0), (ops.Select, "t0", "x0", -3.0), (ops.Tanh, "t1"))
GATED = composite((ops.HardSigmoid, "x1"), (ops.Multiply, "x0", "t0"), (ops.Clamp(0, 6), "t1"))
EXACT = composite(
    *[(ops.FloorDivide, "x0", "x1"), (ops.Mod, "x0", "x1"), (ops.Fmod, "x0", "x1"), (ops.Abs, "t2")],
    *[
        (ops.Multiply, "t0", 2**40 + 1),
        (ops.Less, "t1", "t3"),
        (ops.Select, "t5", "t4", "t1"),
        (ops.Sign, "x1"),
    ],
    *[(ops.Subtract, "t6", "t7"), (ops.Clamp(max=2**42), "t8")],
)
CASES += [Case(f"reparameterization, {name}", SAMPLE, *[shape] * 3) for name, shape in SHAPES.items()]
CASES += [Case(f"gate, {name}", GATED, *own) for name, own in BROADCASTS.items()]
CASES += [Case(f"power {n}", composite((ops.Pow, "x0", n)), positive(3, 7)) for n in (0, 2, 3, -0.5, 1.7)]
CASES += [
    Case("a number on the left", composite((ops.Subtract, 1, "x0")), (3, 7)),
    Case("an input read twice", composite((ops.Sigmoid, "x0"), (ops.Multiply, "x0", "t0")), (3, 7)),
    Case("an integer mask", MASKED, (2, 3, 5), integers(2, 2, 1, 5)),
    Case("a real mask", MASKED, (2, 3, 5), (2, 5)),
    Case("integers", EXACT, signed(4, 37), signed(4, 37)),
    Case("integers that broadcast", EXACT, signed(4, 3, 5), signed(4, 3, 1)),
    Case("one sample for all", GATED, (37, 3, 5), (1, 3, 5)),
    Case("three shapes", SAMPLE, (1, 4, 1, 3), (70, 1, 5, 3), (70, 4, 5, 1)),
    Bad("must read some of ['x0']", composite((ops.Add, "x0", "x1")), (2, 3)),
    Bad("may be left unread", composite((ops.Exp, "x0")), (2, 3), (2, 3)),
]

SUMS = {
    "whole samples": (ops.Reduce(), (3, 4, 19)),
    "long samples": (ops.Reduce("mean"), (2, 5, 1031)),
    "pixels": (ops.Reduce("mean", (1, 2), keepdims=True), (2, 19, 7, 9)),
    "first and last": (ops.Reduce("sum", (0, 2)), (2, 3, 5, 4)),
}
CASES += [
    Case(name, ops.Chain((SAMPLE, op), (3, 1), (0, 0)), x, x, (x[0], x[-1])) for name, (op, x) in SUMS.items()
]
CASES += [Case("from its output", ops.Chain.of(ops.Tanh(), ops.Reduce("mean", (-1,))), (2, 3, 37))]
