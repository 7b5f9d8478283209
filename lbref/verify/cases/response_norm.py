from ...ops import LocalResponseNormalization
from .base import SHAPES, Bad, Case

CASES: list[Case] = [
    *[Case(name, LocalResponseNormalization(3, 0.7), x) for name, x in SHAPES.items()],
    Case("AlexNet's", LocalResponseNormalization(5, k=2.0), (2, 20, 3, 3)),
    Case("even window", LocalResponseNormalization(4, 0.9, 0.6, 1.5), (2, 7, 5)),
    Case("window wider than the channels", LocalResponseNormalization(9, 0.9, 1.25), (2, 3, 5)),
    Bad("size must be an integer of at least 1", LocalResponseNormalization(0), (2, 3)),
]
