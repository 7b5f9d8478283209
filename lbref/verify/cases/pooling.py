from typing import Any

from ...ops import Chain, Pooling, Relu, Shape
from ...ops.pooling import MODES
from .base import Bad, Case, normal, ties

GEOMETRIES: dict[str, tuple[Shape, dict[str, Any]]] = {
    "plain": ((2, 3, 6, 4), {"kernel_size": 2}),
    "leftover rows": ((2, 3, 7, 5), {"kernel_size": 2}),
    "overlapping": ((2, 3, 7, 6), {"kernel_size": 3, "stride": 2, "padding": 1}),
    "1-d dilated": ((1, 2, 9), {"kernel_size": 3, "stride": 1, "dilation": 2}),
    "3-d": ((2, 2, 4, 5, 4), {"kernel_size": (2, 3, 2), "stride": (2, 1, 2), "padding": (0, 1, 1)}),
    "4-d": ((1, 2, 3, 4, 2, 3), {"kernel_size": 2, "stride": 1}),
    "asymmetric padding": ((2, 3, 5, 6), {"kernel_size": 3, "stride": 2, "padding": ((0, 2), (1, 0))}),
    "same": ((2, 3, 5, 6), {"kernel_size": 3, "stride": 2, "padding": "same"}),
    "ceil": ((2, 3, 6, 8), {"kernel_size": 3, "stride": 2, "padding": (1, 0), "ceil_mode": True}),
    "ceil adds no window": ((1, 2, 5), {"kernel_size": 3, "stride": 3, "padding": 1, "ceil_mode": True}),
    "stride past kernel": ((2, 2, 8, 7), {"kernel_size": 2, "stride": 3}),
    "everything": (
        (2, 3, 9, 8),
        {"kernel_size": (3, 2), "stride": (2, 3), "padding": 1, "dilation": (2, 1), "ceil_mode": True},
    ),
    "global": ((3, 33, 4, 4), {"kernel_size": 4}),
    "more than 256 taps": ((2, 3, 17, 18), {"kernel_size": (17, 18)}),
    "one entry": ((1, 1, 1, 1), {"kernel_size": 1}),
    "empty batch": ((0, 2, 4, 4), {"kernel_size": 2}),
    "large": ((5, 35, 21, 19), {"kernel_size": 3, "stride": 2, "padding": 1}),
    "large halving": ((8, 16, 24, 24), {"kernel_size": 2}),
}

CASES = [
    *[
        Case(f"{mode} {name}", Pooling(mode, **settings), x)
        for mode in MODES
        for name, (x, settings) in GEOMETRIES.items()
    ],
    Case("max ties", Pooling("max", 2), ties(2, 17, 4, 6)),
    Case("max overlapping ties", Pooling("max", 3, 2, 1), ties(2, 3, 7, 6)),
    Case("max all negative", Pooling("max", 3, 2, 1), normal(2, 3, 4, 4, mean=-9)),
    Bad("mode must be one of", Pooling("mean", 2), (1, 1, 4)),
    Bad("does not fit", Pooling("max", 5), (1, 1, 4)),
    Bad("leaves a window with no input", Pooling("max", 2, padding=2), (1, 1, 4)),
    Bad("dilation must be an integer of at least 1", Pooling("max", 2, dilation=0), (1, 1, 4)),
    Bad("at least one spatial axis", Pooling("max", 2), (1, 4)),
]

CASES += [
    Case(case.name, Chain.of(Relu(), case.op), *case.inputs)
    for case in CASES
    if case.name.startswith("max") and not isinstance(case, Bad)
]
