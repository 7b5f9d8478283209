from ...ops import RandomUniform
from ...ops.random import SAMPLE
from .base import SHAPES, Bad, Case

CASES = [
    *[Case(name, RandomUniform(11, shape, "float32"), [3, 5]) for name, shape in SHAPES.items()],
    Case("box", RandomUniform(2**63 - 1, (4, 5, 9), "float32", ((1, 3), (0, 5), (2, 7))), [2**40, 7]),
    Case("after other samples", RandomUniform(0, (3,), "float32"), [1, 4 + 1000 * SAMPLE]),
    Bad("counter must have shape (2,)", RandomUniform(0, (2, 2)), [1]),
]
