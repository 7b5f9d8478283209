from ...ops import Chain, Relu, Sum
from .base import SHAPES, Bad, Case

CASES: list[Case] = [
    Case("one term", Sum(), (3, 7)),
    Case("four terms", Sum(), *[(2, 3, 5)] * 4),
    Case("three terms", Chain((Sum(), Relu()), (3, 1), (0, 0)), *[(2, 3, 5)] * 3),
    Bad("must have one shape", Sum(), (2, 3), (2, 1)),
]

for name, shape in SHAPES.items():
    CASES += [Case(name, op, shape, shape) for op in (Sum(), Chain.of(Sum(), Relu()))]
