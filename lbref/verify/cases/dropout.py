from ...ops import Dropout, DropoutMask
from .base import SHAPES, Bad, Case, integers

CASES = [
    *[Case(name, Dropout(0.7), shape, integers(2, *shape, dtype="bool")) for name, shape in SHAPES.items()],
    Case("dropped NaN", Dropout(0.5), [[float("nan"), 2.0]], [[False, True]]),
    Bad("keep_prob must be above 0", Dropout(0), (1, 2), [[True, False]]),
    Bad("mask must hold integers", Dropout(0.5), (1, 2), (1, 2), error=TypeError),
    *[Case(name, DropoutMask(0.7, 11, shape), [3, 5]) for name, shape in SHAPES.items()],
    Case("box", DropoutMask(0.4, 2**32 - 1, (4, 5, 9), ((1, 3), (0, 5), (2, 7))), [2**40, 2**33]),
    Case("keeps all", DropoutMask(1.0, 0, (3, 50)), [0, 0]),
    Bad("counter must have shape (2,)", DropoutMask(0.5, 0, (2, 2)), [1]),
]
