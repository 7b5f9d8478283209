from ...ops import LogSoftmax, Softmax
from .base import SHAPES, Bad, Case, normal

CASES: list[Case] = []

for kind in Softmax, LogSoftmax:
    CASES += [Case(name, kind(), shape) for name, shape in SHAPES.items()]
    CASES += [
        Case("last axis", kind(-1), (2, 5, 19)),
        Case("middle axis", kind(1), (2, 3, 5, 4)),
        Case("whole sample", kind(None), (2, 3, 5)),
        Case("many classes", kind(), (33, 1001)),
        Case("huge scores", kind(), normal(4, 9, mean=1000, scale=3)),
        Bad("axis=1 is not one of the 1 dims", kind(1), (2, 3)),
    ]
