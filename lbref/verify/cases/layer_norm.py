from ...ops import LayerNorm, RMSNorm
from .base import SHAPES, Bad, Case, normal

CASES: list[Case] = [
    Case("far from 0", LayerNorm(), [[40000.0, 40001.0, 40002.0, 40003.0]], training=False),
    Case("constant", LayerNorm(), [[1234.0] * 256], training=False),
]

for kind in LayerNorm, RMSNorm:
    CASES += [
        *[Case(name, kind(), x, x[-1:], x[-1:]) for name, x in SHAPES.items()],
        Case("whole sample", kind(0), (2, 3, 5, 4), (3, 5, 4), (3, 5, 4)),
        Case("large epsilon", kind(1, 0.3), (2, 3, 5, 4), (5, 4), (5, 4)),
        Case("large mean", kind(), normal(3, 2, 37, mean=1000), (37,), (37,)),
        Case("no bias", kind(), (3, 2, 37), (37,)),
        Case("no scale", kind(), (3, 2, 37), None, (37,)),
        Case("no weights", kind(0), (3, 2, 37)),
        Bad("scale must have shape (4,)", kind(), (2, 3, 4), (3,), (4,)),
        Bad("axis=2 is not one of the 2 dims", kind(2), (2, 3, 4), (4,), (4,)),
    ]
